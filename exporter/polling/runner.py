"""One backend in the poller's care: making it, asking it for devices, and keeping its score."""

from __future__ import annotations

import time

from exporter.backends.protocol import Backend
from exporter.backends.registry import BackendSpec
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model import problems
from exporter.model.device import Device
from exporter.model.problems import Problem
from exporter.model.snapshot import BackendView, DeviceView
from exporter.polling.backoff import Backoff
from exporter.polling.isolation import Supervisor
from exporter.polling.slot import Rules, Slot
from exporter.polling.workers import Job


class Runner:
    def __init__(self, spec: BackendSpec, root: Files, rules: Rules) -> None:
        self.discovery = Job(self._discover)
        self.slots: dict[tuple[str, str], Slot] = {}
        self._root = root
        self._listed: dict[str, list[str]] = {}
        self._backend: Backend | None = None
        self._built_from: tuple[BackendSpec, float] | None = None
        self._found: tuple[Backend, list[Device]] | None = None
        self._failure: Problem | None = None
        self._backoff = Backoff()
        self._reconciled = False
        self._errors = 0
        self._last_success: float | None = None
        self.configure(spec, rules)

    def configure(self, spec: BackendSpec, rules: Rules) -> None:
        """Slots, and with them totals, survive a change of options."""
        self.spec, self._rules = spec, rules
        self.discovery.timeout = rules.timeout

    def look(self, listed: dict[str, list[str]]) -> Job:
        """The discovery of one poll, in which all backends share `listed`."""
        self._listed = listed
        return self.discovery

    def reconcile(self) -> None:
        """Gives each device that the last discovery found a slot. The others are lost."""
        if self._found is None:
            return
        self._reconciled = True
        backend, devices = self._found
        found = {(device.vendor, device.id): device for device in devices}
        for key in self.slots.keys() - found.keys():
            self.slots[key].retire()
        for key, device in found.items():
            if key in self.slots:
                self.slots[key].assign(backend, device, self._rules)
            else:
                self.slots[key] = Slot(self.spec.name, backend, device, self._rules)

    def pending(self, now: float) -> bool:
        if not self._reconciled:
            return self._failure is None and not self.discovery.overdue(now)
        return any(slot.pending(now) for slot in self.slots.values())

    def score(self, views: list[DeviceView], now: float) -> BackendView:
        failure = self._failure
        if self.discovery.overdue(now):
            failure = Problem("discovery", "looking for devices has not returned")
        failures = bool(failure) + sum(not view.state.up for view in views)
        self._errors += failures
        if not failures:
            self._last_success = time.time()
        return BackendView(
            self.spec.name,
            up=failure is None,
            problems=(failure,) if failure else (),
            duration=sum(slot.duration for slot in self.slots.values()) if views else None,
            last_success=self._last_success if views else None,
            errors=self._errors,
            restarts=self._backend.restarts if isinstance(self._backend, Supervisor) and views else None,
        )

    def close(self) -> list[Job]:
        """Returns the jobs that let go of the devices."""
        if isinstance(self._backend, Supervisor):
            self._backend.close()
        for slot in self.slots.values():
            slot.retire()
        return [slot.read_job for slot in self.slots.values()]

    def _discover(self) -> None:
        if not self._backoff.due:
            return
        step = "start"
        try:
            backend = self._current_backend()
            step = "discovery"
            pci.LISTED.set(self._listed)
            devices = list(backend.discover())
            if not all(isinstance(device, Device) for device in devices):
                raise TypeError("discover() gave something that is not a Device")
            self._found, self._failure = (backend, devices), None
        # A plug-in that calls sys.exit() on import must not end the thread.
        except (Exception, SystemExit) as error:
            fix = f"Mend or remove the package that provides {self.spec.target}."
            self._failure = Problem(step, problems.describe(error), fix)
            self._backoff.failed()

    def _current_backend(self) -> Backend:
        wanted = self.spec, self._rules.timeout
        if self._backend is None or self._built_from != wanted:
            backend = self.spec.build(self._root)
            if getattr(backend, "isolated", False):
                backend = Supervisor(backend, self.spec, self._root, self._rules.timeout)
            if isinstance(self._backend, Supervisor):
                self._backend.close()
                if isinstance(backend, Supervisor):
                    backend.started = self._backend.started
            self._backend, self._built_from = backend, wanted
        return self._backend
