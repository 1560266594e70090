"""All the rules of one device, and what is stored of them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from exporter.config.schema import HealthSettings
from exporter.model import catalogue as m
from exporter.model.allocation import Allocation
from exporter.model.device import Device, State
from exporter.model.rules import FallsShort, Rule
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.model.state import HealthRecord
from exporter.stages.health import checks
from exporter.stages.health.checks import Observation
from exporter.stages.health.watch import NOTHING, RuleState

_METER = m.ENERGY_METER.series()


def level_of(rule: Rule, settings: HealthSettings) -> str:
    return settings.findings.get(rule.name, rule.level)


def _lifetime(rule: Rule, settings: HealthSettings) -> float:
    """Time alone does not end a finding that fails the device."""
    return math.inf if level_of(rule, settings) == "failed" else settings.remember


class DeviceRules:
    """Most rules read counters of faults, which seldom change, and run only when one does."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.all: list[RuleState] = []
        # How many resets have been seen.
        self.resets = 0
        self._reset_at = -math.inf
        self._binding = device.binding
        # The device's energy counter when an event began, and a reading of it that was far lower.
        self._energy: float | None = None
        self._lower_energy = math.inf
        self._energy_recalled = False
        self._held: tuple[Allocation, ...] = ()
        self._record: HealthRecord | None = None
        self.follow(())

    def follow(self, rules: Iterable[Rule]) -> None:
        """A rule that it followed before keeps its state."""
        kept = {watch.rule.name: watch for watch in self.all}
        self.all = [kept.get(rule.name) or RuleState(rule) for rule in rules]
        read = {
            watch: [checks.series_read(c) for c in (*watch.rule.when, watch.rule.repaired) if c]
            for watch in self.all
        }
        self._always = [watch for watch in self.all if None in read[watch]]
        self._under_load = {
            watch
            for watch in self._always
            if not watch.rule.repaired and all(isinstance(c, FallsShort) for c in watch.rule.when)
        }
        self._on_change = [watch for watch in self.all if None not in read[watch]]
        self._series = [series for watch in self._on_change for part in read[watch] for series in part or ()]
        self._links = [
            c.were_up for watch in self.all for c in watch.checks if isinstance(c, checks.LinkCheck)
        ]
        # What the last observation showed, if none of the rules that run on a change was active after it.
        self._quiet: object = None
        self._skipped: Observation | None = None

    def update(self, observation: Observation, settings: HealthSettings) -> list[RuleState]:
        """Returns the rules that are active."""
        view = observation.view
        self._notice_reset(view)
        # A job that a fault has ended may have left by the poll that shows the fault.
        observation.allocations, self._held = (*self._held, *view.allocations), view.allocations
        shown = (
            list(map(view.values.get, self._series)),
            view.state,
            view.why,
            view.has_worked,
            view.events,
            observation.snapshot.log,
        )
        unchanged = shown == self._quiet
        if self._skipped and not unchanged:
            # A rate is measured from when a counter was last seen at its old value.
            for watch in self._on_change:
                watch.update(self._skipped, _lifetime(watch.rule, settings))
        self._skipped = observation if unchanged else None
        active, links = [], sum(map(len, self._links))
        skipped = self._under_load if unchanged and not checks.may_be_loaded(view.values) else ()
        for watch in self._always if unchanged else self.all:
            was_active = watch.active
            if watch in skipped and not was_active:
                continue
            watch.update(observation, _lifetime(watch.rule, settings))
            if watch.active:
                active.append(watch)
            elif was_active:
                self._record = None
        if not unchanged:
            self._quiet = None if any(watch.active for watch in self._on_change) else shown
        if active or not unchanged or links != sum(map(len, self._links)):
            self._record = None
        if not any(watch.is_event for watch in active):
            self._energy, self._energy_recalled = None, False
        elif self._energy is None:
            self._energy = view.values.get(_METER)
        return active

    def clear(self, at: float) -> None:
        # For the count of repeated faults, whoever clears an event says that the device was reset.
        self.resets += any(watch.is_event for watch in self.all)
        for watch in self.all:
            watch.clear(at)
        for links in self._links:
            links.clear()
        self._quiet = self._record = None

    def record(self) -> HealthRecord:
        if self._record is None:
            rules = {watch.rule.name: record for watch in self.all if (record := watch.record()) != NOTHING}
            links = tuple(sorted(series.labels[0] for own in self._links for series in own))
            self._record = HealthRecord(
                *self.device.key, self.device.serial, links, self._binding, self._energy, rules
            )
        return self._record

    def recall(self, record: HealthRecord, snapshot: Snapshot) -> None:
        for watch in self.all:
            if stored := record.rules.get(watch.rule.name):
                watch.recall(stored, snapshot)
        for links in self._links:
            links.update(map(m.LINK_UP.series, record.links))
        self._binding, self._energy, self._energy_recalled = record.binding, record.energy, True
        self._quiet = self._record = None

    def _notice_reset(self, view: DeviceView) -> None:
        if view.reset_at > self._reset_at:
            self._reset_at, self._energy, self.resets = view.reset_at, None, self.resets + 1
        if view.state is not State.OK:
            return
        unseen = bool(self._binding) and self._binding != view.device.binding
        if self._binding != view.device.binding:
            self._binding, self._record = view.device.binding, None
        if self._energy_recalled and self._energy and (energy := view.values.get(_METER)) is not None:
            # As in `model/totals.py`: it must have fallen far, and go on from there.
            fell = energy <= self._energy / 2
            unseen |= fell and energy > self._lower_energy
            self._lower_energy = energy if fell else math.inf
        if unseen:
            self._energy, self._energy_recalled, self.resets = None, False, self.resets + 1
            for watch in self.all:
                watch.was_reset()
