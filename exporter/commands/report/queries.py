"""Asks Prometheus for the holders' counters.

Each account is a series of its own that starts at 0 and never falls (`since` is a label). So its gain in a period is
its last value less its last one before the period, which is exact where `increase()` would extrapolate.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from exporter.model import catalogue as m
from exporter.model.metric import Metric
from exporter.util.errors import UserError

# How far before the period an account's last value is looked for.
LOOK_BACK_SECONDS = 3600
# The shortest span in which two scrapes are expected.
TWO_SCRAPES_SECONDS = 130
AT_ONCE = 4
PLACE = ("instance", "vendor", "device", "partition")
JOBS = ("slurm_job", "pbs_job", "lsf_job")
Labels = dict[str, str]
Rows = list[tuple[Labels, float]]
Ask = Callable[[str, Mapping[str, object]], Any]


def quoted(text: str) -> str:
    """A JSON string is a PromQL string, as long as it has no surrogate pairs."""
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str], *, stars: bool = False) -> str:
    """A quoted regular expression. With `stars`, a `*` in a text stands for anything."""
    escaped = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    return quoted(escaped.replace(r"\*", ".*") if stars else escaped)


class Scope(NamedTuple):
    """The accounts that match any of `matchers`, in the `seconds` before `end`."""

    matchers: Sequence[str]
    end: float
    seconds: int

    def _each(self, function: str, metric: Metric, window: int, *, offset: str = "", only: str = "") -> str:
        """`max` drops the copies that replicas of Prometheus make."""
        matchers = (",".join(filter(None, (one, only))) for one in self.matchers)
        series = " or ".join(f"{function}({metric.name}{{{one}}}[{window}s]{offset})" for one in matchers)
        return f"max by ({','.join((*PLACE, *metric.labels))}) ({series})"

    def last(self, metric: Metric, only: str = "") -> str:
        return self._each("last_over_time", metric, self.seconds + LOOK_BACK_SECONDS, only=only)

    def samples(self, metric: Metric) -> str:
        """How many samples each series has."""
        return self._each("count_over_time", metric, self.seconds + LOOK_BACK_SECONDS)

    def parts(self, metric: Metric, only: str = "") -> str:
        """The last values, and under `part="before"` the negative of those before the period."""
        before = self._each(
            "last_over_time", metric, LOOK_BACK_SECONDS, offset=f" offset {self.seconds}s", only=only
        )
        return f'{self.last(metric, only)} or label_replace(-{before}, "part", "before", "", "")'

    def gain(self, metric: Metric, by: Sequence[str], only: str = "") -> str:
        return f"sum by ({','.join(by)}) ({self.parts(metric, only)})"

    def highest(self, metric: Metric, by: Sequence[str]) -> str:
        return f"max by ({','.join(by)}) ({self._each('last_over_time', metric, self.seconds)})"

    def curves(self, step: float) -> str:
        function = "rate" if step >= TWO_SCRAPES_SECONDS else "irate"
        window = max(math.ceil(step), TWO_SCRAPES_SECONDS)
        return " or ".join(
            f'label_replace(sum({self._each(function, metric, window, only=only)}), "curve", "{name}", "", "")'
            for name, metric, only in (
                ("held", m.WORKLOAD_ALLOCATED, ""),
                ("busy", m.WORKLOAD_ACTIVITY, 'activity="busy"'),
                ("watts", m.WORKLOAD_ENERGY, ""),
            )
        )


class Store:
    """`warnings` are the server's, such as that a part of its data is missing."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self.warnings: set[str] = set()

    def at(self, time: float, queries: Mapping[str, str]) -> dict[str, Rows]:
        def one(query: str) -> Rows:
            return self._result("query", {"query": query, "time": time}, lambda row: float(row["value"][1]))

        with ThreadPoolExecutor(AT_ONCE) as pool:
            return dict(zip(queries, pool.map(one, queries.values()), strict=True))

    def over(
        self, query: str, start: float, end: float, step: float
    ) -> list[tuple[Labels, dict[float, float]]]:
        form = {"query": query, "start": start, "end": end, "step": step}
        return self._result(
            "query_range", form, lambda row: {float(t): float(value) for t, value in row["values"]}
        )

    def _result(
        self, path: str, form: Mapping[str, object], value: Callable[[Any], Any]
    ) -> list[tuple[Labels, Any]]:
        answer = self._ask(f"/api/v1/{path}", form)
        try:
            self.warnings.update(map(str, answer.get("warnings") or ()))
            return [(dict(row["metric"]), value(row)) for row in answer["data"]["result"]]
        except (LookupError, TypeError, ValueError, AttributeError):
            raise UserError(
                "--prometheus: the server's answer is not that of Prometheus' query API"
            ) from None
