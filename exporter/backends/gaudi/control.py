"""The info ioctl of `habanalabs_accel.h`, on a card's control node. Any number of processes may use that node."""

from __future__ import annotations

import errno
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from exporter.linux.files import Files, Node
from exporter.model.problems import report
from exporter.model.retry import DAILY, Retry
from exporter.util.errors import describe

# _IOWR('d', DRM_COMMAND_BASE + HL_IOCTL_INFO, struct hl_info_args)
REQUEST = 0xC0186440
ARGUMENTS = struct.Struct("=QII8x")
FIX = "Let the exporter open the card's control node; see docs/installing.md."


class Question(NamedTuple):
    """An `HL_INFO_` number, and the start of its answer. The driver copies no more than there is room for."""

    name: str
    number: int
    answer: str


MEMORY_SIZE = Question("the memory's size", 0, "=16xQ")
FREE_MEMORY = Question("free memory", 2, "=Q")
UTILIZATION = Question("utilization", 6, "=I")
# KB/s received and sent, and replays.
PCIE = Question("PCIe counters", 12, "=3Q")
THROTTLE_BITS = Question("throttling", 13, "=I")
MILLIWATTS = Question("power", 17, "=Q")
PENDING_ROWS = Question("pending memory rows", 22, "=I")
# Old firmware lacks these, and the driver logs an error each time that it is asked.
OPTIONAL = (PCIE, PENDING_ROWS)


class Control:
    def __init__(self, root: Files, path: str) -> None:
        self._root, self._path = root, path
        self._node: Node | None = None
        self._unanswered = set(OPTIONAL)
        self._unsupported: set[Question] = set()
        self._retry = Retry(DAILY)

    def retry_refused(self) -> None:
        """Call it in each thorough poll."""
        if self._unsupported and self._retry.is_due():
            self._unsupported.clear()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep this short: when a card is removed, the driver kills every process that has the node open."""
        try:
            self._node = self._root.open_node(self._path.lstrip("/"))
        except OSError as error:
            message = f"utilization, memory and power cannot be read: {describe(error)}"
            report(self._path, message, FIX, denied=error.errno == errno.EACCES)
        try:
            yield
        finally:
            node, self._node = self._node, None
            if node:
                node.close()

    def ask(self, question: Question) -> tuple[int, ...]:
        """Gives nothing where the card has no answer."""
        if self._node is None or question in self._unsupported:
            return ()
        answer = array("B", bytes(struct.calcsize(question.answer)))
        try:
            arguments = ARGUMENTS.pack(answer.buffer_info()[0], len(answer), question.number)
            self._node.ioctl(REQUEST, bytearray(arguments))
        except OSError as error:
            # EBUSY: a reset has just begun.
            if error.errno != errno.EBUSY and question in self._unanswered:
                self._unsupported.add(question)
            elif error.errno != errno.EBUSY:
                report(f"{self._path}: {question.name}", describe(error))
            return ()
        self._unanswered.discard(question)
        return struct.unpack(question.answer, answer)

    def number(self, question: Question) -> int | None:
        return next(iter(self.ask(question)), None)
