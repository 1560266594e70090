import math
import threading
import time

import pytest

from exporter.polling.guard import GuardedCall
from exporter.polling.scheduler import Scheduler
from exporter.polling.ticker import Ticker
from exporter.util.timing import Stopwatch, Wakeup
from tests.support.running import eventually


@pytest.fixture
def scheduler(own):
    return own(Scheduler())


@pytest.fixture
def gate():
    """What a stuck call waits for."""
    event = threading.Event()
    yield event
    event.set()


def test_calls_that_return_at_once_run_in_order_on_one_thread(scheduler, monkeypatch):
    monkeypatch.setattr("exporter.polling.scheduler.STALL_SECONDS", 60)
    ran = []
    calls = [GuardedCall(lambda n=n: ran.append((n, threading.get_ident())) or n) for n in range(20)]
    scheduler.run(calls, math.inf)
    assert [n for n, _ in ran] == [call.outcome.value for call in calls] == list(range(20))
    assert len({thread for _, thread in ran}) == 1


def test_stuck_calls_become_overdue_and_the_calls_behind_them_run(scheduler, gate):
    stuck, last = [GuardedCall(gate.wait, 0.1) for _ in range(30)], GuardedCall(lambda: "done")
    scheduler.run([*stuck, last], math.inf)
    assert (all(call.overdue for call in stuck), last.outcome.value, last.overdue) == (True, "done", False)
    gate.set()
    assert eventually(lambda: all(call.outcome and not call.overdue for call in stuck))


def test_a_call_that_is_out_is_not_made_again_and_costs_one_thread(scheduler, gate):
    threads = []
    stuck = GuardedCall(lambda: threads.append(threading.current_thread()) or gate.wait(), 0.05)
    quick = GuardedCall(threading.current_thread)
    others = set()
    for _ in range(20):
        scheduler.run([stuck, quick], math.inf)
        others.add(quick.outcome.value)
    assert len(threads) == 1
    assert eventually(lambda: sum(thread.is_alive() for thread in others) == 1)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, GeneratorExit, MemoryError])
def test_whatever_a_call_raises_is_its_outcome_and_the_next_call_runs(scheduler, error):
    def fail():
        raise error

    failing, following = GuardedCall(fail), GuardedCall(lambda: 1)
    scheduler.run([failing, following], math.inf)
    assert (failing.outcome.failure.message, failing.failures) == (error.__name__, 1)
    assert following.outcome.value == 1


def test_a_wait_ends_before_a_slow_call_whose_deadline_then_runs_during_the_sleep(scheduler, gate):
    slow = GuardedCall(gate.wait, 0.5)
    scheduler.run([slow], 0.01)
    assert (slow.outcome, slow.overdue) == (None, False)
    wakeup = Wakeup()
    assert eventually(lambda: not scheduler.sleep(0.6, wakeup) and slow.overdue)
    wakeup.set()
    assert scheduler.sleep(3600, wakeup)


def test_closing_ends_the_threads():
    scheduler, call = Scheduler(), GuardedCall(threading.current_thread)
    scheduler.run([call], math.inf)
    scheduler.close()
    assert eventually(lambda: not call.outcome.value.is_alive())


def test_a_stopwatch_does_not_count_a_pause(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    stopwatch = Stopwatch()
    for gap in (0.05, 0.05, 3600, 0.05):
        now[0] += gap
        stopwatch.advance(0.05)
    assert stopwatch.seconds == pytest.approx(0.25)


def test_ticks_go_on_beside_a_stuck_one_and_stop_when_nobody_asks(gate):
    ticks = []
    stuck, counting = (
        GuardedCall(gate.wait, 0.2),
        GuardedCall(lambda: ticks.append(threading.current_thread())),
    )
    ticker = Ticker()
    ticker.follow([(0.01, stuck), (0.01, counting)])
    assert eventually(lambda: len(ticks) > 5 and stuck.overdue)
    ticker.follow(())
    assert eventually(lambda: not ticks[-1].is_alive())
