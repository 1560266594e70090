"""Finds backends by entry point. The built-in ones are found the same way as any other."""

from __future__ import annotations

import pkgutil
from typing import Any

from msgspec import Struct, convert

from exporter.backends.protocol import Backend
from exporter.linux.files import Files

GROUP = "accel_exporter.backends"


class BackendSpec(Struct, frozen=True):
    """All it takes to make a backend, here or in a child process. Nothing is imported until then."""

    name: str
    target: str
    options: dict[str, Any] = {}

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target)

    def build(self, root: Files) -> Backend:
        factory = self.load()
        options = [convert(self.options, factory.Options)] if hasattr(factory, "Options") else []
        backend: Backend = factory(root, *options)
        return backend


def installed() -> dict[str, BackendSpec]:
    # A child process is told its backend, and is spared this import.
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    return {point.name: BackendSpec(point.name, point.value) for point in points}
