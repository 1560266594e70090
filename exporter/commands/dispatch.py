"""Finds the command that was asked for, and turns a user's mistake into one line and a non-zero exit."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys

from exporter import __version__
from exporter.commands.shared import flags, output, signals
from exporter.commands.shared.listing import COMMANDS
from exporter.config.flags import FLAGS
from exporter.util.errors import UserError

# `health` must start quickly, and importing `typing` takes a while.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# The packages that only one command needs, and the extra that installs them.
EXTRAS = {"numpy": "calibrate", "threadpoolctl": "calibrate", "perfetto": "trace", "prompt_toolkit": "top"}
SERVE = "serve"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def _print_message(self, message: str, file: object = None) -> None:
        output.say(message.removesuffix("\n"))


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """The command's module and its arguments. Only that module is imported, so that each command starts quickly."""
    name, words = _split(words)
    if name is None:
        return SERVE, _daemon_parser().parse_args(words)
    module, purpose = COMMANDS[name]
    parser = _Parser(prog=f"accel-exporter {name}", description=purpose, allow_abbrev=False)
    importlib.import_module(f"exporter.commands.{module}").add_flags(parser)
    return module, parser.parse_args(words)


def _split(words: list[str]) -> tuple[str | None, list[str]]:
    """The command's name, and the other words. Settings may stand before the name."""
    place = 0
    while place < len(words) and words[place].startswith("-"):
        if words[place] in ("-h", "--help", "--version"):
            return None, words
        place += 2 if words[place].removeprefix("--") in FLAGS else 1
    if place >= len(words):
        return None, words
    if words[place] in COMMANDS:
        return words[place], words[:place] + words[place + 1 :]
    # The word may be the value of a mistyped flag, and then that flag is the error.
    _daemon_parser().parse_args(words[:place])
    raise UserError(f"there is no command {words[place]!r:.40}; choose from {', '.join(COMMANDS)}")


def _daemon_parser() -> argparse.ArgumentParser:
    commands = "".join(f"\n  {name:<14}{purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = _Parser(
        prog="accel-exporter",
        usage="accel-exporter [COMMAND] [FLAGS]",
        description="A Prometheus exporter for every accelerator in a machine. Without a command, it serves."
        f"\n\ncommands:{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"accel-exporter {__version__}")
    flags.add_settings(parser, *FLAGS)
    return parser


def run() -> int:
    try:
        # A closed standard stream's number would go to the next file that is opened.
        while (number := os.open(os.devnull, os.O_RDWR)) < 3:
            os.set_inheritable(number, True)
        os.close(number)
        module, arguments = _parse(sys.argv[1:])
        command = importlib.import_module(f"exporter.commands.{module}").run
        # The daemon says for itself what each signal means.
        if module != SERVE:
            signals.set_handlers()
        code: int = command(arguments)
        return code
    except UserError as error:
        return _complain(str(error), error.exit_status)
    except ModuleNotFoundError as error:
        extra = EXTRAS.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        packages = " ".join(package for package, needed_by in EXTRAS.items() if needed_by == extra)
        install = f"{sys.executable} -I -m pip install {packages}"
        return _complain(f"this command needs the {extra} extra; to add it, run: {install}")
    except MemoryError:
        return _complain("out of memory", 1)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        signals.ignore()
        signals.cleanups.close()


def _complain(message: str, status: int = 2) -> int:
    # The cause must be the last line, and whole.
    if logs := sys.modules.get("exporter.util.logs"):
        logs.close()
    output.tell(f"accel-exporter: {message}")
    return status
