"""`report` on backfilled data: a job of 4,096 GPUs over a week, and a month of 100,000 jobs."""

import json
import os
import statistics
import subprocess
import time
import urllib.parse
from contextlib import closing

from tests.support.history import Backfilled
from tests.support.running import COMMAND, get, run

GPUS, WEEK = 4096, 7 * 86400
JOBS, MONTH = 100_000, 30 * 86400
# Each series' first value, and its gain in a second.
SERIES = {
    "allocated_seconds_total{": (0, 1),
    'activity_seconds_total{activity="busy",': (0, 0.9),
    'activity_seconds_total{activity="idle",': (0, 0.1),
    "energy_joules_total{": (0, 600),
    "compute_delivered_seconds_total{": (0, 0.4),
    'bottleneck_seconds_total{kind="compute",': (0, 0.9),
    'bottleneck_seconds_total{kind="idle",': (0, 0.1),
    "busy_cycles_total{": (0, 1.5e9),
    "link_errors_total{": (0, 0),
    "memory_peak_bytes{": (7e10, 0),
    "meter_start_joules{": (1e9, 0),
    "counted_until_timestamp_seconds{": (None, 1),
    'share_ratio{gpu_id="0",model="H100",': (1, 0),
}


def _history(gpus, scrapes, since):
    times = [WEEK * scrape // (scrapes - 1) for scrape in range(scrapes)]
    for name, (first, gain) in SERIES.items():
        samples = [f" {(since if first is None else first) + gain * t:.0f} {since + t}\n" for t in times]
        for gpu in range(gpus):
            labels = (
                f'instance="n{gpu // 8}",vendor="nvidia",device="{gpu % 8}",slurm_job="1",since="{since}"'
            )
            series = f"accel_workload_{name}{labels}}}"
            yield series + series.join(samples)


def _seconds(function):
    def once():
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(3))


def _measure(bench, gpus, scrapes):
    # One block of promtool's then holds all of it.
    since = int(time.time() - WEEK) // (486 * 3600) * 486 * 3600 + 3600
    until = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(since + WEEK + 60))
    with closing(Backfilled(bench.folder(), _history(gpus, scrapes, since))) as server:
        flags = "report", "--prometheus", server.url, "--until", until, "--since=8d", "--format=json"
        assert json.loads(run(*flags, "--job=1").stdout)["device_hours"] == gpus * 168
        queries = server.queries()
        job, ranking = _seconds(lambda: run(*flags, "--job=1")), _seconds(lambda: run(*flags))
        form = {
            "query": 'sum(increase({__name__="accel_workload_energy_joules_total"}[8d]))',
            "time": since + WEEK,
        }
        peer = _seconds(lambda: get(f"{server.url}/api/v1/query?{urllib.parse.urlencode(form)}"))
    size = f"{gpus:,} GPUs, {gpus * scrapes * len(SERIES) / 1e6:.1f} million samples"
    print(
        f"  {size}: {queries} queries, job {job:.1f} s, ranking {ranking:.1f} s;",
        f"one increase() {peer:.2f} s, ratio {job / peer:.0f}",
        flush=True,
    )


def report(bench):
    """A week's job, at a size and at ten times its GPUs or its samples."""
    for gpus, scrapes in ((GPUS // 10, 168), (GPUS, 168), (GPUS // 10, 1680)):
        _measure(bench, gpus, scrapes)


def _month(jobs, start):
    """Each job has one GPU for two hours, and is scraped four times. The last scrape shows that it has ended."""
    for name, (first, gain) in SERIES.items():
        if name.startswith(("busy_cycles", "link_errors", "meter_start")):
            continue
        for job in range(jobs):
            since = start + job * (MONTH - 7200) // jobs
            labels = f'instance="n{job % 512 // 8}",vendor="nvidia",device="{job % 8}",slurm_job="{job}",'
            labels += f'user="u{job % 500}",account="a{job % 50}",since="{since}.0{job:011}"'
            for seconds in (60, 2400, 4800, 7200):
                value = (
                    int(seconds < 7200)
                    if "share" in name
                    else (since if first is None else first) + gain * seconds
                )
                yield f"accel_workload_{name}{labels}}} {value:.0f} {since + seconds}\n"


def bills(bench):
    """A month of jobs by account and with prices, at a tenth of the size and at the whole."""
    (prices := bench.folder() / "prices.yaml").write_text("{kwh: 0.25, models: {H100: 2}}")
    start = int(time.time() - MONTH) // (486 * 3600) * 486 * 3600 + 3600
    period = [time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(moment)) for moment in (start, start + MONTH + 60)]
    for jobs in (JOBS // 10, JOBS):
        with closing(Backfilled(bench.folder(), _month(jobs, start))) as server:
            flags = "--since", period[0], "--until", period[1], "--by=account", "--format=json"
            form = {
                "query": "sum by (account) (increase(accel_workload_energy_joules_total[30d]))",
                "time": start + MONTH,
            }
            peer = _seconds(lambda: get(f"{server.url}/api/v1/query?{urllib.parse.urlencode(form)}"))  # noqa: B023
            for more in ((), ("--prices", prices)):
                began = time.perf_counter()
                with subprocess.Popen(
                    [COMMAND, "report", "--prometheus", server.url, *flags, *more], stdout=subprocess.PIPE
                ) as command:
                    assert json.load(command.stdout)["device_hours"] == 2 * jobs
                    peak = os.wait4(command.pid, 0)[2].ru_maxrss >> 10
                seconds = time.perf_counter() - began
                print(
                    f"  {jobs:,} jobs{' with prices' * bool(more)}: {seconds:.1f} s and {peak} MiB;",
                    f"one increase() {peer:.2f} s, ratio {seconds / peer:.0f}",
                    flush=True,
                )
