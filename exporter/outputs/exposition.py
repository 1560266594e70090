"""Prometheus text and OpenMetrics. A line is spelled anew only as far as it has changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from msgspec import Struct

from exporter.model.metric import Metric, Series, Values

Labels = tuple[tuple[str, str], ...]
# Values, under the labels that all of them share.
Scope = tuple[Labels, Values]
Families = list[tuple[Metric, str]]

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})


class _Line(Struct, gc=False):
    """A series that is not published has no prefix."""

    prefix: str
    value: float | None = None
    text: str = ""


class Encoder:
    def __init__(self, constant: Mapping[str, str], wanted: Callable[[str], bool]) -> None:
        self._constant = constant
        self._wanted = cache(wanted)
        self._lines: dict[Labels, dict[Series, _Line]] = {}

    def encode(self, scopes: Iterable[Scope]) -> Families:
        """Each family's sample lines, which are the same in both formats."""
        lines: defaultdict[Metric, list[str]] = defaultdict(list)
        kept = {}
        for labels, values in scopes:
            known = self._lines.get(labels, {})
            # Pods come and go; their lines must not stay behind.
            if len(known) > 2 * len(values):
                known = {}
            kept[labels] = known
            for series, value in values.items():
                line = known.get(series) or known.setdefault(series, _Line(self._prefix(labels, series)))
                if line.prefix:
                    if line.value != value:
                        line.value, line.text = value, f"{line.prefix}{value + 0}\n"
                    lines[series.metric].append(line.text)
        self._lines = kept
        return [(metric, "".join(lines[metric])) for metric in sorted(lines, key=lambda metric: metric.name)]

    def _prefix(self, labels: Labels, series: Series) -> str:
        metric = series.metric
        if metric.internal or not self._wanted(metric.name):
            return ""
        pairs = {name: value for name, value in (*labels, *series.pairs) if value != ""}
        pairs |= {name: value for name, value in self._constant.items() if value and name not in pairs}
        text = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs.items())
        return f"{metric.name}{{{text}}} " if text else f"{metric.name} "


def render(families: Families, *, openmetrics: bool) -> bytes:
    parts = [part for metric, samples in families for part in (_header(metric, openmetrics), samples)]
    if openmetrics:
        parts.append("# EOF\n")
    return "".join(parts).encode(errors="replace")


@cache
def _header(metric: Metric, openmetrics: bool) -> str:
    name, kind = metric.name, "counter" if metric.counter else "gauge"
    if openmetrics and metric.counter:
        # OpenMetrics has no counter without the suffix, and other exporters' names must stay as they are.
        name, kind = (name.removesuffix("_total"), kind) if name.endswith("_total") else (name, "unknown")
    help = metric.help.translate(_ESCAPES if openmetrics else _HELP_ESCAPES)
    return f"# HELP {name} {help}\n# TYPE {name} {kind}\n"
