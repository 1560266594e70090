"""Readable model names, from the id databases that distributions ship."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from exporter.linux.files import Files
from exporter.model.problems import ProblemCollector


class Ids(NamedTuple):
    vendor: int
    device: int
    revision: int | None = None


class Database(NamedTuple):
    """Where it may be; a regular expression whose group is the name; and how one entry is written.

    The last two are format strings over the fields of `Ids`, and `entry` also over `name`.
    """

    paths: tuple[str, ...]
    pattern: str
    entry: str


PCI_IDS = Database(
    ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids"),
    pattern=r"\n{vendor:04x}  .*\n(?:[\t#].*\n)*?\t{device:04x}  (.+)",
    entry="\n{vendor:04x}  -\n\t{device:04x}  {name}\n",
)

# By root. Each model is looked up once, as pci.ids is large.
_found: defaultdict[str, dict[Ids, tuple[Database, str]]] = defaultdict(dict)


def model(root: Files, ids: Ids, by_revision: Database | None = None) -> str:
    """The best name to be had; failing any, the ids themselves."""
    known = _found[root.path]
    if ids not in known:
        databases = [by_revision, PCI_IDS] if by_revision and ids.revision is not None else [PCI_IDS]
        names = ((database, name) for database in databases if (name := _search(root, database, ids)))
        known[ids] = next(names, (PCI_IDS, f"{ids.vendor:04x}:{ids.device:04x}"))
    return known[ids][1]


def _search(root: Files, database: Database, ids: Ids) -> str | None:
    pattern = database.pattern.format(**ids._asdict()).encode()
    # A container sees the host's sysfs and not its /usr, so the exporter's own copy is the second choice.
    for folder in (Files(root.path), Files("/")):
        for path in database.paths:
            # A database that cannot be read costs a name, and says nothing about which devices there are.
            with ProblemCollector():
                text = folder.read(path, long=True) or b""
            if match := re.search(pattern, text):
                return match[1].decode(errors="replace").strip()
    return None


def excerpt(root: Files) -> dict[str, bytes]:
    """Databases, by path, that hold just the models that were looked up under a root."""
    texts: defaultdict[str, bytes] = defaultdict(bytes)
    for ids, (database, name) in list(_found[root.path].items()):
        texts[database.paths[0]] += database.entry.format(**ids._asdict(), name=name).encode()
    return texts
