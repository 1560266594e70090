"""A contract test for backends in other packages."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from exporter.backends import registry
from exporter.config.loader import Config
from exporter.config.schema import Settings
from exporter.daemon.engine import Engine
from exporter.linux.files import Files
from exporter.outputs.exposition import render
from exporter.outputs.prometheus import Exposition

__all__ = ["check_backend"]


def check_backend(name: str, root: str | os.PathLike[str], **options: Any) -> str:
    """Runs an installed backend over a tree, as the daemon would, and returns the exposition.

    Raises `AssertionError` unless it finds a device, reads each without a problem, and gives values.
    """
    specs = registry.installed()
    if name not in specs:
        raise AssertionError(f"no entry point {name!r} in the group {registry.GROUP}")
    config = Config(Settings(), (replace(specs[name], options=options),))
    with closing(Engine(config, Files(root))) as engine:
        snapshot = engine.once()
    problems = [p for backend in snapshot.sources for p in backend.problems]
    problems += (p for view in snapshot.devices for p in view.problems)
    faults = [f"{problem.place}: {problem.message}" for problem in problems]
    faults += (f"{view.device.id} gave no value" for view in snapshot.devices if not view.values)
    if faults or not snapshot.devices:
        raise AssertionError("; ".join(faults) or "the backend found no device")
    return render(Exposition(config.settings).encode(snapshot), openmetrics=False).decode()
