"""The daemon's own use of the machine, under the names that every Prometheus client gives it."""

from __future__ import annotations

import os
import time
from functools import cache

from prometheus_client import CollectorRegistry, ProcessCollector

from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.metric import Reading


def read() -> list[Reading]:
    """prometheus-client's collector would cost as much at each poll as encoding all the rest."""
    own = Files("/proc/self")
    pages = (own.text("statm") or "").split()
    return [
        _started(),
        m.PROCESS_CPU(round(time.process_time(), 3)),
        m.PROCESS_RESIDENT(int(pages[1]) * os.sysconf("SC_PAGESIZE") if pages else None),
        m.PROCESS_FDS(len(own.names("fd")) or None),
    ]


@cache
def _started() -> Reading:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return m.PROCESS_START(registry.get_sample_value(m.PROCESS_START.name))
