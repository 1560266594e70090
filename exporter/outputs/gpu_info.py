"""The devices as Perfetto's `GpuInfo` message, in protobuf's JSON form."""

from __future__ import annotations

import base64
import uuid
from typing import Any

from exporter.model.snapshot import DeviceView, Snapshot


def gpu_info(snapshot: Snapshot) -> dict[str, Any]:
    """A device's place in the list is its `gpu_id`."""
    return {"gpus": [_gpu(view, snapshot.simulated) for view in snapshot.devices]}


def _gpu(view: DeviceView, simulated: bool) -> dict[str, Any]:
    device = view.device
    extra = {
        "state": view.state.value,
        "health": view.health.level,
        "id": "" if device.id == device.pci_address else device.id,
        "uuid": device.uuid,
        "serial": device.serial,
        "driver": device.driver,
        "driver_version": device.driver_version,
        "firmware_version": device.firmware_version,
        "numa_node": device.numa_node,
        "partitions": ",".join(partition.id for partition in device.partitions),
        "simulated": "true" if simulated else "",
    }
    fields = {
        "name": device.name,
        "vendor": device.vendor,
        "model": device.model,
        "architecture": device.architecture,
        "uuid": _uuid_bytes(device.uuid),
        "pciBdf": device.pci_address,
        "extraInfo": [{"key": key, "value": value} for key, value in extra.items() if value],
    }
    return {name: value for name, value in fields.items() if value}


def _uuid_bytes(text: str) -> str:
    """16 bytes, which JSON spells in base64. Ids of other shapes are in `extraInfo` only."""
    try:
        return base64.b64encode(uuid.UUID(text.removeprefix("GPU-")).bytes).decode()
    except ValueError:
        return ""
