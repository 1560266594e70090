"""Adds each device's ceilings and verdict to a snapshot."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.config.schema import Model
from exporter.model import catalogue as m
from exporter.model.allocation import Place
from exporter.model.device import Device, State
from exporter.model.metric import Values, known
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.roofline import ceilings
from exporter.roofline.model import GIGA
from exporter.stages.verdict import CEILINGS, Evidence, gather, verdict

# The weight of the newest poll in each smoothed share.
NEWEST = 0.4


class _History(Struct):
    shares: dict[str, float]
    throttles: dict[str, float]
    kind: str


class RooflineStage:
    name = "roofline"

    def __init__(self) -> None:
        self._overrides: Mapping[str, Model] = {}
        self._ceilings: dict[Device, Values] = {}
        self._history: dict[Place, _History] = {}

    def apply(self, snapshot: Snapshot, config: Config) -> Snapshot:
        if (overrides := config.settings.roofline.models) != self._overrides:
            self._overrides, self._ceilings = overrides, {}
        known_ceilings, self._ceilings = self._ceilings, {}
        remembered, self._history = self._history, {}
        views = []
        for view in snapshot.devices:
            if view.state is State.SUSPENDED:
                view = view.adding({m.BOTTLENECK.series("idle"): 1})
            elif view.state is State.OK and any(not series.metric.lasting for series in view.values):
                device = view.device
                limits = known_ceilings.get(device)
                if limits is None:
                    given = {series: value for series, value in view.values.items() if not series.partition}
                    limits = ceilings.values(
                        device, given, snapshot.vendors[device.vendor].ceilings, overrides
                    )
                self._ceilings[device] = limits
                view = view.adding(limits | self._judge(view, remembered))
            views.append(view)
        if profile := config.profile:
            flops, bandwidth = profile.peak_gflops * GIGA, profile.mem_bw_gbs * GIGA
            snapshot = snapshot.adding(known(m.HOST_PEAK_FLOPS(flops), m.HOST_PEAK_BANDWIDTH(bandwidth)))
        return replace(snapshot, devices=tuple(views))

    def _judge(self, view: DeviceView, remembered: dict[Place, _History]) -> Values:
        values: Values = {}
        for partition, now in gather(view.values).items():
            key = Place(view.device.key, partition)
            last = remembered.get(key)
            # Finer evidence, such as a profiler's from the second poll on, is not blended with what came before.
            if last and not now.shares.keys() <= last.shares.keys():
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
            self._history[key] = _History(shares, throttles, kind)
            values[m.BOTTLENECK.series(kind, partition=partition)] = 1
            for name in CEILINGS:
                if name in shares:
                    values[m.CEILING_USED.series(name, partition=partition)] = round(shares[name], 4)
        return values


def _blend(new: float, old: float) -> float:
    return old + NEWEST * (new - old)
