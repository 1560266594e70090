"""The series of AMD's device-metrics-exporter, by its `metricslist.md` and `gpuagent_gpu_metrics.go` at afd0fe81."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from exporter.backends.amd import families as amd
from exporter.config.schema import Settings
from exporter.model import catalogue as m
from exporter.model.metric import Metric, Series, Values
from exporter.model.snapshot import DeviceView
from exporter.outputs.compat.alias import MEBI, MEGA, PERCENT, Alias, holders_of, sole, texts_of, translate
from exporter.outputs.exposition import Scope

UNITS = {
    "percent": PERCENT,
    "MiB": MEBI,
    "MHz": MEGA,
    "microjoules": (10**6, 1),
    "GT/s": (1, 10**9),
    "GB/s": (1, 10**9),
    "Mb/s": (1, 125_000),
    "KiB": (1, 1024),
    "waves of the 32 that fit": (32, 1),
}
# The table's names for what the view gives in another form.
_HEALTH, _GPUS = (Metric(name, "", internal=True) for name in ("compat_health", "compat_gpus"))
# Their name for the field of each of ROCm's counters that is a mean. They must be in `backends.amd.events`.
EVENTS = {
    "gui_util_percent": "GPU_UTIL",
    "valu_pipe_issue_util": "ValuPipeIssueUtil",
    "occupancy_per_active_cu": "MeanOccupancyPerActiveCU",
    "simd_utilization": "SIMD_UTILIZATION",
}
ECC_TYPES = {"correct": "corrected", "uncorrect": "uncorrected", "deferred": "deferred"}
ECC_BLOCKS = "sdma gfx mmhub athub bif hdp xgmi_wafl df smn sem mp0 mp1 fuse umc mca vcn jpeg ih mpio"
INSTEAD = dict.fromkeys((f"gpu_prof_total_{bits}_ops" for bits in (16, 32, 64)), m.FLOP) | dict.fromkeys(
    ("gpu_prof_fetch_size", "gpu_prof_write_size"), m.MEMORY_TRAFFIC
)


def _field(name: str, ours: Series, unit: str = "", help: str = "", **labels: object) -> Alias:
    """The original publishes every field as a gauge."""
    help = help or ours.metric.help
    theirs = Metric(name, f"{help} In {unit}." if unit else help, *labels)
    return Alias(theirs.series(*map(str, labels.values())), ours, UNITS.get(unit, (1, 1)))


def _memory(kind: str, total: Metric, used: Metric) -> Iterator[Alias]:
    yield _field(f"gpu_total_{kind}", total.series(), "MiB")
    yield _field(f"gpu_used_{kind}", used.series(), "MiB")
    yield replace(
        _field(f"gpu_free_{kind}", total.series(), "MiB", "What is not in use."), minus=(used.series(),)
    )


# fmt: off
TABLE = (
    _field("gpu_nodes_total", _GPUS.series(), help="The GPUs of this machine, each partition counted."),
    _field("gpu_health", _HEALTH.series(), help="0 once the GPU has failed, else 1. Absent while that is unknown."),
    _field("gpu_edge_temperature", m.TEMPERATURE.series("chip")),
    _field("gpu_junction_temperature", m.TEMPERATURE.series("hotspot")),
    _field("gpu_memory_temperature", m.TEMPERATURE.series("memory")),
    *(_field("gpu_hbm_temperature", m.EXTRA.series(f"hbm{n}"), help="Temperature of a memory stack.", hbm_index=n)
      for n in range(4)),
    *(_field(f"gpu_{name}", m.POWER.series()) for name in ("package_power", "average_package_power", "power_usage")),
    _field("gpu_energy_consumed", m.ENERGY.series(), "microjoules"),
    _field("gpu_gfx_activity", m.UTILIZATION.series(), "percent"),
    _field("gpu_gfx_busy_instantaneous", m.UTILIZATION.series(), "percent", xcc_index=0),
    _field("gpu_umc_activity", m.MEMORY_BUSY.series(), "percent"),
    _field("gpu_vcn_busy_instantaneous", m.VIDEO_BUSY.series("codec"), "percent", vcn_index=0),
    _field("gpu_jpeg_busy_instantaneous", m.VIDEO_BUSY.series("jpeg"), "percent", jpeg_index=0),
    _field("gpu_clock", m.CLOCK.series("core"), "MHz", clock_type="system", clock_index=0),
    _field("gpu_clock", m.CLOCK.series("memory"), "MHz", clock_type="memory", clock_index=8),
    *_memory("vram", m.MEMORY_TOTAL, m.MEMORY_USED),
    *_memory("gtt", amd.GTT_TOTAL, amd.GTT_USED),
    _field("gpu_vram_max_bandwidth", m.PEAK_BANDWIDTH.series(), "GB/s"),
    _field("pcie_speed", m.PCIE_SPEED.series(), "GT/s"),
    _field("pcie_max_speed", m.PCIE_MAX_SPEED.series(), "GT/s"),
    _field("pcie_bandwidth", m.PCIE_THROUGHPUT.series("both"), "Mb/s"),
    *(_field(f"pcie_{name.replace('nak', 'nack')}_count", m.PCIE_ERRORS.series(name))
      for name in ("replay", "replay_rollover", "recovery", "nak_sent", "nak_received")),
    *(_field(f"gpu_xgmi_link_{way}", m.LINK_BYTES.series(way, f"xgmi{n}"), "KiB", link_index=n)
      for way in ("rx", "tx") for n in range(8)),
    *(_field(f"gpu_ecc_{name}_total", m.ECC_ERRORS.series(kind)) for name, kind in ECC_TYPES.items()),
    *(_field(f"gpu_ecc_{name}_{block}", m.ECC_BLOCK_ERRORS.series("pcie_bif" if block == "bif" else block, kind))
      for block in ECC_BLOCKS.split() for name, kind in ECC_TYPES.items()),
    _field("gpu_prof_tensor_active_percent", m.PIPE_ACTIVE.series("matrix"), "percent"),
    _field("gpu_prof_sm_active", m.PIPE_ACTIVE.series("vector"), "percent"),
    _field("gpu_prof_occupancy_percent", amd.WAVE_OCCUPANCY.series(), "percent"),
    _field("gpu_prof_occupancy_per_cu", amd.WAVE_OCCUPANCY.series(), "waves of the 32 that fit"),
    *(_field(f"gpu_prof_{name}", m.BLOCK_EVENT_VALUE.series("", event)) for name, event in EVENTS.items()),
)
# fmt: on
_CHIP = m.TEMPERATURE.series("chip")


@cache
def _prefixed(prefix: str) -> tuple[Alias, ...]:
    def renamed(theirs: Series) -> Series:
        return Series(
            Metric(prefix + theirs.metric.name, theirs.metric.help, *theirs.metric.labels), theirs.labels
        )

    return tuple(replace(alias, theirs=renamed(alias.theirs)) for alias in TABLE)


class Names:
    vendor = "amd"
    extras = ("hbm", "part_number", "partition_modes")
    missing = ()

    def __init__(self, settings: Settings) -> None:
        self._table = _prefixed(settings.compat_prefix)

    def scopes(self, views: Sequence[DeviceView], host: str) -> Iterator[Scope]:
        """Each partition is a GPU of its own there, and the first has what only the whole card knows."""
        gpu_id = 0
        for view in views:
            device, holders, texts, values = view.device, holders_of(view), texts_of(view), _values(view)
            labels = (
                ("hostname", host),
                ("gpu_uuid", device.uuid or device.id),
                ("serial_number", device.serial),
                ("card_vendor", "Advanced Micro Devices, Inc. [AMD/ATI]"),
                ("card_series", device.model),
                ("card_model", texts.get("part_number") or device.model),
                ("driver_version", device.driver_version),
                ("vbios_version", device.firmware_version),
                ("gpu_compute_partition_type", texts.get("compute_mode", "").lower()),
                ("gpu_memory_partition_type", texts.get("memory_mode", "").lower()),
            )
            whole = translate(self._table, values)
            for part in [part.id for part in device.partitions] or [""]:
                own = translate(self._table, values, partition=part) if part else {}
                job = {"job_id": "slurm_job", "job_user": "user", "job_partition": "slurm_partition"}
                holder = sole(holders.get(part) or holders.get(""), **job)
                yield (
                    (("gpu_id", str(gpu_id)), ("gpu_partition_id", part or "0"), *labels, *holder),
                    own | ({series: value for series, value in whole.items() if series not in own}),
                )
                gpu_id, whole = gpu_id + 1, {}
        if views:
            yield (("hostname", host),), translate(self._table, {_GPUS.series(): gpu_id})


def _values(view: DeviceView) -> Values:
    values = dict(view.values)
    # These have no sensor at the edge, and their `chip` repeats the hotspot.
    if re.match("gfx9[45]", view.device.architecture):
        values.pop(_CHIP, None)
    for series, value in view.values.items():
        if series.metric is m.BLOCK_EVENT_VALUE:
            values[Series(series.metric, ("", series.labels[1]), series.partition)] = value
    for part in ("", *(part.id for part in view.device.partitions)) if view.health.level != "unknown" else ():
        values[_HEALTH.series(partition=part)] = int(view.health.level != "failed")
    return values
