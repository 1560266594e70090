"""The metric families of the AMD backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
WAVE_OCCUPANCY = Metric(
    "accel_amd_occupancy_ratio", "Waves in flight, as a share of the most that fit.", section=m.ACTIVITY)
GTT_USED = Metric(
    "accel_amd_gtt_used_bytes", "System memory mapped for the GPU.", section=m.MEMORY)
GTT_TOTAL = Metric(
    "accel_amd_gtt_total_bytes", "The most system memory that the GPU may map.", section=m.MEMORY)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.PARTITION_INFO, m.UTILIZATION, m.VIDEO_BUSY, m.BLOCK_BUSY, m.BLOCK_EVENTS, m.BLOCK_EVENT_VALUE,
    m.BLOCK_EVENT_COVERAGE, m.FLOP, m.PIPE_ACTIVE, m.MEMORY_USED, m.MEMORY_TOTAL, m.MEMORY_BUSY, m.MEMORY_BANDWIDTH,
    m.MEMORY_TRAFFIC, m.CACHE_HITS, m.TEMPERATURE, m.TEMPERATURE_LIMIT, m.POWER, m.POWER_LIMIT,
    m.POWER_DEFAULT_LIMIT, m.CLOCK, m.VOLTAGE, m.FAN_SPEED, m.FAN_DUTY, m.THROTTLED, m.PCIE_WIDTH, m.PCIE_MAX_WIDTH,
    m.PCIE_SPEED, m.PCIE_MAX_SPEED, m.PCIE_THROUGHPUT, m.PCIE_ERRORS, m.PCIE_AER_ERRORS,
    m.PCIE_SHARED_FATAL, m.LINK_BYTES,
    m.LINK_CAPACITY, m.LINK_UP, m.ECC_ERRORS, m.ECC_BLOCK_ERRORS, m.RETIRED_PAGES, m.WORKLOAD_MEMORY,
    m.WORKLOAD_METER, m.PEAK_FLOPS,
)
# fmt: on
