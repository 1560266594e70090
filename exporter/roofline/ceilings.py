"""Each model's dense peaks and memory bandwidth: from its vendor's table, overridden by the configuration."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from msgspec.structs import replace

from exporter.config.schema import Model
from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.metric import Reading, Values, known, scaled
from exporter.roofline.model import Roofline
from exporter.vendor import Peaks


def roofline(peaks: Peaks, precision: str) -> Roofline:
    assert peaks.mem_bw_gbs
    peak, cores = peaks.peak_tflops[precision] * 1000, peaks.cores or 1
    return Roofline(peak, peaks.mem_bw_gbs, peak / cores, cores)


def find(model: str, table: Iterable[Peaks], overrides: Mapping[str, Model]) -> Peaks | None:
    """`model` is a device's model, or an entry's short name. An override's key is either, or a pattern."""
    entries = (
        p for p in table if p.name.lower() == model.lower() or (p.match and re.search(p.match, model, re.I))
    )
    peaks = next(entries, None)
    for key, given in overrides.items():
        if fnmatchcase(model.lower(), key.lower()) or key.lower() in (
            model.lower(),
            peaks and peaks.name.lower(),
        ):
            base = peaks or Peaks(name=model)
            peaks = replace(
                base,
                peak_tflops=base.peak_tflops
                | {name.lower(): peak for name, peak in given.peak_tflops.items()},
                mem_bw_gbs=given.mem_bw_gbs or base.mem_bw_gbs,
                cores=given.cores or base.cores,
                source="configuration",
            )
    return peaks


def values(device: Device, table: Iterable[Peaks], overrides: Mapping[str, Model]) -> Values:
    peaks = find(device.model, table, overrides) if device.model else None
    if peaks is None:
        return {}
    readings = _share(peaks, "", 1, 1)
    if peaks.mem_bw_gbs:
        readings += (
            m.RIDGE(1000 * peak / peaks.mem_bw_gbs, name) for name, peak in peaks.peak_tflops.items()
        )
    for part in device.partitions:
        compute = part.cores / peaks.cores if part.cores and peaks.cores else None
        readings += _share(peaks, part.id, compute, part.memory_share or compute)
    return known(*readings)


def _share(peaks: Peaks, partition: str, compute: float | None, memory: float | None) -> list[Reading]:
    return [
        m.PEAK_BANDWIDTH(memory and scaled(peaks.mem_bw_gbs, 1e9 * memory), partition=partition),
        *(
            m.PEAK_FLOPS(compute and peak * 1e12 * compute, name, partition=partition)
            for name, peak in peaks.peak_tflops.items()
        ),
    ]
