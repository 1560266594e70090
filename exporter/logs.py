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

from exporter.text import printable

LONGEST_BACKLOG = 1000


class _Sink:
    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(LONGEST_BACKLOG)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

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
        self._writer.join(0.3)


_sinks: list[_Sink] = []


@atexit.register
def close() -> None:
    """Writes what is queued, unless the pipe is full."""
    while _sinks:
        _sinks.pop().close()


def _as_text(_: object, __: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    return {key: printable(value) if isinstance(value, str) else value for key, value in event.items()}


def configure(level: str, format: str) -> None:
    if not _sinks:
        _sinks.append(_Sink())
    (sink,) = _sinks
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
        logger_factory=lambda *_: sink,
    )
