"""Every built-in metric family: the common ones, and each vendor's own. Plug-ins know this as `exporter.metrics`."""

from __future__ import annotations

import importlib
import pkgutil
from importlib.util import find_spec
from types import ModuleType

from exporter import backends
from exporter.model import catalogue
from exporter.model.metric import BY_NAME, Metric


def of_vendors() -> dict[str, ModuleType]:
    """Imports the `families.py` of each vendor's folder that has one."""
    folders = (found.name for found in pkgutil.iter_modules(backends.__path__) if found.ispkg)
    modules = {vendor: f"{backends.__name__}.{vendor}.families" for vendor in folders}
    return {vendor: importlib.import_module(name) for vendor, name in modules.items() if find_spec(name)}


def published() -> list[Metric]:
    """The common families, and then each vendor's, in an order that does not depend on what was imported first."""
    members = (value for module in (catalogue, *of_vendors().values()) for value in vars(module).values())
    ordered = dict.fromkeys((*(value for value in members if isinstance(value, Metric)), *BY_NAME.values()))
    return [metric for metric in ordered if metric.section]


def constants() -> dict[str, Metric]:
    """By the name of the constant."""
    members = (pair for module in (catalogue, *of_vendors().values()) for pair in vars(module).items())
    return {name: value for name, value in members if isinstance(value, Metric) and name.isupper()}


def __getattr__(name: str) -> Metric:
    """Gives a constant, such as `UTILIZATION`. The vendors are imported only for one that is not common."""
    found: Metric | None = (vars(catalogue).get(name) or constants().get(name)) if name.isupper() else None
    if found is None:
        raise AttributeError(f"there is no metric constant {name!r}")
    globals()[name] = found
    return found
