"""Follows one file of work meters."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from exporter.sources.work.meter import SIMULATOR_LINE, document_entries, simulator_entries
from exporter.sources.work.runs import NO_RUNS, Runs, TooManyRuns, add_up, pack, unpack
from exporter.util.errors import UserError, describe
from exporter.util.text import as_label

LARGEST_FILE = 256 << 20
LONGEST_LINE = 16 << 20
CHUNK = 64 << 10
# How much of what was read is compared, at each end, to tell a file that grew from one that was rewritten.
FINGERPRINT = 4096
_BOM = b"\xef\xbb\xbf"
# A log may begin with "[0] ", which is not a JSON list.
_JSON_START = re.compile(rb"\s*(\{|\[\s*[{\]])")
_SIMULATOR_LINE = re.compile(SIMULATOR_LINE.pattern.encode())
# In a log, a line of JSON without one of these keys is other output.
_METER_KEY = re.compile(rb'"\s*(flop|matmul_retired|tensix_inst|noc_txns|noc_bytes)\s*"', re.IGNORECASE)


class MeterFile:
    """`packed` holds the last good values, and `error` says what is wrong with the file now."""

    def __init__(self, path: str, name: str = "") -> None:
        """`name` is the file's name, if that is not the end of `path`."""
        self.path = path
        self.packed = NO_RUNS
        self.error: str | None = None
        stem, extension = os.path.splitext(os.path.basename(name or path))
        self._run = as_label(stem)
        self._only_json = extension.lower() in (".json", ".jsonl", ".ndjson")
        self._stamp: tuple[int, ...] | None = None
        self._unfinished = self._was_document = False
        self._log = _Log(self._run, self._only_json)

    @property
    def runs(self) -> Runs:
        return unpack(self.packed)

    def unread_bytes(self) -> int | None:
        """About how much `refresh` would read, or `None` if it has nothing to do."""
        try:
            status = os.stat(self.path)
        except OSError:
            return 0
        if _stamp(status) == self._stamp:
            return 0 if self._unfinished else None
        grew = self._stamp is not None and status.st_ino == self._stamp[0] and status.st_size > self._stamp[1]
        return status.st_size - self._log.offset if grew else status.st_size

    def refresh(self, *, settled: bool = False) -> None:
        """A log's last line, if it has no newline, counts once the file has `settled` or stopped changing."""
        try:
            status = os.stat(self.path)
            stamp = _stamp(status)
            if stamp == self._stamp and not self._unfinished:
                return
            settled |= stamp == self._stamp
            self._stamp, self._unfinished = stamp, False
            if status.st_size > LARGEST_FILE:
                raise UserError("larger than the limit of 256 MiB")
            with open(self.path, "rb") as file:
                self._read(file, settled)
        except UserError as error:
            self.error = str(error)
        except OSError as error:
            self.error, self._stamp = describe(error), None

    def refuse(self, reason: str, packed: bytes) -> None:
        """Goes back to earlier values, and frees what was read. It stays so until it changes or is `retried`."""
        self.error, self.packed, self._unfinished = reason, packed, False
        self._log = _Log(self._run, self._only_json)

    def retry(self) -> None:
        self._stamp = None

    def _read(self, file: BinaryIO, settled: bool) -> None:
        head = _chunk(file).removeprefix(_BOM)
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UserError("saved as UTF-16; save it as UTF-8")
        if self._only_json and not head.strip():
            raise UserError("is empty")
        if not self._log.continues_in(file):
            self._log = _Log(self._run, self._only_json)
        maybe_json = self._only_json or (_JSON_START.match(head) and b"TTSIM_" not in head)
        not_a_document = None
        if maybe_json and not self._log.has_runs and not _is_object(head.lstrip().partition(b"\n")[0]):
            runs: Runs = {}
            try:
                file.seek(0)
                add_up(runs, document_entries(file, self._run))
                self.packed, self.error, self._was_document = pack(runs), None, True
                return
            except UserError as error:
                # Unless it is a half-written document, it may be lines of which the first is long or bad.
                if self._was_document and (self._only_json or b"\n" not in head.strip()):
                    raise
                not_a_document = error
        packed, problem, self._unfinished = self._log.read(file, settled)
        if not_a_document and (
            packed == NO_RUNS or (self._log.is_part_of_a_list and not self._log.simulated)
        ):
            self._log = _Log(self._run, self._only_json)
            raise not_a_document
        # A rewritten file that has no good line yet keeps its last values.
        if packed != NO_RUNS or not (problem or self._unfinished):
            self.packed = packed
        self.error = problem


