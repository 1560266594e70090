"""Everything known after one poll. Later stages make new snapshots and never change one."""

from __future__ import annotations

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from exporter.model import catalogue as m
from exporter.model.device import Device, State
from exporter.model.metric import Metric, Series, Values
from exporter.model.problems import Problem

# No reading is served once it is this many intervals old.
FRESH_INTERVALS = 3


class DeviceView(Struct, frozen=True):
    device: Device
    backend: str
    state: State
    values: Values
    problems: tuple[Problem, ...] = ()
    read_at: float = 0

    def get(self, metric: Metric, *labels: str, partition: str = "") -> float | None:
        return self.values.get(Series(metric, labels, partition))

    def family(self, metric: Metric, partition: str = "") -> dict[tuple[str, ...], float]:
        """The values of one family, by their labels."""
        return {
            series.labels: value
            for series, value in self.values.items()
            if series.metric is metric and series.partition == partition
        }

    def verdict(self, partition: str = "") -> str | None:
        return next((kind for (kind,) in self.family(m.BOTTLENECK, partition)), None)

    def adding(self, values: Values) -> DeviceView:
        return replace(self, values={**self.values, **values}) if values else self


class BackendView(Struct, frozen=True):
    """The health of a backend, or of another source of readings such as the kubelet."""

    name: str
    up: bool
    problems: tuple[Problem, ...] = ()
    duration: float | None = None
    last_success: float | None = None
    errors: int = 0
    restarts: int | None = None


class Snapshot(Struct, frozen=True):
    """`devices` is in PCI order, and a device's place in it is its `gpu_id`."""

    devices: tuple[DeviceView, ...]
    node: Values
    backends: tuple[BackendView, ...]
    interval: float
    node_read_at: float
    # Whether a backend or a device has yet to give its first answer.
    pending: bool = False
    simulated: bool = False

    def adding(self, node: Values, backends: Iterable[BackendView] = ()) -> Snapshot:
        return replace(self, node={**self.node, **node}, backends=(*self.backends, *backends))

    @property
    def expires_at(self) -> float:
        """When the oldest reading becomes too old to serve."""
        times = (view.read_at for view in self.devices)
        return min((self.node_read_at, *times)) + FRESH_INTERVALS * self.interval

    def as_of(self, now: float) -> Snapshot:
        """Without the readings that are too old by now. What is left of them never expires."""
        oldest = now - FRESH_INTERVALS * self.interval
        fresh = replace(
            self,
            devices=tuple(
                view
                if view.read_at > oldest
                else replace(view, values=lasting(view.values), read_at=math.inf)
                for view in self.devices
            ),
        )
        if self.node_read_at > oldest:
            return fresh
        own = {series: value for series, value in self.node.items() if series.metric in m.OWN}
        return replace(fresh, node=own, node_read_at=math.inf)

    @property
    def stalled(self) -> bool:
        """Whether no poll has followed this one in time."""
        return self.node_read_at == math.inf


def lasting(values: Values) -> Values:
    return {series: value for series, value in values.items() if series.metric.lasting}
