"""Every path goes through one root, and this decides once what a missing or garbled file means."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Callable
from functools import partial
from typing import Protocol

from exporter.model import problems
from exporter.model.problems import Problem, report
from exporter.util.errors import describe
from exporter.util.text import as_label

PAGE = 4096
LARGEST_FILE = 4 << 20
# The kernel's ways of saying that there is no such attribute, or no such process any more.
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.EOPNOTSUPP, errno.ENODATA, errno.ESRCH}
# These say that the exporter is short of something, and nothing about the file.
_EXHAUSTED = {errno.EMFILE, errno.ENFILE}


class Node(Protocol):
    """An open device node."""

    @property
    def ioctl(self) -> Callable[[int, bytearray], object]:
        """Only with a mutable buffer does every Python version release the GIL for the call."""

    def close(self) -> None: ...


class _OpenNode:
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        self.ioctl = partial(fcntl.ioctl, self._fd)

    def close(self) -> None:
        os.close(self._fd)


class Files:
    """A folder of driver files. Each method gives `None` for a file that has no usable value.

    A missing file is ordinary. One that is unreadable, or should hold a number and does not, is reported.
    Running out of descriptors raises `OSError`, since every file would then seem to be unreadable.
    """

    __slots__ = ("_listings", "path")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path).rstrip("/") + "/"
        self._listings: dict[str, list[str]] | None = None

    def __truediv__(self, name: str) -> Files:
        return type(self)(self.path + name)

    def __repr__(self) -> str:
        return f"Files({self.path!r})"

    def read(self, name: str, *, long: bool = False) -> bytes | None:
        """The file's bytes. A sysfs attribute comes whole in one read; anything `long` takes several."""
        try:
            fd = os.open(self.path + name, os.O_RDONLY)
            try:
                data = os.read(fd, PAGE)
                while long and len(data) < LARGEST_FILE and (more := os.read(fd, 16 * PAGE)):
                    data += more
                return data
            finally:
                os.close(fd)
        except OSError as error:
            self._failed(name, error)
            return None

    def text(self, name: str, *, long: bool = False) -> str | None:
        data = self.read(name, long=long)
        return (data and data.decode(errors="replace").strip(" \t\r\n\0")) or None

    def integer(self, name: str, base: int = 10) -> int | None:
        data = self.read(name)
        if data is None:
            return None
        value = parse_integer(data, base)
        if value is None:
            self.garbled(name, empty=not data.strip())
        return value

    def percent(self, name: str) -> float | None:
        """A percentage, as a ratio."""
        value = self.integer(name)
        return None if value is None else value / 100

    def fields(self, name: str, separator: str = ":") -> dict[str, str]:
        """A file of `key: value` lines."""
        lines = (line.partition(separator) for line in (self.text(name) or "").splitlines())
        return {key.strip(): value.strip() for key, found, value in lines if found}

    def garbled(self, name: str, *, empty: bool = False) -> None:
        report(self.path + name, "is empty" if empty else "does not hold what the driver documents")

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds, with `card2` before `card10`."""
        try:
            return sorted(sorted(os.listdir(self.path + folder)), key=len)
        except OSError as error:
            self._failed(folder, error)
            return []

    def begin_poll(self) -> None:
        """The engine calls this on the root that it gives to every backend."""
        self._listings = {}

    def names_in_this_poll(self, folder: str) -> list[str]:
        """As `names`, but on that root a folder is listed once in a poll, whichever backends ask."""
        listings = {} if self._listings is None else self._listings
        names = listings[folder] = listings.get(folder) or self.names(folder)
        return names

    def link(self, name: str) -> str | None:
        try:
            return os.readlink(self.path + name)
        except OSError as error:
            # EINVAL: it is there, and is not a link.
            if error.errno != errno.EINVAL:
                self._failed(name, error)
            return None

    def inode(self, name: str) -> int:
        """A number that changes when the kernel makes the entry anew; 0 if there is no entry."""
        try:
            return os.lstat(self.path + name).st_ino
        except OSError as error:
            self._failed(name, error)
            return 0

    def readable(self, name: str) -> bool:
        """Whether it could be opened, without opening it: opening a device node wakes the device."""
        return os.access(self.path + name, os.R_OK)

    def open_node(self, name: str) -> Node:
        return _OpenNode(self.path + name)

    def _failed(self, name: str, error: OSError) -> None:
        if error.errno in _EXHAUSTED:
            raise error
        if error.errno not in _ABSENT:
            denied = error.errno == errno.EACCES
            problems.add(Problem(as_label(self.path + name), describe(error), denied=denied, unread=True))


def parse_integer(text: str | bytes | None, base: int = 10) -> int | None:
    """A number that fits the kernel's 64 bits, or `None`."""
    try:
        value = int(text or "", base)
    except ValueError:
        return None
    return value if -(1 << 63) <= value < 1 << 64 else None


def parse_count(text: str | bytes | None, base: int = 10) -> int | None:
    value = parse_integer(text, base)
    return value if value is not None and value >= 0 else None
