"""Text of an exact width, bars and histories. A line is a list of (style, text), as prompt_toolkit takes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from exporter.util.text import padded, printable, width_of

Line = list[tuple[str, str]]
# Colour only repeats what the words say.
STYLES = {
    **dict.fromkeys(("failed", "lost", "hung", "no answer"), "ansired bold"),
    **dict.fromkeys(("degraded", "slow"), "ansiyellow bold"),
    **dict.fromkeys(("unknown", "denied", "error", "no_driver"), "ansimagenta bold"),
    "healthy": "ansigreen",
}
DRAWN = "ansicyan"


class Glyphs(NamedTuple):
    """`partial` and `levels` go from the least to the most."""

    empty: str
    partial: str
    levels: str

    def bar(self, share: float | None, width: int) -> str:
        if share is None:
            return " " * width
        full, rest = divmod(round(_clamped(share) * width * len(self.partial)), len(self.partial))
        return (self.partial[-1] * full + (self.partial[rest - 1] if rest else "")).ljust(width, self.empty)

    def history(self, values: Sequence[float | None], top: float, width: int) -> str:
        """The last `width` values. A missing one is a gap."""
        steps = len(self.levels) - 1
        shown = (" " if v is None else self.levels[round(_clamped(v / top) * steps)] for v in values[-width:])
        return "".join(shown).rjust(width)


UNICODE, ASCII = Glyphs("·", "╸━", "▁▂▃▄▅▆▇█"), Glyphs(".", "#", "_.-=*#")


def fit(text: str, width: int) -> str:
    """Printable, and cut or padded to the width."""
    text = printable(text[: 4 * width + 1])
    if width_of(text) > width:
        text = text[: max(width - 1, 0)]
        while text and width_of(text) >= width:
            text = text[:-1]
        if width > 0:
            text += "~"
    return padded(text, width)


def fit_line(line: Line, width: int) -> Line:
    """Every line goes through this, so that no text from a device reaches the terminal as it came."""
    fitted = []
    for style, text in line:
        if width > 0:
            text = fit(text, min(width_of(printable(text)), width))
            fitted.append((style, text))
            width -= width_of(text)
    return fitted


def gibibytes(used: float | None, total: float | None) -> str:
    return "-" if used is None else f"{used / 2**30:.1f}" + (f"/{total / 2**30:.0f}G" if total else "G")


def span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _clamped(share: float) -> float:
    return min(max(share, 0), 1)
