"""The GPUs that NVML lists, and opening one of them. Runs in the child process."""

from __future__ import annotations

from collections.abc import Iterator

import pynvml as nvml

from exporter.backends.nvidia import calls, recording
from exporter.backends.nvidia.library import Handle, Library, LiveLibrary
from exporter.linux.files import Files
from exporter.linux.recording import VERSION_FILE
from exporter.model.device import Device, DeviceError


def start(root: Files) -> Library:
    """A capture is never read through this machine's own library."""
    library: Library = (
        recording.ReplayLibrary(root) if root.inode(VERSION_FILE) else calls.required(LiveLibrary)
    )
    return library


def devices(library: Library, known: int) -> Iterator[Device]:
    """Asking for a handle wakes a GPU and can hang on a sick one, so that is done only if some are unknown."""
    count = calls.required(library.count)
    for index in range(count if count > known else 0):
        try:
            info = calls.Calls(calls.required(library.by_index, index))(nvml.nvmlDeviceGetPciInfo)
        except DeviceError as error:
            calls.report_unlisted(index, error)
            continue
        domain, _, rest = (info.busId.lower() if info else "").partition(":")
        address = f"{domain.lstrip('0'):0>4}:{rest}" if rest else ""
        yield Device(
            vendor="nvidia",
            id=address or f"gpu{index}",
            pci_address=address,
            driver="nvidia",
            index=str(index),
        )


def handle(library: Library, device: Device) -> Handle:
    found: Handle = (
        calls.required(library.by_address, device.pci_address)
        if device.pci_address
        else calls.required(library.by_index, int(device.index))
    )
    return found
