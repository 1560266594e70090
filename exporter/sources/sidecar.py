"""Which devices the other containers of this pod were given.

A device plugin adds device nodes, or a variable, to the container that asked and to no other. With a shared
process namespace and the same user, a second container can see both through /proc.
"""

from __future__ import annotations

import os
import posixpath

from exporter.config.schema import Settings
from exporter.linux.files import Files, parse_count
from exporter.model.allocation import Claim, Holder
from exporter.model.names import DeviceNames, node_prefixes
from exporter.model.problems import ProblemCollector, report
from exporter.model.snapshot import Snapshot
from exporter.sources.protocol import Result, Unavailable

# In a shared process namespace, this is the pod's pause container, which has no device.
PAUSE = "1"
SHARE = "Set shareProcessNamespace: true."


class SidecarSource:
    name = "sidecar"
    least_timeout = 0.0

    def __init__(self, root: Files) -> None:
        self._root = root

    def read(self, snapshot: Snapshot, settings: Settings) -> Result | None:
        if not (snapshot.devices and settings.sidecar.pod):
            return None
        own = _identity(self._root / "dev")
        if own and own == _identity(self._root / f"proc/{PAUSE}/root/dev"):
            raise Unavailable("the pod's containers do not share their processes", SHARE)
        processes, hidden = self._other_containers(own)
        if hidden and not processes:
            raise Unavailable(*self._why_hidden(hidden))
        if hidden:
            report("sidecar", *self._why_hidden(hidden))
        folders = {posixpath.dirname(prefix) for prefix in node_prefixes(snapshot.devices, snapshot)}
        names: set[str] = set()
        # A process may end at any moment.
        with ProblemCollector():
            for process in processes:
                names |= {f"{folder}/{name}" for folder in folders for name in process.names(f"root{folder}")}
                names |= _partitions_in_variables(process, snapshot)
        holder = Holder(*settings.sidecar.pod.split("/"))
        return Result(claims=tuple(Claim(holder, (name,)) for name in sorted(names)))

    def _other_containers(self, own: object) -> tuple[list[Files], Files | None]:
        """One process of each container that can be seen, and one process that cannot."""
        by_container: dict[object, Files] = {}
        hidden = None
        for pid in filter(str.isdigit, self._root.names("proc")):
            process = self._root / f"proc/{pid}"
            with ProblemCollector() as found:
                identity = process.inode("root/dev") and _identity(process / "root/dev")
            if pid != PAUSE and any(problem.denied for problem in found.values()):
                hidden = process
            elif pid != PAUSE and identity and identity != own:
                by_container.setdefault(identity, process)
        return list(by_container.values()), hidden

    def _why_hidden(self, process: Files) -> tuple[str, str]:
        """The cause and the fix, by the checks in "Ptrace access mode checking" of ptrace(2)."""
        with ProblemCollector():
            ours, theirs = self._root.fields("proc/self/status"), process.fields("status")
        user, group = ("".join(theirs.get(key, "").split()[1:2]) for key in ("Uid", "Gid"))
        if any(ours.get(key) != theirs.get(key) for key in ("Uid", "Gid")):
            return (
                f"a container runs as user {user} and group {group}, and the sidecar does not",
                f"Give the sidecar runAsUser: {user} and runAsGroup: {group}.",
            )
        if (parse_count(theirs.get("CapPrm"), 16) or 0) & ~(parse_count(ours.get("CapEff"), 16) or 0):
            return (
                "a container has capabilities that the sidecar lacks",
                "Give that container capabilities: {drop: [ALL]}, or add SYS_PTRACE to the sidecar's.",
            )
        return (
            "the kernel hides a process of another container",
            "Give both containers the same AppArmor or SELinux profile, or add SYS_PTRACE to the sidecar.",
        )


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
