"""A metric family, one series of it, and one reading of that series."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from msgspec import Struct

from exporter.util.text import as_label

LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
# Added to the series of every device.
SHARED_LABELS = frozenset(("vendor", "device", "partition"))

# The base units, as the names of families end. The first match counts.
UNITS = (
    "bytes_per_second",
    "transfers_per_second",
    "flop_per_byte",
    "flops",
    "bytes",
    "seconds",
    "hertz",
    "watts",
    "joules",
    "volts",
    "amperes",
    "celsius",
    "rpm",
    "ratio",
)
MAX_REUSED = 256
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


Values = dict[Series, int | float]


class Definition(Struct, frozen=True, omit_defaults=True):
    """All that makes a `Metric`, in a form that can be sent to another process."""

    name: str
    help: str
    labels: tuple[str, ...] = ()
    section: str = ""
    internal: bool = False
    records_events: bool = False
    counter: bool = False
    accumulated: bool = False
    names_state: bool = False


class Metric:
    """A metric family. A name that ends in `_total` is a counter; any other is a gauge.

    The end of the name gives the `unit`. The other traits:

    - `section`: its heading in docs/reference/metrics.md. The families of plug-ins have none.
    - `internal`: it passes from a backend to later stages, and is never published.
    - `records_events`: its values stay true, and are published, while the device is down.
    - `accumulated`: the exporter adds up the gains of the device's counter, through resets.
    - `names_state`: it has one series, whose label says which of several states the device is in.

    Defining a family again in the same way gives the same object.
    """

    definition: Definition

    def __new__(cls, name: str, *_: object, **__: object) -> Metric:
        return BY_NAME.get(name) or super().__new__(cls)

    def __init__(
        self,
        name: str,
        help: str,
        *labels: str,
        section: str = "",
        internal: bool = False,
        records_events: bool = False,
        counter: bool = False,
        accumulated: bool = False,
        names_state: bool = False,
    ) -> None:
        for word in (name, *labels):
            if not LABEL_NAME.fullmatch(word):
                raise ValueError(f"{word!r} is not a valid metric or label name")
        if SHARED_LABELS.intersection(labels):
            raise ValueError(f"{name}: vendor, device and partition are added to every series")
        is_counter = bool(counter) or name.endswith("_total")
        definition = Definition(
            name,
            as_label(str(help)),
            labels,
            section,
            bool(internal),
            bool(records_events),
            is_counter,
            accumulated,
            names_state,
        )
        if name in BY_NAME:
            if definition != self.definition:
                raise ValueError(f"the metric {name} is already defined")
            return
        self.definition = definition
        self.name = name
        self.help = definition.help
        self.labels = labels
        self.section = section
        self.internal = internal
        self.records_events = records_events
        self.counter = is_counter
        self.accumulated = accumulated
        self.names_state = names_state
        self.unit = next((unit for unit in UNITS if name.removesuffix("_total").endswith(f"_{unit}")), "")
        is_ratio = name.endswith("_ratio")
        self.lowest = 0 if self.counter or is_ratio else -sys.float_info.max
        self.highest = 1 if is_ratio else sys.float_info.max
        self._series: dict[tuple[str, ...], Series] = {}
        BY_NAME[name] = self

    def __call__(self, value: float | None, *labels: str, partition: str = "") -> Reading:
        """A gauge's value, or a counter's value as the device has it now."""
        series = None if partition else self._series.get(labels)
        return Reading(series or self.series(*labels, partition=partition), value)

    def add(self, amount: float | None, *labels: str, partition: str = "") -> Reading:
        """What a counter gained since the last reading, where the backend does the counting."""
        return Reading(self.series(*labels, partition=partition), amount, increment=True)

    def series(self, *labels: str, partition: str = "") -> Series:
        if not partition and (known := self._series.get(labels)):
            return known
        if len(labels) != len(self.labels):
            raise TypeError(f"{self.name} takes the labels {self.labels}, not {labels}")
        series = Series(
            self,
            tuple(as_label(str(label)) for label in labels),
            as_label(str(partition)) if partition != "" else "",
        )
        if partition:
            return series
        # The same object each time makes every later look-up a comparison of pointers.
        if len(self._series) >= MAX_REUSED:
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


def whole_sum(parts: Iterable[float | None]) -> float | None:
    """A sum that lacks a part would be too small, and as a counter would seem to have restarted."""
    given = list(parts)
    return sum(filter(None, given)) if given and None not in given else None
