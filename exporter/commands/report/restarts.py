"""What lies between the accounts of one holder on one device, when the exporter restarted in the middle of a job.

The holder had the device before and after, so that time is held. The device's own energy counter ran on, so its
energy is known too. Nothing else is known of that time, and nothing is estimated.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct

# An account that was still open this long before the period's end has lost its last scrapes.
LATE_SECONDS = 300
# No device draws this much. More means that its counter was not the same one.
MAX_WATTS = 5000


class Account(Struct):
    """Its last values."""

    since: float
    until: float | None = None
    share: float = 0
    held: float = 0
    joules: float | None = None
    meter: float | None = None
    resumed: bool = False


class Between(Struct):
    """`seconds` is the longest time that was not counted. `cut_off` accounts end without the holder's leaving."""

    seconds: float = 0
    held: float = 0
    joules: float = 0
    lacks_energy: bool = False
    cut_off: int = 0
    began_unseen: bool = False


def between(accounts: Iterable[Account], start: float, end: float) -> Between:
    ordered, found = sorted(accounts, key=lambda account: account.since), Between()
    found.began_unseen = ordered[0].resumed and ordered[0].since > start
    for earlier, later in pairwise(ordered):
        until = earlier.until or earlier.since
        if not earlier.share or later.since <= max(until, start):
            continue
        if not later.resumed:
            found.cut_off += 1
            continue
        seconds = later.since - max(until, start)
        found.seconds, found.held = max(found.seconds, seconds), found.held + earlier.share * seconds
        joules = _joules(earlier, later, until) if until >= start else None
        found.joules += joules or 0
        found.lacks_energy |= joules is None and earlier.joules is not None
    last = ordered[-1]
    found.cut_off += bool(last.share) and start < (last.until or last.since) < end - LATE_SECONDS
    return found


def _joules(earlier: Account, later: Account, until: float) -> float | None:
    # With a share that changed, the account's energy no longer tells what the device's counter stood at.
    steady = abs(earlier.held - earlier.share * (until - earlier.since)) < 0.2 + 1e-4 * earlier.held
    if earlier.meter is None or later.meter is None or not steady:
        return None
    joules = earlier.share * (later.meter - earlier.meter) - (earlier.joules or 0)
    return joules if 0 <= joules <= MAX_WATTS * (later.since - until + 1) else None
