import time
from collections import Counter

import pytest

from exporter.demo import tree
from tests.support import nvml
from tests.support.metrics import Metrics
from tests.support.nvml import MIB
from tests.support.running import Process, eventually, free_port, get, once

# nvidia-smi's field, and the series that has the same quantity, with how many of our units make one of its.
SMI = {
    "utilization.gpu": ("accel_utilization_ratio", {}, 0.01),
    "utilization.memory": ("accel_memory_busy_ratio", {}, 0.01),
    "utilization.encoder": ("accel_video_busy_ratio", {"engine": "encoder"}, 0.01),
    "utilization.decoder": ("accel_video_busy_ratio", {"engine": "decoder"}, 0.01),
    "memory.total": ("accel_memory_total_bytes", {}, MIB),
    "memory.used": ("accel_memory_used_bytes", {}, MIB),
    "memory.reserved": ("accel_memory_reserved_bytes", {}, MIB),
    "temperature.gpu": ("accel_temperature_celsius", {"sensor": "chip"}, 1),
    "temperature.memory": ("accel_temperature_celsius", {"sensor": "memory"}, 1),
    "power.draw": ("accel_power_watts", {}, 1),
    "enforced.power.limit": ("accel_power_limit_watts", {}, 1),
    "clocks.current.sm": ("accel_clock_hertz", {"domain": "core"}, 1e6),
    "clocks.current.memory": ("accel_clock_hertz", {"domain": "memory"}, 1e6),
    "clocks.current.video": ("accel_clock_hertz", {"domain": "video"}, 1e6),
    "fan.speed": ("accel_fan_duty_ratio", {}, 0.01),
    "pcie.link.width.current": ("accel_pcie_lanes", {}, 1),
    "ecc.errors.corrected.volatile.total": ("accel_ecc_errors_total", {"type": "corrected"}, 1),
    "ecc.errors.uncorrected.volatile.total": ("accel_ecc_errors_total", {"type": "uncorrected"}, 1),
    "power.default_limit": ("accel_power_default_limit_watts", {}, 1),
    "clocks.max.sm": ("accel_clock_max_hertz", {"domain": "core"}, 1e6),
    "clocks.max.memory": ("accel_clock_max_hertz", {"domain": "memory"}, 1e6),
    "temperature.gpu.tlimit": ("accel_nvidia_temperature_margin_celsius", {}, 1),
    "remapped_rows.correctable": ("accel_nvidia_remapped_rows", {"type": "corrected"}, 1),
    "clocks_event_reasons_counters.sw_power_cap": (
        "accel_throttled_seconds_total",
        {"reason": "power"},
        1e-6,
    ),
}


@pytest.mark.parametrize("phase", ["idle", "load"])
@pytest.mark.parametrize("machine", ["h100", "h200-mig", "rtx4080-super"])
def test_a_captured_machine_gives_what_nvidia_smi_printed(gpus, stepper, machine, phase):
    printed, instances = nvml.nvidia_smi(machine, phase)
    gpus.set(driver=printed["driver_version"])
    gpus.add(nvml.from_smi(printed, instances), printed["pci.bus_id"][4:].lower())
    metrics = stepper()()
    for field, (family, labels, unit) in SMI.items():
        expected = pytest.approx(float(printed[field]) * unit) if field in printed else None
        assert metrics(family, partition="", **labels) == expected, field
    info = metrics.labels("accel_device_info")
    assert (info["model"], info["driver_version"], info.get("serial")) == (
        printed["name"],
        printed["driver_version"],
        printed.get("serial"),
    )
    assert metrics("accel_throttled", reason="power") == (
        printed["clocks_event_reasons.sw_power_cap"] == "Active"
    )
    used = metrics.by("partition", "accel_memory_used_bytes")
    assert used.keys() - {""} == {str(instance[0]) for instance in instances}
    assert all(used[str(number)] == mebibytes * MIB for number, mebibytes, *_ in instances)


def test_with_mig_device_quantities_stand_once_and_shared_memory_is_counted_once(gpus, stepper):
    gpus.add(nvml.from_smi(*nvml.nvidia_smi("h200-mig", "load")))
    metrics = stepper()()
    assert len(metrics.find("accel_power_watts")) == 1
    profiles = {s.labels["partition"]: s.labels["profile"] for s in metrics.find("accel_partition_info")}
    assert profiles == {"2": "3g.71gb", "3": "2g.35gb", "9": "1g.18gb", "10": "1g.18gb"}
    assert (
        sum(used for part, used in metrics.by("partition", "accel_memory_used_bytes").items() if part)
        == 16960 * MIB
    )
    assert metrics("accel_roofline_memory_bytes_per_second", partition="2") == 2400e9
    assert metrics("accel_roofline_peak_flops", partition="9", precision="bf16") == pytest.approx(
        989e12 * 16 / 132
    )


