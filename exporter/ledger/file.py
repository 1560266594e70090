"""The ledger's tables, version 1, and opening its file.

Any change but a new table or column needs a new version and a migration.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote

import msgspec

from exporter.model.usage_record import Figures
from exporter.util.errors import UserError, describe

VERSION = 1
# "ACLG", which tells a ledger from another program's SQLite file.
APPLICATION_ID = 0x41434C47
DAY = 86400
# A `collect` or a report that has the file is waited for this long.
BUSY_SECONDS = 600

VERDICTS = (
    "idle",
    "stalled",
    "throttled",
    "compute",
    "memory",
    "transfer",
    "saturated",
    "communication",
    "underfed",
    "unknown",
)
# The figures of a record that have a column, by its name. The others are in `other_figures`, as JSON.
FIGURES = {
    name: name
    for name in (
        "held_seconds", "busy_seconds", "idle_seconds", "energy_joules", "unmetered_seconds", "delivered_seconds",
        "core_cycles", "memory_cycles", "link_errors",
    )
} | {f"verdict_{kind}": f"verdict:{kind}" for kind in VERDICTS}  # fmt: skip
# What `days` adds up, and how each is made of one record.
SUMS = {name: name for name in FIGURES} | {
    "device_seconds": "share * seconds",
    "delivering_seconds": "CASE WHEN delivered_seconds NOTNULL THEN held_seconds END",
    "no_activity_seconds": "CASE WHEN busy_seconds ISNULL THEN held_seconds END",
    "no_energy_seconds": "CASE WHEN energy_joules ISNULL THEN held_seconds END",
}
HOLDER_LABELS = (
    "namespace", "pod", "slurm_job", "pbs_job", "lsf_job", "user", "account", "slurm_partition", "unit", "container", "process",
)  # fmt: skip

_SCHEMA = f"""
CREATE TABLE nodes (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, cluster TEXT NOT NULL, simulated INTEGER NOT NULL,
    labels TEXT NOT NULL DEFAULT '{{}}', UNIQUE (name, cluster, simulated));
CREATE TABLE boots (boot TEXT PRIMARY KEY, node INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE sources (
    id INTEGER PRIMARY KEY, address TEXT NOT NULL, name TEXT NOT NULL, folder TEXT NOT NULL, cursor TEXT NOT NULL DEFAULT '',
    reached REAL, interval REAL, clock_ahead REAL, failing_since REAL, error TEXT, unlisted_since REAL, UNIQUE (name, folder));
CREATE INDEX sources_by_address ON sources (address);
CREATE TABLE devices (
    id INTEGER PRIMARY KEY, node INTEGER NOT NULL, vendor TEXT NOT NULL, device TEXT NOT NULL, first REAL, last REAL,
    source INTEGER, UNIQUE (node, vendor, device));
CREATE INDEX devices_by_source ON devices (source);
CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, memory_bytes REAL);
CREATE TABLE holders (
    id INTEGER PRIMARY KEY, cluster TEXT NOT NULL, {", ".join(f"{name} TEXT NOT NULL" for name in HOLDER_LABELS)},
    has_row INTEGER NOT NULL, job_name TEXT NOT NULL DEFAULT '', array_job TEXT NOT NULL DEFAULT '',
    array_task TEXT NOT NULL DEFAULT '', first REAL NOT NULL, last REAL NOT NULL,
    requeued INTEGER NOT NULL DEFAULT 0, job_end REAL);
CREATE INDEX holders_by_name ON holders (slurm_job, namespace, pod, pbs_job, lsf_job, user, container);
CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, start REAL NOT NULL, seconds REAL NOT NULL, share REAL NOT NULL, kind TEXT NOT NULL,
    open INTEGER NOT NULL, holder INTEGER NOT NULL, container TEXT NOT NULL, node INTEGER NOT NULL, device INTEGER NOT NULL,
    partition TEXT NOT NULL, gpu_id TEXT NOT NULL, model INTEGER NOT NULL,
    stream INTEGER NOT NULL, uptime REAL NOT NULL, cut_from REAL,
    {", ".join(f"{name} REAL" for name in FIGURES)}, peak_memory_bytes REAL, other_figures TEXT, activity TEXT);
