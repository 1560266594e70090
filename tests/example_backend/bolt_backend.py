"""Bolt cards: an imaginary PCI accelerator whose driver has a few sysfs files."""

from msgspec.structs import replace

from exporter import hwmon, metrics, pci
from exporter.vendor import Peaks, Vendor


class BoltBackend:
    facts = Vendor(
        name="bolt",
        display_name="Bolt Devices",
        ceilings=(Peaks(name="B1", match=r"\bB1\b", peak_tflops={"bf16": 100}, mem_bw_gbs=500),),
        # The device plugin hands out `card-bolt0`, or half of it as `card-bolt0-half1`.
        id_forms=(r"card-(?P<device>bolt\d+)(?:-(?P<partition>half\d))?",),
        identifying_files=("licence_key",),
    )

    def __init__(self, root):
        self.bus = pci.Bus(root, "bolt", 0xFFF1, drivers=("bolt",), classes=(pci.ACCELERATOR,))

    def discover(self):
        return self.bus.discover()

    def open(self, device):
        return BoltReader(device, self.bus.files(device))


class BoltReader:
    def __init__(self, device, files):
        self.files = files
        self.sensors = hwmon.Sensors(files, {"die": "chip"})
        name = f"bolt{files.integer('minor')}"
        self.device = replace(
            device,
            name=name,
            model=files.text("model") or device.model,
            architecture="licensed" if files.text("licence_key") else "",
            serial=files.fields("board").get("serial", ""),
            aliases=(f"/dev/{name}",),
        )

    def read(self):
        pci.require_awake(self.files)
        yield from self.sensors.read()
        yield metrics.UTILIZATION(self.files.percent("busy"))
        yield metrics.MEMORY_USED(self.files.integer("memory_used"))
