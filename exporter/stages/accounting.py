"""Counts what each holder held and used. docs/workloads.md has the rules.

The time between two polls goes to those who held the device at the first of them. So no moment is counted for
two holders in turn, and a job's total is within one poll of the truth.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.model import catalogue as m
from exporter.model.allocation import Allocation, Holder
from exporter.model.device import DeviceKey, State
from exporter.model.metric import Metric, Series, Values
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.util.text import as_label
from exporter.util.timing import FRESH_INTERVALS, ReadingGap

# A holder that is first seen this soon after the start may have been counted by the exporter's last run.
STARTING_SECONDS = 10
_ENERGY, _METER, _CLOCK = m.ENERGY.series(), m.ENERGY_METER.series(), m.CLOCK.series("core")
_REPLAYS = m.PCIE_ERRORS.series("replay")
_READ = frozenset((m.THROTTLED_SECONDS, m.LINK_ERRORS, m.BOTTLENECK, m.BOTTLENECK_REASON))

Key = tuple[str, Holder]


class _Interval(Struct):
    """What one device did between two polls. `read_seconds` is `seconds` if its readings cover them, else 0."""

    view: DeviceView
    seconds: float
    read_seconds: float
    gains: Values
    # By partition.
    verdicts: dict[str, str]
    throttled: dict[str, float]


class _Account:
    """One holder on one device or partition, from `since` on."""

    def __init__(self, allocation: Allocation, since: float) -> None:
        self.allocation = allocation
        self.values: Values = {}
        self.ended_at: float | None = None
        self._labels = *allocation.holder, f"{since:.1f}"
        self._series: dict[tuple[Metric, tuple[str, ...]], Series] = {}
        self._measured = allocation.busy_seconds or 0
        self._busy = m.WORKLOAD_BUSY_SECONDS.series(*allocation.holder, partition=allocation.partition)
        self._identity: tuple[str, ...] = ()

    def set(self, metric: Metric, value: float | None, *labels: str) -> None:
        if value is not None:
            self.values[self._of(metric, labels)] = value

    def add(self, metric: Metric, gain: float | None, *labels: str) -> None:
        if gain is not None:
            series = self._of(metric, labels)
            self.values[series] = self.values.get(series, 0) + gain

    def _of(self, metric: Metric, labels: tuple[str, ...]) -> Series:
        if (metric, labels) not in self._series:
            # `Metric.series` would keep it for reuse after the holder has left.
            partition, *texts = map(as_label, (self.allocation.partition, *self._labels, *labels))
            self._series[metric, labels] = Series(metric, tuple(texts), partition)
        return self._series[metric, labels]

    def measured_gain(self, now: Allocation | None) -> float | None:
        """The busy time of its own processes since the last poll."""
        if now is None or now.busy_seconds is None:
            return None
        before, self._measured = self._measured, now.busy_seconds
        return now.busy_seconds - before if now.busy_seconds >= before else now.busy_seconds

    @property
    def ever_measured_busy(self) -> bool:
        return self._measured > 0

    def add_busy(self, seconds: float | None) -> None:
        if seconds is not None:
            self.values[self._busy] = self.values.get(self._busy, 0) + seconds

    def hold(self, allocation: Allocation, view: DeviceView, gpu_id: int) -> None:
        self.allocation, self.ended_at = allocation, None
        if (identity := (str(gpu_id), view.device.model)) != self._identity:
            # A device that answers late moves the others' ids, and gives its model late. Two series would count twice.
            if outdated := self._series.pop((m.WORKLOAD_SHARE, self._identity), None):
                del self.values[outdated]
            self._identity = identity
        if allocation.share:
            # From 0, so that `increase()` sees the first interval too.
            self.add(m.WORKLOAD_ALLOCATED, 0)
            self.add(m.WORKLOAD_ENERGY, 0 if _ENERGY in view.values else None)
            used = view.get(m.MEMORY_USED, partition=allocation.partition) if allocation.alone else None
            if (memory := used if allocation.memory is None else allocation.memory) is not None:
                self.set(
                    m.WORKLOAD_PEAK_MEMORY,
                    max(memory, self.values.get(self._of(m.WORKLOAD_PEAK_MEMORY, ()), 0)),
                )
        self._set_share(allocation.share)

    def end(self, now: float) -> None:
        self.ended_at = now
        self._set_share(0)

    def _set_share(self, share: float) -> None:
        if share or (m.WORKLOAD_SHARE, self._identity) in self._series:
            self.set(m.WORKLOAD_SHARE, share, *self._identity)


class _Ledger:
    """The accounts of one device."""

    def __init__(self) -> None:
        self.accounts: dict[Key, _Account] = {}
        self._counters: Values = {}
        self._gap = ReadingGap()
        self._at = 0.0

    def update(self, view: DeviceView, gpu_id: int, snapshot: Snapshot, *, starting: bool) -> None:
        allocations = {(one.partition, one.holder): one for one in view.allocations}
        running: defaultdict[str, dict[Key, _Account]] = defaultdict(dict)
        for key, account in self.accounts.items():
            if account.ended_at is None:
                running[key[0]][key] = account
        if running or allocations:
            interval = self._interval(view, snapshot, goes_on=bool(running))
            for partition, accounts in running.items():
                measured = {
                    account: account.measured_gain(allocations.get(key)) for key, account in accounts.items()
                }
                _charge(interval, partition, measured, snapshot)
                for key in accounts.keys() - allocations.keys():
                    accounts[key].end(snapshot.at)
        for key, allocation in allocations.items():
            if key not in self.accounts:
                account = self.accounts[key] = _Account(allocation, snapshot.wall_clock)
                # What was measured before the account began was not held.
                account.add_busy(None if allocation.busy_seconds is None else 0)
                if allocation.share:
                    account.set(m.WORKLOAD_METER, view.values.get(_METER))
                    account.set(m.WORKLOAD_RESUMED, 1 if starting else None)
            self.accounts[key].hold(allocation, view, gpu_id)

    def _interval(self, view: DeviceView, snapshot: Snapshot, *, goes_on: bool) -> _Interval:
        if not goes_on:
            self._counters = {}
        seconds, self._at = snapshot.at - self._at, snapshot.at
        # The time between two readings differs a little from that between two polls, and busy must not pass held.
        covered = self._gap.until(snapshot.at, snapshot.interval) > 0
        if not (view.state.up and view.values):
            covered = False
            self._gap.interrupt()
        interval = _Interval(view, seconds, seconds if covered else 0, {}, {}, {})
        causes = set()
        for series in (*(series for series in view.values if series.metric in _READ), _ENERGY, _REPLAYS):
            if series.metric is m.BOTTLENECK:
                interval.verdicts[series.partition] = series.labels[0]
            elif series.metric is m.BOTTLENECK_REASON:
                causes.add(series.labels[0])
            elif (value := view.values.get(series)) is not None:
                last, self._counters[series] = self._counters.get(series, value), value
                interval.gains[series] = value - last if value >= last else value
        # Every working device meets its power limit. That counts only where the verdict blames it.
        interval.throttled = dict.fromkeys(causes, interval.read_seconds)
        for series, gain in interval.gains.items():
            if series.metric is m.THROTTLED_SECONDS and gain and series.labels[0] not in m.ORDINARY_LIMITS:
                interval.throttled.setdefault(series.labels[0], min(gain, seconds))
        return interval


def _charge(
    interval: _Interval, partition: str, measured: dict[_Account, float | None], snapshot: Snapshot
) -> None:
    """Divides one interval of a device or partition among its accounts, each with its own processes' busy time."""
    view, read_seconds = interval.view, interval.read_seconds
    ratio = 0 if view.state is State.SUSPENDED else view.get(m.UTILIZATION, partition=partition)
    # A job that is always busy at half of the power would be charged with half of its time idle.
    busy = None if ratio is None or view.get(m.UTILIZATION_IS_ESTIMATE) else ratio * read_seconds
    delivered = view.get(m.DELIVERED, partition=partition)
    together = sum(filter(None, measured.values()))
    # Processes that run at once are each measured as busy.
    most = interval.seconds if busy is None else busy
    cut = min(most / together, 1) if together and sum(map(bool, measured.values())) > 1 else 1
    nobody_measured = not any(account.ever_measured_busy for account in measured)
    for account, gain in measured.items():
        allocation = account.allocation
        own = None if gain is None else min(gain * cut, interval.seconds)
        # A driver measures no process for some kinds of work. The only holder then has the device's figure.
        account.add_busy(busy if allocation.alone and nobody_measured and busy is not None else own)
        if not allocation.share:
            continue
        if allocation.alone and busy is not None and (allocation.claimed or nobody_measured):
            own, covered = busy, read_seconds
        else:
            covered = interval.seconds
        if own is not None:
            account.add(m.WORKLOAD_ACTIVITY, allocation.size * own, "busy")
            account.add(
                m.WORKLOAD_ACTIVITY, max(allocation.share * covered - allocation.size * own, 0), "idle"
            )
            if (hertz := view.values.get(_CLOCK)) is not None:
                account.add(m.WORKLOAD_CYCLES, allocation.size * own * hertz)
        if delivered is not None and (allocation.alone or own is not None):
            part = 1 if allocation.alone else (gain or 0) / (together or 1)
            account.add(m.WORKLOAD_DELIVERED, allocation.size * part * delivered * read_seconds)
        _charge_by_share(interval, account, interval.verdicts.get(partition, "unknown"))
        account.set(m.WORKLOAD_UNTIL, round(snapshot.wall_clock, 1), "true" if snapshot.simulated else "")


