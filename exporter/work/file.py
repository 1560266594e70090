"""Follows one file of work meters."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from exporter.errors import UserError
from exporter.model.problems import describe
from exporter.roofline.model import parse_json
from exporter.text import as_label
from exporter.work.meter import Entry, Runs, add_up, json_entries, simulator_entries

LARGEST_FILE = 256 << 20
CHUNK = 1 << 20
# How much of what was read is compared, at each end, to tell a file that grew from one that was rewritten.
FINGERPRINT = 4096
_BOM = b"\xef\xbb\xbf"
# A log may begin with "[0] ", which is not a JSON list.
_JSON_START = re.compile(rb"\s*(\{|\[\s*[{\]])")


class MeterFile:
    """`runs` holds the last good values, and `error` says what is wrong with the file now."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.runs: Runs = {}
        self.error: str | None = None
        self._run = as_label(os.path.splitext(os.path.basename(path))[0])
        self._stamp: tuple[int, ...] | None = None
        self._unfinished = False
        self._restart()

    def refresh(self, *, settled: bool = False) -> None:
        """A log's last line, if it has no newline, counts once the file has `settled` or stopped changing."""
        try:
            status = os.stat(self.path)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stamp == self._stamp and not self._unfinished:
                return
            settled |= stamp == self._stamp
            self._stamp, self._unfinished = stamp, False
            if status.st_size > LARGEST_FILE:
                raise UserError("larger than the limit of 256 MiB")
            with open(self.path, "rb") as file:
                self.runs = self._read(file, settled)
            self.error = None
        except UserError as error:
            self.error = str(error)
        except OSError as error:
            self.error, self._stamp = describe(error), None

    def _restart(self) -> None:
        self._offset = self._lines = 0
        self._seen = b""
        self._complete: Runs = {}

    def _read(self, file: BinaryIO, settled: bool) -> Runs:
        if self._fingerprint(file) != self._seen:
            self._restart()
        file.seek(0)
        head = _chunk(file).removeprefix(_BOM)
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UserError("saved as UTF-16; save it as UTF-8")
        is_json = self.path.lower().endswith((".json", ".jsonl", ".ndjson"))
        if is_json and not head.strip():
            raise UserError("is empty")
        first_line = head.lstrip().partition(b"\n")[0]
        if _is_json_line(first_line) and (is_json or b"TTSIM_" not in head):
            return self._follow(file, as_json=True, settled=True)
        if is_json or (_JSON_START.match(head) and b"TTSIM_" not in head):
            self._restart()
            file.seek(0)
            runs: Runs = {}
            add_up(runs, json_entries(parse_json(file.read(LARGEST_FILE)), self._run))
            return runs
        return self._follow(file, as_json=False, settled=settled)

    def _follow(self, file: BinaryIO, *, as_json: bool, settled: bool) -> Runs:
        file.seek(self._offset)
        tail = b""
        while chunk := _chunk(file):
            lines, newline, tail = (tail + chunk).rpartition(b"\n")
            if len(tail) > 16 * CHUNK:
                raise UserError("has a line longer than the limit of 16 MiB")
            if newline:
                self._complete = self._with(lines, as_json)
                self._offset += len(lines) + 1
                self._lines += lines.count(b"\n") + 1
                self._seen = self._fingerprint(file)
        self._unfinished = bool(tail) and not settled
        if self._unfinished and not self._complete:
            return self.runs
        return self._with(tail, as_json) if settled else self._complete

    def _with(self, data: bytes, as_json: bool) -> Runs:
        """The complete lines' runs plus those in `data`. Changes nothing, so a bad line loses nothing."""
        runs = {run: counts.copy() for run, counts in self._complete.items()}
        text = data.decode("utf-8-sig", errors="replace")
        add_up(runs, self._json_lines(text) if as_json else simulator_entries(text, self._run))
        return runs

    def _json_lines(self, text: str) -> Iterator[Entry]:
        for number, line in enumerate(text.split("\n"), self._lines + 1):
            try:
                if line.strip():
                    yield from json_entries(parse_json(line), self._run)
            except UserError as error:
                raise UserError(f"line {number}: {error}") from None

    def _fingerprint(self, file: BinaryIO) -> bytes:
        size = min(FINGERPRINT, self._offset)
        return os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, self._offset - size)


def _chunk(file: BinaryIO) -> bytes:
    """A progress bar ends its lines with a carriage return. Offsets stay as they are."""
    return file.read(CHUNK).replace(b"\r\n", b" \n").replace(b"\r", b"\n")


def _is_json_line(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
