"""`completion`: prints a script with which a shell completes the commands and their flags."""

from __future__ import annotations

import argparse
import importlib
from contextlib import suppress

import shtab

from exporter.commands.shared import flags, output
from exporter.commands.shared.listing import COMMANDS
from exporter.config.flags import FLAGS

PATHS = {"FILE": shtab.FILE, "DIRECTORY": shtab.DIRECTORY, "ROOTFS": shtab.DIRECTORY}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS, type=str.lower)


def run(arguments: argparse.Namespace) -> int:
    whole = argparse.ArgumentParser(prog="accel-exporter")
    flags.add_settings(whole, *FLAGS)
    commands, parsers = whole.add_subparsers(), [whole]
    for name, (module, purpose) in COMMANDS.items():
        parsers.append(commands.add_parser(name, help=purpose, description=purpose))
        # A command whose extra is not installed is completed without its flags.
        with suppress(ModuleNotFoundError):
            importlib.import_module(f"exporter.commands.{module}").add_flags(parsers[-1])
    for action in (action for parser in parsers for action in parser._actions):
        if kind := PATHS.get(str(action.metavar)):
            vars(action)["complete"] = kind
    output.say(shtab.complete(whole, arguments.shell))
    return 0
