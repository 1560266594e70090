"""A report for a terminal, as JSON and as CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from datetime import datetime, timezone
from typing import Any

from exporter.commands.report import words
from exporter.commands.report.model import DeviceRow, HolderRow, Report, Usage
from exporter.commands.report.words import figure, percent
from exporter.commands.shared import reports
from exporter.model.verdicts import KINDS
from exporter.util.text import counted, printable

VERSION = 1
HOUR, KWH, GIB = 3600, 3.6e6, 2**30
MAX_STRAGGLERS = 8
FIGURES = ("Device-hours", "Idle", "Wasted hours", "kWh", "Peak GiB", "Delivered")


def figures(usage: Usage) -> tuple[str, ...]:
    return (
        figure(usage.held, HOUR),
        percent(usage.idle_share),
        figure(usage.wasted, HOUR),
        figure(usage.joules, KWH),
        figure(usage.peak_memory, GIB),
        percent(usage.delivered_share),
    )


def summary(report: Report) -> str:
    nodes = counted(len({row.node for row in report.devices}), "node")
    size = (
        f"{counted(len(report.devices), 'device')} on {nodes}"
        if report.devices
        else counted(len(report.holders), "holder")
    )
    period = f"{words.moment(report.start)} to {words.moment(report.end)} ({words.duration(report.end - report.start)})"
    return ", ".join(filter(None, (report.details, size, period)))


def verdicts(usage: Usage) -> list[tuple[str, float]]:
    return sorted(
        ((kind, share) for kind in usage.verdicts if (share := usage.share_of(kind)) >= 0.005),
        key=lambda pair: -pair[1],
    )


def sections(report: Report) -> dict[str, list[str]]:
    """The sentences of a report, under their headings."""
    found = [
        f"{one.device.title} ({one.device.device}): {'; '.join(one.evidence)}." for one in report.stragglers
    ]
    more = len(found) - MAX_STRAGGLERS
    findings = []
    for name, seconds in report.usage.findings.items():
        places = [row.title for row in report.devices if name in row.usage.findings]
        where = f", on {'; '.join(places[:3])}" if places else ""
        if len(places) > 3:
            where += f" and {len(places) - 3:,} more"
        findings.append(f"{name} for {figure(seconds, HOUR)} device-hours{where}.")
    if more > 0:
        found = [*found[:MAX_STRAGGLERS], f"And {more:,} more."]
    elif report.devices and not found:
        found = [report.no_straggler]
    every = {
        "Straggler": found,
        "Advice": report.advice,
        "Health findings": findings or ["None."],
        "Gaps in the data": report.gaps,
    }
    return {heading: lines for heading, lines in every.items() if lines}


def table(report: Report, most: int) -> tuple[list[tuple[str, ...]], str]:
    """The heading and the rows, and what was left out."""

    def cells(usage: Usage) -> tuple[str, ...]:
        return *figures(usage), next((kind for kind, _ in verdicts(usage)), words.UNKNOWN)

    rows: list[tuple[str, ...]]
    if report.holders:
        head: tuple[str, ...] = ("Holder", "Account", "Devices")
        rows = [
            (row.holder.title, row.holder.account or "-", f"{row.devices:,}", *cells(row.usage))
            for row in report.holders[:most]
        ]
    else:
        head, devices = ("Node", "GPU", "Model"), report.devices
        if len(devices) > most:
            named = {id(one.device) for one in report.stragglers}
            devices = sorted(devices, key=lambda row: (id(row) not in named, -round(row.usage.wasted or 0)))[
                :most
            ]
        rows = [
            (
                row.node,
                "/".join(filter(None, (row.gpu_id or row.device, row.partition))),
                row.model,
                *cells(row.usage),
            )
            for row in devices
        ]
    more = len(report.holders or report.devices) - len(rows)
    return [
        (*head, *FIGURES, "Mostly"),
        *rows,
    ], f"{more:,} that wasted less are only in the CSV and JSON forms." if more else ""


def as_text(report: Report, most: int) -> str:
    lines = [report.title, summary(report), *([reports.SIMULATED] if report.simulated else []), ""]
    lines += reports.table([FIGURES, figures(report.usage)]).split("\n")
    lines += (
        "",
        "Time by verdict",
        "  " + ", ".join(f"{kind} {share:.0%}" for kind, share in verdicts(report.usage)),
    )
    for heading, sentences in sections(report).items():
        lines += heading, *(f"  {sentence}" for sentence in sentences)
    rows, left_out = table(report, most)
    return (
        "\n".join(map(printable, (*lines, "", *reports.table(rows).split("\n"), *filter(None, [left_out]))))
        + "\n"
    )


def _numbers(usage: Usage) -> dict[str, float | None]:
    def per(value: float | None, unit: float = 1) -> float | None:
        return None if value is None else round(value / unit, 9) + 0

    return {
        "device_hours": per(usage.held, HOUR),
        "busy_hours": per(usage.busy, HOUR),
        "idle_share": per(usage.idle_share),
        "wasted_hours": per(usage.wasted, HOUR),
        "energy_kwh": per(usage.joules, KWH),
        "peak_memory_bytes": None if usage.peak_memory is None else round(usage.peak_memory),
        "compute_delivered": per(usage.delivered_share),
    }


def _names(row: DeviceRow | HolderRow) -> dict[str, Any]:
    if isinstance(row, DeviceRow):
        return {
            name: getattr(row, name) for name in ("node", "gpu_id", "vendor", "device", "partition", "model")
        }
    labels = row.holder._asdict()
    return {name: labels[name] for name in labels if name not in ("container", "process", "unit")} | {
        "devices": row.devices
    }


def _hours(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(value / HOUR, 9) for name, value in seconds.items()}


def as_json(report: Report, most: int) -> str:
    def described(usage: Usage) -> dict[str, Any]:
        return {
            **_numbers(usage),
            "verdict_hours": _hours(usage.verdicts),
            "finding_hours": _hours(usage.findings),
        }

    start, end = (
        datetime.fromtimestamp(t, timezone.utc).isoformat(timespec="seconds")
        for t in (report.start, report.end)
    )
    whole = {
        "version": VERSION,
        "title": report.title,
        "start": start,
        "end": end,
        "simulated": report.simulated,
    }
    whole |= described(report.usage) | {"advice": report.advice, "gaps": report.gaps}
    if report.devices:
        whole["stragglers"] = [_names(one.device) | {"evidence": one.evidence} for one in report.stragglers]
        whole["no_straggler"] = report.no_straggler or None
    rows: list[DeviceRow | HolderRow] = [*report.devices, *report.holders]
    whole["devices" if report.devices else "holders"] = [_names(row) | described(row.usage) for row in rows]
    return json.dumps(whole, indent=2) + "\n"


def as_csv(report: Report, most: int) -> str:
    evidence = {id(one.device): "; ".join(one.evidence) for one in report.stragglers}
    every: list[DeviceRow | HolderRow] = [*report.devices, *report.holders]
    rows = [
        _names(row)
        | _numbers(row.usage)
        | _hours({f"{kind}_verdict_hours": row.usage.verdicts.get(kind, 0) for kind in KINDS})
        | {"findings": "; ".join(row.usage.findings)}
        | ({"straggler": evidence.get(id(row), "")} if report.devices else {})
        | ({"simulated": "true"} if report.simulated else {})
        for row in every
    ]
    file = io.StringIO()
    csv.writer(file).writerows([rows[0], *(map(_cell, row.values()) for row in rows)])
    return file.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run a name such as `=cmd()`. An apostrophe in front keeps it text."""
    return re.sub(r"^(?=\s*[=+\-@'])", "'", printable(value)) if isinstance(value, str) else value
