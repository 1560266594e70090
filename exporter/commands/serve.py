"""The command without a name: serve until told to stop."""

from __future__ import annotations

import argparse
import asyncio
import ctypes
import gc
import signal
import socket

from exporter.commands.shared import signals
from exporter.commands.shared.setup import running
from exporter.config.flags import PORT
from exporter.daemon.service import Daemon

M_ARENA_MAX = -8


def run(arguments: argparse.Namespace) -> int:
    # glibc gives each thread a heap of its own. Those take 3 MiB here, and grow as threads come and go.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 1)
    # The file may have changed after it was read, so a reload that is asked for during the start is kept.
    early_reloads: list[bool] = []
    signals.set_handlers(lambda: signals.exit_now(0), lambda: early_reloads.append(True))
    with running(arguments, daemon=True) as (machine, engine):
        default = f"127.0.0.1:{PORT}" if machine.simulated else f":{PORT}"
        daemon = Daemon(machine.config, engine, machine.load)
        # What was imported lives for ever; walking it at each full collection would show in scrapes.
        gc.freeze()
        signals.set_handlers(daemon.stop, daemon.ask_for_reload)
        if early_reloads:
            daemon.ask_for_reload()
        asyncio.run(_serve(daemon, machine.config.settings.web.listen_address or default))
    return 0


async def _serve(daemon: Daemon, address: str) -> None:
    # A signal may go to any thread. This wakes the main one, in which the handlers run.
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        asyncio.get_running_loop().add_reader(ours, ours.recv, 100)
        signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
        try:
            await daemon.serve(address)
        finally:
            signal.set_wakeup_fd(-1)
            asyncio.get_running_loop().remove_reader(ours)
