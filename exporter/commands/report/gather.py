"""Makes a report from a few dozen queries at most, however large the job or the fleet."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from exporter.commands.report.fleet import Fleet, unbilled_gaps
from exporter.commands.report.groups import Grouping
from exporter.commands.report.period import Period
from exporter.commands.report.selectors import WHO, Place, Scope, holder_of
from exporter.commands.report.store import Store, one_of, quoted
from exporter.commands.report.tally import Tally, is_listed
from exporter.commands.shared.usage import advice, stragglers, words
from exporter.commands.shared.usage.families import missing
from exporter.commands.shared.usage.model import DeviceRow, HolderRow, Report, Usage, total
from exporter.commands.shared.usage.prices import Prices
from exporter.model import catalogue as m
from exporter.model.allocation import Holder
from exporter.util.text import counted

POINTS = 120
# The shortest span in which two scrapes are expected.
TWO_SCRAPES_SECONDS = 130
CURVES = {
    "held": (m.WORKLOAD_ALLOCATED, ""),
    "busy": (m.WORKLOAD_ACTIVITY, 'activity="busy"'),
    "watts": (m.WORKLOAD_ENERGY, ""),
}


class Question(NamedTuple):
    store: Store
    scope: Scope
    period: Period
    title: str
    prices: Prices | None = None
    by: Sequence[str] = ()

    def tally(self, *, detail: bool = False) -> Tally:
        tally = Tally(self.store, self.scope, self.period, detail=detail, by_model="model" in self.by)
        if detail or self.prices or "model" in self.by:
            tally.find_models()
        if self.prices:
            tally.apply(self.prices)
        return tally

    def jobs(self) -> dict[Holder, tuple[str, str]]:
        """Each Slurm job's place in its array, and its name."""
        start, _, now = self.period
        each = self.scope.each("max_over_time", m.WORKLOAD_JOB, now - start)
        rows = self.store.one(now, f"count by ({','.join(WHO)},job_name,array_job,array_task) {each}")
        return {
            holder_of(labels): (
                "{array_job}_{array_task}".format_map(labels) if "array_task" in labels else "",
                labels.get("job_name", ""),
            )
            for labels, _ in rows
        }


def job_matchers(store: Store, common: str, period: Period, job: str) -> list[str]:
    """`123_4` is a task of a Slurm array, and `123` all of its tasks. PBS adds its server's name to a job's number."""
    ids = {job}
    if match := re.fullmatch(r"(\d+)(?:_(\d+))?", job, re.ASCII):
        only = f'array_job="{match[1]}"' + (f',array_task="{match[2]}"' if match[2] else "")
        each = Scope([only], common).each("max_over_time", m.WORKLOAD_JOB, period.now - period.start)
        ids |= {
            labels.get("slurm_job", job)
            for labels, _ in store.one(period.now, f"count by (slurm_job) {each}")
        }
    pbs = one_of((job,))[:-1] + r'(\\..*)?"'
    return [f"slurm_job=~{one_of(sorted(ids))}", f"pbs_job=~{pbs}", f"lsf_job={quoted(job)}"]


def of_job(question: Question) -> Report | None:
    store, scope, period = question[:3]
    fleet, tally = Fleet(store, scope.common, period), question.tally(detail=True)
    devices: dict[Place, DeviceRow] = {}
    for entry, usage in tally.entries.items():
        (gpu_id, model), place = tally.identity(entry), entry[1]
        row = devices.setdefault(
            place, DeviceRow(**place._asdict(), gpu_id=gpu_id, model=model, usage=Usage())
        )
        row.usage.add(usage)
    rows = sorted(
        (row for row in devices.values() if row.usage.held > 1e-6),
        key=lambda row: (_natural(row.node), row.device, row.partition),
    )
    if not rows:
        return None
    holders = {holder for holder, _ in tally.entries}
    # The tasks of an array do not wait for each other.
    found, why_none = (
        stragglers.find(rows)
        if len({one.job_id for one in holders}) < 2
        else ([], "Not looked for among an array's tasks.")
    )
    whole, spans = total(row.usage for row in rows), tally.spans or [period[:2]]
    report = Report(
        title=question.title,
        start=max(min(since for since, _ in spans), period.start),
        end=min(max(until for _, until in spans), period.end),
        usage=whole,
        details=", ".join(
            _details(holders, question.jobs() if any(one.slurm_job for one in holders) else {})
        ),
        simulated=tally.simulated,
        prices=question.prices,
        devices=rows,
        stragglers=found,
        no_straggler=why_none,
        advice=list(
            advice.advise(
                rows,
                whole,
                max(until for _, until in spans) - max(min(since for since, _ in spans), period.start),
            )
        ),
    )
    _add_curves(report, store, scope)
    if tally.began_before:
        report.gaps += (
            "It began before the period, and that part is left out. Give a longer --since.",
            *fleet.gaps(),
        )
    report.gaps += *tally.gaps, *_scrape_gaps(report, spans), *missing([row.usage for row in rows], "devices")
    report.gaps += sorted(store.warnings)
    return report


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].rjust(12), name)


