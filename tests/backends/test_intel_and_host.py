import pytest

from exporter.demo import tree
from tests.support import needs
from tests.support.running import once


def test_an_i915_card(root):
    metrics = once(needs.capture("intel/a380-i915", root))
    assert metrics.labels("accel_device_info", vendor="intel", device="0000:0b:00.0")["name"] == "card1"
    assert metrics.by("sensor", "accel_temperature_celsius") == {"chip": 55}
    assert metrics("accel_energy_joules_total") == 25637.161804
    assert (metrics("accel_power_limit_watts"), metrics("accel_voltage_volts")) == (55, 0.603)
    assert metrics("accel_utilization_ratio") is None


def test_an_xe_card_whose_board_energy_reads_zero(root):
    metrics = once(needs.capture("intel/b580-6.16", root))
    assert metrics.by("device", "accel_device_up", vendor="intel") == {"0000:0b:00.0": 1}
    assert metrics.by("sensor", "accel_temperature_celsius") == {"chip": 46, "memory": 48}
    assert metrics("accel_energy_joules_total") == 29523.753173
    assert metrics("accel_clock_hertz", domain="core") == 400e6
    assert metrics.by("fan", "accel_fan_speed_rpm") == {"1": 0, "2": 418, "3": 0}
    assert metrics.by("reason", "accel_throttled") == {"power": 0, "thermal": 0, "current": 0}


def test_power_is_the_rate_of_energy(root, stepper):
    card = tree.pci_device(root, "0000:03:00.0", 0x8086, 0x56A5, "i915", 0x030000)
    tree.hwmon(card, energy1_input=5_000_000)
    poll = stepper()
    assert poll()("accel_power_watts") is None
    before = poll.snapshot.devices[0].read_at
    tree.hwmon(card, energy1_input=8_000_000)
    assert poll()("accel_power_watts") == pytest.approx(3 / (poll.snapshot.devices[0].read_at - before))


def test_the_host_is_read_under_the_root_and_iowait_never_falls(root, stepper):
    tree.write(
        root / "proc",
        {
            "stat": "cpu  100 0 50 9000 300 0 0 0 0 0",
            "meminfo": "MemTotal: 8 kB\nMemFree: 2 kB\nMemAvailable: 4 kB",
        },
    )
    poll = stepper()
    metrics = poll()
    assert (metrics("accel_host_memory_total_bytes"), metrics("accel_host_memory_available_bytes")) == (
        8192,
        4096,
    )
    tree.write(root / "proc", {"stat": "cpu  200 0 50 9000 299 0 0 0 0 0", "meminfo": "garbage"})
    metrics = poll()
    assert metrics.by("mode", "accel_host_cpu_seconds_total").items() >= {("user", 2), ("iowait", 3)}
    assert metrics("accel_host_memory_total_bytes") is None


# From intel_gt_sysfs_pm.c and xe_gt_throttle.c.
THROTTLES = {"pl1": "power", "pl2": "power", "pl4": "power", "vr_tdc": "current"}
THROTTLES |= dict.fromkeys(("thermal", "prochot", "ratl", "vr_thermalert"), "thermal")


@pytest.mark.parametrize(
    ("driver", "clock", "throttle"),
    [
        ("i915", "drm/card3/gt_act_freq_mhz", "drm/card3/gt/gt0/throttle_reason_"),
        ("xe", "tile0/gt0/freq0/act_freq", "tile0/gt0/freq0/throttle/reason_"),
    ],
)
def test_every_file_of_each_driver_is_read(root, stepper, driver, clock, throttle):
    card = tree.pci_device(root, "0000:03:00.0", 0x8086, 0x56A5, driver, 0x030000)
    tree.drm_nodes(root, card, 3)
    tree.hwmon(card, temp2_label="pkg", temp2_input=41_000, temp3_label="vram", temp3_input=42_000)
    tree.write(card, {clock: 2450})
    poll = stepper()
    for name, reason in THROTTLES.items():
        tree.write(card, {throttle + other: int(other == name) for other in THROTTLES})
        assert (
            poll().table("clock", "temp", "throttled").items()
            >= {
                "clock_hertz core": 2450e6,
                "temperature_celsius chip": 41,
                "temperature_celsius memory": 42,
                **{f"throttled {why}": int(why == reason) for why in THROTTLES.values()},
            }.items()
        )


def test_every_column_of_the_hosts_cpu_line_is_read(root, stepper):
    tree.write(root, {"proc/stat": "cpu  100 200 300 400 500 600 700 800 900 0\ncpu0 1 1 1 1 1 1 1 1 1 0"})
    modes = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"]
    assert stepper()().by("mode", "accel_host_cpu_seconds_total") == dict(
        zip(modes, range(1, 9), strict=True)
    )
