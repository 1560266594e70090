import pytest

from exporter.demo import tree
from exporter.stages.evidence import Evidence
from exporter.stages.verdict import verdict
from tests.support import nvml
from tests.support.running import refusal, run
from tests.support.trees import amd_card


@pytest.mark.parametrize(
    ("kind", "readings"),
    [
        ("idle", {"utilization": 0, "gpm1": 0, "gpm5": 0, "gpm10": 0, "reasons": 1}),
        ("compute", {}),
        ("compute", {"gpm5": 95, "reasons": 0x4}),
        ("memory", {"gpm5": 9, "gpm10": 88}),
        ("transfer", {"gpm5": 9, "gpm21": 50_000}),
        ("transfer", {"gpm5": 9, "field91": 1, "field90": 25_000, "field138": "0 +22000000"}),
        ("throttled", {"reasons": 0x20}),
        ("saturated", {"gpm5": 20, "reasons": 0x4}),
        ("saturated", {"gpm": 0, "reasons": 0x4, "power": 480_000}),
        ("throttled", {"gpm5": 95, "reasons": 0x4, "power": 400_000, "power_limit": 400_000}),
        ("memory", {"gpm5": 9, "gpm10": 88, "reasons": 0x4, "power": 400_000, "power_limit": 400_000}),
        ("underfed", {"gpm5": 8, "gpm10": 12, "power": 200_000, "power_limit": 400_000}),
        # As an H200 gave for matrix multiplies with pauses as long as themselves.
        ("underfed", {"utilization": 47, "gpm1": 47, "gpm5": 40.1, "gpm10": 8.7, "reasons": 0x4}),
        ("underfed", {"gpm5": 8, "gpm10": 12, "power": 500_000}),
        (
            "communication",
            {"gpm2": 46, "gpm5": 11, "power": 415_000, **nvml.NVLINK, "field138": "0 +2700000"},
        ),
        ("saturated", {"gpm": 0, "utilization": 100}),
        ("unknown", {"gpm": 0, "utilization": 100, "power": None, "field83": None}),
    ],
)
def test_each_verdict_is_reached_through_the_nvidia_backend(gpus, stepper, shifted_clock, kind, readings):
    gpus.add(**readings)
    poll = stepper()
    poll()
    shifted_clock(5)
    assert poll().by("kind", "accel_bottleneck") == {kind: 1}


def test_the_verdict_holds_through_noise_and_a_blip_and_follows_a_real_change(root, stepper):
    card = amd_card(root, gpu_busy_percent=99)
    poll = stepper()

    def kinds(*steps):
        for memory_busy, throttle in steps:
            table = tree.gpu_metrics((1, 3), {"indep_throttle_status": throttle})
            tree.write(card, {"mem_busy_percent": memory_busy, "gpu_metrics": table})
            yield poll().labels("accel_bottleneck")["kind"]

    hot = 1 << 34
    assert set(kinds((75, 0), (55, 0), (73, hot), (62, 0), (40, 0), (76, 0))) == {"memory"}
    assert list(kinds(*[(60, hot)] * 3))[-1] == "throttled"
    assert list(kinds(*[(10, 0)] * 6))[-1] == "unknown"


def test_utilization_alone_proves_nothing():
    assert verdict(Evidence({"busy": 1})) == "unknown"


HUNG = {"utilization": 100, "memory_utilization": 0, "power": 120_000}
HUNG |= {"gpm1": 100, **dict.fromkeys(("gpm5", "gpm10", "gpm12", "gpm13"), 0), "gpm20": 20, "gpm21": 20}


def profiled(after, share=0):
    """GPM keeps real time, whatever the test's clock says."""
    after.poll.until(lambda metrics: metrics("accel_memory_bandwidth_ratio") == share)
    return after


def kind(after):
    return after.poll().labels("accel_bottleneck")["kind"]


@pytest.mark.parametrize(("config", "seconds"), [({}, 90), ({"roofline": {"stalled_after": "20s"}}, 20)])
def test_a_hang_is_stalled_after_its_time_and_one_sign_of_life_starts_the_wait_anew(
    gpus, watch, config, seconds
):
    gpus.add(**HUNG)
    after = profiled(watch(**config))
    for _ in range(2):
        after(seconds - 10)
        assert kind(after) == "underfed"
        after(20)
        assert kind(after) == "stalled"
        gpus.set(0, gpm10=5)
        assert kind(profiled(after, 0.05)) == "underfed"
        gpus.set(0, gpm10=0)
        profiled(after)


