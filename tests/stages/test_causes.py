"""The host's part in a device that is held and not kept busy, from a cgroup v2 tree."""

from collections import Counter

import pytest

from exporter.demo import tree

CGROUP = "system.slice/trainer.service"
WAITING = {"utilization": 35, "gpm": 0, "memory_utilization": 10, "power": 200_000, "process0": "100 4096 35"}


@pytest.fixture
def holder(root, gpus, watch):
    """Runs a holder whose cgroup's totals grow at the given rates. Returns the last exposition."""
    address = gpus.add(**WAITING)
    tree.write(
        root, {f"sys/bus/pci/devices/{address}/numa_node": 0, "sys/devices/system/node/node0/cpulist": "0-7"}
    )
    tree.write(
        root / "proc/100", {"cgroup": f"0::/{CGROUP}", "status": "Uid:\t0\t0\t0\t0\nCpus_allowed_list:\t0-3"}
    )
    totals, after = Counter(), watch()

    def work(seconds=30, throttled=0, cpu=0, io=0, memory=0, used=0.5, quota_at=CGROUP):
        def grow():
            totals.update(periods=50, throttled=round(50 * throttled))
            totals.update(
                {
                    name: round(5e6 * share)
                    for name, share in {"cpu": cpu, "io": io, "memory": memory, "used": used}.items()
                }
            )
            stat = f"usage_usec {totals['used']}\nnr_periods {totals['periods']}\nnr_throttled {totals['throttled']}"
            files = {
                f"{name}.pressure": f"some avg10=0.00 avg60=0.00 avg300=0.00 total={totals[name]}"
                for name in ("cpu", "io", "memory")
            }
            files |= {"cpu.max": "max 100000", "cpu.stat": stat, "cpuset.cpus.effective": "0-3"}
            tree.write(root / "sys/fs/cgroup" / CGROUP, files)
            tree.write(root / "sys/fs/cgroup" / quota_at, {"cpu.max": "200000 100000", "cpu.stat": stat})

        after(seconds, grow)
        return after.poll()

    work.waits = lambda: [
        (wait.reason, wait.evidence) for wait in after.poll.snapshot.devices[0].waits.get("", ())
    ]
    return work


@pytest.mark.parametrize(
    ("rates", "waits"),
    [
        ({"throttled": 0.6, "cpu": 0.5}, [("cpu_quota", "throttled in 60% of periods by a limit of 2 CPUs")]),
        (
            {"throttled": 0.6, "quota_at": "system.slice"},
            [("cpu_quota", "throttled in 60% of periods by a limit of 2 CPUs")],
        ),
        ({"io": 0.7}, [("storage", "its processes waited for a disk 70% of the time")]),
        ({"memory": 0.4}, [("host_memory", "its processes waited for the host's memory 40% of the time")]),
        ({"cpu": 0.5}, [("cpu", "its processes waited for a CPU 50% of the time")]),
        ({"used": 3.84}, [("cpu", "its processes used 96% of their 4 CPUs")]),
        ({"throttled": 0.1, "cpu": 0.05, "io": 0.05, "memory": 0.01, "used": 1.5}, []),
    ],
)
def test_a_cause_is_named_with_its_evidence_and_ends_with_it(holder, rates, waits):
    metrics = holder(**rates)
    assert metrics.by("kind", "accel_bottleneck") == {"underfed": 1}
    assert list(metrics.by("reason", "accel_bottleneck_reason")) == [reason for reason, _ in waits]
    assert holder.waits() == waits
    assert not holder().find("accel_bottleneck_reason")


def test_cpus_on_another_numa_node_are_a_cause(root, holder):
    tree.write(root / "proc/100", {"status": "Uid:\t0\t0\t0\t0\nCpus_allowed_list:\t8-15"})
    holder()
    assert holder.waits() == [("numa", "its CPUs, 8-15, are not on the device's NUMA node 0")]


def test_the_host_is_not_blamed_while_the_device_is_kept_busy(gpus, holder):
    gpus.set(0, utilization=100, power=690_000)
    assert not holder(throttled=0.9, io=0.9).find("accel_bottleneck_reason")


def test_the_seconds_of_a_cause_are_counted_for_its_holder(holder):
    before = holder(io=0.7)("accel_workload_bottleneck_reason_seconds_total", reason="storage")
    after = holder(100, io=0.7)(
        "accel_workload_bottleneck_reason_seconds_total", reason="storage", unit="trainer.service"
    )
    assert after - before == pytest.approx(100, abs=5)
