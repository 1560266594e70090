"""The metric families of the Tenstorrent backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
THERMAL_TRIPS = Metric(
    "accel_tenstorrent_thermal_trips_total", "Shutdowns at the critical temperature.", section=m.HEAT_AND_POWER)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.TEMPERATURE, m.TEMPERATURE_LIMIT, m.POWER, m.POWER_LIMIT, m.CLOCK, m.VOLTAGE, m.CURRENT, m.FAN_SPEED,
    m.PCIE_WIDTH, m.PCIE_MAX_WIDTH, m.PCIE_SPEED, m.PCIE_MAX_SPEED, m.PCIE_THROUGHPUT, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL,
    m.PEAK_FLOPS,
)
# fmt: on
