"""Finds AWS Inferentia and Trainium devices. The reader is imported only on a machine that has one."""

from __future__ import annotations

from msgspec.structs import replace

from exporter.backends.neuron import families as neuron
from exporter.backends.protocol import Reader
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import Device, DeviceError, State
from exporter.model.rules import Gains, Reads, Rule
from exporter.model.vendor import Peaks, Vendor

DEVICES = "sys/devices/virtual/neuron_device"
# The module is `neuron`, and its name on the bus is this (`neuron_pci.c`).
PCI_DRIVER = "neuron-driver"
# From the driver's `neuron_device.h`. Amazon's network cards and disks have the same vendor id.
PCI_IDS = (0x7064, 0x7065, 0x7066, 0x7067, 0x7164, 0x7264, 0x7364)
# What the firmware may call unhealthy, besides its memories, whose errors are judged by their counts.
COMPONENTS = (
    "firmware_service_api",
    "firmware_service_processor",
    "link_intraserver",
    "link_host",
    "link_efa",
    "link_interserver",
    "link_switch",
    "axi_fabric",
    "other",
)
SOURCE = "https://github.com/aws-neuron/aws-neuron-sdk/tree/81ce03ae/about-neuron/arch/neuron-hardware"
GUIDE = "aws-neuron/aws-neuron-sdk at 81ce03ae, `nrt-troubleshoot.rst`"
REPLACE = "Terminate the EC2 instance, or stop and start it, which moves it to other hardware."
GIB = 2**30 / 1e9
_V2 = {"bf16": 190.0, "fp16": 190, "fp8": 190, "tf32": 190, "int8": 380, "fp32": 47.5}
# fmt: off
CEILINGS = (
    Peaks(name="Inferentia", peak_tflops={"bf16": 64, "fp16": 64, "int8": 128}, mem_bw_gbs=round(50 * GIB), source=SOURCE),
    Peaks(name="Inferentia2", peak_tflops=_V2, mem_bw_gbs=round(820 * GIB), source=SOURCE),
    Peaks(name="Trainium1", peak_tflops=_V2, mem_bw_gbs=round(820 * GIB), source=SOURCE),
    Peaks(name="Trainium2", mem_bw_gbs=2900, source=SOURCE,
          peak_tflops={"bf16": 667, "fp16": 667, "fp8": 1299, "tf32": 667, "fp32": 181}),
    Peaks(name="Trainium3", mem_bw_gbs=4900, source=SOURCE,
          peak_tflops={"bf16": 671, "fp16": 671, "fp8": 2517, "fp4": 2517, "tf32": 671, "fp32": 183}),
)
RULES = (
    Rule(name="uncorrected_ecc", level="failed", action="replace", source=GUIDE, advice=REPLACE,
         when=(Reads(neuron.NEURON_UNCORRECTED, "its count of uncorrected {label} errors is {value}", ("memory", "sram")),),
         meaning="The firmware counts an uncorrected error in SRAM, or one in memory that cannot be repaired."),
    Rule(name="repairable_ecc", level="failed", action="reboot", source=GUIDE,
         when=(Reads(neuron.NEURON_UNCORRECTED, "its count of repairable memory errors is {value}", ("repairable",)),),
         meaning="The firmware counts an uncorrected memory error that it can repair.",
         advice="Distrust the job that was running. Reload the neuron driver, or reboot the instance."),
    Rule(name="execution_fault", level="failed", action="replace", source=GUIDE, advice=REPLACE,
         when=(Gains(neuron.NEURON_EXECUTIONS, "an execution ended in {label}",
                     ("hw_nc_ue_error", "hw_hbm_ue_error", "hw_dma_abort_error")),),
         meaning="An execution ends in an uncorrected error of a core or of memory, or in an aborted DMA."),
    Rule(name="reset_failed", level="failed", action="reboot", ends_at_reset=False,
         source="aws-neuron/aws-neuron-driver 2.24, `neuron_reset.c`. The level is this project's choice",
         when=(Gains(neuron.NEURON_FAILED_RESETS, "a reset of its cores failed"),),
         meaning="The driver counts a new failed reset.", advice=f"Reboot. If it happens again: {REPLACE}"),
    Rule(name="unhealthy_component", level="failed", action="replace", wait=10, advice=REPLACE,
         source="AWS's reference of Neuron Observer's metrics and faults",
         when=(Reads(neuron.NEURON_UNHEALTHY, "its firmware calls {label} unhealthy", COMPONENTS),),
         meaning="The firmware names a link, its own services or the fabric as unhealthy."),
)
# fmt: on


class NeuronBackend:
    facts = Vendor(
        name="neuron",
        display_name="AWS Neuron",
        visible_variables=(("NEURON_RT_VISIBLE_DEVICES",),),
        ceilings=CEILINGS,
        rules=RULES,
        resources=r"aws\.amazon\.com/neuron(device|core)?|neuron\.aws\.com",
        id_forms=(
            (r"(?:aws\.amazon\.com/neuron(?:device)?/|neurondevice)(\d+)", r"neuron\1"),
            (r"aws\.amazon\.com/neuroncore/(?P<partition>\d+)", r"neuroncore\1"),
        ),
        signs_of_use=(m.MEMORY_USED,),
        identifying_files=("serial_number",),
    )

    def __init__(self, root: Files) -> None:
        self._root = root
        self._bus = pci.Bus(root, "neuron", 0x1D0F, drivers=(PCI_DRIVER,), only=PCI_IDS)
        self._names: list[str] = []

    def discover(self) -> list[Device]:
        """The driver's files do not say which PCI function a device is, so a device goes by its name."""
        functions, names = self._bus.discover(), self._root.names(DEVICES)
        if not names and len(functions) >= len(self._names) > 0:
            # The driver was unloaded, and no device is lost.
            names, functions = self._names, []
        self._names = names
        binding = self._root.inode
        return [
            *(
                Device(vendor="neuron", id=name, name=name, binding=binding(f"{DEVICES}/{name}"))
                for name in names
            ),
            # List unbound functions by PCI address. Bound ones are listed as `neuronN`.
            *(replace(function, removable=True) for function in functions if function.driver != PCI_DRIVER),
        ]

    def open(self, device: Device) -> Reader:
        from exporter.backends.neuron.reader import NeuronReader

        if device.pci_address:
            self._bus.files(device)
        if not device.binding:
            raise DeviceError(State.NO_DRIVER, "the neuron driver is not loaded", "Run modprobe neuron.")
        version = self._root.text("sys/module/neuron/version") or ""
        device = replace(device, driver="neuron", driver_version=version)
        return NeuronReader(device, self._root / f"{DEVICES}/{device.id}", COMPONENTS)
