"""Counts more than fits in a GPU's slots: the sets take turns, and each count is scaled by its time."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from exporter.backends.amd import families as amd
from exporter.backends.amd.counters import quantities
from exporter.backends.amd.counters.library import Agent, Library
from exporter.backends.amd.counters.quantities import ACTIVE_CYCLES, CYCLES, IN_EVERY_SET, WAVE_CYCLES
from exporter.model import catalogue as m
from exporter.model.metric import Reading
from exporter.model.problems import report

# With the GPU active for this share of its cycles, a count of no waves at all cannot be true.
ACTIVE = 0.05
# Each of a GPU's dies has its own GRBM, and they all count the same cycles.
CLOCK_BLOCK = "GRBM"


class Tally(Struct):
    """One counter over its turns: its count, and the seconds and active cycles in which that was counted."""

    count: float = 0
    seconds: float = 0
    active_cycles: float = 0


class Period(Struct):
    began: float
    ended: float = 0
    tallies: dict[str, Tally] = {}
    turns: set[int] = set()
    # What the driver said of the GPU's utilization at each turn.
    busy: list[float] = []


class Turns:
    """One GPU or partition. `place` is its PCI address, then a slash and its partition if it is one."""

    def __init__(self, library: Library, agent: Agent, place: str, wanted: Iterable[str]) -> None:
        self.place = place
        self._library, self._agent = library, agent
        self._counters = counters = library.counters(agent)
        self._quantities = quantities.of_target(agent.target)
        spelled = {name.lower(): name for name in counters}
        named = {name: spelled.get(name.lower()) for name in wanted}
        groups = [*self._quantities.groups, *((name,) for name in named.values() if name)]
        self._refused = [name for name, known in named.items() if not known]
        self._sets = self._pack(group for group in groups if all(name in counters for name in group))
        self._natures = {name: quantities.nature(name, counters) for _, names in self._sets for name in names}
        self._turn = -1
        self._started_at: float | None = None
        self._period = Period(time.monotonic())

    def __len__(self) -> int:
        return len(self._sets)

    def _pack(self, groups: Iterable[tuple[str, ...]]) -> list[tuple[int, tuple[str, ...]]]:
        """Puts each group into the first set that has room for it. Only the library knows what fits."""
        base = tuple(name for name in IN_EVERY_SET if name in self._counters)
        sets: list[tuple[int, tuple[str, ...]]] = []
        for group in (base, *groups):
            if all(any(name in names for _, names in sets) for name in group):
                continue
            for number, others in enumerate((*(names for _, names in sets), base, ())):
                names = tuple(dict.fromkeys((*others, *group)))
                made = self._library.make_set(self._agent, [self._counters[name].id for name in names])
                if made is not None:
                    if number < len(sets):
                        self._library.drop_set(sets[number][0])
                    sets[number : number + 1] = [(made, names)]
                    break
            else:
                self._refused += group
        return sets

    def finish(self) -> tuple[float, dict[int, list[float]]]:
        """Ends the turn that is running. Gives its seconds and its counts, for `add`."""
        started_at, self._started_at = self._started_at, None
        if started_at is None:
            return 0, {}
        seconds = time.monotonic() - started_at
        return seconds, self._library.finish(self._agent)

    def add(self, seconds: float, records: Mapping[int, list[float]], busy: float | None) -> None:
        if not records:
            return
        period, counts = self._period, {}
        for name in self._sets[self._turn][1]:
            block, adds_up = self._natures[name]
            if values := records.get(self._counters[name].id):
                total = max(values) if block == CLOCK_BLOCK else sum(values)
                counts[name] = total if adds_up else seconds * sum(values) / len(values)
        for name, count in counts.items():
            tally = period.tallies.setdefault(name, Tally())
            tally.count += count
            tally.seconds += seconds
            tally.active_cycles += counts.get(ACTIVE_CYCLES, 0)
        period.turns.add(self._turn)
        period.ended = time.monotonic()
        period.busy += [] if busy is None else [busy]

    def start_next(self) -> None:
        if self._sets:
            self._turn = (self._turn + 1) % len(self._sets)
            self._library.start(self._agent, self._sets[self._turn][0])
            self._started_at = time.monotonic()

    def forget(self) -> None:
        """After a failure, so that the counts that follow are not scaled over the time that it lasted."""
        self._period = Period(time.monotonic())

    def read(self) -> Iterator[Reading]:
        """Nothing until every set has had a turn since the last readings."""
        if self._refused or not self._sets:
            what = ", ".join(self._refused) or "anything"
            fix = "rocprofv3 --list-avail names the counters that it has."
            report(f"{self.place} events", f"rocprofiler-sdk cannot count {what} on this GPU", fix)
        period = self._period
        if not self._sets or len(period.turns) < len(self._sets):
            return
        self._period = Period(period.ended)
        rates = {name: tally.count / tally.seconds for name, tally in period.tallies.items()}
        if not rates.get(CYCLES):
            fix = "This is known of RDNA 3 and 4 cards (ROCm/rocm-systems 5953). Turn backends.amd.counters off."
            report(self.place, "even its count of cycles is 0, so no counter is published", fix)
        elif rates.get(WAVE_CYCLES) == 0 and rates.get(ACTIVE_CYCLES, 0) > ACTIVE * rates[CYCLES]:
            fix = "If work is running, this driver counts only a profiler's own: use one with KFD's profiler ioctl."
            report(self.place, "it is active and no waves were counted, so no counter is published", fix)
        else:
            yield from self._events(period, rates)
            yield from self._sums(period, rates)
            yield from self._ratios(period, rates)

    def _events(self, period: Period, rates: Mapping[str, float]) -> Iterator[Reading]:
        elapsed, place = period.ended - period.began, self.place
        for name, rate in rates.items():
            block, adds_up = self._natures[name]
            labels = quantities.vulkan_name(block, self._agent.target), name
            yield (
                m.BLOCK_EVENTS.add(rate * elapsed, *labels, partition=place)
                if adds_up
                else m.BLOCK_EVENT_VALUE(rate, *labels, partition=place)
            )
            yield m.BLOCK_EVENT_COVERAGE(
                round(min(period.tallies[name].seconds / elapsed, 1), 3), *labels, partition=place
            )

    def _sums(self, period: Period, rates: Mapping[str, float]) -> Iterator[Reading]:
        for sums, total, per_second in (
            (self._quantities.flop, m.FLOP, m.FLOP_RATE),
            (self._quantities.traffic, m.MEMORY_TRAFFIC, m.MEMORY_TRAFFIC_RATE),
        ):
            for label, terms in sums.items():
                if terms.keys() <= rates.keys():
                    rate = max(sum(weight * rates[name] for name, weight in terms.items()), 0)
                    yield total.add(rate * (period.ended - period.began), label, partition=self.place)
                    yield per_second(rate, label, partition=self.place)

    def _ratios(self, period: Period, rates: Mapping[str, float]) -> Iterator[Reading]:
        known, agent, place = self._quantities, self._agent, self.place
        # AMD's ratios are of the active cycles. An idle GPU's clock is slow, so its cycles understate its idle time.
        busy = rates.get(ACTIVE_CYCLES, 0) / rates[CYCLES]
        busy = min(busy, sum(period.busy) / len(period.busy)) if period.busy else busy

        def share(name: str, most_in_a_cycle: float) -> float | None:
            tally = period.tallies.get(name)
            if tally is None or (tally.count and not tally.active_cycles):
                return None
            return tally.count and min(tally.count / (tally.active_cycles * most_in_a_cycle), 1) * min(
                busy, 1
            )

        for pipe, (name, per_simd) in known.pipes.items():
            yield m.PIPE_ACTIVE(share(name, per_simd * agent.simds), pipe, partition=place)
        if known.wave_cycle:
            most = quantities.WAVES_PER_COMPUTE_UNIT * agent.compute_units / known.wave_cycle
            yield amd.WAVE_OCCUPANCY(share(WAVE_CYCLES, most), partition=place)
        counts = [rates[name] for name in known.hits_and_misses if name in rates]
        if len(counts) == 2 and (requests := counts[0] + counts[1]):
            yield m.CACHE_HITS(counts[0] / requests, "l2", partition=place)
