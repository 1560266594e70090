"""Follows one rule on one device: when its finding begins, and when it ends."""

from __future__ import annotations

import shlex

from exporter.model.allocation import holders_of
from exporter.model.device import State
from exporter.model.health import Finding, Level, moment
from exporter.model.rules import Logged, Rule
from exporter.model.snapshot import Snapshot
from exporter.model.state import NODE_NAME, RuleRecord
from exporter.stages.health import checks
from exporter.stages.health.checks import CheckResult, Observation, PastEvent
from exporter.util.timing import FRESH_INTERVALS

NEVER = float("-inf")
NOTHING = RuleRecord()


class RuleState:
    """`evidence` is set while the finding is in force. `waiting` is what the rule sees until then.

    `unknown_reason` is set while it waits for a condition that has held since the exporter or the machine started.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.evidence = self.waiting = self.unknown_reason = self.hit = ""
        self.since: float | None = None
        # Whether the finding came into force at the last update.
        self.begins = False
        self.checks = [checks.make(condition) for condition in rule.when]
        self._mending = {c.until for c in rule.when if isinstance(c, Logged) and c.until}
        self._repaired = rule.repaired and checks.make(rule.repaired)
        self._was_repaired: bool | None = None
        # The latest event, which is kept here since its source may forget it. Those up to `_ended_at` are over.
        self._event: PastEvent | None = None
        self._ended_at = NEVER
        # The seconds for which the condition has held, less those for which a flickering one has not.
        self._held = 0.0
        self._was_true = self._seen_false = False
        self._looked_at = self._seen_at = NEVER

    @property
    def active(self) -> bool:
        return self.since is not None

    @property
    def is_event(self) -> bool:
        return self._event is not None

    def update(self, observation: Observation, remember: float) -> None:
        """`remember` is how long a finding lasts without new evidence."""
        outcome = self._outcome(observation, remember)
        if not outcome and self.since is None:
            self._seen_false |= bool(observation.view.values)
            return
        snapshot, rule = observation.snapshot, self.rule
        now = snapshot.at
        seconds, self._looked_at = min(now - self._looked_at, FRESH_INTERVALS * snapshot.interval), now
        was_true, self._was_true = self._was_true, bool(outcome)
        self.waiting, self.unknown_reason, self.begins = "", "", False
        if isinstance(outcome, PastEvent):
            self._begin(observation, now - outcome.at)
            self._seen_at = outcome.at
            self._decide(outcome.evidence, bool(self.evidence) or now - outcome.at >= rule.wait)
        elif outcome:
            self._begin(observation, 0 if self._seen_false else None)
            self._seen_at = now
            self._held = min(self._held + (seconds if was_true else 0), rule.wait)
            if now < rule.boot_grace:
                self.unknown_reason = f"the machine has just booted, and {outcome}"
            else:
                self._decide(
                    outcome,
                    bool(self.evidence) or self._held >= rule.wait or (was_true and snapshot.single_look),
                )
        elif outcome is None:
            # Such as a narrow link on a device that is idle now: nothing shows that it is mended.
            if now - self._seen_at >= remember or observation.view.reset_at > self._seen_at:
                self._end()
        else:
            self._held -= 0 if was_true else seconds
            self._seen_false = True
            if self._held <= 0 or not rule.flickers:
                self._end()

    def finding(self, level: Level, device_id: str) -> Finding:
        rule, name = self.rule, shlex.quote(device_id or NODE_NAME)
        advice, command = (text.replace("{device}", name) for text in (rule.advice, rule.command))
        return Finding(
            rule.name, level, rule.action, self.evidence, advice, moment(self.since or 0), self.hit, command
        )

    def clear(self, at: float) -> None:
        """A condition that still holds is found again, and the device is `unknown` until then."""
        if self._event is None or self._event.at <= at:
            self._ended_at, self._event, self._seen_false = max(self._ended_at, at), None, False
            self._end()

    def was_reset(self) -> None:
        """Ends what the exporter knew of before a reset that it did not see."""
        if self._event and self.rule.ends_at_reset:
            self._ended_at = max(self._ended_at, self._event.at)
        elif not self._event:
            self._seen_false = False
            self._end()

    def record(self) -> RuleRecord:
        counts = {k: v for c in self.checks if isinstance(c, checks.GainCheck) for k, v in c.counts.items()}
        event = self._event
        return RuleRecord(
            evidence=event.evidence if event else self.evidence,
            since=self.since if event or self.evidence else None,
            hit=self.hit if event or self.evidence else "",
            event_at=event.at if event else None,
            ended_at=None if self._ended_at == NEVER else self._ended_at,
            repaired=self._was_repaired,
            counts=counts,
        )

    def recall(self, record: RuleRecord, snapshot: Snapshot) -> None:
        now = snapshot.at
        for check in self.checks:
            if isinstance(check, checks.GainCheck):
                check.recall(record.counts, now)
        self._was_repaired = record.repaired
        self._ended_at = NEVER if record.ended_at is None else min(record.ended_at, now)
        if record.evidence and not self.evidence:
            self.since, self.hit, self._seen_at, self._looked_at = record.since or 0, record.hit, now, now
            if record.event_at is not None:
                # A time that lies ahead was taken in another time namespace.
                at = (
                    record.event_at
                    if record.event_at <= now
                    else now - max(snapshot.wall_clock - self.since, 0)
                )
                self._event, self._ended_at = PastEvent(record.evidence, at), min(self._ended_at, at - 1e-6)
            if not self._event or now - self._event.at >= self.rule.wait:
                self.evidence, self._held = record.evidence, self.rule.wait

    def _begin(self, observation: Observation, age: float | None) -> None:
        """`age` is unknown for a condition that held at the first look, and so is who was hit by it."""
        if self.since is None:
            snapshot = observation.snapshot
            self.since = snapshot.wall_clock - (age or 0)
            recent = age is not None and age <= FRESH_INTERVALS * snapshot.interval
            self.hit = holders_of(observation.allocations) if recent else ""

    def _decide(self, evidence: str, decided: bool) -> None:
        if decided:
            self.evidence, self.begins = evidence, not self.evidence
            return
        self.waiting = evidence
        if not self._seen_false:
            self.unknown_reason = f"it is not yet known whether this lasts: {evidence}"

    def _outcome(self, observation: Observation, remember: float) -> CheckResult:
        """Every check runs, since some remember what they see."""
        view = observation.view
        if self._repaired and (repaired := self._repaired(observation)) is not None:
            if repaired and not self._was_repaired:
                self._ended_at = view.read_at - 1e-6
            self._was_repaired = bool(repaired)
        result: CheckResult = None
        for check in self.checks:
            outcome = check(observation)
            if isinstance(outcome, PastEvent):
                if outcome.at > (self._event.at if self._event else self._ended_at):
                    self._event = outcome
                outcome = False
            if outcome is not None and not result:
                result = outcome
        if self._event and self._is_over(self._event, observation, remember):
            self._ended_at, self._event = max(self._ended_at, self._event.at), None
            result = result or False
        return self._event or result

    def _is_over(self, event: PastEvent, observation: Observation, remember: float) -> bool:
        view, rule = observation.view, self.rule
        reset_at = view.reset_at if rule.ends_at_reset else NEVER
        read_at = view.read_at if rule.ends_when_read and view.state is State.OK and view.device.id else NEVER
        mended_at = max(self._ended_at, checks.mended_at(self._mending, observation))
        return event.at <= mended_at or event.at < max(reset_at, read_at, observation.snapshot.at - remember)

    def _end(self) -> None:
        self.evidence = self.waiting = self.unknown_reason = self.hit = ""
        self._held, self.since, self._was_true = 0, None, False
