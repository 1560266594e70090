"""Structured logs on standard error. A closed or full pipe costs lines, never a poll."""

from __future__ import annotations

import atexit
import logging
import os
import queue
import threading
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

import structlog

from exporter.util.text import printable

LONGEST_BACKLOG = 1000


class _Writer:
    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(LONGEST_BACKLOG)
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def info(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    debug = warning = error = info

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())

    def close(self) -> None:
        self.info(None)
        self._thread.join(0.3)


_writers: list[_Writer] = []
_debugging = False


def debugging() -> bool:
    """Lets a caller skip the work of a line that would be dropped."""
    return _debugging


def debug(message: str, **fields: object) -> None:
    structlog.get_logger().debug(message, **{name: value for name, value in fields.items() if value != ""})


@atexit.register
def close() -> None:
    """Writes what is queued, unless the pipe is full."""
    while _writers:
        _writers.pop().close()


def _as_text(_: object, __: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    return {key: printable(value) if isinstance(value, str) else value for key, value in event.items()}


def configure(level: str, format: str) -> None:
    global _debugging
    _debugging = level == "debug"
    if not _writers:
        _writers.append(_Writer())
    (writer,) = _writers
    # aiohttp and asyncio log the bytes of a malformed request, and those may hold a password.
    logging.disable()
    renderer = (
        structlog.processors.JSONRenderer()
        if format == "json"
        else structlog.processors.LogfmtRenderer(key_order=["time", "level", "msg"])
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.EventRenamer("msg"),
            _as_text,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: writer,
    )
