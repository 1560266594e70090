"""Which processes descend from which, and what /proc says of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from exporter.linux.files import Files

MAX_FAMILY = 256


class ProcessTree:
    """Lists /proc once in a poll, and reads only the processes that are new. An orphan stays its first parent's."""

    def __init__(self, root: Files) -> None:
        self._root = root
        self._parents: dict[str, str] = {}
        self._children: dict[str, list[str]] | None = None

    def family(self, pids: Iterable[str]) -> list[str]:
        """These processes and their descendants, the nearest first."""
        if self._children is None:
            known, self._children = self._parents, defaultdict(list)
            # Anyone may read `status`. Reading `stat` checks the right to trace, whose refusal AppArmor logs.
            self._parents = {
                pid: known.get(pid) or self._root.fields(f"proc/{pid}/status").get("PPid", "")
                for pid in self._root.names("proc")
                if pid.isdigit()
            }
            for pid, parent in self._parents.items():
                self._children[parent].append(pid)
        found = list(pids)
        for pid in found:
            found += (
                child
                for child in self._children.get(pid, ())
                if len(found) < MAX_FAMILY and child not in found
            )
        return found

    def end_poll(self) -> None:
        """After a poll in which nobody asked, an id may have been used again."""
        self._parents, self._children = {} if self._children is None else self._parents, None


def stat(root: Files, pid: str) -> list[str]:
    """The fields after the name, which may hold anything: the state first, and then the parent."""
    return (root.text(f"proc/{pid}/stat") or "").rpartition(")")[2].split()


def allowed_cpus(root: Files, pid: str) -> str:
    status = root.text(f"proc/{pid}/status", long=True) or ""
    return status.partition("Cpus_allowed_list:")[2].partition("\n")[0].strip()
