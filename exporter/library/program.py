"""A stage that makes the measured program the holder of its devices, so that the exporter's own accounts count for it."""

from __future__ import annotations

import math
import os
from collections import Counter

from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.library.choice import Choice
from exporter.library.task import Task
from exporter.linux.files import Files
from exporter.linux.pressure import Watcher
from exporter.linux.ranks import torch_rank, variables_of
from exporter.model import catalogue as m
from exporter.model.allocation import Claim, Holder, Place, Use
from exporter.model.problems import ProblemCollector
from exporter.model.snapshot import DeviceView, Holdings, Snapshot

HOLDER = Holder(process="run")
MAX_ANCESTORS = 64


class ProgramStage:
    """At the last poll, `used` are the places that had one of its processes, and `shared` those that had a stranger's.

    `unsure` are those with several processes that are out of sight, which may or may not be its own.
    `memory_by_task` has what each task of its launch held there, and `ranks` are those of torchrun that it has started.
    A program that `is_new` holds no memory before it starts.
    """

    name = "program"

    def __init__(self, root: Files, choice: Choice, pid: int, task: Task, *, is_new: bool) -> None:
        self.used: set[Place] = set()
        self.shared: set[Place] = set()
        self.unsure: set[Place] = set()
        self.memory_by_task: dict[Place, dict[int, float]] = {}
        self.ranks: set[int] = set()
        self._root, self._places, self._task, self._is_new = (
            root,
            [*choice.places, *choice.possible],
            task,
            is_new,
        )
        self._pressure = Watcher(root)
        self._memory_before: dict[Place, float] = {}
        self._first_read: float | None = None
        self._pid = str(pid)
        # For each process on a device. `None` is one that is out of sight.
        self._is_ours: dict[str, bool | None] = {}
        # For those that are not ours: their task in our launch, if they have one.
        self._tasks: dict[str, int | None] = {}
        self._looks: Counter[str] = Counter()

    def follow(self, pid: int, start: float) -> None:
        self._pid, self._is_ours = str(pid), {}
        if (self._first_read or math.inf) > start:
            # The driver was late, and what was in use at the first reading may have been the program's already.
            self._memory_before = dict.fromkeys(self._places, 0)

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        self._first_read = self._first_read or snapshot.wall_clock
        views = {view.device.key: view for view in snapshot.devices}
        users: dict[Place, set[str]] = {place: set() for place in self._places if place.device in views}
        for place, pids in users.items():
            pids.update(pid for (pid,) in views[place.device].family(m.PID_HOLDS, place.partition))
            pids.update(pid for use in snapshot.holdings.uses if use.place == place for pid in use.pids)
        # A process may end at any moment, or be another user's.
        with ProblemCollector():
            self._identify({pid for pids in users.values() for pid in pids})
            if self._is_new:
                self._find_ranks()
        self.used = {place for place, pids in users.items() if any(self._is_ours[pid] for pid in pids)}
        strangers = {pid for pid, task in self._tasks.items() if task is None}
        self.shared = {place for place, pids in users.items() if pids & strangers}
        self.unsure = {
            place for place, pids in users.items() if sum(self._is_ours[pid] is None for pid in pids) > 1
        }
        self.memory_by_task = {
            place: self._by_task(views[place.device], place, pids) for place, pids in users.items()
        }
        uses = tuple(self._use(views[place.device], place, pids) for place, pids in users.items())
        self._pressure.end_poll()
        return replace(
            snapshot, holdings=Holdings(tuple(Claim(HOLDER, (), place=place) for place in users), uses)
        )

    def _identify(self, pids: set[str]) -> None:
        known, tasks = self._is_ours, self._tasks
        self._is_ours = {pid: known[pid] if pid in known else self._descends(pid) for pid in pids}
        self._tasks = {
            pid: tasks[pid] if pid in tasks else self._task_of(pid)
            for pid in pids
            if self._is_ours[pid] is False
        }

    def _task_of(self, pid: str) -> int | None:
        return self._task.rank_of(variables_of(self._root, pid)) if self._task.tasks > 1 else None

    def _find_ranks(self) -> None:
        """A process is read twice, since it has its parent's variables between `fork` and `exec`."""
        family, looks = self._pressure.tree.family([self._pid]), self._looks
        for pid in family:
            if looks[pid] < 2 and (rank := torch_rank(variables_of(self._root, pid))) is not None:
                self.ranks.add(rank)
        self._looks = Counter({pid: looks[pid] + 1 for pid in family})

    def _by_task(self, view: DeviceView, place: Place, pids: set[str]) -> dict[int, float]:
        memory: dict[int, float] = {}
        for pid in pids:
            if (task := self._task.rank if self._is_ours[pid] else self._tasks.get(pid)) is not None:
                memory[task] = memory.get(task, 0) + (
                    view.get(m.PID_MEMORY, pid, partition=place.partition) or 0
                )
        return memory

    def _use(self, view: DeviceView, place: Place, pids: set[str]) -> Use:
        """The other tasks of its launch are the same job."""
        ours = sorted(pid for pid in pids if self._is_ours[pid] or self._tasks.get(pid) is not None)
        given = (view.get(m.PID_MEMORY, pid, partition=place.partition) for pid in ours)
        memories, unlisted = (
            [memory for memory in given if memory is not None],
            self._unlisted_memory(view, place),
        )
        only_others = bool(pids) and all(self._is_ours[pid] is False for pid in pids)
        memory = sum(memories) if memories else 0 if only_others else unlisted
        waits = self._pressure.waits(
            ours or [self._pid], view.device.numa_node, view.get(m.UTILIZATION, partition=place.partition)
        )
        return Use(place, HOLDER, memory, waits=waits)

    def _unlisted_memory(self, view: DeviceView, place: Place) -> float | None:
        """For a program whose processes are not listed: all that is in use, or for a new one what came after its start."""
        if (used := view.get(m.MEMORY_USED, partition=place.partition)) is None:
            return None
        return max(used - self._memory_before.setdefault(place, used if self._is_new else 0), 0)

    def _descends(self, pid: str) -> bool | None:
        """`None` for a process that is out of sight. In a container, a driver gives the ids that the host uses."""
        with ProblemCollector():
            for _ in range(MAX_ANCESTORS):
                if pid == str(os.getpid()):
                    return None
                if pid == self._pid:
                    return True
                if pid in ("0", "1"):
                    return False
                if not (pid := self._root.fields(f"proc/{pid}/status").get("PPid", "")):
                    break
        return None
