"""A root that remembers what was read through it, and the layout of the archive that `capture` makes."""

from __future__ import annotations

import posixpath

from msgspec import Struct

from exporter.linux.files import Files, Node, parse_count
from exporter.util.errors import UserError

# An archive's files that are not the kernel's. One without a version is of version 1.
OWN_FOLDER = "accel-capture"
VERSION_FILE, VERSION = f"{OWN_FOLDER}/version", 2
# Links on the way to a file are not kept, so what was read through `..` is kept under this name.
PARENT = "upstream"


def check_version(root: Files) -> None:
    text = root.text(VERSION_FILE)
    if text and not 1 <= (parse_count(text) or 0) <= VERSION:
        raise UserError(
            f"{root.path}{VERSION_FILE}: capture version {text!r:.20} is not known; this release reads up to {VERSION}"
        )


class Seen(Struct):
    """By path below the root."""

    files: dict[str, bytes] = {}
    links: dict[str, str] = {}
    folders: set[str] = set()

    def update(self, other: Seen) -> None:
        self.files.update(other.files)
        self.links.update(other.links)
        self.folders.update(other.folders)

    def copy(self) -> Seen:
        """A reader that was left behind may still be adding to it."""
        return Seen(self.files.copy(), self.links.copy(), self.folders.copy())


class RecordingFiles(Files):
    __slots__ = ("_real", "seen")

    def __init__(self, real: Files, path: str = "", seen: Seen | None = None) -> None:
        super().__init__(path or real.path)
        self.seen = seen or Seen()
        self._real = real

    def __truediv__(self, name: str) -> Files:
        return RecordingFiles(self._real, self.path + name, self.seen)

    def add(self, name: str, data: bytes) -> None:
        """Puts a file in the archive that is not on the disk."""
        self.seen.files[self._key(name)] = data

    def read(self, name: str, *, long: bool = False) -> bytes | None:
        data = super().read(name, long=long)
        if data is not None:
            self.add(name, data)
        return data

    def names(self, folder: str = "") -> list[str]:
        names = super().names(folder)
        self.seen.folders.update([self._key(posixpath.join(folder, name)) for name in names])
        return names

    def link(self, name: str) -> str | None:
        target = super().link(name)
        if target is not None:
            self.seen.links[self._key(name)] = posixpath.basename(target)
        return target

    def open_node(self, name: str) -> Node:
        node = self._real.open_node((self.path + name).removeprefix(self._real.path))
        self.add(name, b"")
        return node

    def _key(self, name: str) -> str:
        steps = (self.path + name).removeprefix(self._real.path).split("/")
        return posixpath.normpath("/".join(PARENT if step == ".." else step for step in steps))
