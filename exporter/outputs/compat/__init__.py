"""Other exporters' series. Each module here has a table of aliases, and a `Names` class that applies it."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

if TYPE_CHECKING:
    from exporter.backends.registry import BackendSpec
    from exporter.config.loader import Config
    from exporter.config.schema import Settings
    from exporter.model.snapshot import DeviceView
    from exporter.outputs.exposition import Scope


class Names(Protocol):
    vendor: str
    # What the vendor's backend must read besides its usual figures: its option `extras`.
    extras: Sequence[str]
    # What the settings ask for and cannot be given.
    missing: Sequence[str]

    def scopes(self, views: Sequence[DeviceView], host: str) -> Iterator[Scope]: ...


def module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def chosen(settings: Settings) -> Iterable[Names]:
    """A module is imported only when it is asked for."""
    return [module(name).Names(settings) for name in dict.fromkeys(settings.compat)]


def backends_with_extras(config: Config) -> list[BackendSpec]:
    """The configured backends, each told what else it must read for the other exporters' series."""
    extras = {names.vendor: list(names.extras) for names in chosen(config.settings) if names.extras}
    return [
        replace(spec, options=spec.options | {"extras": extras[spec.name]})
        if spec.name in extras and spec.is_built_in
        else spec
        for spec in config.backends
    ]
