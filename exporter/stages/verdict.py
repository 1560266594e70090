"""What holds a device back. One rule for every vendor; `docs/roofline.md` explains it."""

from __future__ import annotations

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model.metric import Values

IDLE, BUSY, FAR, NEAR = 0.05, 0.5, 0.4, 0.6
# How far the evidence must move against the last verdict to change it.
STICKINESS = 0.1
CEILINGS = ("compute", "memory", "transfer")
# A device at a ceiling meets these limits as a matter of course. Any other reason is a fault in itself.
ORDINARY_LIMITS = frozenset(("power", "current", "other"))
# What each family is evidence of.
_SHOWS = {
    m.UTILIZATION: "busy",
    m.GRAPHICS_ACTIVE: "busy",
    m.PIPE_ACTIVE: "compute",
    m.MEMORY_BANDWIDTH: "memory",
    m.MEMORY_BUSY: "memory",
    m.PCIE_THROUGHPUT: "transfer",
    m.FULLEST_LINK: "transfer",
    m.THROTTLED: "throttles",
}
_LINK_CAPACITY, _MEMORY_BANDWIDTH = m.LINK_CAPACITY.series(), m.MEMORY_BANDWIDTH.series()


class Evidence(Struct, frozen=True):
    """Each figure is a share from 0 to 1. One that the device does not give is missing from `shares`."""

    shares: dict[str, float]
    throttles: frozenset[str] = frozenset()


def verdict(evidence: Evidence, previous: str = "unknown") -> str:
    def favour(kind: str) -> float:
        return STICKINESS if kind == previous else 0

    busy = evidence.shares.get("busy")
    used = {name: share for name, share in evidence.shares.items() if name in CEILINGS}
    nearest = max(used, key=lambda name: used[name] + favour(name), default=None)
    at_ceiling = nearest is not None and used[nearest] + favour(nearest) >= NEAR
    if busy is not None and busy < IDLE + favour("idle") / 4 and not at_ceiling:
        return "idle"
    if evidence.throttles - ORDINARY_LIMITS and busy is not None:
        return "throttled"
    if nearest and at_ceiling:
        return nearest
    if busy is None:
        return "unknown"
    # Bursts that reach a ceiling meet these limits too. It is then the pauses that lose the time.
    if evidence.throttles and max(used.values(), default=0) < busy * (NEAR + favour("throttled")):
        return "throttled"
    far = "compute" in used and "memory" in used and max(used.values()) < FAR + favour("underfed")
    return "underfed" if far and busy + favour("underfed") >= BUSY else "unknown"


def gather(values: Values) -> dict[str, Evidence]:
    """The evidence for the whole device, under "", and for each partition."""
    capacities = {m.PCIE_THROUGHPUT: _pcie_capacity(values), m.FULLEST_LINK: values.get(_LINK_CAPACITY)}
    # Where the share of the bandwidth is measured, the time that the memory is busy says less.
    capacities[m.MEMORY_BUSY] = None if _MEMORY_BANDWIDTH in values else 1
    shares: dict[str, dict[str, float]] = {"": {}}
    throttles = set()
    for series in [series for series in values if series.metric in _SHOWS]:
        metric, value = series.metric, values[series]
        if metric is m.THROTTLED:
            if value:
                throttles.add(series.labels[0])
        elif full := capacities.get(metric, 1):
            own, name = shares.setdefault(series.partition, {}), _SHOWS[metric]
            # A link carries its capacity in each direction.
            own[name] = max(own.get(name, 0), min(value / full / (2 if series.labels == ("both",) else 1), 1))
    return {partition: Evidence(own, frozenset(throttles)) for partition, own in shares.items()}


def _pcie_capacity(values: Values) -> float | None:
    """Bytes per second in one direction, after the line code."""
    lanes, rate = values.get(m.PCIE_WIDTH.series()), values.get(m.PCIE_SPEED.series())
    if not (lanes and rate):
        return None
    return lanes * rate / 8 * (8 / 10 if rate < 8e9 else 128 / 130)
