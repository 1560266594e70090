"""Turns a device's readings into values: totals that only grow, and the counters or rates it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model.metric import Reading, Series, Values
from exporter.model.problems import report
from exporter.polling.span import Span

_TWIN_OF = m.TOTAL_OF | m.RATE_OF


class _Counter(Struct):
    """The total is what was `carried` plus what the device's own counter has gained since `base`."""

    carried: float = 0
    base: float = 0
    raw: float = 0


class Totals:
    """Outlives the device's reader, so that neither a reset nor a restarted child makes a total fall."""

    def __init__(self) -> None:
        self._counters: defaultdict[Series, _Counter] = defaultdict(_Counter)
        # Counters summed from a gauge, until the backend gives them itself.
        self._sums: Values = {}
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
            last = self._last
            if gains := [values[s] - last[s] for s in values if s.metric is m.LINK_BYTES and s in last]:
                values[m.FULLEST_LINK.series()] = max(gains) / elapsed
        self._last = values
        return values

    def interrupt(self) -> None:
        """The device was not read, so nothing is known of the time before the next reading."""
        self._span.interrupt()

    def _count(self, series: Series, value: float, increment: bool) -> float:
        counter = self._counters[series]
        if self._sums and series in self._sums:
            counter.carried = self._sums.pop(series)
            counter.base = counter.raw = 0 if increment else value
        if increment:
            counter.carried += value
            return counter.carried + (counter.raw - counter.base)
        if value < counter.raw:
            # A counter that fell has restarted from zero.
            counter.carried, counter.base = counter.carried + (counter.raw - counter.base), 0
        counter.raw = value
        return counter.carried + (value - counter.base)

    def _derive(self, series: Series, values: Values, elapsed: float) -> None:
        twin = self._twins.get(series)
        if twin is None:
            twin = self._twins[series] = _TWIN_OF[series.metric].series(
                *series.labels, partition=series.partition
            )
        if twin in values:
            return
        if twin.metric.counter:
            if twin not in self._counters:
                values[twin] = self._sums[twin] = self._sums.get(twin, 0) + max(values[series], 0) * elapsed
        elif series in self._last:
            values[twin] = (values[series] - self._last[series]) / elapsed
