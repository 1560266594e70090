"""Each model's dense peaks and memory bandwidth: from its vendor's table, overridden by the configuration."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.metric import Reading, Values, known, scaled
from exporter.model.vendor import Peaks

Positive = Annotated[float, Meta(gt=0, le=1e12)]


class ModelCeilings(Struct, frozen=True):
    """Ceilings for a model. What is left out comes from the built-in entry, if there is one."""

    peak_tflops: dict[str, Positive] = {}
    mem_bw_gbs: Positive | None = None
    cores: Annotated[int, Meta(ge=1)] | None = None
    tensor_mhz: Positive | None = None


def find(
    model: str, table: Iterable[Peaks], overrides: Mapping[str, ModelCeilings], fallback: Peaks | None = None
) -> Peaks | None:
    """`model` is a device's model, or an entry's short name. An override's key is either, or a pattern."""
    entries = (
        p for p in table if p.name.lower() == model.lower() or (p.match and re.search(p.match, model, re.I))
    )
    peaks = next(entries, fallback)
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
                tensor_mhz=given.tensor_mhz or base.tensor_mhz,
                source="configuration",
            )
    return peaks


def of_device(
    device: Device, given: Values, table: Iterable[Peaks], overrides: Mapping[str, ModelCeilings]
) -> Peaks:
    """The configuration beats the table, which beats the ceilings that the device has `given`."""
    # A virtual function may have the name and the id of the whole card, and only some of its cores.
    table = [peaks for peaks in table if not (device.cores and peaks.cores) or device.cores == peaks.cores]
    by_id = [peaks for peaks in table if device.pci_id in peaks.pci_ids]
    peaks = find(device.model, table, overrides, by_id[0] if len(by_id) == 1 else None) or Peaks(name="")
    flops = {
        s.labels[0]: value / 1e12 for s, value in given.items() if s.metric is m.PEAK_FLOPS and value > 0
    }
    return replace(
        peaks,
        peak_tflops=peaks.peak_tflops
        | {name: peak for name, peak in flops.items() if name not in peaks.peak_tflops},
        mem_bw_gbs=peaks.mem_bw_gbs or scaled(given.get(m.PEAK_BANDWIDTH.series()), 1, 1e9),
    )


def values(device: Device, peaks: Peaks) -> Values:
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
