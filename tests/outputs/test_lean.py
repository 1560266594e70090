import json
import re

import pytest
import yaml

from exporter.model import catalogue as m
from exporter.outputs import lean
from tests.support import needs, nvml
from tests.support.dashboards import board, run_pbs_and_lsf_jobs, run_queries
from tests.support.kubelet import pod
from tests.support.running import once, refusal, run
from tests.support.trees import A, amd_card, job_record

DEPLOY = needs.PROJECT / "deploy"
LEAN = {"preset": "lean"}


def test_an_h100_with_18_links_and_a_job_has_at_most_45_series(root, gpus, watch):
    address = gpus.add(**nvml.NVLINK | {"field91": 18}, max_clock1=1980)
    job_record(root, 7, "0")
    full, short = watch(), watch(metrics=LEAN)
    short.poll.until(lambda metrics: metrics("accel_workload_compute_delivered_seconds_total"))
    full.poll.until(lambda metrics: metrics("accel_workload_compute_delivered_seconds_total"))
    everything, kept = full.poll().samples, short.poll().samples
    of_device = [sample for sample in kept if sample.labels.get("device") == address]
    assert 30 < len(of_device) <= 45 < len(everything) / 3
    assert len(kept) - len(of_device) <= 8
    assert short.poll().by("state", "accel_device_state") == {"ok": 1}


def test_the_rules_read_nothing_else():
    groups = [
        g for path in (DEPLOY / "prometheus").iterdir() for g in yaml.safe_load(path.read_text())["groups"]
    ]
    text = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    read = set(re.findall(r"(?<![\w:])accel_\w+", text))
    assert len(read) > 10
    assert read <= {metric.name for metric, labels in lean.KEPT.items() if not labels}


def test_the_panels_and_the_report_work_from_a_real_prometheus(root, gpus, kubelet, daemon, prometheus):
    gpus.add(**nvml.NVLINK)
    run_pbs_and_lsf_jobs(root, gpus)
    amd_card(root, gpu_busy_percent=0)
    kubelet.pods = [pod("forgotten", A)]
    job_record(root, 7, "0", gres="1 /dev/nvidia7")
    flag = "--metrics.preset=lean"
    server = prometheus(daemon("--demo", flag, interval="300ms"), daemon(flag))
    for name in ("fleet", "workloads", "job"):
        assert run_queries(server, board(name)) > 12, name
    device = board("device")
    rows = [place for place, panel in enumerate(device["panels"]) if panel["type"] == "row"]
    assert run_queries(server, device | {"panels": device["panels"][: rows[1]]}) >= 10
    assert server.query("accel_link_up") == []
    done = run("report", "--prometheus", server.url, "--job", "7", "--format", "json")
    assert done.returncode == 0, done.stderr
    job = json.loads(done.stdout)
    assert job["energy_kwh"] / job["device_hours"] == pytest.approx(0.6125, rel=0.2)
    assert (job["peak_memory_bytes"], "compute" in job["verdict_hours"]) == (40000 << 20, True)


def test_include_adds_to_it_exclude_takes_away_and_other_exporters_names_stay(root, gpus, config_file):
    gpus.add(**nvml.NVLINK)
    chosen = LEAN | {"include": ["accel_link_up", "accel_clock_*"], "exclude": ["accel_power_watts"]}
    metrics = once(root, "--config.file", config_file(metrics=chosen), "--compat", "dcgm")
    assert metrics.by("link", "accel_link_up") == {"nvlink0": 1, "nvlink1": 1}
    assert metrics.by("domain", "accel_clock_hertz").keys() == {"core", "memory", "video"}
    assert metrics.by("sensor", "accel_temperature_celsius") == {"chip": 61}
    assert (metrics("accel_power_watts"), metrics("DCGM_FI_DEV_POWER_USAGE")) == (None, 612.5)


def test_a_backend_that_fails_is_still_shown(root, plugin):
    plugin("broken", "raise RuntimeError")
    assert once(root, "--metrics.preset", "Lean").by("backend", m.BACKEND_UP.name) == {"broken": 0}
    assert "lean" in refusal("--metrics.preset", "leen")
