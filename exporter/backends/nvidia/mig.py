"""MIG. A partition is a GPU instance: the compute instances inside it share its memory and its counters."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pynvml as nvml

from exporter.backends.nvidia import families as nvidia
from exporter.backends.nvidia import gpm, usage
from exporter.backends.nvidia.calls import Calls
from exporter.model import catalogue as m
from exporter.model.device import Partition
from exporter.model.metric import Reading, known

MEMORY_SLICES = 8
# The captured H200's instances without a process use 22 MiB, which is under half of this share of the smallest.
EMPTY = 0.01


class Instances:
    def __init__(self, gpu: Calls, name: str) -> None:
        self._gpu = gpu
        self._name = name
        self._layout: list[tuple[int, str]] = []
        self._instances: list[_Instance] = []
        self.partitions: tuple[Partition, ...] = ()

    def read(self) -> Iterator[Reading]:
        # Handles do not survive a reconfiguration, so they are fetched at every poll.
        members: dict[tuple[int, str], Calls] = {}
        for index in range(self._gpu(nvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
            name = "nvmlDeviceGetMigDeviceHandleByIndex"
            if handle := self._gpu.attempt(("mig", index), name, self._gpu.handle.mig_device, index):
                calls = Calls(handle)
                number = calls(nvml.nvmlDeviceGetGpuInstanceId)
                if number is not None:
                    members[number, calls(nvml.nvmlDeviceGetUUID) or ""] = calls
        if list(members) != self._layout:
            self._rebuild(members)
        for instance in self._instances:
            yield from instance.read(members)

    def _rebuild(self, members: dict[tuple[int, str], Calls]) -> None:
        self._gpu.attempt("free", "nvmlGpmSampleFree", self._gpu.handle.free_profiles)
        self._layout = list(members)
        self._instances = [
            _Instance(self._gpu, number, {key: calls for key, calls in members.items() if key[0] == number})
            for number in sorted({number for number, _ in members})
        ]
        whole = known(*usage.memory(self._gpu)).get(m.MEMORY_TOTAL.series())
        slices = self._gpu(nvml.nvmlDeviceGetMaxMigDeviceCount)
        self.partitions = tuple(instance.describe(self._name, whole, slices) for instance in self._instances)


class _Instance:
    def __init__(self, gpu: Calls, number: int, members: dict[tuple[int, str], Calls]) -> None:
        self._gpu = gpu
        self._number = number
        self._has_gpm = gpm.is_supported(gpu)
        self._id = str(number)
        self._members = members
        self._first = next(iter(members.values()))
        self._processes = [usage.Processes(calls, self._id) for calls in members.values()]

    def describe(self, gpu_name: str, gpu_memory: float | None, slices: int | None) -> Partition:
        attributes = [a for calls in self._members.values() if (a := calls(nvml.nvmlDeviceGetAttributes))]
        share = attributes[0].memorySizeMB * 2**20 / gpu_memory if attributes and gpu_memory else None
        # "NVIDIA H200 MIG 1c.3g.71gb" is one compute instance of a 3g.71gb.
        profile = (self._first(nvml.nvmlDeviceGetName) or "").partition(" MIG ")[2]
        # The smallest instance has one slice, so a GPU has as many slices as it can have instances.
        own_slices = re.search(r"(\d+)g\.", profile)
        return Partition(
            share=min(int(own_slices[1]) / slices, 1) if own_slices and slices else None,
            id=self._id,
            profile=profile.rpartition("c.")[2],
            cores=sum(attribute.multiprocessorCount for attribute in attributes) or None,
            memory_share=share and round(share * MEMORY_SLICES) / MEMORY_SLICES,
            aliases=(f"{gpu_name}/gi{self._id}", *(uuid for _, uuid in self._members)),
        )

    def read(self, members: dict[tuple[int, str], Calls]) -> Iterator[Reading]:
        for key, calls in self._members.items():
            calls.handle = members[key].handle
        yield from (memory := list(usage.memory(self._first, self._id)))
        for reading in gpm.read(self._gpu, self._number) if self._has_gpm else ():
            yield reading
            # NVML has no utilization under MIG, and this is the same quantity.
            if reading.series.metric is nvidia.GRAPHICS_ACTIVE:
                yield m.UTILIZATION(reading.value, partition=self._id)
        for processes in self._processes:
            yield from processes.read()
        # In a container NVML may hide others' processes, and their memory still shows.
        if not self._has_gpm and memory and all(processes.none for processes in self._processes):
            used, total = (reading.value or 0 for reading in memory)
            yield m.UNUSED(1 if used < EMPTY * total else None, partition=self._id)
