"""How one of our series becomes another exporter's."""

from __future__ import annotations

from msgspec import Struct

from exporter.model import catalogue as m
from exporter.model.metric import Series, Values
from exporter.model.snapshot import DeviceView
from exporter.outputs.exposition import Labels

PERCENT, MEGA, MEBI = (100, 1), (1, 10**6), (1, 2**20)


class Alias(Struct, frozen=True):
    """Their series is ours, less any of `minus`, times `scale[0]` over `scale[1]`."""

    theirs: Series
    ours: Series
    scale: tuple[int, int] = (1, 1)
    minus: tuple[Series, ...] = ()


def translate(table: tuple[Alias, ...], values: Values, *, partition: str = "", pe: str = "") -> Values:
    def get(series: Series) -> float | None:
        return values.get(Series(series.metric, (pe,) if pe else series.labels, partition))

    return {
        alias.theirs: round(
            (value - sum(get(s) or 0 for s in alias.minus)) * alias.scale[0] / alias.scale[1], 6
        )
        for alias in table
        if (value := get(alias.ours)) is not None
    }


def pods_of(view: DeviceView) -> dict[str, list[Labels]]:
    """The pods that hold each partition."""
    pods: dict[str, list[Labels]] = {}
    for allocation in view.allocations:
        if allocation.held and allocation.holder.pod:
            labels = tuple(zip(m.HOLDER, allocation.holder[:3], strict=False))
            pods.setdefault(allocation.partition, []).append(labels)
    return pods


def sole(pods: list[Labels] | None) -> Labels:
    """A device that several pods share is nobody's: each would seem to cause all of its load."""
    return pods[0] if pods and len(pods) == 1 else ()
