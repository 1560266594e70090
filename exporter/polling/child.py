"""The program that a supervised child process runs: one backend, and one thread per device."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from exporter.backends.protocol import Backend
from exporter.linux.files import Files
from exporter.model import problems
from exporter.model.device import Device, Resting, as_device_error
from exporter.model.metric import Series
from exporter.polling import wire

PR_SET_PDEATHSIG = 1


def main() -> None:
    # This reaches a child that is stopped or stuck, which the closing socket would not.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    control = socket.socket(fileno=int(sys.argv[1]))
    with suppress(EOFError, OSError):
        setup = wire.receive(control, wire.Setup)
        with _replying(control):
            backend = setup.spec.build(Files(setup.root))
            getattr(backend, "start", lambda: None)()
        while fds := socket.recv_fds(control, 1, 1)[1]:
            threading.Thread(target=_serve, args=(backend, socket.socket(fileno=fds[0])), daemon=True).start()
    # A vendor's library may hang in its own clean-up.
    os._exit(0)


def _serve(backend: Backend, channel: socket.socket) -> None:
    reader = None
    with channel, suppress(EOFError, OSError):
        found = wire.receive(channel, Device)
        with _replying(channel) as reply:
            reader = backend.open(found)
            reply.device = reader.device
        device = reply.device
        layout: list[tuple[Series, bool]] | None = None
        while reader and channel.recv(1):
            with _replying(channel) as reply:
                rows = []
                try:
                    for reading in reader.read():
                        if reading.value is not None:
                            rows.append((reading.series, reading.increment))
                            reply.values.append(reading.value + 0)
                finally:
                    if rows != layout:
                        layout = rows
                        reply.layout = [(s.metric.name, s.labels, s.partition, step) for s, step in rows]
                if reader.device != device:
                    reply.device = device = reader.device
    if close := getattr(reader, "close", None):
        with suppress(Exception):
            close()


@contextmanager
def _replying(channel: socket.socket) -> Iterator[wire.Reply]:
    reply = wire.Reply()
    with problems.collect() as found:
        try:
            yield reply
        except Resting:
            reply.resting = True
        except Exception as error:
            failure = as_device_error(error)
            reply.failure = failure.state, failure.message, failure.fix
    reply.problems = list(found.values())
    wire.send(channel, reply)
