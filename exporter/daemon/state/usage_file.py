"""`usage.db` in the state folder: the closed usage records, in the order in which they were closed."""

from __future__ import annotations

import os
import sqlite3
import time
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from urllib.parse import quote

import msgspec
import structlog
from msgspec.structs import replace

from exporter.daemon.state.folder import BUSY_SECONDS, StateFolder, TooNew
from exporter.model.state import RecordsState
from exporter.model.usage_record import VERSION, Page, UsageRecord
from exporter.usage.identity import number_of

FILE = "usage.db"
KEPT_SECONDS, LARGEST_BYTES = 100 * 86400, 256 << 20
PAGE_RECORDS = 2000
# `age` is how long daemons had been writing the file. A wall clock that jumps ahead would expire every record.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    position INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER UNIQUE NOT NULL, age REAL NOT NULL,
    json TEXT NOT NULL, crc32 INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS folder AS SELECT lower(hex(randomblob(16))) AS id;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_AFTER = """
SELECT position, number, CAST(json AS BLOB), crc32 FROM records
WHERE position > ?1 AND (?3 = '' OR instr(json, '"slurm_job":"' || ?3 || '"'))
ORDER BY position LIMIT ?2"""
_DECODER = msgspec.json.Decoder(UsageRecord)


class UsageFile:
    """Any method may block, or raise `OSError`, `sqlite3.Error` or `TooNew`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, os.path.join(folder, FILE)
        # The file's age at the last write, and the time of that write on the monotonic clock.
        self._written: tuple[float, float] | None = None

    def exists(self) -> bool:
        return os.path.exists(self._file)

    def append(self, records: Iterable[UsageRecord]) -> None:
        """A record that is there already is passed over. The oldest go after 100 days, or at the limit of the file's size."""
        os.close(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600))
        with closing(self._connect()) as database:
            if not _version(database):
                database.executescript(_SCHEMA)
            now = time.monotonic()
            last = database.execute("SELECT age FROM records ORDER BY position DESC LIMIT 1").fetchone()
            age, then = self._written or (last[0] if last else 0, now)
            age += now - then
            texts = ((number_of(one), msgspec.json.encode(one)) for one in records)
            with database:
                database.executemany(
                    "INSERT OR IGNORE INTO records (number, age, json, crc32) VALUES (?, ?, ?, ?)",
                    ((number, age, text.decode(), zlib.crc32(text)) for number, text in texts),
                )
                _drop_oldest(database, age - KEPT_SECONDS)
            self._written = age, now

    def set_aside(self) -> str:
        """Keeps a damaged file under another name, which it returns."""
        return StateFolder(self._folder).set_aside(FILE)

    def page(self, cursor: str, limit: int = PAGE_RECORDS, job: str = "") -> Page:
        """The records after `cursor`, or from the first if this file does not have the record that it names.

        With a `job`, only those of that Slurm job. May raise `Damaged`.
        """
        # A record moves from `state.db` to this file, so that this order misses none.
        latest = StateFolder(self._folder).read().records or RecordsState()
        folder, rows = "", []
        with suppress(FileNotFoundError):
            os.stat(self._file)
            with closing(self._connect()) as database:
                if _version(database):
                    (folder,) = database.execute("SELECT id FROM folder").fetchone()
                    rows = database.execute(_AFTER, (_position(database, cursor), limit + 1, job)).fetchall()
        more, rows = len(rows) > limit, rows[:limit]
        records = [record for _, _, text, checksum in rows if (record := _intact(text, checksum))]
        records += () if more or not limit else (*latest.closed, *latest.open)
        # Of a record that was closed while this was read, the closed one stays.
        by_id = {
            f"{number_of(one):016x}": one
            for one in reversed(records)
            if job in ("", one.holder.get("slurm_job"))
        }
        return Page(
            version=VERSION,
            node=next((one.node for one in latest.open), ""),
            folder=folder,
            time=time.time(),
            records=[replace(one, id=name) for name, one in reversed(by_id.items())],
            cursor=f"{rows[-1][0]}-{rows[-1][1]}" if rows else cursor,
            more=more,
        )

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"file:{quote(os.path.abspath(self._file))}?mode=rw", timeout=BUSY_SECONDS, uri=True
        )


def _intact(text: bytes, checksum: int) -> UsageRecord | None:
    """One that is damaged must not hold up the later ones. A report shows its time as not counted."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError):
        if zlib.crc32(text) == checksum:
            return _DECODER.decode(text)
    structlog.get_logger().error("a usage record is damaged, and is left out", file=FILE)
    return None


def _version(database: sqlite3.Connection) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise TooNew(f"{FILE} has version {version}, and this release reads {VERSION}")
    return version


def _position(database: sqlite3.Connection, cursor: str) -> int:
    """A file that was restored from a copy gives a position to a second record, so that a cursor also has the record's number."""
    position, _, number = cursor.partition("-")
    found = database.execute(
        "SELECT position FROM records WHERE position = ? AND number = ?", (position, number)
    ).fetchone()
    return int(found[0]) if found else 0


def _drop_oldest(database: sqlite3.Connection, before_age: float) -> None:
    database.execute(
        "DELETE FROM records WHERE position < (SELECT position FROM records WHERE age >= ? ORDER BY position LIMIT 1)",
        (before_age,),
    )
    size = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    while database.execute(size).fetchone()[0] > LARGEST_BYTES:
        database.execute(
            "DELETE FROM records WHERE position IN (SELECT position FROM records ORDER BY position LIMIT 1000)"
        )
