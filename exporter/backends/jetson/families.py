"""The metric families of the Jetson backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
JETSON_OVERCURRENT = Metric(
    "accel_jetson_overcurrent_events_total", "Times that a supply alarm cut the clocks for a moment.",
    "alarm", section=m.HEAT_AND_POWER)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.MEMORY_USED, m.MEMORY_TOTAL, m.MEMORY_SHARED, m.TEMPERATURE, m.TEMPERATURE_LIMIT, m.POWER,
    m.CLOCK, m.CLOCK_MAX, m.VOLTAGE, m.CURRENT, m.FAN_SPEED, m.FAN_DUTY, m.THROTTLED, m.PEAK_FLOPS,

)
# fmt: on