def _details(holders: set[Holder], jobs: dict[Holder, tuple[str, str]]) -> Iterator[str]:
    facts = {"name": {name for _, name in jobs.values()}}
    facts |= {
        word: {getattr(one, field) for one in holders}
        for word, field in {"user": "user", "account": "account", "partition": "slurm_partition"}.items()
    }
    for word, values in facts.items():
        if named := sorted(values - {""}):
            yield f"{word} {' and '.join(named[:3])}"
    if len(tasks := {array for array, _ in jobs.values() if array}) > 1:
        yield counted(len(tasks), "task")


def _add_curves(report: Report, store: Store, scope: Scope) -> None:
    # Whole steps from a whole second, so that the server's times equal ours.
    report.step, begin = math.ceil(max(report.end - report.start, 1) / POINTS), math.ceil(report.start)
    function, window = (
        ("rate", report.step) if report.step >= TWO_SCRAPES_SECONDS else ("irate", TWO_SCRAPES_SECONDS)
    )
    query = " or ".join(
        f'label_replace(sum{scope.each(function, metric, window, only)}, "curve", "{name}", "", "")'
        for name, (metric, only) in CURVES.items()
    )
    report.curves = {
        labels["curve"]: values
        for labels, values in store.over(query, begin, max(report.end, begin), report.step)
    }


def _scrape_gaps(report: Report, spans: Sequence[tuple[float, float]]) -> Iterator[str]:
    times = sorted(report.curves.get("held", {}))
    holes = [(a, b) for a, b in pairwise(times) if b - a > 1.5 * report.step]
    # Between the runs of a requeued job there is nothing to scrape.
    holes = [(a, b) for a, b in holes if any(since < a and b <= until for since, until in spans)]
    if holes:
        a, b = max(holes, key=lambda hole: hole[1] - hole[0])
        yield (
            f"Prometheus has no data for {counted(len(holes), 'stretch')} of the time, the longest from "
            f"{words.moment(a)} to {words.moment(b)}. What the exporters counted meanwhile is in the totals."
        )


def of_holders(question: Question, *, whole_fleet: bool) -> Report | None:
    store, scope, period = question[:3]
    fleet, tally = Fleet(store, scope.common, period), question.tally()
    usages: defaultdict[Holder, Usage] = defaultdict(Usage)
    devices: defaultdict[Holder, set[Place]] = defaultdict(set)
    for (holder, place), usage in tally.entries.items():
        if is_listed(holder):
            # A holder's containers are added up.
            own = holder._replace(container="", process="") if holder.container or holder.process else holder
            usages[own].add(usage)
            if usage.held > 1e-6:
                devices[own].add(place)
    if not devices:
        return None
    whole, unbilled = total(usages[holder] for holder in devices), fleet.unbilled(tally)
    report = Report(
        title=question.title,
        start=period.start,
        end=period.end,
        usage=whole,
        simulated=tally.simulated,
        prices=question.prices,
    )
    report.capacity = fleet.capacity(tally, unbilled) if whole_fleet else None
    report.gaps += (
        *fleet.gaps(),
        *tally.gaps,
        *unbilled_gaps(unbilled),
        *missing([usages[one] for one in devices], "holders"),
    )
    if question.by:
        grouping = Grouping(store, scope.common, period, tally)
        report.groups = grouping.rows(question.by)
        report.gaps += grouping.gaps
    else:
        jobs = question.jobs() if any(holder.slurm_job for holder in devices) else {}
        report.holders = [
            HolderRow(holder, len(own), usages[holder], *jobs.get(holder, ()))
            for holder, own in devices.items()
        ]
        report.holders.sort(
            key=lambda row: (-round(row.usage.wasted or 0, 3), -round(row.usage.held, 3), row.holder)
        )
    report.advice = list(advice.of_holders(report.groups or report.holders, whole))
    report.gaps += sorted(store.warnings)
    return report