def test_mig_instances_are_found_again_when_they_change(gpus, stepper):
    gpus.add()
    poll = stepper()
    assert poll()("accel_utilization_ratio") == 0.97
    gpus.set(0, **nvml.mig(0, 1) | nvml.mig(1, 5), **{"gi5.gpm1": 50, "gi5.gpm5": 20})
    metrics = poll.until(lambda metrics: metrics("accel_pipe_active_ratio", partition="5"))
    assert list(metrics.by("partition", "accel_partition_info")) == ["1", "5"]
    assert metrics.by("partition", "accel_utilization_ratio") == {"5": 0.5}
    gpus.set(0, **nvml.mig(0, 2, "3g.40gb"), **{"mig1.uuid": None})
    assert poll().labels("accel_partition_info").items() >= {("partition", "2"), ("profile", "3g.40gb")}
    gpus.set(0, mig=0, utilization=12)
    metrics = poll()
    assert (metrics.find("accel_partition_info"), metrics("accel_utilization_ratio")) == ([], 0.12)


def test_gpm_links_and_identity(root, gpus):
    address = gpus.add(
        **nvml.NVLINK | {"field138": 3, "field139": 5, "field269": 2 * 10**9, "field270": 10**9}
    )
    metrics = once(root)
    assert metrics.by("pipe", "accel_pipe_active_ratio") == {
        "tensor": 0.78,
        "fp64": 0,
        "fp32": 0.06,
        "fp16": 0.01,
    }
    names = (
        "nvidia_sm_active_ratio",
        "nvidia_sm_occupancy_ratio",
        "memory_bandwidth_ratio",
        "pcie_transfers_per_second",
    )
    assert [metrics(f"accel_{name}") for name in names] == [0.93, 0.41, 0.33, 32e9]
    assert metrics.by("direction", "accel_pcie_throughput_bytes_per_second") == {
        "tx": 100 * MIB,
        "rx": 300 * MIB,
    }
    assert metrics.by("direction", "accel_link_bytes_total", link="nvlink1") == {"tx": 3072, "rx": 5120}
    assert metrics.by("type", "accel_link_errors_total") == {"crc": 0, "replay": 0, "recovery": 0}
    assert metrics("accel_throttled_seconds_total", reason="thermal") == 3
    assert metrics.labels("accel_device_info").items() >= {
        ("device", address),
        ("name", "nvidia7"),
        ("architecture", "hopper"),
    }


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        (0x1, set()),
        (0x4, {"power"}),
        (0x48, {"thermal"}),
        (0x88, {"hardware"}),
        (0x12, {"clock_limit", "sync"}),
    ],
)
def test_throttle_reasons_use_the_shared_words_and_idleness_is_not_one(gpus, stepper, reasons, expected):
    gpus.add(reasons=reasons)
    assert {
        reason for reason, active in stepper()().by("reason", "accel_throttled").items() if active
    } == expected


def test_a_pcie_byte_counter_is_believed_only_beyond_32_bits(root, gpus, stepper):
    gpus.add(gpm=0, field197=3_020_371_496, field198=3_020_371_496)
    poll = stepper()
    assert not poll().find("accel_pcie_bytes_total")
    gpus.set(0, field197=None, field198=5 * 2**32)
    gpus.set(log=root / "asked")
    assert poll().by("direction", "accel_pcie_bytes_total") == {"rx": 5 * 2**32}
    # The counter whose type has 32 bits is not asked for again.
    assert not (root / "asked").exists()


def test_what_is_unsupported_is_asked_once_and_no_call_sleeps(root, gpus, stepper):
    gpus.add(encoder=None, field82=None, clock3=None, gpm=None)
    gpus.set(log=root / "unsupported")
    poll = stepper()
    for _ in range(4):
        poll()
    asked = Counter((root / "unsupported").read_text().split())
    assert {"gpu0.encoder", "gpu0.field82", "gpu0.clock3", "gpu0.gpm"} <= asked.keys()
    assert set(asked.values()) == {1}
    assert "gpu0.sleeping_call" not in asked


