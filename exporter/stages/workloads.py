"""Turns the schedulers' claims and the processes' measured use into each device's allocations."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.model import catalogue as m
from exporter.model.allocation import Allocation, Holder, Place
from exporter.model.device import DeviceKey, State
from exporter.model.metric import known
from exporter.model.names import DeviceNames
from exporter.model.problems import report
from exporter.model.snapshot import Snapshot
from exporter.stages.pe_ranges import PeRanges

Row = tuple[Place, Holder]


class WorkloadStage:
    name = "workloads"

    def __init__(self) -> None:
        self._pe_ranges = PeRanges()
        self._published: set[Row] = set()

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        if not snapshot.devices:
            return snapshot
        if not (snapshot.uses or snapshot.claims or self._published):
            return snapshot.adding(known(m.WORKLOADS_DROPPED(0)))
        uses = {(use.place, use.holder): use for use in snapshot.uses}
        claimed = _claimed(snapshot, config)
        # A pod that the kubelet has placed on a device is not listed again for its processes.
        placed = {(place.device, holder.pod) for place, holder in claimed}
        held = claimed | {row for row in uses if any(row[1]) and (row[0].device, row[1].pod) not in placed}
        # At the cap, rows already published keep their place, so that series do not come and go.
        rows = sorted(held | uses.keys(), key=lambda row: (row not in self._published, row))
        limit = config.settings.workloads.limit
        self._published = set(rows[:limit])
        self._pe_ranges.keep({place for place, _ in self._published})
        by_device: defaultdict[DeviceKey, list[Row]] = defaultdict(list)
        for row in rows[:limit]:
            by_device[row[0].device].append(row)
        views = []
        for view in snapshot.devices:
            allocations = []
            for row in by_device.get(view.device.key, ()):
                (_, partition), holder = row
                use = uses.get(row) if view.state is State.OK else None
                measured = (use.memory, use.busy_seconds) if use else (None, None)
                allocations.append(Allocation(holder, partition, row in held, *measured))
            for partition in dict.fromkeys(allocation.partition for allocation in allocations):
                view = view.adding(self._pe_ranges.activity(view, partition, snapshot.interval))
            views.append(replace(view, allocations=tuple(allocations)) if allocations else view)
        dropped = known(m.WORKLOADS_DROPPED(max(len(rows) - limit, 0)))
        return replace(snapshot.adding(dropped), devices=tuple(views))


def _claimed(snapshot: Snapshot, config: Config) -> set[Row]:
    if not snapshot.claims:
        return set()
    names, rows = DeviceNames(snapshot), set()
    # A device that is filtered out, or has yet to give its names, is not missing.
    chosen = config.settings.devices
    complete = not (snapshot.pending or chosen.include or chosen.exclude)
    unread = {view.device.vendor for view in snapshot.devices if view.state is not State.OK}
    resources = [v.resources for name, v in snapshot.vendors.items() if v.resources and name not in unread]
    for claim in snapshot.claims:
        if place := names.place_of(claim):
            rows.add((place, claim.holder))
        elif complete and any(re.fullmatch(pattern, claim.resource) for pattern in resources):
            pod = f"{claim.holder.namespace}/{claim.holder.pod}"
            message = f"the id {claim.names[-1]!r} of {pod} matches no device, so that pod has no allocation"
            report(claim.resource, message, "docs/workloads.md lists the ids that are understood.")
    return rows
