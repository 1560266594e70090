"""Which workloads' processes use each device, and how much."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from exporter.config.schema import Settings
from exporter.linux import fdinfo
from exporter.linux.files import Files, parse_count
from exporter.linux.pressure import Watcher
from exporter.linux.process_tree import stat
from exporter.linux.ranks import rank_of, variables_of
from exporter.model import catalogue as m
from exporter.model.allocation import Holder, Place, Processes, Use, Wait
from exporter.model.device import State
from exporter.model.names import DeviceNames, node_prefixes
from exporter.model.problems import ProblemCollector, report
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.sources.holders import HolderFinder
from exporter.sources.open_files import OpenFiles
from exporter.sources.protocol import Result
from exporter.util.timing import ReadingGap

# The share of one core that the search for open device nodes may use.
SEARCH_SHARE = 0.004
# A workload's busy time is remembered for this many polls without a process, such as between job steps.
GRACE_POLLS = 12
CAP_SYS_PTRACE = 19
FULL_POWER = 0.8
RUNTIME_PROFILES = re.compile(r"cri-containerd\.apparmor\.d|(docker|crio|containers)-default.*")
DRM_NODES = "/dev/dri/"
_OF_PROCESSES = frozenset((m.PID_HOLDS, m.PID_MEMORY, m.PID_BUSY))


class _Load(Struct):
    """Bytes of memory, and the share of time since the last poll."""

    memory: float | None = None
    busy: float | None = None

    def add(self, other: _Load) -> None:
        if other.memory is not None:
            self.memory = (self.memory or 0) + other.memory
        if other.busy is not None:
            self.busy = (self.busy or 0) + other.busy


class ProcessSource:
    name = "processes"
    least_timeout = 0.0

    def __init__(self, root: Files) -> None:
        self._root = root
        # A container runtime's own profile allows a look only at its peers, and logs each refusal.
        profile = _confining_profile(root)
        self._confined_by = profile if RUNTIME_PROFILES.fullmatch(profile) else ""
        self._open_files = OpenFiles(root / "proc", confined=bool(self._confined_by))
        self._pressure = Watcher(root)
        self._clients: dict[tuple[str, int], fdinfo.Client] = {}
        # Each workload's busy seconds, and the poll in which it was last seen.
        self._seconds: dict[tuple[Place, Holder], tuple[float, int]] = {}
        self._users: dict[tuple[Place, str], Holder] = {}
        self._ranks: dict[str, int | None] = {}
        self._gap = ReadingGap()
        self._poll = 0
        self._signs_of_use: object = None

    def read(self, snapshot: Snapshot, settings: Settings) -> Result | None:
        if not (snapshot.devices and self._root.inode("proc")):
            return None
        elapsed = self._gap.until(time.monotonic(), snapshot.interval)
        by_process: defaultdict[tuple[Place, str], _Load] = defaultdict(_Load)
        # A process that ends, or is not ours to look at, is no problem of the exporter's.
        with ProblemCollector() as found:
            for place, pid, load in self._from_open_files(snapshot, elapsed):
                by_process[place, pid].add(load)
        if not self._confined_by and any(problem.denied for problem in found.values()):
            self._confined_by = _confining_profile(self._root)
        if self._confined_by:
            fix = (
                "Run it unconfined; in the chart, set podSecurityContext.appArmorProfile.type to Unconfined."
            )
            report("AppArmor", f"the profile {self._confined_by} hides host and privileged processes", fix)
        for view in snapshot.devices:
            _from_driver(view, by_process)
        holders = HolderFinder(self._root, settings.workloads)
        # A device that cannot be read lists no processes. Keep its last holders, so that its alert names them.
        unread = {view.device.key for view in snapshot.devices if not view.state.up or not view.values}
        for (place, pid), holder in self._users.items():
            if place.device in unread and holders.of(pid) == holder:
                by_process.setdefault((place, pid), _Load())
        self._users = {key: own for key in by_process if (own := holders.of(key[1])) is not None}
        users = {key: holders.user_of(key[1]) for key, holder in self._users.items() if not any(holder)}
        self._poll += 1
        unmeasured = self._with_work_server(snapshot)
        uses = self._uses(self._users, by_process, unmeasured, elapsed)
        plain = {key: Holder(user=user) for key, user in users.items() if user}
        by_user = tuple(self._uses(plain, by_process, unmeasured, elapsed))
        views = {view.device.key: view for view in snapshot.devices}
        self._ranks = {pid: self._ranks[pid] for _, pid in self._users if pid in self._ranks}
        for number, use in enumerate(uses):
            # A driver also lists the processes that AppArmor hides.
            if all(map(self._open_files.may_look_at, use.pids)):
                waits = self._waits(views[use.place.device], use.place, use.holder, use.pids)
                uses[number] = replace(use, waits=waits, processes=self._processes(use, by_process))
        self._pressure.end_poll()
        self._seconds = {k: kept for k, kept in self._seconds.items() if kept[1] > self._poll - GRACE_POLLS}
        return Result(uses=tuple(uses), by_user=by_user)

    def _uses(
        self,
        holders: dict[tuple[Place, str], Holder],
        by_process: dict[tuple[Place, str], _Load],
        unmeasured: set[Place],
        elapsed: float,
    ) -> list[Use]:
        """Adds up each holder's processes."""
        loads: defaultdict[tuple[Place, Holder], _Load] = defaultdict(_Load)
        pids: defaultdict[tuple[Place, Holder], list[str]] = defaultdict(list)
        for (place, pid), holder in holders.items():
            loads[place, holder].add(by_process[place, pid])
            pids[place, holder].append(pid)
        return [
            Use(
                *key,
                load.memory,
                None if key[0] in unmeasured else self._count(key, load, elapsed),
                tuple(pids[key]),
            )
            for key, load in loads.items()
        ]

    def _with_work_server(self, snapshot: Snapshot) -> set[Place]:
        """The places on which one process runs the work of the others. The kernel keeps 15 bytes of a name."""
        return {
            place
            for place, pid in self._users
            if (name := snapshot.vendors[place.device[0]].work_server)
            and self._root.text(f"proc/{pid}/comm") == name[:15]
        }

    def _waits(
        self, view: DeviceView, place: Place, holder: Holder, pids: tuple[str, ...]
    ) -> tuple[Wait, ...]:
        """A device at its full power waits for nothing, and its holder's cgroup is not read."""
        power, limit = view.get(m.POWER), view.get(m.POWER_LIMIT)
        if not any(holder) or (power and limit and power >= FULL_POWER * limit and not place.partition):
            return ()
        return self._pressure.waits(
            pids, view.device.numa_node, view.get(m.UTILIZATION, partition=place.partition)
        )

    def _processes(self, use: Use, loads: dict[tuple[Place, str], _Load]) -> Processes | None:
        """For a job or pod. Its rank there is that of the process with the most memory, since others may only have a context."""
        if not (use.holder.job_id or use.holder.pod):
            return None
        pid, load = (
            max(use.pids, key=lambda pid: loads[use.place, pid].memory or 0),
            self._pressure.load(use.pids),
        )
        with ProblemCollector():
            if pid not in self._ranks:
                self._ranks[pid] = rank_of(variables_of(self._root, pid))
            is_stopped = stat(self._root, pid)[:1] in (["T"], ["t"])
        return Processes(
            self._ranks[pid], is_stopped, load.used if load else None, load.moved if load else None
        )

    def _count(self, key: tuple[Place, Holder], load: _Load, elapsed: float) -> float | None:
        if load.busy is None and key not in self._seconds:
            return None
        seconds = self._seconds.get(key, (0, 0))[0] + min(load.busy or 0, 1) * elapsed
        self._seconds[key] = seconds, self._poll
        return seconds

    def _nobody_started(self, searched: list[DeviceView], snapshot: Snapshot) -> bool:
        """A new process changes its device's memory or utilization, so skip the search while neither does."""
        signs = [
            (
                view.get(m.UTILIZATION),
                [view.get(sign) for sign in snapshot.vendors[view.device.vendor].signs_of_use],
            )
            for view in searched
            if view.state is State.OK
        ]
        before, self._signs_of_use = self._signs_of_use, signs
        return signs == before and all(busy == 0 and gauges and None not in gauges for busy, gauges in signs)

    def _from_open_files(self, snapshot: Snapshot, elapsed: float) -> Iterator[tuple[Place, str, _Load]]:
        searched = [
            view for view in snapshot.devices if not snapshot.vendors[view.device.vendor].lists_processes
        ]
        prefixes = node_prefixes(searched, snapshot)
        if not prefixes:
            return
        budget = SEARCH_SHARE * max(snapshot.interval, 5)
        held = self._open_files.scan(prefixes, budget, unchanged=self._nobody_started(searched, snapshot))
        before, self._clients = self._clients, {}
        if not held:
            return
        names = DeviceNames(snapshot)
        # On some drivers, reading fdinfo would resume a suspended card.
        awake = {view.device.key: view.device for view in searched if view.state is State.OK}
        by_address = {device.pci_address: key for key, device in awake.items()}
        for pid, nodes in sorted(held.items()):
            for fd, node in nodes.items():
                place = names.find(node)
                if place is None or place.device not in awake:
                    continue
                info = self._root.text(f"proc/{pid}/fdinfo/{fd}") or ""
                if not node.startswith(DRM_NODES):
                    # No memory can be mapped through such a descriptor. Some runtimes ask about devices with one.
                    if not fdinfo.is_write_only(info):
                        yield place, pid, _Load()
                    continue
                client = fdinfo.parse(info)
                # A duplicated or inherited descriptor is the same client.
                if client is None or (key := (client.address, client.id)) in self._clients:
                    continue
                self._clients[key] = client
                busy = client.busy_since(before[key], elapsed) if key in before else None
                # A container may have the node under another device's name.
                if by_address.get(client.address, place.device) != place.device:
                    place = Place(by_address[client.address])
                # Libraries open every card to see what it is. That is not using it.
                if client.memory or any(count for count, _ in client.engines.values()):
                    yield place, pid, _Load(client.memory, busy)


def _confining_profile(root: Files) -> str:
    """The AppArmor profile, if this process has the capability to see every other."""
    with ProblemCollector():
        held = parse_count(root.fields("proc/self/status").get("CapEff"), 16) or 0
        profile, enforced, _ = (root.text("proc/self/attr/current") or "").partition(" (enforce)")
    return profile if enforced and held >> CAP_SYS_PTRACE & 1 else ""


def _from_driver(view: DeviceView, by_process: defaultdict[tuple[Place, str], _Load]) -> None:
    for series, value in view.values.items():
        if series.metric in _OF_PROCESSES:
            load = by_process[Place(view.device.key, series.partition), series.labels[0]]
            if series.metric is m.PID_MEMORY:
                # The driver's own list and fdinfo count the same buffers.
                load.memory = max(load.memory or 0, value)
            elif series.metric is m.PID_BUSY:
                load.busy = value