def test_an_old_driver_that_lacks_whole_functions(gpus, stepper, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml.build(tmp_path, "-DOLD_DRIVER")))
    gpus.add(reasons=4)
    metrics = stepper()()
    assert (
        metrics("accel_temperature_celsius", sensor="chip"),
        metrics("accel_throttled", reason="power"),
    ) == (61, 1)
    assert (metrics("accel_memory_used_bytes"), metrics("accel_memory_reserved_bytes")) == (40479 * MIB, None)


def test_xids_are_counted_by_code_and_outlast_the_gpu(gpus, stepper):
    address = gpus.add()
    poll = stepper()
    zeros = poll().by("code", "accel_nvidia_xid_errors_total")
    assert (zeros["13"], zeros["79"], zeros["119"], any(zeros.values())) == (0, 0, 0, False)
    gpus.set(0, xid0=13, xid1=13)
    assert poll().by("code", "accel_nvidia_xid_errors_total") == zeros | {"13": 2}
    gpus.set(0, xid2=79, fault="lost")
    for metrics in (poll(), poll()):
        assert (metrics.state(address), metrics("accel_nvidia_last_xid")) == ("lost", 79)
        assert metrics.by("code", "accel_nvidia_xid_errors_total") == zeros | {"13": 2, "79": 1}


def test_nvitop_exporter_agrees_on_the_same_stand_in(root, gpus, own, tmp_path):
    gpus.add(fans=1, fan0=45, encoder=4, decoder=9)
    port = free_port()
    own(Process(nvml.nvitop_command(port, 0.5), tmp_path / "peer.log"))
    eventually(lambda: b"gpu_fan_speed_Percentage{" in get(f"http://127.0.0.1:{port}/metrics")[2])
    time.sleep(0.1)
    theirs, ours = Metrics(get(f"http://127.0.0.1:{port}/metrics")[2].decode()), once(root)
    shared = {
        "gpu_utilization_Percentage": "utilization.gpu",
        "gpu_memory_utilization_Percentage": "utilization.memory",
        "gpu_encoder_utilization_Percentage": "utilization.encoder",
        "gpu_decoder_utilization_Percentage": "utilization.decoder",
        "gpu_memory_total_MiB": "memory.total",
        "gpu_memory_used_MiB": "memory.used",
        "gpu_clock_sm_MHz": "clocks.current.sm",
        "gpu_clock_memory_MHz": "clocks.current.memory",
        "gpu_clock_video_MHz": "clocks.current.video",
        "gpu_power_usage_W": "power.draw",
        "gpu_power_limit_W": "enforced.power.limit",
        "gpu_temperature_C": "temperature.gpu",
        "gpu_fan_speed_Percentage": "fan.speed",
    }
    for name, field in shared.items():
        family, labels, unit = SMI[field]
        assert ours(family, **labels) == pytest.approx(theirs(name) * unit), name


def test_a_call_that_is_not_permitted_is_reported_with_its_fix(gpus, stepper):
    gpus.add(used="!4")
    poll = stepper()
    poll()
    assert (poll()("accel_memory_used_bytes"), poll()("accel_device_up")) == (None, 1)
    assert "nvmlDeviceGetMemoryInfo: NVML does not permit this call" in poll.problems()


def test_a_name_that_is_not_utf_8_does_not_stop_the_reading(root, gpus, stepper):
    gpus.add(name="NVIDIA Z")
    (root / "scenario").write_bytes((root / "scenario").read_bytes().replace(b"NVIDIA Z", b"NVIDIA \xff"))
    metrics = stepper()()
    assert (metrics.labels("accel_device_info")["model"], metrics("accel_power_watts")) == (
        "NVIDIA \ufffd",
        612.5,
    )


@pytest.mark.parametrize(
    ("driver", "library", "seconds"),
    [
        ("570.172.08", None, None),
        ("575.51.03", None, 3),
        ("580.65.06", None, 3),
        ("580.82.07", None, 30),
        # WSL2 gives the version of the Windows driver.
        ("581.15", "580.65.06", 3),
    ],
)
def test_thermal_time_is_taken_from_the_fields_of_the_librarys_version(
    gpus, stepper, driver, library, seconds
):
    gpus.set(driver=driver, library=library)
    gpus.add(field251=10**9, field252=2 * 10**9, field269=10 * 10**9, field270=20 * 10**9)
    assert stepper()()("accel_throttled_seconds_total", reason="thermal") == seconds


