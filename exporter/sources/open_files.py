"""Finds the processes that hold a device node open, at a bounded cost however many processes there are."""

from __future__ import annotations

import os
import re
import time

from exporter.linux.files import Files, parse_count

# A process is looked at when it appears, then after 1, 2, 4... polls: most open their devices early.
LONGEST_PAUSE_POLLS = 64
# Runtimes give this capability only to privileged containers, which they leave unconfined.
CAP_SYS_MODULE = 16
CONTAINER = re.compile("[0-9a-f]{64}")


class OpenFiles:
    """If it is `confined` by a container runtime's AppArmor profile, it looks only at other confined containers."""

    def __init__(self, proc: Files, *, confined: bool = False) -> None:
        self._proc = proc
        self._confined = confined
        self._prefixes: tuple[str, ...] = ()
        self._poll = 0
        self._due: dict[str, tuple[int, int]] = {}
        self._held: dict[str, dict[str, str]] = {}
        # Those not looked at since use last changed; None for all.
        self._unseen: set[str] | None = None

    def scan(
        self, prefixes: tuple[str, ...], budget: float, *, unchanged: bool = False
    ) -> dict[str, dict[str, str]]:
        """By PID, the open files whose paths begin with a prefix. Takes at most `budget` seconds of CPU.

        `unchanged` says that nobody can have begun to use a device since the last scan.
        """
        if prefixes != self._prefixes:
            self._prefixes, self._due, unchanged = prefixes, {}, False
        # What a known holder has open is checked at every poll, so that a release shows at once.
        for pid, nodes in list(self._held.items()):
            if any(self._proc.link(f"{pid}/fd/{fd}") != node for fd, node in nodes.items()):
                self._look(pid)
                unchanged = False
        if not unchanged:
            self._unseen = None
        if self._unseen is None or self._unseen:
            self._search(budget)
        return self._held

    def _search(self, budget: float) -> None:
        self._poll += 1
        pids = [name for name in os.listdir(self._proc.path) if name.isdigit()]
        self._due = {pid: self._due.get(pid) or (0, 1) for pid in pids}
        self._unseen = set(pids) if self._unseen is None else self._unseen.intersection(pids)
        # Those never seen come first, the newest of them before the rest.
        waiting = sorted(
            (pid for pid in reversed(pids) if self._due[pid][0] <= self._poll), key=self._due.__getitem__
        )
        end = time.thread_time() + budget
        for pid in waiting:
            self._look(pid)
            self._unseen.discard(pid)
            pause = self._due[pid][1]
            self._due[pid] = self._poll + pause, min(2 * pause, LONGEST_PAUSE_POLLS)
            if time.thread_time() > end:
                break

    def may_look_at(self, pid: str) -> bool:
        return not self._confined or self._is_confined(pid)

    def _is_confined(self, pid: str) -> bool:
        """Opening its `attr/current` would itself be refused and logged, so this goes by what anyone may read."""
        status = self._proc.fields(f"{pid}/status")
        privileged = (parse_count(status.get("CapBnd"), 16) or 0) >> CAP_SYS_MODULE & 1
        in_container = CONTAINER.search(self._proc.text(f"{pid}/cgroup") or "")
        # A pod's pause container has no profile.
        return bool(in_container) and not privileged and status.get("Name") != "pause"

    def _look(self, pid: str) -> None:
        if not self.may_look_at(pid):
            self._held.pop(pid, None)
            return
        links = ((fd, self._proc.link(f"{pid}/fd/{fd}")) for fd in self._proc.names(f"{pid}/fd"))
        nodes = {fd: node for fd, node in links if node and node.startswith(self._prefixes)}
        if nodes:
            self._held[pid] = nodes
        else:
            self._held.pop(pid, None)
