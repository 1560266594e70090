"""Readable model names, from the id databases that distributions ship."""

from __future__ import annotations

import re
from functools import cache

from exporter.linux.files import Files

PCI_IDS = ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids")
AMDGPU_IDS = ("usr/share/libdrm/amdgpu.ids",)
_AMD = 0x1002


@cache
def model(root: str, vendor: int, device: int, revision: int | None = None) -> str:
    """The best name to be had; failing any, the ids themselves. Looked up once, as pci.ids is large."""
    # Only libdrm's list tells apart the cards that share a chip.
    if vendor == _AMD and revision is not None:
        entry = rb"(?m)^%04X,\t%02X,\t(.+)" % (device, revision)
        if name := _search(root, AMDGPU_IDS, entry):
            return name
    entry = rb"\n%04x  .*\n(?:[\t#].*\n)*?\t%04x  (.+)" % (vendor, device)
    return _search(root, PCI_IDS, entry) or f"{vendor:04x}:{device:04x}"


def _search(root: str, databases: tuple[str, ...], entry: bytes) -> str | None:
    # A container sees the host's sysfs and not its /usr, so the exporter's own copy is the second choice.
    for folder in (Files(root), Files("/")):
        for database in databases:
            if match := re.search(entry, folder.read(database, long=True) or b""):
                return match[1].decode(errors="replace").strip()
    return None


def excerpt(models: dict[tuple[int, int, int | None], str]) -> dict[str, bytes]:
    """Databases, by path, that hold just these models."""
    pci = [f"\n{vendor:04x}  -\n\t{device:04x}  {name}\n" for (vendor, device, _), name in models.items()]
    amd = [
        f"{device:04X},\t{revision:02X},\t{name}\n"
        for (vendor, device, revision), name in models.items()
        if vendor == _AMD and revision is not None
    ]
    return {PCI_IDS[0]: "".join(pci).encode(), AMDGPU_IDS[0]: "".join(amd).encode()}
