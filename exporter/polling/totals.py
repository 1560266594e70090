"""Turns a device's readings into values: totals that only grow, and the counters or rates it lacks."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model.metric import Reading, Series, Values
from exporter.model.problems import report
from exporter.polling.span import Span

_TWIN_OF = m.TOTAL_OF | m.RATE_OF


class _Counter(Struct):
    """`raw` is the device's own last value. `summed` is true until the backend gives the counter itself."""

    total: float = 0
    raw: float | None = None
    summed: bool = False


class Totals:
    """Outlives the device's reader, so that neither a reset nor a restarted child makes a total fall."""

    def __init__(self) -> None:
        self._counters: dict[Series, _Counter] = {}
        self._twins: dict[Series, Series] = {}
        self._last: Values = {}
        self._span = Span()

    def update(self, readings: Iterable[Reading], now: float, interval: float) -> Values:
        """Of two readings of one gauge, the later wins."""
        values: Values = {}
        for reading in readings:
            value, series = reading.value, reading.series
            if value is None:
                continue
            metric = series.metric
            if not metric.lowest <= value <= metric.highest:
                report(metric.name, "the device gave an impossible value")
            elif metric.counter:
                values[series] = self._count(series, value, reading.increment)
            else:
                values[series] = value
        if (elapsed := self._span.until(now, interval)) and self._last:
            for series in [series for series in values if series.metric in _TWIN_OF]:
                self._derive(series, values, elapsed)
        self._last = values
        return values

    def interrupt(self) -> None:
        """The device was not read, so nothing is known of the time before the next reading."""
        self._span.interrupt()

    def _count(self, series: Series, value: float, increment: bool) -> float:
        counter = self._counters.get(series) or self._counters.setdefault(series, _Counter(raw=0))
        last, counter.summed = counter.raw, False
        if increment:
            counter.total += value
            return counter.total
        counter.raw = value
        if last is not None:
            if value < last:
                # A counter that fell has restarted from zero.
                counter.total += value
            else:
                # Until then the total is the device's own figure, with no rounding added.
                counter.total = value if counter.total == last else counter.total + (value - last)
        return counter.total

    def _derive(self, series: Series, values: Values, elapsed: float) -> None:
        twin = self._twins.get(series)
        if twin is None:
            twin = self._twins[series] = _TWIN_OF[series.metric].series(
                *series.labels, partition=series.partition
            )
        if twin in values:
            return
        if twin.metric.counter:
            counter = self._counters.get(twin) or self._counters.setdefault(twin, _Counter(summed=True))
            if counter.summed:
                values[twin] = counter.total = counter.total + max(values[series], 0) * elapsed
        elif series in self._last:
            values[twin] = (values[series] - self._last[series]) / elapsed
