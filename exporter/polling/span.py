"""The one rule for summing a ratio or a rate over time: how long each reading stands for."""

import math

from exporter.model.snapshot import FRESH_INTERVALS

# A resting AMD card is read this seldom whatever the interval, and its power is still summed.
LONGEST_GAP_SECONDS = 15


class Span:
    def __init__(self) -> None:
        self._since = -math.inf

    def until(self, now: float, interval: float) -> float:
        """The seconds since the last reading. 0 for the first and after a gap, of which nothing is known."""
        elapsed, self._since = now - self._since, now
        return elapsed if elapsed <= max(FRESH_INTERVALS * interval, LONGEST_GAP_SECONDS) else 0

    def interrupt(self) -> None:
        """A reading was missed."""
        self._since = -math.inf
