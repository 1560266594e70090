"""Work meters, and the forms that they come in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from exporter.roofline.model import Cost, parse_json
from exporter.sources.work.json_stream import JsonStream
from exporter.sources.work.runs import Entry, let_others_run
from exporter.util.errors import UserError
from exporter.util.text import as_label

# One retired matmul instruction, in one fidelity phase.
FLOP_PER_MATMUL = 4096
COUNTS = ("matmul_retired", "tensix_inst", "noc_txns", "noc_bytes")
# What anyone can count for their own code. A large run has more than 2^64 of either.
PLAIN, MAX_PLAIN = ("flop", "bytes"), 1e40
STALLS = ("srca", "srcb", "both")
LONGEST_RUN_NAME = 200
# What each of the simulator's lines must hold. Its `matmul` counts retries too, so it is not work.
_SIMULATOR = {"OP_STATS": COUNTS[1:], "DONE": COUNTS[:1], "STALLS": STALLS}
SIMULATOR_LINE = re.compile(r"TTSIM_(OP_STATS|DONE|STALLS)[ \t]([^\n]*)")

_KEYS = frozenset(("id", "work", "current", *COUNTS, *PLAIN))


@dataclass(frozen=True)
class MeasuredWork:
    """Four unsigned 64-bit counts of one run, on a chip of Tensix cores or on its simulator."""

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


def _any_counts(data: Any) -> dict[str, int]:
    meter = _object(data, "a meter")
    if "flop" not in meter or meter.keys() & COUNTS:
        return _counts(meter)
    if "bytes" not in meter:
        raise UserError("the meter has flop and no bytes")
    return {name: _plain(name, meter[name]) for name in PLAIN}


def _plain(name: str, value: Any) -> int:
    number = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,40}", value) else value
    if type(number) not in (int, float) or not 0 <= number <= MAX_PLAIN:
        raise UserError(f"{name} must be a number from 0 to {MAX_PLAIN:g}, not {value!r:.40}")
    return int(number)


def flop_and_bytes(counts: Mapping[str, int]) -> tuple[int | None, int | None]:
    """Of a run, whichever kinds of meter it has."""

    def total(plain: str, on_tensix: str, each: int) -> int | None:
        given = plain in counts or on_tensix in counts
        return counts.get(plain, 0) + each * counts.get(on_tensix, 0) if given else None

    return total("flop", "matmul_retired", FLOP_PER_MATMUL), total("bytes", "noc_bytes", 1)


def _whole(value: Any) -> Any:
    """JSON writers that lack 64-bit integers spell a count as text, or as a float, exact up to 2^53."""
    if isinstance(value, str) and re.fullmatch("[0-9]{1,20}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() and value < 2**53 else value


def document_entries(file: BinaryIO, default_run: str) -> Iterator[Entry]:
    """From JSON that holds one meter, a calibration point, a ledger, or a list of these."""
    stream = JsonStream(file)
    try:
        for _ in stream.items() if stream.peek() == "[" else [None]:
            yield from _item_entries(stream, default_run)
        stream.finish()
    except RecursionError:
        raise UserError("not JSON: nested too deeply") from None
    finally:
        stream.detach()


def _item_entries(stream: JsonStream, default_run: str) -> Iterator[Entry]:
    if stream.peek() != "{":
        _object(stream.value(), "a meter, point or ledger")
    point, is_ledger = {}, False
    for key in stream.keys():  # noqa: SIM118
        name = key.strip().lower()
        if name != "rows":
            value = stream.value(_KEYS)
            if name in _KEYS:
                point[name] = value
            let_others_run()
        elif stream.peek() == "[":
            is_ledger = True
            for _ in stream.items():
                row = _object(stream.value(_KEYS), "a row")
                # A ledger's row may have no meter at all; anything else must be one.
                yield from _point_entry(row, row if row.keys() & {COUNTS[0], "flop"} else None, default_run)
                let_others_run()
        else:
            stream.value()
            raise UserError("rows must be a list")
    if not is_ledger:
        yield from _point_entry(point, point, default_run)


def _point_entry(point: dict[str, Any], unless_nested: object, default_run: str) -> Iterator[Entry]:
    if not isinstance(point.get("current", True), bool | None):
        raise UserError("current must be true or false")
    work = point.get("work", unless_nested)
    if work is not None and point.get("current") is not False:
        yield _run_name(point.get("id"), default_run), _any_counts(work)


def _run_name(given: Any, default: str) -> str:
    if given in (None, ""):
        return default
    if type(given) not in (str, int) or len(str(given)) > LONGEST_RUN_NAME:
        raise UserError(f"id must be text of at most {LONGEST_RUN_NAME} characters")
    return as_label(str(given))


def simulator_entries(text: str, run: str) -> Iterator[Entry]:
    for match in SIMULATOR_LINE.finditer(text):
        fields = dict(re.findall(r"\b(\w+)=([0-9]{1,20})(?![\w.]|,\d)", match[2]))
        for name in _SIMULATOR[match[1]]:
            if name not in fields:
                raise UserError(f"a TTSIM_{match[1]} line has no count for {name}")
        yield run, {name: _check(name, int(fields[name])) for name in _SIMULATOR[match[1]]}
