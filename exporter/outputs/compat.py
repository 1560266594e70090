"""The series of dcgm-exporter and furiosa-metrics-exporter, as tables over a snapshot."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from msgspec import Struct

from exporter.linux.hostname import node_name
from exporter.model import catalogue as m
from exporter.model.metric import Metric, Series, Values
from exporter.model.snapshot import DeviceView, Snapshot
from exporter.outputs.exposition import Labels, Scope
from exporter.workloads.directory import ALL_PES, pe_numbers

PERCENT, MEGA, MEBI = (100, 1), (1, 10**6), (1, 2**20)


class Alias(Struct, frozen=True):
    """Their series is ours, less any of `minus`, times `scale[0]` over `scale[1]`."""

    theirs: Series
    ours: Series
    scale: tuple[int, int] = (1, 1)
    minus: tuple[Series, ...] = ()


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

_ALIVE = Metric("furiosa_npu_alive", m.DEVICE_UP.help).series()
_HEAT = Metric("furiosa_npu_hw_temperature", "Temperature in degrees Celsius.", "label")
FURIOSA_DEVICE = (
    Alias(_ALIVE, m.DEVICE_UP.series()),
    Alias(_HEAT.series("peak"), m.TEMPERATURE.series("chip")),
    Alias(_HEAT.series("ambient"), m.TEMPERATURE.series("ambient")),
    Alias(Metric("furiosa_npu_hw_power", "Power in watts.", "label").series("rms"), m.POWER.series()),
)
FURIOSA_CORE = tuple(
    Alias(Metric(f"furiosa_npu_{name}", ours.help + unit, counter=ours.counter).series(), Series(ours), scale)
    for name, ours, unit, scale in (
        ("core_utilization", m.PE_UTILIZATION, " In percent.", PERCENT),
        ("core_frequency", m.PE_CLOCK, " In MHz.", MEGA),
        ("total_cycle_count", m.PE_CYCLES, "", (1, 1)),
        ("task_execution_cycle", m.PE_BUSY_CYCLES, "", (1, 1)),
    )
)


def scopes(snapshot: Snapshot, wanted: Collection[str]) -> Iterator[Scope]:
    host = node_name()
    marks: Labels = (("simulated", "true"),) if snapshot.simulated else ()
    for view in snapshot.devices:
        for name, vendor, translate in (
            ("dcgm", "nvidia", _dcgm_scopes),
            ("furiosa", "furiosa", _furiosa_scopes),
        ):
            if name in wanted and view.device.vendor == vendor:
                yield from ((labels + marks, values) for labels, values in translate(view, host))


def _translate(table: tuple[Alias, ...], values: Values, *, partition: str = "", pe: str = "") -> Values:
    def get(series: Series) -> float | None:
        return values.get(Series(series.metric, (pe,) if pe else series.labels, partition))

    return {
        alias.theirs: round(
            (value - sum(get(s) or 0 for s in alias.minus)) * alias.scale[0] / alias.scale[1], 6
        )
        for alias in table
        if (value := get(alias.ours)) is not None
    }


def _pods(view: DeviceView) -> dict[str, list[Labels]]:
    """The pods that hold each partition."""
    pods: dict[str, list[Labels]] = {}
    for series in view.values:
        if series.metric is m.ALLOCATION and series.labels[1]:
            pods.setdefault(series.partition, []).append(
                tuple(zip(m.HOLDER, series.labels[:3], strict=False))
            )
    return pods


def _sole(pods: list[Labels] | None) -> Labels:
    """A device that several pods share is nobody's: each would seem to cause all of its load."""
    return pods[0] if pods and len(pods) == 1 else ()


def _dcgm_scopes(view: DeviceView, host: str) -> Iterator[Scope]:
    device, pods = view.device, _pods(view)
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
    yield labels + _sole(pods.get("")), _translate(DCGM, view.values)
    for part in device.partitions:
        own = ("GPU_I_PROFILE", part.profile), ("GPU_I_ID", part.id)
        yield labels + own + _sole(pods.get(part.id)), _translate(DCGM, view.values, partition=part.id)


def _furiosa_scopes(view: DeviceView, host: str) -> Iterator[Scope]:
    device, pods = view.device, _pods(view)
    labels = (
        ("arch", device.architecture),
        ("device", device.name),
        ("uuid", device.uuid),
        ("pci_bus_id", device.id),
        ("firmware_version", device.firmware_version),
        ("driver_version", device.driver_version),
        ("hostname", host),
    )
    whole = _translate(FURIOSA_DEVICE, {**view.values, m.DEVICE_UP.series(): int(view.state.up)})
    yield (*labels, ("core", ALL_PES), *_sole(pods.get(""))), whole
    owners = dict.fromkeys(pe_numbers(ALL_PES), _sole(pods.get("")))
    for cores, holders in pods.items():
        if cores and (owner := _sole(holders)):
            owners |= dict.fromkeys(pe_numbers(cores), owner)
            # The original repeats the device's series for each pod, and its dashboard finds pods by them.
            yield (*labels, ("core", cores), *owner), whole
    for core in pe_numbers(ALL_PES):
        yield (
            (*labels, ("core", str(core)), *owners[core]),
            _translate(FURIOSA_CORE, view.values, pe=str(core)),
        )
