"""Reads a YAML file into a typed struct, with errors that name the place and the way out.

Every scalar is loaded as text and converted by the type that its key has. So `rack: 007` stays `007`,
and a flag, a variable and a line of the file all take the same path.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Hashable, Iterable
from types import UnionType
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin

import msgspec
import yaml

from exporter.util.errors import UserError
from exporter.util.user_files import read_small

T = TypeVar("T")
Seconds = NewType("Seconds", float)

_NOTHING = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?|\.\d+) *(ms|sec|s|min|m|h|d|$) *"


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        mapping = super().construct_mapping(node, deep)
        # YAML's merge key. The mapping's own keys win, then those of the earlier anchor.
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                problem = "<< takes an anchor of keys and values, or a list of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
            mapping = other | mapping
        return mapping


def read(path: str) -> Any:
    """The file as dictionaries, lists and text. Errors quote no line of it, as it may hold secrets."""
    data = read_small(path)
    try:
        return yaml.load(data, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in data:
            hint += "; the file has no-break spaces, as text pasted from a web page may"
        context = f"{error.context}, " if str(error.problem).startswith("but") else ""
        raise UserError(f"{path}: {line}{context}{error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UserError(f"{path}: not YAML text; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None


def convert(value: Any, kind: type[T] | Any, source: str, place: str = "") -> T:
    try:
        converted: T = _convert(value, kind, place)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    return converted


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), choices, 1):
        return f'did you mean "{close[0]}"?'
    return f"choose from {', '.join(choices)}" if choices else "there are none here"


def key_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def is_nothing(value: Any) -> bool:
    return isinstance(value, str) and value in _NOTHING


def _fail(place: str, problem: str) -> UserError:
    return UserError(f"{place}: {problem}" if place else problem)


def _convert(value: Any, kind: Any, place: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        mappings = [choice for choice in arguments if get_origin(choice) is dict and isinstance(value, dict)]
        return _convert(value, (mappings or arguments)[0], place)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return _struct(_mapping(value, place), kind, place)
    if origin is dict:
        return {
            key: _convert(item, arguments[1], f"{place}.{key}")
            for key, item in _mapping(value, place).items()
        }
    if origin in (tuple, list):
        if isinstance(value, dict):
            raise _fail(place, "expected a list, not keys and values")
        items = value if isinstance(value, list) else [word.strip() for word in re.split("[,;]", value)]
        return origin(_convert(item, arguments[0], place) for item in items if item != "")
    if not isinstance(value, str):
        raise _fail(
            place, f"expected one value, not {'a list' if isinstance(value, list) else 'keys and values'}"
        )
    if re.search("[\0\ud800-\udbff]", value):
        raise _fail(place, "holds an escape that is not a character of text")
    return value if kind is str else _scalar(value.strip(), kind, place)


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _fail(place, "expected lines of `key: value`")
    return value


def _struct(value: dict[str, Any], kind: type[msgspec.Struct], place: str) -> Any:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    given: dict[str, Any] = {}
    for key, item in value.items():
        name, inner = key_name(key), f"{place}.{key}".lstrip(".")
        # A place for anchors, as in Compose files.
        if not place and name.startswith(("x_", ".")):
            continue
        if name not in fields:
            raise _fail(inner, f"unknown key; {suggest(name, fields)}")
        if name in given:
            raise _fail(inner, "given twice")
        if not is_nothing(item):
            given[name] = _convert(item, fields[name].type, inner)
    for name, field in fields.items():
        if field.required and name not in given:
            raise _fail(place, f"{name} is missing")
    try:
        return kind(**given)
    except ValueError as error:
        raise UserError(f"{place}.{error}".lstrip(".")) from None


def _scalar(text: str, kind: Any, place: str) -> Any:
    shown = repr(text[:60])
    if kind is Seconds:
        if len(text) > 30 or not re.fullmatch(f"(?:{_PART})+", text.lower()):
            raise _fail(place, f"{shown} is not a duration; write it like 5s, 0.5s, 250ms or 1m")
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text.lower()))
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise _fail(place, f"{shown} is neither true nor false")
        return _BOOLEANS[text.lower()]
    if get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        if text.lower() not in choices:
            raise _fail(
                place, f"{shown} is not possible; choose from {', '.join(map(str, choices.values()))}"
            )
        return choices[text.lower()]
    try:
        value = msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        wanted = str(error).removeprefix("Expected ").partition(", got")[0]
        wanted = wanted.replace("`float`", "a number").replace("`int`", "a whole number")
        raise _fail(place, f"expected {wanted}, not {shown}") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise _fail(place, f"expected a finite number, not {shown}")
    return value
