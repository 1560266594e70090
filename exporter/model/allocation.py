"""Who holds a device: what the sources say, and what the workloads stage makes of it."""

from __future__ import annotations

import re
from typing import NamedTuple

from msgspec import Struct

from exporter.model.device import DeviceKey


class Holder(NamedTuple):
    """The labels of `catalogue.HOLDER`. With none set, it is everything outside containers and jobs."""

    namespace: str = ""
    pod: str = ""
    container: str = ""
    slurm_job: str = ""
    user: str = ""
    process: str = ""


class Place(NamedTuple):
    """A device, and one of its partitions or "" for all of it."""

    device: DeviceKey
    partition: str = ""


class Claim(Struct, frozen=True):
    """A holder was given one device, which has these names, best first. `resource` is the scheduler's kind."""

    holder: Holder
    names: tuple[str, ...]
    resource: str = ""


class Use(Struct, frozen=True):
    """A holder's processes use a device. `busy_seconds` is a total."""

    place: Place
    holder: Holder
    memory: int | float | None = None
    busy_seconds: float | None = None


class Allocation(Struct, frozen=True):
    """One holder on a device. One that is not `held` has measured use, and no row in `accel_allocation_info`."""

    holder: Holder
    partition: str = ""
    held: bool = True
    memory: int | float | None = None
    busy_seconds: float | None = None


def pe_numbers(partition: str) -> range:
    """The processing elements in a partition such as `0-3`; none for a partition of another kind."""
    match = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", partition)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
