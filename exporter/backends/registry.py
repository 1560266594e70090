"""Finds backends by entry point. The built-in ones are found the same way as any other."""

from __future__ import annotations

import pkgutil
from typing import Any

from msgspec import Struct, convert

from exporter.backends.protocol import Backend, HasFacts, HasOptions, has
from exporter.linux.files import Files
from exporter.model.outcome import attempt
from exporter.model.vendor import Vendor

GROUP = "accel_exporter.backends"


class BackendSpec(Struct, frozen=True):
    """All it takes to make a backend, here or in a child process. Nothing is imported until then."""

    name: str
    target: str
    options: dict[str, Any] = {}

    @property
    def is_built_in(self) -> bool:
        return self.target.startswith("exporter.")

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target)

    def profiler(self) -> Profiler | None:
        """None is on by default, so a backend without options is not imported to ask."""
        kind = options_of(self.load()) if self.options else None
        found = kind and getattr(convert(self.options, kind), "profiler", None)
        return found if isinstance(found, Profiler) else None

    def build(self, root: Files) -> Backend:
        factory = self.load()
        kind = options_of(factory)
        backend: Backend = factory(root, convert(self.options, kind)) if kind else factory(root)
        return backend


class Profiler(Struct, frozen=True):
    """What a backend's options give as their `profiler`, for `sources/profiler.py` to run."""

    vendor: str
    backend: BackendSpec
    pause_file: str


def options_of(factory: object) -> Any:
    return factory.Options if has(factory, HasOptions) else None


def facts_of(backend: object) -> Vendor | None:
    return backend.facts if has(backend, HasFacts) and isinstance(backend.facts, Vendor) else None


def installed_facts() -> list[Vendor]:
    """Imports every backend. One that cannot be imported is passed over."""
    factories = (attempt(spec.load).value for spec in installed().values())
    return list({facts.name: facts for facts in map(facts_of, factories) if facts}.values())


def installed() -> dict[str, BackendSpec]:
    # A child process is told its backend, and is spared this import.
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    return {point.name: BackendSpec(point.name, point.value) for point in points}
