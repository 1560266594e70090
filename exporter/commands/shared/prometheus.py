"""Prometheus' query API, within the limits of the stores that have it, and with what can be wrong with an answer."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from exporter.commands.shared import client
from exporter.config.flags import variable
from exporter.library import address
from exporter.model.metric import LABEL_NAME
from exporter.util import user_files
from exporter.util.errors import UserError

PORT, AT_ONCE = 9090, 4
# VictoriaMetrics refuses a query of over 16 KiB (`-search.maxQueryLen`). A list of values is cut into matchers of this many
# bytes.
LONGEST_QUERY, LONGEST_MATCHER = 15_000, 3000
# Azure's service refuses a query over more than 32 days. Any month fits in this, with a change to winter time.
LONGEST_SPAN = 31 * 86400 + 3600
# Prometheus gives 11,000 points of a series at most.
MOST_POINTS = 10_000
# Too many requests, and a server that is starting or whose gateway is. Each is tried again after these seconds.
BUSY, PAUSES = (429, 502, 503), (1, 2, 4, 8)
# Unless told not to, VictoriaMetrics moves a query's times to suit its cache. Other stores pass over this.
_ALWAYS = {"nocache": "1"}

Labels = dict[str, str]
Rows = list[tuple[Labels, float]]
K = TypeVar("K")


class _Row(Struct, gc=False):
    metric: Labels
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] | None = None


class _Data(Struct):
    result: list[_Row]


class _Answer(Struct):
    data: _Data
    warnings: list[str] | None = None
    # VictoriaMetrics' way of saying that some of its nodes did not answer.
    partial: bool = field(name="isPartial", default=False)


class _Target(Struct):
    labels: Labels
    url: str = field(name="scrapeUrl")


class _Targets(Struct):
    active: list[_Target] = field(name="activeTargets")


class _TargetsAnswer(Struct):
    data: _Targets


def quoted(text: str) -> str:
    """A JSON string is a PromQL string, as long as it has no surrogate pairs."""
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str], *, stars: bool = False) -> str:
    """A quoted regular expression. With `stars`, a `*` in a text stands for anything."""
    escaped = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    return quoted(escaped.replace(r"\*", ".*") if stars else escaped)


def any_of(label: str, values: Iterable[str]) -> list[str]:
    """Matchers of a bounded length, which together match these values. Without a value there is none."""
    escaped = [one_of([value])[1:-1] for value in sorted(values)]
    return [f'{label}=~"{some}"' for some in packed(escaped, LONGEST_MATCHER, "|")]


def packed(parts: Iterable[str], longest: int, between: str = " or ") -> Iterator[str]:
    """Joins as many parts at a time as fit in `longest` bytes."""
    some: list[str] = []
    size = 0
    for part in parts:
        if some and size + len(part.encode()) > longest:
            yield between.join(some)
            some, size = [], 0
        some.append(part)
        size += len(part.encode()) + len(between)
    if some:
        yield between.join(some)


def windows(start: float, end: float) -> list[tuple[int, int]]:
    """The end and the length of each of the fewest spans that a store allows, which together reach from `start` to `end`."""
    first, last = math.floor(start), math.ceil(end)
    return [
        (min(at + LONGEST_SPAN, last), min(LONGEST_SPAN, last - at))
        for at in range(first, last, LONGEST_SPAN)
    ]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prometheus", metavar="URL", help="the server, with user:password@ if it needs them"
    )
    parser.add_argument(
        "--match", metavar="LABEL=VALUE", action="append", default=[], help="such as cluster=north"
    )
    parser.add_argument("--token-file", metavar="FILE", help="holds a bearer token for Prometheus")
    parser.add_argument(
        "--header", metavar="NAME:VALUE", action="append", default=[], help="such as X-Scope-OrgID:team"
    )


def matched_labels(texts: Iterable[str]) -> Labels:
    """From the flags `--match`."""
    found: Labels = {}
    for text in texts:
        label, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and LABEL_NAME.fullmatch(label) and value.isprintable() and len(value) <= 253):
            raise UserError(f"--match: {text!r:.60} is not like cluster=north")
        if found.setdefault(label, value.strip('"')) != value.strip('"'):
            raise UserError(f"--match: {label} is given two values, which nothing has")
    return found


def matchers(labels: Mapping[str, str]) -> str:
    return ",".join(f"{label}={quoted(value)}" for label, value in labels.items())


def store_of(arguments: argparse.Namespace, *, shares_certificates: bool = False) -> Store | None:
    """The one that the flags or the variable name. With `shares_certificates`, those may be meant for other servers alone."""
    if not (given := arguments.prometheus or os.environ.get(variable("prometheus"))):
        if arguments.prometheus is not None or arguments.token_file or arguments.header:
            raise UserError(f"give --prometheus URL, or set {variable('prometheus')}")
        return None
    url, headers = address.parse(given, "--prometheus", PORT), {}
    for header in arguments.header:
        name, colon, value = (part.strip() for part in header.partition(":"))
        if not (
            colon and re.fullmatch(r"[\w-]+", name, re.ASCII) and value.isascii() and value.isprintable()
        ):
            raise UserError("--header: it is not like 'X-Scope-OrgID: team'")
        headers[name] = value
    if arguments.token_file:
        headers["Authorization"] = f"Bearer {user_files.read_token(arguments.token_file, '--token-file')}"
    if url.scheme != "https" and (arguments.ca_file or arguments.cert_file) and not shares_certificates:
        raise UserError("--prometheus: certificates are given, so its address must start with https://")
    return Store(
        client.Server(
            url, client.duration(arguments.timeout, "--timeout"), headers, client.tls_context(arguments)
        )
    )


class Store:
    """`warnings` say what may be missing from its answers. `options` go with every query. `relabel` is applied to each row."""

    def __init__(self, server: client.Server) -> None:
        self._server = server
        self.warnings: set[str] = set()
        self.options: dict[str, str] = {}
        self.relabel: Callable[[Labels], Labels] = lambda labels: labels

    def one(self, when: float, query: str) -> Rows:
        rows = self._rows("query", {"query": query, "time": when})
        numbers = ((row.metric, self._number(row.value[1] if row.value else "")) for row in rows)
        return [(self.relabel(labels), value) for labels, value in numbers if value is not None]

    def at(self, when: float, queries: Mapping[K, str]) -> dict[K, Rows]:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return dict(
                zip(queries, pool.map(lambda query: self.one(when, query), queries.values()), strict=True)
            )

    def union(self, when: float, parts: Iterable[str]) -> Rows:
        """The rows of expressions that have no series in common, in as few queries as their length allows."""
        answers = self.at(when, dict(enumerate(packed(parts, LONGEST_QUERY))))
        return [row for rows in answers.values() for row in rows]

    def over(
        self, parts: Sequence[str], start: float, end: float, step: float
    ) -> list[tuple[Labels, dict[float, float]]]:
        """The values of such expressions at each step. Each may look a step back."""
        found: dict[tuple[int, frozenset[tuple[str, str]]], dict[float, float]] = {}
        steps, at_once = (
            int((end - start) // step) + 1,
            min(max(int(LONGEST_SPAN // step) - 1, 1), MOST_POINTS),
        )
        for first in range(0, steps, at_once):
            times = {
                "start": start + first * step,
                "end": start + (min(first + at_once, steps) - 1) * step,
                "step": step,
            }
            for number, query in enumerate(packed(parts, LONGEST_QUERY)):
                for row in self._rows("query_range", {"query": query, **times}):
                    numbers = {
                        at: value
                        for at, text in row.values or ()
                        if (value := self._number(text)) is not None
                    }
                    found.setdefault((number, frozenset(row.metric.items())), {}).update(numbers)
        return [(self.relabel(dict(labels)), values) for (_, labels), values in found.items()]

    def scrape_urls(self) -> dict[tuple[str, str], str]:
        """The URL of each target, by its `job` and `instance`. A store that does not scrape has none."""
        try:
            targets = msgspec.json.decode(
                self._server.fetch("/api/v1/targets?state=active"), type=_TargetsAnswer
            ).data.active
        except (client.Refused, msgspec.DecodeError, UnicodeDecodeError):
            return {}
        return {(one.labels.get("job", ""), one.labels.get("instance", "")): one.url for one in targets}

    def _number(self, text: str) -> float | None:
        with suppress(ValueError):
            if math.isfinite(value := float(text)):
                return value
        self.warnings.add("The store gave figures that are not numbers. They are left out.")
        return None

    def _rows(self, path: str, form: Mapping[str, object]) -> list[_Row]:
        try:
            answer = msgspec.json.decode(
                self._ask(f"/api/v1/{path}", {**form, **_ALWAYS, **self.options}), type=_Answer
            )
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise UserError(
                "--prometheus: the server's answer is not that of Prometheus' query API"
            ) from None
        self.warnings.update(f"The store warns: {text:.300}" for text in answer.warnings or ())
        if answer.partial:
            self.warnings.add("The store says that its answer is partial, so every figure may be too low.")
        return answer.data.result

    def _ask(self, path: str, form: Mapping[str, object]) -> bytes:
        pauses = iter(PAUSES)
        while True:
            try:
                return self._server.fetch(path, form)
            except client.Refused as error:
                if error.status in BUSY and (pause := next(pauses, None)):
                    time.sleep(pause)
                    continue
                said = ""
                with suppress(ValueError, LookupError, TypeError):
                    said = f": {json.loads(error.body)['error']:.300}"
                raise UserError(f"{error}{said}") from None
