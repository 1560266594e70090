"""Finds Intel Gaudi cards. The reader is imported only on a machine that has one."""

from __future__ import annotations

from exporter.backends.gaudi import families as gaudi
from exporter.backends.protocol import Reader
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model.device import Device
from exporter.model.rules import Gains, InState, Reads, Rule
from exporter.model.vendor import Peaks, Vendor

SOURCE = (
    "Intel's talk at Hot Chips 2024, slides 2 and 4, reported at "
    "https://www.servethehome.com/intel-gaudi-3-for-ai-training-and-inference/"
)
DRIVER = "Linux 6.12, `sysfs-driver-habanalabs`"
# fmt: off
# The PCIe cards and the variants 2B, 2C and 2D are slower than the modules of that talk, and have no entry.
CEILINGS = (
    Peaks(name="Gaudi", match=r"^Gaudi( SEC)?$", peak_tflops={"bf16": 60}, mem_bw_gbs=900, source=SOURCE),
    Peaks(name="Gaudi2", peak_tflops={"bf16": 432}, mem_bw_gbs=2460, source=SOURCE),
    Peaks(name="Gaudi3", peak_tflops={"bf16": 1835, "fp8": 1835}, mem_bw_gbs=3670, source=SOURCE),
)
RULES = (
    Rule(name="unusable", level="failed", action="reset", wait=5, source=DRIVER,
         when=(InState("error", "status is (disabled|needs reset)"),),
         meaning="The driver's status for the card is `disabled` or `needs reset`.",
         advice="Look in dmesg, and write 1 to the card's hard_reset file. If it stays unusable, reboot."),
    Rule(name="hard_reset", level="degraded", action="watch", ends_at_reset=False,
         source=f"{DRIVER}. The level is this project's choice",
         when=(Gains(gaudi.GAUDI_HARD_RESETS, "the driver has reset the whole card"),),
         meaning="The driver counts a new hard reset, as after a fatal error or a missed heartbeat.",
         advice="Look in dmesg for the cause. The job that had the card was ended."),
    Rule(name="rows_pending", level="degraded", action="reboot", source="HabanaAI/gohlml, `hlml.go`",
         when=(Reads(gaudi.GAUDI_PENDING_ROWS, "{value} of its memory rows wait to be replaced"),),
         meaning="A memory row waits to be replaced by a spare.",
         advice="Drain the node, and turn its power off and on."),
)
# fmt: on


class GaudiBackend:
    facts = Vendor(
        name="gaudi",
        display_name="Intel Gaudi",
        visible_variables=(("HABANA_VISIBLE_DEVICES",),),
        ceilings=CEILINGS,
        rules=RULES,
        resources=r"habana\.ai/gaudi|gaudi\.intel\.com",
        # The DRA driver spells the PCI address with hyphens, and adds the device id.
        id_forms=((r"(\w{4})-(\w\w)-(\w\w)-(\d)-0x\w{4}", r"\1:\2:\3.\4"),),
        identifying_files=("eeprom",),
    )

    def __init__(self, root: Files) -> None:
        self._root = root
        self._bus = pci.Bus(root, "gaudi", 0x1DA3, drivers=("habanalabs",))

    def discover(self) -> list[Device]:
        return self._bus.discover()

    def open(self, device: Device) -> Reader:
        from exporter.backends.gaudi.reader import GaudiReader

        return GaudiReader(device, self._bus.files(device), self._root)
