import json
import shutil
import time

import pytest

from exporter.backends.amd import reader
from exporter.demo import tree
from tests.support import needs
from tests.support.running import once, run
from tests.support.trees import A, B, amd_card, block, kfd_partitions

# Device, busy %, memory used and total, edge, junction and memory °C, and watts, as the captures' notes give them.
CAPTURES = {
    "hd7870": ("0000:01:00.0", None, None, None, 27, None, None, None),
    "r7-240": ("0000:01:00.0", None, 495321088, 2147483648, 52, None, None, None),
    "rx580": ("0000:09:00.0", 11, 536870912, 4294967296, 44, None, None, 41.045),
    "vega56": ("0000:0b:00.0", 0, 16613376, 8573157376, 38, 38, 39, 8),
    "rx5700xt": ("0000:28:00.0", 0, None, None, 58, 58, 62, 29),
    "rx6900xt": ("0000:0c:00.0", 3, 668274688, 17163091968, 56, 59, 54, 36),
    "rx7900xtx": ("0000:03:00.0", 3, None, None, 53, 61, 68, 68),
    "rx9070": ("0000:03:00.0", 25, None, None, 48, 52, 72, 49),
    # An APU has its VRAM and its GTT.
    "phoenix": ("0000:64:00.0", 0, 1272893440 + 211398656, 4294967296 + 31433977856, 25, None, None, 3.103),
    "strixpoint": ("0000:c1:00.0", 3, 514580480 + 3946811392, 536870912 + 16441004032, 38, None, None, 9.087),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_real_card_gives_its_known_values_and_nothing_for_a_blank(root, name):
    device, busy, *expected = CAPTURES[name]
    metrics = once(needs.capture(f"amd/{name}", root))
    assert metrics.by("device", "accel_device_up", vendor="amd") == {device: 1}
    assert metrics("accel_utilization_ratio") == (None if busy is None else busy / 100)
    assert [
        metrics("accel_memory_used_bytes"),
        metrics("accel_memory_total_bytes"),
        *(metrics("accel_temperature_celsius", sensor=sensor) for sensor in ("chip", "hotspot", "memory")),
        metrics("accel_power_watts"),
    ] == expected


def test_a_real_card_gives_its_clocks_fan_voltage_limit_and_errors(root):
    metrics = once(needs.capture("amd/rx580", root))
    assert metrics.by("domain", "accel_clock_hertz") == {"core": 798_080_000, "memory": 1_750_000_000}
    assert metrics("accel_fan_speed_rpm") == 595
    assert metrics("accel_voltage_volts", rail="core") == 0.975
    assert metrics("accel_power_limit_watts") == 155
    assert metrics("accel_pcie_errors_total", type="replay") == 3


def test_an_apu_reports_its_sensors_and_not_the_voltages_that_read_zero(root):
    metrics = once(needs.capture("amd/strixpoint", root))
    assert metrics("accel_power_watts") == 9.087
    assert not metrics.find("accel_voltage_volts")


@pytest.mark.parametrize(
    ("databases", "model"),
    [
        ({"usr/share/libdrm/amdgpu.ids": "FFF0,\t01,\tOther\nFFF0,\t00,\tExact Name"}, "Exact Name"),
        (
            {
                "usr/share/hwdata/pci.ids": "\n1001  X\n\tfff0  Wrong\n1002  AMD\n\t0001  A\n\t\t1 2  S\n\tfff0  Chip"
            },
            "Chip",
        ),
        ({"usr/share/misc/pci.ids": "\n1002  AMD\n\t0001  A\n1003  Next\n\tfff0  Wrong"}, "1002:fff0"),
    ],
)
def test_a_card_without_a_product_name_is_named_from_the_id_databases(root, stepper, databases, model):
    amd_card(root, product_name="", device="0xfff0")
    tree.write(root, databases)
    assert stepper()().labels("accel_device_info")["model"] == model


def test_audio_functions_bridges_and_management_displays_are_not_accelerators(root, stepper):
    amd_card(root)
    tree.pci_device(root, "0000:0a:00.1", 0x1002, 0xAB28, "snd_hda_intel", 0x040300)
    tree.pci_device(root, "0000:09:00.0", 0x1002, 0x1479, "pcieport", 0x060400)
    tree.pci_device(root, "0000:01:03.0", 0x1002, 0x515E, "radeon", 0x030000)
    tree.pci_device(root, "0000:02:00.0", 0x1A03, 0x2000, "ast", 0x030000)
    tree.pci_device(root, "0000:03:00.0", 0x8086, 0x4940, "4xxx", 0x0B4000)
    assert list(stepper()().by("device", "accel_device_up")) == [A]


def test_a_suspended_card_is_not_read_and_is_read_again_when_it_wakes(root, stepper):
    card = amd_card(root, **{"power/runtime_status": "suspended"})
    # Any of these reads would block, and so show as a hung device.
    touchy = (
        "product_name",
        "gpu_busy_percent",
        "current_link_speed",
        "max_link_speed",
        "hwmon/hwmon0/temp1_label",
    )
    releases = [block(card / name) for name in touchy]
    poll = stepper()
    metrics = poll()
    assert (metrics.state(A), metrics("accel_device_up")) == ("suspended", 1)
    assert metrics.readings(A) == {"accel_bottleneck"}
    for release in releases:
        release()
    tree.write(card, {"power/runtime_status": "active"})
    assert poll()("accel_temperature_celsius") == 50


def test_an_idle_card_is_left_alone_for_its_autosuspend_delay(root, stepper, monkeypatch):
    monkeypatch.setattr(reader, "REST_MARGIN_SECONDS", 0)
    card = amd_card(root, gpu_busy_percent=0, **{"power/control": "auto", "power/autosuspend_delay_ms": 1500})
    poll = stepper()
    began = time.monotonic()
    poll()
    tree.hwmon(card, temp1_input=60_000)
    poll.until(lambda metrics: metrics("accel_temperature_celsius") == 60)
    assert time.monotonic() - began >= 1.5
    # It stayed awake by itself, so polling costs nothing.
    tree.hwmon(card, temp1_input=70_000)
    assert poll()("accel_temperature_celsius") == 70


def test_a_card_without_an_edge_sensor_has_its_hotspot_as_chip(root, stepper):
    tree.hwmon(amd_card(root), temp1_label="junction", temp1_crit=100_000)
    metrics = stepper()()
    assert metrics.by("sensor", "accel_temperature_celsius") == {"chip": 50, "hotspot": 50}
    assert metrics("accel_temperature_limit_celsius", sensor="chip") == 100


def test_ecc_errors_are_given_by_block_and_in_total_with_retired_pages(root, stepper):
    pages = "\n".join(f"0x{page:08x} : 0x00001000 : {'R' if page else 'P'}" for page in range(300))
    card = amd_card(root)
    tree.write(card / "ras", {"umc_err_count": "ue: 1\nce: 20\nde: 0", "gfx_err_count": "ue: 0\nce: 2"})
    tree.write(card / "ras", {"gpu_vram_bad_pages": pages})
    poll = stepper()
    metrics = poll()
    assert metrics.by("type", "accel_ecc_errors_total") == {"corrected": 22, "uncorrected": 1, "deferred": 0}
    assert metrics.by("block", "accel_ecc_block_errors_total", type="corrected") == {"umc": 20, "gfx": 2}
    assert metrics.by("status", "accel_retired_pages") == {"retired": 299, "pending": 1, "failed": 0}
    tree.write(card / "ras", {"umc_err_count": "Query currently inaccessible"})
    assert not poll().find("accel_ecc_errors_total")
    tree.write(card / "ras", {"umc_err_count": "ue: 1\nce: 20"})
    assert poll()("accel_ecc_errors_total", type="corrected") == 22


def test_sensors_are_found_again_under_a_new_hwmon_number(root, stepper):
    card = amd_card(root)
    poll = stepper()
    poll()
    shutil.move(card / "hwmon/hwmon0", card / "hwmon/hwmon7")
    poll()
    assert poll()("accel_temperature_celsius") == 50


def test_the_mi300_topology_is_eight_devices_with_partitions(root):
    metrics = once(needs.capture("amd/kfd-mi300-cpx", root))
    buses = "05", "27", "47", "65", "85", "a7", "c7", "e5"
    devices = [f"0000:{bus}:00.0" for bus in buses]
    assert list(metrics.by("device", "accel_device_info", architecture="gfx942")) == devices
    # The capture lacks the last card's last node.
    assert [len(metrics.find("accel_partition_info", device=d, profile="cpx")) for d in devices] == [
        8
    ] * 7 + [7]
    assert list(metrics.by("partition", "accel_partition_info", device=devices[0])) == list("01234567")


def test_the_mi210_topology_is_eight_whole_devices(root):
    gpus = json.loads(
        run("devices", "--format=json", "--path.rootfs", needs.capture("amd/kfd-mi210-xgmi", root)).stdout
    )["gpus"]
    assert [gpu["pciBdf"][5:7] for gpu in gpus] == ["03", "26", "43", "63", "83", "a3", "c3", "e3"]
    assert {gpu["architecture"] for gpu in gpus} == {"gfx90a"}
    assert not once(root).find("accel_partition_info")


def test_partitions_have_their_own_load_and_ceilings_and_the_power_stands_once(root, stepper):
    table = tree.gpu_metrics(
        (1, 8), {"xcp_stats[0].gfx_busy_inst": [10, 20, 30, 40], "xcp_stats[1].gfx_busy_inst": [90] * 4}
    )
    amd_card(root, product_name="AMD Instinct MI300X OAM", gpu_metrics=table)
    amd_card(root, B, 2)
    kfd_partitions(root, A, 2)
    poll = stepper()
    metrics = poll()
    assert metrics.by("partition", "accel_utilization_ratio", device=A) == {"": 0.03, "0": 0.25, "1": 0.9}
    assert metrics.by("partition", "accel_power_watts", device=A) == {"": 100}
    peaks = metrics.by("partition", "accel_roofline_peak_flops", device=A, precision="bf16")
    assert peaks == {"": 1307e12, "0": 653.5e12, "1": 653.5e12}
    shutil.rmtree(root / "sys/class/kfd")
    kfd_partitions(root, A, 1)
    assert not poll().find("accel_partition_info")


def test_every_sysfs_file_is_read(root, stepper):
    identity = {"unique_id": "abc123", "serial_number": "PCB01", "vbios_version": "113-X"}
    memory = {"mem_info_gtt_used": 5, "mem_info_gtt_total": 6, "mem_busy_percent": 7, "pcie_replay_count": 8}
    card = amd_card(root, gc=(10, 3), **identity | memory)
    tree.write(card, {"current_link_width": 8, "current_link_speed": "2.5 GT/s PCIe"})
    tree.write(card, {"ras/gpu_vram_bad_pages": "0x1 : 0x1000 : F"})
    tree.hwmon(
        card,
        temp2_label="junction",
        temp2_input=60_000,
        temp2_crit=110_000,
        temp3_label="mem",
        temp3_input=70_000,
    )
    tree.hwmon(
        card, freq1_label="sclk", freq1_input=500, freq2_label="mclk", freq2_input=96, fan1_input=900, pwm1=51
    )
    tree.hwmon(
        card, in0_label="vddgfx", in0_input=750, in1_label="vddnb", in1_input=900, power1_cap=255_000_000
    )
    tree.hwmon(card, in2_label="vddboard", in2_input=54_000)
    metrics = stepper()()
    assert metrics.table(
        "ut", "mem", "amd", "pcie", "temp", "clock", "fan", "volt", "power", "retired", "block"
    ) == {
        "utilization_ratio": 0.03,
        "memory_busy_ratio": 0.07,
        "block_busy_ratio UMCCH": 0.07,
        "memory_used_bytes": 1 << 30,
        "memory_total_bytes": 16 << 30,
        "amd_gtt_used_bytes": 5,
        "amd_gtt_total_bytes": 6,
        "pcie_errors_total replay": 8,
        "pcie_lanes": 8,
        "pcie_max_lanes": 16,
        "pcie_transfers_per_second": 2.5e9,
        "pcie_max_transfers_per_second": 32e9,
        "temperature_celsius chip": 50,
        "temperature_celsius hotspot": 60,
        "temperature_celsius memory": 70,
        "temperature_limit_celsius hotspot": 110,
        "clock_hertz core": 500,
        "clock_hertz memory": 96,
        "fan_speed_rpm 1": 900,
        "fan_duty_ratio 1": 0.2,
        "voltage_volts core": 0.75,
        "voltage_volts soc": 0.9,
        "voltage_volts board": 54,
        "power_watts": 100,
        "power_limit_watts": 255,
        "retired_pages retired": 0,
        "retired_pages pending": 0,
        "retired_pages failed": 1,
    }
    info = metrics.labels("accel_device_info")
    assert [info[key] for key in ("uuid", "serial", "firmware_version", "architecture")] == [
        *identity.values(),
        "gfx10.3",
    ]


@pytest.mark.parametrize(
    "files",
    [("aca_umc",), ("umc_err_count",), ("aca_umc", "umc_err_count")],
    ids=["current driver", "older driver", "both"],
)
def test_ecc_errors_are_read_from_either_file_and_counted_once(root, stepper, files):
    tree.write(amd_card(root) / "ras", dict.fromkeys(files, "ue: 2\nce: 5\nde: 3"))
    metrics = stepper()()
    expected = {"uncorrected": 2, "corrected": 5, "deferred": 3}
    assert metrics.by("type", "accel_ecc_errors_total") == expected
    assert metrics.by("type", "accel_ecc_block_errors_total", block="umc") == expected


def test_a_card_that_gim_hands_to_guests_is_passed_through(root, stepper):
    tree.pci_device(root, A, 0x1002, 0x74A1, "gim")
    assert stepper()().state(A) == "passthrough"


@pytest.mark.parametrize(("gc", "replays"), [((9, 0), 0), ((10, 3), None), ((11, 0), None)])
def test_the_constant_replay_count_of_newer_radeons_is_absent(root, stepper, gc, replays):
    amd_card(root, gc=gc, pcie_replay_count=0)
    assert stepper()()("accel_pcie_errors_total") == replays


def test_the_default_power_limit_and_a_temperature_that_no_chip_can_have(root, stepper):
    card = amd_card(root)
    tree.hwmon(card, power1_cap=200_000_000, power1_cap_default=255_000_000)
    tree.hwmon(card, temp2_label="junction", temp2_input=511_000, temp1_crit=65_535_000)
    poll = stepper()
    assert poll().table("power_l", "power_d", "temp") == {
        "power_limit_watts": 200,
        "power_default_limit_watts": 255,
        "temperature_celsius chip": 50,
    }
    assert "accel_temperature_celsius" in poll.problems()
