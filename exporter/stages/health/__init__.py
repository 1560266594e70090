"""Judges each device and the node. docs/health.md explains the levels."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.config.schema import HealthSettings
from exporter.model import catalogue as m
from exporter.model import common_rules as common
from exporter.model.device import NODE, Device, DeviceKey, State
from exporter.model.health import Finding, Health, LogLine, combined, withheld
from exporter.model.metric import Series, known
from exporter.model.rules import Condition, Logged, Rule
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.model.state import NODE_NAME, HealthRecord, StoredState, is_named
from exporter.model.vendor import Vendor
from exporter.stages.health.device import DeviceRules
from exporter.stages.health.node import missing, offered_and_absent
from exporter.stages.health.repeats import FaultHistory
from exporter.stages.health.rule_state import Judgement, judgement
from exporter.stages.inventory import MISSING, MISSING_SINCE_BOOT

if TYPE_CHECKING:
    from exporter.stages.health.network import Network

# The exporter leaves these alone on purpose, so they do not make the node `unknown`.
LEFT_ALONE = {State.SUSPENDED: "it is suspended", State.PASSTHROUGH: "a virtual machine has it"}
# For so long the end of a maintenance is published, so that Prometheus learns of one that ended early.
END_SHOWN_SECONDS = 86400
_NODE = DeviceView(NODE, "", State.OK, {})


def rules_of(vendor: Vendor) -> list[Rule]:
    return list({rule.name: rule for rule in (*common.RULES, *vendor.rules)}.values())


class HealthStage:
    name = "health"

    def __init__(self) -> None:
        self._devices: dict[DeviceKey, DeviceRules] = {}
        self._links_once_up: dict[DeviceKey, set[Series]] = {}
        # The rules about no one device, by vendor. Their key has no id.
        self._node: dict[DeviceKey, DeviceRules] = {}
        self._loaded: StoredState | None = None
        self._is_other_machine = False
        # The records of devices that have not been listed since the start, and requests to clear that may be for them.
        self._unclaimed_records: dict[DeviceKey, HealthRecord] = {}
        self._cleared: dict[str, float] = {}
        self._history = FaultHistory()
        # The findings that began during maintenance. They join a card's faults if they outlast it.
        self._withheld: set[tuple[DeviceKey, str]] = set()
        self._network: Network | None = None
        self._log: tuple[LogLine, ...] = ()
        self._missing_since: datetime | None = None

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        settings = config.settings.health
        # A log that cannot be read just now has not lost its lines.
        self._log = () if settings.kernel_log is False else snapshot.log or self._log
        snapshot = replace(snapshot, log=self._log)
        self._load(snapshot)
        self._cleared |= snapshot.state.cleared
        views = [
            self._judge(view, self._rules_of(view, snapshot), snapshot, settings) for view in snapshot.devices
        ]
        names = {spec.name for spec in config.backends}
        backends = [source for source in snapshot.sources if source.name in names]
        incomplete = next(
            (f"the backend {source.name} has failed" for source in backends if not source.up), ""
        )
        incomplete = "some devices have yet to answer" if snapshot.pending else incomplete
        unread = any(problem.unread for source in backends for problem in source.problems)
        snapshot = replace(snapshot, devices=tuple(views), complete=not (incomplete or unread))
        of_ports: list[Finding] = []
        has_ports = snapshot.ports or any(source.name == "network" for source in snapshot.sources)
        if settings.network and (self._network or has_ports or settings.expected_ports):
            network = self._ports().judge(snapshot, settings)
            snapshot = replace(snapshot, ports=network.ports, waiting_level=network.waiting_level)
            snapshot = snapshot.storing(ports=network.records, spare_ports=network.spares)
            incomplete, of_ports = incomplete or network.unknown_reason, network.findings
        health = self._judge_node(snapshot, config, incomplete, of_ports)
        snapshot = replace(snapshot, health=health).storing(
            health=self._records(snapshot), faults=self._history.faults
        )
        return self._with_maintenance(snapshot)

    def _load(self, snapshot: Snapshot) -> None:
        if snapshot.state.loaded is not self._loaded and (loaded := snapshot.state.loaded):
            self._loaded, self._history.faults = loaded, self._history.faults | (loaded.faults or {})
            self._unclaimed_records = {(record.vendor, record.id): record for record in loaded.health or ()}
            if loaded.ports or loaded.spare_ports:
                self._ports().load(loaded, snapshot)
        if snapshot.state.other_machine and not self._is_other_machine:
            self._is_other_machine = True
            self._devices, self._node, self._unclaimed_records = {}, {}, {}
            if self._network:
                self._network.forget()

    def _ports(self) -> Network:
        from exporter.stages.health.network import Network

        self._network = self._network or Network()
        return self._network

    def _rules_of(self, view: DeviceView, snapshot: Snapshot) -> DeviceRules:
        device = view.device
        rules = self._devices.get(device.key)
        if rules is None or rules.device is not device:
            known = rules if rules and not _is_other_card(rules.device, device) else None
            rules = self._devices[device.key] = known or DeviceRules(device, self._links_once_up)
            if not known or rules.device.model != device.model:
                every = rules_of(snapshot.vendors.get(device.vendor) or Vendor(name=device.vendor))
                rules.follow(rule for rule in every if re.search(rule.models, device.model, re.IGNORECASE))
            names = {
                name: getattr(rules.device, name) for name in ("serial", "uuid") if not getattr(device, name)
            }
            rules.device = replace(device, **names) if any(names.values()) else device
        return rules

    def _judge(
        self, view: DeviceView, rules: DeviceRules, snapshot: Snapshot, settings: HealthSettings
    ) -> DeviceView:
        device, resets = rules.device, rules.resets
        if (record := self._unclaimed_records.pop(device.key, None)) and not _is_other_card(record, device):
            rules.load(record, snapshot)
        for name, at in self._cleared.items():
            if is_named(name, *device.names) if device.id else is_named(name, NODE_NAME):
                rules.clear(at)
        rules.update(view, snapshot, settings)
        if rules.resets != resets:
            self._history.was_reset(device)
        judged = judgement(rules.states, settings)
        unknown_reason = rules.unknown_reason or judged.unknown_reason or snapshot.state.unknown_reason
        if view.state is not State.OK:
            unknown_reason = _left_alone(view, rules.unknown_reason) or view.why
        findings = self._findings(judged, view, device, snapshot, settings)
        health = combined(findings, unknown_reason, (), judged.passed, judged.unchecked)
        return replace(view, health=health, waiting_level=judged.waiting_level)

    def _findings(
        self,
        judged: Judgement,
        view: DeviceView,
        device: Device,
        snapshot: Snapshot,
        settings: HealthSettings,
    ) -> Iterator[Finding]:
        is_explained = any(
            one.level(settings) == "failed" and not one.rule.is_last_resort for one in judged.in_force
        )
        for state in judged.in_force:
            if is_explained and state.rule.is_last_resort:
                continue
            # A card that is missing at each boot has not failed anew.
            is_new = state.is_new and {MISSING, MISSING_SINCE_BOOT}.isdisjoint(view.problems)
            if snapshot.maintenance:
                self._withheld |= {(device.key, state.rule.name)} if is_new else set()
            is_new = not snapshot.maintenance and (is_new or (device.key, state.rule.name) in self._withheld)
            yield self._history.judge(device, state.rule, state.finding(settings, device.id), is_new=is_new)

    def _judge_node(
        self, snapshot: Snapshot, config: Config, incomplete: str, findings: list[Finding]
    ) -> Health:
        settings, own, listed = config.settings.health, [], set[str]()
        for name, vendor in snapshot.vendors.items():
            if (key := (name, "")) not in self._node:
                self._node[key] = DeviceRules(Device(vendor=name, id=""), {})
                self._node[key].follow(filter(None, map(_of_the_log, vendor.rules)))
            if self._node[key].states:
                own.append(self._judge(_NODE, self._node[key], snapshot, settings).health)
                listed |= {rule.name for rule in vendor.rules if any(map(_names_no_device, rule.when))}
        findings += (finding for health in own for finding in health.findings)
        level = settings.findings.get(common.MISSING.name, common.MISSING.level)
        gap = missing(snapshot, settings.expect) or (
            None if config.settings.devices.is_set else offered_and_absent(snapshot)
        )
        if level != "off" and gap:
            self._missing_since = self._missing_since or gap.since
            findings.append(replace(gap, level=level, since=self._missing_since))
        else:
            self._missing_since = None
        unknown_reason = (
            incomplete or snapshot.state.unknown_reason or next(_reasons_for_unknown(snapshot), "")
        )
        return combined(
            findings,
            unknown_reason,
            (view.health.level for view in snapshot.devices),
            (name for health in own for name in health.passed if name in listed),
            (one for health in own for one in health.unchecked if one.name in listed),
        )

    def _with_maintenance(self, snapshot: Snapshot) -> Snapshot:
        latest, work = snapshot.state.maintenance, snapshot.maintenance
        if latest and (work or 0 <= snapshot.wall_clock - latest.until < END_SHOWN_SECONDS):
            snapshot = snapshot.adding(
                known(m.MAINTENANCE_END(latest.until), m.MAINTENANCE(1 if work else None))
            )
        if work is None:
            self._withheld.clear()
            return snapshot
        views = (
            replace(view, health=withheld(view.health, work.said), waiting_level="")
            for view in snapshot.devices
        )
        ports = (
            port
            if port.level == "unused"
            else replace(port, level="unknown", health=withheld(port.health, work.said))
            for port in snapshot.ports
        )
        own = replace(
            snapshot.health, findings=tuple(one for one in snapshot.health.findings if not one.port)
        )
        return replace(
            snapshot,
            devices=tuple(views),
            ports=tuple(ports),
            health=withheld(own, work.said),
            waiting_level="",
        )

    def _records(self, snapshot: Snapshot) -> tuple[HealthRecord, ...]:
        """Drops what is of devices that are neither there nor remembered."""
        if not snapshot.pending:
            self._cleared = {}
        if snapshot.complete and (self._unclaimed_records or len(self._devices) > len(snapshot.devices)):
            kept = {(one.vendor, one.id) for one in snapshot.to_store.devices or ()}
            kept |= {view.device.key for view in snapshot.devices}
            for key in self._devices.keys() - kept:
                del self._devices[key], self._links_once_up[key]
            self._unclaimed_records = {
                key: record for key, record in self._unclaimed_records.items() if key in kept or not key[1]
            }
        return *self._unclaimed_records.values(), *(
            rules.record() for rules in (*self._devices.values(), *self._node.values()) if rules.states
        )


def _of_the_log(rule: Rule) -> Rule | None:
    """The rule with only those of its conditions that are lines of the log."""
    own = tuple(one for one in rule.when if isinstance(one, Logged))
    return replace(rule, when=own) if own else None


def _names_no_device(condition: Condition) -> bool:
    return isinstance(condition, Logged) and not condition.names_device


def _is_other_card(then: Device | HealthRecord, now: Device) -> bool:
    """Its serial number decides. A name that is not given shows nothing."""
    pairs = (then.serial, now.serial), (then.uuid, now.uuid), (then.pci_id, now.pci_id)
    return next((old != new for old, new in pairs if old and new), False)


def _left_alone(view: DeviceView, earlier_doubt: str) -> str:
    said = LEFT_ALONE.get(view.state, "")
    return (
        f"{said}; before that, {earlier_doubt}"
        if said and earlier_doubt and view.state is State.SUSPENDED
        else said
    )


def _reasons_for_unknown(snapshot: Snapshot) -> Iterator[str]:
    if not snapshot.devices:
        yield "no accelerator was found"
    for view in snapshot.devices:
        if view.health.level == "unknown" and view.health.unknown_reason not in LEFT_ALONE.values():
            yield f"{view.device.id}: {view.health.unknown_reason}"
    for source in snapshot.sources:
        if source.name == "inventory" and not source.up:
            yield "the devices could not be compared with those that the machine had"
