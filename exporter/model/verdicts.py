"""Each kind of `accel_bottleneck` in words, for the page, the terminal and the manual."""

from __future__ import annotations

from typing import NamedTuple

from exporter.model import catalogue as m
from exporter.model.snapshot import DeviceView
from exporter.util.text import percent


class Kind(NamedTuple):
    title: str
    meaning: str
    advice: str
    # Whether someone should look at the device or at its job.
    is_waste: bool = False


# fmt: off
KINDS = {
    "idle": Kind("Idle", "Nothing is running.", "Find its holder, or give it work."),
    "stalled": Kind(
        "Stalled", "It reads as busy and does nothing, as when a job hangs in a collective.",
        "Look at the job's log and stacks, and for the one rank or node that differs. Then restart the job.", True),
    "throttled": Kind(
        "Throttled", "Its clocks are held down.", "Remove the cause: mend the cooling or the supply, or lift the limit.", True),
    "compute": Kind("Compute-bound", "The arithmetic pipes are the limit.", "Use a lower precision, or do less arithmetic."),
    "memory": Kind("Memory-bound", "Memory bandwidth is the limit.", "Batch more, fuse kernels, or shrink the weights."),
    "transfer": Kind(
        "Transfer-bound", "A link to the device is the limit.",
        "Keep data on the device, overlap copies with work, and check the link's width."),
    "saturated": Kind(
        "Saturated", "It works near its power limit and does not show on which ceiling, or a video engine is full.",
        "Only less work for the same result makes it faster; a profiler shows where."),
    "underfed": Kind(
        "Underfed", "It waits for work most of the time, or is busy and far from every ceiling.",
        "Look at the input pipeline, the host's CPU, small kernels, and waits for other devices.", True),
    "unknown": Kind(
        "No verdict", "The readings do not show a limit.",
        "Use a profiler."),
}
# How the host can keep a device waiting, and what to do. The first that holds is the main cause.
CAUSES = {
    "cpu_quota": Kind("CPU quota", "Its holder has used up its CPU quota.", "Raise the CPU limit, or use fewer threads."),
    "host_memory": Kind("Host memory", "Its holder waits for the host's memory.", "Ask for more memory, or prefetch less."),
    "storage": Kind("Storage", "Its holder waits for a disk.", "Put the data on a faster disk, cache it, or read further ahead."),
    "cpu": Kind("CPU", "Its holder waits for a CPU, or fills all that it has.", "Ask for more CPUs, or prepare the data first."),
    "numa": Kind("NUMA", "Its holder's CPUs are on another NUMA node.", "Bind the job to the CPUs of the device's NUMA node."),
}
# fmt: on


def advice(view: DeviceView, partition: str = "") -> str:
    """For the host's part if that is known, and otherwise for the verdict."""
    waits = view.waits.get(partition)
    return (CAUSES[waits[0].reason] if waits else KINDS[view.verdict(partition) or "unknown"]).advice


def evidence(view: DeviceView, partition: str = "") -> str:
    """The readings behind a verdict, such as `99% busy, memory 31%, 612 of 700 W`."""
    busy = view.get(m.UTILIZATION, partition=partition)
    parts = [
        f"held down by {reason.replace('_', ' ')}"
        for (reason,) in view.family(m.BOTTLENECK_REASON, partition)
        if reason not in CAUSES
    ]
    parts += (f"{wait.reason}: {wait.evidence}" for wait in view.waits.get(partition, ()))
    if busy is not None:
        share = percent(busy, upper_bound=bool(view.get(m.UTILIZATION_IS_BOUND)))
        parts.append(f"{share} busy by its power" if view.get(m.UTILIZATION_IS_ESTIMATE) else f"{share} busy")
    parts += (f"{name} {share:.0%}" for (name,), share in view.family(m.CEILING_USED, partition).items())
    parts += (
        f"{name} {share:.0%}"
        for (name,), share in view.family(m.VIDEO_BUSY, partition).items()
        if share >= 0.5
    )
    power, limit, default = (view.get(gauge) for gauge in (m.POWER, m.POWER_LIMIT, m.POWER_DEFAULT_LIMIT))
    if power is not None and limit and not partition:
        lowered = f", lowered from {default:.0f}" if default and default > limit else ""
        parts.append(f"{power:.0f} of {limit:.0f} W{lowered}")
    return ", ".join(parts)
