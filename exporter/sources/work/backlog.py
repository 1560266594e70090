"""Reads the files that would take too long for a poll, so that the other meters stay fresh meanwhile."""

from __future__ import annotations

import threading
from collections import deque

from exporter.model.outcome import attempt
from exporter.sources.work.file import MeterFile
from exporter.util.threads import start_thread


class Backlog:
    """Has a thread only while files wait. Nobody else may touch a file that is in it."""

    def __init__(self) -> None:
        self._queue: deque[MeterFile] = deque()
        self._waiting: set[MeterFile] = set()
        self._thread: threading.Thread | None = None

    def __contains__(self, file: MeterFile) -> bool:
        return file in self._waiting

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def extend(self, files: list[MeterFile]) -> None:
        """Call it at every poll, also with no files: it starts the thread if that is needed."""
        self._waiting.update(files)
        self._queue += files
        if self._queue and not (self._thread and self._thread.is_alive()):
            self._thread = start_thread(self._read, "work")

    def _read(self) -> None:
        while self._queue:
            file = self._queue.popleft()
            if failure := attempt(file.refresh).failure:
                file.error = failure.message
            self._waiting.discard(file)
