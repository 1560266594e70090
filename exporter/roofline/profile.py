"""The file that `calibrate` writes. A bare roofline's JSON is accepted in its place."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict

from exporter.roofline.model import Roofline, from_mapping, parse_json
from exporter.util.errors import UserError
from exporter.util.user_files import read_small

VERSION = 1


def encode(roofline: Roofline, machine: Mapping[str, object]) -> bytes:
    document = {"version": VERSION, "roofline": asdict(roofline), "machine": machine}
    return (json.dumps(document, indent=2) + "\n").encode()


def read(path: str) -> Roofline:
    text = read_small(path)
    try:
        data = parse_json(text)
        if isinstance(data, dict) and "version" in data:
            if data["version"] != VERSION:
                raise UserError(
                    f"profile version {data['version']!r:.20} is not known; this release reads {VERSION}"
                )
            data = data.get("roofline")
        return from_mapping(data)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
