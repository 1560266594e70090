"""The series of dcgm-exporter. What each field means is from DCGM at 72fa3fe, `DcgmCacheManager.cpp`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from exporter.backends.nvidia import families as nvidia
from exporter.config.schema import Settings
from exporter.model import catalogue as m
from exporter.model.metric import Metric, Series, Values
from exporter.model.snapshot import DeviceView
from exporter.outputs.compat.alias import (
    MEBI,
    MEGA,
    PERCENT,
    Alias,
    extras_of,
    holders_of,
    sole,
    texts_of,
    translate,
)
from exporter.outputs.exposition import Scope

UNITS = {
    "MHz": MEGA,
    "MiB": MEBI,
    "percent": PERCENT,
    "mJ": (1000, 1),
    "ns": (10**9, 1),
    "KiB/s": (1, 1024),
    "1,000 KiB/s": (1, 1_024_000),
}
_USED, _TOTAL, _RESERVED = m.MEMORY_USED.series(), m.MEMORY_TOTAL.series(), m.MEMORY_RESERVED.series()


def _field(
    name: str, ours: Metric, *labels: str, unit: str = "", help: str = "", counter: bool = False
) -> Alias:
    help = (help or ours.help) + (f" In {unit}." if unit else "")
    theirs = Metric(f"DCGM_FI_{name}", help, counter=counter or ours.counter)
    return Alias(theirs.series(), ours.series(*labels), UNITS.get(unit, (1, 1)))


def _extra(name: str, extra: str, help: str, unit: str = "", *, counter: bool = False) -> Alias:
    return _field(name, m.EXTRA, extra, unit=unit, help=help, counter=counter)


# fmt: off
_XID = _field("DEV_XID_ERRORS", nvidia.LAST_XID)
TABLE = (
    _field("DEV_SM_CLOCK", m.CLOCK, "core", unit="MHz"),
    _field("DEV_MEM_CLOCK", m.CLOCK, "memory", unit="MHz"),
    _field("DEV_VIDEO_CLOCK", m.CLOCK, "video", unit="MHz"),
    _field("DEV_MAX_SM_CLOCK", m.CLOCK_MAX, "core", unit="MHz"),
    _field("DEV_MAX_MEM_CLOCK", m.CLOCK_MAX, "memory", unit="MHz"),
    _field("DEV_GPU_TEMP", m.TEMPERATURE, "chip"),
    _field("DEV_MEMORY_TEMP", m.TEMPERATURE, "memory"),
    _field("DEV_SLOWDOWN_TEMP", m.TEMPERATURE_LIMIT, "chip"),
    _field("DEV_MEM_MAX_OP_TEMP", m.TEMPERATURE_LIMIT, "memory"),
    _extra("DEV_GPU_MAX_OP_TEMP", "highest_working_celsius", "The chip's highest working temperature."),
    _field("DEV_FAN_SPEED", m.FAN_DUTY, "1", unit="percent"),
    _field("DEV_POWER_USAGE", m.POWER),
    _field("DEV_ENFORCED_POWER_LIMIT", m.POWER_LIMIT),
    _field("DEV_POWER_MGMT_LIMIT_DEF", m.POWER_DEFAULT_LIMIT),
    _extra("DEV_POWER_MGMT_LIMIT", "set_power_limit", "The power limit that was set, in watts."),
    _extra("DEV_POWER_MGMT_LIMIT_MAX", "highest_power_limit", "The highest power limit that can be set, in watts."),
    _field("DEV_TOTAL_ENERGY_CONSUMPTION", m.ENERGY, unit="mJ"),
    _field("DEV_PCIE_REPLAY_COUNTER", m.PCIE_ERRORS, "replay"),
    _field("DEV_PCIE_LINK_WIDTH", m.PCIE_WIDTH),
    _field("DEV_PCIE_TX_THROUGHPUT", m.PCIE_THROUGHPUT, "tx", unit="KiB/s"),
    _field("DEV_PCIE_RX_THROUGHPUT", m.PCIE_THROUGHPUT, "rx", unit="KiB/s"),
    _field("DEV_GPU_UTIL", m.UTILIZATION, unit="percent"),
    _field("DEV_MEM_COPY_UTIL", m.MEMORY_BUSY, unit="percent"),
    _field("DEV_ENC_UTIL", m.VIDEO_BUSY, "encoder", unit="percent"),
    _field("DEV_DEC_UTIL", m.VIDEO_BUSY, "decoder", unit="percent"),
    _XID,
    _field("DEV_POWER_VIOLATION", m.THROTTLED_SECONDS, "power", unit="ns"),
    _field("DEV_THERMAL_VIOLATION", m.THROTTLED_SECONDS, "thermal", unit="ns"),
    _field("DEV_SYNC_BOOST_VIOLATION", m.THROTTLED_SECONDS, "sync", unit="ns"),
    _extra("DEV_BOARD_LIMIT_VIOLATION", "board_limit_ns", "Nanoseconds held down by the board's limit.", counter=True),
    _extra("DEV_LOW_UTIL_VIOLATION", "low_utilization_ns", "Nanoseconds held down for want of work.", counter=True),
    _extra("DEV_RELIABILITY_VIOLATION", "reliability_ns", "Nanoseconds held down by the voltage limit.", counter=True),
    _field("DEV_FB_TOTAL", m.MEMORY_TOTAL, unit="MiB"),
    _field("DEV_FB_USED", m.MEMORY_USED, unit="MiB"),
    _field("DEV_FB_RESERVED", m.MEMORY_RESERVED, unit="MiB"),
    replace(_field("DEV_FB_FREE", m.MEMORY_TOTAL, unit="MiB", help="Memory neither used nor reserved."),
            minus=(_USED, _RESERVED)),
    replace(_field("DEV_FB_USED_PERCENT", m.MEMORY_USED, help="Share of the unreserved memory in use, from 0 to 1."),
            share_of=(_TOTAL, _RESERVED)),
    _field("DEV_ECC_SBE_VOL_TOTAL", m.ECC_ERRORS, "corrected"),
    _field("DEV_ECC_DBE_VOL_TOTAL", m.ECC_ERRORS, "uncorrected"),
    _extra("DEV_ECC_SBE_AGG_TOTAL", "lifetime_corrected", "Corrected ECC errors in the GPU's life.", counter=True),
    _extra("DEV_ECC_DBE_AGG_TOTAL", "lifetime_uncorrected", "Uncorrected ECC errors in the GPU's life.", counter=True),
    _extra("DEV_RETIRED_SBE", "retired_corrected", "Pages retired after corrected errors.", counter=True),
    _extra("DEV_RETIRED_DBE", "retired_uncorrected", "Pages retired after uncorrected errors.", counter=True),
    _field("DEV_RETIRED_PENDING", nvidia.RETIREMENT_PENDING),
    _field("DEV_CORRECTABLE_REMAPPED_ROWS", nvidia.REMAPPED_ROWS, "corrected", counter=True),
    _field("DEV_UNCORRECTABLE_REMAPPED_ROWS", nvidia.REMAPPED_ROWS, "uncorrected", counter=True),
    _field("DEV_ROW_REMAP_PENDING", nvidia.REMAP_PENDING),
    _field("DEV_ROW_REMAP_FAILURE", nvidia.REMAP_FAILED),
    replace(_field("DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", m.LINK_ERRORS, "crc"), minus=(m.EXTRA.series("data_crc"),)),
    _extra("DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "data_crc", "CRC errors in the links' data.", counter=True),
    _field("DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", m.LINK_ERRORS, "replay"),
    _field("DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", m.LINK_ERRORS, "recovery"),
    _extra("DEV_NVLINK_BANDWIDTH_TOTAL", "link_rate", "Traffic on all NVLinks, in both directions.", "1,000 KiB/s"),
    _extra("DEV_NVLINK_BANDWIDTH_L0", "link_rate_nvlink0", "Traffic on the first NVLink.", "1,000 KiB/s"),
    _extra("DEV_VGPU_LICENSE_STATUS", "licensed", "1 while a vGPU has its licence."),
    _field("PROF_GR_ENGINE_ACTIVE", nvidia.GRAPHICS_ACTIVE),
    _field("PROF_SM_ACTIVE", nvidia.SM_ACTIVE),
    _field("PROF_SM_OCCUPANCY", nvidia.SM_OCCUPANCY),
    *(_field(f"PROF_PIPE_{pipe.upper()}_ACTIVE", m.PIPE_ACTIVE, pipe) for pipe in ("tensor", "fp64", "fp32", "fp16")),
    _field("PROF_DRAM_ACTIVE", m.MEMORY_BANDWIDTH),
    _field("PROF_PCIE_TX_BYTES", m.PCIE_THROUGHPUT, "tx"),
    _field("PROF_PCIE_RX_BYTES", m.PCIE_THROUGHPUT, "rx"),
    _extra("PROF_NVLINK_TX_BYTES", "link_rate_tx", "Bytes per second sent on all NVLinks."),
    _extra("PROF_NVLINK_RX_BYTES", "link_rate_rx", "Bytes per second received on all NVLinks."),
)
# The fields that are labels, and the fact of the device or the extra that each holds.
LABELS = {
    "DCGM_FI_DRIVER_VERSION": "driver_version", "DCGM_FI_NVML_VERSION": "library_version",
    "DCGM_FI_DEV_BRAND": "brand", "DCGM_FI_DEV_SERIAL": "serial", "DCGM_FI_DEV_VBIOS_VERSION": "firmware_version",
    "DCGM_FI_DEV_OEM_INFOROM_VER": "inforom_oem", "DCGM_FI_DEV_ECC_INFOROM_VER": "inforom_ecc",
    "DCGM_FI_DEV_POWER_INFOROM_VER": "inforom_power", "DCGM_FI_DEV_INFOROM_IMAGE_VER": "inforom_image",
}
# The names of dcgm-exporter 1, after dcgm_, that are not the field's own in lower case.
OLD_NAMES = {
    "MEM_CLOCK": "memory_clock", "GPU_UTIL": "gpu_utilization", "MEM_COPY_UTIL": "mem_copy_utilization",
    "ENC_UTIL": "enc_utilization", "DEC_UTIL": "dec_utilization",
    "ECC_SBE_VOL_TOTAL": "ecc_sbe_volatile_total", "ECC_DBE_VOL_TOTAL": "ecc_dbe_volatile_total",
    "ECC_SBE_AGG_TOTAL": "ecc_sbe_aggregate_total", "ECC_DBE_AGG_TOTAL": "ecc_dbe_aggregate_total",
    "RETIRED_SBE": "retired_pages_sbe", "RETIRED_DBE": "retired_pages_dbe", "RETIRED_PENDING": "retired_pages_pending",
    "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": "nvlink_flit_crc_error_count_total",
    "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": "nvlink_data_crc_error_count_total",
}
# What dcgm-exporter works out for itself, and what says the same here.
INSTEAD = {
    "DCGM_EXP_XID_ERRORS_COUNT": nvidia.XID_ERRORS, "DCGM_EXP_CLOCK_EVENTS_COUNT": m.THROTTLED_SECONDS,
    "DCGM_EXP_GPU_HEALTH_STATUS": m.DEVICE_HEALTH, "DCGM_EXP_P2P_STATUS": m.LINK_UP,
}
# The codes are those of dcgm-exporter's `xid_errors.go` at d5e5f51. The words are ours.
XID_MESSAGES = {
    13: "A kernel raised an exception", 31: "A kernel used a bad address", 43: "The GPU stopped a program",
    45: "Work was ended after an earlier error", 48: "An ECC error in two bits", 54: "A power cable is missing",
    62: "A microcontroller stopped", 63: "A bad page or row was recorded", 64: "A bad page or row was not recorded",
    74: "An error on an NVLink", 79: "The GPU left the bus", 92: "Many corrected ECC errors",
    94: "An ECC error that stayed in one program", 95: "An ECC error that spread", 109: "A context switch timed out",
    119: "The GSP did not answer", 120: "An error in the GSP", 140: "An ECC error without recovery",
    143: "The GPU did not start",
}
# fmt: on
# An instance has these for itself, and the whole card's would be counted twice in a sum.
OF_INSTANCES_ALONE = frozenset((m.MEMORY_USED, m.MEMORY_TOTAL, m.MEMORY_RESERVED))


def _old(alias: Alias) -> Alias:
    new = alias.theirs.metric
    field = new.name.removeprefix("DCGM_FI_DEV_")
    name = f"dcgm_{OLD_NAMES.get(field, field.removeprefix('DCGM_').lower())}"
    return replace(alias, theirs=Metric(name, new.help, counter=new.counter).series())


# These are published only when they are named.
OLD_TABLE = tuple(map(_old, TABLE))


class Names:
    vendor = "nvidia"

    def __init__(self, settings: Settings) -> None:
        known = {alias.theirs.metric.name.upper(): alias for alias in (*OLD_TABLE, *TABLE)}
        # The old name of a profiler's field is the new one in lower case, so there the case decides.
        known |= {alias.theirs.metric.name: alias for alias in OLD_TABLE}
        wanted = dict.fromkeys(settings.compat_fields)
        found = (known.get(name) or known.get(name.upper()) for name in wanted)
        self._table = tuple(filter(None, found)) if wanted else TABLE
        chosen = {"DCGM_FI_DRIVER_VERSION", *map(str.upper, wanted)}
        self._labels = {label: fact for label, fact in LABELS.items() if label in chosen}
        self._xids = {alias.theirs for alias in self._table if alias.ours == _XID.ours}
        self.extras = [*extras_of(self._table), *self._labels.values()]
        self.missing = [name for name in wanted if name.upper() not in known.keys() | LABELS.keys()]

    def scopes(self, views: Sequence[DeviceView], host: str) -> Iterator[Scope]:
        for view in views:
            device, holders, texts = view.device, holders_of(view), texts_of(view)
            labels = (
                ("gpu", device.index),
                ("UUID", device.uuid),
                ("pci_bus_id", device.id.upper().rjust(16, "0")),
                ("device", device.index and f"nvidia{device.index}"),
                ("modelName", device.model),
                ("Hostname", host),
                ("hostname", host),
                *(
                    (label, texts.get(fact) or getattr(device, fact, ""))
                    for label, fact in self._labels.items()
                ),
            )
            table = [
                a for a in self._table if not (device.partitions and a.ours.metric in OF_INSTANCES_ALONE)
            ]
            whole, values = labels + sole(holders.get(""), hpc_job="slurm_job"), translate(table, view.values)
            if xids := self._take_xids(values):
                code = int(next(iter(xids.values())))
                yield (
                    (*whole, ("err_code", str(code)), ("err_msg", XID_MESSAGES.get(code, f"XID {code}"))),
                    xids,
                )
            yield whole, values
            for part in device.partitions:
                own = ("GPU_I_PROFILE", part.profile), ("GPU_I_ID", part.id)
                own_holder = sole(holders.get(part.id), hpc_job="slurm_job")
                yield labels + own + own_holder, translate(self._table, view.values, partition=part.id)

    def _take_xids(self, values: Values) -> dict[Series, int | float]:
        return {series: values.pop(series) for series in self._xids if series in values}
