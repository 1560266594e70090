"""Finds the GPU of a Jetson up to Orin, which is on no bus. The reader is imported only on such a machine."""

from __future__ import annotations

from exporter.backends.protocol import Reader
from exporter.linux.files import Files
from exporter.model.device import Device
from exporter.model.vendor import Peaks, Vendor

DEVFREQ = "sys/class/devfreq"
SUPER = (
    "Table 2 of https://developer.nvidia.com/blog/"
    "nvidia-jetpack-6-2-brings-super-mode-to-nvidia-jetson-orin-nano-and-jetson-orin-nx-modules/"
)
BRIEF = (
    "The dense figure is half of the sparse one in "
    "https://www.nvidia.com/content/dam/en-zz/Solutions/gtcf21/jetson-orin/nvidia-jetson-agx-orin-technical-brief.pdf"
)
CEILINGS = (
    *(
        Peaks(
            name=f"Jetson {name}", peak_tflops={"fp16": fp16, "int8": int8}, mem_bw_gbs=memory, source=SUPER
        )
        for name, fp16, int8, memory in (
            ("Orin Nano 4GB", 5, 10, 34),
            ("Orin Nano 4GB Super", 8.5, 17, 51),
            ("Orin Nano 8GB", 10, 20, 68),
            ("Orin Nano 8GB Super", 17, 33, 102),
            ("Orin NX 8GB", 13, 25, 102),
            ("Orin NX 8GB Super", 19, 38, 102),
            ("Orin NX 16GB", 15, 30, 102),
            ("Orin NX 16GB Super", 19, 38, 102),
        )
    ),
    Peaks(name="Jetson AGX Orin 64GB", peak_tflops={"int8": 85, "fp32": 5.3}, mem_bw_gbs=204.8, source=BRIEF),
)


class JetsonBackend:
    facts = Vendor(
        name="jetson",
        display_name="NVIDIA Jetson",
        ceilings=CEILINGS,
        identifying_files=("serial-number",),
    )

    def __init__(self, root: Files) -> None:
        self._root = root
        self._names: list[str] = []
        self._devices: list[Device] = []

    def discover(self) -> list[Device]:
        """A Thor's GPU is on the PCI bus and has no `load`; the `nvidia` backend reads it."""
        if (names := self._root.names(DEVFREQ)) != self._names:
            self._devices = [
                # A part of the processor cannot be lost. It goes only with its driver.
                Device(vendor="jetson", id=name, name="igpu0", removable=True)
                for name in names
                if (self._root.text(f"{DEVFREQ}/{name}/device/of_node/compatible") or "").startswith(
                    "nvidia,"
                )
                and self._root.read(f"{DEVFREQ}/{name}/device/load") is not None
            ]
            self._names = names
        return self._devices

    def open(self, device: Device) -> Reader:
        from exporter.backends.jetson.reader import JetsonReader

        return JetsonReader(device, self._root / f"{DEVFREQ}/{device.id}", self._root)
