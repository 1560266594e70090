"""One Slurm job's records, straight from its nodes' daemons, as a ledger that lasts for one report."""

from __future__ import annotations

import argparse
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from exporter.commands.shared import client, fetching, hosts
from exporter.ledger import file
from exporter.ledger.sources import Sources
from exporter.ledger.writer import Writer
from exporter.util.errors import UserError

# For each node's answer. `--timeout` is meant for Prometheus, whose queries may take minutes.
LONGEST_SECONDS = 15


@contextmanager
def as_ledger(arguments: argparse.Namespace, job: str) -> Iterator[sqlite3.Connection]:
    if not re.fullmatch(r"[0-9]{1,19}", job):
        raise UserError("--nodes goes with --job and a Slurm job's own number")
    token = fetching.token(arguments, "--nodes needs")
    if not (nodes := hosts.exporters(hosts.names(arguments.nodes), hosts.scheme(arguments))):
        raise UserError("--nodes: no host is named")
    seconds = min(client.duration(arguments.timeout, "--timeout"), LONGEST_SECONDS)
    access = fetching.Access(token, client.tls_context(arguments), seconds)
    with file.temporary() as database:
        writer, errors = Writer(database), []
        sources = Sources(database, writer)
        with writer.transaction():
            for answer in (one for batch in fetching.pages(nodes, access, {}, job) for one in batch):
                if answer.page:
                    sources.add(answer.exporter.url, answer.page, answer.time)
                else:
                    sources.failed(answer.exporter.url, answer.error, answer.time)
                    errors.append(f"{answer.exporter.name}: {answer.error}")
        if len(errors) == len(nodes):
            raise UserError(f"--nodes: none of them answered; {errors[0]}")
        yield database


def gaps(database: sqlite3.Connection) -> Iterator[str]:
    """Slurm names only the nodes of a job's last run."""
    if database.execute("SELECT 1 FROM holders WHERE requeued").fetchone():
        yield "It was requeued. What it did on other nodes before that is left out."
