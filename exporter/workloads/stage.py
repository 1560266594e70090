"""Adds to a snapshot who holds each device, and what was measured for them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from exporter.config.schema import Settings
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import State
from exporter.model.metric import Values, known
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.polling.background import BRIEF_SECONDS, Background
from exporter.workloads import sidecar
from exporter.workloads.directory import Directory
from exporter.workloads.holder import Holder, Place
from exporter.workloads.pe_ranges import PeRanges
from exporter.workloads.processes import Processes, Use

if TYPE_CHECKING:
    from exporter.workloads.kubelet import Claim

Row = tuple[Place, Holder]


class WorkloadStage:
    def __init__(self, root: Files, settings: Settings) -> None:
        self.settings = settings
        self._root = root
        self._views: tuple[DeviceView, ...] = ()
        self._measurer = Processes(root)
        self._kubelet = Background("kubelet", self._ask_kubelet)
        self._processes = Background("processes", self._measure)
        self._sidecar = Background("sidecar", lambda: sidecar.device_names(root))
        self._pe_ranges = PeRanges()
        self._published: set[Row] = set()

    def apply(self, snapshot: Snapshot, *, patient: bool) -> Snapshot:
        if not snapshot.devices:
            return snapshot
        settings, self._views = self.settings, snapshot.devices
        wait = settings.poll.timeout if patient else BRIEF_SECONDS
        if settings.sidecar.pod:
            names = self._sidecar.latest(wait, snapshot.interval) or ()
            return self._as_sidecar(snapshot, settings.sidecar.pod, names).adding({}, [self._sidecar.view()])
        claims: list[Claim] = []
        uses: dict[Row, Use] = {}
        health = []
        if settings.workloads.kubelet and self._root.inode(os.path.dirname(self._socket)):
            claims = self._kubelet.latest(wait if patient else 0, snapshot.interval) or []
            health.append(self._kubelet.view())
        if settings.workloads.processes and self._root.inode("proc"):
            uses = self._processes.latest(wait, snapshot.interval) or {}
            health.append(self._processes.view())
        return self._attach(snapshot, _allocations(snapshot, claims), uses).adding({}, health)

    def close(self) -> None:
        for source in (self._kubelet, self._processes, self._sidecar):
            source.close()

    @property
    def _socket(self) -> str:
        return self.settings.workloads.kubelet_socket.lstrip("/")

    def _ask_kubelet(self) -> list[Claim]:
        from exporter.workloads import kubelet

        return kubelet.list_claims(self._root.path + self._socket, self.settings.poll.timeout)

    def _measure(self) -> dict[Row, Use]:
        return self._measurer.measure(self._views, self.settings.workloads, self.settings.poll.interval)

    def _attach(self, snapshot: Snapshot, allocated: set[Row], uses: dict[Row, Use]) -> Snapshot:
        # A pod that the kubelet has placed on a device is not listed again for its processes.
        placed = {(place.device, holder.pod) for place, holder in allocated}
        held = allocated | {row for row in uses if any(row[1]) and (row[0].device, row[1].pod) not in placed}
        # At the cap, rows already published keep their place, so that series do not come and go.
        rows = sorted(held | uses.keys(), key=lambda row: (row not in self._published, row))
        limit = self.settings.workloads.limit
        self._published = set(rows[:limit])
        self._pe_ranges.keep({place for place, _ in self._published})
        by_device: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows[:limit]:
            by_device[row[0].device].append(row)
        views = []
        for view in snapshot.devices:
            values: Values = {}
            for row in by_device.get(view.device.id, ()):
                (_, partition), holder = row
                use = uses[row] if row in uses and view.state is State.OK else Use()
                values |= known(
                    m.ALLOCATION(1 if row in held else None, *holder, partition=partition),
                    m.WORKLOAD_MEMORY(use.memory, *holder, partition=partition),
                    m.WORKLOAD_BUSY_SECONDS(use.busy, *holder, partition=partition),
                )
                values |= self._pe_ranges.activity(view, partition, snapshot.interval)
            views.append(view.adding(values))
        dropped = known(m.WORKLOADS_DROPPED(max(len(rows) - limit, 0)))
        return replace(snapshot.adding(dropped), devices=tuple(views))

    def _as_sidecar(self, snapshot: Snapshot, pod: str, names: Iterable[str]) -> Snapshot:
        directory = Directory(view.device for view in snapshot.devices)
        found: defaultdict[str, set[str]] = defaultdict(set)
        for place in filter(None, map(directory.find, names)):
            found[place.device].add(place.partition)
        views, rows = [], set()
        for view in snapshot.devices:
            if view.device.id in found:
                partitions = sidecar.widest(view, found[view.device.id])
                rows |= {(Place(view.device.id, part), Holder(*pod.split("/"))) for part in partitions}
                views.append(view if partitions == {""} else sidecar.only(view, partitions))
        return self._attach(replace(snapshot, devices=tuple(views)), rows, {})


def _allocations(snapshot: Snapshot, claims: list[Claim]) -> set[Row]:
    if not claims:
        return set()
    directory = Directory(view.device for view in snapshot.devices)
    places = ((next(filter(None, map(directory.find, names)), None), holder) for holder, names in claims)
    return {(place, holder) for place, holder in places if place}
