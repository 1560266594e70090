"""Follows each RDMA port, and gives the node a finding for one that is down, flaps, is slow or gathers errors."""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Iterator
from typing import cast

from msgspec.structs import replace

from exporter.config.schema import HealthSettings
from exporter.model import ports as rules
from exporter.model.allocation import holders_of
from exporter.model.health import Finding, Level, combined, moment
from exporter.model.ports import Port
from exporter.model.rules import SHOW_HEALTH, Rule
from exporter.model.snapshot import Snapshot
from exporter.model.state import PortRecord, RuleRecord, is_named
from exporter.stages.health.device import level_of

MOST_PORTS = 512


class _Conditions:
    """When each rule's condition began to hold, and the findings in force."""

    def __init__(self) -> None:
        self.found: dict[str, RuleRecord] = {}
        self._began: dict[str, float] = {}
        self._seen_false: set[str] = set()
        # The rules that wait, and why the node is `unknown` meanwhile.
        self.waiting: list[Rule] = []
        self.doubt = ""

    def follow(self, rule: Rule, evidence: str, snapshot: Snapshot) -> None:
        now, name = snapshot.at, rule.name
        if not evidence:
            self._seen_false.add(name)
            self._began.pop(name, None)
            self.found.pop(name, None)
        elif name in self.found:
            self.found[name] = replace(self.found[name], evidence=evidence)
        elif now < rule.boot_grace:
            self.doubt = f"the machine has just booted, and {evidence}"
        elif (name in self._began and snapshot.single_look) or now - self._began.setdefault(
            name, now
        ) >= rule.wait:
            hit = (
                holders_of(one for view in snapshot.devices for one in view.allocations)
                if name in self._seen_false
                else ""
            )
            self.found[name] = RuleRecord(evidence, snapshot.wall_clock - (now - self._began[name]), hit)
        else:
            self.waiting.append(rule)
            self.doubt = (
                self.doubt
                if name in self._seen_false
                else f"it is not yet known whether this lasts: {evidence}"
            )


class _Watch(_Conditions):
    """A port that has been active. `record` has what it is expected to do."""

    def __init__(self, record: PortRecord) -> None:
        super().__init__()
        self.record, self.found = record, dict(record.findings)
        self._was_active, self._seen_drops = False, 0
        self._gains: deque[tuple[float, str, int]] = deque()

    def update(
        self, port: Port, others: tuple[Port, ...], snapshot: Snapshot, settings: HealthSettings
    ) -> None:
        now, record = snapshot.at, self.record
        near = f", nearest to {', '.join(port.near)}" if port.near else ""
        title = f"port {port.name}" + (f" at {port.pci_address}{near}," if port.pci_address else "")
        self.follow(rules.DOWN, "" if port.active else f"{title} was in use and is {port.state}", snapshot)
        if port.active and port.rate:
            self.follow(
                rules.SLOW,
                (why := self._slow(port, others)) and f"{title} runs at {port.rate:g} Gbit/s, {why}",
                snapshot,
            )
        gains = {
            name: count - record.counts[name]
            for name, count in port.counts.items()
            if count > record.counts.get(name, count)
        }
        # The counter has the drops between two polls too, and those that were seen come in it later.
        dropped = self._was_active and not port.active
        counted, self._was_active = gains.pop("link_downed", 0), bool(port.active)
        new = dropped + max(counted - self._seen_drops, 0)
        self._seen_drops = max(self._seen_drops + dropped - counted, 0)
        drops = (
            *(at for at in record.drops_at if now - rules.HOUR < at <= now),
            *[now] * min(new, rules.DROPS),
        )[-10 * rules.DROPS :]
        self._event(
            rules.FLAPPING,
            f"{title} has gone down {len(drops)} times in an hour"
            if new and len(drops) >= rules.DROPS
            else "",
            snapshot,
            settings,
        )
        errors = self._errors(port, gains, now)
        self._event(rules.ERRORS, errors and f"{title} counted {errors} within an hour", snapshot, settings)
        rate = max(record.rate or 0, port.rate or 0) or None
        self.record = replace(
            record,
            name=port.name,
            rate=rate,
            drops_at=drops,
            counts=record.counts | port.counts,
            findings=dict(self.found),
        )

    def _slow(self, port: Port, others: tuple[Port, ...]) -> str:
        rate = port.rate or 0
        if rate < (self.record.rate or 0):
            return f"and has run at {self.record.rate:g}"
        rates = sorted(one.rate for one in others if one.kind == port.kind != "" and one.active and one.rate)
        faster = [one for one in rates if one > rate]
        return (
            f"and its peers at {faster[0]:g}"
            if len(faster) > max(len(rates) / 2, 1) and not self.record.cleared
            else ""
        )

    def _errors(self, port: Port, gains: dict[str, int], now: float) -> str:
        self._gains.extend((now, name, gain) for name, gain in gains.items())
        while self._gains and self._gains[0][0] <= now - rules.HOUR:
            self._gains.popleft()
        for name in gains:
            allowed = (
                rules.COUNTERS.get(name)
                or rules.BIT_ERROR_RATE * (port.rate or self.record.rate or 400) * 1e9 * rules.HOUR
            )
            if (total := sum(gain for _, own, gain in self._gains if own == name)) > allowed:
                return f"{total:,} of {name}"
        return ""

    def _event(self, rule: Rule, evidence: str, snapshot: Snapshot, settings: HealthSettings) -> None:
        if evidence:
            self.follow(rule, evidence, snapshot)
            self.found[rule.name] = replace(self.found[rule.name], event_at=snapshot.at)
        elif (found := self.found.get(rule.name)) is None or (
            level_of(rule, settings) != "failed"
            and not 0 <= snapshot.at - (found.event_at or 0) < settings.remember
        ):
            self.follow(rule, "", snapshot)