@pytest.mark.parametrize(
    "life",
    [
        {"gpm21": 120},
        {"gpm5": 2},
        {"power": 300_000},
        {"utilization": 80, "gpm1": 80},
        {"gpm": 0, "sleeping_call": 120_000},
        {"gpm": 0, "memory_utilization": 2},
        {"power": None, "field83": None},
    ],
)
def test_a_slow_but_living_job_is_not_stalled(gpus, watch, life):
    gpus.add(**HUNG | life)
    after = watch() if "gpm" in life else profiled(watch())
    after(200)
    assert kind(after) in ("underfed", "unknown")


def test_a_trickle_on_one_nvlink_is_life(gpus, watch):
    gpus.add(**HUNG | nvml.NVLINK | {"field138": 0, "field139": 0})
    after, sent = watch(), iter(range(0, 10**9, 10_000))
    after(200, lambda: gpus.set(0, field138=next(sent)))
    assert after.poll.snapshot.devices[0].verdict() == "underfed"
    after(100)
    assert kind(after) == "stalled"


def test_throttled_names_its_cause_even_where_the_driver_gives_none(root, stepper):
    card = amd_card(root, gpu_busy_percent=100, mem_busy_percent=20)
    tree.hwmon(card, power1_cap=100_000_000, power1_cap_default=300_000_000)
    metrics = stepper()()
    assert metrics.by("kind", "accel_bottleneck") == {"throttled": 1}
    assert metrics.by("reason", "accel_bottleneck_reason") == {"power": 1}
    said = "held down by power, 100% busy, memory 20%, 100 of 100 W, lowered from 300"
    assert f"throttled: {said}. Its power limit is set below" in run("devices", "--path.rootfs", root).stdout
    assert f"throttled ({said}). Its power limit is set below" in run("doctor", "--path.rootfs", root).stdout


def test_the_time_to_a_stall_must_be_above_zero(config_file):
    assert "stalled_after" in refusal("check-config", config_file(roofline={"stalled_after": 0}))


@pytest.mark.parametrize(
    ("readings", "share"),
    [
        # As on the H200 in docs/hardware.md.
        ({"name": "NVIDIA H200", "gpm5": 92, "clock1": 1410}, 0.709),
        ({"name": "NVIDIA H200", "gpm5": 0, "gpm12": 76}, 0.76),
        ({"name": "NVIDIA H20"}, None),
        ({"gpm": 0}, None),
    ],
)
def test_work_delivered_is_the_fullest_pipe_at_the_data_sheets_clock(gpus, watch, readings, share):
    gpus.add(max_clock1=1980, **readings)
    after = watch() if "gpm" in readings else profiled(watch(), 0.33)
    after(10)
    before = after.poll()("accel_compute_delivered_seconds_total")
    after(50)
    metrics = after.poll()
    assert metrics("accel_compute_delivered_ratio") == (share and pytest.approx(share, abs=0.001))
    total = metrics("accel_compute_delivered_seconds_total")
    assert (total and total - before) == (share and pytest.approx(50 * share, rel=0.1))


@pytest.mark.parametrize(
    ("power", "limit", "throttled"),
    [(690_000, 700_000, False), (200_000, 700_000, True), (400_000, 400_000, True)],
)
def test_a_partition_is_not_throttled_by_the_usual_limit_that_its_device_draws(
    gpus, stepper, power, limit, throttled
):
    busy = {"gi1.gpm1": 96, "gi1.gpm5": 45, "gi1.gpm10": 20}
    gpus.add(reasons=0x4, power=power, power_limit=limit, **nvml.mig(0, 1) | busy)
    poll = stepper()
    poll.until(lambda metrics: metrics("accel_utilization_ratio", partition="1"))
    kinds = [poll().labels("accel_bottleneck", partition="1")["kind"] for _ in range(3)]
    assert (kinds[-1] == "throttled") == throttled


def test_a_hung_gb10_is_stalled_though_it_has_no_power_limit(gpus, watch):
    """As in eugr/spark-vllm-docker 260."""
    readings = {
        "utilization": 96,
        "memory_utilization": 0,
        "power": 22_000,
        "clock1": 2400,
        "max_clock1": 3003,
    }
    gpus.add(name="NVIDIA GB10", power_limit=None, default_limit=None, gpm=0, field83=None, **readings)
    after = watch()
    after(100)
    assert kind(after) == "stalled"
    gpus.set(0, power=45_000)
    assert kind(after) == "unknown"
