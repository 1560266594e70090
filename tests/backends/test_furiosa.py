import json
import os
import random
import stat
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from exporter.demo import tree
from tests.support import needs
from tests.support.running import once
from tests.support.trees import A

GIB = 1 << 30
PATTERNS = [
    [],
    [range(8)],
    [range(4), range(4, 8)],
    [range(2, 4), range(5, 6)],
    [range(pe, pe + 1) for pe in range(8)],
    [range(2), range(2, 4), range(4, 8)],
]
# Prints what the vendor's library sees, for each line that it is sent.
ORACLE = """
import furiosa_smi, json, sys
(device,) = furiosa_smi.list_devices()
for _ in sys.stdin:
    memory, heat = device.memory_usage(), device.device_temperature()
    print(json.dumps({
        "counters": {pe: [c.cycle_count(), c.task_execution_cycle()] for pe, c in device.performance_counter().items()},
        "occupied": {pe: "occupied" in repr(status).lower() for pe, status in device.core_status().items()},
        "used": sum(group.in_use_bytes() for group in memory.values()),
        "total": sum(group.total_bytes() for group in memory.values()),
        "heat": {"chip": heat.soc_peak(), "ambient": heat.ambient()},
        "power": device.power_consumption(),
        "throttle": repr(device.throttle_reason()),
        "identity": [device.uuid(), device.serial(), str(device.bdf()), device.device_name()],
    }), flush=True)
"""
REASONS = {
    "ThermalSlowdown": "thermal",
    "AppPowerCap": "power",
    "HwPowerCap": "power",
    "AppClockCap": "clock_limit",
    "HwClockCap": "hardware",
    "HwBusLimit": "bus",
    "GovClockCap": "governor",
    "OtherReason": "other",
}


@pytest.fixture
def npu(root):
    return tree.Rngd(root, 0, A)


