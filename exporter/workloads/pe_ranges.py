"""A range of PEs becomes a partition when someone holds it, with the activity of its own PEs."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Values, known
from exporter.model.snapshot import DeviceView
from exporter.workloads.directory import pe_numbers
from exporter.workloads.holder import Place


class PeRanges:
    def __init__(self) -> None:
        # Busy seconds so far, and the time of the reading that they include; None after a gap.
        self._busy: dict[Place, tuple[float, float | None]] = {}

    def keep(self, held: set[Place]) -> None:
        self._busy = {place: busy for place, busy in self._busy.items() if place in held}

    def activity(self, view: DeviceView, partition: str) -> Values:
        place = Place(view.device.id, partition)
        seconds, until = self._busy.get(place, (0.0, None))
        ratios = [view.get(m.PE_UTILIZATION, str(pe)) for pe in pe_numbers(partition)]
        if not ratios or None in ratios:
            self._busy[place] = seconds, None
            return {}
        ratio = sum(filter(None, ratios)) / len(ratios)
        seconds += ratio * (view.read_at - (until or view.read_at))
        self._busy[place] = seconds, view.read_at
        return known(m.UTILIZATION(ratio, partition=partition), m.BUSY_SECONDS(seconds, partition=partition))