def _charge_by_share(interval: _Interval, account: _Account, verdict: str) -> None:
    share, gains = account.allocation.share, interval.gains
    held = share * interval.seconds
    account.add(m.WORKLOAD_ALLOCATED, held)
    account.add(m.WORKLOAD_VERDICT, held, verdict)
    account.add(m.WORKLOAD_ENERGY, share * gains[_ENERGY] if _ENERGY in gains else None)
    for reason, seconds in interval.throttled.items():
        account.add(m.WORKLOAD_THROTTLED, share * seconds, reason)
    for finding in interval.view.health.findings:
        account.add(m.WORKLOAD_FINDING, held, finding.name, finding.level)
    errors = [gain for series, gain in gains.items() if series.metric is m.LINK_ERRORS or series == _REPLAYS]
    account.add(m.WORKLOAD_LINK_ERRORS, sum(errors) if errors else None)


class AccountingStage:
    name = "accounting"

    def __init__(self) -> None:
        self._ledgers: dict[DeviceKey, _Ledger] = {}
        self._starting_until: float | None = None

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        if self._starting_until is None or (snapshot.pending and snapshot.at < self._starting_until):
            self._starting_until = snapshot.at + max(STARTING_SECONDS, FRESH_INTERVALS * snapshot.interval)
        if not (self._ledgers or any(view.allocations for view in snapshot.devices)):
            return snapshot
        ledgers = {
            view.device.key: self._ledgers.get(view.device.key) or _Ledger() for view in snapshot.devices
        }
        for gpu_id, view in enumerate(snapshot.devices):
            ledgers[view.device.key].update(
                view, gpu_id, snapshot, starting=snapshot.at < self._starting_until
            )
        options = config.settings.workloads
        _forget(ledgers.values(), snapshot.at - options.linger, options.limit)
        self._ledgers = {key: ledger for key, ledger in ledgers.items() if ledger.accounts}
        views = []
        for view in snapshot.devices:
            values: Values = {}
            for account in ledgers[view.device.key].accounts.values():
                values |= account.values
            views.append(replace(view, accounts=values) if values else view)
        return replace(snapshot, devices=tuple(views))


def _forget(ledgers: Iterable[_Ledger], before: float, limit: int) -> None:
    """Drops the accounts that ended `before`, and of the other ended ones all but the latest `limit`."""
    ended = [
        (one.ended_at, ledger, key)
        for ledger in ledgers
        for key, one in ledger.accounts.items()
        if one.ended_at
    ]
    ended.sort(key=lambda row: -row[0])
    for number, (ended_at, ledger, key) in enumerate(ended):
        if ended_at < before or number >= limit:
            del ledger.accounts[key]
