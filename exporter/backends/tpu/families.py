"""The metric families of the TPU backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
TPU_RUNTIME_UP = Metric(
    "accel_tpu_runtime_up", "1 while a workload's runtime answers. Without one a TPU has no figures.",
    section=m.ACTIVITY)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.PE_UTILIZATION, m.MEMORY_USED, m.MEMORY_TOTAL, m.MEMORY_BANDWIDTH, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL,
    m.PEAK_FLOPS,
)
# fmt: on
