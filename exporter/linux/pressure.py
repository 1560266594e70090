"""What a process's cgroup v2 says about why it waits: its CPU quota, its pressure files, and where its CPUs are."""

from __future__ import annotations

import glob
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from exporter.linux.files import Files, parse_count
from exporter.model.allocation import Wait
from exporter.model.problems import ProblemCollector
from exporter.util.text import counted

MOUNT = "sys/fs/cgroup"
# Shares are of the last this many seconds, or of the time since the last poll if that is longer.
WINDOW_SECONDS = 15
# That of the alert CPUThrottlingHigh in kubernetes-monitoring/kubernetes-mixin.
THROTTLED = 0.25
# This project's choices: the share of the time in which some task waits, and of its CPUs that a cgroup fills.
PRESSED, FILLED = 0.2, 0.9
MAX_CPUS = 8192


class _Sample(NamedTuple):
    """Totals. `periods` are those of each cgroup with a quota, and `seconds` are by resource, and `used`."""

    at: float
    periods: dict[str, tuple[int, int]]
    seconds: dict[str, float]


class Watcher:
    """Call `waits` for each process of interest, and then `end_poll`."""

    def __init__(self, root: Files) -> None:
        self._root = root
        self._cgroups: dict[str, _Cgroup] = {}
        self._asked: set[str] = set()

    def waits(self, pid: str, numa_node: str) -> tuple[Wait, ...]:
        """The main cause comes first."""
        # A cgroup may go at any moment, and a kernel may have no pressure files.
        with ProblemCollector():
            match = re.search(r"(?m)^0::(/.*)$", self._root.text(f"proc/{pid}/cgroup", long=True) or "")
            if match is None:
                return ()
            if (path := match[1]) not in self._cgroups:
                self._cgroups[path] = _Cgroup(self._folders(path))
            if path not in self._asked:
                self._asked.add(path)
                self._cgroups[path].read()
            return self._cgroups[path].waits or tuple(self._far_away(pid, self._cgroups[path], numa_node))

    def end_poll(self) -> None:
        self._cgroups, self._asked = {path: self._cgroups[path] for path in self._asked}, set()

    def _folders(self, path: str) -> list[Files]:
        """The cgroup and those above it. The machine's own root, which has no `cpu.max`, is nobody's."""
        mount = self._root / MOUNT
        if "/../" in path:
            # Seen from a container's cgroup namespace, a path begins at an unknown ancestor.
            tail = glob.escape(path.rpartition("/../")[2])
            found = (
                one for depth in range(4) for one in glob.glob(glob.escape(mount.path) + "*/" * depth + tail)
            )
            path = os.path.relpath(next(found, mount.path), mount.path).removeprefix(".")
        steps = [step for step in path.split("/") if step]
        folders = [mount / "/".join(steps[:depth]) for depth in range(len(steps), 0, -1)]
        return [*folders, mount] if mount.inode("cpu.max") else folders

    def _far_away(self, pid: str, cgroup: _Cgroup, numa_node: str) -> Iterator[Wait]:
        if numa_node and (near := _cpus(self._root.text(f"sys/devices/system/node/node{numa_node}/cpulist"))):
            allowed = self._root.fields(f"proc/{pid}/status").get("Cpus_allowed_list") or cgroup.cpus
            if _cpus(allowed) and near.isdisjoint(_cpus(allowed)):
                yield Wait("numa", f"its CPUs, {allowed:.40}, are not on the device's NUMA node {numa_node}")


class _Cgroup:
    def __init__(self, folders: list[Files]) -> None:
        self._folders = folders
        self._samples: deque[_Sample] = deque()
        self.waits: tuple[Wait, ...] = ()
        self.cpus = ""

    def read(self) -> None:
        if not self._folders:
            return
        own, now, limits = self._folders[0], _Sample(time.monotonic(), {}, {}), {}
        for folder in self._folders:
            quota, _, period = (folder.text("cpu.max") or "").partition(" ")
            if (allowed := parse_count(quota)) and (every := parse_count(period)):
                stat, limits[folder.path] = folder.fields("cpu.stat", " "), allowed / every
                now.periods[folder.path] = (
                    parse_count(stat.get("nr_periods")) or 0,
                    parse_count(stat.get("nr_throttled")) or 0,
                )
        for resource in ("cpu", "io", "memory"):
            if match := re.match(r"some .*total=(\d{1,20})", own.text(f"{resource}.pressure") or ""):
                now.seconds[resource] = int(match[1]) / 1e6
        if (used := parse_count(own.fields("cpu.stat", " ").get("usage_usec"))) is not None:
            now.seconds["used"] = used / 1e6
        self.cpus = next(filter(None, (folder.text("cpuset.cpus.effective") for folder in self._folders)), "")
        while len(self._samples) > 1 and self._samples[0].at < now.at - WINDOW_SECONDS:
            self._samples.popleft()
        self.waits = tuple(self._compare(self._samples[0], now, limits)) if self._samples else ()
        self._samples.append(now)

    def _compare(self, then: _Sample, now: _Sample, limits: dict[str, float]) -> Iterator[Wait]:
        throttled, limit = 0.0, 0.0
        for path in now.periods.keys() & then.periods.keys():
            periods, stopped = (
                after - before for after, before in zip(now.periods[path], then.periods[path], strict=True)
            )
            throttled, limit = max(
                (throttled, limit), (stopped / periods if periods > 0 else 0, limits[path])
            )
        if throttled >= THROTTLED:
            yield Wait(
                "cpu_quota",
                f"throttled in {throttled:.0%} of periods by a limit of {limit:.3g} {'CPU' if limit == 1 else 'CPUs'}",
            )
        shares = {
            name: (total - then.seconds.get(name, total)) / (now.at - then.at)
            for name, total in now.seconds.items()
        }
        for resource, reason, what in (
            ("memory", "host_memory", "the host's memory"),
            ("io", "storage", "a disk"),
            ("cpu", "cpu", "a CPU"),
        ):
            # A throttled task waits for a CPU too.
            if shares.get(resource, 0) >= PRESSED and not (reason == "cpu" and throttled >= THROTTLED):
                yield Wait(
                    reason, f"its processes waited for {what} {min(shares[resource], 1):.0%} of the time"
                )
        count = len(_cpus(self.cpus))
        if (
            count
            and shares.get("cpu", 0) < PRESSED
            and throttled < THROTTLED
            and shares.get("used", 0) >= FILLED * count
        ):
            yield Wait(
                "cpu",
                f"its processes used {min(shares['used'] / count, 1):.0%} of their {counted(count, 'CPU')}",
            )


def _cpus(text: str | None) -> set[int]:
    """From a list such as `0-3,8`."""
    spans = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text or "")
    return {cpu for first, last in spans for cpu in range(int(first), min(int(last or first), MAX_CPUS) + 1)}
