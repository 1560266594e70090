"""Asks a backend's child for the devices that discovery cannot see."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from exporter.backends.adapter import BackendAdapter
from exporter.isolation.supervisor import Supervisor
from exporter.model.device import Device, DeviceKey, State
from exporter.model.problems import Problem
from exporter.polling.guard import GuardedCall
from exporter.polling.scheduler import Call
from exporter.util.timing import Backoff

# Listing may start a child, so it is repeated seldom while discovery finds the same.
REPEAT_SECONDS = 300


class Lister:
    """`devices` stay as they were last listed until a listing says otherwise."""

    def __init__(self, name: str) -> None:
        self.devices: dict[DeviceKey, Device] = {}
        self._call = GuardedCall(self._list, backend=name)
        self._backoff = Backoff()
        self._listed: tuple[object, float] = None, -math.inf

    def calls(
        self, backend: BackendAdapter, supervisor: Supervisor, found: list[Device], timeout: float
    ) -> Iterable[Call]:
        question, when = self._listed
        outcome = self._call.outcome
        # Whether a listing is worth a child is cheap to ask, and may change at any time.
        seconds = REPEAT_SECONDS if outcome and outcome.value else 6 * timeout
        if self._call.submitted or not self._backoff.due:
            return ()
        if question == (supervisor, found) and time.monotonic() - when < seconds:
            return ()
        self._backend, self._supervisor, self._found, self._call.timeout = backend, supervisor, found, timeout
        return (self._call,)

    @property
    def pending(self) -> bool:
        return self._call.outcome is None and self._call.submitted and not self._call.overdue

    def problems(self, *, has_devices: bool) -> tuple[Problem, ...]:
        """A device shows a library's failure itself, and a machine without the driver has no problem."""
        outcome = self._call.outcome
        if outcome is None:
            return ()
        failure = outcome.failure
        if failure is None or has_devices or failure.state is State.NO_DRIVER or failure.state.up:
            return () if has_devices else outcome.problems
        return failure.problem("listing"), *outcome.problems

    def _list(self) -> bool:
        """Returns whether the child was asked."""
        try:
            if asked := self._backend.should_list(self._found):
                # The supervisor has deadlines of its own.
                self._call.timeout = math.inf
                self.devices = {device.key: device for device in self._supervisor.list_devices(self._found)}
        except BaseException:
            self._backoff.failed()
            raise
        self._listed = (self._supervisor, self._found), time.monotonic()
        return asked
