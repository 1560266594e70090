"""The last minutes of each device's main readings, so that a page that was just opened has charts."""

from __future__ import annotations

import math
from array import array

from exporter.model import catalogue as m
from exporter.model.device import DeviceKey
from exporter.model.snapshot import Snapshot

# Ten minutes at the default interval, and about five at any shorter one.
MAX_POINTS = 120
LEAST_GAP_SECONDS = 2.4
SERIES = m.UTILIZATION.series(), m.MEMORY_USED.series(), m.TEMPERATURE.series("chip"), m.POWER.series()
WIDTH = 1 + len(SERIES)


class Recorder:
    def __init__(self) -> None:
        self._rows: dict[DeviceKey, array[float]] = {}
        self._at = -math.inf

    def record(self, snapshot: Snapshot) -> None:
        if snapshot.at - self._at < LEAST_GAP_SECONDS and len(snapshot.devices) <= len(self._rows):
            return
        # Other threads read the old rows meanwhile.
        rows = {}
        for view in snapshot.devices:
            old = self._rows.get(key := view.device.key) or array("d")
            new = array("d", [snapshot.at, *[view.values.get(series, math.nan) for series in SERIES]])
            rows[key] = old[-WIDTH * (MAX_POINTS - 1) :] + new
        self._rows, self._at = rows, snapshot.at

    def latest(self, key: DeviceKey, points: int) -> tuple[list[float], list[list[float | None]]]:
        """The times on the monotonic clock, oldest first, and the values of each of `SERIES`."""
        rows = self._rows.get(key) or array("d")
        rows = rows[max(len(rows) - WIDTH * points, 0) :]
        columns = (rows[column::WIDTH] for column in range(1, WIDTH))
        return list(rows[::WIDTH]), [[None if math.isnan(v) else v for v in column] for column in columns]
