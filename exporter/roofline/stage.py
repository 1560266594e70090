"""Adds each device's ceilings and verdict to a snapshot."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from exporter.config.schema import Model
from exporter.model import catalogue as m
from exporter.model.device import Device, State
from exporter.model.metric import Values, known
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.roofline import ceilings
from exporter.roofline.model import GIGA, Roofline
from exporter.roofline.verdict import CEILINGS, Evidence, gather, verdict

# The weight of the newest poll in each smoothed share.
NEWEST = 0.4


class _Memory(Struct):
    shares: dict[str, float]
    throttles: dict[str, float]
    kind: str


class RooflineStage:
    def __init__(self, overrides: Mapping[str, Model], profile: Roofline | None) -> None:
        self._overrides = overrides
        self._ceilings: dict[Device, Values] = {}
        self._memory: dict[tuple[str, str], _Memory] = {}
        self._host: Values = {}
        if profile:
            self._host = known(
                m.HOST_PEAK_FLOPS(profile.peak_gflops * GIGA),
                m.HOST_PEAK_BANDWIDTH(profile.mem_bw_gbs * GIGA),
            )

    def apply(self, snapshot: Snapshot) -> Snapshot:
        known_ceilings, self._ceilings = self._ceilings, {}
        remembered, self._memory = self._memory, {}
        views = []
        for view in snapshot.devices:
            if view.state is State.SUSPENDED:
                view = view.adding({m.BOTTLENECK.series("idle"): 1})
            elif view.state is State.OK and any(not series.metric.lasting for series in view.values):
                device = view.device
                limits = known_ceilings.get(device)
                self._ceilings[device] = (
                    ceilings.values(device, self._overrides) if limits is None else limits
                )
                view = view.adding(self._ceilings[device] | self._judge(view, remembered))
            views.append(view)
        return replace(snapshot.adding(self._host), devices=tuple(views))

    def _judge(self, view: DeviceView, remembered: dict[tuple[str, str], _Memory]) -> Values:
        values: Values = {}
        for partition, now in gather(view.values).items():
            key = view.device.id, partition
            last = remembered.get(key)
            # Finer evidence, such as GPM's from the second poll on, is not blended with what came before.
            if last and now.shares.keys() - last.shares.keys():
                last = None
            shares, throttles = now.shares, dict.fromkeys(now.throttles, 1.0)
            if last:
                shares = {name: _blend(share, last.shares.get(name, share)) for name, share in shares.items()}
                reasons = throttles.keys() | last.throttles.keys()
                throttles = {
                    why: _blend(throttles.get(why, 0), last.throttles.get(why, 0)) for why in reasons
                }
            # A reason counts after two polls with it, and stops counting after three without.
            needed = 0.25 if last and last.kind == "throttled" else 0.6
            lasting = frozenset(why for why, share in throttles.items() if share >= needed)
            kind = verdict(Evidence(shares, lasting), last.kind if last else "unknown")
            self._memory[key] = _Memory(shares, throttles, kind)
            values[m.BOTTLENECK.series(kind, partition=partition)] = 1
            for name in CEILINGS:
                if name in shares:
                    values[m.CEILING_USED.series(name, partition=partition)] = round(shares[name], 4)
        return values


def _blend(new: float, old: float) -> float:
    return old + NEWEST * (new - old)
