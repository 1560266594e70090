"""Finds the device that a scheduler's id or a device node stands for, whatever the resource is called."""

from __future__ import annotations

import re
from collections.abc import Iterable

from exporter.model.device import Device
from exporter.workloads.holder import Place

# A time-sliced replica, as NVIDIA's plugin, GKE's and Intel's spell it.
_REPLICA = re.compile(r"(?:::|/vgpu|^(card\d+)-)\d+$")
# Some of an RNGD's PEs, as its device plugin and its device nodes spell them.
_PE_RANGE = re.compile(r"(?:(?P<uuid>.+)_cores_|/dev/rngd/(?P<name>npu\d+)pe)(?P<pes>\d{1,2}(?:-\d{1,2})?)")
ALL_PES = "0-7"
# NVIDIA's DRA driver names a MIG device by profile and placement, which only root can match to an instance.
_DRA_MIG = re.compile(r"(gpu\.nvidia\.com/gpu-\d+)-(mig-.+)")


class Directory:
    def __init__(self, devices: Iterable[Device]) -> None:
        self._places: dict[str, Place] = {}
        for device in devices:
            names = dict.fromkeys((device.id, device.name, device.uuid, *device.aliases), "")
            names |= {name: part.id for part in device.partitions for name in part.aliases}
            self._places |= {name.lower(): Place(device.id, part) for name, part in names.items() if name}

    def find(self, name: str) -> Place | None:
        # A CDI name is vendor/class=device.
        name = _REPLICA.sub(r"\1", name.lower().rpartition("=")[2])
        if place := self._places.get(name):
            return place
        if match := _PE_RANGE.fullmatch(name):
            whole, part = match["uuid"] or match["name"], "" if match["pes"] == ALL_PES else match["pes"]
        elif match := _DRA_MIG.fullmatch(name):
            whole, part = match.groups()
        else:
            return None
        place = self._places.get(whole)
        return place and Place(place.device, part)


def pe_numbers(partition: str) -> range:
    """The PEs in a partition such as `0-3`; none for a partition of another kind."""
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", partition)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