class _Log:
    """The lines of a file, as far as they have been read. A bad line costs only itself.

    A simulator's log may repeat its counts as JSON, so JSON lines count only in a file without its lines.
    """

    def __init__(self, run: str, only_json: bool) -> None:
        self.simulated = self.is_part_of_a_list = False
        self._run = run
        self._only_json = only_json
        self.offset = self._lines = 0
        self._fingerprint = hash(b"")
        self._packed = NO_RUNS
        self._problem: str | None = None

    @property
    def has_runs(self) -> bool:
        return self._packed != NO_RUNS

    def continues_in(self, file: BinaryIO) -> bool:
        return self._take_fingerprint(file) == self._fingerprint

    def read(self, file: BinaryIO, settled: bool) -> tuple[bytes, str | None, bool]:
        """The runs, what is wrong with the first bad line, and whether the last line was left for later."""
        file.seek(self.offset)
        runs, tail = unpack(self._packed), bytearray()
        # If this read fails halfway, the next starts again.
        self._fingerprint = 0
        while chunk := _chunk(file):
            lines, newline, rest = chunk.rpartition(b"\n")
            if newline:
                tail += lines
                self.offset += len(tail) + 1
                self._add(runs, tail)
                tail.clear()
            tail += rest
            if len(tail) > LONGEST_LINE:
                raise UserError("has a line longer than the limit of 16 MiB")
        self._packed, self._fingerprint = pack(runs), self._take_fingerprint(file)
        # A line of JSON shows by itself whether it is whole.
        if tail.strip() and (settled or self._only_json or (not self.simulated and _is_object(tail))):
            kept = self._lines, self._problem, self.simulated
            self._add(runs, tail)
            problem = self._problem
            self._lines, self._problem, self.simulated = kept
            return pack(runs), problem, False
        return self._packed, self._problem, bool(tail.strip())

    def _add(self, runs: Runs, text: bytearray) -> None:
        for number, line in self._candidates(bytes(text)):
            try:
                if not self._only_json and _SIMULATOR_LINE.search(line):
                    if not self.simulated:
                        self.simulated, self._problem = True, None
                        runs.clear()
                    add_up(runs, simulator_entries(line.decode(errors="replace"), self._run))
                elif not self.simulated and (self._only_json or _JSON_START.match(line)):
                    self.is_part_of_a_list |= line.rstrip().endswith(b"},")
                    of_line: Runs = {}
                    add_up(of_line, document_entries(io.BytesIO(line), self._run))
                    add_up(runs, of_line.items())
            except TooManyRuns:
                raise
            except UserError as error:
                self._problem = self._problem or f"line {number}: {error}"
        self._lines += text.count(b"\n") + 1

    def _candidates(self, text: bytes) -> Iterator[tuple[int, bytes]]:
        """The lines that may hold a meter, with their numbers. Most of a log is other output."""
        if self._only_json or b"TTSIM_" in text or _METER_KEY.search(text):
            for number, line in enumerate(text.split(b"\n"), self._lines + 1):
                if (self._only_json and line.strip()) or b"TTSIM_" in line or _METER_KEY.search(line):
                    yield number, line.removeprefix(_BOM)

    def _take_fingerprint(self, file: BinaryIO) -> int:
        size = min(FINGERPRINT, self.offset)
        return hash(os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, self.offset - size))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _chunk(file: BinaryIO) -> bytes:
    """A progress bar ends its lines with a carriage return. Offsets stay as they are."""
    return file.read(CHUNK).replace(b"\r\n", b" \n").replace(b"\r", b"\n")


def _is_object(line: bytes | bytearray) -> bool:
    try:
        return len(line) <= CHUNK and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
