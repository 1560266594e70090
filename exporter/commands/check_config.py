"""`check-config`: validates a configuration file, and the web configuration that it names."""

from __future__ import annotations

import argparse

from exporter.commands.shared import flags, output
from exporter.config import loader
from exporter.util.errors import UserError
from exporter.util.text import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    flags.add_settings(parser, "web.config.file", demo=False)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.file.strip():
        raise UserError("check-config: the file's name is empty")
    # The file is often checked on another machine than the one whose folders it names.
    config = loader.load({**vars(arguments), "config.file": arguments.file}, {}, check_paths=False)
    if config.settings.web.config_file:
        from exporter.web import web_config

        web_config.load(config.settings.web.config_file)
    names = ", ".join(spec.name for spec in config.backends) or "no backend"
    output.say(f"{printable(arguments.file)}: valid; polls {names} every {config.settings.poll.interval:g}s")
    return 0