def test_every_field_is_read(root, gpus):
    numbers = {3: 11, 4: 12, 29: 13, 30: 14, 31: 1, 74: 15e9, 76: 16e9, 83: 17_000, 94: 18, 142: 19, 143: 20}
    gpus.add(**{f"field{field}": value for field, value in (numbers | {144: 1, 145: 0}).items()})
    assert (
        once(root)
        .table(
            "ecc", "nvidia_re", "nvidia_row", "nvidia_page", "retired", "pcie_err", "energy", "throttled_s"
        )
        .items()
        >= {
            "ecc_errors_total corrected": 11,
            "ecc_errors_total uncorrected": 12,
            "retired_pages retired": 27,
            "nvidia_page_retirement_pending": 1,
            "energy_joules_total": 17,
            "throttled_seconds_total power": 15,
            "throttled_seconds_total sync": 16,
            "pcie_errors_total replay": 18,
            "nvidia_remapped_rows corrected": 19,
            "nvidia_remapped_rows uncorrected": 20,
            "nvidia_row_remap_pending": 1,
            "nvidia_row_remap_failed": 0,
        }.items()
    )


@pytest.mark.parametrize(
    ("code", "action"),
    [
        (0, "none"),
        (1, "gpu_reset"),
        (2, "node_reboot"),
        (3, "drain_p2p"),
        (4, "drain_and_reset"),
        (99, "code_99"),
    ],
)
def test_the_drivers_recovery_action(gpus, stepper, code, action):
    gpus.add(field230=code)
    assert stepper()().by("action", "accel_nvidia_recovery_action") == {action: 1}


def test_a_threshold_that_is_an_offset_is_not_a_temperature_limit(gpus, stepper):
    first, second = gpus.add(threshold1=89, threshold2=95), gpus.add(threshold1=2**32 - 2, threshold2=0)
    metrics = stepper()()
    assert metrics.by("sensor", "accel_temperature_limit_celsius", device=first) == {"chip": 89, "memory": 95}
    assert not metrics.find("accel_temperature_limit_celsius", device=second)


def test_power_that_physics_rules_out_is_absent_adds_no_energy_and_is_logged_once(gpus, daemon):
    gpus.add(power=20_000, power_limit=160_000, default_limit=160_000, field83=None)
    running = daemon()
    running.until(lambda metrics: metrics("accel_energy_joules_total"))
    gpus.set(0, power=600_000)
    before = running.until(lambda metrics: metrics("accel_power_watts") is None)
    after = running.after_polls(4)
    assert after("accel_energy_joules_total") == before("accel_energy_joules_total")
    assert after("accel_device_up") == 1
    assert running.log().count("far above its limit: over 480 W") == 1
    # A burst above the limit is real.
    gpus.set(0, power=250_000)
    running.until(lambda metrics: metrics("accel_power_watts") == 250)


@pytest.mark.parametrize("total", [None, 0])
def test_a_gb10_shares_the_hosts_memory_and_has_no_pcie_figures(root, gpus, stepper, total):
    gpus.add(
        name="NVIDIA GB10", total=total, used=0, reserved=0, width=1, generation=1, gpm20=None, gpm21=None
    )
    tree.write(root, {"proc/meminfo": "MemTotal: 1000 kB\nMemFree: 100 kB\nMemAvailable: 700 kB"})
    assert stepper()().table("memory_used", "memory_total", "memory_shared", "memory_res", "pcie") == {
        "memory_shared": 1,
        "memory_total_bytes": 1000 * 1024,
        "memory_used_bytes": 300 * 1024,
    }


def test_in_a_virtual_machine_the_widest_link_is_the_widest_seen(gpus, stepper):
    gpus.add(name="Tesla T4", virtualization=1, width=8, generation=3)
    poll = stepper()
    assert poll().table("pcie_lanes", "pcie_max") == {
        "pcie_lanes": 8,
        "pcie_max_lanes": 8,
        "pcie_max_transfers_per_second": 8e9,
    }
    gpus.set(0, width=4)
    assert poll().table("pcie_lanes", "pcie_max_l") == {"pcie_lanes": 4, "pcie_max_lanes": 8}


def test_each_pcie_generation_has_its_speed(gpus, stepper):
    speeds = {gpus.add(generation=n): speed * 1e9 for n, speed in enumerate((2.5, 5, 8, 16, 32, 64), 1)}
    assert stepper()().by("device", "accel_pcie_transfers_per_second") == speeds


def test_each_direction_of_pcie_traffic_has_its_own_field(gpus, stepper):
    gpus.add(gpm=0, field197=5 * 2**32, field198=7 * 2**32, wide_tx=1)
    assert stepper()().by("direction", "accel_pcie_bytes_total") == {"tx": 5 * 2**32, "rx": 7 * 2**32}
