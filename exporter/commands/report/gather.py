"""Makes a report from a fixed number of queries, however large the job or the fleet."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from exporter.commands.report import advice, restarts, stragglers, words
from exporter.commands.report.model import DeviceRow, HolderRow, Report, Usage, total
from exporter.commands.report.queries import JOBS, PLACE, Labels, Rows, Scope, Store, one_of
from exporter.model import catalogue as m
from exporter.model.allocation import Holder
from exporter.util.text import counted

POINTS = 120
# A holder's containers are added up.
WHO = ("namespace", "pod", *JOBS, "user", "account", "slurm_partition")
ACCOUNT = (*PLACE, "namespace", "pod", "container", "user", "since")
Key = tuple[str, ...]


def _key(labels: Labels, by: Sequence[str]) -> Key:
    return tuple(labels.get(name, "") for name in by)


def _usage_queries(scope: Scope, by: Sequence[str]) -> dict[str, str]:
    return {
        "activity": scope.gain(m.WORKLOAD_ACTIVITY, (*by, "activity")),
        "delivered": scope.gain(m.WORKLOAD_DELIVERED, by),
        "verdicts": scope.gain(m.WORKLOAD_VERDICT, (*by, "kind")),
        "findings": scope.gain(m.WORKLOAD_FINDING, (*by, "finding", "level")),
        "peak_memory": scope.highest(m.WORKLOAD_PEAK_MEMORY, by),
        "simulated": "count(" + scope.last(m.WORKLOAD_UNTIL, 'simulated="true"') + ")",
    }


def _usages(answers: Mapping[str, Rows], by: Sequence[str]) -> dict[Key, Usage]:
    """Those that held something in the period."""
    usages: defaultdict[Key, Usage] = defaultdict(Usage)
    for name in answers.keys() & {*Usage.__struct_fields__, "activity"}:
        for labels, value in answers[name]:
            usage, field = usages[_key(labels, by)], labels["activity"] if name == "activity" else name
            if isinstance(parts := getattr(usage, field), dict):
                label = (
                    labels.get("kind") or labels.get("reason") or f"{labels['finding']} ({labels['level']})"
                )
                parts |= {label: value} if value > 1e-6 else {}
            else:
                setattr(usage, field, (parts or 0) + value)
    for usage in usages.values():
        usage.delivering = 0 if usage.delivered is None else usage.held
    return {key: usage for key, usage in usages.items() if usage.held > 1e-6}


def of_job(store: Store, scope: Scope, title: str) -> Report | None:
    start = scope.end - scope.seconds
    queries = _usage_queries(scope, PLACE) | {
        "held": scope.gain(m.WORKLOAD_ALLOCATED, (*ACCOUNT, "part")),
        "joules": scope.gain(m.WORKLOAD_ENERGY, (*ACCOUNT, "part")),
        "cycles": scope.gain(m.WORKLOAD_CYCLES, PLACE),
        "throttled": scope.gain(m.WORKLOAD_THROTTLED, (*PLACE, "reason")),
        "link_errors": scope.gain(m.WORKLOAD_LINK_ERRORS, PLACE),
        "share": scope.last(m.WORKLOAD_SHARE),
        "samples": scope.samples(m.WORKLOAD_SHARE),
        "until": f"max by ({','.join(ACCOUNT)}) ({scope.last(m.WORKLOAD_UNTIL)})",
        "meter": f"max by ({','.join(ACCOUNT)}) ({scope.last(m.WORKLOAD_METER)})",
        "resumed": f"max by ({','.join(ACCOUNT)}) ({scope.last(m.WORKLOAD_RESUMED)})",
    }
    answers = store.at(scope.end, queries)
    usages = _usages(answers, PLACE)
    if not usages:
        return None
    # A device's id or model can be wrong for the first polls, so the series with the most samples counts.
    by_samples = sorted(answers["samples"], key=lambda row: row[1])
    identity = {_key(labels, PLACE): labels for labels, _ in by_samples}
    rows = [
        DeviceRow(
            node=key[0],
            vendor=key[1],
            device=key[2],
            partition=key[3],
            gpu_id=identity.get(key, {}).get("gpu_id", ""),
            model=identity.get(key, {}).get("model", ""),
            usage=usage,
        )
        for key, usage in sorted(usages.items(), key=lambda pair: (_natural(pair[0][0]), pair[0][2:]))
    ]
    # Devices are compared on what was counted, before the time of restarts is added.
    found, why_none = stragglers.find(rows)
    accounts = {key: group for key, group in _accounts(answers).items() if key[: len(PLACE)] in usages}
    betweens = {key: restarts.between(group, start, scope.end) for key, group in accounts.items()}
    for key, between in betweens.items():
        usage = usages[key[: len(PLACE)]]
        usage.held += between.held
        usage.joules = None if usage.joules is None else usage.joules + between.joules
    every = [account for group in accounts.values() for account in group]
    first = min(account.since for account in every)
    last = max(account.until or account.since for account in every)
    whole = total(usages.values())
    report = Report(
        title=title,
        start=max(first, start),
        end=last,
        usage=whole,
        details=", ".join(_details(list(identity.values()))),
        simulated=bool(answers["simulated"]),
        devices=rows,
        stragglers=found,
        no_straggler=why_none,
        advice=list(advice.advise(rows, whole)),
    )
    # Whole steps from a whole second, so that the server's times equal ours.
    report.step, begin = math.ceil(max(last - report.start, 1) / POINTS), math.ceil(report.start)
    curves = store.over(scope.curves(report.step), begin, max(last, begin), report.step)
    report.curves = {labels["curve"]: values for labels, values in curves}
    if first < start:
        report.gaps.append("It began before the period, and that part is left out. Give a longer --since.")
    report.gaps += *_restart_gaps(list(betweens.values())), *_scrape_gaps(report, every)
    report.gaps += *_missing(list(usages.values()), "devices"), *sorted(store.warnings)
    return report


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].rjust(12), name)


def _accounts(answers: Mapping[str, Rows]) -> dict[Key, list[restarts.Account]]:
    """By holder and device."""
    accounts: dict[Key, restarts.Account] = {}
    for name in ("held", "joules", "share", "until", "meter", "resumed"):
        for labels, value in answers[name]:
            if "part" not in labels:
                since = float(labels.get("since", 0))
                setattr(accounts.setdefault(_key(labels, ACCOUNT), restarts.Account(since)), name, value)
    groups: defaultdict[Key, list[restarts.Account]] = defaultdict(list)
    for key, account in accounts.items():
        groups[key[:-1]].append(account)
    return groups


def _details(identities: Sequence[Labels]) -> Iterator[str]:
    for label, name in {"user": "user", "account": "account", "slurm_partition": "partition"}.items():
        if values := sorted({labels[label] for labels in identities if label in labels}):
            yield f"{name} {' and '.join(values[:3])}"


def _restart_gaps(betweens: Sequence[restarts.Between]) -> Iterator[str]:
    if longest := max(between.seconds for between in betweens):
        count, lacking = sum(bool(b.seconds) for b in betweens), sum(b.lacks_energy for b in betweens)
        energy = (
            f"Energy lacks it on {lacking:,} of them"
            if lacking
            else "So does energy, by the devices' own counters"
        )
        yield (
            f"The exporter restarted under {counted(count, 'device')}, which left up to {words.duration(longest)} "
            f"uncounted. Hours include that time. {energy}. The other figures leave it out."
        )
    if count := sum(bool(between.cut_off) for between in betweens):
        yield f"The data of {counted(count, 'device')} stop while still held. What followed is left out."
    if count := sum(between.began_unseen for between in betweens):
        yield f"{counted(count, 'device')} may have been held before the exporter started. That time is left out."


def _scrape_gaps(report: Report, accounts: Sequence[restarts.Account]) -> Iterator[str]:
    times = sorted(report.curves.get("held", {}))
    holes = [(a, b) for a, b in pairwise(times) if b - a > 1.5 * report.step]
    # Between the runs of a requeued job there is nothing to scrape.
    holes = [(a, b) for a, b in holes if any(one.since < a and b <= (one.until or 0) for one in accounts)]
    if holes:
        a, b = max(holes, key=lambda hole: hole[1] - hole[0])
        yield (
            f"Prometheus has no data for {counted(len(holes), 'stretch')} of the time, the longest from "
            f"{words.moment(a)} to {words.moment(b)}. What the exporters counted meanwhile is in the totals."
        )


def _missing(usages: Sequence[Usage], things: str) -> Iterator[str]:
    for field, name in {"busy": "Busy time", "joules": "Energy", "delivered": "Compute delivered"}.items():
        lacking = sum(getattr(usage, field) is None for usage in usages)
        if lacking and (lacking < len(usages) or field != "delivered"):
            yield f"{name} is not known for {lacking:,} of the {len(usages):,} {things}."


def of_holders(store: Store, scope: Scope, title: str) -> Report | None:
    queries = _usage_queries(scope, WHO) | {
        "held": scope.gain(m.WORKLOAD_ALLOCATED, WHO),
        "joules": scope.gain(m.WORKLOAD_ENERGY, WHO),
        "devices": f"count by ({','.join(WHO)}) ({scope.highest(m.WORKLOAD_UNTIL, (*WHO, *PLACE))})",
        "resumed": scope.gain(m.WORKLOAD_RESUMED, WHO),
    }
    answers = store.at(scope.end, queries)
    counts = {_key(labels, WHO): int(value) for labels, value in answers["devices"]}
    rows = [
        HolderRow(holder, counts.get(key, 0), usage)
        for key, usage in _usages(answers, WHO).items()
        if (holder := Holder(**dict(zip(WHO, key, strict=True)))).pod
        or any(getattr(holder, job) for job in JOBS)
    ]
    if not rows:
        return None
    rows.sort(key=lambda row: (-(row.usage.wasted or 0), row.holder))
    whole = total(row.usage for row in rows)
    report = Report(
        title=title,
        start=scope.end - scope.seconds,
        end=scope.end,
        usage=whole,
        simulated=bool(answers["simulated"]),
        holders=rows,
        advice=list(advice.advise([], whole)),
    )
    if restarted := sum(value > 0 for _, value in answers["resumed"]):
        report.gaps.append(
            f"{counted(restarted, 'holder')} ran while an exporter started, and the time that it was down is left out "
            "here. The report of one job or pod includes it."
        )
    report.gaps += *_missing([row.usage for row in rows], "holders"), *sorted(store.warnings)
    return report


def most_wasteful(store: Store, scope: Scope, count: int) -> list[str]:
    """Matchers for the holders that wasted the most, so that only those are asked about further."""
    parts = (
        scope.parts(m.WORKLOAD_ACTIVITY, 'activity="idle"'),
        scope.parts(m.WORKLOAD_VERDICT, 'kind="stalled"'),
    )
    waste = f"sum by ({','.join(WHO)}) ({' or '.join(parts)}) unless on (pod,{','.join(JOBS)}) vector(0)"
    found = [labels for labels, _ in store.at(scope.end, {"": f"topk({count}, {waste})"})[""]]
    names = {
        label: sorted({labels[label] for labels in found if label in labels}) for label in ("pod", *JOBS)
    }
    return [
        ",".join(filter(None, (matcher, f"{label}=~{one_of(values)}")))
        for label, values in names.items()
        for matcher in scope.matchers
        if values
    ]
