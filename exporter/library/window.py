"""What is kept of the polls during one window, and the report that is made of it at its end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from exporter.config.loader import Config
from exporter.library.choice import Choice
from exporter.library.port_faults import PortFaults
from exporter.library.sharing import Sharing
from exporter.linux.hostname import node_name
from exporter.model import catalogue as m
from exporter.model.allocation import Place
from exporter.model.device import DeviceKey
from exporter.model.health import Finding
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.model.verdicts import CAUSES
from exporter.stages.accounting import AccountingStage
from exporter.usage import advice, words
from exporter.usage.families import DETAILS, FIELDS, add_series, missing
from exporter.usage.job import report_of_devices
from exporter.usage.model import Curves, DeviceRow, Report, Usage
from exporter.usage.shape import ONE_JOB, Shape

# A driver's utilization may be a mean over a whole second, and its energy counter may move in steps of a tenth of that.
# docs/library.md has the sources.
SHORTEST_SECONDS = 1
MOST_POINTS = 240
CURVES = "held", "busy", "watts"


class _Point(NamedTuple):
    """Each device's totals of `CURVES` at a time on the wall clock."""

    time: float
    totals: dict[DeviceKey, tuple[float, float, float]]


class Window:
    """Its accounts begin at the first poll that it is given."""

    def __init__(
        self, config: Config, choice: Choice, gpu_ids: Mapping[DeviceKey, str], sharing: Sharing | None
    ) -> None:
        self._config, self._choice, self._gpu_ids = config, choice, gpu_ids
        self._sharing, self._ports = sharing, PortFaults()
        self._accounting = AccountingStage()
        self._used: set[Place] = set()
        self._shared: set[Place] = set()
        self._unsure: set[Place] = set()
        self._faults: dict[tuple[str, str], Finding] = {}
        # The latest evidence for each of the host's causes.
        self._evidence: dict[str, str] = {}
        self._points: list[_Point] = []
        self._step: float = config.settings.poll.interval
        self._first: Snapshot | None = None

    def add(self, snapshot: Snapshot, *, used: set[Place], shared: set[Place], unsure: set[Place]) -> None:
        self._last = snapshot = self._accounting.apply(snapshot, self._config)
        self._first = self._first or snapshot
        self._ports.add(snapshot)
        self._used |= used
        self._shared |= shared
        self._unsure |= unsure
        for view in snapshot.devices:
            self._faults |= {(view.device.id, finding.name): finding for finding in view.health.findings}
            self._evidence |= {wait.reason: wait.evidence for waits in view.waits.values() for wait in waits}
        if not self._points or snapshot.wall_clock - self._points[-1].time >= 0.9 * self._step:
            usages = {view.device.key: _usage(view) for view in snapshot.devices}
            totals = {key: (one.held, one.busy or 0, one.joules or 0) for key, one in usages.items()}
            self._points.append(_Point(snapshot.wall_clock, totals))
        if len(self._points) > MOST_POINTS:
            self._points, self._step = self._points[::2], 2 * self._step

    def report(self, start: float, seconds: float) -> Report:
        """It has no title."""
        first = self._first or self._last
        is_too_short = min(seconds, self._last.at - first.at) < SHORTEST_SECONDS
        rows, unread = self._rows(first)
        for row in rows if is_too_short else ():
            row.usage = _without_rates(row.usage, min(seconds / ((self._last.at - first.at) or 1), 1))
        shape = Shape("task") if self._sharing else ONE_JOB
        report = report_of_devices("", (start, start + seconds), rows, self._last.vendors.values(), shape)
        report.simulated, report.curves = self._last.simulated, self._curves(rows, start + seconds)
        report.faults = [
            f"{device} {name} ({one.level}): {one.evidence}. {one.advice}"
            for (device, name), one in self._faults.items()
        ]
        report.faults += self._ports.sentences()
        shared = [row for row in rows if Place((row.vendor, row.device), row.partition) in self._shared]
        report.gaps, report.shared = (
            list(_gaps(rows, unread, shared, is_too_short)),
            [row.device for row in shared],
        )
        if unsure := [row for row in rows if Place((row.vendor, row.device), row.partition) in self._unsure]:
            report.gaps.append(
                f"Several processes used {_titles(unsure)}, and from here it cannot be seen whose they are. "
                "Memory, busy time, energy and verdicts include all of them."
            )
        if not rows and self._sharing and self._choice.places:
            report.gaps = ["The devices that it may use are counted by other tasks on this node."]
        if rows and (late := min(first.wall_clock - start, seconds)) >= SHORTEST_SECONDS:
            report.gaps.append(
                f"The devices were slow to answer, so the first {words.duration(late)} were not watched and are in no figure."
            )
        report.advice = [] if is_too_short else report.advice
        causes, held = report.usage.causes, report.usage.held
        # Of causes that held equally long, the first in the table.
        if (
            causes
            and causes.get(main := max(CAUSES, key=lambda reason: round(causes.get(reason, 0) / held, 2)), 0)
            >= advice.SOME_CAUSE * held
        ):
            report.cause = (
                f"{main}, for {causes[main] / held:.0%} of the time: {self._evidence.get(main, '')}."
            )
        return report

    def _rows(self, first: Snapshot) -> tuple[list[DeviceRow], list[DeviceRow]]:
        """The program's devices, and those of them that could not be read at the window's start or end."""
        # Where the guess at the library's order was wrong, the devices that were used are the program's.
        places = self._used if self._used & set(self._choice.possible) else set(self._choice.places)
        places = set(filter(self._sharing.is_ours, places)) if self._sharing else places
        up_at_first = {view.device.key for view in first.devices if view.state.up}
        rows, unread = [], []
        for view in self._last.devices:
            device = view.device
            for place in sorted(place for place in places if place.device == device.key):
                if not (usage := _usage(view, place.partition)).held:
                    continue
                was_read = view.state.up and device.key in up_at_first
                # A working device draws power, so a counter that has not moved says nothing.
                usage.joules = (usage.joules or None) if was_read else None
                row = DeviceRow(
                    node=node_name(),
                    vendor=device.vendor,
                    device=device.id,
                    partition=place.partition,
                    gpu_id=self._gpu_ids.get(device.key, ""),
                    model=device.model,
                    memory_total=view.get(m.MEMORY_TOTAL, partition=place.partition),
                    usage=usage,
                )
                rows.append(row)
                unread += [] if was_read else [row]
        return rows, unread

    def _curves(self, rows: list[DeviceRow], end: float) -> Curves:
        curves, keys = Curves({}, self._step), {(row.vendor, row.device) for row in rows}
        for earlier, later in pairwise(self._points):
            both = keys & earlier.totals.keys() & later.totals.keys()
            for column, name in enumerate(CURVES):
                gain = sum(later.totals[key][column] - earlier.totals[key][column] for key in both)
                curves.values.setdefault(name, {})[min(later.time, end)] = gain / (later.time - earlier.time)
        return curves


