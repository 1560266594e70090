"""What is kept of the polls during a command, and the few lines that are printed at its end."""

from __future__ import annotations

import os
import textwrap
from collections import Counter, defaultdict

from exporter.commands.run.choice import Choice
from exporter.commands.run.holder import CommandStage
from exporter.commands.shared import reports
from exporter.commands.shared.usage import advice, forms, stragglers, words
from exporter.commands.shared.usage.families import DETAILS, FIELDS, enter, missing
from exporter.commands.shared.usage.model import DeviceRow, Report, Usage, total
from exporter.linux.hostname import node_name
from exporter.model import catalogue as m
from exporter.model.allocation import Place
from exporter.model.health import Finding
from exporter.model.snapshot import Snapshot
from exporter.util.text import printable

MOST_POINTS, WIDTH = 240, 110
NO_DEVICE = "No accelerator that the command may use was found."
_COUNTED = FIELDS | DETAILS


class Record:
    def __init__(self, first: Snapshot) -> None:
        self._ids = {view.device.key: str(gpu_id) for gpu_id, view in enumerate(first.devices)}
        self._last = first
        self._faults: dict[tuple[str, str], Finding] = {}
        # The latest evidence for each of the host's causes.
        self._evidence: dict[str, str] = {}
        # The time, and the totals of held, busy and energy then, of every `_every`-th poll.
        self._points: list[tuple[float, float, float, float]] = []
        self._polls, self._every = 0, 1

    def add(self, snapshot: Snapshot) -> None:
        self._last, self._polls = snapshot, self._polls + 1
        for view in snapshot.devices:
            self._faults |= {(view.device.id, finding.name): finding for finding in view.health.findings}
            self._evidence |= {wait.reason: wait.evidence for waits in view.waits.values() for wait in waits}
        if self._polls % self._every == 0:
            sums: defaultdict[object, float] = defaultdict(float)
            for view in snapshot.devices:
                for series, value in view.accounts.items():
                    sums[series.labels[-1] if series.metric is m.WORKLOAD_ACTIVITY else series.metric] += (
                        value
                    )
            self._points.append(
                (snapshot.wall_clock, sums[m.WORKLOAD_ALLOCATED], sums["busy"], sums[m.WORKLOAD_ENERGY])
            )
        if len(self._points) > MOST_POINTS:
            self._points, self._every = self._points[::2], 2 * self._every

    def report(
        self, command: list[str], span: tuple[float, float], status: int, chosen: Choice, stage: CommandStage
    ) -> Report:
        # Where the guess at the library's order was wrong, the devices that were used are the command's.
        places = stage.used if stage.used & set(chosen.possible) else set(chosen.places)
        rows, seconds = self._rows(places), span[1] - span[0]
        whole, (found, why_none) = total(row.usage for row in rows), stragglers.find(rows)
        main = max(whole.causes, key=whole.causes.__getitem__, default="")
        shared = [row for row in rows if Place((row.vendor, row.device), row.partition) in stage.shared]
        faults = [
            f"{device} {name} ({one.level}): {one.evidence}. {one.advice}"
            for (device, name), one in self._faults.items()
        ]
        report = Report(
            # The arguments may hold secrets, and a report is passed on.
            title=os.path.basename(command[0]),
            start=span[0],
            end=span[1],
            usage=whole,
            details=f"exit status {status}",
            simulated=self._last.simulated,
            devices=rows,
            stragglers=found,
            no_straggler=why_none,
            advice=list(advice.advise(rows, whole, seconds)) if rows else [],
            gaps=list(missing([row.usage for row in rows], "devices")) if rows else [NO_DEVICE],
            faults=faults,
        )
        if main and whole.causes[main] >= advice.SOME_CAUSE * whole.held:
            report.cause = f"{main}, for {whole.causes[main] / whole.held:.0%} of the time: {self._evidence.get(main, '')}."
        if shared:
            names = "; ".join(row.title for row in shared)
            report.gaps.append(
                f"Other processes shared {names}. Busy time, energy and verdicts include theirs."
            )
        report.more = {
            "exit_status": status,
            "seconds": round(seconds, 3),
            "main_cause": report.cause or None,
        }
        report.more |= {"faults": faults, "shared": [row.device for row in shared]}
        report.step = self._every * self._last.interval
        for (before, *earlier), (at, *later) in zip(self._points, self._points[1:], strict=False):
            for name, first, second in zip(("held", "busy", "watts"), earlier, later, strict=True):
                report.curves.setdefault(name, {})[min(at, span[1])] = (second - first) / max(
                    at - before, 1e-3
                )
        return report

    def _rows(self, places: set[Place]) -> list[DeviceRow]:
        rows = []
        for view in self._last.devices:
            for place in sorted(place for place in places if place.device == view.device.key):
                usage = Usage()
                for series, value in view.accounts.items():
                    if series.metric in _COUNTED and series.partition == place.partition:
                        enter(usage, series.metric, dict(series.pairs), value)
                usage.delivering = 0 if usage.delivered is None else usage.held
                names = {"vendor": view.device.vendor, "device": view.device.id, "partition": place.partition}
                row = DeviceRow(
                    node=node_name(),
                    **names,
                    gpu_id=self._ids.get(place.device, ""),
                    model=view.device.model,
                    usage=usage,
                )
                rows += [row] if usage.held else []
        return rows


def as_text(report: Report) -> str:
    usage, took = (
        report.usage,
        f"accel-exporter: {report.title} took {words.duration(report.end - report.start)}",
    )
    if not report.devices:
        return printable(f"{took}. {NO_DEVICE}") + "\n"
    models = " and ".join(
        f"{count} x {model}" for model, count in Counter(row.model for row in report.devices).items()
    )
    figures = (
        usage.joules is not None and f"{words.figure(usage.joules, forms.KWH)} kWh",
        usage.peak_memory is not None and f"peak memory {words.figure(usage.peak_memory, forms.GIB)} GiB",
        usage.busy_share is not None and f"busy {usage.busy_share:.0%}",
        f"MFU {'not known' if usage.delivered_share is None else words.percent(usage.delivered_share)}",
    )
    lines = [
        ("Note", reports.SIMULATED if report.simulated else ""),
        ("Used", ", ".join(figure for figure in figures if figure)),
        ("Time", ", ".join(f"{kind} {share:.0%}" for kind, share in forms.verdicts(usage))),
        ("Cause", report.cause),
        *(("Fault", fault) for fault in report.faults),
        *(("Slower", f"{one.device.title}: {'; '.join(one.evidence)}.") for one in report.stragglers),
        *(("Note", gap) for gap in report.gaps),
        *(("Try", sentence) for sentence in report.advice),
    ]
    wrapped = (
        textwrap.fill(
            printable(text),
            WIDTH,
            initial_indent=f"  {name + ':':<8}",
            subsequent_indent=" " * 10,
            break_on_hyphens=False,
        )
        for name, text in lines
        if text
    )
    return "\n".join((printable(f"{took} on {models}"), *wrapped)) + "\n"
