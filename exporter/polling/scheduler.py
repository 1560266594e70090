"""Runs guarded calls on threads, and enforces their deadlines.

One thread runs the calls in turn, which is cheapest while they return at once. When it stalls, others start
and take over the queue; they end when it is empty. A call that never returns costs one thread, once.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from exporter.polling.guard import GuardedCall
from exporter.util.threads import start_thread
from exporter.util.timing import CHECK_SECONDS, Wakeup

STALL_SECONDS = 0.02

Call = GuardedCall[Any]


class Batch(NamedTuple):
    """Calls to start together, and how long to wait for them."""

    calls: Iterable[Call]
    seconds: float


class Scheduler:
    """All its methods but `work` and `report_done` are for one thread at a time, the one that polls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._queue_empty = Wakeup()
        self._queue: deque[Call] = deque()
        self._running: set[Call] = set()
        self._threads = 0
        self._idle_threads = 0
        self._progress_at = 0.0
        self._closed = False
        # When the last sleep was to end.
        self.sleeps_until = 0.0

    def run(self, calls: Iterable[Call], seconds: float) -> None:
        """Starts the calls that are not out already. Waits until each is done or overdue, or for `seconds`."""
        end = time.monotonic() + seconds
        self.wait(self.submit(calls, wake=True), end)

    def submit(self, calls: Iterable[Call], *, wake: bool) -> list[Call]:
        """Queues the calls that are not out already, and returns them. Without `wake`, the caller is to `work`."""
        with self._lock:
            started = [call for call in calls if not call.submitted]
            for call in started:
                call.submitted = True
            self._queue.extend(started)
            if wake and self._queue:
                self._wake_threads(1)
        return started

    def work(self) -> None:
        """Makes the queued calls on this thread, until none is left."""
        call = self._next(None)
        while call:
            try:
                call.run()
            finally:
                call = self._next(call)

    def report_done(self) -> None:
        """After `work`, for the thread that may be in `wait`."""
        self._queue_empty.set()

    def wait(self, started: list[Call], end: float, *, stalled: bool = False) -> None:
        """Until each call is done or overdue, or until `end`. A queue that may have `stalled` is helped at once."""
        pause = self._supervise() if stalled else STALL_SECONDS
        while (
            any(call.submitted and not call.overdue for call in started)
            and (left := end - time.monotonic()) > 0
        ):
            self._queue_empty.wait(min(pause or CHECK_SECONDS, left))
            pause = self._supervise()

    def sleep(self, seconds: float, wakeup: Wakeup) -> bool:
        """Waits between polls, while deadlines go on running. Returns whether `wakeup` ended the wait."""
        end = self.sleeps_until = time.monotonic() + seconds
        while True:
            pause, left = self._supervise(), end - time.monotonic()
            if wakeup.wait(min(pause or left, left)):
                return True
            if not pause or left <= pause:
                return False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def _supervise(self) -> float | None:
        """Checks deadlines and helps a stalled queue. Returns how soon to do so again, if there is a need."""
        with self._lock:
            for call in self._running:
                call.check_deadline()
            if not self._queue:
                return None if all(call.overdue for call in self._running) else CHECK_SECONDS
            if time.monotonic() - self._progress_at >= STALL_SECONDS:
                # Doubling gets past any number of stuck calls in a few steps.
                self._wake_threads(min(len(self._queue), max(self._threads, 1)))
            return STALL_SECONDS

    def _wake_threads(self, count: int) -> None:
        self._progress_at = time.monotonic()
        self._work.notify(count)
        for _ in range(count - self._idle_threads):
            # If there is no thread to be had, the queue stalls and this is tried again.
            if start_thread(self._run_calls, "source"):
                self._threads += 1

    def _run_calls(self) -> None:
        """One idle thread stays, for the next calls."""
        while True:
            self.work()
            with self._lock:
                if self._queue:
                    continue
                self.report_done()
                if self._idle_threads or self._closed:
                    self._threads -= 1
                    return
                self._idle_threads += 1
                self._work.wait()
                self._idle_threads -= 1

    def _next(self, done: Call | None) -> Call | None:
        with self._lock:
            if done:
                done.submitted = False
                self._running.discard(done)
            if not self._queue:
                return None
            call = self._queue.popleft()
            self._running.add(call)
            self._progress_at = time.monotonic()
            return call
