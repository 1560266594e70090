"""The kernel's log, searched for the lines that the vendors' health rules name."""

from __future__ import annotations

import os
import re

from exporter.config.schema import Settings
from exporter.linux.files import Files
from exporter.model.health import LogLine
from exporter.model.rules import Logged
from exporter.model.snapshot import Snapshot
from exporter.sources.protocol import Result, Unavailable
from exporter.util.errors import describe
from exporter.util.text import printable

FIX = "It takes read access to /dev/kmsg, and on most systems CAP_SYSLOG. See docs/health.md."
# Documentation/ABI/testing/dev-kmsg: priority, number, microseconds, flags; text. A priority above 7 marks a
# line that a program wrote, and not the kernel.
RECORD = re.compile(r"^[0-7],\d{1,20},(\d{1,20}),[^;\n]*;(.*)", re.MULTILINE)
# A read gives one record. What a flood leaves unread is read at the next poll.
MAX_READS, READ_SIZE = 20_000, 1 << 16
MAX_LINES, LONGEST_TEXT = 1000, 200


class KernelLogSource:
    name = "kernel_log"
    least_timeout = 5.0

    def __init__(self, root: Files) -> None:
        self._path = root.path + "dev/kmsg"
        self._file: int | None = None
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._private: list[str] = []
        self._rest = b""
        # By pattern and address, oldest first.
        self._lines: dict[tuple[str, str], LogLine] = {}

    def read(self, snapshot: Snapshot, settings: Settings) -> Result:
        conditions = (c for vendor in snapshot.vendors.values() for rule in vendor.rules for c in rule.when)
        wanted = {text for c in conditions if isinstance(c, Logged) for text in (c.pattern, c.until) if text}
        self._private = [
            vendor.process_in_log for vendor in snapshot.vendors.values() if vendor.process_in_log
        ]
        if not wanted <= self._patterns.keys():
            # A vendor whose first device has just been found needs the lines that have gone by.
            self._patterns |= {text: re.compile(text) for text in wanted}
            self._close()
        try:
            self._follow()
        except OSError as error:
            self._close()
            raise Unavailable(f"{self._path}: {describe(error)}", FIX) from None
        return Result(log=tuple(self._lines.values()))

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        file, self._file, self._rest = self._file, None, b""
        if file is not None:
            os.close(file)

    def _follow(self) -> None:
        if self._file is None:
            self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        for _ in range(MAX_READS):
            try:
                data = os.read(self._file, READ_SIZE)
            except BlockingIOError:
                return
            except BrokenPipeError:
                # The kernel overwrote records before they were read. The next read gives the oldest that it has.
                continue
            if not data:
                return
            whole, _newline, self._rest = (self._rest[:READ_SIZE] + data).rpartition(b"\n")
            for microseconds, text in RECORD.findall(whole.decode(errors="replace")):
                self._search(text, int(microseconds) / 1e6)

    def _search(self, text: str, at: float) -> None:
        for pattern, compiled in self._patterns.items():
            if match := compiled.match(text):
                key = pattern, (match.groupdict().get("device") or "").lower()
                self._lines.pop(key, None)
                self._lines[key] = LogLine(*key, printable(self._without_process(text)[:LONGEST_TEXT]), at)
                if len(self._lines) > MAX_LINES:
                    del self._lines[next(iter(self._lines))]

    def _without_process(self, text: str) -> str:
        for pattern in self._private:
            text = re.sub(pattern, "", text)
        return text.strip()
