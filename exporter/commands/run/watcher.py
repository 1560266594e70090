"""Polls the command's devices until it ends, and then writes the summary. It runs in a process of its own."""

from __future__ import annotations

import argparse
import os
import select
import socket
import time
from contextlib import closing, suppress

from msgspec.structs import replace

from exporter.commands.run import choice, summary
from exporter.commands.run.holder import CommandStage
from exporter.commands.shared import output
from exporter.commands.shared.setup import machine
from exporter.commands.shared.usage import forms, page
from exporter.commands.shared.usage.model import Report
from exporter.config.document import Seconds
from exporter.config.loader import Config
from exporter.config.schema import Filter, Sidecar, Work, Workloads
from exporter.daemon.engine import Engine
from exporter.model import slow_readings
from exporter.util.errors import UserError
from exporter.util.threads import start_thread
from exporter.util.timing import Wakeup

INTERVAL = "1s"
FORMS = {"text": forms.as_text, "json": forms.as_json, "html": page.as_html}


def watch(arguments: argparse.Namespace, channel: socket.socket, errors: int) -> None:
    """`channel` gives the command's process id and then its exit status. `errors` is the user's standard error."""
    vars(arguments).setdefault("poll.interval", INTERVAL)
    try:
        lines = _lines(arguments, _follow(arguments, channel))
    except UserError as error:
        lines = f"accel-exporter: {error}\n"
    with suppress(OSError), open(errors, "wb") as file:
        file.write(lines.encode(errors="replace"))
    channel.sendall(b"d", socket.MSG_NOSIGNAL)


def _follow(arguments: argparse.Namespace, channel: socket.socket) -> Report:
    node = machine(arguments)
    config = _for_a_command(node.config)
    with closing(Engine(config, node.root, simulated=node.simulated)) as engine:
        snapshot = engine.poll(wait_for_all=True)
        chosen = choice.choose(snapshot, node.root, os.environ)
        wanted = {place.device for place in (*chosen.places, *chosen.possible)}
        others = Filter(
            exclude=tuple(view.device.id for view in snapshot.devices if view.device.key not in wanted)
        )
        engine.configure(replace(config, settings=replace(config.settings, devices=others)))
        stage, record = CommandStage(node.root, chosen), summary.Record(snapshot)
        engine.stages.insert(0, stage)
        # The accounts begin here. What has a device now is somebody else's.
        engine.poll(wait_for_all=True)
        channel.sendall(b"r", socket.MSG_NOSIGNAL)
        stage.pid, began, ended = str(_number(channel)), time.time(), Wakeup()

        def wait_for_its_end() -> None:
            select.select([channel], [], [])
            ended.set()

        start_thread(wait_for_its_end, "end")
        while not engine.sleep(config.settings.poll.interval if wanted else 3600, ended):
            record.add(engine.poll())
        status, end = _number(channel), time.time()
        # A fault of the last moment is what the command may have ended of.
        slow_readings.fresh_looks += 1
        record.add(engine.poll())
        return record.report(arguments.command, (began, end), status, chosen, stage)


def _number(channel: socket.socket) -> int:
    return int(channel.recv(9, socket.MSG_WAITALL))


def _for_a_command(config: Config) -> Config:
    """No scheduler is asked, and the machine's own figures are not read."""
    workloads = Workloads(kubelet=False, slurm=False, linger=Seconds(1e9))
    settings = replace(config.settings, workloads=workloads, sidecar=Sidecar(), work=Work())
    settings = replace(settings, health=replace(settings.health, expect=None, network=False))
    return replace(
        config, settings=settings, backends=tuple(spec for spec in config.backends if spec.name != "host")
    )


def _lines(arguments: argparse.Namespace, report: Report) -> str:
    """What goes to standard error."""
    form = arguments.format or output.format_of(arguments.output or "", FORMS)
    if arguments.output is None:
        return summary.as_text(report) if form == "text" else FORMS[form](report, 0)
    try:
        output.write(arguments.output, FORMS[form](report, 0).encode(errors="replace"))
    except UserError as error:
        return f"{summary.as_text(report)}accel-exporter: {error}\n"
    return summary.as_text(report)
