"""The metric families of the Neuron backend."""

from __future__ import annotations

from exporter.model import catalogue as m
from exporter.model.metric import Metric

# fmt: off
NEURON_EXECUTIONS = Metric(
    "accel_neuron_executions_total", "Executions on all of its cores, by how they ended.", "status", section=m.ACTIVITY)
NEURON_MEMORY = Metric(
    "accel_neuron_memory_used_bytes", "The device's memory in use, by what it holds.", "use", section=m.MEMORY)
NEURON_POWER = Metric(
    "accel_neuron_power_ratio", "Mean power of the last minute, as a share of the most.", section=m.HEAT_AND_POWER)
NEURON_UNCORRECTED = Metric(
    "accel_neuron_uncorrected_errors_total", "Uncorrected ECC errors: memory, repairable or sram.",
    "type", section=m.FAULT_COUNTS)
NEURON_FAILED_RESETS = Metric(
    "accel_neuron_failed_resets_total", "Resets of its cores that failed.", section=m.FAULT_COUNTS)
NEURON_UNHEALTHY = Metric(
    "accel_neuron_unhealthy", "1 while the firmware calls a component unhealthy.", "component", section=m.FAULT_COUNTS)

# The common families that its devices can have, for the manual. Those that are derived from them are not listed.
COMMON = (
    m.UTILIZATION, m.PE_UTILIZATION, m.FLOP, m.MEMORY_USED, m.MEMORY_TOTAL, m.ECC_ERRORS, m.PEAK_FLOPS,
)
# fmt: on
