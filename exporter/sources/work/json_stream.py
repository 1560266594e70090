"""Reads a JSON document a piece at a time.

A ledger may have 256 MiB. Parsed whole, it would take seven times that in memory, and would stop every other
thread for seconds.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Container, Iterator
from typing import Any, BinaryIO

from exporter.util.errors import UserError

# A value of up to this many characters is parsed in one call.
WINDOW = 64 << 10
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_BODY = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_DECODER = json.JSONDecoder()


class JsonStream:
    """Raises `UserError` for bad syntax. Of a value that is larger than the window, `value` keeps only a part."""

    def __init__(self, file: BinaryIO) -> None:
        self._text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline="")
        self._buffer = ""
        self._at = self._passed = 0
        self._ended = False

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            self._skip(_SPACE)
            if self._ended or len(self._buffer) - self._at >= WINDOW:
                return self._buffer[self._at : self._at + 1]
            self._read_more()

    def items(self) -> Iterator[None]:
        """Enters a list. The caller reads one value at each step."""
        return self._steps("[", "]")

    def keys(self) -> Iterator[str]:
        """Enters an object. The caller reads the value of each key."""
        for _ in self._steps("{", "}"):
            if self.peek() != '"':
                raise self._error("expected a key in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def value(self, wanted: Container[str] = ()) -> Any:
        """A large object keeps its `wanted` keys, a large string its start, and a large list nothing."""
        first = self.peek()
        try:
            value, self._at = _DECODER.raw_decode(self._buffer, self._at)
        except ValueError as error:
            if self._ended or first not in '{["':
                self._at = getattr(error, "pos", self._at)
                raise self._error(getattr(error, "msg", "a number is too long")) from None
        else:
            return value
        if first == "{":
            members = ((key, self.value(wanted)) for key in self.keys())
            return {key.strip().lower(): member for key, member in members if key.strip().lower() in wanted}
        if first == "[":
            for _ in self.items():
                self.value()
            return []
        return self._long_string()

    def finish(self) -> None:
        if self.peek():
            raise self._error("more follows the document")

    def detach(self) -> None:
        """Leaves the file open."""
        self._text.detach()

    def _long_string(self) -> str:
        self._at += 1
        start = self._buffer[self._at : self._at + 1000]
        while True:
            self._skip(_STRING_BODY)
            if self._ended or self._buffer.startswith('"', self._at):
                self._expect('"')
                return start
            self._read_more()

    def _steps(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f"expected {character!r}")
        self._at += 1

    def _skip(self, pattern: re.Pattern[str]) -> None:
        if match := pattern.match(self._buffer, self._at):
            self._at = match.end()

    def _read_more(self) -> None:
        more = self._text.read(WINDOW)
        self._passed += self._at
        self._buffer, self._at, self._ended = self._buffer[self._at :] + more, 0, not more

    def _error(self, problem: str) -> UserError:
        return UserError(f"not JSON: {problem} (character {self._passed + self._at})")
