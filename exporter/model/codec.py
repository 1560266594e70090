"""Turns any value of the model, up to a whole snapshot, into bytes and back. The form is private."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar

import msgspec

from exporter.model.metric import Definition, Metric

T = TypeVar("T")


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_definition)


def decode(data: bytes, kind: type[T]) -> T:
    """A family that this process does not know is defined by decoding it."""
    value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return value


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_metric)


def _definition(value: object) -> Definition:
    if not isinstance(value, Metric):
        raise TypeError(f"{type(value).__name__} is not plain data")
    return value.definition


def _metric(_: type, fields: object) -> Metric:
    traits = msgspec.structs.asdict(msgspec.convert(fields, Definition))
    return Metric(traits.pop("name"), traits.pop("help"), *traits.pop("labels"), **traits)
