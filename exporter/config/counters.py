"""Reads dcgm-exporter's list of fields: a name, a type and a help text on each line."""

from __future__ import annotations

import re

from exporter.util import user_files
from exporter.util.errors import UserError

# Spreadsheets quote cells, and some separate them with semicolons or tabs. Only the name matters here.
_NAME = re.compile(r"""["']?\s*(dcgm_\w+)\s*["']?\s*(?:[,;\t].*)?""", re.IGNORECASE | re.ASCII)
_QUOTED_HELP = re.compile(r"""(?m)^([^#\n]*?[,;\t][^\n,;\t]*[,;\t])("(?:[^"]|"")*")(?=\s*$)""")
_NOTHING = re.compile(r"""[\s,;"]*(?:#.*)?|sep=.""")
_HEADING = re.compile(r"""["']?(?:dcgm[ _])?(?:field|name|metric)s?["']?\s*[,;\t].*""", re.IGNORECASE)


def read(path: str, source: str) -> tuple[str, ...]:
    names: list[str] = []
    # A quoted help text may have several lines.
    text = _QUOTED_HELP.sub(
        lambda row: row[1] + "\n" * row[2].count("\n"), user_files.read_text(path, source)
    )
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if _NOTHING.fullmatch(line) or (not names and _HEADING.fullmatch(line)):
            continue
        if not (match := _NAME.fullmatch(line)):
            raise UserError(
                f"{path}: line {number}: {line[:40]!r} is not like DCGM_FI_DEV_GPU_TEMP, gauge, help"
            )
        names.append(match[1])
    if not names:
        raise UserError(f"{path}: it names no field")
    return tuple(names)
