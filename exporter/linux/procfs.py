"""Points psutil at the /proc under the root."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from exporter.linux.files import Files

_lock = threading.Lock()
_users: list[str] = []


@contextmanager
def under(root: Files) -> Iterator[None]:
    """psutil's setting is global, so the last of the threads that use it puts it back."""
    with _lock:
        _users.append(psutil.PROCFS_PATH)
        psutil.PROCFS_PATH = root.path + "proc"
    try:
        yield
    finally:
        with _lock:
            psutil.PROCFS_PATH = _users.pop()
