"""A model's roofline by its name, from the tables of all installed backends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from exporter.backends import registry
from exporter.model.vendor import Peaks
from exporter.roofline.ceilings import ModelCeilings, find
from exporter.roofline.model import Roofline
from exporter.util.errors import UserError


def of_model(
    model: str, precision: str | None, overrides: Mapping[str, ModelCeilings]
) -> tuple[str, Roofline]:
    """A model's title and roofline, at its usual precision unless one is given."""
    peaks = find(model.strip(), _table(), overrides)
    if peaks is None or not (peaks.peak_tflops and peaks.mem_bw_gbs):
        raise UserError(
            f"no peak and bandwidth are known for {model!r}; "
            f"add them under roofline.models, or choose from {names(overrides)}"
        )
    precision = (precision or next(iter(peaks.peak_tflops))).strip().lower()
    if precision not in peaks.peak_tflops:
        raise UserError(f"{peaks.name} has no {precision!r}; choose from {', '.join(peaks.peak_tflops)}")
    peak, cores = peaks.peak_tflops[precision] * 1000, peaks.cores or 1
    return f"{peaks.name} ({precision})", Roofline(peak, peaks.mem_bw_gbs, peak / cores, cores)


def names(overrides: Iterable[str]) -> str:
    return ", ".join(
        (*(peaks.name for peaks in _table() if peaks.peak_tflops and peaks.mem_bw_gbs), *overrides)
    )


def _table() -> list[Peaks]:
    return [peaks for vendor in registry.installed_facts() for peaks in vendor.ceilings]
