import json
import os
import re
import threading
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest

from exporter.commands.coverage import queries as coverage
from exporter.demo import tree
from tests.support import nvml, trees
from tests.support.dashboards import run_queries
from tests.support.kubelet import pod
from tests.support.running import eventually, get, once, refusal
from tests.support.trees import A

GPU0 = "GPU-00000000-1111-2222-3333-444444444444"


def fields(metrics):
    return {s.name.removeprefix("DCGM_FI_"): s.value for s in metrics.samples if s.name.startswith("DCGM")}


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
    dashboard(
        {"UUID": "DCGM_FI_DEV_FB_TOTAL"},
        [
            'sum by (Hostname, modelName, gpu) (avg_over_time(DCGM_FI_PROF_NVLINK_RX_BYTES{UUID=~"$UUID"}[1m]))',
            "DCGM_FI_DEV_POWER_USAGE / DCGM_FI_DEV_POWER_MGMT_LIMIT_MAX",
            "DCGM_FI_DEV_SM_CLOCK / DCGM_FI_DEV_MAX_SM_CLOCK",
            "avg(DCGM_FI_PROF_SM_ACTIVE + DCGM_FI_PROF_PIPE_FP32_ACTIVE)",
        ],
    ),
    dashboard(
        dict.fromkeys(("gpu_uuid", "gpu_id", "pod"), "gpu_health"),
        [
            'gpu_gfx_activity{gpu_uuid="$gpu_uuid",gpu_id="$gpu_id",card_model=~"102-D67305-00|other"}',
            'gpu_average_package_power{gpu_partition_id="0",pod="$pod",hostname!=""}',
            "gpu_used_vram / gpu_total_vram",
            "max(gpu_hbm_temperature) - max(gpu_edge_temperature)",
            "delta(gpu_energy_consumed[1m])",
            "sum(gpu_nodes_total)",
        ],
    ),
]
MI210 = "0000:2c:00.0"
# Each value differs from every other, so that no two fields can change places unseen.
EXTRAS = {
    **{f"field{n}": 1000 + n for n in (3, 4, 5, 6, 29, 30, 74, 76, 77, 78, 79, 269)},
    "field31": 1,
    "field161": 2,
    "field162": 3,
    "field163": 4,
    "field144": 1,
    "fans": 1,
    "fan0": 44,
    "max_clock1": 1985,
    "max_clock2": 2620,
    "threshold1": 89,
    "threshold2": 95,
    "threshold3": 87,
    "highest_limit": 710_000,
    "default_limit": 650_000,
    "licensed": 1,
    "brand": 14,
    "inforom0": "2.1",
    "inforom1": "7.16",
    "inforom2": "N/A",
    "inforom_image": "G520.0200.00.05",
}


def mi210(root):
    card = trees.amd_card(
        root, MI210, 5, product_number="102-D67305-00", unique_id="abc1", serial_number="S1"
    )
    table = {"temperature_hotspot": 66, "temperature_mem": 58, "temperature_hbm": [51, 52, 0, 0xFFFF]}
    tree.write(card, {"gpu_metrics": tree.gpu_metrics((1, 3), table), "ras/umc_err_count": "ue: 0\nce: 7"})
    return card


def mi300x(root):
    card = trees.amd_card(root, product_number="102-G30211-00")
    kinds = "replay", "l0_to_recov", "replay_rover", "nak_sent", "nak_rcvd"
    tree.write(
        card,
        {"gpu_metrics": tree.gpu_metrics((1, 8), {f"pcie_{k}_count_acc": n for n, k in enumerate(kinds, 1)})},
    )
    tree.hwmon(card, temp2_label="junction", temp2_input=70_000)
    return card


def test_amds_pcie_counters(root):
    mi300x(root)
    metrics, kinds = (
        once(root, "--compat=amd"),
        ("replay", "recovery", "replay_rollover", "nack_sent", "nack_received"),
    )
    assert [metrics(f"pcie_{kind}_count") for kind in kinds] == [1, 2, 3, 4, 5]


def test_it_is_off_by_default(root, gpus):
    gpus.add()
    tree.Rngd(root, 0, A)
    assert all(sample.name.startswith("accel_") for sample in once(root).samples)


