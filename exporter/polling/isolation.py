"""Runs a backend's readers in a child process, so that a vendor's library cannot take the exporter down.

All healthy devices share one child. When it hangs or dies, the device whose call was out longest takes
the blame, and the others carry on in a new child. A device that failed is tried again, with backoff, in
a second child of its own; when that works, this fresh child becomes the shared one. So at most two run.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from exporter.backends.protocol import Backend
from exporter.backends.registry import BackendSpec
from exporter.linux.files import Files
from exporter.model.device import Device, DeviceError, State
from exporter.polling import wire
from exporter.polling.backoff import Backoff
from exporter.polling.process import Child
from exporter.polling.remote import RemoteReader

# Loading a library and attaching to a device take seconds where a reading takes milliseconds.
OPENING_TIMEOUTS = 10
_HUNG = "a call into the vendor's library has not returned"
_FIX = "Look in dmesg; the device may need a reset."


class _Bystander(Exception):
    """The child went away because of another device."""


class _Record:
    """The latest failure of a device, or of starting a child, and when it may be tried again."""

    def __init__(self) -> None:
        self.error: DeviceError | None = None
        self.corpse: Child | None = None
        self._backoff = Backoff()

    def note(self, error: DeviceError, corpse: Child | None = None) -> DeviceError:
        self.error, self.corpse = error, corpse
        self._backoff.failed()
        return error

    def check(self) -> None:
        # Another child would only get stuck beside one that cannot die.
        if self.error and not (self._backoff.due and (self.corpse is None or self.corpse.gone())):
            raise DeviceError(self.error.state, self.error.message, self.error.fix)


class Supervisor:
    """Stands in for a backend that has `isolated = True`. Discovery stays in this process."""

    supervised = True

    def __init__(self, backend: Backend, spec: BackendSpec, root: Files, timeout: float) -> None:
        self.started = 0
        self._backend = backend
        self._setup = wire.Setup(spec, root.path)
        self._timeout = timeout
        self._shared: Child | None = None
        self._children: list[Child] = []
        self._readers: set[RemoteReader] = set()
        self._starting = _Record()
        self._records: defaultdict[str, _Record] = defaultdict(_Record)
        self._closed = False
        self._lock = threading.RLock()
        self._start_lock = threading.Lock()
        self._trial_lock = threading.Lock()

    @property
    def restarts(self) -> int:
        return max(self.started - 1, 0)

    def discover(self) -> Iterable[Device]:
        return self._backend.discover()

    def open(self, device: Device) -> RemoteReader:
        # What the parent can tell by itself, such as a missing driver, starts no child.
        getattr(self._backend, "check", lambda _: None)(device)
        reader = RemoteReader(self, device)
        with self._lock:
            self._readers.add(reader)
        try:
            reader.opening = self.exchange(reader, read=False)
            # What is known of the device from earlier must not give way to the little that discovery knows.
            if reader.opening.failure and reader.device is device:
                raise DeviceError(*reader.opening.failure)
        except BaseException:
            reader.close()
            raise
        return reader

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children:
                self._kill(child)

    def release(self, reader: RemoteReader) -> None:
        """A child with nothing to read would only keep the driver from being unloaded."""
        with self._lock:
            self._readers.discard(reader)
            if self._shared and not self._readers:
                self._kill(self._shared)

    def exchange(self, reader: RemoteReader, *, read: bool) -> wire.Reply:
        record = self._records[reader.found.id]
        while True:
            record.check()
            with suppress(_Bystander):
                if record.error:
                    return self._trial(reader, record)
                return self._call(reader, self._shared_child(), record, read=read)

    def _trial(self, reader: RemoteReader, record: _Record) -> wire.Reply:
        with self._trial_lock:
            child = self._start()
            try:
                reply = self._call(reader, child, record, read=True)
            except BaseException:
                self._kill(child)
                raise
            if _failed(reply):
                self._kill(child)
                return reply
            with self._start_lock, self._lock:
                if self._shared:
                    self._kill(self._shared)
                self._shared, record.error = child, None
            return reply

    def _shared_child(self) -> Child:
        with self._start_lock:
            if self._shared and not self._shared.killed and self._shared.gone():
                self._starting.note(DeviceError(State.ERROR, f"the reader process {self._shared.ending()}"))
                self._kill(self._shared)
            if self._shared is None or self._shared.killed:
                self._shared = self._start()
            return self._shared

    def _start(self) -> Child:
        with self._lock:
            if self._closed:
                raise DeviceError(State.ERROR, "the backend is stopping")
            self._starting.check()
            child = Child()
            self._children = [other for other in self._children if not other.killed] + [child]
            self.started += 1
        try:
            child.control.settimeout(OPENING_TIMEOUTS * self._timeout)
            wire.send(child.control, self._setup)
            failure = wire.receive(child.control, wire.Reply).failure
            if failure is None:
                return child
            error = DeviceError(*failure)
        except TimeoutError:
            error = DeviceError(State.HUNG, _HUNG, _FIX)
        except (EOFError, OSError):
            error = DeviceError(State.ERROR, f"the reader process {child.ending()}")
        self._kill(child)
        raise self._starting.note(error, child)

    def _call(self, reader: RemoteReader, child: Child, record: _Record, *, read: bool) -> wire.Reply:
        try:
            reply = wire.Reply()
            if reader.child is not child:
                with self._lock:
                    reader.attach(child)
                reply = self._ask(reader, reader.found, OPENING_TIMEOUTS * self._timeout)
                if reply.failure:
                    reader.detach()
            if read and not reply.failure:
                reply = self._ask(reader, None, self._timeout)
        except (EOFError, OSError) as error:
            raise self._blame(reader, child, hung=isinstance(error, TimeoutError)) from None
        finally:
            reader.asked_at = None
        if reply.failure and _failed(reply):
            record.note(DeviceError(*reply.failure))
        return reply

    def _ask(self, reader: RemoteReader, request: Device | None, timeout: float) -> wire.Reply:
        reader.send(request, timeout)
        while True:
            try:
                return reader.receive(timeout)
            except TimeoutError:
                # This call may be queued behind an older one that is allowed longer.
                with self._lock:
                    if time.monotonic() >= self._oldest(reader).deadline:
                        raise

    def _oldest(self, reader: RemoteReader) -> RemoteReader:
        waiting = [other for other in self._readers if other.child is reader.child and other.asked_at]
        return min(waiting, key=lambda other: other.asked_at or math.inf, default=reader)

    def _blame(self, reader: RemoteReader, child: Child, *, hung: bool) -> _Bystander:
        """One stuck call can hold a lock that the others wait for, so only the oldest is at fault."""
        with self._lock:
            if not child.killed:
                culprit = self._oldest(reader)
                if hung:
                    error = DeviceError(State.HUNG, _HUNG, _FIX)
                else:
                    error = DeviceError(State.ERROR, f"the reader process {child.ending()}", _FIX)
                self._records[culprit.found.id].note(error, child)
                self._kill(child)
            reader.detach()
        return _Bystander()

    def _kill(self, child: Child) -> None:
        with self._lock:
            child.kill()
            for reader in self._readers:
                if reader.child is child:
                    reader.interrupt()


def _failed(reply: wire.Reply) -> bool:
    return reply.failure is not None and not reply.failure[0].up
