"""Keeps text from users and devices plain text, and spells numbers of things."""

from collections.abc import Iterable
from itertools import groupby


def printable(text: str) -> str:
    """Spells out control characters, so that a device's or a pod's text cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_label(name: str) -> str:
    """Spells out bytes that are not UTF-8, so that two such names stay two labels."""
    return name.encode(errors="backslashreplace").decode()


def counted(number: int, thing: str) -> str:
    """Such as `1 device` and `2,000 devices`."""
    if number == 1:
        return f"1 {thing}"
    return f"{number:,} {thing}es" if thing.endswith("ch") else f"{number:,} {thing}s"


def percent(share: float | None, *, upper_bound: bool = False) -> str:
    """Such as `43%`, or `<=43%` for an upper bound. The status page marks one in the same way."""
    if share is None:
        return "-"
    return f"<={share:.0%}" if upper_bound else f"{share:.0%}"


def width_of(text: str) -> int:
    """The columns that printable text takes in a terminal."""
    if text.isascii():
        return len(text)
    # Its tables are slow to load, and nearly all text is ASCII.
    from wcwidth import wcswidth

    return wcswidth(text)


def padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def ranges(numbers: Iterable[int]) -> str:
    """Such as `0, 2 to 5`."""
    groups = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in groups)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
