"""How many cores and how much memory this process may use."""

from __future__ import annotations

import math
import os
import resource

from exporter.linux import cgroup, host
from exporter.linux.files import Files

# The address space that NumPy's libraries take, and that its BLAS and malloc reserve for each thread.
LIBRARY_BYTES, THREAD_BYTES = 192 << 20, 160 << 20


def usable_cores(root: Files) -> int:
    quota = cgroup.cpu_limit(root)
    return max(1, min(len(os.sched_getaffinity(0)), math.floor(quota) if quota else os.cpu_count() or 1))


def usable_memory(root: Files) -> int:
    """The least of what is available, the cgroup's limit, and what `ulimit -v` and `-d` leave."""
    limits = [host.memory(root)[1], cgroup.memory_limit(root)]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - LIBRARY_BYTES - THREAD_BYTES * len(os.sched_getaffinity(0)))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(limit for limit in (*limits, physical) if limit is not None)
