"""What each kind of condition means. A check belongs to one device, and may remember its earlier readings."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model import rules
from exporter.model.device import NODE
from exporter.model.metric import Metric, Series
from exporter.model.snapshot import DeviceView, Snapshot

BUSY = 0.5
# For a link whose limits are not known: 16 lanes of Gen 6, the most that DCGM's table has.
MAX_PCIE_BITS = 16 * 64e9
_UTILIZATION, _TRANSFER = m.UTILIZATION.series(), m.CEILING_USED.series("transfer")
_POWER, _POWER_LIMIT = m.POWER.series(), m.POWER_LIMIT.series()
_LANES, _RATE = m.PCIE_MAX_WIDTH.series(), m.PCIE_MAX_SPEED.series()


class PastEvent(NamedTuple):
    """The evidence of an event, and its time on the monotonic clock."""

    evidence: str
    at: float


class Observation(Struct, gc=False):
    view: DeviceView
    snapshot: Snapshot


# The evidence of a fault; `False` if there is none; `None` if the readings do not show which.
CheckResult = str | PastEvent | Literal[False] | None
Check = Callable[[Observation], CheckResult]


def make(condition: rules.Condition) -> Check:
    return _MAKERS[type(condition)](condition)


def series_read(condition: rules.Condition) -> list[Series] | None:
    """The values on which a condition can begin to hold. `None` for one that must be checked at every poll."""
    if isinstance(condition, rules.Reads | rules.Gains):
        return _series(condition.metric, condition.labels)
    return None if isinstance(condition, rules.FallsShort | rules.LinksDown) else []


def _series(metric: Metric, labels: tuple[str, ...]) -> list[Series]:
    return [metric.series(label) for label in labels] or [metric.series()]


def _say(template: str, series: Series, value: float, limit: float = 0) -> str:
    label = "".join(series.labels[:1])
    return template.format(label=label, value=f"{value:,.10g}", limit=f"{limit:,.10g}")


def _in_state(condition: rules.InState) -> Check:
    def check(observation: Observation) -> CheckResult:
        view = observation.view
        if view.state.value != condition.state:
            return False
        return view.why if re.search(condition.saying, view.why) else False

    return check


def _reads(condition: rules.Reads) -> Check:
    wanted, metric, above = _series(condition.metric, condition.labels), condition.metric, condition.above

    def check(observation: Observation) -> CheckResult:
        values = observation.view.values
        outcome: CheckResult = None
        for series in wanted:
            value = values.get(series)
            if value is not None:
                if value > above:
                    return _say(condition.says, series, value)
                outcome = False
        # Where a family names one state out of several, the others have no series.
        if outcome is None and metric.names_state and observation.view.family(metric):
            return False
        return outcome

    return check


class _Gains:
    __slots__ = ("_condition", "_event", "_gains", "_last", "_wanted")

    def __init__(self, condition: rules.Gains) -> None:
        self._condition = condition
        self._wanted = _series(condition.metric, condition.labels)
        # The last value of each series, and when it was seen.
        self._last: dict[Series, tuple[float, float]] = {}
        # The time and size of each gain in the window.
        self._gains: deque[tuple[float, float]] | None = None
        self._event: PastEvent | None = None

    def __call__(self, observation: Observation) -> CheckResult:
        condition, values, now = self._condition, observation.view.values, observation.snapshot.at
        for series in self._wanted:
            value = values.get(series)
            if value is not None:
                (last, seen_at), self._last[series] = self._last.get(series, (value, now)), (value, now)
                if value > last:
                    self._note(series, value - last, now - seen_at, observation)
        if condition.above is None:
            return self._event or False
        while self._gains and self._gains[0][0] <= now - rules.WINDOW_SECONDS:
            self._gains.popleft()
        if not self._gains:
            return False
        allowed, total = condition.above, sum(gain for _, gain in self._gains)
        if condition.per_pcie_bit:
            bits = values.get(_LANES, 0) * values.get(_RATE, 0) or MAX_PCIE_BITS
            allowed = math.ceil(allowed * bits * rules.WINDOW_SECONDS)
        return _say(condition.says, self._wanted[0], round(total)) if total > allowed else False

    def _note(self, series: Series, gain: float, seconds: float, observation: Observation) -> None:
        if self._condition.above is None:
            self._event = PastEvent(_say(self._condition.says, series, gain), observation.view.read_at)
            return
        self._gains = self._gains or deque()
        # After a gap that is longer than the window, only a part of the gain fell within it.
        share = rules.WINDOW_SECONDS / max(seconds, rules.WINDOW_SECONDS)
        self._gains.append((observation.snapshot.at, gain * share))


def _occurs(condition: rules.Occurs) -> Check:
    wanted = frozenset(_series(condition.metric, condition.labels))

    def check(observation: Observation) -> CheckResult:
        for event in reversed(observation.view.events):
            if event.series in wanted:
                return PastEvent(_say(condition.says, event.series, 1), event.at)
        return False

    return check


def _logged(condition: rules.Logged) -> Check:
    def check(observation: Observation) -> CheckResult:
        device, latest = observation.view.device, None
        for line in observation.snapshot.log:
            own = device.pci_address.startswith(line.address) if line.address else device == NODE
            if line.pattern == condition.pattern and own:
                latest = PastEvent(f"the kernel logged: {line.text}", line.at)
            elif line.pattern == condition.until and (own or not line.address):
                latest = None
        return latest or False

    return check


def _falls_short(condition: rules.FallsShort) -> Check:
    (series,) = _series(condition.metric, condition.labels)
    limit_series = condition.limit and condition.limit.series(*condition.labels)
    excuses = [m.THROTTLED.series(reason) for reason in condition.excuses]

    def check(observation: Observation) -> CheckResult:
        get = observation.view.values.get
        value, limit = get(series), get(limit_series) if limit_series else condition.fixed_limit
        if not (value and limit):
            return None
        if value >= limit * condition.share:
            return False
        power = get(_POWER)
        draws = power is None or power >= condition.least_power * get(_POWER_LIMIT, 0)
        loaded = (get(_UTILIZATION, 0) >= BUSY and draws) or get(_TRANSFER, 0) >= BUSY
        if not loaded or any(map(get, excuses)):
            return None
        return _say(
            condition.says, series, round(value / condition.unit, 1), round(limit / condition.unit, 1)
        )

    return check


class _LinksDown:
    __slots__ = ("_known", "_optional", "_searched", "_were_up")

    def __init__(self, condition: rules.LinksDown) -> None:
        self._optional = condition.optional
        self._were_up: set[Series] = set()
        self._known: list[Series] = []
        self._searched = 0, 0.0

    def __call__(self, observation: Observation) -> CheckResult:
        view, values = observation.view, observation.view.values
        # Searching every value at every poll would cost more than all the other rules.
        if (searched := (len(values), observation.snapshot.at // rules.WINDOW_SECONDS)) != self._searched:
            self._searched, self._known = searched, [s for s in values if s.metric is m.LINK_UP]
        if self._known and self._were_up.issuperset(self._known) and all(map(values.get, self._known)):
            return False
        up = [series for series in self._known if values.get(series)]
        self._were_up.update(up)
        down = [series for series in self._known if values.get(series) == 0]
        if not down:
            return False if up else None
        alike = (other for other in observation.snapshot.devices if other.device.model == view.device.model)
        needed = not re.search(self._optional, view.device.model, re.IGNORECASE)
        # A link to the CPU says nothing of the links to other devices, which a guest may not be given.
        kinds = {series.labels[0].rstrip("0123456789") for series in up}
        if up and (needed or any(sum(other.family(m.LINK_UP).values()) > len(up) for other in alike)):
            faulty = [s for s in down if s in self._were_up or s.labels[0].rstrip("0123456789") in kinds]
        else:
            faulty = [series for series in down if series in self._were_up]
        names = ", ".join(series.labels[0] for series in faulty)
        return f"of its {len(up) + len(down)} links, these are down: {names}" if faulty else False


_MAKERS: dict[type, Callable[[Any], Check]] = {
    rules.InState: _in_state,
    rules.Reads: _reads,
    rules.Gains: _Gains,
    rules.Occurs: _occurs,
    rules.Logged: _logged,
    rules.FallsShort: _falls_short,
    rules.LinksDown: _LinksDown,
}
