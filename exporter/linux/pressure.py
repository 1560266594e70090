"""How the host keeps a device's processes waiting. docs/reference/verdicts.md lists the rules."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from exporter.linux.cgroup import membership
from exporter.linux.cgroup_load import MOUNT, CgroupLoad, cpu_set
from exporter.linux.file_waits import LOCAL
from exporter.linux.files import Files
from exporter.linux.process_load import Load, ProcessLoad
from exporter.linux.process_tree import ProcessTree, allowed_cpus
from exporter.model.allocation import Wait
from exporter.model.problems import ProblemCollector
from exporter.util.text import counted

# That of the alert CPUThrottlingHigh in kubernetes-monitoring/kubernetes-mixin.
THROTTLED = 0.25
# This project's choices: the share of the time in which some task waits, of its CPUs that a holder fills, and of the looks at
# which a thread waits for a file.
PRESSED, FILLED, MOST_LOOKS = 0.2, 0.9, 0.5
# In CPUs: a process that works at all, the most that one thread with its helpers uses, and the most that the others then use.
ACTIVE, ONE_THREAD, THE_REST = 0.05, 1.25, 0.5
# A device that is busy for this share of the time waits for no file.
FED = 0.9
MAX_NEIGHBOURS = 1024
ONLINE = "sys/devices/system/cpu/online"


class _Loads(NamedTuple):
    cgroups: dict[str, CgroupLoad]
    families: dict[str, ProcessLoad]


class Watcher:
    """Call `waits` for the processes on each device, and then `end_poll`."""

    def __init__(self, root: Files) -> None:
        self._root = root
        self.tree = ProcessTree(root)
        # Those of the last poll, and of this one.
        self._earlier, self._loads = _Loads({}, {}), _Loads({}, {})

    def waits(self, pids: Sequence[str], numa_node: str, busy: float | None = None) -> tuple[Wait, ...]:
        """The main cause comes first. The descendants count too, since they may load the data."""
        # A process or a cgroup may go at any moment, and a kernel may have no pressure files.
        with ProblemCollector():
            text, now = self._root.text(f"proc/{pids[0]}/cgroup", long=True) or "", time.monotonic()
            cgroups, families = self._loads
            if text not in cgroups:
                cgroups[text] = self._earlier.cgroups.get(text) or CgroupLoad(self._root, text)
                cgroups[text].read(now)
            # The first process stays while others come and go.
            if (first := pids[0]) not in families:
                families[first] = self._earlier.families.get(first) or ProcessLoad(self._root)
                families[first].read(now, self.tree.family(pids), looks_at_files=(busy or 0) < FED)
            holder = _Holder(self._root, pids, text, cgroups[text], families[first])
            return tuple(holder.waits()) or tuple(holder.far_from(numa_node))

    def load(self, pids: Sequence[str]) -> Load | None:
        """Of the processes that `waits` was given at this poll, with their descendants."""
        family = self._loads.families.get(pids[0])
        return Load(*map(sum, zip(*family.loads.values(), strict=True))) if family and family.loads else None

    def end_poll(self) -> None:
        self._earlier, self._loads = self._loads, _Loads({}, {})
        self.tree.end_poll()


class _Holder:
    """The rules, for one device's processes at one poll."""

    def __init__(
        self, root: Files, pids: Sequence[str], text: str, cgroup: CgroupLoad, processes: ProcessLoad
    ) -> None:
        self._root, self._pids, self._text, self._cgroup, self._processes = (
            root,
            pids,
            text,
            cgroup,
            processes,
        )
        self._used = sum(load.used for load in processes.loads.values())
        if cgroup.is_slurm_task:
            self._used = max(self._used, cgroup.shares.get("used", 0))

    def waits(self) -> Iterator[Wait]:
        shares, (throttled, limit) = self._cgroup.shares, self._cgroup.throttled
        if throttled >= THROTTLED:
            cpus = "CPU" if limit == 1 else "CPUs"
            yield Wait(
                "cpu_quota", f"throttled in {throttled:.0%} of periods by a limit of {limit:.3g} {cpus}"
            )
        if shares.get("memory", 0) >= PRESSED:
            yield Wait("host_memory", _waited("the host's memory", shares["memory"]))
        yield from self._for_files()
        # A throttled task waits for a CPU too.
        if throttled < THROTTLED:
            yield from self._for_cpus()

    def far_from(self, numa_node: str) -> Iterator[Wait]:
        if numa_node and (
            near := cpu_set(self._root.text(f"sys/devices/system/node/node{numa_node}/cpulist"))
        ):
            allowed = allowed_cpus(self._root, self._pids[0]) or self._cgroup.cpus
            if cpu_set(allowed) and near.isdisjoint(cpu_set(allowed)):
                yield Wait("numa", f"its CPUs, {allowed:.40}, are not on the device's NUMA node {numa_node}")

    def _for_files(self) -> Iterator[Wait]:
        """A wait for a page of a network file system counts as pressure too, so that is ruled out first."""
        looks, pressure = self._processes.awaited, self._cgroup.shares.get("io")
        remote = {kind: share for kind, share in looks.items() if kind != LOCAL}
        if (share := min(sum(remote.values()), 1)) >= MOST_LOOKS:
            kind = max(sorted(remote), key=remote.__getitem__)
            yield Wait("network_storage", f"its processes waited for {kind} at {share:.0%} of the polls")
        elif pressure is not None and pressure >= PRESSED:
            yield Wait("storage", _waited("a disk", pressure))
        elif pressure is None and looks.get(LOCAL, 0) >= MOST_LOOKS:
            yield Wait("storage", f"its processes waited for a disk at {looks[LOCAL]:.0%} of the polls")

    def _for_cpus(self) -> Iterator[Wait]:
        loads, shares = self._processes.loads, self._cgroup.shares
        waited = max(shares.get("cpu", 0), *(load.waited for load in loads.values()), 0)
        if waited < PRESSED and max(self._used, shares.get("used", 0)) < FILLED:
            return
        given = cpu_set(self._cgroup.cpus or self._root.text(ONLINE))
        own = self._own_cpus() or given
        fills_own = bool(own) and self._used >= FILLED * len(own)
        if (fills_own or waited >= PRESSED) and self._is_pinned(own, given):
            how = "fill" if fills_own else "wait for"
            yield Wait(
                "pinned",
                f"its processes may use only {len(own)} of their {len(given)} CPUs, and {how} what they have",
            )
        elif waited >= PRESSED:
            yield Wait("cpu", _waited("a CPU", waited))
        elif fills_own:
            yield Wait("cpu", _filled(self._used, len(own)))
        elif self._cgroup.cpus and shares.get("used", 0) >= FILLED * len(given):
            yield Wait("cpu", _filled(shares["used"], len(given)))
        else:
            yield from self._on_one_thread(min(len(own), int(self._cgroup.quota or len(own))))

    def _own_cpus(self) -> set[int]:
        """Where its working processes may run. A launcher that only waits for them may have more."""
        active = [pid for pid, load in self._processes.loads.items() if load.used + load.waited >= ACTIVE]
        own = set().union(*(cpu_set(allowed_cpus(self._root, pid)) for pid in active or self._pids))
        # OpenMP binds each thread by itself, and a process shows only its first thread's CPUs.
        return own if self._used <= len(own) + ONE_THREAD - 1 else set()

    def _is_pinned(self, own: set[int], given: set[int]) -> bool:
        """Half of its CPUs or more are bound to none of its processes. Slurm binds each task to its part of them."""
        if not own or len(own) > len(given) / 2:
            return False
        job = membership(self._text)
        # A scheduler without cpusets gives a job its CPUs by binding it.
        if (job.slurm_job or job.pbs_job or job.lsf_job) and not self._cgroup.has_own_cpus(
            cpu_set(self._root.text(ONLINE))
        ):
            return False
        others = (
            cpu_set(allowed_cpus(self._root, pid)) for pid in islice(self._cgroup.pids(), MAX_NEIGHBOURS)
        )
        return len(own.union(*(cpus for cpus in others if cpus < given))) <= len(given) / 2

    def _on_one_thread(self, count: int) -> Iterator[Wait]:
        """Python's threads take turns, so a process that uses one CPU counts, however many threads it has."""
        fullest = max((load.used for load in self._processes.loads.values()), default=0)
        if count >= 2 and FILLED <= fullest <= ONE_THREAD and self._used - fullest < THE_REST:
            yield Wait(
                "single_thread", f"one process used {min(fullest, 1):.0%} of one CPU, and it has {count}"
            )


def _waited(what: str, share: float) -> str:
    return f"its processes waited for {what} {min(share, 1):.0%} of the time"


def _filled(used: float, count: int) -> str:
    return f"its processes used {min(used / count, 1):.0%} of their {counted(count, 'CPU')}"


def what_cannot_be_told(root: Files) -> Iterator[tuple[str, str]]:
    """For `doctor`: the causes that this kernel hides, each with the fix."""
    with ProblemCollector():
        if not root.inode(MOUNT):
            return
        unified = root.inode(f"{MOUNT}/cgroup.controllers") or root.inode(f"{MOUNT}/unified")
        has_pressure, has_delays = bool(root.text("proc/pressure/io")), bool(root.text("proc/self/schedstat"))
    if not (unified and has_pressure):
        why = "the kernel gives no pressure files" if unified else "cgroup v1 has no pressure files"
        flags = ["systemd.unified_cgroup_hierarchy=1"] * (not unified) + ["psi=1"] * (not has_pressure)
        lacking = "host_memory" if has_delays else "host_memory, or a wait for a CPU that others use"
        yield f"{lacking}, since {why}. storage is told from samples", f"Boot with {' and '.join(flags)}."
