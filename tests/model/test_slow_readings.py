import time

import pytest

from exporter.demo import tree
from exporter.model import catalogue as m
from exporter.model.problems import ProblemCollector, report
from exporter.model.slow_readings import SlowReadings
from tests.support.nvml import NVLINK
from tests.support.running import eventually
from tests.support.trees import amd_card

ECC = "accel_ecc_errors_total"


class Counted:
    def __init__(self):
        self.calls, self.value = 0, 1

    def __call__(self):
        self.calls += 1
        report("fuse", "it is garbled")
        yield m.POWER_LIMIT(self.value)


def settle(poll):
    for _ in range(13):
        poll()


def test_parts_take_turns_and_each_is_read_at_every_sixth_poll():
    parts = [Counted() for _ in range(6)]
    seldom = SlowReadings(*parts)
    settle(seldom.read)
    for polls in range(1, 13):
        with ProblemCollector() as found:
            assert len(seldom.read()) == 6
        assert (sum(part.calls - 13 for part in parts), list(found)) == (polls, ["fuse"])
    assert [part.calls for part in parts] == [15] * 6


@pytest.mark.parametrize("interval", [1, 5, 7, 15, 60])
def test_no_reading_is_given_after_30_seconds_or_five_more_polls(clock, interval):
    reads, ages = [], []
    seldom = SlowReadings(lambda: reads.append(clock.seconds) or [m.POWER_LIMIT(1)])
    for _ in range(40):
        clock.seconds += interval
        seldom.read()
        ages.append(clock.seconds - reads[-1])
    assert max(ages) <= min(30, 5 * interval) + 1e-6
    assert max(ages) > 0 or interval > 30


def test_an_event_a_sign_or_a_failure_has_it_read_at_once():
    part = Counted()
    seldom = SlowReadings(lambda: [m.POWER_LIMIT(1 * part.value)])
    settle(seldom.read)
    part.value = 2
    seldom.expire()
    assert seldom.read()[0].value == 2
    settle(seldom.read)
    part.value = 3
    assert seldom.read(sign="new")[0].value == 3
    settle(seldom.read)
    part.value = None
    with pytest.raises(TypeError):
        seldom.read(sign="newer")
    part.value = 9
    assert seldom.read(sign="newer")[0].value == 9


def test_a_quiet_h100_is_asked_a_sixth_of_its_errors_and_no_links_traffic(gpus, stepper, tmp_path):
    gpus.add(**NVLINK | {"field91": 18, "field138": 5, "field139": 7})
    gpus.set(tally=(tally := tmp_path / "tally"))
    poll = stepper()
    settle(poll)
    poll()
    tally.write_text("")
    assert {len(poll().find("accel_link_bytes_total")) for _ in range(6)} == {36}
    # At each poll: heat, energy, four throttle times and two sums. Once: 36 + 18 * 4 + 1 of the links, 7 of errors.
    assert tally.read_text().count("f") == 6 * 8 + 116


@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("sums", [{}, {f"field138/{2**32 - 1}": "!3"}], ids=["with sums", "without"])
def test_traffic_and_the_errors_behind_an_xid_show_at_the_next_poll(gpus, stepper, turn, sums):
    gpus.add(**NVLINK | {"field138": 0, "field139": 0} | sums)
    poll = stepper()
    for _ in range(13 + turn):
        poll()
    gpus.set(0, **{"field138/1": 2, "field4": 1, "field165/0": 0, "xid0": 48})
    metrics = poll()
    assert metrics.by("link", "accel_link_bytes_total", direction="tx") == {"nvlink0": 0, "nvlink1": 2048}
    assert (metrics(ECC, type="uncorrected"), metrics("accel_link_up", link="nvlink0")) == (1, 0)


@pytest.mark.parametrize("turn", range(3))
def test_a_lowered_limit_and_a_resting_link_are_read_at_every_poll(gpus, stepper, turn):
    gpus.add(power_limit=300_000, generation=1)
    poll = stepper()
    for _ in range(13 + turn):
        poll()
    gpus.set(0, power_limit=700_000, generation=5)
    metrics = poll()
    assert (metrics("accel_power_limit_watts"), metrics("accel_pcie_transfers_per_second")) == (700, 32e9)


@pytest.mark.parametrize("turn", range(6))
def test_a_link_that_is_down_for_a_moment_is_no_finding_and_one_that_stays_down_is(gpus, watch, turn):
    gpus.add(**NVLINK)
    after = watch()
    after(70 + 5 * turn)
    gpus.set(0, **{"field165/1": 0})
    after.poll.until(lambda metrics: metrics("accel_link_up", link="nvlink1") == 0)
    after(10)
    gpus.set(0, **{"field165/1": 1})
    assert [after(5) for _ in range(20)] == [{}] * 20
    gpus.set(0, **{"field165/1": 0})
    assert after(65) == {"link_down": "failed"}


@pytest.mark.parametrize("turn", range(3))
def test_a_job_is_charged_with_the_link_errors_of_its_last_poll(root, gpus, stepper, turn):
    gpus.add(**NVLINK, process0="501 1000 60")
    tree.process(root, 501, slurm_job=1)
    poll = stepper()
    for _ in range(13 + turn):
        poll()
    gpus.set(0, process0=None, field161=4)
    assert poll()("accel_workload_link_errors_total", slurm_job="1") == 8


@pytest.mark.parametrize("turn", range(3))
def test_amds_errors_are_read_when_the_work_ends(root, stepper, turn):
    card = amd_card(root, gpu_busy_percent=90, **{"ras/umc_err_count": "ue: 0\nce: 0"})
    poll = stepper()
    for _ in range(13 + turn):
        poll()
    tree.write(card, {"gpu_busy_percent": 0, "ras/umc_err_count": "ue: 1\nce: 0"})
    assert poll.findings() == {"uncorrected_ecc": "failed"}


UNUSED = {"utilization": 0, "memory_utilization": 0} | {f"gpm{n}": 0 for n in (1, 2, 3, 5, 10, 12, 13)}


def test_an_unused_gpu_is_profiled_at_every_sixth_poll_and_a_new_job_at_once(gpus, stepper):
    gpus.add(**UNUSED)
    poll = stepper()

    def tensor():
        time.sleep(0.15)
        return poll()("accel_pipe_active_ratio", pipe="tensor")

    eventually(lambda: tensor() == 0)
    gpus.set(0, gpm20=7)
    sent = [
        (time.sleep(0.15), poll()("accel_pcie_throughput_bytes_per_second", direction="tx"))[1]
        for _ in range(6)
    ]
    assert sent == [100 << 20] * 5 + [7 << 20]
    assert [tensor(), tensor()] == [0, 0]
    # The mean since the last sample, three polls ago, of work that filled only the last.
    gpus.set(0, utilization=90, gpm5=10, process0="100 4096 90")
    assert 0.1 < tensor() <= 1
    assert tensor() == 0.1


def test_a_backend_that_finds_nothing_looks_again_after_the_bus_has_changed(root, gpus, stepper):
    amd_card(root)
    poll = stepper()
    for _ in range(4):
        poll()
    address = gpus.add()
    poll()
    assert poll().state(address) == "ok"
