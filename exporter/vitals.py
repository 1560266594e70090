"""The daemon's own use of the machine, under the names that every Prometheus client gives it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, ProcessCollector

from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.metric import Reading


def read() -> Iterator[Reading]:
    """prometheus-client's collector would cost as much at each poll as encoding all the rest."""
    own = Files("/proc/self")
    yield _started()
    yield m.PROCESS_CPU(round(time.process_time(), 3))
    if pages := own.text("statm"):
        yield m.PROCESS_RESIDENT(int(pages.split()[1]) * os.sysconf("SC_PAGESIZE"))
    yield m.PROCESS_FDS(len(own.names("fd")) or None)


@cache
def _started() -> Reading:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return m.PROCESS_START(registry.get_sample_value(m.PROCESS_START.name))
