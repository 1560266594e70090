"""Narrow hardware counters, which wrap in seconds and restart together when their device resets."""

from __future__ import annotations

from collections.abc import Mapping

# Time passes between a counter's read and its timestamp.
SLACK_SECONDS = 0.05


class WrappingCounters:
    """`fastest` is the most that one counter can gain in a second. It tells a reset from a wrap."""

    def __init__(self, bits: int, fastest: float) -> None:
        self._modulus = 1 << bits
        self._fastest = fastest
        self._last: dict[str, tuple[int, float]] = {}

    def gains(self, values: Mapping[str, int], now: float, *, was_reset: bool = False) -> dict[str, int]:
        """What each counter gained since it was last given. A counter's first value gains nothing."""
        known = {name: self._last[name] for name in values if name in self._last}
        gains = {name: (values[name] - last) % self._modulus for name, (last, _) in known.items()}
        # One fall that is too far for a wrap shows that all of them restarted.
        if was_reset or any(
            values[name] < last and gains[name] > self._fastest * (now - then + SLACK_SECONDS)
            for name, (last, then) in known.items()
        ):
            gains = {name: values[name] for name in known}
            self._last.clear()
        self._last.update({name: (value, now) for name, value in values.items()})
        return {name: gains.get(name, 0) for name in values}
