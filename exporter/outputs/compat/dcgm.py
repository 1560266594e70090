"""The series of dcgm-exporter."""

from __future__ import annotations

from collections.abc import Iterator

from exporter.model import catalogue as m
from exporter.model.metric import Metric
from exporter.model.snapshot import DeviceView
from exporter.outputs.compat.alias import MEBI, MEGA, PERCENT, Alias, pods_of, sole, translate
from exporter.outputs.exposition import Scope

VENDOR = "nvidia"


def _dcgm(name: str, ours: Metric, *labels: str, unit: str = "", scale: tuple[int, int] = (1, 1)) -> Alias:
    help = f"{ours.help} In {unit}." if unit else ours.help
    counter = ours.counter or ours is m.REMAPPED_ROWS
    return Alias(Metric(f"DCGM_FI_{name}", help, counter=counter).series(), ours.series(*labels), scale)


DCGM = (
    _dcgm("DEV_SM_CLOCK", m.CLOCK, "core", unit="MHz", scale=MEGA),
    _dcgm("DEV_MEM_CLOCK", m.CLOCK, "memory", unit="MHz", scale=MEGA),
    _dcgm("DEV_GPU_TEMP", m.TEMPERATURE, "chip"),
    _dcgm("DEV_MEMORY_TEMP", m.TEMPERATURE, "memory"),
    _dcgm("DEV_POWER_USAGE", m.POWER),
    _dcgm("DEV_TOTAL_ENERGY_CONSUMPTION", m.ENERGY, unit="mJ", scale=(1000, 1)),
    _dcgm("DEV_PCIE_REPLAY_COUNTER", m.PCIE_ERRORS, "replay"),
    _dcgm("DEV_GPU_UTIL", m.UTILIZATION, unit="percent", scale=PERCENT),
    _dcgm("DEV_MEM_COPY_UTIL", m.MEMORY_BUSY, unit="percent", scale=PERCENT),
    _dcgm("DEV_ENC_UTIL", m.VIDEO_BUSY, "encoder", unit="percent", scale=PERCENT),
    _dcgm("DEV_DEC_UTIL", m.VIDEO_BUSY, "decoder", unit="percent", scale=PERCENT),
    _dcgm("DEV_XID_ERRORS", m.LAST_XID),
    _dcgm("DEV_FB_USED", m.MEMORY_USED, unit="MiB", scale=MEBI),
    _dcgm("DEV_FB_RESERVED", m.MEMORY_RESERVED, unit="MiB", scale=MEBI),
    Alias(
        Metric("DCGM_FI_DEV_FB_FREE", "Memory neither used nor reserved. In MiB.").series(),
        m.MEMORY_TOTAL.series(),
        MEBI,
        minus=(m.MEMORY_USED.series(), m.MEMORY_RESERVED.series()),
    ),
    _dcgm("DEV_CORRECTABLE_REMAPPED_ROWS", m.REMAPPED_ROWS, "corrected"),
    _dcgm("DEV_UNCORRECTABLE_REMAPPED_ROWS", m.REMAPPED_ROWS, "uncorrected"),
    _dcgm("DEV_ROW_REMAP_FAILURE", m.REMAP_FAILED),
    _dcgm("PROF_GR_ENGINE_ACTIVE", m.GRAPHICS_ACTIVE),
    _dcgm("PROF_PIPE_TENSOR_ACTIVE", m.PIPE_ACTIVE, "tensor"),
    _dcgm("PROF_DRAM_ACTIVE", m.MEMORY_BANDWIDTH),
    _dcgm("PROF_PCIE_TX_BYTES", m.PCIE_THROUGHPUT, "tx"),
    _dcgm("PROF_PCIE_RX_BYTES", m.PCIE_THROUGHPUT, "rx"),
)


def scopes(view: DeviceView, host: str) -> Iterator[Scope]:
    device, pods = view.device, pods_of(view)
    labels = (
        ("gpu", device.index),
        ("UUID", device.uuid),
        ("pci_bus_id", device.id.upper().rjust(16, "0")),
        ("device", device.name),
        ("modelName", device.model),
        ("Hostname", host),
        ("hostname", host),
        ("DCGM_FI_DRIVER_VERSION", device.driver_version),
    )
    yield labels + sole(pods.get("")), translate(DCGM, view.values)
    for part in device.partitions:
        own = ("GPU_I_PROFILE", part.profile), ("GPU_I_ID", part.id)
        yield labels + own + sole(pods.get(part.id)), translate(DCGM, view.values, partition=part.id)
