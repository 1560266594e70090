"""What holds a device back. One rule for every vendor; `docs/roofline.md` explains it and its thresholds."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model.metric import Series, Values

IDLE, BUSY, FAR, NEAR = 0.05, 0.5, 0.4, 0.6
# Shares of the default power limit. tests/stages/test_real_readings.py has the readings that they come from.
IDLE_POWER, LOW_POWER, FULL_POWER = 0.4, 0.65, 0.8
# A small card that only waits draws up to these watts, which is more than IDLE_POWER of its limit. A T4 drew 41 of 70.
WAITING_WATTS = 45
# Where the pipes are not known, arithmetic shows as this much power with this little use of memory.
ARITHMETIC_POWER, LITTLE_MEMORY = 0.5, 0.1
# Power is compared as it would be at the highest clock, and a clock counts as no lower than this share of that.
LOWEST_CLOCK = 0.35
# A limit below this share of the default is lowered, and a device that draws this share of its limit is at it.
LOWERED = AT_LIMIT = 0.95
# What is silent: a share of memory or of a pipe, and bytes per second. PCIe is never still, since waiting kernels poll.
ALWAYS_BUSY, SILENT, SILENT_LINK, SILENT_PCIE = 0.9, 0.01, 1e6, 100e6
# How far the evidence must move against the last verdict to change it.
STICKINESS = 0.1
CEILINGS = ("compute", "memory", "transfer")
# What each family is evidence of.
SHOWS = {
    m.UTILIZATION: "busy",
    m.UNUSED: "unused",
    m.VIDEO_BUSY: "video",
    m.PIPE_ACTIVE: "compute",
    m.MEMORY_BANDWIDTH: "memory",
    m.MEMORY_BUSY: "memory",
    m.PCIE_THROUGHPUT: "transfer",
    m.PCIE_SAMPLE: "transfer",
    m.FULLEST_LINK: "transfer",
    m.THROTTLED: "throttles",
}
_LINK_CAPACITY, _MEMORY_BANDWIDTH = m.LINK_CAPACITY.series(), m.MEMORY_BANDWIDTH.series()
_POWER, _LIMIT, _DEFAULT_LIMIT = m.POWER.series(), m.POWER_LIMIT.series(), m.POWER_DEFAULT_LIMIT.series()
_CLOCK, _HIGHEST_CLOCK = m.CLOCK.series("core"), m.CLOCK_MAX.series("core")
_IS_ESTIMATE = m.UTILIZATION_IS_ESTIMATE.series()
_LANES, _RATE = m.PCIE_WIDTH.series(), m.PCIE_SPEED.series()


class Evidence(Struct, frozen=True):
    """A share that the device does not give is missing from `shares`. That of `power` is of the default limit."""

    shares: dict[str, float]
    throttles: frozenset[str] = frozenset()
    # The power limit in force, as a share of the default.
    limit: float = 1
    links_move: bool = False
    # The most power of a device that only waits, and whether `busy` is measured or is worked out from power.
    waiting_power: float = IDLE_POWER
    busy_is_measured: bool = True

    @property
    def effort(self) -> float | None:
        """The share of power that the same work would draw at the highest clock, at least."""
        power = self.shares.get("power")
        return power and power / max(self.shares.get("clock", 1), LOWEST_CLOCK)

    @property
    def silent(self) -> bool:
        """Busy and doing nothing. Memory and power must be known; pipes and links count where they are."""
        get = self.shares.get
        still = (
            get("memory", 1) <= SILENT
            and max(get("compute", 0), get("video", 0)) <= SILENT
            and not self.links_move
        )
        return (
            still
            and get("busy", 0) >= ALWAYS_BUSY
            and (1 if self.effort is None else self.effort) <= self.waiting_power
        )

    @property
    def causes(self) -> frozenset[str]:
        """What holds the clocks down. A lowered limit that the device has reached does, whatever it reports."""
        at_lowered_limit = self.limit < LOWERED and self.shares.get("power", 0) >= AT_LIMIT * self.limit
        return self.throttles | {"power"} if at_lowered_limit else self.throttles


def verdict(evidence: Evidence, previous: str = "unknown") -> str:
    """Any kind but `stalled`, which takes time to tell."""

    def favour(kind: str) -> float:
        return STICKINESS if kind == previous else 0

    busy, power, causes = evidence.shares.get("busy"), evidence.shares.get("power"), evidence.causes
    used = {name: share for name, share in evidence.shares.items() if name in CEILINGS}
    nearest = max(used, key=lambda name: used[name] + favour(name), default=None)
    ceiling = nearest if nearest and used[nearest] + favour(nearest) >= NEAR else None
    video = evidence.shares.get("video", 0)
    if busy is None:
        return ceiling or ("idle" if "unused" in evidence.shares else "unknown")
    if max(busy, video) < IDLE + favour("idle") / 4 and not ceiling:
        return "idle"
    if video + favour("saturated") >= NEAR and not ceiling:
        return "saturated"
    # A lower clock costs little where memory or a link is the limit.
    capped = evidence.limit < LOWERED and "power" in causes and ceiling in (None, "compute")
    if capped or causes - m.ORDINARY_LIMITS:
        return "throttled"
    if ceiling:
        return ceiling
    fullest = max(used.values(), default=0)
    if causes:
        # Bursts reach a ceiling, or the power limit, only while they last. It is then the pauses that lose the time.
        drew_its_limit = power is not None and power >= busy * (LOW_POWER + favour("throttled") / 2)
        if not drew_its_limit and fullest < busy * (NEAR + favour("throttled")):
            return "throttled"
    if busy + favour("saturated") >= BUSY and (power or 0) + favour("saturated") / 2 >= (
        LOW_POWER if causes else FULL_POWER
    ):
        return "saturated"
    if busy < BUSY + favour("underfed"):
        # For most of the time it has nothing to do.
        return "underfed" if evidence.busy_is_measured and video < busy else "unknown"
    if "memory" not in used:
        return "unknown"
    if "compute" in used:
        return "underfed" if fullest < FAR + favour("underfed") else "unknown"
    return _without_pipes(evidence, used, favour)


def _without_pipes(evidence: Evidence, used: Mapping[str, float], favour: Callable[[str], float]) -> str:
    """For a busy device at no ceiling that gives its memory's use and its power, as older GPUs do."""
    effort, fullest = evidence.effort, max(used, key=used.__getitem__)
    if effort is None:
        return "unknown"
    computes = (
        used["memory"] <= LITTLE_MEMORY + favour("compute") / 2 and evidence.shares["busy"] >= ALWAYS_BUSY
    )
    if computes and effort + favour("compute") / 2 >= ARITHMETIC_POWER:
        return "compute"
    if effort + favour("saturated") / 2 >= LOW_POWER + favour("underfed") / 2:
        return "saturated"
    return fullest if used[fullest] + favour(fullest) >= FAR + favour("underfed") else "underfed"


