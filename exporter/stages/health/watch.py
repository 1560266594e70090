"""Follows the rules on one device: when each finding begins, and when it ends."""

from __future__ import annotations

from collections.abc import Iterable

from exporter.model.health import Finding, Level, moment
from exporter.model.rules import Rule
from exporter.stages.health import checks
from exporter.stages.health.checks import CheckResult, Observation, PastEvent
from exporter.util.timing import FRESH_INTERVALS

NEVER = float("-inf")


class RuleState:
    """`evidence` is set while the finding is in force, and `unknown_reason` while it would be but for the boot's grace."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.evidence = self.unknown_reason = ""
        self._checks = [checks.make(condition) for condition in rule.when]
        self._repaired = rule.repaired and checks.make(rule.repaired)
        self._was_repaired, self._repaired_at = False, NEVER
        # The seconds for which the condition has held, less those for which a flickering one has not.
        self._held = 0.0
        self._was_true = False
        self._looked_at = self._seen_at = NEVER
        self._since: float | None = None

    @property
    def active(self) -> bool:
        return self._since is not None

    def update(self, observation: Observation, remember: float) -> None:
        outcome = self._outcome(observation, remember)
        if not outcome and self._since is None:
            return
        snapshot, rule = observation.snapshot, self.rule
        now = snapshot.at
        seconds, self._looked_at = min(now - self._looked_at, FRESH_INTERVALS * snapshot.interval), now
        was_true, self._was_true, self.unknown_reason = self._was_true, bool(outcome), ""
        if isinstance(outcome, PastEvent):
            self._since = self._since or snapshot.wall_clock - (now - outcome.at)
            self.evidence = outcome.evidence if now - outcome.at >= rule.wait else ""
        elif outcome:
            self._since, self._seen_at = self._since or snapshot.wall_clock, now
            self._held = min(self._held + (seconds if was_true else 0), rule.wait)
            if now < rule.boot_grace:
                self.unknown_reason = f"the machine has just booted, and {outcome}"
            elif self.evidence or self._held >= rule.wait or (was_true and snapshot.single_look):
                self.evidence = outcome
        elif outcome is None:
            # Such as a narrow link on a device that is idle now: nothing shows that it is mended.
            if now - self._seen_at >= remember:
                self._end()
        else:
            self._held -= 0 if was_true else seconds
            if self._held <= 0 or not rule.flickers:
                self._end()

    def finding(self, level: Level) -> Finding:
        rule = self.rule
        return Finding(rule.name, level, rule.action, self.evidence, rule.advice, moment(self._since or 0))

    def _outcome(self, observation: Observation, remember: float) -> CheckResult:
        """Every check runs, since some remember what they see."""
        if self._repaired and (repaired := self._repaired(observation)) is not None:
            if repaired and not self._was_repaired:
                self._repaired_at = observation.view.read_at
            self._was_repaired = bool(repaired)
        result: CheckResult = None
        for check in self._checks:
            outcome = check(observation)
            if isinstance(outcome, PastEvent):
                reset_at = observation.view.reset_at if self.rule.ends_at_reset else NEVER
                if outcome.at < max(reset_at, self._repaired_at, observation.snapshot.at - remember):
                    outcome = False
            if outcome is not None and not result:
                result = outcome
        return result

    def _end(self) -> None:
        self.evidence, self._held, self._since, self._was_true = "", 0, None, False


class DeviceRules:
    """The rules of one device. Most read counters of faults, which seldom change, and run only when one does."""

    def __init__(self, watches: Iterable[RuleState]) -> None:
        self.all = list(watches)
        read = {
            watch: [checks.series_read(c) for c in (*watch.rule.when, watch.rule.repaired) if c]
            for watch in self.all
        }
        self._always = [watch for watch in self.all if None in read[watch]]
        self._on_change = [watch for watch in self.all if None not in read[watch]]
        self._series = [series for watch in self._on_change for part in read[watch] for series in part or ()]
        # What the last observation showed, if none of the rules that run on a change was active after it.
        self._quiet: object = None
        self._skipped: Observation | None = None

    def update(self, observation: Observation, remember: float) -> list[RuleState]:
        """Returns those that ran. The others have nothing to say."""
        view = observation.view
        shown = (
            list(map(view.values.get, self._series)),
            view.state,
            view.why,
            view.events,
            observation.snapshot.log,
        )
        unchanged = shown == self._quiet
        if self._skipped and not unchanged:
            # A rate is measured from when a counter was last seen at its old value.
            for watch in self._on_change:
                watch.update(self._skipped, remember)
        self._skipped = observation if unchanged else None
        ran = self._always if unchanged else self.all
        for watch in ran:
            watch.update(observation, remember)
        if not unchanged:
            self._quiet = None if any(watch.active for watch in self._on_change) else shown
        return ran
