"""The host's memory."""

from __future__ import annotations

from exporter.linux.files import Files, parse_count


def total_and_available(root: Files) -> tuple[int | None, int | None]:
    """In bytes."""
    fields = root.fields("proc/meminfo")
    total, available = (
        parse_count(fields.get(key, "").removesuffix("kB")) for key in ("MemTotal", "MemAvailable")
    )
    return total and total << 10, available and available << 10