def gather(values: Values, shown: Mapping[Series, str]) -> dict[str, Evidence]:
    """The evidence for the whole device, under "", and for each partition. `shown` says what each series shows."""
    pcie = _pcie_capacity(values)
    capacities = {m.PCIE_THROUGHPUT: pcie, m.PCIE_SAMPLE: pcie, m.FULLEST_LINK: values.get(_LINK_CAPACITY)}
    # Where the share of the bandwidth is measured, the time that the memory is busy says less.
    capacities[m.MEMORY_BUSY] = None if _MEMORY_BANDWIDTH in values else 1
    shares: dict[str, dict[str, float]] = {"": {}}
    throttles, links_move = set(), False
    for series, name in shown.items():
        metric, value = series.metric, values[series]
        if name == "throttles":
            if value:
                throttles.add(series.labels[0])
            continue
        if name == "transfer":
            links_move |= value > (SILENT_LINK if metric is m.FULLEST_LINK else SILENT_PCIE)
        if full := capacities.get(metric, 1):
            own = shares.setdefault(series.partition, {})
            # A link carries its capacity in each direction.
            own[name] = max(own.get(name, 0), min(value / full / (2 if series.labels == ("both",) else 1), 1))
    power, limit = values.get(_POWER), values.get(_LIMIT)
    default = values.get(_DEFAULT_LIMIT) or limit
    # Power is the whole device's, and says nothing of one partition.
    if power is not None and default:
        shares[""]["power"] = power / default
    if (clock := values.get(_CLOCK)) and (highest := values.get(_HIGHEST_CLOCK)):
        shares[""]["clock"] = min(clock / highest, 1)
    waiting = min(max(IDLE_POWER, WAITING_WATTS / default), LOW_POWER) if default else IDLE_POWER
    lowered = limit / default if limit and default else 1
    reasons = of_parts = frozenset(throttles)
    # A partition cannot tell for itself that the device meets its usual limit by drawing it.
    if lowered >= LOWERED and shares[""].get("power", 0) >= shares[""].get("busy", 1) * LOW_POWER:
        of_parts -= m.ORDINARY_LIMITS
    return {
        part: Evidence(
            own, of_parts if part else reasons, lowered, links_move, waiting, _IS_ESTIMATE not in values
        )
        for part, own in shares.items()
    }


def _pcie_capacity(values: Values) -> float | None:
    """Bytes per second in one direction, after the line code."""
    lanes, rate = values.get(_LANES), values.get(_RATE)
    if not (lanes and rate):
        return None
    return lanes * rate / 8 * (8 / 10 if rate < 8e9 else 128 / 130)
