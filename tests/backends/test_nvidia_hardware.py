"""Needs a real NVIDIA GPU, nvidia-smi and PyTorch with CUDA. It skips without them, in CI too."""

import shutil
import statistics
import subprocess
import sys
import time

import pytest

from tests.support.running import Daemon, Process, eventually

LOAD = """
import sys, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
b = torch.empty_like(a)
print("running", torch.cuda.get_device_properties(0).uuid, flush=True)
while True:
    for _ in range(50):
        torch.matmul(a, a, out=b) if sys.argv[1] == "compute" else b.copy_(a)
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


def torch_python():
    for python in filter(None, (sys.executable, shutil.which("python3"))):
        if (
            subprocess.run(
                [python, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True
            ).returncode
            == 0
        ):
            return python
    return pytest.skip("needs PyTorch with CUDA")


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("load", ["compute", "memory"])
def test_the_exporter_agrees_with_nvidia_smi_under_load(own, tmp_path, load):
    worker = own(Process([torch_python(), "-c", LOAD, load], tmp_path / "load.log"))
    eventually(lambda: "running" in worker.log(), 120)
    uuid = "GPU-" + worker.log().split("running ")[1].split()[0]
    exporter = own(Daemon(tmp_path / "daemon.log", "--poll.interval", "500ms"))
    device = exporter.until(lambda m: m.find("accel_device_info", uuid=uuid)).labels(
        "accel_device_info", uuid=uuid
    )["device"]
    time.sleep(5)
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
