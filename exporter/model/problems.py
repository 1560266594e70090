"""Faults that cost some readings and not the device.

Whoever reads calls `report`; the poller collects what was reported on that thread, logs each problem
once, and shows it in `doctor` and on the status page.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

_thread = threading.local()


class Problem(Struct, frozen=True):
    place: str
    message: str
    fix: str = ""
    denied: bool = False


def report(place: str, message: str, fix: str = "", *, denied: bool = False) -> None:
    """Notes a problem. Report it at every reading for as long as it lasts."""
    found: dict[str, Problem] | None = getattr(_thread, "found", None)
    if found is not None:
        found[place] = Problem(place, message, fix, denied)


@contextmanager
def collect() -> Iterator[dict[str, Problem]]:
    outer = getattr(_thread, "found", None)
    found: dict[str, Problem] = {}
    _thread.found = found
    try:
        yield found
    finally:
        _thread.found = outer


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}".removesuffix(": ")
