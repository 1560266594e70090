"""What a process's cgroup says: whose it is, and what limits it runs under."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec import Struct

from exporter.linux.files import Files, parse_count

# The systemd driver spells a pod's UID with underscores. A static pod's UID has no separators.
_POD = re.compile(r"kubepods.*?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_CONTAINER = re.compile(r"[-/:]([0-9a-f]{64})(?:\.scope)?(?:/|$)", re.MULTILINE)
_SLURM_JOB = re.compile(r"slurm[^\n]*?/job_([0-9]+)(?:/|$)", re.MULTILINE)
# Seen from another cgroup namespace, a path starts at the common ancestor, which may be below kubepods.
_RELATIVE_POD = re.compile(r"/\.\./(?:\w+/)?pod([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})(?=/)")


class Membership(Struct, frozen=True):
    pod_uid: str = ""
    container_id: str = ""
    slurm_job: str = ""


def membership(text: str) -> Membership:
    """From the text of /proc/PID/cgroup, of either cgroup version."""
    pod = _POD.search(text) or _RELATIVE_POD.search(text)
    container = _CONTAINER.search(text, pod.end() if pod else 0)
    job = _SLURM_JOB.search(text)
    return Membership(
        pod[1].replace("_", "-") if pod else "", container[1] if container else "", job[1] if job else ""
    )


def cpu_limit(root: Files) -> float | None:
    """How many cores' worth of time this process may use."""
    limits = []
    for folder in _ancestors(root, "cpu"):
        older = f"{folder.text('cpu.cfs_quota_us')} {folder.text('cpu.cfs_period_us')}"
        allowed, _, every = (folder.text("cpu.max") or older).partition(" ")
        quota, period = parse_count(allowed), parse_count(every)
        if quota and period:
            limits.append(quota / period)
    return min(limits, default=None)


def memory_limit(root: Files) -> int | None:
    texts = (
        folder.text(name)
        for folder in _ancestors(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min(filter(None, map(parse_count, texts)), default=None)


def _ancestors(root: Files, controller: str) -> Iterator[Files]:
    """This process's cgroup and all above it, since each of them can set a limit."""
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", root.text("proc/self/cgroup") or ""):
        if not controllers or controller in controllers.split(","):
            steps = [step for step in path.split("/") if step]
            for depth in range(len(steps) + 1):
                yield root / "/".join(("sys/fs/cgroup", controllers, *steps[:depth]))
