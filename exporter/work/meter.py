"""Work meters, and the forms that they come in."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from exporter.errors import UserError
from exporter.roofline.model import Cost, parse_json
from exporter.text import as_label

# One retired matmul instruction, in one fidelity phase.
FLOP_PER_MATMUL = 4096
COUNTS = ("matmul_retired", "tensix_inst", "noc_txns", "noc_bytes")
STALLS = ("srca", "srcb", "both")
LONGEST_RUN_NAME = 200
# What each of the simulator's lines must hold. Its `matmul` counts retries too, so it is not work.
_SIMULATOR = {"OP_STATS": COUNTS[1:], "DONE": COUNTS[:1], "STALLS": STALLS}
_SIMULATOR_LINE = re.compile(r"TTSIM_(OP_STATS|DONE|STALLS)[ \t]([^\n]*)")

# A run's name, and some of its counts.
Entry = tuple[str, dict[str, int]]


@dataclass(frozen=True)
class MeasuredWork:
    """Four unsigned 64-bit counts of one run on a Tenstorrent chip or its simulator."""

    matmul_retired: int
    tensix_inst: int
    noc_txns: int
    noc_bytes: int

    def __post_init__(self) -> None:
        for name in COUNTS:
            _check(name, getattr(self, name))

    def __add__(self, other: MeasuredWork) -> MeasuredWork:
        return MeasuredWork(*(getattr(self, name) + getattr(other, name) for name in COUNTS))

    @property
    def flops(self) -> int:
        """Counts each fidelity phase: a HiFi4 product takes four times its nominal FLOP."""
        return self.matmul_retired * FLOP_PER_MATMUL

    @property
    def cost(self) -> Cost:
        """NoC bytes include traffic between cores, so the true intensity is at least this cost's."""
        return Cost(self.flops, self.noc_bytes)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> MeasuredWork:
        return cls(**_counts(parse_json(text)))


def _check(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise UserError(f"{name} must be a whole number from 0 to 2^64 - 1, not {value!r:.40}")
    return value


def _object(data: Any, what: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise UserError(f"{what} must be a JSON object")
    return {key.strip().lower(): value for key, value in data.items()}


def _counts(data: Any) -> dict[str, int]:
    meter = _object(data, "a meter")
    for name in COUNTS:
        if name not in meter:
            raise UserError(f"the meter has no {name}")
    return {name: _check(name, _whole(meter[name])) for name in COUNTS}


def _whole(value: Any) -> Any:
    """JSON writers that lack 64-bit integers spell a count as text, or as a float, exact up to 2^53."""
    if isinstance(value, str) and re.fullmatch("[0-9]{1,20}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() and value < 2**53 else value


def json_entries(data: Any, default_run: str) -> Iterator[Entry]:
    """From one meter, a calibration point, a ledger, or a list of these."""
    for item in data if isinstance(data, list) else [data]:
        document = _object(item, "a meter, point or ledger")
        rows = document.get("rows", [document])
        if not isinstance(rows, list):
            raise UserError("rows must be a list")
        for row in rows:
            point = _object(row, "a row")
            if not isinstance(point.get("current", True), bool | None):
                raise UserError("current must be true or false")
            # A ledger's row may have no meter at all; anything else must be one.
            work = point.get("work", None if "rows" in document and COUNTS[0] not in point else point)
            if work is not None and point.get("current") is not False:
                yield _run_name(point.get("id"), default_run), _counts(work)


def _run_name(given: Any, default: str) -> str:
    if given in (None, ""):
        return default
    if type(given) not in (str, int) or len(str(given)) > LONGEST_RUN_NAME:
        raise UserError(f"id must be text of at most {LONGEST_RUN_NAME} characters")
    return as_label(str(given))


def simulator_entries(text: str, run: str) -> Iterator[Entry]:
    for match in _SIMULATOR_LINE.finditer(text):
        fields = dict(re.findall(r"\b(\w+)=([0-9]{1,20})(?![\w.]|,\d)", match[2]))
        for name in _SIMULATOR[match[1]]:
            if name not in fields:
                raise UserError(f"a TTSIM_{match[1]} line has no count for {name}")
        yield run, {name: _check(name, int(fields[name])) for name in _SIMULATOR[match[1]]}


Runs = dict[str, Counter[str]]
MOST_RUNS = 1000


def add_up(runs: Runs, entries: Iterator[Entry]) -> None:
    for run, counts in entries:
        if run not in runs:
            if len(runs) >= MOST_RUNS:
                raise UserError(f"more than the limit of {MOST_RUNS:,} runs")
            runs[run] = Counter()
        runs[run].update(counts)
