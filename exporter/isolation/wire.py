"""The messages between the main process and a child, and how they travel over a socket."""

from __future__ import annotations

import socket
import struct
from typing import TypeVar

from msgspec import Struct

from exporter.backends.registry import BackendSpec
from exporter.model import codec
from exporter.model.device import Device
from exporter.model.metric import Series
from exporter.model.outcome import Failure
from exporter.model.problems import Problem

T = TypeVar("T")
_LENGTH = struct.Struct("=I")


class Setup(Struct):
    """The first message on the control socket. Each later one passes the socket of one device."""

    spec: BackendSpec
    root: str


class Reply(Struct):
    """The answer to a `Setup`, to a `Device` to open, or to the number of a poll to read.

    `layout` gives the series of each value, and whether the value is an increment. It and `device` are sent
    only when they have changed.
    """

    values: list[int | float] = []
    layout: list[tuple[Series, bool]] | None = None
    problems: tuple[Problem, ...] = ()
    device: Device | None = None
    failure: Failure | None = None
    resting: bool = False


def send(channel: socket.socket, message: object) -> None:
    data = codec.encode(message)
    channel.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket, kind: type[T]) -> T:
    """Raises `EOFError` when the other process has gone."""
    (length,) = _LENGTH.unpack(_exactly(channel, _LENGTH.size))
    return codec.decode(_exactly(channel, length), kind)


def _exactly(channel: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := channel.recv(count - len(data))):
            raise EOFError
        data += more
    return data
