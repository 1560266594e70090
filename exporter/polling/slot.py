"""One device in the poller's care: its reader, its deadline, its state and its totals."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from exporter.backends.protocol import Backend, Reader
from exporter.model import problems
from exporter.model.device import NODE, Device, DeviceError, Resting, State, as_device_error
from exporter.model.metric import Reading, Values
from exporter.model.problems import Problem
from exporter.model.snapshot import FRESH_INTERVALS, DeviceView, lasting
from exporter.polling.totals import Totals
from exporter.polling.workers import Job

HUNG = DeviceError(
    State.HUNG, "a call to the driver has not returned", "Look in dmesg; the device may need a reset."
)
LOST = DeviceError(
    State.LOST, "it is no longer on the bus", "Look in dmesg, then check the card's seating and power."
)


class Rules(Struct, frozen=True):
    """What the configuration says about reading. Some of a device's names are known only once it is open."""

    interval: float
    timeout: float
    excluded: Callable[[Device], bool] = lambda _: False
    included: Callable[[Device], bool] = lambda _: True

    def wants(self, device: Device) -> bool:
        return device is NODE or (self.included(device) and not self.excluded(device))


class Slot:
    def __init__(self, backend_name: str, backend: Backend, found: Device, rules: Rules) -> None:
        self.read_job = Job(self._read)
        self.tick_job = Job(self._tick)
        self.device = found
        self.present = True
        self.duration = 0.0
        self._backend_name = backend_name
        self._lock = threading.Lock()
        self._totals = Totals()
        self._events: Values = {}
        self._reader: Reader | None = None
        self._opened_as: tuple[Backend, Device] | None = None
        self._outcome: DeviceView | None = None
        self.assign(backend, found, rules)

    def assign(self, backend: Backend, found: Device, rules: Rules) -> None:
        self._backend, self._found, self._rules = backend, found, rules
        self.present = True
        # A supervised backend enforces deadlines itself, and knows which device is to blame.
        timeout = math.inf if getattr(backend, "supervised", False) else rules.timeout
        self.read_job.timeout = self.tick_job.timeout = timeout

    @property
    def tick_interval(self) -> float | None:
        return getattr(self._reader, "tick_interval", None) if self.present else None

    def needs_reading(self, now: float) -> bool:
        if self.tick_job.overdue(now):
            return False
        if not self.present or self._rules.excluded(self.device):
            return self._reader is not None
        return self._rules.wants(self.device) or self._opened_as != (self._backend, self._found)

    def pending(self, now: float) -> bool:
        return self._outcome is None and self._rules.wants(self.device) and not self.read_job.overdue(now)

    def view(self, now: float) -> DeviceView | None:
        """`None` for a device that is filtered out, or whose first reading is still on its way."""
        outcome = self._outcome
        if not self._rules.wants(self.device):
            return None
        if not self.present:
            return self._failed(LOST, now)
        if self.read_job.overdue(now) or self.tick_job.overdue(now):
            return self._failed(HUNG, now)
        if outcome and now - outcome.read_at >= FRESH_INTERVALS * self._rules.interval:
            return DeviceView(
                self.device, self._backend_name, outcome.state, self._events, outcome.problems, now
            )
        return outcome

    def retire(self) -> None:
        """Lets go of the device at the next reading."""
        self.present = False

    def _read(self) -> None:
        began = time.monotonic()
        if not self._lock.acquire(timeout=self._rules.timeout):
            return
        try:
            if self.present and not self._rules.excluded(self.device):
                self._outcome = self._attempt(began)
            else:
                self._close()
                self._totals.interrupt()
                self._outcome = None if self.present else self._failed(LOST, began)
        except Resting:
            pass
        finally:
            self.duration = time.monotonic() - began
            self._lock.release()

    def _attempt(self, began: float) -> DeviceView:
        readings: list[Reading] = []
        interval = self._rules.interval
        with problems.collect() as found:
            try:
                reader = self._open()
                # Opening may take seconds, and a rate must not count them.
                began = time.monotonic()
                if reader:
                    readings.extend(reader.read())
                    self.device = reader.device
                values = self._totals.update(readings, began, interval)
                self._events = {**self._events, **lasting(values)}
                if found and not values:
                    denied = any(problem.denied for problem in found.values())
                    raise DeviceError(
                        State.DENIED if denied else State.ERROR, "none of its files can be read"
                    )
            except Resting:
                raise
            except (Exception, SystemExit) as error:
                failure = as_device_error(error)
                events = [reading for reading in readings if _is_event(reading)]
                self._events = {**self._events, **self._totals.update(events, began, interval)}
                self._totals.interrupt()
                # A hung device keeps its reader, which is what knows that it is still hung.
                if failure.state not in (State.SUSPENDED, State.HUNG):
                    self._close()
                return self._failed(failure, began, *found.values())
        values = {**self._events, **values} if self._events else values
        return DeviceView(self.device, self._backend_name, State.OK, values, tuple(found.values()), began)

    def _open(self) -> Reader | None:
        """`None` for a device that turns out to be filtered out."""
        assigned = self._backend, self._found
        if self._opened_as != assigned:
            self._close()
            if self._opened_as is None or self._opened_as[1].model != self._found.model:
                self.device = self._found
        if self._reader is None:
            self._reader = self._backend.open(self._found)
            self._opened_as = assigned
            self.device = self._reader.device
        if not self._rules.wants(self.device):
            self._close()
        return self._reader

    def _tick(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._reader.tick()  # type: ignore[union-attr]
            except (Exception, SystemExit):
                # Whatever is wrong with the device, its next reading reports it.
                return
            finally:
                self._lock.release()

    def _close(self) -> None:
        reader, self._reader = self._reader, None
        if close := getattr(reader, "close", None):
            with suppress(Exception):
                close()

    def _failed(self, error: DeviceError, now: float, *others: Problem) -> DeviceView:
        own = [] if error.state.up else [Problem(error.state.value, error.message, error.fix)]
        return DeviceView(self.device, self._backend_name, error.state, self._events, (*own, *others), now)


def _is_event(reading: object) -> bool:
    return isinstance(reading, Reading) and reading.series.metric.lasting
