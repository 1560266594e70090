"""Reads the small files that users name in flags and settings."""

from __future__ import annotations

from exporter.util.errors import UserError, describe

LARGEST_FILE = 1 << 20


def read_small(path: str, limit: int = LARGEST_FILE) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path}: {describe(error)}") from None
    if len(data) > limit:
        raise UserError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return data


def read_text(path: str, flag: str) -> str:
    try:
        return read_small(path).decode("utf-8-sig")
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    except UnicodeDecodeError:
        raise UserError(f"{flag}: {path} is not in the encoding UTF-8; save it so") from None
