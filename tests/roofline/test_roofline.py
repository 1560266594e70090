import json
import math

import pytest

from exporter import Cost, Roofline

# The paper's first figure: a two-socket, four-core Opteron X2.
OPTERON = Roofline(peak_gflops=17.6, mem_bw_gbs=15, single_core_gflops=4.4, core_scaling=4)


def test_the_papers_worked_example():
    assert OPTERON.bottleneck(Cost(2, 1)) == "compute"
    assert OPTERON.attainable_gflops(Cost(2, 1)) == 17.6
    assert OPTERON.bottleneck(Cost(1, 1)) == "memory"
    assert OPTERON.attainable_gflops(Cost(1, 1)) == 15
    # Its stencil does 8 operations for every 24 bytes.
    assert OPTERON.attainable_gflops(Cost(8, 24)) == pytest.approx(5)
    assert OPTERON.ridge_point() == pytest.approx(1.17, abs=0.005)


def test_one_core_and_the_least_time():
    cost = Cost(30e9, 30e9)
    assert OPTERON.least_seconds(cost) == 2
    assert OPTERON.bottleneck(cost, single_core=True) == "compute"
    assert OPTERON.least_seconds(cost, single_core=True) == pytest.approx(30 / 4.4)


@pytest.mark.parametrize(
    ("cost", "answers"),
    [
        (Cost(0, 15e9), ("memory", 0, 1)),
        (Cost(17.6e9, 0), ("compute", 17.6, 1)),
        (Cost(0, 0), ("compute", 17.6, 0)),
    ],
)
def test_zero_flop_and_zero_bytes_have_an_answer(cost, answers):
    assert (
        OPTERON.bottleneck(cost),
        OPTERON.attainable_gflops(cost),
        round(OPTERON.least_seconds(cost), 9),
    ) == answers


@pytest.mark.parametrize("bad", [-1, math.inf, math.nan, "fast", None, True, 10**400])
def test_impossible_ceilings_and_costs_are_refused(bad):
    with pytest.raises(ValueError, match="mem_bw_gbs must be"):
        Roofline(1, bad, 1, 1)
    with pytest.raises(ValueError, match="bytes must be"):
        Cost(1, bad)


def test_json_has_just_the_four_keys():
    keys = {"peak_gflops": 17.6, "mem_bw_gbs": 15, "single_core_gflops": 4.4, "core_scaling": 4}
    assert json.loads(OPTERON.to_json()) == keys
    assert Roofline.from_json("\ufeff" + json.dumps(keys)) == OPTERON
    for bad, problem in (
        (keys | {"x": 1}, "unknown key 'x'"),
        ({}, "peak_gflops is missing"),
        (keys | {"peak_gflops": 0}, "above zero"),
    ):
        with pytest.raises(ValueError, match=problem):
            Roofline.from_json(json.dumps(bad))
