"""Turns a device's readings into values: totals that only grow, and the counters or rates it lacks."""

from __future__ import annotations

from collections.abc import Iterable

from exporter.model import catalogue as m
from exporter.model.metric import Reading, Series, Values
from exporter.model.problems import report


class Totals:
    """Outlives the device's reader, so that neither a reset nor a restarted child makes a total fall."""

    def __init__(self) -> None:
        self._totals: Values = {}
        self._raw: Values = {}
        self._counted_by_backend: set[Series] = set()
        self._last: Values = {}
        self._last_at = 0.0

    def update(self, readings: Iterable[Reading], now: float, longest_gap: float) -> Values:
        """Of two readings of one gauge, the later wins. Nothing is derived across a longer gap."""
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
        elapsed = now - self._last_at
        if self._last and 0 < elapsed <= longest_gap:
            values.update(self._derive(values, elapsed))
        self._last, self._last_at = values, now
        return values

    def interrupt(self) -> None:
        """The device was not read, so nothing is known of the time before the next reading."""
        self._last = {}

    def _count(self, series: Series, value: float, increment: bool) -> float:
        self._counted_by_backend.add(series)
        total, last = self._totals.get(series), self._raw.get(series)
        if increment:
            total = (total or 0) + value
        else:
            self._raw[series] = value
            if total is None or (total == last and value >= total):
                total = value
            elif last is not None:
                # A counter that fell has restarted from zero.
                total += value - last if value >= last else value
        self._totals[series] = total
        return total

    def _derive(self, values: Values, elapsed: float) -> Values:
        derived: Values = {}
        for series, value in values.items():
            if counter := m.TOTAL_OF.get(series.metric):
                twin = Series(counter, series.labels, series.partition)
                if twin not in self._counted_by_backend:
                    derived[twin] = self._totals[twin] = self._totals.get(twin, 0) + value * elapsed
            elif gauge := m.RATE_OF.get(series.metric):
                twin = Series(gauge, series.labels, series.partition)
                if twin not in values and series in self._last:
                    derived[twin] = (value - self._last[series]) / elapsed
        return derived
