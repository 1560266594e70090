"""Reads every device of every backend, within deadlines, into a snapshot."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from exporter.backends.registry import BackendSpec
from exporter.linux.files import Files
from exporter.model.device import NODE
from exporter.model.metric import Values
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.polling.runner import Runner
from exporter.polling.slot import Rules
from exporter.polling.ticker import Ticker
from exporter.polling.workers import Workers

# The share of an interval that a poll waits for slow devices; their readings make the next snapshot.
WAIT_SHARE = 0.8


class Poller:
    def __init__(self, root: Files, specs: Iterable[BackendSpec], rules: Rules) -> None:
        self._root = root
        self._workers = Workers("read")
        self._ticker = Ticker()
        self._runners: dict[str, Runner] = {}
        self.configure(specs, rules)

    def configure(self, specs: Iterable[BackendSpec], rules: Rules) -> None:
        self._rules = rules
        old, self._runners = self._runners, {}
        for spec in specs:
            runner = old.pop(spec.name) if spec.name in old else Runner(spec, self._root, rules)
            self._runners[spec.name] = runner
            runner.configure(spec, rules)
        for runner in old.values():
            self._workers.submit(runner.close())

    def poll(self, *, patient: bool = False) -> Snapshot:
        """A `patient` poll waits for each device up to its deadline, however short the interval."""
        budget = math.inf if patient else min(self._rules.timeout, WAIT_SHARE * self._rules.interval)
        began = time.monotonic()
        runners = list(self._runners.values())
        listed: dict[str, list[str]] = {}
        self._workers.wait(
            self._workers.submit(runner.look(listed) for runner in runners), began + budget / 2
        )
        for runner in runners:
            runner.reconcile()
        slots = [slot for runner in runners for slot in runner.slots.values()]
        jobs = self._workers.submit(slot.read_job for slot in slots if slot.needs_reading(began))
        self._workers.wait(jobs, began + budget)
        self._ticker.follow(slots)
        return self._snapshot(runners)

    def close(self) -> None:
        self.configure((), self._rules)
        self._ticker.close()
        self._workers.close()

    def _snapshot(self, runners: list[Runner]) -> Snapshot:
        now = time.monotonic()
        devices: dict[tuple[str, str], DeviceView] = {}
        node: Values = {}
        backends = []
        node_read_at = now
        for runner in runners:
            views = [view for slot in runner.slots.values() if (view := slot.view(now))]
            backends.append(runner.score(views, now))
            for view in views:
                if view.device is NODE:
                    node.update(view.values)
                    node_read_at = min(node_read_at, view.read_at)
                else:
                    devices.setdefault((view.device.id, view.device.vendor), view)
        return Snapshot(
            devices=tuple(devices[key] for key in sorted(devices)),
            node=node,
            backends=tuple(backends),
            interval=self._rules.interval,
            node_read_at=node_read_at,
            pending=any(runner.pending(now) for runner in runners),
        )
