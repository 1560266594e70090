import time

import pytest

from exporter.demo import tree
from exporter.stages.verdict import Evidence, verdict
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
        ("throttled", {"gpm5": 20, "reasons": 0x4}),
        # As an H200 gave for matrix multiplies with pauses as long as themselves.
        ("unknown", {"utilization": 47, "gpm1": 47, "gpm5": 40.1, "gpm10": 8.7, "reasons": 0x4}),
        ("underfed", {"gpm5": 8, "gpm10": 12}),
        ("unknown", {"gpm": 0, "utilization": 100}),
    ],
)
def test_each_verdict_is_reached_through_the_nvidia_backend(gpus, stepper, kind, readings):
    gpus.add(**readings)
    poll = stepper()
    poll()
    time.sleep(0.3)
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
    assert set(kinds((65, 0), (55, 0), (63, hot), (52, 0), (40, 0), (66, 0))) == {"memory"}
    assert list(kinds(*[(60, hot)] * 3))[-1] == "throttled"
    assert list(kinds(*[(10, 0)] * 5))[-1] == "unknown"


@pytest.mark.parametrize("previous", ["unknown", "compute", "underfed"])
def test_utilization_alone_proves_nothing(previous):
    assert verdict(Evidence({"busy": 1}), previous) == "unknown"
