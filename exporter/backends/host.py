"""The few figures of the host that explain a starved device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import psutil

from exporter.linux import procfs
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import NODE, Device
from exporter.model.metric import Reading
from exporter.model.problems import describe, report

CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
# What psutil reads, which a capture must hold.
FILES = ("proc/stat", "proc/meminfo")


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
        self._seconds = dict.fromkeys(CPU_MODES, 0.0)
        warnings.filterwarnings("ignore", ".*memory stats couldn't be determined", RuntimeWarning)

    def read(self) -> Iterator[Reading]:
        for file, readings in zip(FILES, (self._cpu, self._memory), strict=True):
            try:
                with procfs.under(self._root):
                    yield from readings()
            except (OSError, LookupError, TypeError, ValueError) as error:
                report(self._root.path + file, describe(error))

    def _cpu(self) -> Iterator[Reading]:
        times = psutil.cpu_times()
        for mode in CPU_MODES:
            # The kernel lets idle and iowait step back a little, which is not a restart.
            self._seconds[mode] = max(self._seconds[mode], getattr(times, mode))
            yield m.HOST_CPU(self._seconds[mode], mode)

    def _memory(self) -> Iterator[Reading]:
        memory = psutil.virtual_memory()
        yield m.HOST_MEMORY_TOTAL(memory.total)
        yield m.HOST_MEMORY_AVAILABLE(memory.available or None)
