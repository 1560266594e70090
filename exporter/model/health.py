"""What is concluded about a device, or about the node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Level = Literal["healthy", "degraded", "failed", "unknown"]


class Finding(Struct, frozen=True):
    """A fault that is in force. `since` is on the wall clock."""

    name: str
    level: Level
    action: str
    evidence: str
    advice: str
    since: float


class Health(Struct, frozen=True):
    """`findings` has the worst first. `doubt` says why the level is, or might have been, `unknown`."""

    level: Level = "unknown"
    findings: tuple[Finding, ...] = ()
    doubt: str = "it has not been judged"


HEALTHY = Health("healthy", (), "")


def judged(findings: Iterable[Finding], doubt: str = "", others: Iterable[Level] = ()) -> Health:
    """What is known to have failed has failed, whatever else is in doubt."""
    found = tuple(sorted(findings, key=lambda finding: finding.level != "failed"))
    levels = {*others, *(finding.level for finding in found)}
    if "failed" in levels:
        return Health("failed", found, doubt)
    return Health("unknown" if doubt else "degraded" if "degraded" in levels else "healthy", found, doubt)


class LogLine(Struct, frozen=True):
    """The latest line of the kernel's log that matched a pattern. `at` is on the monotonic clock."""

    pattern: str
    address: str
    text: str
    at: float
