"""Expands Slurm's ranges, as in `gpu[01-03,7]` and `/dev/accel[0-3]`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from exporter.util.errors import UserError

MAX_RANGES = 4
_RANGE = re.compile(r"\[([0-9,-]*)\]")


def expand(entry: str) -> Iterator[str]:
    """`gpu[01-03,7]` is gpu01, gpu02, gpu03 and gpu7. A range may be huge, so take only as many as you can use."""
    match = _RANGE.search(entry)
    if not match:
        yield entry
        return
    if len(_RANGE.findall(entry)) > MAX_RANGES:
        raise UserError(f"a name has more ranges than the limit of {MAX_RANGES}")
    for part in match[1].split(","):
        ends = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not (ends and (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
            raise UserError(f"{match[0]:.40} is not a range like [01-16,20]")
        for number in numbers:
            yield from expand(f"{entry[: match.start()]}{number:0{len(ends[1])}}{entry[match.end() :]}")
