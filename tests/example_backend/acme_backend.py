"""A backend in a package of its own, on nothing but the public surface."""

import os

import msgspec

from exporter import Device, Metric, metrics

WIDGETS = Metric("accel_acme_widgets_total", "Widgets made.", "colour")
READER_PID = Metric("accel_acme_reader_pid", "The process that read the device.")


class AcmeBackend:
    class Options(msgspec.Struct):
        colour: str = "grey"

    def __init__(self, root, options):
        self.cards = root / "sys/class/acme"
        self.colour = options.colour

    def discover(self):
        return [Device(vendor="acme", id=name, model="Anvil") for name in self.cards.names()]

    def open(self, device):
        return AcmeReader(device, self.cards / device.id, self.colour)


class AcmeReader:
    def __init__(self, device, files, colour):
        self.device, self.files, self.colour = device, files, colour

    def read(self):
        yield metrics.UTILIZATION(self.files.percent("busy"))
        yield WIDGETS(self.files.integer("widgets"), self.colour)
        yield READER_PID(os.getpid())


class IsolatedAcmeBackend(AcmeBackend):
    isolated = True


class BrokenBackend:
    def __init__(self, root):
        raise RuntimeError("no licence file")
