"""The metric families of the Gaudi backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
GAUDI_HARD_RESETS = Metric(
    "accel_gaudi_hard_resets_total", "Resets of the whole card since the driver was loaded.", section=m.FAULT_COUNTS)
GAUDI_PENDING_ROWS = Metric(
    "accel_gaudi_pending_rows", "Memory rows that wait for a power cycle to be replaced.", section=m.FAULT_COUNTS)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.UTILIZATION_IS_ESTIMATE, m.MEMORY_USED, m.MEMORY_TOTAL, m.TEMPERATURE, m.TEMPERATURE_LIMIT,
    m.POWER, m.POWER_LIMIT, m.CLOCK, m.CLOCK_MAX, m.THROTTLED, m.PCIE_WIDTH, m.PCIE_MAX_WIDTH, m.PCIE_SPEED,
    m.PCIE_MAX_SPEED, m.PCIE_ERRORS, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL, m.PEAK_FLOPS,
)
# fmt: on
