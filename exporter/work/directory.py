"""Publishes the work meters in a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator

from exporter.model import catalogue as m
from exporter.model.metric import Reading, Values, known, scaled
from exporter.model.problems import report
from exporter.work.file import MeterFile
from exporter.work.meter import COUNTS, FLOP_PER_MATMUL, MOST_RUNS, STALLS, Runs, add_up

FAMILIES = dict(
    zip(COUNTS, (m.WORK_MATMULS, m.WORK_INSTRUCTIONS, m.WORK_NOC_TRANSACTIONS, m.WORK_NOC_BYTES), strict=True)
)
# What editors and atomic writers leave beside the real file.
DRAFTS = ("~", ".tmp", ".part", ".swp", ".bak")


class MeterDirectory:
    def __init__(self, path: str) -> None:
        self.path = path
        self._files: dict[str, MeterFile] = {}

    def read(self) -> Values:
        """The files' own totals: when a file is rewritten with less, its counters restart."""
        with os.scandir(self.path) as entries:
            names = {
                e.name for e in entries if e.is_file() and e.name[0] != "." and not e.name.endswith(DRAFTS)
            }
        # Files that came first stay first, so that at the limit it is the newcomers that are refused.
        self._files = {name: file for name, file in self._files.items() if name in names}
        self._files |= {
            name: MeterFile(os.path.join(self.path, name)) for name in sorted(names - self._files.keys())
        }
        runs: Runs = {}
        errors = 0
        for file in self._files.values():
            file.refresh()
            error = file.error
            if len(runs) + len(file.runs.keys() - runs.keys()) > MOST_RUNS:
                error = f"refused: the folder has more than the limit of {MOST_RUNS:,} runs"
            else:
                add_up(runs, iter(file.runs.items()))
            if error:
                errors += 1
                report(file.path, error)
        return known(m.WORK_FILE_ERRORS(errors), *_readings(runs))


def _readings(runs: Runs) -> Iterator[Reading]:
    for run, counts in runs.items():
        yield from (family(counts.get(name), run) for name, family in FAMILIES.items())
        yield from (m.WORK_STALLS(counts.get(source), run, source) for source in STALLS)
        flop = scaled(counts.get("matmul_retired"), FLOP_PER_MATMUL)
        yield m.WORK_FLOP(flop, run)
        if moved := counts.get("noc_bytes"):
            yield m.WORK_INTENSITY(scaled(flop, 1, moved), run)
