"""A range of PEs becomes a partition when someone holds it, with the activity of its own PEs."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.allocation import Place, pe_numbers
from exporter.model.metric import Values, known, whole_sum
from exporter.model.snapshot import DeviceView
from exporter.util.timing import ReadingGap


class PeRanges:
    def __init__(self) -> None:
        self._busy: dict[Place, tuple[float, ReadingGap]] = {}

    def keep(self, held: set[Place]) -> None:
        self._busy = {place: busy for place, busy in self._busy.items() if place in held}

    def activity(self, view: DeviceView, partition: str, interval: float) -> Values:
        place = Place(view.device.key, partition)
        seconds, span = self._busy.get(place) or (0.0, ReadingGap())
        ratios = [view.get(m.PE_UTILIZATION, str(pe)) for pe in pe_numbers(partition)]
        if (together := whole_sum(ratios)) is None:
            span.interrupt()
            return {}
        ratio = together / len(ratios)
        seconds += ratio * span.until(view.read_at, interval)
        self._busy[place] = seconds, span
        return known(m.UTILIZATION(ratio, partition=partition), m.BUSY_SECONDS(seconds, partition=partition))
