"""The host's CPU time and memory, from psutil."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from exporter.linux.files import Files
from exporter.linux.recording import RecordingFiles

# psutil has one setting for where /proc is, and a process may read several roots.
_lock = threading.Lock()
# It warns of each line that /proc/meminfo lacks, as under some sandboxes, and those lines are not used here.
warnings.filterwarnings("ignore", ".* memory stats couldn't be determined", RuntimeWarning)


def cpu_seconds(root: Files) -> dict[str, float]:
    """Of all cores together, by mode."""
    times = _ask(root, "stat", lambda psutil: psutil.cpu_times())
    return dict(times._asdict()) if times else {}


def memory(root: Files) -> tuple[int | None, int | None]:
    """The total and the available bytes."""
    found = _ask(root, "meminfo", lambda psutil: psutil.virtual_memory())
    return (found.total, found.available) if found else (None, None)


def own_process() -> Any:
    """This process, as a `psutil.Process`. It is looked for in the real /proc, whatever the root."""
    with _proc_at("/proc") as psutil:
        return psutil.Process()


@contextmanager
def _proc_at(path: str) -> Iterator[Any]:
    # A child process needs psutil only for a device that shares the host's memory.
    import psutil

    with _lock:
        usual, psutil.PROCFS_PATH = psutil.PROCFS_PATH, path
        try:
            yield psutil
        finally:
            psutil.PROCFS_PATH = usual


def _ask(root: Files, file: str, question: Callable[[Any], Any]) -> Any:
    if isinstance(root, RecordingFiles):
        root.read(f"proc/{file}")
    with _proc_at(f"{root.path}proc") as psutil:
        try:
            return question(psutil)
        except OSError:
            # `Files` decides whether the failure is worth a report.
            root.read(f"proc/{file}")
        except (LookupError, TypeError, ValueError, OverflowError):
            root.garbled(f"proc/{file}")
    return None
