"""Waiting and measuring time, in ways that a changed wall clock or a paused process does not disturb."""

from __future__ import annotations

import math
import os
import select
import time
import weakref

# No reading is served once it is this many intervals old.
FRESH_INTERVALS = 3
# How often a thread that enforces a deadline checks it.
CHECK_SECONDS = 0.05
# A backend may leave an idle device unread this long whatever the interval, and its power is still summed.
LONGEST_GAP_SECONDS = 15
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 120


class Wakeup:
    """A timed wait for one thread, which another thread can end early.

    In Python 3.10, and in later builds such as conda's, `threading` times its waits by the wall clock. A
    clock that is set back by an hour would stop the polls for that hour.
    """

    def __init__(self) -> None:
        self._fd = os.eventfd(0)
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLIN)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def set(self) -> None:
        """Ends the current wait or, if there is none, the next."""
        os.eventfd_write(self._fd, 1)

    def wait(self, seconds: float) -> bool:
        """Returns whether `set` ended the wait."""
        return bool(self._poll.poll(1000 * max(seconds, 0)) and os.eventfd_read(self._fd))


class Stopwatch:
    """Counts only the time in which this process ran, so that its own pause is not blamed on a device."""

    def __init__(self, began: float | None = None) -> None:
        self.seconds = 0.0
        self.began = self._checked_at = time.monotonic() if began is None else began

    def advance(self, period: float = CHECK_SECONDS) -> float:
        """Call it every `period` seconds. Of a longer gap, two periods are counted. Returns the total."""
        now = time.monotonic()
        self.seconds += min(now - self._checked_at, 2 * period)
        self._checked_at = now
        return self.seconds


class Backoff:
    """Doubles the wait at each failure, and forgets failures after a long time without one."""

    def __init__(self) -> None:
        self._delay = 0.0
        self._retry_at = 0.0

    def failed(self) -> None:
        now = time.monotonic()
        if now > self._retry_at + LONGEST_RETRY_SECONDS:
            self._delay = 0
        self._delay = min(max(2 * self._delay, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS)
        self._retry_at = now + self._delay

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._retry_at


class ReadingGap:
    """How many seconds each reading stands for, when a ratio or a rate is summed over time."""

    def __init__(self) -> None:
        self._since = -math.inf

    def until(self, now: float, interval: float) -> float:
        """The seconds since the last reading. 0 for the first and after a gap, of which nothing is known."""
        elapsed, self._since = now - self._since, now
        return elapsed if elapsed <= max(FRESH_INTERVALS * interval, LONGEST_GAP_SECONDS) else 0

    def interrupt(self) -> None:
        """Notes that a reading was missed."""
        self._since = -math.inf
