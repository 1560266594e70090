"""Whether a job would do with fewer devices, fewer replicas, or a partition."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from exporter.model.vendor import Vendor
from exporter.usage.fields import GIB
from exporter.usage.model import DeviceRow
from exporter.usage.shape import Shape
from exporter.usage.words import figure

# PrincetonUniversity/job_defense_shield at cb31166 aims at 50% utilization, and gives a seventh of a GPU to a job at 20%.
TARGET, MOST_LOAD = 0.5, 0.2 * 7
# A CUDA context takes some of a device's memory.
MOST_MEMORY = 0.9
# A context alone held 0.5 GiB of an H100 in the recordings that docs/reference/verdicts.md names.
CONTEXT_BYTES = 2 * GIB


class Tip(NamedTuple):
    """A sentence of advice, and the device-seconds that following it could save at most."""

    gain: float
    text: str


def has_room(devices: Sequence[DeviceRow], unused: Sequence[DeviceRow]) -> bool:
    """Whether the other devices could take what these hold. A library that only opens a device holds a little of it."""
    held = sum(peak for row in unused if (peak := row.usage.peak_memory or 0) > CONTEXT_BYTES)
    keys = {row.key for row in unused}
    others = (row for row in devices if row.key not in keys)
    return held <= sum(
        max(MOST_MEMORY * (row.memory_total or 0) - (row.usage.peak_memory or 0), 0) for row in others
    )


def fewer_devices(used: Sequence[DeviceRow]) -> Iterator[Tip]:
    """For devices that work together, so that the memory of all must fit on those that are left."""
    if len(used) < 2 or any(row.usage.peak_memory is None for row in used):
        return
    busy, peaks = sum(row.usage.busy_share or 0 for row in used), [row.usage.peak_memory or 0 for row in used]
    # Where a device's size is not known, it holds at least what it has held.
    room = min(MOST_MEMORY * (row.memory_total or 0) or max(peaks) for row in used)
    needed = max(math.ceil(busy / TARGET), math.ceil(sum(peaks) / room) if room else 0, 1)
    if needed <= len(used) / 2:
        yield Tip(
            sum(row.usage.held for row in used) * (1 - needed / len(used)),
            f"Its {len(used)} devices were {busy / len(used):.0%} busy. {needed} would do that work at {busy / needed:.0%}, "
            f"and {'has' if needed == 1 else 'have'} room for its {figure(sum(peaks), GIB)} GiB.",
        )


def fewer_replicas(rows: Sequence[DeviceRow], seconds: float, shape: Shape) -> Iterator[Tip]:
    """Each replica has its own copy of the model, so memory does not add up. Those that ran in turn count as one."""
    held, busy = (
        sum(row.usage.held for row in rows),
        sum((row.usage.busy_share or 0) * row.usage.held for row in rows),
    )
    whole = seconds * shape.devices_each
    if not whole or any(row.partition for row in rows):
        return
    running, needed = round(held / whole), max(math.ceil(busy / whole / TARGET), 1)
    if needed < running:
        were = f"were {busy / held:.0%} busy"
        start = (
            f"Its {running} replicas {were}. Fewer"
            if shape.kind == "replicas"
            else (f"Its {running} pods {were}. If they are replicas of a service, fewer")
        )
        yield Tip(
            held - needed * whole,
            f"{start} replicas would do: {needed} would carry the mean load at {busy / whole / needed:.0%}. Allow for its peaks.",
        )


def partition(rows: Sequence[DeviceRow], seconds: float, vendors: Iterable[Vendor]) -> Iterator[Tip]:
    """For devices that each work alone. The partition must suit every one."""
    if len({row.model for row in rows}) != 1 or any(row.usage.peak_memory is None for row in rows):
        return
    busy, memory = (
        max(row.usage.busy_share or 0 for row in rows),
        max(row.usage.peak_memory or 0 for row in rows),
    )
    if len(rows) > 1 and any(row.partition for row in rows):
        return
    held = min(rows[0].usage.held / seconds, 1) if rows[0].partition and seconds else 1
    sizes = (
        own
        for vendor in vendors
        for model, own in vendor.partition_sizes.items()
        if re.search(model, rows[0].model)
    )
    for name, share, gigabytes in next(sizes, ()):
        if (
            share < 0.9 * held
            and busy * held <= MOST_LOAD * share
            and memory <= MOST_MEMORY * gigabytes * 1e9
        ):
            who, most = ("It", "") if len(rows) == 1 else ("Each device", "at most ")
            yield Tip(
                sum(row.usage.held for row in rows) * (1 - share / held),
                f"{who} was {most}{busy:.0%} busy and used {figure(memory, GIB)} GiB at most, so it would fit {name}.",
            )
            return
