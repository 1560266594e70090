"""A stage that makes the command the holder of its devices, so that the exporter's own accounts count for it."""

from __future__ import annotations

import os

from msgspec.structs import replace

from exporter.commands.run.choice import Choice
from exporter.config.loader import Config
from exporter.linux.files import Files
from exporter.linux.pressure import Watcher
from exporter.model import catalogue as m
from exporter.model.allocation import Claim, Holder, Place, Use
from exporter.model.problems import ProblemCollector
from exporter.model.snapshot import DeviceView, Snapshot

HOLDER = Holder(process="run")
MAX_ANCESTORS = 64


class CommandStage:
    """`pid` is the command's, once it runs. `used` are the places on which its processes were seen, and `shared` others'."""

    name = "command"

    def __init__(self, root: Files, choice: Choice) -> None:
        self.pid = ""
        self.used: set[Place] = set()
        self.shared: set[Place] = set()
        self._root, self._places = root, [*choice.places, *choice.possible]
        self._pressure = Watcher(root)
        self._memory_before: dict[Place, float] = {}
        self._is_ours: dict[str, bool | None] = {}

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        views = {view.device.key: view for view in snapshot.devices}
        users: dict[Place, set[str]] = {place: set() for place in self._places if place.device in views}
        for place, own in users.items():
            own.update(pid for (pid,) in views[place.device].family(m.PID_HOLDS, place.partition))
            own.update(pid for use in snapshot.uses if use.place == place for pid in use.pids)
        seen = {pid for own in users.values() for pid in own}
        self._is_ours = {
            pid: self._is_ours[pid] if pid in self._is_ours else self._descends(pid) for pid in seen
        }
        uses = []
        for place, own in users.items():
            view, ours = views[place.device], sorted(pid for pid in own if self._is_ours[pid])
            self.used |= {place} if ours else set()
            others = any(self._is_ours[pid] is False for pid in own)
            self.shared |= {place} if self.pid and others else set()
            memory = [
                used
                for pid in ours
                if (used := view.get(m.PID_MEMORY, pid, partition=place.partition)) is not None
            ]
            waits = (
                self._pressure.waits(ours[0] if ours else self.pid, view.device.numa_node) if self.pid else ()
            )
            grown = self._grown(view, place)
            unlisted = 0 if others and None not in map(self._is_ours.get, own) else grown
            uses.append(Use(place, HOLDER, sum(memory) if memory else unlisted, waits=waits))
        self._pressure.end_poll()
        return replace(
            snapshot, claims=tuple(Claim(HOLDER, (), place=place) for place in users), uses=tuple(uses)
        )

    def _grown(self, view: DeviceView, place: Place) -> float | None:
        """The memory of a command whose processes are not listed: what has come into use since its start."""
        if (used := view.get(m.MEMORY_USED, partition=place.partition)) is None:
            return None
        return max(used - self._memory_before.setdefault(place, used), 0)

    def _descends(self, pid: str) -> bool | None:
        """`None` for a process that is out of sight. In a container, a driver gives the ids that the host uses."""
        if not self.pid:
            return False
        with ProblemCollector():
            for _ in range(MAX_ANCESTORS):
                if pid == self.pid:
                    return True
                if pid in ("0", "1") or pid == str(os.getpid()):
                    return None if pid == str(os.getpid()) else False
                if not (pid := self._root.fields(f"proc/{pid}/status").get("PPid", "")):
                    break
        return None
