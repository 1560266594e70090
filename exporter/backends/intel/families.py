"""The metric families of the Intel backend."""

from __future__ import annotations

from exporter.model import catalogue as m

# fmt: off
# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.UTILIZATION_IS_BOUND, m.MEMORY_USED, m.MEMORY_TOTAL, m.TEMPERATURE, m.POWER, m.POWER_LIMIT,
    m.CLOCK, m.VOLTAGE, m.FAN_SPEED, m.THROTTLED, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL, m.WORKLOAD_MEMORY, m.WORKLOAD_METER,
)
# fmt: on
