"""Finds AMD GPUs and holds the backend's options."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from exporter.backends.amd import blocks, kfd
from exporter.backends.amd import families as amd
from exporter.backends.amd.ceilings import CEILINGS
from exporter.backends.amd.reader import AmdReader
from exporter.backends.amd.rules import RULES
from exporter.backends.amd.sampler import Sampler
from exporter.backends.registry import BackendSpec, Profiler
from exporter.linux import ids, pci
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.vendor import Vendor

VENDOR_ID = 0x1002
MAX_EVENTS = 200
# Rage XL and ES1000, which are servers' management displays.
MANAGEMENT_DISPLAYS = (0x4752, 0x515E)
# Only libdrm's list tells apart the cards that share a chip.
MODEL_NAMES = ids.Database(
    ("usr/share/libdrm/amdgpu.ids",),
    pattern=r"(?m)^{device:04X},\t{revision:02X},\t(.+)",
    entry="{device:04X},\t{revision:02X},\t{name}\n",
)


class AmdBackend:
    facts = Vendor(
        name="amd",
        display_name="AMD",
        visible_variables=(("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
        ceilings=CEILINGS,
        rules=RULES,
        # All but Instincts: see ROCm/legacy-rocm-build 2777 and 5706.
        busy_while_idle=r"^(?!.*(Instinct|\bMI\d|gfx9(0[8a]|[45]\d)))",
        resources=r"(gpu\.)?amd\.com(/(gpu|[a-z]px_nps\d))?",
        # The DRA driver names a device by the numbers of its card and its render node.
        id_forms=((r"(?:gpu\.amd\.com/)?gpu-\d+-(\d+)", r"/dev/dri/renderD\1"),),
        signs_of_use=(m.MEMORY_USED, amd.GTT_USED),
        identifying_files=("unique_id", "serial_number"),
        identifying_text={"properties": r"(?m)^(?:unique_id|hive_id) ([1-9]\d*)"},
        process_in_log=r"(?i)\bprocess .* pid \d+.*",
        blocks={name: (block.title, block.purpose) for name, block in blocks.BLOCKS.items()},
    )

    class Options(Struct):
        sample_rate: Annotated[float, Meta(ge=0, le=1000)] = 20
        sample_above: Annotated[float, Meta(ge=0, le=1)] = 0.05
        blocks: tuple[str, ...] = ("all",)
        counters: bool = False
        events: tuple[str, ...] = ()
        rocm_path: str = "/opt/rocm"
        pause_file: str = "/run/lock/accel-exporter.pause"
        extras: tuple[str, ...] = ()

        def __post_init__(self) -> None:
            blocks.select(self.blocks)
            if self.events and not self.counters:
                raise ValueError("events: they are counted only with `counters: true`")
            if len(self.events) > MAX_EVENTS:
                raise ValueError(f"events: more than the limit of {MAX_EVENTS}")
            for name in ("rocm_path", "pause_file"):
                if not getattr(self, name).startswith("/"):
                    raise ValueError(f"{name}: {getattr(self, name)!r} does not start with a slash")

        @property
        def profiler(self) -> Profiler | None:
            options = {"events": self.events, "rocm_path": self.rocm_path}
            backend = BackendSpec(
                "amd_counters", "exporter.backends.amd.counters.backend:CounterBackend", options
            )
            return Profiler("amd", backend, self.pause_file) if self.counters else None

    def __init__(self, root: Files, options: Options) -> None:
        self._root = root
        self._options = options
        self._bus = pci.Bus(
            root,
            "amd",
            VENDOR_ID,
            drivers=("amdgpu", "radeon"),
            ignore=MANAGEMENT_DISPLAYS,
            names=MODEL_NAMES,
            passthrough=("gim",),
        )
        self._topology = kfd.Topology(root)
        self._processes = kfd.Processes(root)

    def discover(self) -> list[Device]:
        devices = self._bus.discover()
        if not devices and self._bus.exists():
            return []
        gpus = self._topology.gpus()
        if not self._bus.exists():
            devices = [
                Device(
                    vendor="amd",
                    id=address,
                    driver="amdgpu",
                    pci_id=f"{VENDOR_ID:04x}:{gpu.device_id:04x}",
                    model=self._bus.model(gpu.device_id),
                )
                for address, gpu in gpus.items()
            ]
        return [gpus[device.id].describe(device) if device.id in gpus else device for device in devices]

    def begin_poll(self) -> None:
        if self._topology.has_gpus:
            self._processes.list()

    def open(self, device: Device) -> AmdReader:
        files = self._bus.files(device)
        pci.require_awake(files)
        gpu = self._topology.known(device.id)
        version = [files.integer(f"ip_discovery/die/0/GC/0/{part}") for part in ("major", "minor")]
        generation = blocks.generation(*(gpu.version if gpu else version))
        device = replace(
            device,
            model=files.text("product_name") or device.model,
            architecture=device.architecture or generation or "",
            uuid=files.text("unique_id") or device.uuid,
            serial=files.text("serial_number") or "",
            firmware_version=files.text("vbios_version") or "",
        )
        wanted = blocks.select(self._options.blocks)
        node = next((alias for alias in device.aliases if alias.startswith("/dev/dri/renderD")), None)
        rate = self._options.sample_rate if node and device.driver == "amdgpu" else 0
        sampler = Sampler(self._root, node or "", generation, wanted, rate, self._options.sample_above)
        kernel = self._root.text("proc/sys/kernel/osrelease") or ""
        return AmdReader(
            device, files, self._processes, gpu, sampler, extras=bool(self._options.extras), kernel=kernel
        )
