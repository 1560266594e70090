"""What each holder had on each device in the period. Every view of a report is made from this."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from exporter.commands.report import restarts
from exporter.commands.report.gains import Counters, Gains, key_of
from exporter.commands.report.period import Period
from exporter.commands.report.selectors import PLACE, WHO, Place, Scope, holder_of, place_of
from exporter.commands.report.store import Labels, Rows, Store, one_of
from exporter.commands.shared.usage import words
from exporter.commands.shared.usage.families import DETAILS, FIELDS, enter
from exporter.commands.shared.usage.model import Usage, total
from exporter.commands.shared.usage.prices import Prices
from exporter.model import catalogue as m
from exporter.model.allocation import Holder
from exporter.model.since import since_time
from exporter.util.text import counted

# An account that was still open this long before the period's end has lost its last scrapes.
LATE_SECONDS = 300
# A sidecar does not know the workload's container. A scrape may put the sidecar's own in its place.
SIDECAR_CONTAINERS = ("", "accel-exporter")

Entry = tuple[Holder, Place]


class Tally:
    """With `detail`, it has every figure by device, and the times at which the accounts began and ended."""

    def __init__(
        self, store: Store, scope: Scope, period: Period, *, detail: bool = False, by_model: bool = False
    ) -> None:
        self._store, self._scope, self._period = store, scope, period
        self.entries: defaultdict[Entry, Usage] = defaultdict(Usage)
        self.gaps: list[str] = []
        self.simulated = False
        self._identities: dict[object, tuple[str, str]] = {}
        families = list(FIELDS | DETAILS if detail else FIELDS)
        by_device = None if detail else families if by_model else (m.WORKLOAD_ALLOCATED, m.WORKLOAD_DELIVERED)
        gains = Counters(store, scope, period, families, m.WORKLOAD_UNTIL).gains(by_device)
        self.began_before = gains.began_before
        self.spans = (
            [(since_time(labels["since"]), until) for labels, until in gains.rows.pop(m.WORKLOAD_UNTIL)]
            if detail
            else []
        )
        for metric in families:
            for labels, value in gains.rows.pop(metric):
                enter(self.entries[holder_of(labels), place_of(labels)], metric, labels, value)
        stops = restarts.find(store, scope, period)
        for between in stops.betweens:
            usage = self.entries[holder_of(between.labels), place_of(between.labels)]
            joules, unmetered = between.joules or None, between.held if between.joules is None else 0
            usage.add(
                Usage(
                    held=between.held, joules=joules, unmetered=unmetered, verdicts={"unknown": between.held}
                )
            )
        self._drop_copies()
        self._note_gaps(gains, stops)
        # The time over which a device's work is known, also where its series came under another `instance`.
        delivering = {
            (holder, place[1:]) for (holder, place), u in self.entries.items() if u.delivered and not u.held
        }
        for (holder, place), usage in self.entries.items():
            usage.delivering = (
                usage.held if usage.delivered is not None or (holder, place[1:]) in delivering else 0
            )

    def identity(self, entry: Entry) -> tuple[str, str]:
        """The device's `gpu_id` and model, once `find_models` has been called."""
        return self._identities.get(entry) or self._identities.get((entry[0], entry[1][1:]), ("", ""))

    def find_models(self) -> None:
        """A device's id or model can be wrong for the first polls, so the series with the most samples counts."""
        start, end, now = self._period
        # A holder whose only samples come after the period is among those that the second query adds.
        for when, seconds in ((end, end - start), (now, now - start + restarts.LONGEST_SECONDS)):
            lacking = {
                entry[0]
                for entry, usage in self.entries.items()
                if usage.held and not self.identity(entry)[1]
            }
            scope = self._scope if when == end and not self._identities else self._scope.of_holders(lacking)
            if not (lacking and scope.matchers):
                return
            each = scope.each("count_over_time", m.WORKLOAD_SHARE, seconds)
            rows = self._store.one(when, f"sum by ({','.join((*WHO, *PLACE))},gpu_id,model) {each}")
            for labels, _ in sorted(rows, key=lambda row: row[1]):
                holder, place, identity = (
                    holder_of(labels),
                    place_of(labels),
                    (labels.get("gpu_id", ""), labels.get("model", "")),
                )
                self._identities[holder, place] = self._identities[holder, place[1:]] = identity

    def apply(self, prices: Prices) -> None:
        price_of, unpriced = cache(prices.of), defaultdict[str, float](float)
        for entry, usage in self.entries.items():
            if usage.held and is_listed(entry[0]):
                model = self.identity(entry)[1]
                if (price := price_of(model)) is None:
                    usage.unpriced = usage.held
                    unpriced[model or "a device of unknown model"] += usage.held
                else:
                    usage.cost = price * usage.held / 3600
        self.gaps += (
            f"There is no price for {model}, which was held for {words.hours(seconds)}. Rows with it have no cost."
            for model, seconds in sorted(unpriced.items())
        )

    def _drop_copies(self) -> None:
        """Leaves out a demo's jobs beside real ones, and a sidecar's figures for a pod that the DaemonSet counts too."""
        start, _, now = self._period
        each = self._scope.each("count_over_time", m.WORKLOAD_UNTIL, now - start, 'simulated="true"')
        rows: Rows = self._store.one(now, f"count by ({','.join(WHO)},instance) {each}")
        demo = {(holder_of(labels), labels.get("instance", "")) for labels, _ in rows}
        self.demo_nodes = {node for _, node in demo}
        simulated = [entry for entry in self.entries if (entry[0], entry[1].node) in demo] if demo else []
        self.simulated = bool(simulated) and len(simulated) == len(self.entries)
        if simulated and not self.simulated:
            seconds = total(map(self.entries.pop, simulated)).held
            self.gaps.append(f"{words.hours(seconds)} of a demo exporter's simulated jobs are left out.")
        seen = {
            (h.namespace, h.pod, p.device): p.node
            for h, p in self.entries
            if p.device and h.container not in SIDECAR_CONTAINERS
        }
        copies = {
            (h, p.node)
            for h, p in self.entries
            if h.pod
            and h.container in SIDECAR_CONTAINERS
            and seen.get((h.namespace, h.pod, p.device), p.node) != p.node
        }
        for entry in (
            [entry for entry in self.entries if (entry[0], entry[1].node) in copies] if copies else ()
        ):
            del self.entries[entry]

    def _note_gaps(self, gains: Gains, stops: restarts.Restarts) -> None:
        def counts(labels: Labels) -> bool:
            return (holder_of(labels), place_of(labels)) in self.entries and is_listed(holder_of(labels))

        if seconds := sum(one.held for one in stops.betweens if counts(one.labels)):
            self.gaps.append(
                f"An exporter restarted without its state. The {words.hours(seconds)} that it missed are in the hours, "
                "and are neither busy nor idle."
            )
        if count := sum(map(counts, stops.began_unseen)):
            self.gaps.append(
                f"{counted(count, 'device')} may have been held before the exporter started. That time is left out."
            )
        if seconds := sum(seconds for labels, seconds in gains.unseen if counts(labels)):
            self.gaps.append(
                f"The store has no sample of some holders from before the period. Up to {words.hours(seconds)} at its start "
                "are their figures spread evenly over their time."
            )
        start, end, _ = self._period
        query = self._scope.each("last_over_time", m.WORKLOAD_SHARE, end - start)
        open_ones = {
            key_of(labels): (labels, share) for labels, share in self._store.one(end, f"{query} > 0")
        }
        stopped = {
            key: row
            for key, row in open_ones.items()
            if key not in gains.go_on | stops.continued and counts(row[0])
        }
        cut_off = []
        for key, (until, ended) in self._last_counted([labels for labels, _ in stopped.values()]).items():
            if key in stopped and not ended and until < end - LATE_SECONDS:
                labels, share = stopped[key]
                cut_off.append(seconds := share * (end - max(until, start)))
                self.entries[holder_of(labels), place_of(labels)].uncounted += seconds
        if cut_off:
            self.gaps.append(
                f"The data of {counted(len(cut_off), 'device')} stop while still held. What followed, up to "
                f"{words.hours(sum(cut_off))}, is left out."
            )

    def _last_counted(self, accounts: list[Labels]) -> dict[object, tuple[float, bool]]:
        """How far each was counted, and whether it is known to have ended, as under another `instance`."""
        if not accounts:
            return {}
        only, (start, end, _) = (
            f"since=~{one_of(sorted({labels['since'] for labels in accounts}))}",
            self._period,
        )
        until = self._store.one(end, self._scope.each("max_over_time", m.WORKLOAD_UNTIL, end - start, only))
        shares = self._store.one(end, self._scope.each("min_over_time", m.WORKLOAD_SHARE, end - start, only))
        ended = {key_of(labels) for labels, share in shares if not share and len(key_of(labels)) == 1}
        return {key_of(labels): (time, key_of(labels) in ended) for labels, time in until}


def is_listed(holder: Holder) -> bool:
    """Services and containers outside pods count for the fleet's capacity, and have no row."""
    return bool(holder.pod or holder.job_id)