class Network:
    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}
        self._count = _Conditions()
        self._last: tuple[Port, ...] = ()
        self._to_clear: list[str] = []

    def recall(self, records: tuple[PortRecord, ...]) -> None:
        self._watches |= {record.key: _Watch(record) for record in records}

    def judge(self, snapshot: Snapshot, settings: HealthSettings) -> tuple[Snapshot, list[Finding], str]:
        """The snapshot with each port's level, the findings, and why the node is `unknown`."""
        silent = "network" in snapshot.silent
        ports = self._last = self._last if silent else snapshot.ports
        self._to_clear += snapshot.cleared
        if not silent:
            self._clear(ports)
        for conditions in (*self._watches.values(), self._count):
            conditions.waiting, conditions.doubt = [], ""
        for port in () if silent else ports:
            if port.active and port.key not in self._watches and len(self._watches) < MOST_PORTS:
                self._watches[port.key] = _Watch(
                    PortRecord(port.key, port.name, port.pci_address, port.removable)
                )
            if port.key in self._watches and port.active is not None:
                self._watches[port.key].update(port, ports, snapshot, settings)
        if not silent:
            # One that is not listed was replaced, or was given to a container.
            self._watches = {port.key: self._watches[port.key] for port in ports if port.key in self._watches}
            expected, active = settings.expected_ports, sum(port.state.startswith("ACTIVE") for port in ports)
            known = sum(
                rules.DOWN.name in watch.found or rules.DOWN in watch.waiting
                for watch in self._watches.values()
            )
            self._count.follow(
                rules.DOWN,
                f"{active} of the expected {expected} RDMA ports are active"
                if active + known < expected
                else "",
                snapshot,
            )
        by_port = {
            key: list(_findings(watch, watch.record.name, settings)) for key, watch in self._watches.items()
        }
        findings = [*(one for own in by_port.values() for one in own), *_findings(self._count, "", settings)]
        every = *self._watches.values(), self._count
        doubt = (
            "the network ports have not answered"
            if silent
            else next((one.doubt for one in every if one.doubt), "")
        )
        waiting = {level_of(rule, settings) for one in every for rule in one.waiting} - {"off"}
        judged = tuple(
            replace(port, level=_level(port, by_port.get(port.key)))
            for port in ports
            if port.key in by_port or port.state != "gone"
        )
        snapshot = replace(
            snapshot, ports=judged, undecided="failed" if "failed" in waiting else min(waiting, default="")
        )
        return (
            snapshot.remembering(ports=tuple(watch.record for watch in self._watches.values())),
            findings,
            doubt,
        )

    def _clear(self, ports: tuple[Port, ...]) -> None:
        """A port that is active goes on at the rate that it has. Another is no longer expected."""
        names, self._to_clear, active = self._to_clear, [], {port.key for port in ports if port.active}
        for key, watch in list(self._watches.items()) if names else ():
            record = watch.record
            if any(is_named(name, *record.names) for name in names):
                del self._watches[key]
                if key in active:
                    self._watches[key] = _Watch(
                        PortRecord(key, record.name, record.pci_address, record.removable, cleared=True)
                    )


def _level(port: Port, findings: list[Finding] | None) -> str:
    if findings is None:
        return "unknown" if port.active is None else "unused"
    return combined(findings, "" if port.active else port.state).level


def _findings(conditions: _Conditions, port: str, settings: HealthSettings) -> Iterator[Finding]:
    for rule in rules.RULES:
        if (found := conditions.found.get(rule.name)) and (level := level_of(rule, settings)) != "off":
            advice, command = (
                text.replace("{device}", shlex.quote(port)) for text in (rule.advice, rule.command)
            )
            advice, command = (advice, command) if port else (rules.CABLE, SHOW_HEALTH)
            yield Finding(
                rule.name,
                cast(Level, level),
                rule.action,
                found.evidence,
                advice,
                moment(found.since or 0),
                found.hit,
                command,
                port,
            )