@pytest.fixture
def vendor_library(root, npu):
    needs.module("furiosa_smi")
    bwrap = needs.program("bwrap")
    if os.geteuid():
        needs.missing("root, to make device nodes for furiosa-smi")
    (root / "rngd").mkdir()
    for name in ("mgmt", *(f"pe{pe}" for pe in range(8))):
        os.mknod(root / f"rngd/npu0{name}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    mounts = (
        "--bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--bind",
        root / "sys",
        "/sys",
        "--dev-bind",
        root / "rngd",
        "/dev/rngd",
    )
    with subprocess.Popen(
        [bwrap, *mounts, sys.executable, "-c", ORACLE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as oracle:

        def ask():
            print(file=oracle.stdin, flush=True)
            return json.loads(oracle.stdout.readline())

        yield ask


@pytest.mark.parametrize("groups", PATTERNS, ids=str)
def test_the_vendors_library_agrees(npu, vendor_library, stepper, groups):
    dice = random.Random(len(groups))
    npu.allocate({group: dice.randrange(GIB, 5 * GIB) for group in groups})
    poll, seen = stepper(), []
    for step in (1, 2):
        for pe in (pe for group in groups for pe in group):
            npu.count(pe, step * 10**10, step * step * dice.randrange(10**9, 2 * 10**9))
        seen.append(vendor_library())
        ours = poll()
    before, theirs = seen
    assert ours.by("pe", "accel_pe_occupied") == theirs["occupied"]
    assert ours.by("pe", "accel_pe_cycles_total") == {
        pe: cycles for pe, (cycles, _) in theirs["counters"].items()
    }
    assert ours.by("pe", "accel_pe_busy_cycles_total") == {
        pe: busy for pe, (_, busy) in theirs["counters"].items()
    }
    gains = {pe: (busy - before["counters"][pe][1]) / 10**10 for pe, (_, busy) in theirs["counters"].items()}
    assert ours.by("pe", "accel_pe_utilization_ratio") == pytest.approx(gains)
    assert (ours("accel_memory_used_bytes"), ours("accel_memory_total_bytes")) == (
        theirs["used"],
        theirs["total"],
    )
    assert ours.by("sensor", "accel_temperature_celsius") == theirs["heat"]
    assert ours("accel_power_watts") == theirs["power"]
    assert [ours.labels("accel_device_info")[key] for key in ("uuid", "serial", "device", "name")] == theirs[
        "identity"
    ]


def test_the_vendors_library_agrees_on_each_throttle_bit(npu, vendor_library, stepper):
    poll = stepper()
    for bit in range(9):
        npu.sense(50, 100, 1 << bit)
        theirs = vendor_library()["throttle"]
        ours = {reason for reason, active in poll().by("reason", "accel_throttled").items() if active}
        assert ours == {reason for name, reason in REASONS.items() if name in theirs}
        assert bool(ours) == bool(bit)


def test_the_reference_tree_gives_its_known_values(root):
    metrics = once(needs.capture("furiosa/two-rngd", root))
    npu0, npu1 = {"device": "0000:27:00.0"}, {"device": "0000:2a:00.0"}
    assert list(metrics.by("pe", "accel_pe_busy_cycles_total", **npu0).values()) == [
        3e9,
        4e9,
        5e9,
        6e9,
        0,
        8e9,
        0,
        0,
    ]
    assert metrics("accel_memory_used_bytes", **npu0) == 3222274048 + 1074790400
    assert metrics("accel_temperature_celsius", sensor="chip", **npu0) == 61.25
    assert (metrics("accel_power_watts", **npu0), metrics("accel_power_limit_watts", **npu0)) == (142.08, 180)
    assert metrics("accel_throttled", reason="power", **npu0) == 1
    assert metrics.labels("accel_device_info", **npu0)["driver_version"] == "2026.4.0~rc2+6d43c26"
    assert set(metrics.by("pe", "accel_pe_utilization_ratio", **npu1).values()) == {0}


def test_totals_grow_through_release_and_a_new_allocation(npu, stepper):
    poll = stepper()

    def pe0():
        metrics = poll()
        return [
            metrics(f"accel_pe_{name}", pe="0")
            for name in ("cycles_total", "busy_cycles_total", "utilization_ratio")
        ]

    npu.allocate({range(1): GIB})
    npu.count(0, 1000, 100)
    assert pe0() == [1000, 100, None]
    npu.allocate({})
    assert pe0() == [1000, 100, 0]
    npu.allocate({range(1): GIB})
    npu.count(0, 500, 50)
    assert pe0() == [1500, 150, 0.1]
    # Allocated anew between two polls, and already busier than the last holder ever was.
    npu.count(0, 200, 160)
    assert pe0() == [1700, 310, 0.8]


def test_a_pe_whose_files_are_empty_or_garbled_costs_only_what_depends_on_it(npu, stepper):
    npu.allocate({range(2): GIB, range(2, 3): GIB})
    tree.write(npu.pes[2], {"metrics": b"", "alloc_status": "dram_usage: what"})
    metrics = stepper()()
    assert set(metrics.by("pe", "accel_pe_cycles_total")) == set("0134567")
    assert metrics("accel_memory_used_bytes") is None
    assert metrics("accel_power_watts") == 40


def test_a_card_that_is_not_alive_is_in_error(npu, stepper):
    tree.write(npu.mgmt, {"device_state": 1})
    metrics = stepper()()
    assert (metrics.state(A), metrics.labels("accel_device_info")["name"]) == ("error", "npu0")


def test_bit_7_is_other_on_a_2025_driver(npu, stepper):
    tree.write(npu.mgmt, {"version": "2025.3.1, abc"})
    npu.sense(50, 100, 0x80)
    assert stepper()().by("reason", "accel_throttled").items() >= {("other", 1), ("power", 0)}


def test_no_content_of_any_file_takes_the_device_down(npu, stepper):
    npu.allocate({range(4): GIB})
    files = [
        npu.pes[0] / "metrics",
        npu.pes[0] / "alloc_status",
        *(npu.mgmt / n for n in ("pe_occupancy", "npu_clocks", "throttle_reason")),
    ]
    poll = stepper()
    words = st.sampled_from(
        ["CycleCount: ", "TaskCycleCount: ", "dram_usage: ", "0x", "f" * 17, "-1", "1", "0", "\n", "= "]
    )

    @settings(suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(files),
        st.binary(max_size=40) | st.lists(words, max_size=16).map(lambda w: "".join(w).encode()),
    )
    def check(file, content):
        good = file.read_bytes()
        file.write_bytes(content)
        metrics = poll()
        file.write_bytes(good)
        assert (metrics.state(A), metrics("accel_power_watts")) == ("ok", 40)
        assert all(0 <= ratio <= 1 for ratio in metrics.by("pe", "accel_pe_utilization_ratio").values())

    check()


# The bits of `throttle_reason`, from 0, as furiosa-smi 2026.4 names them. The first is idleness.
BITS = None, "thermal", "power", "clock_limit", "hardware", "bus", "power", "governor", "other"


def test_every_file_of_the_driver_is_read(npu, stepper):
    npu.allocate({range(2): 3 * GIB})
    npu.count(1, 1000, 250)
    tree.write(
        npu.mgmt, {"npu_clocks": "\n".join(f"{n + 1}00000000" for n in range(8)), "device_type": "RNGD-S"}
    )
    poll = stepper()
    metrics = poll()
    assert metrics.table("temp", "power", "memory", "clock", "furiosa", "pcie") == {
        "temperature_celsius chip": 35,
        "temperature_celsius ambient": 31,
        "power_watts": 40,
        "power_limit_watts": 180,
        "memory_used_bytes": 3 * GIB,
        "memory_total_bytes": 48 * GIB - GIB // 2,
        "clock_hertz core": 800e6,
        "furiosa_governor_info performance": 1,
        "pcie_lanes": 16,
        "pcie_max_lanes": 16,
        "pcie_transfers_per_second": 32e9,
        "pcie_max_transfers_per_second": 32e9,
    }
    names = "clock_hertz", "cycles_total", "busy_cycles_total", "occupied"
    assert [metrics(f"accel_pe_{name}", pe="1") for name in names] == [200e6, 1000, 250, 1]
    info = metrics.labels("accel_device_info")
    assert [
        info[key] for key in ("model", "architecture", "uuid", "serial", "driver_version", "firmware_version")
    ] == [
        "RNGD-S",
        "rngd",
        npu.uuid,
        "DEMO000000000",
        "2026.4.0+0000000",
        "2026.2.0+0000000",
    ]
    for bit, reason in enumerate(BITS):
        npu.sense(50, 100, 1 << bit)
        assert [why for why, on in poll().by("reason", "accel_throttled").items() if on] == [reason] * bool(
            reason
        )
