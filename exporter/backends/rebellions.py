"""Rebellions cards are listed and not read, since their public sources do not define the interface."""

from __future__ import annotations

from exporter.backends.protocol import Reader
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model.device import Device, DeviceError, State
from exporter.model.vendor import Vendor

# RBLN-SW/rbln-metrics-exporter at 617ac7c: `rbln_services.proto` says degrees and watts, while `client.go` takes
# the same fields as thousandths of a degree and millionths of a watt. No message has a PCI address.
REASON = "Rebellions cards are not read: the units of their daemon's figures are not documented consistently"


class RebellionsBackend:
    facts = Vendor(name="rebellions", display_name="Rebellions")

    def __init__(self, root: Files) -> None:
        self._bus = pci.Bus(root, "rebellions", 0x1EFF, classes=set(range(0x100)) - {pci.BRIDGE})

    def discover(self) -> list[Device]:
        return self._bus.discover()

    def open(self, device: Device) -> Reader:
        self._bus.files(device)
        raise DeviceError(State.NO_DRIVER, REASON, "Run the vendor's exporter beside this one.")