def _usage(view: DeviceView, partition: str | None = None) -> Usage:
    """Of one partition, or of all."""
    usage = Usage()
    for series, value in view.accounts.items():
        if (series.metric in FIELDS or series.metric in DETAILS) and partition in (None, series.partition):
            add_series(usage, series.metric, dict(series.pairs), value)
    usage.delivering = 0 if usage.delivered is None else usage.held
    return usage


def _without_rates(usage: Usage, part: float) -> Usage:
    """`part` is the window's share of the time between its first and last poll."""
    findings = {name: part * seconds for name, seconds in usage.findings.items()}
    return Usage(held=part * usage.held, peak_memory=usage.peak_memory, findings=findings)


def _gaps(
    rows: list[DeviceRow], unread: list[DeviceRow], shared: list[DeviceRow], is_too_short: bool
) -> Iterator[str]:
    if not rows:
        yield words.NO_DEVICE
    elif is_too_short:
        yield f"It was watched for under {SHORTEST_SECONDS} s, which is too short to measure energy, busy time, MFU or a verdict."
    else:
        yield from missing([row.usage for row in rows], "devices")
    if unread:
        yield f"{_titles(unread)} could not be read for all of the time. The figures are of the time that was read."
    if shared:
        yield f"Other processes shared {_titles(shared)}. Busy time, energy and verdicts include theirs."


def _titles(rows: list[DeviceRow]) -> str:
    return "; ".join(row.title for row in rows)
