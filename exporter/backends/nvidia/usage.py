"""Memory and processes, which a GPU and a MIG device report in the same way."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator

import pynvml as nvml

from exporter.backends.nvidia.calls import Calls
from exporter.linux import host
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.metric import Reading


def memory(calls: Calls, partition: str = "") -> Iterator[Reading]:
    if info := calls(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2):
        if info.total and not partition:
            yield m.MEMORY_RESERVED(info.reserved)
    # Drivers before 510 have only the first version, which counts reserved memory as used.
    elif calls.refusal(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2):
        info = calls(nvml.nvmlDeviceGetMemoryInfo)
    if info and info.total:
        yield m.MEMORY_USED(info.used, partition=partition)
        yield m.MEMORY_TOTAL(info.total, partition=partition)


def shares_host_memory(calls: Calls) -> bool:
    """On a chip such as the GB10, NVML says that memory is not supported, or that there is none."""
    info = calls(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or calls(nvml.nvmlDeviceGetMemoryInfo)
    if info:
        return bool(info.total == 0)
    return bool(calls.refusal(nvml.nvmlDeviceGetMemoryInfo) == nvml.NVML_ERROR_NOT_SUPPORTED)


def host_memory(root: Files) -> Iterator[Reading]:
    total, available = host.memory(root)
    yield m.MEMORY_SHARED(1)
    yield m.MEMORY_TOTAL(total)
    yield m.MEMORY_USED(total - available if total and available is not None else None)


class Processes:
    def __init__(self, calls: Calls, partition: str = "") -> None:
        self._calls = calls
        self._partition = partition
        self._seen_until, self._idle = 0, False
        # Whether NVML has just said that there is no process.
        self.none = False

    def read(self, *, idle: bool = False) -> Iterator[Reading]:
        """Their use costs milliseconds, and is not asked for while the GPU stays `idle`."""
        calls, was_idle, self._idle = self._calls, self._idle, idle
        kinds = nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetComputeRunningProcesses
        graphics, compute = map(calls, kinds)
        held = {process.pid: process.usedGpuMemory for process in (*(graphics or ()), *(compute or ()))}
        self.none = compute is not None and not held
        if not held:
            return
        busy = {} if idle and was_idle else self._busy()
        for pid, used in held.items():
            yield m.PID_HOLDS(1, str(pid), partition=self._partition)
            yield m.PID_MEMORY(used, str(pid), partition=self._partition)
            if shares := busy.get(pid):
                yield m.PID_BUSY(min(sum(shares) / len(shares) / 100, 1), str(pid), partition=self._partition)

    def _busy(self) -> dict[int, list[int]]:
        calls, shares = self._calls, defaultdict(list)
        # Samples are stamped by the wall clock, which may have been set back.
        self._seen_until = min(self._seen_until, time.time_ns() // 1000)
        function = nvml.nvmlDeviceGetProcessUtilization
        samples = calls.attempt("busy", function.__name__, calls.handle.ask, function, self._seen_until)
        for sample in samples or ():
            shares[sample.pid].append(sample.smUtil)
            self._seen_until = max(self._seen_until, sample.timeStamp)
        return shares
