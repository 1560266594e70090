"""What the poller and a child process say to each other, over one socket per device."""

from __future__ import annotations

import socket
from typing import Any

import msgspec
from msgspec import Struct

from exporter.backends.registry import BackendSpec
from exporter.model.device import Device, State
from exporter.model.problems import Problem

# The sockets keep message boundaries. The kernel's default send buffer holds this much.
LARGEST_MESSAGE = 200_000


class Setup(Struct):
    spec: BackendSpec
    root: str


class Reply(Struct):
    """`device`, and the `layout` that says what the `values` are, are sent only when they have changed.

    A row of the layout is a metric's name, labels and partition, and whether the value is an increment.
    """

    values: list[float | int] = []
    layout: list[tuple[str, tuple[str, ...], str, bool]] | None = None
    problems: list[Problem] = []
    device: Device | None = None
    failure: tuple[State, str, str] | None = None
    resting: bool = False


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: object) -> None:
    channel.send(msgspec.msgpack.encode(message), socket.MSG_NOSIGNAL)


def receive(channel: socket.socket, kind: Any) -> Any:
    """Raises `EOFError` when the other process has gone."""
    data = channel.recv(LARGEST_MESSAGE)
    if not data:
        raise EOFError
    return msgspec.msgpack.decode(data, type=kind)
