import json
import os
import threading
import time
from pathlib import Path

import pytest

from exporter.demo import tree
from tests.support import nvml
from tests.support.dashboards import run_queries
from tests.support.kubelet import pod
from tests.support.running import once
from tests.support.trees import A

GPU0 = "GPU-00000000-1111-2222-3333-444444444444"


def dashboard(variables, panels):
    return {
        "templating": {
            "list": [
                {"type": "query", "name": label, "query": f"label_values({family}, {label})"}
                for label, family in variables.items()
            ]
        },
        "panels": [{"expr": expression} for expression in panels],
    }


# The families and label filters that the two vendors' dashboards use.
BY_GPU = '{instance=~"$instance",gpu=~"$gpu"}'
BY_POD = ",".join(f'{label}=~"${label}"' for label in ("hostname", "device", "namespace", "pod", "container"))
BY_CORE = f'{{{BY_POD},core=~"$core"}}'
DASHBOARDS = [
    dashboard(
        dict.fromkeys(("instance", "gpu"), "DCGM_FI_DEV_GPU_TEMP"),
        [
            f"DCGM_FI_{name}{BY_GPU}"
            for name in (
                "DEV_GPU_TEMP",
                "DEV_POWER_USAGE",
                "DEV_SM_CLOCK",
                "DEV_GPU_UTIL",
                "DEV_FB_USED",
                "PROF_PIPE_TENSOR_ACTIVE",
            )
        ],
    ),
    dashboard(
        dict.fromkeys(("hostname", "device", "namespace", "pod", "container"), "furiosa_npu_alive")
        | {"core": "furiosa_npu_core_utilization"},
        [
            *(f"furiosa_npu_{name}{{{BY_POD}}}" for name in ("alive", "hw_power", "hw_temperature")),
            f"furiosa_npu_core_frequency{BY_CORE}",
            f"rate(furiosa_npu_task_execution_cycle{BY_CORE}[1m]) / rate(furiosa_npu_total_cycle_count{BY_CORE}[1m])",
        ],
    ),
]


def test_it_is_off_by_default(root, gpus):
    gpus.add()
    tree.Rngd(root, 0, A)
    assert all(sample.name.startswith("accel_") for sample in once(root).samples)


def test_dcgm_names_units_and_labels(root, gpus, kubelet):
    gpus.add(field83=5_000_000)
    kubelet.pods = [pod("trainer", GPU0)]
    metrics = once(root, "--compat", "DCGM", env={**os.environ, "NODE_NAME": "node-1"})
    assert {
        s.name.removeprefix("DCGM_FI_"): s.value for s in metrics.samples if s.name.startswith("DCGM")
    } == {
        "DEV_SM_CLOCK": 1980,
        "DEV_MEM_CLOCK": 2619,
        "DEV_GPU_TEMP": 61,
        "DEV_MEMORY_TEMP": 54,
        "DEV_POWER_USAGE": 612.5,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 5_000_000,
        "DEV_PCIE_REPLAY_COUNTER": 0,
        "DEV_GPU_UTIL": 97,
        "DEV_MEM_COPY_UTIL": 31,
        "DEV_ENC_UTIL": 4,
        "DEV_DEC_UTIL": 9,
        "DEV_FB_USED": 40000,
        "DEV_FB_RESERVED": 479,
        "DEV_FB_FREE": 41080,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 0,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 0,
        "DEV_ROW_REMAP_FAILURE": 0,
        "PROF_GR_ENGINE_ACTIVE": 0.97,
        "PROF_PIPE_TENSOR_ACTIVE": 0.78,
        "PROF_DRAM_ACTIVE": 0.33,
        "PROF_PCIE_TX_BYTES": 100 << 20,
        "PROF_PCIE_RX_BYTES": 300 << 20,
    }
    assert metrics.labels("DCGM_FI_DEV_GPU_TEMP") == {
        "gpu": "0",
        "UUID": GPU0,
        "pci_bus_id": "00000000:DA:00.0",
        "device": "nvidia7",
        "modelName": "NVIDIA H100 80GB HBM3",
        "Hostname": "node-1",
        "hostname": "node-1",
        "DCGM_FI_DRIVER_VERSION": "590.48.01",
        "namespace": "team",
        "pod": "trainer",
        "container": "main",
    }


def test_dcgm_series_repeat_nothing_for_mig_or_for_sharing_pods(root, gpus, kubelet):
    gpus.add()
    gpus.add(**nvml.mig(0, 3, "2g.20gb", used=77, uuid="MIG-a") | nvml.mig(1, 4))
    kubelet.pods = [pod("one", f"{GPU0}::0"), pod("two", f"{GPU0}::1"), pod("three", "MIG-a")]
    metrics = once(root, "--compat", "dcgm")
    assert metrics.by("gpu", "DCGM_FI_DEV_POWER_USAGE", pod="") == {"0": 612.5, "1": 612.5}
    assert len(metrics.find("DCGM_FI_DEV_POWER_USAGE")) == 2
    assert metrics("DCGM_FI_DEV_FB_USED", GPU_I_ID="3", GPU_I_PROFILE="2g.20gb", pod="three") == 77


def test_furiosa_names_units_and_labels(root, kubelet):
    npu = tree.Rngd(root, 0, A)
    npu.allocate({range(4): 1 << 30})
    npu.count(1, 1000, 250)
    kubelet.pods = [pod("server", f"{npu.uuid}_cores_0-3")]
    metrics = once(root, "--compat", "furiosa")
    assert metrics.by("label", "furiosa_npu_hw_temperature", core="0-7") == {"peak": 35, "ambient": 31}
    assert metrics.by("pod", "furiosa_npu_hw_power", label="rms") == {"": 40, "server": 40}
    assert (
        metrics(
            "furiosa_npu_task_execution_cycle",
            core="1",
            pod="server",
            arch="rngd",
            device="npu0",
            uuid=npu.uuid,
        )
        == 250
    )
    assert metrics("furiosa_npu_core_frequency", core="7", pod="") == 2000
    assert "# TYPE furiosa_npu_total_cycle_count counter" in metrics.text


def test_the_vendors_dashboards_get_data_from_a_real_prometheus(root, gpus, kubelet, daemon, prometheus):
    """VENDOR_DASHBOARDS may name a folder of the vendors' own JSON files, which are then run too."""
    gpus.add()
    npu = tree.Rngd(root, 0, A)
    npu.allocate({range(8): 1 << 30})
    kubelet.pods = [pod("server", npu.uuid), pod("trainer", GPU0)]
    stop = threading.Event()

    def work():
        while not stop.wait(0.02):
            npu.count(0, time.monotonic_ns(), time.monotonic_ns() // 2)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        exporter = daemon("--compat", "dcgm,furiosa")
        exporter.until(lambda metrics: metrics("furiosa_npu_alive", pod="server"))
        server = prometheus(exporter)
        assert [run_queries(server, board) for board in DASHBOARDS] == [8, 11]
        for path in Path(os.environ.get("VENDOR_DASHBOARDS", os.devnull)).glob("*.json"):
            assert run_queries(server, json.loads(path.read_text())) > 5
        assert server.value('furiosa_npu_core_utilization{core="0"}') == pytest.approx(50, abs=1)
    finally:
        stop.set()
        worker.join()
