"""Intel GPUs on the i915 and xe drivers."""

from __future__ import annotations

from collections.abc import Iterator

from exporter import Device, Files, Reading, hwmon, metrics, pci
from exporter.vendor import Vendor

SENSORS = {"pkg": "chip", "vram": "memory"}
THROTTLE_FILES = {
    "power": ("pl1", "pl2", "pl4"),
    "thermal": ("thermal", "prochot", "ratl", "vr_thermalert"),
    "current": ("vr_tdc",),
}
# Per driver: the file with the actual clock in MHz, and the prefix of the throttle files.
PATHS = {
    "i915": ("drm/{card}/gt_act_freq_mhz", "drm/{card}/gt/gt0/throttle_reason_"),
    "xe": ("tile0/gt0/freq0/act_freq", "tile0/gt0/freq0/throttle/reason_"),
}


class IntelBackend:
    facts = Vendor(name="intel", display_name="Intel")

    def __init__(self, root: Files) -> None:
        self.bus = pci.Bus(root, "intel", 0x8086, drivers=PATHS, classes=(pci.DISPLAY,))

    def discover(self) -> list[Device]:
        return self.bus.discover()

    def open(self, device: Device) -> IntelReader:
        return IntelReader(device, self.bus.files(device))


class IntelReader:
    def __init__(self, device: Device, files: Files) -> None:
        self.device = device
        self.files = files
        self.sensors = hwmon.Sensors(files, SENSORS)
        self.clock, self.throttle = (path.format(card=device.name) for path in PATHS[device.driver])

    def read(self) -> Iterator[Reading]:
        pci.require_awake(self.files)
        yield from self.sensors.read()
        megahertz = self.files.integer(self.clock)
        yield metrics.CLOCK(megahertz and megahertz * 1_000_000, "core")
        for reason, names in THROTTLE_FILES.items():
            flags = [self.files.integer(self.throttle + name) for name in names]
            yield metrics.THROTTLED(max((flag for flag in flags if flag in (0, 1)), default=None), reason)
