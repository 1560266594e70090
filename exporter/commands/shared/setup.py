"""What every command that reads devices sets up: settings, logs, the root, and an engine."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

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

if TYPE_CHECKING:
    from exporter.daemon.state.keeper import StateKeeper

SYSTEM_STATE = "/var/lib/accel-exporter"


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


def state_directory(node: Machine, *, for_daemon: bool = False) -> str | None:
    """A command looks in the system's folder first, since a daemon that runs as a service keeps its state there."""
    settings = node.config.settings
    if named := settings.state.directory or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]:
        return named
    if node.simulated or settings.path.rootfs != "/":
        return None
    if os.geteuid() == 0 or (os.path.lexists(SYSTEM_STATE) and not for_daemon):
        return SYSTEM_STATE
    return os.path.join(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "accel-exporter"
    )


def state_keeper(node: Machine, *, for_daemon: bool = False) -> StateKeeper | None:
    if (path := state_directory(node, for_daemon=for_daemon)) is None:
        return None
    from exporter.daemon.state.keeper import StateKeeper

    return StateKeeper(path, node.root, writes=for_daemon)


@contextmanager
def running(arguments: argparse.Namespace, *, daemon: bool = False) -> Iterator[tuple[Machine, Engine]]:
    node = machine(arguments)
    state = state_keeper(node, for_daemon=daemon)
    engine = Engine(node.config, node.root, simulated=node.simulated, totals_from_zero=daemon, state=state)
    with closing(engine):
        yield node, engine
