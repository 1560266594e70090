"""A host and port, as settings spell them."""

from __future__ import annotations

import re


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(?:\[(.+)\]|([^:\s]*)):)?([0-9]{1,5})", address.strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(f"listen_address: {address!r} is not like :9455, 127.0.0.1:9455 or [::1]:9455")
    return match[1] or match[2] or "", int(match[3])
