"""GPM, on Hopper and later: profiler figures without a profiler."""

from __future__ import annotations

import time
from collections.abc import Iterator

import pynvml as nvml

from exporter.backends.nvidia import families as nvidia
from exporter.backends.nvidia.calls import Calls
from exporter.model import catalogue as m
from exporter.model import slow_readings
from exporter.model.metric import Metric, Reading

PERCENTAGES: dict[int, tuple[Metric, tuple[str, ...]]] = {
    nvml.NVML_GPM_METRIC_GRAPHICS_UTIL: (nvidia.GRAPHICS_ACTIVE, ()),
    nvml.NVML_GPM_METRIC_SM_UTIL: (nvidia.SM_ACTIVE, ()),
    nvml.NVML_GPM_METRIC_SM_OCCUPANCY: (nvidia.SM_OCCUPANCY, ()),
    nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: (m.PIPE_ACTIVE, ("tensor",)),
    nvml.NVML_GPM_METRIC_DRAM_BW_UTIL: (m.MEMORY_BANDWIDTH, ()),
    nvml.NVML_GPM_METRIC_FP64_UTIL: (m.PIPE_ACTIVE, ("fp64",)),
    nvml.NVML_GPM_METRIC_FP32_UTIL: (m.PIPE_ACTIVE, ("fp32",)),
    nvml.NVML_GPM_METRIC_FP16_UTIL: (m.PIPE_ACTIVE, ("fp16",)),
}
PCIE_MEBIBYTES = {nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: "rx", nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: "tx"}
STILL = 0.001


def read(gpu: Calls, instance: int | None = None) -> Iterator[Reading]:
    """The figures of a whole GPU, or of one GPU instance of it."""
    ids = [*PERCENTAGES, *(PCIE_MEBIBYTES if instance is None else ())]
    figures = gpu.attempt(("gpm", instance), "nvmlGpmMetricsGet", gpu.handle.profile, instance, ids)
    for metric_id, value in (figures or {}).items():
        if metric_id in PCIE_MEBIBYTES:
            yield m.PCIE_THROUGHPUT(value * 2**20, PCIE_MEBIBYTES[metric_id])
        else:
            metric, labels = PERCENTAGES[metric_id]
            yield metric(min(value / 100, 1), *labels, partition="" if instance is None else str(instance))


class WholeGpu:
    """A sample costs milliseconds, so a GPU that has no process and does nothing is sampled as seldom as a slow reading."""

    def __init__(self, gpu: Calls) -> None:
        self._gpu = gpu
        self._still: list[Reading] = []
        self._repeats = 0
        self._sampled_at = self._polled_at = 0.0

    def read(self, *, unused: bool) -> list[Reading]:
        now, polled_at = time.monotonic(), self._polled_at
        self._polled_at = now
        due = self._repeats + 1 >= slow_readings.POLLS or now - self._sampled_at > slow_readings.SECONDS
        if unused and self._still and not due:
            self._repeats += 1
            return self._still
        readings = list(read(self._gpu))
        if self._repeats and not unused:
            # The figures are means since the last sample, and all of the work came after the last poll.
            times = (now - self._sampled_at) / (now - polled_at)
            readings = [
                Reading(one.series, min((one.value or 0) * times, one.series.metric.highest))
                for one in readings
            ]
        still = all(
            (one.value or 0) < STILL for one in readings if one.series.metric is not m.PCIE_THROUGHPUT
        )
        self._still, self._repeats, self._sampled_at = readings if unused and still else [], 0, now
        return readings


def is_supported(gpu: Calls) -> bool:
    support = gpu(nvml.nvmlGpmQueryDeviceSupport)
    return bool(support and support.isSupportedDevice)