CREATE INDEX records_by_stream ON records (stream, uptime);
CREATE INDEX records_by_start ON records (start);
CREATE INDEX records_by_holder ON records (holder) WHERE holder > 0;
CREATE INDEX open_records ON records (device) WHERE open;
CREATE TABLE days (
    day INTEGER NOT NULL, holder INTEGER NOT NULL, node INTEGER NOT NULL, model INTEGER NOT NULL, kind TEXT NOT NULL,
    {", ".join(f"{name} REAL" for name in SUMS)}, peak_memory_bytes REAL, other_figures TEXT,
    PRIMARY KEY (day, holder, node, model, kind)) WITHOUT ROWID;
CREATE TABLE pod_facts (
    holder INTEGER NOT NULL, day INTEGER NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (holder, day, name)) WITHOUT ROWID;
CREATE VIEW usage AS SELECT
    r.start, r.start + r.seconds AS "end", r.seconds, r.share, r.share * r.seconds AS device_seconds, r.kind, r.open,
    n.name AS node, coalesce(nullif(h.cluster, ''), n.cluster) AS cluster, n.simulated,
    d.vendor, d.device, r.partition, r.gpu_id, m.name AS model, nullif(r.holder, 0) AS holder,
    {", ".join("r.container" if name == "container" else f"h.{name}" for name in HOLDER_LABELS)},
    h.job_name, h.array_job, h.array_task,
    (SELECT value FROM pod_facts WHERE holder = r.holder AND day = CAST(r.start / {DAY} AS INTEGER) AND name = 'owner') AS owner,
    {", ".join(f"r.{name}" for name in FIGURES)}, r.peak_memory_bytes, r.other_figures
FROM records r CROSS JOIN nodes n ON n.id = r.node CROSS JOIN devices d ON d.id = r.device CROSS JOIN models m ON m.id = r.model
    LEFT JOIN holders h ON h.id = r.holder;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION}
"""


@contextmanager
def opened(path: str, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Any trouble with the file is a `UserError`. Transactions are the caller's to begin."""
    try:
        # Only its owner may read a new one, since it has everybody's jobs.
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | (os.O_CREAT if create else 0), 0o600))
    except OSError as error:
        raise UserError(f"--ledger: {path}: {describe(error)}") from None
    try:
        with _connected(f"file:{quote(os.path.abspath(path))}?mode=rw", create=create) as database:
            yield database
    except sqlite3.Error as error:
        raise UserError(f"--ledger: {path}: {error}") from None


@contextmanager
def temporary() -> Iterator[sqlite3.Connection]:
    """An empty ledger, which SQLite keeps in memory and in a file that it has already removed."""
    try:
        with _connected("", create=True) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(f"the records cannot be added up in the temporary folder: {error}") from None


def sum_of_figures(texts: str | None) -> Figures:
    """`texts` are pairs of a factor and the JSON of `other_figures`, with commas between."""
    total: Figures = {}
    for factor, figures in _PAIRS.decode(f"[{texts or ''}]"):
        for name, value in figures.items():
            total[name] = total.get(name, 0) + factor * value
    return total


_PAIRS = msgspec.json.Decoder(list[tuple[float, Figures]])


@contextmanager
def _connected(uri: str, *, create: bool) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)) as database:
        database.create_function("sum_of_figures", 1, _sum_as_json)
        database.execute("BEGIN IMMEDIATE" if create else "BEGIN")
        application, version, tables = database.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) FROM "
            "pragma_application_id, pragma_user_version"
        ).fetchone()
        if create and not tables:
            for statement in _SCHEMA.split(";"):
                database.execute(statement)
        elif application != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not a ledger that accel-exporter collect has written")
        elif version > VERSION:
            raise sqlite3.DatabaseError(f"it has version {version}, and this release reads {VERSION}")
        database.execute("COMMIT")
        database.execute("PRAGMA cache_size = -65536")
        yield database


def _sum_as_json(texts: str | None) -> str | None:
    return msgspec.json.encode(sum_of_figures(texts)).decode() if texts else None