def test_dcgm_names_units_and_labels(root, gpus, kubelet):
    gpus.add(field83=5_000_000, encoder=4, decoder=9)
    kubelet.pods = [pod("trainer", GPU0)]
    metrics = once(root, "--compat", "DCGM", env={**os.environ, "NODE_NAME": "node-1"})
    assert (
        fields(metrics).items()
        >= {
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
        }.items()
    )
    assert metrics.labels("DCGM_FI_DEV_GPU_TEMP") == {
        "gpu": "0",
        "UUID": GPU0,
        "pci_bus_id": "00000000:DA:00.0",
        "device": "nvidia0",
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
    assert metrics.by("GPU_I_ID", "DCGM_FI_DEV_FB_USED", gpu="1") == {"3": 77, "4": 13}
    assert metrics("DCGM_FI_DEV_FB_USED", gpu="0") == 40000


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


@pytest.mark.parametrize("version", [2, 3])
def test_the_vendors_dashboards_get_data_from_a_real_prometheus(
    root, gpus, kubelet, daemon, prometheus, version
):
    gpus.add(**nvml.NVLINK | EXTRAS)
    mi210(root)
    npu = tree.Rngd(root, 0, A)
    npu.allocate({range(8): 1 << 30})
    kubelet.pods = [pod("server", npu.uuid), pod("trainer", GPU0), pod("tuner", MI210)]
    stop = threading.Event()

    def work():
        while not stop.wait(0.02):
            npu.count(0, time.monotonic_ns(), time.monotonic_ns() // 2)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        exporter = daemon("--compat", "amd,dcgm,furiosa")
        exporter.until(lambda metrics: metrics("furiosa_npu_alive", pod="server"))
        server = prometheus(exporter, version=version)
        assert [run_queries(server, board) for board in DASHBOARDS] == [8, 11, 5, 9]
        assert server.value('furiosa_npu_core_utilization{core="0"}') == pytest.approx(50, abs=1)
    finally:
        stop.set()
        worker.join()


def test_the_further_dcgm_fields(root, gpus):
    gpus.add(**nvml.NVLINK | EXTRAS)
    given = fields(once(root, "--compat", "dcgm"))
    expected = {
        "ECC_SBE_VOL_TOTAL": 1003,
        "ECC_DBE_VOL_TOTAL": 1004,
        "ECC_SBE_AGG_TOTAL": 1005,
        "ECC_DBE_AGG_TOTAL": 1006,
        "RETIRED_SBE": 1029,
        "RETIRED_DBE": 1030,
        "RETIRED_PENDING": 1,
        "ROW_REMAP_PENDING": 1,
        "POWER_VIOLATION": 1074,
        "SYNC_BOOST_VIOLATION": 1076,
        "THERMAL_VIOLATION": 1269,
        "BOARD_LIMIT_VIOLATION": 1077,
        "LOW_UTIL_VIOLATION": 1078,
        "RELIABILITY_VIOLATION": 1079,
        "NVLINK_REPLAY_ERROR_COUNT_TOTAL": 4,
        "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": 6,
        "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 8,
        "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": None,
        "MAX_SM_CLOCK": 1985,
        "MAX_MEM_CLOCK": 2620,
        "VIDEO_CLOCK": 1545,
        "FAN_SPEED": 44,
        "SLOWDOWN_TEMP": 89,
        "MEM_MAX_OP_TEMP": 95,
        "GPU_MAX_OP_TEMP": 87,
        "VGPU_LICENSE_STATUS": 1,
        "POWER_MGMT_LIMIT": 700,
        "POWER_MGMT_LIMIT_MAX": 710,
        "POWER_MGMT_LIMIT_DEF": 650,
        "FB_TOTAL": 81559,
        "FB_USED_PERCENT": round(40000 / 81080, 6),
        "PCIE_RX_THROUGHPUT": 300 << 10,
    }
    assert {name: given.get(f"DEV_{name}") for name in expected} == expected
    assert [given[f"PROF_{name}"] for name in ("SM_ACTIVE", "SM_OCCUPANCY", "PIPE_FP32_ACTIVE")] == [
        0.93,
        0.41,
        0.06,
    ]
    # Two links send 1,000 KiB a second each, and receive 2,000.
    rates = (
        "PROF_NVLINK_TX_BYTES",
        "PROF_NVLINK_RX_BYTES",
        "DEV_NVLINK_BANDWIDTH_TOTAL",
        "DEV_NVLINK_BANDWIDTH_L0",
    )
    assert [given[name] for name in rates] == pytest.approx([2_048_000, 4_096_000, 6, 3], rel=0.3)


def test_before_hopper_the_two_kinds_of_crc_error_are_told_apart(root, gpus):
    gpus.add(architecture=7, field91=1, field32=5, field39=2, field45=2)
    given = fields(once(root, "--compat", "dcgm"))
    assert [given[f"DEV_NVLINK_CRC_{kind}_ERROR_COUNT_TOTAL"] for kind in ("FLIT", "DATA")] == [5, 2]


def test_an_xid_has_its_code_and_message_and_a_job_its_label(root, gpus, stepper):
    gpus.add()
    tree.write(root, {"jobs/0": "4711\n"})
    poll = stepper(compat="dcgm", workloads={"job_mapping_directory": "/jobs"})
    assert not poll().find("DCGM_FI_DEV_XID_ERRORS")
    gpus.set(0, xid0=48)
    labels = poll().labels("DCGM_FI_DEV_XID_ERRORS")
    assert (labels["err_code"], labels["err_msg"], labels["hpc_job"]) == (
        "48",
        "An ECC error in two bits",
        "4711",
    )


COUNTERS = """# DCGM FIELD, Prometheus metric type, help message
DCGM_FI_DEV_GPU_TEMP , gauge, GPU temperature (in C, "chip").
# DCGM_FI_DEV_POWER_USAGE, gauge, Power.

dcgm_gpu_utilization,gauge,"Old"
DCGM_FI_DEV_BRAND, label, Brand
DCGM_FI_DEV_ECC_INFOROM_VER, label, ECC
DCGM_FI_DEV_VBIOS_VERSION, label, VBIOS
DCGM_EXP_P2P_STATUS, counter, P2P
DCGM_FI_DEV_GPU_TEMP, gauge, again
"""


@pytest.mark.parametrize(
    "saved",
    [
        COUNTERS.replace('"Old"', '"Two\nlines"'),
        "\ufeff" + COUNTERS.replace("\n", "\r\n").replace("DCGM_FI_DEV_GPU_T", "dcgm_fi_dev_gpu_t"),
        "sep=;\nField;Type;Help\n;;\n" + re.sub(r"(?m)^([#\w ]+),", r'"\1";', COUNTERS),
    ],
)
def test_a_counters_file_chooses_fields_and_labels_and_what_is_missing_is_said_once(
    root, gpus, tmp_path, daemon, saved
):
    gpus.add(**EXTRAS)
    tree.write(tmp_path, {"counters.csv": saved.encode()})
    exporter = daemon("--compat=dcgm", "--compat.counters", tmp_path / "counters.csv")
    metrics = exporter.after_polls(3)
    theirs = [(s.name, s.value) for s in metrics.samples if s.name.lower().startswith("dcgm")]
    assert theirs == [("DCGM_FI_DEV_GPU_TEMP", 61), ("dcgm_gpu_utilization", 97)]
    labels = metrics.labels("DCGM_FI_DEV_GPU_TEMP")
    chosen = [
        labels.get(f"DCGM_FI_DEV_{name}") for name in ("BRAND", "ECC_INFOROM_VER", "VBIOS_VERSION", "SERIAL")
    ]
    assert chosen == ["NVIDIA", "7.16", "96.00.A5.00.01", None]
    assert re.findall("fields=.*", exporter.log()) == ["fields=DCGM_EXP_P2P_STATUS"]


def test_a_bad_counters_file_or_prefix_is_refused(tmp_path):
    tree.write(
        tmp_path, {"bad": "DCGM_FI_DEV_GPU_TEMP\n<html>", "empty": "# none", "good": "DCGM_FI_DEV_GPU_TEMP"}
    )
    for name, said in {"bad": "line 2: '<html>'", "empty": "names no field", "gone": "No such file"}.items():
        assert said in refusal("once", "--compat=dcgm", "--compat.counters", tmp_path / name)
    assert "add --compat dcgm" in refusal("once", "--compat.counters", tmp_path / "good")
    assert "no digit first" in refusal("once", "--compat=amd", "--compat.prefix=1-")


def test_amds_names_units_and_labels(root, kubelet):
    card = mi210(root)
    tree.pcie_link(card, 16, 16)
    trees.amd_card(root, A, product_name="Radeon")
    tree.pci_device(root, "0000:ff:00.0", 0x1002, 0x73BF, None, 0x030000)
    kubelet.pods = [pod("tuner", MI210)]
    metrics = once(root, "--compat=amd", "--compat.prefix=amd_", env={**os.environ, "NODE_NAME": "n1"})
    expected = {
        "gpu_health": 1,
        "gpu_edge_temperature": 55,
        "gpu_junction_temperature": 66,
        "gpu_memory_temperature": 58,
        "gpu_package_power": 100,
        "gpu_gfx_activity": 3,
        "gpu_used_vram": 1024,
        "gpu_free_vram": 15360,
        "gpu_ecc_correct_total": 7,
        "gpu_ecc_correct_umc": 7,
        "gpu_ecc_correct_gfx": None,
    }
    assert {name: metrics(f"amd_{name}", gpu_id="1") for name in expected} == expected
    assert metrics.by("hbm_index", "amd_gpu_hbm_temperature") == {"0": 51, "1": 52}
    assert metrics.by("card_model", "amd_gpu_health") == {"Radeon": 1, "102-D67305-00": 1}
    assert metrics("amd_gpu_nodes_total", hostname="n1") == 3
    assert (
        metrics.labels("amd_gpu_health", gpu_id="1").items()
        >= {
            "gpu_uuid": "abc1",
            "serial_number": "S1",
            "gpu_partition_id": "0",
            "hostname": "n1",
            "pod": "tuner",
        }.items()
    )
    assert not metrics.find("gpu_health")
    tree.write(card, {"ras/umc_err_count": "ue: 1\nce: 7"})
    assert once(root, "--compat=amd")("gpu_health", gpu_id="1") == 0


def test_each_amd_partition_is_a_gpu_and_the_cards_power_stands_once(root):
    card = trees.amd_card(root, current_compute_partition="DPX")
    trees.kfd_partitions(root, A, 2)
    table = {
        "xcp_stats[0].gfx_busy_inst": [10] * 4,
        "xcp_stats[1].gfx_busy_inst": [90] * 4,
        "pcie_bandwidth_inst": 800,
    }
    tree.write(card, {"gpu_metrics": tree.gpu_metrics((1, 8), table)})
    metrics = once(root, "--compat=amd")
    assert metrics.by("gpu_id", "gpu_gfx_busy_instantaneous", gpu_compute_partition_type="dpx") == {
        "0": 10,
        "1": 90,
    }
    assert metrics.by("gpu_partition_id", "gpu_package_power") == {"0": 100}
    assert (metrics("pcie_bandwidth"), metrics.find("gpu_edge_temperature")) == (800, [])


def test_amds_profiler_fields_and_job_labels(daemon):
    metrics = daemon("--demo", "--compat=amd").until(
        lambda metrics: metrics("gpu_prof_tensor_active_percent")
    )
    matrix = metrics("accel_pipe_active_ratio", pipe="matrix")
    assert metrics("gpu_prof_tensor_active_percent") == pytest.approx(100 * matrix, abs=1e-5)
    assert metrics("gpu_prof_occupancy_per_cu") == pytest.approx(
        32 * metrics("accel_amd_occupancy_ratio"), abs=1e-5
    )
    assert metrics.labels("gpu_health", gpu_id="1").items() >= {("job_id", "48213"), ("simulated", "true")}


@pytest.mark.skipif(
    "VENDOR_DASHBOARDS" not in os.environ, reason="needs VENDOR_DASHBOARDS, a folder of their files"
)
@pytest.mark.parametrize("version", [2, 3])
def test_the_vendors_own_dashboards(root, gpus, kubelet, daemon, prometheus, version):
    """Each variable matches anything. A query that gives nothing is printed; some are for other cards."""
    gpus.add(**nvml.NVLINK | EXTRAS)
    mi210(root)
    tree.write(mi300x(root), {"ras/umc_err_count": "ue: 1\nce: 0"})
    kubelet.pods = [pod("trainer", GPU0), pod("tuner", MI210), pod("server", A)]
    trees.job_record(root, 7, f"{A},{MI210}")
    exporters = daemon("--compat=amd,dcgm"), daemon("--demo", "--compat=amd,dcgm")
    exporters[1].until(lambda metrics: metrics("gpu_prof_sm_active"))
    exported = [
        {"source_labels": [name], "regex": "(.+)", "target_label": f"exported_{name}"}
        for name in ("namespace", "pod")
    ]
    server = prometheus(*exporters, version=version, job={"metric_relabel_configs": exported})
    eventually(lambda: server.value("min(count_over_time(up[1m])) > 3"))
    for path in sorted(Path(os.environ["VENDOR_DASHBOARDS"]).iterdir()):
        queries = {q for node in coverage.nodes(path.read_text()) for q in coverage.queries(node)}
        queries = sorted(q for q in queries if "label_values" not in q and any(coverage.metrics(q)))
        empty = []
        for query in queries:
            filled = re.sub(r"\[\$[^\]]*\]", "[1m]", query).replace("${g_metrics_prefix}", "")
            filled = re.sub(r'=~?"\$[^"]*"', '=~".*"', filled)
            if version == 2:
                filled = re.sub(r'\{"(\w+)"', r'{__name__="\1"', filled)
            status, _, body = get(f"{server.url}/api/v1/query?{urlencode({'query': filled})}")
            if status != 200 or not json.loads(body)["data"]["result"]:
                empty.append(f"{status} {query}")
        print(path.name, f"{len(queries) - len(empty)} of {len(queries)}", *empty, sep="\n  ")
        assert len(empty) < len(queries) / 2
