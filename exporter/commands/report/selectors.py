"""PromQL for the accounts' series, and who a series is about.

Each account is a set of series with one `since`, which start at 0 and never fall. From 0.3.0 on, `since` is unique, and
one account may be stored under several `instance`s. Before, it was unique only together with the holder and the device.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from exporter.commands.report.store import Labels, one_of
from exporter.model import catalogue as m
from exporter.model.allocation import Holder
from exporter.model.metric import Metric

PLACE = ("instance", "vendor", "device", "partition")
JOBS = ("slurm_job", "pbs_job", "lsf_job")
# A scrape without `honor_labels` gives these to the exporter's own pod, and renames ours.
EXPORTED = ("exported_namespace", "exported_pod", "exported_container")
WHO = (*m.HOLDER, *EXPORTED)
LONGEST_OLD_SINCE = 12
UNIQUE, NOT_UNIQUE = f'since=~".{{{LONGEST_OLD_SINCE + 1},}}"', f'since=~".{{0,{LONGEST_OLD_SINCE}}}"'


class Place(NamedTuple):
    """A figure that was added up over a node's devices has only `node`."""

    node: str
    vendor: str = ""
    device: str = ""
    partition: str = ""


def place_of(labels: Labels) -> Place:
    get = labels.get
    return Place(get("instance", ""), get("vendor", ""), get("device", ""), get("partition", ""))


def holder_of(labels: Labels) -> Holder:
    return _holder(tuple(map(labels.get, WHO)))


@lru_cache(maxsize=1 << 18)
def _holder(texts: tuple[str | None, ...]) -> Holder:
    *own, namespace, pod, container = (text or "" for text in texts)
    holder = Holder(*own)
    # The exporter gives no holder both a pod and a job or service, so that pod is its own.
    if pod or container or holder.job_id or holder.unit:
        container = container or ("" if holder.pod else holder.container)
        return holder._replace(namespace=namespace, pod=pod, container=container)
    return holder


def own_labels(metric: Metric) -> tuple[str, ...]:
    """Those that tell the series of one account apart."""
    return metric.labels[metric.labels.index("since") + 1 :]


def since_before(time: int) -> str:
    """A regular expression for the values of `since` below a time, which spares the store a look at any sample."""
    digits = str(time)
    starts = (f"{digits[:place]}[0-{int(digit) - 1}]" for place, digit in enumerate(digits) if digit != "0")
    return f'"({"|".join(starts)}).*"'


class Scope(NamedTuple):
    """The accounts that match any of `matchers`, and `common`."""

    matchers: Sequence[str] = ("",)
    common: str = ""

    def of_holders(self, holders: Collection[Holder]) -> Scope:
        """A narrower scope, which has these jobs and pods and few others."""
        fields = {"pod": "pod", "exported_pod": "pod", **{label: label for label in JOBS}}
        names = {
            label: sorted({getattr(one, field) for one in holders} - {""}) for label, field in fields.items()
        }
        matchers = [f"{label}=~{one_of(values)}" for label, values in names.items() if values]
        return Scope(
            [",".join(filter(None, (own, one))) for own in self.matchers for one in matchers], self.common
        )

    def selectors(self, metric: Metric, *only: str) -> list[str]:
        return [
            f"{metric.name}{{{','.join(filter(None, (self.common, one, *only)))}}}" for one in self.matchers
        ]

    def each(self, function: str, metric: Metric, seconds: float, *only: str) -> str:
        """One value for each series of each account, however many replicas of Prometheus and instances it has."""

        def over_time(kind: str) -> str:
            return " or ".join(
                f"{function}({one}[{seconds:.0f}s])" for one in self.selectors(metric, kind, *only)
            )

        own, pick = (
            ",".join(("since", *own_labels(metric))),
            "bottomk" if function == "min_over_time" else "topk",
        )
        older = ",".join((*PLACE, *m.HOLDER, "exported_namespace", "exported_pod", own))
        return f"({pick} by ({own}) (1, {over_time(UNIQUE)}) or {pick} by ({older}) (1, {over_time(NOT_UNIQUE)}))"

    def together(self, function: str, metrics: Sequence[Metric], seconds: float, *only: str) -> str:
        """As `each`, for several families, whose names are in the label `family`."""
        return " or ".join(
            f'label_replace({self.each(function, metric, seconds, *only)}, "family", "{metric.name}", "", "")'
            for metric in metrics
        )
