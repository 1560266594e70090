"""Threads for calls that may never return.

One thread runs the jobs in turn, which is cheapest while devices answer at once. When it stalls, others
start and take over the queue; they end when it is empty. A stuck job costs one thread, once.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from exporter.polling.bell import Bell

STALL_SECONDS = 0.02


class Job:
    """A call that is never made again while the last one is still out. It must not raise."""

    def __init__(self, call: Callable[[], None], timeout: float = math.inf) -> None:
        self.call = call
        self.timeout = timeout
        self.pending = False
        self.started_at = math.inf

    @property
    def deadline(self) -> float:
        return self.started_at + self.timeout

    def overdue(self, now: float) -> bool:
        return now >= self.deadline


class Workers:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._drained = Bell()
        self._queue: deque[Job] = deque()
        self._threads = 0
        self._idle = 0
        self._moved_at = 0.0
        self._closed = False

    def submit(self, jobs: Iterable[Job]) -> list[Job]:
        """Queues the jobs that are not out already, and returns those."""
        with self._lock:
            fresh = [job for job in jobs if not job.pending]
            for job in fresh:
                job.pending = True
            self._queue.extend(fresh)
            if self._queue:
                self._enlist(1)
        return fresh

    def wait(self, jobs: Sequence[Job], until: float) -> None:
        """Returns when each job is done or overdue, or at `until`."""
        while True:
            with self._lock:
                now = time.monotonic()
                deadlines = [job.deadline for job in jobs if job.pending and not job.overdue(now)]
                if not deadlines or now >= until:
                    return
                if self._queue and now - self._moved_at >= STALL_SECONDS:
                    # Doubling gets past any number of stuck devices in a few steps.
                    self._enlist(min(len(self._queue), self._threads))
                pause = STALL_SECONDS if self._queue else 1
            self._drained.wait(min(pause, until - now, min(deadlines) - now))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def _enlist(self, count: int) -> None:
        self._moved_at = time.monotonic()
        self._work.notify(count)
        for _ in range(count - self._idle):
            self._threads += 1
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        job = self._next(None)
        while job:
            try:
                job.call()
            finally:
                job = self._next(job)

    def _next(self, done: Job | None) -> Job | None:
        with self._lock:
            if done:
                done.pending, done.started_at = False, math.inf
            while not self._queue:
                self._drained.ring()
                if self._idle or self._closed:
                    self._threads -= 1
                    return None
                self._idle += 1
                self._work.wait()
                self._idle -= 1
            job = self._queue.popleft()
            job.started_at = self._moved_at = time.monotonic()
            return job
