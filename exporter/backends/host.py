"""The few figures of the host that explain a starved device."""

from __future__ import annotations

from collections.abc import Iterator

from exporter.linux import host
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import NODE, Device
from exporter.model.metric import Reading

# The time of guests is part of `user` and `nice`.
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
        self._seconds = dict.fromkeys(CPU_MODES, 0.0)

    def read(self) -> Iterator[Reading]:
        for mode, seconds in host.cpu_seconds(self._root).items():
            if mode in self._seconds:
                # The kernel lets idle and iowait step back a little, which is not a restart.
                self._seconds[mode] = max(self._seconds[mode], seconds)
                yield m.HOST_CPU(self._seconds[mode], mode)
        total, available = host.memory(self._root)
        yield m.HOST_MEMORY_TOTAL(total)
        yield m.HOST_MEMORY_AVAILABLE(available)
