import random
import threading
import time

import pytest

from exporter.polling.guard import GuardedCall
from exporter.polling.poll_threads import PollThreads
from exporter.polling.scheduler import Batch, Scheduler
from exporter.util.timing import Wakeup
from tests.support.running import eventually


@pytest.fixture
def scheduler(own):
    return own(Scheduler())


@pytest.fixture
def finish(scheduler):
    """Runs a generator of batches to its end, and gives what it returned."""

    def run(batches):
        result = []

        def keeping():
            result.append((yield from batches))

        PollThreads(scheduler, keeping()).start()
        return eventually(lambda: result)[0]

    return run


def until_the_leader_makes_its_own_calls():
    call = GuardedCall(threading.current_thread)
    while not call.outcome or call.outcome.value is not threading.current_thread():
        time.sleep(0.01)
        yield Batch([call], 30)


def test_a_poll_goes_on_past_a_call_that_holds_up_the_leader_which_then_stands_by_again(finish):
    def batches():
        seen = []
        for _ in range(3):
            yield from until_the_leader_makes_its_own_calls()
            gate, leader = threading.Event(), threading.current_thread()
            stuck, behind = GuardedCall(gate.wait, 0.1), GuardedCall(lambda: "done")
            yield Batch([stuck, behind], 30)
            seen.append((stuck.overdue, behind.outcome.value, threading.current_thread() is leader))
            gate.set()
        return seen

    assert finish(batches()) == [(True, "done", False)] * 3


def test_without_a_standby_a_second_stuck_call_does_not_stop_the_polls(finish):
    gate = threading.Event()
    stuck = [GuardedCall(gate.wait, 0.05) for _ in range(3)]

    def batches():
        yield from until_the_leader_makes_its_own_calls()
        for call in stuck:
            yield Batch([call], 30)
        return [call.overdue for call in stuck]

    assert finish(batches()) == [True] * 3
    gate.set()


def test_a_sleep_that_ends_early_wakes_the_standby_too(scheduler, finish):
    gate, wakeup = threading.Event(), Wakeup()
    stuck = GuardedCall(gate.wait, 0.05)

    def batches():
        yield from until_the_leader_makes_its_own_calls()
        threading.Timer(0.3, wakeup.set).start()
        scheduler.sleep(3600, wakeup)
        yield Batch([stuck], 30)
        return stuck.overdue

    assert finish(batches()) is True
    gate.set()


def test_each_call_is_made_once_and_is_waited_for_however_the_threads_change_places(finish):
    dice, made = random.Random(1), []

    def batches():
        leaders, unfinished = set(), 0
        for number in range(80):
            pauses = [dice.choice((0, 0, 0, 0, 0.018, 0.02, 0.03)) for _ in range(3)]
            calls = [GuardedCall(lambda n=number, s=s: (time.sleep(s), made.append(n))) for s in pauses]
            yield Batch(calls, 30)
            leaders.add(threading.current_thread())
            unfinished += sum(call.outcome is None for call in calls)
        return len(leaders), unfinished

    assert finish(batches()) == (2, 0)
    assert made == [number for number in range(80) for _ in range(3)]
