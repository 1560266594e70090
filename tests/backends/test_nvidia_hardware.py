"""Needs a real NVIDIA GPU, nvidia-smi and PyTorch with CUDA. It skips without them, in CI too."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import time

import pytest

from tests.support import needs
from tests.support.running import Daemon, Process, eventually

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")

LOAD = """
import sys, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
b, host = torch.empty_like(a), a.cpu().pin_memory()
step = {
    "compute": lambda: torch.matmul(a, a, out=b),
    "memory": lambda: b.copy_(a),
    "transfer": lambda: b.copy_(host, non_blocking=True),
    "underfed": lambda: torch.cuda._sleep(10**6),
}[sys.argv[1]]
print("running", torch.cuda.get_device_properties(0).uuid, flush=True)
while True:
    for _ in range(50):
        step()
    torch.cuda.synchronize()
"""
# nvidia-smi's field: our series, its unit in ours, and the difference allowed between two moments.
FIELDS = {
    "utilization.gpu": ("accel_utilization_ratio", {}, 0.01, {"abs": 0.1}),
    "memory.used": ("accel_memory_used_bytes", {}, 2**20, {"rel": 0.02}),
    "temperature.gpu": ("accel_temperature_celsius", {"sensor": "chip"}, 1, {"abs": 3}),
    "power.draw": ("accel_power_watts", {}, 1, {"rel": 0.1}),
    "clocks.sm": ("accel_clock_hertz", {"domain": "core"}, 1e6, {"rel": 0.1}),
}
NOBODY = "--reuid=65534", "--regid=65534", "--clear-groups", "--bounding-set=-all", "--no-new-privs"


@pytest.fixture(scope="module")
def torch_python():
    for python in filter(None, (sys.executable, shutil.which("python3"))):
        probe = [python, "-c", "import torch; assert torch.cuda.is_available()"]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return python
    return pytest.skip("needs PyTorch with CUDA")


@pytest.fixture
def start(own, tmp_path):
    def daemon(**options):
        return own(Daemon(tmp_path / "daemon.log", "--poll.interval=500ms", "--backends=nvidia", **options))

    return daemon


@pytest.mark.parametrize("load", ["compute", "memory", "transfer", "underfed"])
def test_the_exporter_agrees_with_nvidia_smi_under_load(own, tmp_path, torch_python, start, load):
    worker = own(Process([torch_python, "-c", LOAD, load], tmp_path / "load.log"))
    eventually(lambda: "running" in worker.log(), 120)
    uuid = "GPU-" + worker.log().split("running ")[1].split()[0]
    exporter = start()
    device = exporter.after_polls(10).labels("accel_device_info", uuid=uuid)["device"]
    theirs, ours = [], []
    for _ in range(8):
        ours.append(exporter.after_polls(1))
        query = ["nvidia-smi", "-i", uuid, f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits"]
        theirs.append(subprocess.run(query, capture_output=True, text=True, check=True).stdout.split(","))
    for column, (family, labels, unit, allowed) in enumerate(FIELDS.values()):
        expected = statistics.median(float(row[column]) * unit for row in theirs)
        assert statistics.median(m(family, device=device, **labels) for m in ours) == pytest.approx(
            expected, **allowed
        ), family
    if ours[-1].find("accel_pipe_active_ratio", device=device):
        assert ours[-1].labels("accel_bottleneck", device=device)["kind"] == load


def test_a_user_without_privileges_gets_every_family_that_root_gets(start):
    if os.geteuid():
        pytest.skip("needs root, to compare with")
    families = []
    for prefix in ([], [needs.program("setpriv"), *NOBODY]):
        exporter = start(prefix=prefix, cwd="/")
        families.append({sample.name for sample in exporter.after_polls(3).samples})
        exporter.close()
    assert families[0] == families[1] >= {"accel_power_watts"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_it_recovers_when_the_child_that_holds_the_driver_fails(start, how):
    def joules(metrics):
        return sum(metrics.by("device", "accel_energy_joules_total").values())

    exporter = start()
    before = joules(exporter.after_polls(2))
    (child,) = exporter.children()
    child.send_signal(how)
    exporter.until(lambda metrics: metrics("accel_exporter_restarts_total"))
    time.sleep(1.5)
    metrics = exporter.until(lambda metrics: all(metrics.by("device", "accel_device_up").values()))
    assert joules(metrics) > before
    assert not child.is_running()
