"""`once`: one exposition, for a textfile collector or a quick look."""

from __future__ import annotations

import argparse

from exporter.commands.shared import flags, output
from exporter.commands.shared.setup import running
from exporter.outputs.exposition import render
from exporter.outputs.journal import Journal
from exporter.outputs.prometheus import Exposition


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", help="write it to this file, atomically; - is standard output"
    )
    flags.add_settings(parser, *flags.FOR_READING, *flags.FOR_SERIES)


def run(arguments: argparse.Namespace) -> int:
    with running(arguments) as (machine, engine):
        snapshot = engine.once()
    Journal().record(snapshot)
    body = render(Exposition(machine.config.settings).encode(snapshot), openmetrics=False)
    output.write(arguments.output or output.STDOUT, body)
    return 0
