"""The daemon's two threads that poll. One leads and makes the calls itself, and the other stands by.

Handing calls to another thread and waiting for it costs a sixth of a poll. So the leader hands over nothing while it has
a standby. If its calls take longer than `STALL_SECONDS`, the standby becomes the leader and goes on with the poll. The
old leader becomes the standby when its calls have returned. Until then, calls go to the scheduler's threads.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from exporter.model.outcome import attempt
from exporter.polling.scheduler import STALL_SECONDS, Batch, Call, Scheduler
from exporter.util.threads import start_thread
from exporter.util.timing import Wakeup


class _OwnWork(NamedTuple):
    """The calls that the leader is making itself, when they count as stalled, and until when the poll waits."""

    started: list[Call]
    stalls_at: float
    end: float


class PollThreads:
    """Runs `batches`, whose own code may sleep in the scheduler and must neither raise nor wait for a device."""

    def __init__(self, scheduler: Scheduler, batches: Iterator[Batch]) -> None:
        self._scheduler = scheduler
        self._batches = batches
        self._lock = threading.Lock()
        self._own_work: _OwnWork | None = None
        # When the standby looks next. `None` while there is no standby.
        self._looks_at: float | None = None
        self._look_now = Wakeup()
        self._ended = False
        self._has_ended = Wakeup()

    def start(self) -> None:
        threading.Thread(target=partial(self._take_turns, leads=True), name="poll", daemon=True).start()
        start_thread(partial(self._take_turns, leads=False), "poll")

    def join(self, seconds: float) -> None:
        """Waits for the end of `batches`."""
        self._has_ended.wait(seconds)

    def _take_turns(self, *, leads: bool) -> None:
        if leads:
            self._lead()
        while work := self._stand_by():
            attempt(partial(self._scheduler.wait, work.started, work.end, stalled=True))
            self._lead()

    def _lead(self) -> None:
        """Returns when the other thread has taken over, or `batches` has ended."""
        for batch in self._batches:
            if attempt(partial(self._run, batch)).value is False:
                return
        self._ended = True
        self._look_now.set()
        self._has_ended.set()

    def _run(self, batch: Batch) -> bool:
        """Returns whether this thread still leads."""
        scheduler, now = self._scheduler, time.monotonic()
        if self._looks_at is None or batch.seconds < STALL_SECONDS:
            scheduler.run(*batch)
            return True
        work = _OwnWork(scheduler.submit(batch.calls, wake=False), now + STALL_SECONDS, now + batch.seconds)
        with self._lock:
            self._own_work = work
            # A reload or a fresh look has ended the sleep early.
            if self._looks_at > work.stalls_at + STALL_SECONDS / 2:
                self._look_now.set()
        # Whatever happens, exactly one thread must go on as the leader.
        attempt(scheduler.work)
        with self._lock:
            leads = self._own_work is work
            if leads:
                self._own_work = None
        if leads:
            # Another thread may have taken some of the calls.
            scheduler.wait(work.started, work.end)
        else:
            scheduler.report_done()
        return leads

    def _stand_by(self) -> _OwnWork | None:
        """Returns the leader's work when that has stalled, and `None` when `batches` has ended."""
        while not self._ended:
            with self._lock:
                work, now = self._own_work, time.monotonic()
                if work and now >= work.stalls_at:
                    self._own_work = self._looks_at = None
                    return work
                looks_at = work.stalls_at if work else max(self._scheduler.sleeps_until, now) + STALL_SECONDS
                self._looks_at = looks_at
            self._look_now.wait(looks_at - now)
        return None
