"""The few figures of the host that explain a starved device."""

from __future__ import annotations

import os
from collections.abc import Iterator

from exporter.linux.files import Files, parse_count
from exporter.model import catalogue as m
from exporter.model.device import NODE, Device
from exporter.model.metric import Reading, scaled

# The first columns of the `cpu` line in /proc/stat.
CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
MEMORY_FIELDS = {"MemTotal": m.HOST_MEMORY_TOTAL, "MemAvailable": m.HOST_MEMORY_AVAILABLE}


class HostBackend:
    def __init__(self, root: Files) -> None:
        self._proc = root / "proc"

    def discover(self) -> list[Device]:
        return [NODE] if self._proc.inode("stat") else []

    def open(self, device: Device) -> HostReader:
        return HostReader(self._proc)


class HostReader:
    device = NODE

    def __init__(self, proc: Files) -> None:
        self._proc = proc
        self._ticks = dict.fromkeys(CPU_MODES, 0)

    def read(self) -> Iterator[Reading]:
        name, *columns = (self._proc.text("stat") or "").partition("\n")[0].split() or [""]
        for mode, ticks in zip(CPU_MODES, map(parse_count, columns), strict=False):
            if name == "cpu" and ticks is not None:
                # The kernel lets idle and iowait step back a little, which is not a restart.
                self._ticks[mode] = max(self._ticks[mode], ticks)
                yield m.HOST_CPU(self._ticks[mode] / os.sysconf("SC_CLK_TCK"), mode)
        memory = self._proc.fields("meminfo")
        for field, metric in MEMORY_FIELDS.items():
            yield metric(scaled(parse_count(memory.get(field, "").removesuffix("kB")), 1024))
