"""Finds NVIDIA GPUs on the bus. NVML is imported only in the child process that reads them."""

from __future__ import annotations

from exporter.backends.nvidia.ceilings import CEILINGS
from exporter.backends.protocol import Reader
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model.device import Device
from exporter.vendor import Vendor

PROC_GPUS = "proc/driver/nvidia/gpus"


class NvidiaBackend:
    isolated = True
    facts = Vendor(
        name="nvidia",
        display_name="NVIDIA",
        ceilings=CEILINGS,
        id_forms=(
            # A time-sliced replica on GKE.
            r"(?P<device>.+)/vgpu\d+",
            # The DRA driver names a MIG device by profile and placement, which only root can match.
            r"(?P<device>gpu\.nvidia\.com/gpu-\d+)-(?P<partition>mig-.+)",
        ),
        partition_variable="NVIDIA_VISIBLE_DEVICES",
        lists_processes=True,
    )

    def __init__(self, root: Files) -> None:
        self._root = root
        self._bus = pci.Bus(root, "nvidia", 0x10DE, drivers=("nvidia",))

    def discover(self) -> list[Device]:
        devices = self._bus.discover()
        if self._bus.exists():
            return devices
        return [Device(vendor="nvidia", id=name, driver="nvidia") for name in self._root.names(PROC_GPUS)]

    def check(self, device: Device) -> None:
        pci.require_awake(self._bus.files(device))

    def start(self) -> None:
        from exporter.backends.nvidia import library

        library.start()

    def open(self, device: Device) -> Reader:
        from exporter.backends.nvidia.reader import NvidiaReader

        return NvidiaReader(device, self._bus.files(device))
