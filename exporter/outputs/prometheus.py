"""Everything that `/metrics` says about a snapshot."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import structlog

from exporter import __version__
from exporter.config.schema import Metrics, Settings
from exporter.linux.hostname import node_name
from exporter.model import catalogue as m
from exporter.model.device import Device, State
from exporter.model.health import Health
from exporter.model.metric import Metric, Reading, Series, Values, known
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.outputs import compat
from exporter.outputs.exposition import Encoder, Families, Labels, Scope


class Exposition:
    def __init__(self, settings: Settings) -> None:
        constant = dict(settings.labels)
        if settings.sidecar.pod:
            constant["namespace"], constant["pod"] = settings.sidecar.pod.split("/")
        self._lean = settings.metrics.preset == "lean"
        self._states = {state: _state_values(state, only_current=self._lean) for state in State}
        self._encoder = Encoder(constant, _chooser(settings.metrics))
        self._compat = compat.chosen(settings)
        if missing := [name for names in self._compat for name in names.missing]:
            structlog.get_logger().warning(
                "these fields cannot be given; see docs/reference/other-exporters.md",
                fields=" ".join(missing),
            )

    def encode(self, snapshot: Snapshot) -> Families:
        return self._encoder.encode(self._scopes(snapshot))

    def _scopes(self, snapshot: Snapshot) -> Iterator[Scope]:
        for gpu_id, view in enumerate(snapshot.devices):
            device = view.device
            values = {
                **_identity(device, gpu_id, snapshot.simulated),
                **self._states[view.state],
                **view.values,
            }
            values |= _health(view.health, m.DEVICE_HEALTH, m.DEVICE_FINDING, device.serial)
            if view.allocations or view.accounts:
                values |= allocation_values(view)
            values |= known(*_of_jobs(view)) if view.activities else {}
            yield (("vendor", device.vendor), ("device", device.id)), values
        yield (
            (),
            snapshot.node | _health(snapshot.health, m.NODE_HEALTH, m.NODE_FINDING) | self._own(snapshot),
        )
        marks: Labels = (("simulated", "true"),) if snapshot.simulated else ()
        for names in self._compat:
            views = [view for view in snapshot.devices if view.device.vendor == names.vendor]
            yield from ((labels + marks, values) for labels, values in names.scopes(views, node_name()))

    def _own(self, snapshot: Snapshot) -> Values:
        readings = [m.BUILD_INFO(1, __version__)]
        readings += (
            m.PORT_HEALTH(1, port.name, port.pci_address, port.link_layer, port.level)
            for port in snapshot.ports
        )
        for port in snapshot.ports:
            readings += (m.PORT_BYTES(count, port.name, way) for way, count in port.traffic.items())
            readings += (m.PORT_ERRORS(count, port.name, kind) for kind, count in port.counts.items())
        for source in snapshot.sources:
            # A backend without a device has no duration.
            if self._lean and source.up and source.duration is None:
                continue
            readings += (
                m.BACKEND_UP(int(source.up), source.name),
                m.POLL_DURATION(source.duration and round(source.duration, 6), source.name),
                m.LAST_SUCCESS(source.last_success, source.name),
                m.ERRORS(source.errors, source.name),
                m.RESTARTS(source.restarts, source.name),
            )
        return known(*readings)


def _chooser(metrics: Metrics) -> Callable[[Series], bool]:
    admits = metrics.admits
    if metrics.preset == "full":
        return lambda series: admits(series.metric.name)
    from exporter.outputs import lean

    def added(name: str) -> bool:
        return bool(metrics.include) and metrics.includes(name)

    return lambda series: admits(series.metric.name) and (lean.keeps(series) or added(series.metric.name))


def _state_values(state: State, *, only_current: bool) -> Values:
    listed = (state,) if only_current else State
    return known(
        m.DEVICE_UP(int(state.up)), *(m.DEVICE_STATE(int(each is state), each.value) for each in listed)
    )


def _health(health: Health, level: Metric, finding: Metric, serial: str = "") -> Values:
    values: Values = {level.series(health.level): 1}
    for one in health.findings:
        labels = one.name, one.level, one.action, serial, one.affected_holders, one.command, one.port
        values[finding.series(*labels[: len(finding.labels)])] = 1
    return values


def allocation_values(view: DeviceView) -> Values:
    values: Values = {}
    for one in view.allocations:
        values |= known(
            m.ALLOCATION(1 if one.held else None, *one.holder, partition=one.partition),
            m.WORKLOAD_MEMORY(one.memory, *one.holder, partition=one.partition),
        )
    return values | view.accounts


def _of_jobs(view: DeviceView) -> Iterator[Reading]:
    for (partition, holder), one in view.activities.items():
        job, rank = [getattr(holder, name) for name in m.JOB], "" if one.rank is None else str(one.rank)
        yield m.JOB_STATE(round(one.since), *job, one.state, rank, partition=partition)
        yield m.JOB_PACE(one.pace, *job, partition=partition)
        yield m.JOB_SLOW(one.slow_since and round(one.slow_since), *job, partition=partition)
        for sign in one.signs:
            yield m.JOB_SIGN(round(sign.since), *job, sign.name, sign.detail, rank, partition=partition)


def _identity(device: Device, gpu_id: int, simulated: bool) -> Values:
    info = m.DEVICE_INFO(
        1,
        device.name,
        device.model,
        device.architecture,
        device.uuid,
        device.serial,
        device.driver_version,
        device.firmware_version,
        device.numa_node,
        str(gpu_id),
        "true" if simulated else "",
    )
    return known(info, *(m.PARTITION_INFO(1, part.profile, partition=part.id) for part in device.partitions))
