"""Readings that rarely change, such as limits and error counts, and so are not asked for at every poll."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable

from exporter.model import problems
from exporter.model.metric import Reading
from exporter.model.problems import Problem, ProblemCollector

# A part is read again after this many polls or seconds, whichever comes first.
POLLS, SECONDS = 6, 30
# After a change, it is read at each of this many polls. They cover the wait of a health rule, so that a fault
# that passes is not held long enough to become a finding, and a growing count does not come in steps.
POLLS_AFTER_CHANGE = 12
# Each part takes the next turn, so that the work is spread over the polls, also across devices.
_turns = itertools.count()
# Counts the requests for a fresh look. After each, every part in this process is read again.
fresh_looks = 0


class _Part:
    __slots__ = ("polls_left", "problems", "read", "read_at", "readings", "turn")

    def __init__(self, read: Callable[[], Iterable[Reading]]) -> None:
        self.read = read
        self.turn = next(_turns) % POLLS
        self.read_at = -math.inf
        self.polls_left = 0
        self.readings: list[Reading] = []
        self.problems: tuple[Problem, ...] = ()

    def refresh(self, now: float) -> None:
        # A part that raises is asked again at the next poll.
        left, self.polls_left, self.read_at = self.polls_left, 1, now
        with ProblemCollector() as found:
            readings = [reading for reading in self.read() if reading.value is not None]
        self.polls_left = max(left - 1, 0) if readings == self.readings else POLLS_AFTER_CHANGE
        self.readings, self.problems = readings, tuple(found.values())


class SlowReadings:
    """Each part is a function that gives readings. None may be a gain, since a reading is given many times."""

    def __init__(self, *parts: Callable[[], Iterable[Reading]]) -> None:
        self._parts = list(map(_Part, parts))
        self._turn = 0
        self._sign: object = None
        self._fresh_looks = fresh_looks

    @property
    def changing(self) -> bool:
        """Whether the next `read` will ask for everything, because it has changed of late."""
        return all(part.polls_left for part in self._parts)

    def expire(self) -> None:
        """Has the next `read` ask for everything. A part may call it too."""
        for part in self._parts:
            part.read_at = -math.inf

    def read(self, sign: object = None) -> list[Reading]:
        """Everything is asked for at once if `sign` is not what it was at the last poll."""
        if sign != self._sign or fresh_looks != self._fresh_looks:
            self._sign, self._fresh_looks = sign, fresh_looks
            self.expire()
        now, readings = time.monotonic(), []
        self._turn = (self._turn + 1) % POLLS
        for part in self._parts:
            if part.polls_left or part.turn == self._turn or now - part.read_at > SECONDS:
                part.refresh(now)
            for problem in part.problems:
                problems.add(problem)
            readings += part.readings
        return readings
