"""The counters that NVML hands over in one batched call."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pynvml as nvml

from exporter.backends.nvidia import library
from exporter.model import catalogue as m
from exporter.model.metric import Reading, Series

# nvmlFieldValue_t: id, scope, two times, type, result and value. Unpacking it whole is several times
# cheaper than the binding's attribute access.
FIELD_VALUE = struct.Struct("=24xII8s")
# By nvmlValueType_t.
VALUE_FORMATS = {kind: struct.Struct(f"={code}") for kind, code in enumerate("dIQQqiH")}

# The series, and the multiplier and divisor that give base units. Fields of one series add up.
FIELDS: dict[int, tuple[Series, int, int]] = {
    nvml.NVML_FI_DEV_MEMORY_TEMP: (m.TEMPERATURE.series("memory"), 1, 1),
    nvml.NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION: (m.ENERGY.series(), 1, 1000),
    nvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL: (m.ECC_ERRORS.series("corrected"), 1, 1),
    nvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL: (m.ECC_ERRORS.series("uncorrected"), 1, 1),
    nvml.NVML_FI_DEV_RETIRED_SBE: (m.RETIRED_PAGES.series("retired"), 1, 1),
    nvml.NVML_FI_DEV_RETIRED_DBE: (m.RETIRED_PAGES.series("retired"), 1, 1),
    nvml.NVML_FI_DEV_REMAPPED_COR: (m.REMAPPED_ROWS.series("corrected"), 1, 1),
    nvml.NVML_FI_DEV_REMAPPED_UNC: (m.REMAPPED_ROWS.series("uncorrected"), 1, 1),
    nvml.NVML_FI_DEV_REMAPPED_PENDING: (m.REMAP_PENDING.series(), 1, 1),
    nvml.NVML_FI_DEV_REMAPPED_FAILURE: (m.REMAP_FAILED.series(), 1, 1),
    nvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER: (m.PCIE_ERRORS.series("replay"), 1, 1),
    nvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES: (m.PCIE_BYTES.series("rx"), 1, 1),
    nvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES: (m.PCIE_BYTES.series("tx"), 1, 1),
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP: (m.THROTTLED_SECONDS.series("power"), 1, 10**9),
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SYNC_BOOST: (m.THROTTLED_SECONDS.series("sync"), 1, 10**9),
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN: (m.THROTTLED_SECONDS.series("thermal"), 1, 10**9),
    nvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN: (m.THROTTLED_SECONDS.series("thermal"), 1, 10**9),
}
LINK_FIELDS: dict[int, tuple[Series, int, int]] = {
    nvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON: (m.LINK_CAPACITY.series(), 10**6, 1),
    nvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL: (m.LINK_ERRORS.series("crc"), 1, 1),
    nvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL: (m.LINK_ERRORS.series("crc"), 1, 1),
    nvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL: (m.LINK_ERRORS.series("replay"), 1, 1),
    nvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL: (m.LINK_ERRORS.series("recovery"), 1, 1),
}
LINK_TRAFFIC = {
    nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: "rx",
    nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: "tx",
}
MOST_LINKS = 64
# A GPU without a memory sensor answers 0 degrees. A PCIe byte counter may have only 32 bits, and then
# wraps unseen within a tenth of a second, so it is believed only once it has shown itself wider.
LEAST_BELIEVED = {m.TEMPERATURE: 1, m.PCIE_BYTES: 1 << 32}


class Fields:
    def __init__(self, calls: library.Calls) -> None:
        self._calls = calls
        links = 0
        for kind, result, raw in self._ask(_batch([(nvml.NVML_FI_DEV_NVLINK_LINK_COUNT, 0)])):
            if not result and kind in VALUE_FORMATS:
                links = int(VALUE_FORMATS[kind].unpack_from(raw)[0])
        self._wanted = {(field, 0): row for field, row in (FIELDS | (LINK_FIELDS if links else {})).items()}
        for link in range(min(links, MOST_LINKS)):
            for field, direction in LINK_TRAFFIC.items():
                self._wanted[field, link] = m.LINK_BYTES.series(direction, f"nvlink{link}"), 1024, 1
        self._batch = _batch(self._wanted)

    def read(self) -> Iterator[Reading]:
        values: dict[Series, float] = {}
        incomplete, unsupported = [], []
        answers = zip(self._wanted.items(), self._ask(self._batch), strict=False)
        for (key, (series, multiplier, divisor)), (kind, result, raw) in answers:
            if not result and kind in VALUE_FORMATS:
                (value,) = VALUE_FORMATS[kind].unpack_from(raw)
                if value >= LEAST_BELIEVED.get(series.metric, 0):
                    value = value * multiplier if divisor == 1 else value / divisor
                    values[series] = values.get(series, 0) + value
                elif series.metric is m.PCIE_BYTES and kind == nvml.NVML_VALUE_TYPE_UNSIGNED_INT:
                    # This one never will, and each asking is a round trip to the GPU's firmware.
                    unsupported.append(key)
            elif not result or result in library.UNSUPPORTED:
                unsupported.append(key)
            else:
                library.check(result)
                incomplete.append(series)
        if unsupported:
            self._wanted = {key: row for key, row in self._wanted.items() if key not in unsupported}
            self._batch = _batch(self._wanted)
        # A sum that lacks one part would look like a restarted counter.
        for series in incomplete:
            values.pop(series, None)
        return map(Reading, values, values.values())

    def _ask(self, batch: Any) -> Iterable[tuple[int, int, bytes]]:
        """Each field's type, result code and value."""
        asked = len(batch) and self._calls.attempt("fields", get_field_values, self._calls.handle, batch)
        return FIELD_VALUE.iter_unpack(batch) if asked else ()


def _batch(keys: Collection[tuple[int, int]]) -> Any:
    return (nvml.c_nvmlFieldValue_t * len(keys))(*keys)


def get_field_values(handle: Any, batch: Any) -> None:
    """The binding's own wrapper builds the batch anew at each call, which costs more than the call."""
    if result := nvml.nvmlLib.nvmlDeviceGetFieldValues(handle, len(batch), batch):
        raise nvml.NVMLError(result)
