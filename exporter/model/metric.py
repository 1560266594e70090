"""A metric family, one series of it, and one reading of that series."""

from __future__ import annotations

import re
import sys

from msgspec import Struct

LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")

MOST_REUSED = 256
BY_NAME: dict[str, Metric] = {}


class Series(Struct, frozen=True, gc=False, cache_hash=True):
    """A series of one device. The device's own labels are added on output."""

    metric: Metric
    labels: tuple[str, ...] = ()
    partition: str = ""

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        """Its own labels, by name. An empty one is as good as absent."""
        return ("partition", self.partition), *zip(self.metric.labels, self.labels, strict=True)


class Reading(Struct, frozen=True, gc=False):
    """A value in base units. `None` means that the device gave none, and nothing is published."""

    series: Series
    value: float | None
    increment: bool = False


Values = dict[Series, float]


class Metric:
    """A metric family. A name that ends in `_total` is a counter; any other is a gauge.

    `vendors` says which backends give it, for the reference. An `internal` family passes from a backend
    to later stages and is never published. A `lasting` one records events, which stay true while the
    device is down.
    """

    def __init__(
        self,
        name: str,
        help: str,
        *labels: str,
        vendors: str = "",
        internal: bool = False,
        lasting: bool = False,
        counter: bool = False,
    ) -> None:
        for word in (name, *labels):
            if not LABEL_NAME.fullmatch(word):
                raise ValueError(f"{word!r} is not a valid metric or label name")
        if {"vendor", "device", "partition"} & set(labels):
            raise ValueError(f"{name}: vendor, device and partition are added to every series")
        known = BY_NAME.setdefault(name, self)
        self.name = name
        self.help = help
        self.labels = labels
        self.vendors = tuple(vendors.split())
        self.internal = internal
        self.lasting = lasting
        self.counter = counter or name.endswith("_total")
        is_ratio = name.endswith("_ratio")
        self.lowest = 0 if self.counter or is_ratio else -sys.float_info.max
        self.highest = 1 if is_ratio else sys.float_info.max
        self._series: dict[tuple[str, ...], Series] = {}
        if known is not self:
            raise ValueError(f"the metric {name} is already defined")

    def __call__(self, value: float | None, *labels: str, partition: str = "") -> Reading:
        """A gauge's value, or a counter's value as the device has it now."""
        series = None if partition else self._series.get(labels)
        return Reading(series or self.series(*labels, partition=partition), value)

    def add(self, amount: float | None, *labels: str, partition: str = "") -> Reading:
        """What a counter gained since the last reading, where the backend does the counting."""
        return Reading(self.series(*labels, partition=partition), amount, increment=True)

    def series(self, *labels: str, partition: str = "") -> Series:
        if len(labels) != len(self.labels):
            raise TypeError(f"{self.name} takes the labels {self.labels}, not {labels}")
        series = Series(self, labels, partition)
        if partition:
            return series
        # The same object each time makes every later look-up a comparison of pointers.
        if len(self._series) >= MOST_REUSED:
            self._series.clear()
        return self._series.setdefault(labels, series)

    def __repr__(self) -> str:
        return self.name


def known(*readings: Reading) -> Values:
    """The readings that have a value."""
    return {reading.series: reading.value for reading in readings if reading.value is not None}


def scaled(value: float | None, multiplier: float = 1, divisor: float = 1) -> float | None:
    """A value in another unit. Dividing by 1000 gives 41.045 where multiplying by 0.001 does not."""
    if value is None:
        return None
    return value * multiplier if divisor == 1 else value * multiplier / divisor
