"""A program's handle on the helper process, which reads the devices for it.

The helper is a new interpreter, not a thread or a fork. So it does not wait for the program's GIL, shares no CUDA
context, signal handler or logging with it, and can be ended when a driver blocks it.
"""

from __future__ import annotations

import itertools
import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from exporter.config.flags import variable
from exporter.library.messages import Reply, Request, Start
from exporter.util import python
from exporter.util.errors import UserError

# How long a helper may take to end its own children and exit, before it is killed.
CLOSING_SECONDS = 3


class Helper:
    """For one thread at a time. Raises `UserError` for a bad setting, and `OSError` if the helper does not answer."""

    def __init__(self, start: Start) -> None:
        self._numbers = itertools.count()
        self._received = b""
        self._socket, theirs = socket.socketpair()
        level = start.flags.get("log.level") or os.environ.get(variable("log.level"), "")
        with theirs:
            self._process = subprocess.Popen(
                python.command("exporter.library.server"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=None if level.lower() == "debug" else subprocess.DEVNULL,
                # Out of the reach of Ctrl-C, and of a notebook's interrupt.
                start_new_session=True,
            )
        self._write(json.dumps(msgspec.structs.asdict(start)).encode())

    def send(self, request: Callable[[int], Request]) -> int:
        """Gives the request its number, which it returns."""
        self._write(msgspec.json.encode(request(number := next(self._numbers))))
        return number

    def reply(self, number: int, seconds: float) -> Reply:
        """Replies to earlier requests, which nobody waited for to the end, are passed over."""
        deadline = time.monotonic() + seconds
        while (reply := msgspec.json.decode(self._read_line(deadline), type=Reply)).number != number:
            pass
        if reply.bad_setting:
            raise UserError(reply.bad_setting)
        if reply.failure:
            raise ChildProcessError(f"the devices could not be read: {reply.failure}")
        return reply

    def close(self) -> None:
        """Returns when the helper has gone."""
        # A forked worker may have a copy of the socket, so closing ours would not be seen.
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)

    def disown(self) -> None:
        """For a forked copy of the program, which is not the helper's parent."""
        self._socket.close()
        self._process.returncode = 0

    def _write(self, message: bytes) -> None:
        # If the helper has gone, waiting for its reply finds that out.
        with suppress(OSError):
            self._socket.sendall(message + b"\n", socket.MSG_NOSIGNAL)

    def _read_line(self, deadline: float) -> bytes:
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while b"\n" not in self._received:
            if not readable.poll(1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError("the process that reads the devices did not answer in time")
            if not (data := self._socket.recv(1 << 16)):
                fix = f"to see why, set {variable('log.level')}=debug"
                raise ChildProcessError(f"the process that reads the devices has ended; {fix}")
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return line
