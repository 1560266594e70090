"""Judges each device and the node. docs/health.md explains the levels and lists the rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.config.schema import HealthSettings
from exporter.model import common_rules as common
from exporter.model.device import NODE, DeviceKey, State
from exporter.model.health import HEALTHY, Finding, Health, LogLine, combined, moment
from exporter.model.rules import Logged, Rule
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.model.vendor import Vendor
from exporter.stages.health.checks import Observation
from exporter.stages.health.watch import DeviceRules, RuleState

# The exporter leaves these alone on purpose, so they do not make the node `unknown`.
LEFT_ALONE = {State.SUSPENDED: "it is suspended", State.PASSTHROUGH: "a virtual machine has it"}
_NODE = DeviceView(NODE, "", State.OK, {})


def rules_of(vendor: Vendor) -> list[Rule]:
    return list({rule.name: rule for rule in (*common.RULES, *vendor.rules)}.values())


class HealthStage:
    name = "health"

    def __init__(self) -> None:
        self._watches: dict[DeviceKey, tuple[str, DeviceRules]] = {}
        self._node_watches: dict[str, DeviceRules] = {}
        self._log: tuple[LogLine, ...] = ()
        self._missing_since: datetime | None = None

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        settings = config.settings.health
        # A log that cannot be read just now has not lost its lines.
        self._log = (snapshot.log or self._log) if settings.kernel_log else ()
        snapshot = replace(snapshot, log=self._log)
        known, self._watches = self._watches, {}
        views = []
        for view in snapshot.devices:
            device = view.device
            model, watches = known.get(device.key) or (None, DeviceRules(()))
            if model != device.model:
                kept = {watch.rule.name: watch for watch in watches.all}
                watches = DeviceRules(
                    kept.get(rule.name) or RuleState(rule)
                    for rule in rules_of(snapshot.vendors[device.vendor])
                    if re.search(rule.models, device.model, re.IGNORECASE)
                )
            self._watches[device.key] = device.model, watches
            views.append(replace(view, health=_judge(Observation(view, snapshot), watches, settings)))
        names = {spec.name for spec in config.backends}
        backends = [source for source in snapshot.sources if source.name in names]
        incomplete = next(
            (f"the backend {source.name} has failed" for source in backends if not source.up), ""
        )
        incomplete = "some devices have yet to answer" if snapshot.pending else incomplete
        unread = any(problem.unread for source in backends for problem in source.problems)
        snapshot = replace(snapshot, devices=tuple(views), complete=not (incomplete or unread))
        return replace(snapshot, health=self._judge_node(snapshot, settings, incomplete))

    def _judge_node(self, snapshot: Snapshot, settings: HealthSettings, incomplete: str) -> Health:
        findings: list[Finding] = []
        for name, vendor in snapshot.vendors.items() if settings.kernel_log else ():
            if name not in self._node_watches:
                logged = (rule for rule in vendor.rules if any(isinstance(c, Logged) for c in rule.when))
                self._node_watches[name] = DeviceRules(map(RuleState, logged))
            findings += _judge(Observation(_NODE, snapshot), self._node_watches[name], settings).findings
        level = settings.findings.get(common.MISSING.name, common.MISSING.level)
        if level != "off" and (gap := missing(snapshot, settings.expect)):
            self._missing_since = self._missing_since or gap.since
            findings.append(replace(gap, level=level, since=self._missing_since))
        else:
            self._missing_since = None
        unknown_reason = incomplete or next(_reasons_for_unknown(snapshot), "")
        return combined(findings, unknown_reason, (view.health.level for view in snapshot.devices))


def missing(snapshot: Snapshot, expect: int | Mapping[str, int] | None) -> Finding | None:
    """A lost device counts as found, since it has a finding of its own."""
    if not (expect and snapshot.complete):
        return None
    found = [v.device.vendor for v in snapshot.devices if v.state is not State.NO_DRIVER or v.device.driver]
    for vendor, expected in expect.items() if isinstance(expect, Mapping) else [("", expect)]:
        count = found.count(vendor.lower()) if vendor else len(found)
        if count < expected:
            rule, kind = common.MISSING, f"{vendor} devices".lstrip()
            evidence = f"{count} of the expected {expected} {kind} are there with a driver"
            return Finding(
                rule.name, rule.level, rule.action, evidence, rule.advice, moment(snapshot.wall_clock)
            )
    return None


def _reasons_for_unknown(snapshot: Snapshot) -> Iterator[str]:
    if not snapshot.devices:
        yield "no accelerator was found"
    for view in snapshot.devices:
        if view.health.level == "unknown" and view.state not in LEFT_ALONE:
            yield f"{view.device.id}: {view.health.unknown_reason}"


def _judge(observation: Observation, watches: DeviceRules, settings: HealthSettings) -> Health:
    findings, unknown_reason, view = [], "", observation.view
    for watch in watches.update(observation, settings.remember):
        if watch.evidence or watch.unknown_reason:
            level = settings.findings.get(watch.rule.name, watch.rule.level)
            if level != "off" and watch.evidence:
                findings.append(watch.finding(level))
            elif level != "off":
                unknown_reason = watch.unknown_reason
    if view.state is not State.OK:
        unknown_reason = LEFT_ALONE.get(view.state) or view.why
    return combined(findings, unknown_reason) if findings or unknown_reason else HEALTHY
