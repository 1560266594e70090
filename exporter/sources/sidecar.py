"""Which devices the other containers of this pod were given.

A device plugin adds device nodes, or a variable, to the container that asked and to no other. With a shared
process namespace and the same user, a second container can see both through /proc.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator

from exporter.config.schema import Settings
from exporter.linux.files import Files
from exporter.model.allocation import Claim, Holder
from exporter.model.names import DeviceNames, node_prefixes
from exporter.model.problems import ProblemCollector
from exporter.model.snapshot import Snapshot
from exporter.sources.protocol import Result, Unavailable


class SidecarSource:
    name = "sidecar"
    least_timeout = 0.0

    def __init__(self, root: Files) -> None:
        self._root = root

    def read(self, snapshot: Snapshot, settings: Settings) -> Result | None:
        if not (snapshot.devices and settings.sidecar.pod):
            return None
        processes = list(self._one_process_of_each_other_container())
        if not processes:
            raise Unavailable(
                "no other container of this pod is visible",
                "Set shareProcessNamespace: true, and run the sidecar as the workload's user and group.",
            )
        folders = {posixpath.dirname(prefix) for prefix in node_prefixes(snapshot.devices, snapshot)}
        names: set[str] = set()
        # A process may end at any moment.
        with ProblemCollector():
            for process in processes:
                names |= {f"{folder}/{name}" for folder in folders for name in process.names(f"root{folder}")}
                names |= _partitions_in_variables(process, snapshot)
        holder = Holder(*settings.sidecar.pod.split("/"))
        return Result(claims=tuple(Claim(holder, (name,)) for name in sorted(names)))

    def _one_process_of_each_other_container(self) -> Iterator[Files]:
        seen = {_identity(self._root / "dev"), None}
        for pid in filter(str.isdigit, self._root.names("proc")):
            if (identity := _identity(self._root / f"proc/{pid}/root/dev")) not in seen:
                seen.add(identity)
                yield self._root / f"proc/{pid}"


def _partitions_in_variables(process: Files, snapshot: Snapshot) -> set[str]:
    """An image may set such a variable too, so only the name of a partition is believed: no node shows it."""
    variables = {facts.partition_variable for facts in snapshot.vendors.values()} - {""}
    if not variables:
        return set()
    entries = (process.read("environ", long=True) or b"").decode(errors="replace").split("\0")
    pairs = (entry.partition("=") for entry in entries)
    given = {name for variable, _, value in pairs if variable in variables for name in value.split(",")}
    names = DeviceNames(snapshot)
    return {name for name in given if (place := names.find(name)) and place.partition}


def _identity(folder: Files) -> tuple[int, int] | None:
    try:
        status = os.stat(folder.path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
