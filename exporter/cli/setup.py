"""What every command that reads devices sets up: settings, logs, the root, and an engine."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from exporter import logs
from exporter.config import loader
from exporter.config.loader import Config
from exporter.config.schema import Work
from exporter.engine import Engine
from exporter.errors import UserError
from exporter.linux.files import Files


class Machine(NamedTuple):
    """The real or simulated node, and how to load its configuration."""

    root: Files
    config: Config
    load: Callable[[], Config]
    simulated: bool


@contextmanager
def machine(arguments: argparse.Namespace) -> Iterator[Machine]:
    flags = vars(arguments)
    config = loader.load(flags)
    logs.configure(config.settings.log.level, config.settings.log.format)
    if not flags.get("demo"):
        yield Machine(Files(config.settings.path.rootfs), config, lambda: loader.load(flags), simulated=False)
        return
    if config.settings.path.rootfs != "/":
        raise UserError("--demo brings its own root; leave out path.rootfs")
    from exporter.demo.node import simulate

    with simulate() as (root, meters):

        def load() -> Config:
            config = loader.load(flags)
            work = Work(config.settings.work.directory or meters)
            return replace(config, settings=replace(config.settings, work=work))

        structlog.get_logger().warning("demo: every device and reading is simulated")
        yield Machine(root, load(), load, simulated=True)


@contextmanager
def running(arguments: argparse.Namespace) -> Iterator[tuple[Machine, Engine]]:
    with ExitStack() as stack:
        node = stack.enter_context(machine(arguments))
        yield node, stack.enter_context(closing(Engine(node.config, node.root, simulated=node.simulated)))
