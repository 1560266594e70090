"""python -m benchmarks [NAME...]. Without a name, all but gpu, pythons, soak, report, bills, ledger, collect and writes."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from os import environ
from pathlib import Path

from benchmarks import probe
from benchmarks.bench import Bench, installed, installed_python
from benchmarks.fleet import top, why
from benchmarks.ledger import collect, ledger, writes
from benchmarks.report import bills, report
from benchmarks.soak import soak
from exporter.demo import tree
from tests.support import needs, nvml, trees
from tests.support.kubelet import Kubelet, pod
from tests.support.running import Process, free_port

# Polls until the exporter has seen that its error counts stand still, and so costs what it goes on to cost.
SETTLING_POLLS = 14


# An H100 that trains: what it measures differs from one poll to the next.
WORKING = {
    "utilization": "94 ~6",
    "memory_utilization": "28 ~6",
    "temperature": "58 ~6",
    "field82": "51 ~6",
    "power": "590000 ~60000",
    "clock0": "1890 ~90",
    "clock1": "1890 ~90",
    **{
        f"gpm{number}": f"{lowest} ~6"
        for number, lowest in {1: 94, 2: 90, 3: 38, 5: 75, 10: 30, 20: 97, 21: 297}.items()
    },
}
LINKS = {"busy NVLinks": {}, "quiet NVLinks": {"field138": 1000, "field139": 2000}}


def row(what, value, unit, target=None, peer=None):
    judged = value if peer is None else value / peer
    ratio = f"1/{1 / judged:.0f}" if 0 < judged < 0.2 else f"{judged:.2f}"
    beside = "" if peer is None else f"peer {peer:.3g} {unit}, ratio {ratio}"
    goal = "" if target is None else f"target {target:.3g}: {'met' if judged <= target else 'MISSED'}"
    print(f"  {what:<44}{value:>8.3g} {unit:<4} {beside:<36}{goal}".rstrip(), flush=True)


def against(bench, root, peer, port, latency_target=None, cpu_targets=None, **options):
    """`cpu_targets` are by the number of polls to a scrape. The defaults have three, at a scrape every 15 s."""
    for polls, target in (cpu_targets or {1: None}).items():
        with closing(bench.exporter(root, "--poll.interval=250ms", **options)) as ours:
            ours.after_polls(SETTLING_POLLS)
            cpu = probe.cpu_per_cycle([(ours.ps, ours.port), (peer.ps, port)], 0.25 * polls, 90 // polls)
        row(f"CPU for a scrape and its polls, {polls}", cpu[0], "ms", target, cpu[1])
    with closing(bench.exporter(root, **options)) as ours:
        time.sleep(5.5)
        print(f"  series: ours {probe.Scraper(ours.port).series()}, peer {probe.Scraper(port).series()}")
        (median, p99), (peer_median, peer_p99) = probe.latencies([ours.port, port])
        row("scrape, median", median, "ms", latency_target, peer_median)
        row("scrape, p99", p99, "ms", peer=peer_p99)
        row("PSS", probe.mebibytes(ours.ps), "MiB", peer=probe.mebibytes(peer.ps))


def node_exporter_on(bench, root):
    port = free_port()
    collectors = "--collector.disable-defaults", "--collector.drm", "--collector.hwmon"
    command = [
        needs.program("prometheus-node-exporter"),
        *collectors,
        f"--path.sysfs={root}/sys",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    return bench.peer(command, port), port


def node_exporter(bench):
    """Eight RX 6900 XTs, beside node_exporter's drm and hwmon collectors."""
    root = bench.radeons()
    peer = node_exporter_on(bench, root)
    print("  with heat, power and clocks that change at every poll")
    bench.keep_changing(root)
    against(bench, root, *peer, 1 / 34, {3: 1.0, 1: None})


