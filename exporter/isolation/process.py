"""The main process's handle on one child process, and on its sockets."""

from __future__ import annotations

import errno
import queue
import signal
import socket
import struct
import subprocess
import threading
from contextlib import suppress
from typing import IO

from exporter.isolation import wire
from exporter.linux.recording import Seen
from exporter.util import logs, python
from exporter.util.threads import start_thread
from exporter.util.timing import CHECK_SECONDS, Stopwatch

LONGEST_OUTPUT_LINE = 2000


class ChildFailed(Exception):
    """The child ended, was ended, or did not answer in time."""

    def __init__(self, *, hung: bool) -> None:
        self.hung = hung


class Child:
    def __init__(self, backend: str, seen: Seen | None = None) -> None:
        """What the child says that it has read is added to `seen`."""
        self.seen = seen
        self.killed = False
        self._backend = backend
        self._channels: set[Channel] = set()
        self._lock = threading.Lock()
        ours, theirs = socket.socketpair()
        started: queue.SimpleQueue[subprocess.Popen[bytes] | OSError] = queue.SimpleQueue()
        with theirs:
            watcher = start_thread(lambda: self._run(theirs, started), "child")
            process = (
                started.get()
                if watcher
                else OSError(errno.EAGAIN, "no thread can be started for the reader process")
            )
        if isinstance(process, OSError):
            ours.close()
            raise process
        self._process = process
        self.control = Channel(self, ours)

    def _run(
        self, theirs: socket.socket, started: queue.SimpleQueue[subprocess.Popen[bytes] | OSError]
    ) -> None:
        # The kernel kills the child when the thread that started it ends, so this one stays until it is gone.
        try:
            process = subprocess.Popen(
                python.command("exporter.isolation.child", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            started.put(error)
            return
        started.put(process)
        with process:
            if process.stdout:
                self._log(process.stdout)

    def _log(self, output: IO[bytes]) -> None:
        while line := output.readline(LONGEST_OUTPUT_LINE):
            if logs.debugging():
                text = line.decode(errors="replace").rstrip()
                logs.debug("the child process printed", backend=self._backend, text=text)

    def connect(self) -> Channel:
        """A new socket, which a thread of its own serves in the child."""
        ours, theirs = socket.socketpair()
        # If the child has gone, the first request on the socket finds that out.
        with theirs, self._lock, suppress(OSError):
            socket.send_fds(self.control.socket, [b"+"], [theirs.fileno()], socket.MSG_NOSIGNAL)
        channel = Channel(self, ours)
        with self._lock:
            self._channels.add(channel)
        return channel

    def disconnect(self, channel: Channel) -> None:
        with self._lock:
            self._channels.discard(channel)
            channel.socket.close()

    def waiting(self) -> list[Channel]:
        """The devices' channels on which a request is out, oldest request first."""
        with self._lock:
            timed = [(watch.seconds, channel) for channel in self._channels if (watch := channel.stopwatch)]
        return [channel for _, channel in sorted(timed, key=lambda pair: -pair[0])]

    def kill(self) -> None:
        """Also wakes the threads that wait for its answers, since a child stuck in the kernel does not die."""
        with self._lock:
            self.killed = True
            self._process.kill()
            for channel in (self.control, *self._channels):
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
            self.control.socket.close()

    def ended(self, within: float = 0) -> bool:
        if within:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(within)
        return self._process.poll() is not None

    def how_it_ended(self) -> str:
        code = self._process.returncode if self.ended(0.5) else None
        if code is None:
            return "closed its connection"
        return (
            f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )


class Channel:
    """One socket to a child. `stopwatch` runs while a request is out."""

    def __init__(self, child: Child, connection: socket.socket) -> None:
        self.child = child
        self.socket = connection
        self.stopwatch: Stopwatch | None = None
        self._timeout = 0.0
        # The kernel's timeout, as a `struct timeval`. Python's own costs one more system call each time.
        connection.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, round(CHECK_SECONDS * 1e6))
        )

    def ask(self, request: object, timeout: float) -> wire.Reply:
        """Raises `ChildFailed`, and then leaves the stopwatch running."""
        self._timeout, self.stopwatch = timeout, Stopwatch()
        try:
            wire.send(self.socket, request)
            reply: wire.Reply = wire.receive(self.socket, wire.Reply, self._check_deadline)
        except (EOFError, OSError) as error:
            raise ChildFailed(hung=isinstance(error, TimeoutError)) from None
        self.stopwatch = None
        if reply.seen and self.child.seen:
            self.child.seen.update(reply.seen)
        return reply

    @property
    def overdue(self) -> bool:
        stopwatch = self.stopwatch
        return stopwatch is not None and stopwatch.seconds >= self._timeout

    def _check_deadline(self) -> None:
        if self.stopwatch:
            self.stopwatch.advance()
        # This request may be waiting for a lock that an older one, with a longer timeout, holds.
        if self.overdue and all(oldest.overdue for oldest in self.child.waiting()[:1]):
            raise TimeoutError
