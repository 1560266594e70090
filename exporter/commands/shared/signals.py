"""SIGTERM, SIGINT and SIGHUP, handled in the same way from the first moment to the last.

A handler that raised would break whichever import or library call it interrupted. So a stop runs the
clean-ups and ends the process on the spot, unless the command has its own way to stop.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOPS = signal.SIGTERM, signal.SIGINT
# What must be undone however the process ends.
cleanups = ExitStack()


class _State:
    held = True
    waiting: list[int] = []  # noqa: RUF012
    # Replaced by `set_handlers`.
    on_stop: Callable[[], object] | None = None
    on_hangup: Callable[[], object] | None = None
    were_ignored: frozenset[int] = frozenset()


def take_over() -> None:
    """Holds every signal back until `set_handlers` says what it means."""
    _State.were_ignored = frozenset(
        n for n in (*STOPS, signal.SIGHUP) if signal.signal(n, _handle) == signal.SIG_IGN
    )


def give_back() -> None:
    """Makes each signal mean what it did when the process started, for a program that is about to be run."""
    for number in (*STOPS, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN if number in _State.were_ignored else signal.SIG_DFL)


def set_handlers(
    on_stop: Callable[[], object] | None = None, on_hangup: Callable[[], object] | None = None
) -> None:
    """By default each signal ends the process with the shell's status for it."""
    _State.on_stop, _State.on_hangup = on_stop, on_hangup
    _release()


@contextmanager
def held() -> Iterator[None]:
    """For a short step that must not be left half done."""
    was_held, _State.held = _State.held, True
    try:
        yield
    finally:
        if not was_held:
            _release()


def ignore() -> None:
    """For the time in which the interpreter shuts down, and would give them their default actions."""
    for number in (*STOPS, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def exit_now(status: int) -> None:
    _State.held = True
    try:
        cleanups.close()
    finally:
        os._exit(status)


def _release() -> None:
    _State.held = False
    while _State.waiting:
        _handle(_State.waiting.pop(0), None)


def _handle(number: int, _: object) -> None:
    if _State.held:
        _State.waiting.append(number)
    elif number == signal.SIGHUP and (_State.on_hangup or number in _State.were_ignored):
        if _State.on_hangup:
            _State.on_hangup()
    elif _State.on_stop:
        _State.on_stop()
    else:
        exit_now(128 + number)
