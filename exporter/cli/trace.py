"""`trace`: the same readings as /metrics, at a faster tick, as a Perfetto trace."""

from __future__ import annotations

import argparse
import signal
import sys
import time

from exporter.cli.setup import running
from exporter.config import document
from exporter.config.schema import Poll
from exporter.errors import UserError
from exporter.model.problems import describe
from exporter.outputs.reports import NO_DEVICES
from exporter.outputs.trace import TraceWriter
from exporter.polling.bell import Bell
from exporter.text import printable


def run(arguments: argparse.Namespace) -> int:
    duration: float = document.convert(arguments.duration, document.Seconds, "--duration")
    poll: Poll = document.convert({"interval": arguments.interval}, Poll, "--interval")
    if duration < poll.interval:
        raise UserError(f"--duration: {duration:g}s is shorter than one interval")
    setattr(arguments, "poll.interval", arguments.interval)
    # Stopping between two packets is what keeps the file valid.
    stop = Bell()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.ring())
    with running(arguments) as (machine, engine):
        snapshot = engine.step(patient=True)
        if not snapshot.devices:
            raise UserError(NO_DEVICES)
        began, polls = time.monotonic(), 1
        try:
            with open(arguments.output, "wb") as file:
                writer = TraceWriter(file, snapshot, machine.config.settings.metrics)
                writer.add(snapshot)
                print(f"Recording for {duration:g}s; Ctrl-C stops early.", file=sys.stderr)
                while (elapsed := time.monotonic() - began) < duration:
                    if stop.wait(poll.interval - elapsed % poll.interval):
                        break
                    writer.add(engine.step())
                    polls += 1
        except OSError as error:
            raise UserError(f"cannot write {arguments.output}: {describe(error)}") from None
    print(f"Wrote {printable(arguments.output)}: {polls} polls. Open it at https://ui.perfetto.dev.")
    return 0
