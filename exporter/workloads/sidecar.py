"""Which devices the other containers of this pod were given.

A device plugin adds device nodes, and NVIDIA's a variable, to the container that asked and to no other.
With a shared process namespace and the same user, a second container can see both through /proc.
"""

from __future__ import annotations

import os

from msgspec.structs import replace

from exporter.linux.files import Files
from exporter.model import problems
from exporter.model.snapshot import DeviceView
from exporter.polling.background import Unavailable
from exporter.workloads.directory import pe_numbers

NODE_FOLDERS = ("", "dri/", "rngd/", "tenstorrent/")
NVIDIA_VARIABLE = b"NVIDIA_VISIBLE_DEVICES="


def device_names(root: Files) -> set[str]:
    names: set[str] = set()
    own = _identity(root / "dev")
    seen = {own, None}
    for pid in filter(str.isdigit, root.names("proc")):
        dev = root / f"proc/{pid}/root/dev"
        if (identity := _identity(dev)) in seen:
            continue
        seen.add(identity)
        names |= {f"/dev/{folder}{name}" for folder in NODE_FOLDERS for name in dev.names(folder)}
        with problems.collect():
            environment = root.read(f"proc/{pid}/environ", long=True) or b""
        for variable in environment.split(b"\0"):
            if variable.startswith(NVIDIA_VARIABLE):
                # An image may set this too, so only the name of a MIG device is believed: no node shows it.
                given = variable.removeprefix(NVIDIA_VARIABLE).decode(errors="replace").split(",")
                names |= {name for name in given if name.startswith("MIG-")}
    if len(seen) == len({own, None}):
        raise Unavailable(
            "no other container of this pod is visible",
            "Set shareProcessNamespace: true, and run the sidecar as the workload's user and group.",
        )
    return names


def _identity(folder: Files) -> tuple[int, int] | None:
    try:
        status = os.stat(folder.path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def widest(view: DeviceView, partitions: set[str]) -> set[str]:
    """What a container holds, from all the nodes that it was given."""
    if view.device.partitions:
        # A MIG device comes with its GPU's node.
        return partitions - {""} or {""}
    if "" in partitions:
        return {""}
    # A range of PEs comes with a node for each smaller range in it.
    spans = {part: set(pe_numbers(part)) for part in partitions}
    return {part for part, span in spans.items() if not any(span < other for other in spans.values())}


def only(view: DeviceView, partitions: set[str]) -> DeviceView:
    """Leaves out other pods' partitions and PEs. What is measured for the whole device stays."""
    pes = {str(pe) for part in partitions for pe in pe_numbers(part)}
    values = {
        series: value
        for series, value in view.values.items()
        if series.partition in ("", *partitions)
        and (series.metric.labels != ("pe",) or series.labels[0] in pes)
    }
    own = tuple(part for part in view.device.partitions if part.id in partitions)
    return replace(view, values=values, device=replace(view.device, partitions=own))
