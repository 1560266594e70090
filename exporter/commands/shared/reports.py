"""Tables and sentences that several commands print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from exporter.outputs.api import schema as api
from exporter.util.text import padded, printable, width_of

NO_DEVICES = "No accelerator found. To see a simulated node, run accel-exporter --demo."
SIMULATED = "These devices and readings are simulated."


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(padded, row, widths)).rstrip() for row in cells)


def sentence(note: api.Note) -> str:
    return f"{note.subject}: {note.text}. {note.advice}".rstrip()
