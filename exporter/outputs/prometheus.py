"""Everything that `/metrics` says about a snapshot."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from exporter import __version__
from exporter.config.schema import Settings
from exporter.model import catalogue as m
from exporter.model.device import Device, State
from exporter.model.metric import Values, known
from exporter.model.snapshot import Snapshot
from exporter.outputs.exposition import Encoder, Families, Scope

_STATES = {
    state: known(
        m.DEVICE_UP(int(state.up)), *(m.DEVICE_STATE(int(each is state), each.value) for each in State)
    )
    for state in State
}


class Exposition:
    def __init__(self, settings: Settings) -> None:
        constant = dict(settings.labels)
        if settings.sidecar.pod:
            constant["namespace"], constant["pod"] = settings.sidecar.pod.split("/")
        self._encoder = Encoder(constant, settings.metrics.admits)
        self._compat = settings.compat

    def encode(self, snapshot: Snapshot) -> Families:
        return self._encoder.encode(self._scopes(snapshot))

    def _scopes(self, snapshot: Snapshot) -> Iterator[Scope]:
        for gpu_id, view in enumerate(snapshot.devices):
            device = view.device
            values = {**_identity(device, gpu_id, snapshot.simulated), **_STATES[view.state], **view.values}
            yield (("vendor", device.vendor), ("device", device.id)), values
        yield (), {**snapshot.node, **self._own(snapshot)}
        if self._compat:
            from exporter.outputs import compat

            yield from compat.scopes(snapshot, self._compat)

    def _own(self, snapshot: Snapshot) -> Values:
        readings = [m.BUILD_INFO(1, __version__)]
        for backend in snapshot.backends:
            readings += (
                m.BACKEND_UP(int(backend.up), backend.name),
                m.POLL_DURATION(backend.duration and round(backend.duration, 6), backend.name),
                m.LAST_SUCCESS(backend.last_success, backend.name),
                m.ERRORS(backend.errors, backend.name),
                m.RESTARTS(backend.restarts, backend.name),
            )
        return known(*readings)


@lru_cache(maxsize=1024)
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
