"""Finds Google's TPUs. The gRPC client is imported only on a machine that has one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from exporter.backends.protocol import Reader
from exporter.linux import pci
from exporter.linux.files import Files, parse_count
from exporter.model.device import Device
from exporter.model.vendor import Peaks, Vendor
from exporter.util.address import split_address

if TYPE_CHECKING:
    from exporter.backends.tpu.reader import Runtime

# By PCI device id, from tpu-info 0.14: the model, and how many devices the runtime makes of one chip. Google's
# network cards and disks have the same vendor id. A v2 differs from a v3 in its subsystem id.
CHIPS = {
    0x27: ("v3", 2),
    0x5E: ("v4", 1),
    0x63: ("v5e", 1),
    0x62: ("v5p", 1),
    0x6F: ("v6e", 1),
    0x76: ("7x", 2),
}
V2_SUBSYSTEM = 0x4E
SOURCE = "`pallas/mosaic/tpu_info.py` in JAX 0.10.2, https://github.com/jax-ml/jax"
CEILINGS = (
    Peaks(name="TPU v2", peak_tflops={"bf16": 46}, mem_bw_gbs=716, source=SOURCE),
    Peaks(name="TPU v3", peak_tflops={"bf16": 140}, mem_bw_gbs=825, source=SOURCE),
    Peaks(name="TPU v4", peak_tflops={"bf16": 275}, mem_bw_gbs=1230, source=SOURCE),
    Peaks(name="TPU v5e", peak_tflops={"bf16": 197, "int8": 394}, mem_bw_gbs=820, source=SOURCE),
    Peaks(name="TPU v5p", peak_tflops={"bf16": 459, "int8": 918}, mem_bw_gbs=2460, source=SOURCE),
    Peaks(
        name="TPU v6e", peak_tflops={"bf16": 920, "fp8": 920, "int8": 1840}, mem_bw_gbs=1640, source=SOURCE
    ),
    Peaks(name="TPU 7x", peak_tflops={"bf16": 2310, "fp8": 4600}, mem_bw_gbs=7400, source=SOURCE),
)


class TpuBackend:
    facts = Vendor(
        name="tpu",
        display_name="Google TPU",
        visible_variables=(("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"),),
        ceilings=CEILINGS,
        resources=r"google\.com/tpu|tpu\.google\.com",
        # Google's DRA driver names a chip by its device node.
        id_forms=(
            (r"(?:google\.com/tpu|tpu\.google\.com)/(\d+)", r"/dev/vfio/\1"),
            (r"(?:google\.com/tpu|tpu\.google\.com)/(accel\d+)", r"/dev/\1"),
        ),
    )

    class Options(Struct):
        address: str = "127.0.0.1:8431"

        def __post_init__(self) -> None:
            try:
                split_address(self.address)
            except ValueError:
                raise ValueError(f"address: {self.address!r} is not like 127.0.0.1:8431") from None

    def __init__(self, root: Files, options: Options) -> None:
        self._root, self._options = root, options
        self._bus = pci.Bus(root, "tpu", 0x1AE0, only=CHIPS, uses_vfio=True)
        self._functions: list[Device] = []
        self._chips: list[Device] = []
        self._most_chips = 0
        self._runtime: Runtime | None = None

    def discover(self) -> list[Device]:
        if (functions := self._bus.discover()) != self._functions:
            self._chips, self._functions = self._describe(functions), functions
            self._most_chips = max(self._most_chips, len(self._chips))
        if self._chips and not self._runtime:
            from exporter.backends.tpu.reader import Runtime

            self._runtime = Runtime(self._root, self._options.address)
        return self._chips

    def begin_poll(self) -> None:
        if self._runtime and self._chips:
            # With a chip gone, the rest have other places in the runtime's list.
            self._runtime.ask(
                self._most_chips, self._chips[0].cores or 1, len(self._chips) == self._most_chips
            )

    def open(self, device: Device) -> Reader:
        from exporter.backends.tpu.reader import TpuReader

        assert self._runtime
        return TpuReader(device, self._bus.files(device), self._runtime)

    def _describe(self, functions: list[Device]) -> list[Device]:
        """A 7x has a PCI function for each core. Chips are numbered as tpu-info does, by their device nodes."""
        chips: dict[str, Device] = {}
        for function in functions:
            files = self._root / f"{pci.DEVICES}/{function.id}"
            model, cores = CHIPS[int(function.pci_id[5:], 16)]
            if model == "v3" and files.integer("subsystem_device", 16) == V2_SUBSYSTEM:
                model = "v2"
            group = (files.link("iommu_group") or "").rpartition("/")[2]
            nodes = [f"vfio/{group}"] if "vfio" in function.driver else files.names("accel")
            slot = function.id.rpartition(".")[0]
            chip = chips.get(slot) or replace(function, model=f"TPU {model}", cores=cores)
            chips[slot] = replace(chip, aliases=(*chip.aliases, *(f"/dev/{node}" for node in nodes)))
        ordered = sorted(chips.values(), key=_node_number)
        return [replace(chip, name=f"tpu{n}", index=str(n)) for n, chip in enumerate(ordered)]


def _node_number(chip: Device) -> int:
    return parse_count("".join(filter(str.isdigit, "".join(chip.aliases[:1])))) or 0
