"""Starting a thread, which fails while the process is at its limit of tasks or of memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache


def start_thread(target: Callable[[], object], name: str) -> threading.Thread | None:
    """A daemon thread, or `None` if the system has none to give now."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        _warn_once()
        return None
    return thread


@cache
def _warn_once() -> None:
    import structlog

    structlog.get_logger().warning("a thread could not be started; raise the limit on tasks or on memory")
