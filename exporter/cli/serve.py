"""The command without a name: serve until told to stop."""

from __future__ import annotations

import argparse
import asyncio
import gc
import signal

from exporter.cli.setup import running
from exporter.daemon import Daemon

PORT = 9455


def run(arguments: argparse.Namespace) -> int:
    # A reload asked for during the start has nothing to do, and must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with running(arguments) as (machine, engine):
        default = f"127.0.0.1:{PORT}" if machine.simulated else f":{PORT}"
        # What was imported lives for ever; walking it at each full collection would show in scrapes.
        gc.freeze()
        asyncio.run(
            Daemon(machine.config, engine, machine.load).serve(
                machine.config.settings.web.listen_address or default
            )
        )
    return 0
