"""The metric families of the FuriosaAI backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
GOVERNOR = Metric(
    "accel_furiosa_governor_info", "The clock governor in force. Always 1.", "governor", section=m.HEAT_AND_POWER)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.PE_CYCLES, m.PE_BUSY_CYCLES, m.PE_UTILIZATION, m.PE_OCCUPIED, m.PE_CLOCK, m.MEMORY_USED,
    m.MEMORY_TOTAL, m.TEMPERATURE, m.POWER, m.POWER_LIMIT, m.CLOCK, m.THROTTLED, m.PCIE_WIDTH, m.PCIE_MAX_WIDTH,
    m.PCIE_SPEED, m.PCIE_MAX_SPEED, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL, m.PEAK_FLOPS,
)
# fmt: on
