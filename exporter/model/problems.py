"""Faults that cost some readings and not the device.

Whoever reads calls `report`. What was reported on a thread during a call is collected, logged once, and
shown by `doctor` and on the status page.
"""

from __future__ import annotations

import threading

from msgspec import Struct

from exporter.util.text import as_label


class Problem(Struct, frozen=True):
    """`unread` says that a file or folder could not be read, so that what it holds is unknown."""

    place: str
    message: str
    fix: str = ""
    denied: bool = False
    unread: bool = False
    traceback: str = ""

    @property
    def advice(self) -> str:
        return self.fix or ("Let the exporter's user read this file." if self.denied else "")


class _CurrentCall(threading.local):
    """`found` is where this thread's reports go, by place."""

    found: dict[str, Problem] | None = None


current = _CurrentCall()


def report(place: str, message: str, fix: str = "", *, denied: bool = False) -> None:
    """Notes a problem. Report it at every reading for as long as it lasts."""
    add(Problem(as_label(str(place)), as_label(str(message)), as_label(str(fix or "")), bool(denied)))


def add(problem: Problem) -> None:
    if current.found is not None:
        current.found[problem.place] = problem


def reported() -> tuple[Problem, ...]:
    """What the current call has reported so far."""
    return tuple((current.found or {}).values())


class ProblemCollector:
    """Within `with ProblemCollector()`, reports go to the dictionary that it gives, and no further."""

    __slots__ = ("_outer",)

    def __enter__(self) -> dict[str, Problem]:
        self._outer = current.found
        current.found = {}
        return current.found

    def __exit__(self, *_: object) -> None:
        current.found = self._outer
