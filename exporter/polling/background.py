"""A source that is not a device and must not hold up a poll: the kubelet, /proc, a folder of files."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from exporter.model import problems
from exporter.model.problems import Problem
from exporter.model.snapshot import FRESH_INTERVALS, BackendView
from exporter.polling.workers import Job, Workers

T = TypeVar("T")
# How long a poll waits for a source on this machine. A later answer makes the next snapshot.
BRIEF_SECONDS = 0.05
HUNG_SECONDS = 120


class Unavailable(Exception):
    """Raised by a source that knows what is wrong. `fix` is the advice that `doctor` prints."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix


class Background(Generic[T]):
    def __init__(self, name: str, fetch: Callable[[], T]) -> None:
        self._name = name
        self._fetch = fetch
        self._workers = Workers(name)
        self._job = Job(self._run, HUNG_SECONDS)
        self._result: tuple[T, float] | None = None
        self._problems: tuple[Problem, ...] = ()
        self._up = True
        self._duration: float | None = None
        self._last_success: float | None = None
        self._errors = 0

    def latest(self, wait: float, interval: float) -> T | None:
        """Asks again unless the last call is still out, waits up to `wait` seconds, and gives what is fresh."""
        # What this gives is served for one more interval.
        oldest = time.monotonic() - (FRESH_INTERVALS - 1) * interval
        self._workers.wait(self._workers.submit([self._job]), time.monotonic() + wait)
        result = self._result
        return result[0] if result and result[1] >= oldest else None

    def view(self) -> BackendView:
        up, found = self._up, self._problems
        if self._job.overdue(time.monotonic()):
            up, found = False, (Problem("hung", "a read has not returned"),)
        return BackendView(self._name, up, found, self._duration, self._last_success, self._errors)

    def close(self) -> None:
        self._workers.close()

    def _run(self) -> None:
        began = time.monotonic()
        with problems.collect() as found:
            try:
                # An answer that was slow in coming is as old as the question.
                self._result = self._fetch(), began
                self._up, self._last_success = True, time.time()
            except Exception as error:
                self._up = False
                self._errors += 1
                if isinstance(error, Unavailable):
                    problems.report("unavailable", str(error), error.fix)
                else:
                    problems.report("error", problems.describe(error))
        self._problems = tuple(found.values())
        self._duration = time.monotonic() - began
