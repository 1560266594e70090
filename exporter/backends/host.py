"""The few figures of the host that explain a starved device."""

from __future__ import annotations

import os
from collections.abc import Iterator

from exporter.linux import meminfo
from exporter.linux.files import Files, parse_count
from exporter.model import catalogue as m
from exporter.model.device import NODE, Device
from exporter.model.metric import Reading

# The first columns of the `cpu` line in /proc/stat.
CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")


class HostBackend:
    def __init__(self, root: Files) -> None:
        self._root = root

    def discover(self) -> list[Device]:
        return [NODE] if self._root.inode("proc/stat") else []

    def open(self, device: Device) -> HostReader:
        return HostReader(self._root)


class HostReader:
    device = NODE

    def __init__(self, root: Files) -> None:
        self._root = root
        self._ticks = dict.fromkeys(CPU_MODES, 0)

    def read(self) -> Iterator[Reading]:
        name, *columns = (self._root.text("proc/stat") or "").partition("\n")[0].split() or [""]
        for mode, ticks in zip(CPU_MODES, map(parse_count, columns), strict=False):
            if name == "cpu" and ticks is not None:
                # The kernel lets idle and iowait step back a little, which is not a restart.
                self._ticks[mode] = max(self._ticks[mode], ticks)
                yield m.HOST_CPU(self._ticks[mode] / os.sysconf("SC_CLK_TCK"), mode)
        total, available = meminfo.total_and_available(self._root)
        yield m.HOST_MEMORY_TOTAL(total)
        yield m.HOST_MEMORY_AVAILABLE(available)
