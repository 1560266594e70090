"""What the store knows of each card. A card is known by its serial number, in whichever node and slot it was at the time."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import Any

from msgspec import Struct

from exporter.commands.report.period import Period
from exporter.commands.report.prometheus.selectors import JOBS, WHO, Scope, holder_of
from exporter.commands.report.prometheus.tally import TallyReader
from exporter.commands.shared.prometheus import Labels, Rows, Store, any_of, matchers, windows
from exporter.model import catalogue as m
from exporter.model.allocation import Holder
from exporter.model.metric import Metric
from exporter.usage.tally import is_listed

# The period is looked at in this many steps. A finding is seen however short it is.
STEPS, SHORTEST_STEP = 500, 60
LOADED = 0.9
SLOT, CARD = "instance,vendor,device", "serial,uuid,model,simulated"
# These say nothing of the card itself.
NOT_THE_CARDS = (
    'finding!~"no_driver|fabric_down|fabric_degraded|peer_recovery|pcie_fatal_nearby|leftover_memory"'
)

Series = frozenset[tuple[str, str]]


class Card(Struct, kw_only=True):
    """`node` and `device` are where it was last. The means are of the time under load."""

    serial: str
    uuid: str
    vendor: str
    model: str
    node: str
    device: str
    simulated: bool
    slots: int = 0
    # How often each finding began, by its level.
    failed: dict[str, int] = {}
    degraded: dict[str, int] = {}
    to_replace: bool = False
    seconds_out: float = 0
    jobs_hit: set[Holder] = set()
    seconds_hit: float = 0
    seconds_loaded: float = 0
    celsius: float | None = None
    hertz: float | None = None
    watts: float | None = None
    # Corrected ECC errors in the first and the second half of the period.
    errors_before: float | None = None
    errors_after: float | None = None
    signs: list[str] = []


def _key(labels: Labels) -> object:
    return labels.get("uuid") or labels.get("serial") or tuple(map(labels.get, SLOT.split(",")))


class History:
    def __init__(self, store: Store, common: str, period: Period) -> None:
        self._store, self._scope, self._period = store, Scope(common=common), period
        self._step = max(math.ceil(period.seconds / STEPS), SHORTEST_STEP)
        info = f"max by ({SLOT},{CARD}) (count_over_time({self._of(m.DEVICE_INFO)}[{self._step}s]))"
        # Of a step in which a card was swapped, the one that was there for longer has all. `^ 0` would not do to make
        # that 1, since in VictoriaMetrics it also makes a missing value 1.
        self._info = f"(topk by ({SLOT}) (1, {info}) * 0 + 1)"
        self._cards: dict[object, Card] = {}
        # The last card with a name that each slot has had.
        self._unnamed: dict[object, object] = {}

    def cards(self) -> list[Card]:
        self._find()
        if self._cards:
            self._add_findings()
            self._add_means()
        return list(self._cards.values())

    def _of(self, metric: Metric, *only: str) -> str:
        return self._scope.selectors(metric, *only)[0]

    def _by_card(self, expression: str, info: str = "") -> str:
        return f"({expression}) * on ({SLOT}) group_left ({CARD}) {info or self._info}"

    def _over_period(self, query: Callable[[int], str], span: tuple[int, int] | None = None) -> Rows:
        """`query` is given a number of seconds. A series has a row for each month or so."""
        return [
            row
            for when, seconds in windows(*span or self._period[:2])
            for row in self._store.one(when, query(seconds))
        ]

    def _find(self) -> None:
        seen = f"max by ({SLOT},{CARD}) (timestamp({self._of(m.DEVICE_INFO)}))"
        rows = self._over_period(lambda seconds: f"{seen} or max_over_time({seen}[{seconds}s:{self._step}s])")
        rows.sort(key=lambda row: row[1])
        named = {
            (labels.get("instance"), labels.get("device"))
            for labels, _ in rows
            if isinstance(_key(labels), str)
        }
        slots: defaultdict[object, set[object]] = defaultdict(set)
        for labels, _ in rows:
            get, key = labels.get, _key(labels)
            slot = get("instance"), get("device")
            if isinstance(key, str) or slot not in named:
                slots[key].add(slot)
                facts: dict[str, Any] = {
                    name: get(name, "") for name in ("serial", "uuid", "vendor", "model", "device")
                }
                self._cards[key] = Card(
                    **facts, node=get("instance", ""), simulated="simulated" in labels, slots=len(slots[key])
                )
            if isinstance(key, str):
                self._unnamed[tuple(map(get, SLOT.split(",")))] = key

    def _card_rows(self, query: str) -> Iterator[tuple[Card, Labels, dict[float, float]]]:
        start, end, _ = self._period
        # The last step ends with the period.
        first = end - (end - start - 1) // self._step * self._step
        for labels, values in self._store.over([query], first, end, self._step):
            # A card that is dead gives no serial number, and is the last one that did in its slot.
            if card := self._cards.get(_key(labels)) or self._cards.get(self._unnamed.get(_key(labels))):
                yield card, labels, values

    def _add_findings(self) -> None:
        step, findings = f"[{self._step}s]", self._of(m.DEVICE_FINDING, NOT_THE_CARDS)
        sick = self._over_period(
            lambda seconds: f"count by (instance) (count_over_time({findings}[{seconds}s]))"
        )
        if not sick:
            return
        # Where they are too many to name, all nodes are asked about.
        first, *more = any_of("instance", {labels.get("instance", "") for labels, _ in sick})
        nodes = "" if more else first
        info = self._info.replace(self._of(m.DEVICE_INFO), self._of(m.DEVICE_INFO, nodes))
        # By card, level and finding: the steps in which it was in force, each with the card's slot.
        steps: defaultdict[tuple[int, str, str], dict[float, str]] = defaultdict(dict)
        cards = {}
        in_force = f"max by ({SLOT},finding,level,action,hit) (max_over_time({findings}{step}))"
        for card, labels, values in self._card_rows(self._by_card(in_force, info)):
            cards[id(card)] = card
            slot = matchers({name: labels.get(name, "") for name in SLOT.split(",")})
            steps[id(card), labels["level"], labels["finding"]] |= dict.fromkeys(values, slot)
            card.to_replace |= labels.get("action") == "replace"
            card.jobs_hit |= set(_named_in(labels.get("hit", ""))) if labels["level"] == "failed" else set()
        for (number, level, name), own in steps.items():
            counts = cards[number].failed if level == "failed" else cards[number].degraded
            runs = _runs(sorted(own), 1.5 * self._step)
            counts[name] = sum(self._beginnings(own[first], name, level, first, last) for first, last in runs)
        failed = self._of(m.DEVICE_FINDING, NOT_THE_CARDS, 'level="failed"')
        scrapes = f"max by ({SLOT}) (count_over_time({self._of(m.DEVICE_UP, nodes)}{step}))"
        share = f"max by ({SLOT}) (count_over_time({failed}{step})) / {scrapes}"
        for card, _, values in self._card_rows(self._by_card(share, info)):
            card.seconds_out += self._step * sum(min(value, 1) for value in values.values())
        held = self._of(m.WORKLOAD_FINDING, NOT_THE_CARDS, 'level="failed"')
        holders = f"max by (vendor,device,{','.join(WHO)}) (max_over_time({held}{step}) * 0 + 1)"
        for card, labels, _ in self._card_rows(self._by_card(holders, info)):
            card.jobs_hit |= {_job(holder_of(labels))} if is_listed(holder_of(labels)) else set()
        self._add_hours_hit()

    def _beginnings(self, slot: str, name: str, level: str, first: float, last: float) -> int:
        """How often a finding began in a run of steps. Within one step, a card can be reset and fail again."""
        if self._step == SHORTEST_STEP:
            return 1
        finding = self._of(m.DEVICE_FINDING, slot, matchers({"finding": name, "level": level}))
        # While the exporter is away or the card is `unknown`, the finding's absence does not show that it has ended.
        judged = self._of(m.DEVICE_HEALTH, slot, 'level!="unknown"')
        query = f"max({finding}) or max({judged}) * 0"
        rows = self._store.over([query], max(first - self._step, self._period.start), last, SHORTEST_STEP)
        seen = {at: value for _, values in rows for at, value in values.items()}
        return max(sum(bool(value) for value, _ in groupby(seen[at] for at in sorted(seen))), 1)

    def _add_hours_hit(self) -> None:
        """A job that a fault hit loses the time of all of its devices."""
        theirs = self._scope.of_holders({job for card in self._cards.values() for job in card.jobs_hit})
        held: defaultdict[Holder, float] = defaultdict(float)
        for (holder, _), usage in (
            TallyReader(self._store, theirs, self._period).tally().entries.items() if theirs.matchers else ()
        ):
            held[_job(holder)] += usage.held
        for card in self._cards.values():
            card.seconds_hit = sum(held[job] for job in card.jobs_hit)

    def _add_means(self) -> None:
        step, whole = self._step, 'partition=""'
        info = (
            f"(topk by ({SLOT}) (1, max by ({SLOT},{CARD}) (timestamp({self._of(m.DEVICE_INFO)}))) * 0 + 1)"
        )
        loaded = f"max by ({SLOT}) ({self._of(m.UTILIZATION, whole)}) >= {LOADED}"
        gauges = {
            "celsius": self._of(m.TEMPERATURE, 'sensor="chip"'),
            "hertz": self._of(m.CLOCK, 'domain="core"'),
            "watts": self._of(m.POWER),
        }
        counts: defaultdict[Series, float] = defaultdict(float)
        # By gauge and series: its means, each with the number of steps that it is of.
        means: defaultdict[tuple[str, Series], list[tuple[float, float]]] = defaultdict(list)
        for when, seconds in windows(*self._period[:2]):
            queries = {"count": f"count_over_time(({self._by_card(loaded, info)})[{seconds}s:{step}s])"}
            for name, gauge in gauges.items():
                under_load = self._by_card(f"max by ({SLOT}) ({gauge}) and ({loaded})", info)
                queries[name] = f"avg_over_time(({under_load})[{seconds}s:{step}s])"
            answers = self._store.at(when, queries)
            own = {frozenset(labels.items()): count for labels, count in answers.pop("count")}
            counts.update({series: counts[series] + count for series, count in own.items()})
            for name, rows in answers.items():
                for labels, mean in rows:
                    series = frozenset(labels.items())
                    means[name, series].append((mean, own.get(series, 1)))
        # A card that has moved has the means of the slot in which it worked the most.
        for name, series in sorted(means, key=lambda key: counts[key[1]]):
            if card := self._cards.get(_key(dict(series))):
                pairs = means[name, series]
                setattr(
                    card, name, sum(mean * count for mean, count in pairs) / sum(count for _, count in pairs)
                )
                card.seconds_loaded = step * counts[series]
        self._add_corrected_errors(info)

    def _add_corrected_errors(self, info: str) -> None:
        errors, step = self._of(m.ECC_ERRORS, 'type="corrected"'), self._step
        gained = self._by_card(f"max by ({SLOT}) (clamp_min({errors} - {errors} offset {step}s, 0))", info)
        end, half = self._period.end, max(self._period.seconds // 2, 1)
        for name, last in (("errors_before", end - half), ("errors_after", end)):
            rows = self._over_period(
                lambda seconds: f"sum_over_time(({gained})[{seconds}s:{step}s])", (last - half, last)
            )
            for labels, value in rows:
                if card := self._cards.get(_key(labels)):
                    setattr(card, name, (getattr(card, name) or 0) + value)


def _runs(times: list[float], gap: float) -> Iterator[tuple[float, float]]:
    """The first and the last time of each run of them that has no longer gap."""
    first = times[0]
    for earlier, later in pairwise(times):
        if later - earlier > gap:
            yield first, earlier
            first = later
    yield first, times[-1]


def _job(holder: Holder) -> Holder:
    return Holder(**{name: getattr(holder, name) for name in ("namespace", "pod", *JOBS)})


def _named_in(hit: str) -> Iterator[Holder]:
    """The jobs and pods in a finding's label `hit`. One that the fault ended at once has no time under the finding."""
    for title in re.sub(r" and \d+ more$", "", hit).split(", "):
        if match := re.fullmatch(r"(Slurm|PBS|LSF) job (.+)", title):
            yield Holder(**{f"{match[1].lower()}_job": match[2]})
        elif match := re.fullmatch(r"([^/]+)/([^/]+)", title):
            yield Holder(match[1], match[2])
