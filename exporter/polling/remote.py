"""The parent's end of one device's socket."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from exporter.model.device import Device, DeviceError, Resting
from exporter.model.metric import BY_NAME, Reading, Series
from exporter.model.problems import report
from exporter.polling import wire
from exporter.polling.process import Child

if TYPE_CHECKING:
    from exporter.polling.isolation import Supervisor


class RemoteReader:
    """A reader that lives in a child process."""

    def __init__(self, supervisor: Supervisor, found: Device) -> None:
        self.found = self.device = found
        self.child: Child | None = None
        self.asked_at: float | None = None
        self.deadline = 0.0
        self.opening: wire.Reply | None = None
        self._supervisor = supervisor
        self._series: list[Series] = []
        self._increments: list[bool] = []
        self._channel: socket.socket | None = None

    def read(self) -> Iterator[Reading]:
        reply, self.opening = self.opening, None
        # Opening may have failed, or have taken a trial reading whose increments must not be lost.
        if not (reply and (reply.failure or reply.values)):
            reply = self._supervisor.exchange(self, read=True)
        for problem in reply.problems:
            report(problem.place, problem.message, problem.fix, denied=problem.denied)
        yield from map(Reading, self._series, reply.values, self._increments)
        if reply.failure:
            raise DeviceError(*reply.failure)
        if reply.resting:
            raise Resting

    def close(self) -> None:
        self.detach()
        self._supervisor.release(self)

    def attach(self, child: Child) -> None:
        self.detach()
        self.child, self._channel = child, child.channel()

    def detach(self) -> None:
        channel, self._channel, self.child = self._channel, None, None
        if channel:
            channel.close()

    def interrupt(self) -> None:
        """Wakes the thread that waits for this reader's reply."""
        if channel := self._channel:
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)

    def send(self, request: Device | None, timeout: float) -> None:
        """A device asks the child to open it; `None` asks for readings."""
        assert self._channel
        now = time.monotonic()
        self.deadline, self.asked_at = now + timeout, now
        wire.send(self._channel, request)

    def receive(self, timeout: float) -> wire.Reply:
        assert self._channel
        self._channel.settimeout(timeout)
        reply: wire.Reply = wire.receive(self._channel, wire.Reply)
        self.device = reply.device or self.device
        if reply.layout is not None:
            self._series = [
                BY_NAME[name].series(*labels, partition=part) for name, labels, part, _ in reply.layout
            ]
            self._increments = [row[-1] for row in reply.layout]
        return reply
