"""GPM, on Hopper and later: profiler figures from the difference between two samples."""

from __future__ import annotations

import time
from collections.abc import Iterator

import pynvml as nvml

from exporter.backends.nvidia.library import Calls
from exporter.model import catalogue as m
from exporter.model.metric import Metric, Reading

PERCENTAGES: dict[int, tuple[Metric, tuple[str, ...]]] = {
    nvml.NVML_GPM_METRIC_GRAPHICS_UTIL: (m.GRAPHICS_ACTIVE, ()),
    nvml.NVML_GPM_METRIC_SM_UTIL: (m.SM_ACTIVE, ()),
    nvml.NVML_GPM_METRIC_SM_OCCUPANCY: (m.SM_OCCUPANCY, ()),
    nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: (m.PIPE_ACTIVE, ("tensor",)),
    nvml.NVML_GPM_METRIC_DRAM_BW_UTIL: (m.MEMORY_BANDWIDTH, ()),
    nvml.NVML_GPM_METRIC_FP64_UTIL: (m.PIPE_ACTIVE, ("fp64",)),
    nvml.NVML_GPM_METRIC_FP32_UTIL: (m.PIPE_ACTIVE, ("fp32",)),
    nvml.NVML_GPM_METRIC_FP16_UTIL: (m.PIPE_ACTIVE, ("fp16",)),
}
PCIE_MEBIBYTES = {nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: "rx", nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: "tx"}
# NVML refreshes its samples every 100 ms, and asks for more than that between two.
SHORTEST_SPAN_SECONDS = 0.12


class Gpm:
    """Samples a whole GPU, or one GPU instance of it."""

    def __init__(self, calls: Calls, instance: int | None = None) -> None:
        self._calls = calls
        self._instance = instance
        self._partition = "" if instance is None else str(instance)
        self._ids = [*PERCENTAGES, *(PCIE_MEBIBYTES if instance is None else ())]
        self._sampled_at: float | None = None
        self._readings: list[Reading] = []
        support = calls(nvml.nvmlGpmQueryDeviceSupport)
        allocated = (calls.attempt("alloc", nvml.nvmlGpmSampleAlloc) for _ in range(2))
        self._samples = [s for s in allocated if s] if support and support.isSupportedDevice else []
        if self._samples:
            self._request = nvml.c_nvmlGpmMetricsGet_t()
            self._request.version = nvml.NVML_GPM_METRICS_GET_VERSION
            self._request.numMetrics = len(self._ids)
            self._results = self._request.metrics[: len(self._ids)]
            for result, metric_id in zip(self._results, self._ids, strict=True):
                result.metricId = metric_id

    def read(self) -> list[Reading]:
        now = time.monotonic()
        if len(self._samples) < 2 or (self._sampled_at and now - self._sampled_at < SHORTEST_SPAN_SECONDS):
            return self._readings
        older, newer = self._samples
        calls, key = self._calls, ("gpm", self._instance)
        if self._instance is None:
            taken = calls.attempt(key, nvml.nvmlGpmSampleGet, calls.handle, newer)
        else:
            taken = calls.attempt(key, nvml.nvmlGpmMigSampleGet, calls.handle, self._instance, newer)
        self._readings = []
        if taken and self._sampled_at:
            self._request.sample1, self._request.sample2 = older, newer
            if calls.attempt(key, nvml.nvmlGpmMetricsGet, self._request):
                self._readings = list(self._convert())
        self._samples.reverse()
        self._sampled_at = now if taken else None
        return self._readings

    def close(self) -> None:
        while self._samples:
            self._calls.attempt("free", nvml.nvmlGpmSampleFree, self._samples.pop())

    def _convert(self) -> Iterator[Reading]:
        for metric_id, result in zip(self._ids, self._results, strict=True):
            value = result.value
            # An idle engine can give NaN, which fails this comparison.
            if result.nvmlReturn != nvml.NVML_SUCCESS or not value >= 0:
                continue
            if metric_id in PCIE_MEBIBYTES:
                yield m.PCIE_THROUGHPUT(value * 2**20, PCIE_MEBIBYTES[metric_id])
            else:
                metric, labels = PERCENTAGES[metric_id]
                yield metric(min(value / 100, 1), *labels, partition=self._partition)
