"""Writes a file so that a reader sees the old one or the new one, never a part."""

import os
from contextlib import suppress

from exporter.errors import UserError
from exporter.model.problems import describe


def write(path: str, data: bytes) -> None:
    # Renaming would replace a link or a device such as /dev/stdout, not write to it.
    in_place = os.path.exists(path) and not os.path.isfile(path)
    target = path if in_place else os.path.realpath(path)
    draft = target if in_place else f"{target}.{os.getpid()}.tmp"
    try:
        with open(draft, "wb") as file:
            file.write(data)
        if not in_place:
            os.replace(draft, target)
    except OSError as error:
        if not in_place:
            with suppress(OSError):
                os.unlink(draft)
        raise UserError(f"cannot write {path}: {describe(error)}") from None
