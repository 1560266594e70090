"""Lists of hosts, as people type them and as Slurm prints them."""

from __future__ import annotations

import re
from itertools import islice

from exporter.util import hostlist
from exporter.util.errors import UserError

MAX_HOSTS = 4096
# A comma within brackets belongs to a range.
_ENTRY = re.compile(r"(?:\[[0-9,-]*\]|[^\s,;])+")
ADDRESS = re.compile(r"(?:[\w.-]{1,253}|\[[0-9a-f:.]+\]):[0-9]+")


def names(text: str) -> list[str]:
    """Separated by spaces, lines, commas or semicolons. A # starts a comment."""
    entries = _ENTRY.finditer(re.sub(r"(?<!\S)#[^\r\n]*", "", text))
    found = list(
        islice((name for entry in entries for name in hostlist.expand(entry[0].strip("\"'"))), MAX_HOSTS + 1)
    )
    if len(found) > MAX_HOSTS:
        raise UserError(f"more hosts than the limit of {MAX_HOSTS}")
    return found
