"""What a report holds. Seconds are whole-device seconds, and `None` is a figure that no device gave."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from exporter.model.allocation import Holder

_ADDED = ("busy", "idle", "joules", "delivered", "cycles", "link_errors")


class Usage(Struct, kw_only=True):
    """Of one device of a job, or of one holder on all its devices."""

    held: float = 0
    busy: float | None = None
    idle: float | None = None
    joules: float | None = None
    delivered: float | None = None
    # The seconds held of the devices that give `delivered`.
    delivering: float = 0
    cycles: float | None = None
    link_errors: float | None = None
    peak_memory: float | None = None
    verdicts: dict[str, float] = {}
    throttled: dict[str, float] = {}
    findings: dict[str, float] = {}

    @property
    def idle_share(self) -> float | None:
        known = (self.busy or 0) + (self.idle or 0)
        return (self.idle or 0) / known if known else None

    @property
    def busy_share(self) -> float | None:
        return None if self.idle_share is None else 1 - self.idle_share

    @property
    def delivered_share(self) -> float | None:
        return (self.delivered or 0) / self.delivering if self.delivering else None

    @property
    def wasted(self) -> float | None:
        """A stalled device reads as busy."""
        return None if self.idle is None else self.idle + self.verdicts.get("stalled", 0)

    def share_of(self, *kinds: str) -> float:
        judged = sum(self.verdicts.values())
        return sum(self.verdicts.get(kind, 0) for kind in kinds) / judged if judged else 0


def total(usages: Iterable[Usage]) -> Usage:
    whole = Usage()
    for one in usages:
        whole.held += one.held
        whole.delivering += one.delivering
        for name in _ADDED:
            if (value := getattr(one, name)) is not None:
                setattr(whole, name, (getattr(whole, name) or 0) + value)
        if one.peak_memory is not None:
            whole.peak_memory = max(whole.peak_memory or 0, one.peak_memory)
        for sums, parts in zip(
            (whole.verdicts, whole.throttled, whole.findings),
            (one.verdicts, one.throttled, one.findings),
            strict=True,
        ):
            for key, seconds in parts.items():
                sums[key] = sums.get(key, 0) + seconds
    return whole


class DeviceRow(Struct, kw_only=True):
    node: str
    vendor: str
    device: str
    partition: str
    gpu_id: str = ""
    model: str = ""
    usage: Usage

    @property
    def title(self) -> str:
        partition = f" partition {self.partition}" if self.partition else ""
        return f"GPU {self.gpu_id or self.device}{partition} on {self.node}"


class HolderRow(Struct):
    holder: Holder
    devices: int
    usage: Usage


class Straggler(Struct):
    device: DeviceRow
    evidence: list[str]


class Report(Struct, kw_only=True):
    """A job or pod has `devices`. A namespace, or a ranking, has `holders`, the most wasteful first."""

    title: str
    start: float
    end: float
    usage: Usage
    details: str = ""
    simulated: bool = False
    devices: list[DeviceRow] = []
    holders: list[HolderRow] = []
    stragglers: list[Straggler] = []
    # Why there is no straggler.
    no_straggler: str = ""
    advice: list[str] = []
    gaps: list[str] = []
    # The values of `held`, `busy` and `watts` by time, a `step` apart. A time without data is missing.
    curves: dict[str, dict[float, float]] = {}
    step: float = 0
