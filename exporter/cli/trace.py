"""`trace`: the same readings as /metrics, at a faster tick, as a Perfetto trace."""

from __future__ import annotations

import argparse
import time

from exporter.cli import output, signals
from exporter.cli.setup import running
from exporter.config import document
from exporter.config.schema import Poll
from exporter.errors import UserError
from exporter.outputs.reports import NO_DEVICES
from exporter.outputs.trace import TraceWriter
from exporter.timing import Wakeup


def run(arguments: argparse.Namespace) -> int:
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
            signals.choose(stop.set)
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
