"""Sums what was measured for each process into workloads."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from exporter.config.schema import Workloads
from exporter.linux import fdinfo
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model import problems
from exporter.model.device import State
from exporter.model.snapshot import DeviceView
from exporter.polling.span import Span
from exporter.workloads.directory import Directory
from exporter.workloads.holder import Holder, Place
from exporter.workloads.open_files import OpenFiles
from exporter.workloads.owners import Owners

# The share of one core that the search for open device nodes may use.
SEARCH_SHARE = 0.004
# A workload's busy time is remembered for this many polls without a process, such as between job steps.
GRACE_POLLS = 12
# These vendors' use shows only in the processes' open files.
SEARCHED_VENDORS = ("amd", "intel", "furiosa")
_OF_PROCESSES = frozenset((m.PID_HOLDS, m.PID_MEMORY, m.PID_BUSY))


class Use(Struct):
    memory: float | None = None
    busy: float | None = None


class Processes:
    def __init__(self, root: Files) -> None:
        self._root = root
        self._open_files = OpenFiles(root / "proc")
        self._clients: dict[tuple[str, int], fdinfo.Client] = {}
        self._seconds: dict[tuple[Place, Holder], tuple[float, int]] = {}
        self._span = Span()
        self._poll = 0
        self._signs: object = None

    def measure(
        self, views: tuple[DeviceView, ...], options: Workloads, interval: float
    ) -> dict[tuple[Place, Holder], Use]:
        """Each workload's memory now, and its busy seconds so far."""
        elapsed = self._span.until(time.monotonic(), interval)
        by_process: defaultdict[tuple[Place, str], Use] = defaultdict(Use)
        if any(view.device.vendor in SEARCHED_VENDORS for view in views):
            for place, pid, use in self._from_open_files(views, elapsed, SEARCH_SHARE * max(interval, 5)):
                _add(by_process[place, pid], use)
        for view in views:
            _from_driver(view, by_process)
        owners = Owners(self._root, options)
        uses: defaultdict[tuple[Place, Holder], Use] = defaultdict(Use)
        for (place, pid), use in by_process.items():
            if (holder := owners.of(pid)) is not None:
                _add(uses[place, holder], use)
        self._count_seconds(uses, elapsed)
        return dict(uses)

    def _count_seconds(self, uses: dict[tuple[Place, Holder], Use], elapsed: float) -> None:
        self._poll += 1
        for key, use in uses.items():
            if use.busy is not None or key in self._seconds:
                use.busy = self._seconds.get(key, (0, 0))[0] + min(use.busy or 0, 1) * elapsed
                self._seconds[key] = use.busy, self._poll
        self._seconds = {
            key: kept for key, kept in self._seconds.items() if kept[1] > self._poll - GRACE_POLLS
        }

    def _still(self, views: tuple[DeviceView, ...]) -> bool:
        """A newcomer counts once it has memory or has worked, and then its card's own figures move."""
        signs = [
            (view.get(m.UTILIZATION), view.get(m.MEMORY_USED), view.get(m.GTT_USED))
            for view in views
            if view.state is State.OK and view.device.vendor in SEARCHED_VENDORS
        ]
        before, self._signs = self._signs, signs
        return signs == before and all(busy == 0 and None not in memory for busy, *memory in signs)

    def _from_open_files(
        self, views: tuple[DeviceView, ...], elapsed: float, budget: float
    ) -> Iterator[tuple[Place, str, Use]]:
        held = self._open_files.scan(budget, still=self._still(views))
        directory = Directory(view.device for view in views if held)
        awake = {view.device.id for view in views if view.state is State.OK}
        before, self._clients = self._clients, {}
        for pid, nodes in sorted(held.items()):
            for fd, node in nodes.items():
                place = directory.find(node)
                # On some drivers, reading fdinfo would resume a suspended card.
                if place is None or place.device not in awake:
                    continue
                if not node.startswith("/dev/dri/"):
                    yield place, pid, Use()
                    continue
                # A process that ends, or is not ours to look at, is no problem of the exporter's.
                with problems.collect():
                    client = fdinfo.parse(self._root.text(f"proc/{pid}/fdinfo/{fd}") or "")
                # A duplicated or inherited descriptor is the same client.
                if client is None or (key := (client.address, client.id)) in self._clients:
                    continue
                self._clients[key] = client
                busy = client.busy_since(before[key], elapsed) if key in before else None
                if client.address in awake and client.address != place.device:
                    place = Place(client.address)
                # Libraries open every card to see what it is. That is not using it.
                if client.memory or any(count for count, _ in client.engines.values()):
                    yield place, pid, Use(client.memory, busy)


def _from_driver(view: DeviceView, by_process: defaultdict[tuple[Place, str], Use]) -> None:
    for series, value in view.values.items():
        if series.metric in _OF_PROCESSES:
            use = by_process[Place(view.device.id, series.partition), series.labels[0]]
            if series.metric is m.PID_MEMORY:
                # KFD and fdinfo count the same buffers.
                use.memory = max(use.memory or 0, value)
            elif series.metric is m.PID_BUSY:
                use.busy = value


def _add(total: Use, use: Use) -> None:
    if use.memory is not None:
        total.memory = (total.memory or 0) + use.memory
    if use.busy is not None:
        total.busy = (total.busy or 0) + use.busy
