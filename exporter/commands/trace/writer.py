"""Snapshots as a Perfetto trace: one `GpuInfo` packet, then a GPU counter track for each series."""

from __future__ import annotations

import time
from typing import Any, BinaryIO

from google.protobuf.json_format import ParseDict
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from exporter.config.schema import Metrics
from exporter.model.metric import Series
from exporter.model.snapshot import Snapshot
from exporter.outputs.gpu_info import gpu_info
from exporter.outputs.prometheus import allocation_values

# Perfetto's units above and below the line.
UNITS = {
    "bytes_per_second": ("BYTE", "SECOND"),
    "transfers_per_second": ("HERTZ", None),
    "bytes": ("BYTE", None),
    "hertz": ("HERTZ", None),
    "seconds": ("SECOND", None),
    "watts": ("WATT", None),
    "joules": ("JOULE", None),
    "volts": ("VOLT", None),
    "amperes": ("AMPERE", None),
    "celsius": ("CELSIUS", None),
    "rpm": ("NONE", "MINUTE"),
    "flops": ("NONE", "SECOND"),
    "flop_per_byte": ("NONE", "BYTE"),
}


class TraceWriter:
    """A trace is a run of packets, so the file is valid after every `add`."""

    def __init__(self, file: BinaryIO, first: Snapshot, wanted: Metrics) -> None:
        self._file = file
        self._wanted = wanted
        self._gpu_ids = {view.device.key: gpu_id for gpu_id, view in enumerate(first.devices)}
        self._counter_ids: dict[tuple[int, Series], int | None] = {}
        # Perfetto counts from boot, suspensions included.
        self._clock_offset = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        self._read_at: dict[int, float] = {}
        trace = protos.Trace()
        earliest = min((view.read_at for view in first.devices), default=time.monotonic())
        ParseDict(gpu_info(first), self._packet(trace, earliest).gpu_info)
        self._write(trace)

    def add(self, snapshot: Snapshot) -> None:
        trace = protos.Trace()
        for view in snapshot.devices:
            gpu_id = self._gpu_ids.get(view.device.key)
            if gpu_id is None or not view.values or self._read_at.get(gpu_id) == view.read_at:
                continue
            self._read_at[gpu_id] = view.read_at
            event = self._packet(trace, view.read_at).gpu_counter_event
            event.gpu_id = gpu_id
            for series, value in (view.values | allocation_values(view)).items():
                if (gpu_id, series) not in self._counter_ids:
                    self._counter_ids[gpu_id, series] = self._describe(event, series)
                if counter_id := self._counter_ids[gpu_id, series]:
                    event.counters.add(counter_id=counter_id, double_value=value)
        self._write(trace)

    def _describe(self, event: Any, series: Series) -> int | None:
        metric = series.metric
        if metric.internal or not self._wanted.admits(metric.name):
            return None
        labels = ",".join(f"{name}={value}" for name, value in series.pairs if value)
        above, below = UNITS.get(metric.unit, ("NONE", None))
        counter_id = len(self._counter_ids) + 1
        event.counter_descriptor.specs.add(
            counter_id=counter_id,
            name=f"{metric.name}{{{labels}}}" if labels else metric.name,
            description=metric.help,
            numerator_units=[above],
            denominator_units=[below] if below else [],
            double_peak_value=1 if metric.highest == 1 else None,
        )
        return counter_id

    def _packet(self, trace: Any, at: float) -> Any:
        return trace.packet.add(
            timestamp=round((at + self._clock_offset) * 1e9), trusted_packet_sequence_id=1
        )

    def _write(self, trace: Any) -> None:
        self._file.write(trace.SerializeToString())
        self._file.flush()
