"""The roofline model of Williams, Waterman and Patterson (2009)."""

from __future__ import annotations

import json
import math
import pkgutil
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from exporter.util.errors import UserError

GIGA = 1e9


def _check(name: str, value: object, *, zero_allowed: bool = False) -> None:
    wanted = "zero or more" if zero_allowed else "above zero"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UserError(f"{name} must be a number {wanted}, not {value!r:.60}")
    if not (1e-100 < value < 1e100 or (zero_allowed and value == 0)):
        raise UserError(f"{name} must be a finite number {wanted}, not {value!r:.60}")


@dataclass(frozen=True)
class Cost:
    """What a kernel needs: floating-point operations, and bytes to or from memory."""

    flops: float
    bytes: float

    def __post_init__(self) -> None:
        _check("flops", self.flops, zero_allowed=True)
        _check("bytes", self.bytes, zero_allowed=True)

    @property
    def intensity(self) -> float:
        """FLOP per byte. Work that moves no bytes is infinitely intense."""
        return self.flops / self.bytes if self.bytes else math.inf


@dataclass(frozen=True)
class Roofline:
    """A machine's ceilings. `core_scaling` is the speed-up of all cores over one.

    With `single_core`, the compute ceiling is one core's. The memory ceiling stays the whole machine's,
    so the answers are still bounds.
    """

    peak_gflops: float
    mem_bw_gbs: float
    single_core_gflops: float
    core_scaling: float

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            _check(name, value)

    def ridge_point(self, *, single_core: bool = False) -> float:
        """The least intensity, in FLOP per byte, that can reach the peak."""
        return self._peak(single_core) / self.mem_bw_gbs

    def bottleneck(self, cost: Cost, *, single_core: bool = False) -> Literal["compute", "memory"]:
        return "compute" if cost.intensity >= self.ridge_point(single_core=single_core) else "memory"

    def attainable_gflops(self, cost: Cost, *, single_core: bool = False) -> float:
        return min(self._peak(single_core), cost.intensity * self.mem_bw_gbs)

    def least_seconds(self, cost: Cost, *, single_core: bool = False) -> float:
        return max(cost.flops / self._peak(single_core), cost.bytes / self.mem_bw_gbs) / GIGA

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Roofline:
        return from_mapping(parse_json(text))

    @staticmethod
    def for_model(model: str, precision: str | None = None) -> Roofline:
        """The data sheet's ceilings of a model such as `H100`, at its usual precision unless one is given."""
        # That module uses this one, and imports every backend.
        # The tables belong to the backends, which are a layer above this one, so they are looked up by name.
        found: Roofline = pkgutil.resolve_name("exporter.backends.rooflines:of_model")(model, precision, {})[
            1
        ]
        return found

    def _peak(self, single_core: bool) -> float:
        return self.single_core_gflops if single_core else self.peak_gflops


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"not JSON: {error}") from None


def from_mapping(data: Any) -> Roofline:
    names = [field.name for field in fields(Roofline)]
    if not isinstance(data, dict):
        raise UserError(f"expected an object with {', '.join(names)}")
    for key in data.keys() - set(names):
        raise UserError(f"unknown key {key!r:.60}; a roofline has just {', '.join(names)}")
    for name in names:
        if name not in data:
            raise UserError(f"{name} is missing")
    return Roofline(**data)
