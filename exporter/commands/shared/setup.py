"""What every command that reads devices sets up: settings, logs, the root, and an engine."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from exporter.commands.shared import signals
from exporter.config import loader
from exporter.config.loader import Config
from exporter.config.schema import Work
from exporter.daemon.engine import Engine
from exporter.linux import recording
from exporter.linux.files import Files
from exporter.util import logs
from exporter.util.errors import UserError


class Machine(NamedTuple):
    """The real or simulated node, and how to load its configuration."""

    root: Files
    config: Config
    load: Callable[[], Config]
    simulated: bool


def machine(arguments: argparse.Namespace) -> Machine:
    flags = vars(arguments)
    config = loader.load(flags)
    logs.configure(config.settings.log.level, config.settings.log.format)
    if not flags.get("demo"):
        recording.check_version(Files(config.settings.path.rootfs))
        return Machine(
            Files(config.settings.path.rootfs), config, lambda: loader.load(flags), simulated=False
        )
    if config.settings.path.rootfs != "/":
        raise UserError("--demo brings its own root; leave out path.rootfs")
    from exporter.demo.node import PROFILERS, simulate

    with signals.held():
        root, meters = signals.cleanups.enter_context(simulate())

    def load() -> Config:
        config = loader.load(flags)
        work = Work(config.settings.work.directory or meters)
        profilers = tuple(one for one in PROFILERS if one.vendor in {spec.name for spec in config.backends})
        return replace(config, settings=replace(config.settings, work=work), profilers=profilers)

    structlog.get_logger().warning("demo: every device and reading is simulated")
    return Machine(root, load(), load, simulated=True)


@contextmanager
def running(
    arguments: argparse.Namespace, *, totals_from_zero: bool = False
) -> Iterator[tuple[Machine, Engine]]:
    node = machine(arguments)
    engine = Engine(node.config, node.root, simulated=node.simulated, totals_from_zero=totals_from_zero)
    with closing(engine):
        yield node, engine