def nvitop(bench):
    """Eight working H100s with 18 busy NVLinks each on the NVML stand-in, beside nvitop-exporter."""
    for jobs in (False, True):
        print("  each held by a Slurm job, whose records are written" if jobs else "  without a process")
        (root, environment), port = bench.h100s(jobs=jobs, **WORKING), free_port()
        with closing(bench.peer(nvml.nvitop_command(port, 0.25), port, env=environment)) as peer:
            against(bench, root, peer, port, None, {1: 0.4}, env=environment)


def calls(bench):
    """What one H100 with a process is asked in a poll."""
    for name, keys in (LINKS | {"no NVLinks": {"field91": 0}}).items():
        tally = bench.folder() / "tally"
        root, environment = bench.h100s(1, tally, process0="4242 1000000 50", **keys)
        with closing(bench.exporter(root, "--poll.interval=200ms", env=environment)) as daemon:
            first, before = daemon.after_polls(SETTLING_POLLS), tally.read_text()
            polls = daemon.after_polls(60)("accel_exporter_polls_total") - first("accel_exporter_polls_total")
            marks = tally.read_text().removeprefix(before)
        row(f"{name}: calls", marks.count("c") / polls, "")
        row(f"{name}: fields", marks.count("f") / polls, "")


def percent_of_a_core(daemons, seconds):
    """At the default interval, each scraped every 15 s."""
    return [ms / 150 for ms in probe.cpu_per_cycle([(d.ps, d.port) for d in daemons], 15, seconds // 15)]


def alone(bench, name, root, devices, most_memory=None, most_cpu=None, **options):
    starts = []
    for _ in range(5):
        began = time.monotonic()
        with closing(bench.exporter(root, **options)) as daemon:
            assert len(daemon.scrape().find("accel_power_watts")) == devices
            starts.append(time.monotonic() - began)
    row(f"{name}: start to first complete scrape", statistics.median(starts), "s", 1)
    with closing(bench.exporter(root, **options)) as daemon:
        time.sleep(5 * SETTLING_POLLS)
        row(f"{name}: CPU", percent_of_a_core([daemon], 45)[0], "%", most_cpu)
        row(f"{name}: PSS", probe.mebibytes(daemon.ps), "MiB", most_memory)
        row(f"{name}: resident", probe.mebibytes(daemon.ps, "rss"), "MiB")


def footprint(bench):
    """Default settings, eight devices, with this machine's /proc; each exporter runs alone."""
    radeons = bench.radeons(busy=0)
    h100s, environment = bench.h100s()
    (h100s / "proc").symlink_to("/proc")
    alone(bench, "AMD", radeons, 8, 44)
    alone(bench, "NVIDIA", h100s, 8, 60, env=environment)
    bench.enter_context(closing(Kubelet(h100s))).pods = [
        pod(f"pod-{n}", f"nvidia{n % 8}") for n in range(110)
    ]
    daemon = bench.exporter(h100s, "--poll.interval=200ms", "--compat=dcgm", env=environment)
    daemon.after_polls(30)
    row("NVIDIA, kubelet and --compat: resident", probe.mebibytes(daemon.ps, "rss"), "MiB")


def sampling(bench):
    """Eight busy cards' perf blocks at 20 Hz, through the ioctl shim."""
    root = bench.radeons(busy=90)
    for number in range(8):
        trees.shim_card(root, number, {("STATUS", bit): bit / 31 for bit in range(32)})
    environment = {**environ, "LD_PRELOAD": trees.build_shim(bench.folder())}
    on, off = (
        bench.exporter(root, config=f"backends: {{amd: {{sample_rate: {rate}}}}}", env=environment)
        for rate in (20, 0)
    )
    with_sampling, without = percent_of_a_core([on, off], 30)
    assert len(on.scrape().find("accel_block_busy_ratio", block="GRBM")) == 8
    row("CPU of the whole exporter", with_sampling, "%", 1)
    row("the same without sampling", without, "%")


def scale(bench):
    """Copies of one card. Figures are per series, above what an exporter with no device costs."""
    (card,) = (needs.capture("amd/rx6900xt", bench.folder()) / "sys/bus/pci/devices").iterdir()
    measured, eight = {}, None
    for count in (0, 8, 80, 800):
        root = bench.folder()
        for number in range(count):
            shutil.copytree(
                card, root / f"sys/bus/pci/devices/{number >> 8:04x}:{number & 255:02x}:00.0", symlinks=True
            )
        with closing(
            bench.exporter(root, "--poll.interval=1s", config="backends: {amd: {sample_rate: 0}}")
        ) as daemon:
            daemon.after_polls(SETTLING_POLLS)
            (cpu,) = probe.cpu_per_cycle([(daemon.ps, daemon.port)], 1, 15)
            measured[count] = cpu, probe.mebibytes(daemon.ps), probe.Scraper(daemon.port).series()
        cpu, memory, series = (now - base for now, base in zip(measured[count], measured[0], strict=True))
        if count:
            per_series = 1000 * cpu / series, 1024 * memory / series
            eight = eight or per_series
            row(
                f"{count} devices, {series} series: CPU",
                per_series[0],
                "us",
                None if count == 8 else round(eight[0], 1),
            )
            row(f"{count} devices: PSS", per_series[1], "KiB", None if count == 8 else round(eight[1], 1))


def processes(bench):
    """Default settings, eight idle cards, on a host with 10,000 more processes."""
    for _ in range(10_000):
        sleeper = subprocess.Popen(["sleep", "300"])
        bench.callback(sleeper.wait)
        bench.callback(sleeper.kill)
    daemon = bench.exporter(bench.radeons(busy=0))
    row("CPU", percent_of_a_core([daemon], 60)[0], "%")
    row("PSS", probe.mebibytes(daemon.ps), "MiB")


def settings(bench):
    """Eight RX 6900 XTs: what a setting saves, beside the defaults, for one poll and one scrape."""
    root, newer = bench.radeons(), "gaudi,jetson,neuron,rebellions,tpu"
    start = partial(bench.exporter, root, "--poll.interval=250ms", config="backends: {amd: {sample_rate: 0}}")
    daemons = {
        "defaults": start(),
        "the lean preset": start("--metrics.preset=lean"),
        "without five backends that find nothing": start(f"--backends.disabled={newer}"),
        "kept on one core": start(prefix=("taskset", "--cpu-list", "0")),
    }
    daemons["kept on one core"].after_polls(SETTLING_POLLS)
    usual, *others = probe.cpu_per_cycle([(d.ps, d.port) for d in daemons.values()], 0.25, 240)
    memory = probe.mebibytes(daemons.pop("defaults").ps, "uss")
    for (name, daemon), cpu in zip(daemons.items(), others, strict=True):
        row(f"{name}: CPU", cpu, "ms", peer=usual)
        row(f"{name}: private", probe.mebibytes(daemon.ps, "uss"), "MiB", peer=memory)


WITHOUT_STAGES = """
import sys
from exporter.commands.main import main
from exporter.daemon import parts

every, left_out = parts.stages, sys.argv.pop(1).split()
parts.stages = lambda *given: [stage for stage in every(*given) if stage.name not in left_out]
main()
"""


def stages(bench):
    """Eight RX 6900 XTs whose sensors change: three polls and a scrape with stages left out, beside node_exporter."""
    root, python = bench.radeons(), installed_python()
    bench.keep_changing(root)
    peer, port = node_exporter_on(bench, root)
    names = (
        "nothing",
        "health",
        "roofline",
        "accounting",
        "health roofline accounting activity workloads inventory",
    )
    daemons = [
        bench.exporter(
            root, "--poll.interval=250ms", prefix=(python, "-I", "-c", WITHOUT_STAGES), command=name
        )
        for name in names
    ]
    daemons[-1].after_polls(SETTLING_POLLS)
    *ours, theirs = probe.cpu_per_cycle([*((d.ps, d.port) for d in daemons), (peer.ps, port)], 0.75, 40)
    for name, cpu in zip(names, ours, strict=True):
        row(f"without {'any stage' if ' ' in name else name}", cpu, "ms", peer=theirs)


def pythons(bench):
    """The same, on each Python that PYTHONS names, with the locked packages."""
    root, daemons = bench.radeons(), {}
    for python in environ["PYTHONS"].split():
        subprocess.run([python, "-m", "venv", folder := bench.folder()], check=True)
        pip = folder / "bin/pip", "install", "--quiet", "--requirement", "requirements.lock", "."
        subprocess.run(pip, check=True, capture_output=True, cwd=needs.PROJECT)
        version = subprocess.check_output([python, "--version"], text=True).strip()
        daemons[version] = bench.exporter(
            root, "--poll.interval=250ms", command=folder / "bin/accel-exporter"
        )
    bench.keep_changing(root)
    peer, port = node_exporter_on(bench, root)
    daemons[version].after_polls(SETTLING_POLLS)
    *ours, theirs = probe.cpu_per_cycle(
        [*((d.ps, d.port) for d in daemons.values()), (peer.ps, port)], 0.75, 40
    )
    for (version, daemon), cpu in zip(daemons.items(), ours, strict=True):
        row(f"{version}: CPU", cpu, "ms", peer=theirs)
        row(f"{version}: PSS", probe.mebibytes(daemon.ps), "MiB")


def paced(bench):
    """Eight RX 6900 XTs, scraped at every third poll as Prometheus would, so that each scrape is of a new poll."""
    ours = bench.exporter(
        bench.radeons(), "--poll.interval=100ms", config="backends: {amd: {sample_rate: 0}}"
    )
    _, port = node_exporter_on(bench, bench.radeons())
    median, peer_median = probe.paced_latencies([ours.port, port], 0.3, 100)
    row("scrape, median", median, "ms", peer=peer_median)


def work(bench):
    """Work folders at the limits, read while a card is polled and scraped."""
    meter = dict.fromkeys(("matmul_retired", "tensix_inst", "noc_txns", "noc_bytes"), 123_456_789)
    rows = [json.dumps({"id": f"run-{n}", "shape": [512, 512, n], "work": meter}) for n in range(1000)]
    ledger = ",".join(rows)
    folders = {
        "a 250 MiB ledger": {
            "l.json": '{"rows": [' + ",".join([ledger] * ((250 << 20) // len(ledger))) + "]}"
        },
        "400 files of 1,000 lines": {f"{n}.jsonl": "\n".join(rows) for n in range(400)},
    }
    for name, files in folders.items():
        root, meters = bench.folder(), bench.folder()
        trees.amd_card(root)
        with closing(bench.exporter(root, "--work.directory", meters, "--poll.interval=1s")) as daemon:
            scraper, waits = probe.Scraper(daemon.port), []
            tree.write(meters, files)
            began = time.monotonic()
            while scraper.series() < 1000:
                waits.append(scraper.seconds)
                time.sleep(0.1)
            row(f"{name}: read in", time.monotonic() - began, "s")
            row(f"{name}: slowest scrape", 1000 * max(waits), "ms")
            daemon.after_polls(3)
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.ps.pid}/status").read_text())[1]
            row(f"{name}: peak resident", int(peak) / 1024, "MiB", 192)


def health(bench):
    """The health command on eight H100s, beside a Python that starts and does nothing."""
    root, environment = bench.h100s()
    commands = {
        "python": [installed_python(), "-I", "-c", "pass"],
        "asking the daemon": [installed(), "health", "--url", bench.exporter(root, env=environment).url],
        "reading the devices": [installed(), "health", "--path.rootfs", root],
    }
    times = {name: [] for name in commands}
    for name in [*commands] * 5 + [*commands][:2] * 45:
        began = time.perf_counter()
        subprocess.run(commands[name], check=True, capture_output=True, env=environment)
        times[name].append(1000 * (time.perf_counter() - began))
    python = statistics.median(times.pop("python"))
    for name, taken in times.items():
        row(name, statistics.median(taken), "ms", peer=python)


def run(bench):
    """`run` beside a command that sleeps, on eight H100s with 18 busy NVLinks each."""
    root, environment = bench.h100s()
    (root / "proc").symlink_to("/proc")
    command = [installed(), "run", "--path.rootfs", root, "--", "sleep", "60"]
    with closing(Process(command, bench.folder() / "log", env=environment)) as process:
        time.sleep(15)
        before = probe.cpu_seconds(process.ps)
        time.sleep(40)
        row("CPU", (probe.cpu_seconds(process.ps) - before) / 40 * 100, "%", 2)


LIBRARY_PROGRAM = """
import json, statistics, time, exporter

def median_ms(call, times):
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        call()
        taken.append(1000 * (time.perf_counter() - began))
    return statistics.median(taken)

def window():
    with exporter.measure() as m:
        pass
    assert len(m.devices) == 8

figures = {"an empty window alone": median_ms(window, 5), "a snapshot alone": median_ms(exporter.snapshot, 5)}
with exporter.measure():
    figures["an empty window inside another"] = median_ms(window, 50)
    figures["a snapshot inside a window"] = median_ms(exporter.snapshot, 50)
print(json.dumps(figures))
"""
NVITOP_PROGRAM = """
import time
began = time.perf_counter()
import nvitop
assert len(nvitop.take_snapshots(gpu_processes=False).devices) == 8
first = time.perf_counter()
time.sleep(2)  # It keeps its readings for a second.
again = time.perf_counter()
nvitop.take_snapshots(gpu_processes=False)
print(1000 * (first - began), 1000 * (time.perf_counter() - again))
"""


def library(bench):
    """`measure()` and `snapshot()` on eight H100s with 18 busy NVLinks each, beside nvitop's `take_snapshots()`."""
    root, environment = bench.h100s()
    (root / "proc").symlink_to("/proc")
    environment |= {"ACCEL_EXPORTER_PATH_ROOTFS": str(root)}
    output = partial(subprocess.check_output, env=environment, cwd=bench.folder())
    # nvitop logs each call that the stand-in lacks.
    first, again = map(
        float, output([sys.executable, "-c", NVITOP_PROGRAM], stderr=subprocess.DEVNULL).split()
    )
    figures = json.loads(output([installed_python(), "-c", LIBRARY_PROGRAM]))
    for name, taken in figures.items():
        row(name, taken, "ms", peer=first if name.endswith("alone") else again)


def gpu(bench):
    """This machine's own NVIDIA GPUs: alone at default settings, then beside nvitop-exporter."""
    models = subprocess.check_output(
        [needs.program("nvidia-smi"), "--query-gpu=name", "--format=csv,noheader"], text=True
    ).splitlines()
    alone(bench, f"{len(models)} x {models[0].removeprefix('NVIDIA ')}", "/", len(models))
    port = free_port()
    against(bench, "/", bench.peer(nvml.nvitop_command(port, 0.25), port), port)


USUAL = (
    node_exporter,
    nvitop,
    calls,
    settings,
    stages,
    paced,
    footprint,
    sampling,
    scale,
    processes,
    work,
    health,
    run,
    library,
    top,
    why,
)
BENCHMARKS = {
    one.__name__: one for one in (*USUAL, gpu, pythons, soak, report, bills, ledger, collect, writes)
}

for name in sys.argv[1:] or [one.__name__ for one in USUAL]:
    if name not in BENCHMARKS:
        sys.exit(f"no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    print(f"{name}: {BENCHMARKS[name].__doc__}", flush=True)
    with Bench() as bench:
        BENCHMARKS[name](bench)
