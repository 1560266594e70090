"""A few sentences on what a job's owner could do."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from exporter.commands.report.model import DeviceRow, GroupRow, HolderRow, Usage, total
from exporter.commands.report.stragglers import USED
from exporter.commands.report.words import figure, hours
from exporter.model.verdicts import KINDS
from exporter.util.text import ranges

NEVER = 0.001
# The share of the time from which idleness, a stall, or another verdict is worth a sentence.
MUCH_IDLE, SOME, MUCH = 0.2, 0.02, 0.25
MAX_NAMED = 3
IDLE_ADVICE = "Look at start-up, data loading and checkpoints."


def advise(devices: Sequence[DeviceRow], usage: Usage) -> Iterator[str]:
    measured = [(row, share) for row in devices if (share := row.usage.busy_share) is not None]
    never = [row for row, share in measured if share < NEVER]
    hardly = [row for row, share in measured if NEVER <= share < USED]
    for rows, how in ((never, "never used"), (hardly, f"busy under {USED:.0%} of the time")):
        if rows:
            yield f"{_names(rows, devices)} {'were' if len(rows) > 1 else 'was'} {how}."
    if never or hardly:
        needed = len(devices) - len(never) - len(hardly)
        yield (
            f"Ask for {needed} in place of {len(devices)}, or make the job use them all."
            if needed
            else "See whether the job needs a GPU at all."
        )
        usage = total(row.usage for row, share in measured if share >= USED)
    of = "the used devices' time" if never or hardly else "the time"
    if (usage.idle_share or 0) >= MUCH_IDLE:
        yield f"Nothing ran for {usage.idle_share:.0%} of {of}. {IDLE_ADVICE}"
    for kind in sorted(
        usage.verdicts.keys() & KINDS.keys() - {"idle", "unknown"}, key=usage.share_of, reverse=True
    ):
        if (share := usage.share_of(kind)) >= (SOME if kind in ("stalled", "throttled") else MUCH):
            yield f"{KINDS[kind].title} for {share:.0%} of {of}. {KINDS[kind].advice}"


def of_holders(rows: Sequence[HolderRow | GroupRow], usage: Usage) -> Iterator[str]:
    """Names those who lost the most time in each way."""
    ways: dict[str, tuple[str, Callable[[Usage], float]]] = {"Idle": (IDLE_ADVICE, lambda one: one.idle or 0)}
    for kind, words in KINDS.items():
        if words.is_waste:
            ways[words.title] = words.advice, partial(lambda kind, one: one.verdicts.get(kind, 0), kind)
    for title, (advice, seconds) in ways.items():
        if seconds(usage) >= SOME * usage.held:
            worst = heapq.nlargest(MAX_NAMED, rows, key=lambda row: seconds(row.usage))
            named = "; ".join(
                f"{row.title} ({figure(seconds(row.usage), 3600)})"
                for row in worst
                if seconds(row.usage) >= SOME * seconds(usage)
            )
            yield f"{title} for {hours(seconds(usage))}{', most of all ' * bool(named)}{named}. {advice}"


def _names(rows: Sequence[DeviceRow], devices: Sequence[DeviceRow]) -> str:
    """Such as `GPUs 1 to 3`, and for a job on several nodes `GPUs 1 to 3 on n1, n2`."""
    if any(row.partition or not row.gpu_id.isdecimal() for row in rows):
        return _few([row.title for row in rows], "; ")
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for row in rows:
        numbers[row.node].append(int(row.gpu_id))
    nodes: defaultdict[str, list[str]] = defaultdict(list)
    for node, own in numbers.items():
        noun = "GPUs" if len(own) > 1 else "GPU"
        nodes[f"{noun} {ranges(own)}"].append(node)
    if len({row.node for row in devices}) == 1:
        return next(iter(nodes))
    return _few([f"{gpus} on {_few(names, ', ')}" for gpus, names in nodes.items()], "; ")


def _few(names: Sequence[str], separator: str) -> str:
    named, more = separator.join(names[:MAX_NAMED]), len(names) - MAX_NAMED
    return f"{named} and {more:,} more" if more > 0 else named
