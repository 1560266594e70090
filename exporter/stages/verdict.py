"""What holds a device back. One rule for every vendor; `docs/reference/verdicts.md` explains it and its thresholds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from exporter.model import catalogue as m
from exporter.stages.evidence import ALWAYS_BUSY, CEILINGS, LOW_POWER, LOWERED, Evidence, mean

IDLE, BUSY, FAR, NEAR = 0.05, 0.5, 0.4, 0.6
# Shares of the default power limit. A device with short pauses is at full power from HIGH_POWER on.
HIGH_POWER, FULL_POWER = 0.7, 0.8
# At full power, the pipes are the limit from this share on.
NEAR_AT_FULL_POWER = 0.5
# Where the pipes are not known, arithmetic shows as this much power with this little use of memory.
ARITHMETIC_POWER, LITTLE_MEMORY = 0.5, 0.1
# The share of the SMs that have work while a kernel runs.
FEW_CORES, MOST_CORES = 0.5, 0.65
# Bytes per second on one link or port.
SOME_TRAFFIC, MUCH_TRAFFIC = 10e6, 1e9
# Two devices read alike if no share differs by more.
ALIKE = 0.05


def verdict(evidence: Evidence) -> str:
    """Any kind but `stalled`, which takes time to tell. It depends on nothing but the evidence."""
    shares, causes = evidence.shares, evidence.causes
    busy, power, video = shares.get("busy"), shares.get("power"), shares.get("video", 0)
    used = {name: share for name, share in shares.items() if name in CEILINGS}
    ceiling = _ceiling(used, power or 0)
    if busy is None:
        return ceiling or ("idle" if "unused" in shares else "unknown")
    # Utilization may be a sample of one second, which can miss every burst. A link's counter misses none.
    sends = busy > 0 and evidence.traffic.get("link", 0) >= SOME_TRAFFIC
    if max(busy, video) < IDLE and not (ceiling or sends):
        return "idle"
    if video >= NEAR and not ceiling:
        return "saturated"
    # A lower clock costs little where memory or a link is the limit.
    capped = evidence.limit < LOWERED and "power" in causes and ceiling in (None, "compute")
    if capped or causes - m.ORDINARY_LIMITS:
        return "throttled"
    if ceiling:
        return ceiling
    # Bursts reach a ceiling, or the power limit, only while they last. It is then the pauses that lose the time.
    drew_its_limit = power is not None and power >= busy * LOW_POWER
    if causes and not drew_its_limit and max(used.values(), default=0) < busy * NEAR:
        return "throttled"
    if busy < BUSY:
        return "underfed" if evidence.busy_is_measured and video < busy else "unknown"
    if (power or 0) >= (LOW_POWER if causes else max(HIGH_POWER, FULL_POWER * busy)):
        return "saturated"
    kind = _far_from_its_ceilings(evidence, used)
    least_traffic = SOME_TRAFFIC if kind == "underfed" else MUCH_TRAFFIC
    # A collective waits in a kernel on a few SMs, so the device reads as busy.
    may_wait = busy >= ALWAYS_BUSY and shares.get("cores", 0) < MOST_CORES * busy and not evidence.silent
    is_judged = "memory" in used and (kind != "unknown" or "compute" in used)
    return "communication" if may_wait and is_judged and _peer_traffic(evidence) >= least_traffic else kind


def _ceiling(used: Mapping[str, float], power: float) -> str | None:
    nearest = max(used, key=used.__getitem__, default=None)
    least = NEAR_AT_FULL_POWER if nearest == "compute" and power >= FULL_POWER else NEAR
    return nearest if nearest and used[nearest] >= least else None


def _far_from_its_ceilings(evidence: Evidence, used: Mapping[str, float]) -> str:
    """For a busy device below full power."""
    if "memory" not in used:
        return "unknown"
    effort, fullest = evidence.effort, max(used, key=used.__getitem__)
    if "compute" in used:
        return "underfed" if used[fullest] < FAR else "unknown"
    # Older GPUs give their memory's use and their power, and no pipes.
    if effort is None:
        return "unknown"
    if (
        used["memory"] <= LITTLE_MEMORY
        and evidence.shares["busy"] >= ALWAYS_BUSY
        and effort >= ARITHMETIC_POWER
    ):
        return "compute"
    if effort >= LOW_POWER:
        return "saturated"
    return fullest if used[fullest] >= FAR else "underfed"


def _peer_traffic(evidence: Evidence) -> float:
    return max(evidence.traffic.get("link", 0), evidence.traffic.get("port", 0))


def has_small_kernels(evidence: Evidence) -> bool:
    """For a device that is `underfed`. Much traffic on PCIe may be a collective's, on a machine without links."""
    busy = evidence.shares.get("busy", 0)
    is_quiet = _peer_traffic(evidence) < SOME_TRAFFIC and evidence.traffic.get("pcie", 0) < MUCH_TRAFFIC
    return (
        busy >= BUSY
        and evidence.shares.get("cores", 1) < FEW_CORES * busy
        and is_quiet
        and not evidence.silent
    )


def throttle_reasons(evidence: Evidence) -> list[str]:
    """For a device that is `throttled`. Its default power limit is no reason beside another."""
    causes = evidence.causes
    if evidence.limit < LOWERED and "power" in causes:
        return sorted(causes)
    return sorted(causes - m.ORDINARY_LIMITS or causes | ({"supply"} if "power" in causes else set()))


def verdicts_together(devices: Sequence[Evidence]) -> list[str]:
    """For one job's devices of one model. Those that read alike share the verdict of their mean.

    Equal devices under equal work differ by a few percent in power, and so would fall on both sides of any threshold.
    """
    kinds = list(map(verdict, devices))
    left = set(range(len(devices))) if len(set(kinds)) > 1 else set()
    while left:
        groups = ([other for other in left if _alike(devices[one], devices[other])] for one in sorted(left))
        largest = max(groups, key=len)
        kind = verdict(mean([devices[one] for one in largest]))
        for one in largest:
            kinds[one] = kind
        left.difference_update(largest)
    return kinds


def _alike(first: Evidence, second: Evidence) -> bool:
    return (
        first.shares.keys() == second.shares.keys()
        and all(abs(share - second.shares[name]) <= ALIKE for name, share in first.shares.items())
        and (first.limit, first.silent) == (second.limit, second.silent)
        and first.throttles - m.ORDINARY_LIMITS == second.throttles - m.ORDINARY_LIMITS
    )
