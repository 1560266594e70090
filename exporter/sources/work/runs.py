"""The counts of each run: adding them up, and keeping them in little memory."""

from __future__ import annotations

import marshal
import time
import zlib
from collections.abc import Iterable

from exporter.util.errors import UserError

MAX_RUNS = 1000
# A run's name, and some of its counts.
Entry = tuple[str, dict[str, int]]
Runs = dict[str, dict[str, int]]


class TooManyRuns(UserError):
    def __init__(self) -> None:
        super().__init__(f"more than the limit of {MAX_RUNS:,} runs")


def add_up(runs: Runs, entries: Iterable[Entry]) -> None:
    for run, counts in entries:
        if run not in runs and len(runs) >= MAX_RUNS:
            raise TooManyRuns
        totals = runs.setdefault(run, {})
        for name, count in counts.items():
            totals[name] = totals.get(name, 0) + count
        let_others_run()


def pack(runs: Runs) -> bytes:
    """As dictionaries, the runs of 400 files of 1,000 lines would take 300 MiB."""
    return zlib.compress(marshal.dumps(runs, 2), 1)


def unpack(packed: bytes) -> Runs:
    runs: Runs = marshal.loads(zlib.decompress(packed))
    return runs


NO_RUNS = pack({})
_last_pause = 0.0


def let_others_run() -> None:
    """Python interrupts a busy thread only after 5 ms, which a scrape or a poll would pay at each system call."""
    global _last_pause
    if time.monotonic() - _last_pause > 0.0002:
        time.sleep(0)
        _last_pause = time.monotonic()
