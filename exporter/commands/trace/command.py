"""`trace`: the same readings as /metrics, at a faster tick, as a Perfetto trace."""

from __future__ import annotations

import argparse
import time

from exporter.commands.shared import flags, output, signals
from exporter.commands.shared.reports import NO_DEVICES
from exporter.commands.shared.setup import running
from exporter.config import document
from exporter.config.schema import Poll
from exporter.util.errors import UserError
from exporter.util.timing import Wakeup


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--duration", default="10s", help="how long to record (default 10s)")
    parser.add_argument("--interval", default="50ms", help="time between polls (default 50ms)")
    parser.add_argument("--output", metavar="FILE", default="run.pftrace")
    flags.add_settings(parser, *flags.FOR_READING)


def run(arguments: argparse.Namespace) -> int:
    # This needs the trace extra, which --help does not.
    from exporter.commands.trace.writer import TraceWriter

    duration: float = document.convert(arguments.duration, document.Seconds, "--duration")
    poll: Poll = document.convert({"interval": arguments.interval}, Poll, "--interval")
    if duration < poll.interval:
        raise UserError(f"--duration: {duration:g}s is shorter than one interval")
    setattr(arguments, "poll.interval", arguments.interval)
    with running(arguments) as (machine, engine):
        snapshot = engine.poll(wait_for_all=True)
        if not snapshot.devices:
            raise UserError(NO_DEVICES)
        began, polls = time.monotonic(), 1
        with output.opened(arguments.output) as file:
            # Stopping between two packets is what keeps the file valid.
            stop = Wakeup()
            signals.set_handlers(stop.set)
            writer = TraceWriter(file, snapshot, machine.config.settings.metrics)
            writer.add(snapshot)
            output.tell(f"Recording for {duration:g}s; Ctrl-C stops early.")
            while (elapsed := time.monotonic() - began) < duration:
                if engine.sleep(poll.interval - elapsed % poll.interval, stop):
                    break
                writer.add(engine.poll())
                polls += 1
    output.confirm(arguments.output, f": {polls} polls. Open it at https://ui.perfetto.dev")
    return 0
