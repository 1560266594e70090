"""Which metrics a dashboard or a rule file uses, and how each is served."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from exporter.backends import families
from exporter.model import catalogue
from exporter.model.metric import Series
from exporter.outputs.compat import amd, dcgm, furiosa
from exporter.outputs.compat.alias import Alias

QUERY_KEYS = ("expr", "query", "definition", "prometheusQuery")
OF_ACCELERATORS = re.compile(r"(?i)accel_|dcgm_|furiosa_|(amd_?)?(gpu|pcie)_(?!operator_)")
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`"""
# A PromQL parser would refuse Grafana's variables, so a query is only cut into words.
_VARIABLE = re.compile(r"\$\{[^{}]*\}|\$\w+|\[\[\w+\]\]")
_GROUPING = r"(?i:by|without|on|ignoring|group_left|group_right)\s*\("
_WORD = re.compile(
    rf"""(?P<labels>\{{(?:{_STRING}|[^{{}}"'`])*\}}) | {_STRING} | \#[^\n]* | \[[^\[\]]*\] | \d[\w.]* | {_GROUPING}[^()]*\)
    | (?P<name>[A-Za-z_:][\w:]*)(?P<called>(?=\s*(?:\(|(?i:by|without)\s*\()))?""",
    re.VERBOSE | re.ASCII,
)
_NAME_IN_LABELS = re.compile(r"""[{,]\s*(?:__name__\s*=~?\s*)?["']([\w:|]+)["']\s*(?=[,}])""")
_LABEL_VALUES = re.compile(r"(?s)\s*label_values\((?:(.*),)?\s*\w+\s*\)\s*")
_KEYWORDS = frozenset(
    ("and", "or", "unless", "bool", "offset", "group_left", "group_right", "inf", "nan", "atan2")
)


class Use(NamedTuple):
    """`served` is `yes`, `no`, `recorded` by the files' own rules, or `other` for what is no accelerator's."""

    metric: str
    served: str
    flags: str = ""
    native: str = ""


def nodes(text: str) -> Iterator[dict[Any, Any]]:
    """Every mapping in JSON or YAML, also in the files that a ConfigMap holds."""
    is_json = text.lstrip().startswith(("{", "["))
    waiting, seen = [json.loads(text)] if is_json else list(yaml.load_all(text, yaml.BaseLoader)), {}
    while waiting:
        node = waiting.pop()
        # An anchor may be used again and again, or within itself.
        if isinstance(node, dict | list) and id(node) not in seen:
            seen[id(node)] = node
            waiting += node.values() if isinstance(node, dict) else node
            for key, value in node.items() if isinstance(node, dict) else ():
                if isinstance(value, str) and key.endswith((".json", ".yaml", ".yml", ".rules")):
                    yield from nodes(value)
            yield from [node] if isinstance(node, dict) else ()


def queries(node: dict[Any, Any]) -> Iterator[str]:
    # The `query` of any other kind of variable is a list of choices.
    if node.get("type") not in ("custom", "constant", "datasource", "interval", "textbox"):
        yield from (node[key] for key in QUERY_KEYS if isinstance(node.get(key), str))


def metrics(query: str) -> Iterator[str]:
    if listing := _LABEL_VALUES.fullmatch(query):
        query = listing[1] or ""
    for word in _WORD.finditer(_VARIABLE.sub("", query)):
        if word["labels"]:
            yield from (
                name for names in _NAME_IN_LABELS.findall(word["labels"]) for name in names.split("|")
            )
        elif word["name"] and word["called"] is None and word["name"].lower() not in _KEYWORDS:
            yield word["name"]


def selector(series: Series) -> str:
    labels = ",".join(f'{name}="{value}"' for name, value in series.pairs if value) if series.labels else ""
    return series.metric.name + (f"{{{labels}}}" if labels else "")


def native(alias: Alias) -> str:
    """Their figure in our series, without its scale. Some are read only for them."""
    ours, whole = (
        " - ".join(selector(series) for series in terms if not series.metric.internal)
        for terms in ((alias.ours, *alias.minus), alias.share_of)
    )
    return f"{ours} / ({whole})" if whole else ours


def _known() -> dict[str, Use]:
    tables = {
        "--compat dcgm": dcgm.TABLE,
        "--compat dcgm --compat.counters FILE": dcgm.OLD_TABLE,
        "--compat amd": amd.TABLE,
        "--compat furiosa": (*furiosa.FURIOSA_DEVICE, *furiosa.FURIOSA_CORE),
    }
    uses = [Use(metric.name, "yes", "", metric.name) for metric in families.published()]
    uses += (Use(name, "no", "", metric.name) for name, metric in (dcgm.INSTEAD | amd.INSTEAD).items())
    for flags, table in tables.items():
        for alias in table:
            # Of a family with several series, only the family is named.
            ours = native(alias).partition("{")[0] if alias.theirs.labels else native(alias)
            uses.append(Use(alias.theirs.metric.name, "yes", flags + _needs(alias), ours))
    return {use.metric: use for use in uses}


def _needs(alias: Alias) -> str:
    if not alias.theirs.metric.name.startswith("gpu_prof_"):
        return ""
    listed = alias.ours.metric is catalogue.BLOCK_EVENT_VALUE
    return "; backends.amd.counters" + (f", with {alias.ours.labels[1]} in events" if listed else "")


def explain(names: set[str], recorded: set[str]) -> list[Use]:
    known = _known()

    def use(name: str) -> Use:
        if name in known or name in recorded:
            return known.get(name) or Use(name, "recorded")
        prefixed = re.fullmatch(r"(\w+?)((?:gpu|pcie)_\w+)", name)
        if prefixed and (plain := known.get(prefixed[2])) and plain.flags.startswith("--compat amd"):
            return plain._replace(
                metric=name, flags=plain.flags.replace("amd", f"amd --compat.prefix {prefixed[1]}", 1)
            )
        return Use(name, "no" if OF_ACCELERATORS.match(name) and ":" not in name else "other")

    return sorted(
        map(use, names), key=lambda one: (["no", "yes", "recorded", "other"].index(one.served), one)
    )
