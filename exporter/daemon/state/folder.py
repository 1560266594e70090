"""The state folder: an SQLite file with one row of JSON for each part, a lock, requests to clear, and the maintenance."""

from __future__ import annotations

import fcntl
import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from exporter.model.maintenance import Maintenance
from exporter.model.state import MachineRecord, StoredState

VERSION = 1
FILE = "state.db"
REQUEST = "clear@"
# An empty file that says that a write failed. Its name goes on with `@` and the boot's id; release 0.3.0 gave none.
BEHIND = "behind"
MAINTENANCE = "maintenance.json"
KEPT_DAMAGED = 3
# A reader or a writer holds SQLite's lock for a moment only.
BUSY_SECONDS = 1


class Damaged(Exception):
    pass


class TooNew(Exception):
    pass


class Request(NamedTuple):
    """A run of `health --clear`, and its time on the wall clock."""

    name: str
    time: float


class StateFolder:
    """Any method may block, or raise `OSError` or `sqlite3.Error`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = os.path.join(path, FILE)
        self._markers: set[str] = set()
        self._checksums: dict[str, int] = {}
        self._lock: int | None = None
        self._writer: sqlite3.Connection | None = None

    def lock(self) -> bool:
        """Makes the folder, and takes it for this process. False if another daemon has it."""
        if self._lock is None:
            os.makedirs(self.path, 0o700, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def exists(self) -> bool:
        try:
            os.stat(self._file)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def read(self) -> StoredState:
        if not self.exists():
            return StoredState()
        try:
            # Not read-only, so that SQLite can undo a write that was cut off.
            with closing(self._connect(self._file)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise TooNew(f"{FILE} has version {version}, and this release reads {VERSION}")
                rows = dict(database.execute("SELECT name, CAST(json AS BLOB) FROM parts"))
            stored = msgspec.convert(
                {name: msgspec.json.decode(text) for name, text in rows.items()}, StoredState
            )
        except sqlite3.OperationalError as error:
            if not str(error).startswith(("no such", "Could not decode", "unsupported file format")):
                raise
            raise Damaged(error) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
            raise Damaged(error) from None
        return self._verified(stored, rows)

    def _verified(self, stored: StoredState, rows: dict[str, bytes]) -> StoredState:
        """SQLite does not notice a changed byte or a missing row. Release 0.3.0 wrote no checksums."""
        if stored.machine is None:
            raise Damaged("it does not say which machine it is from")
        machine = replace(stored.machine, checksums={})
        found = {
            name: zlib.crc32(text)
            for name, text in (rows | {"machine": msgspec.json.encode(machine)}).items()
        }
        if wrong := [
            name for name, checksum in stored.machine.checksums.items() if found.get(name) != checksum
        ]:
            raise Damaged(f"its part {wrong[0]!r:.20} is not what was written")
        self._checksums = found
        return replace(stored, machine=machine)

    def write(self, parts: Mapping[str, object], machine: MachineRecord) -> None:
        """All of the parts, or none. After a failure, the next write must have every part."""
        rows = {name: msgspec.json.encode(part) for name, part in {**parts, "machine": machine}.items()}
        checksums = self._checksums | {name: zlib.crc32(text) for name, text in rows.items()}
        rows["machine"] = msgspec.json.encode(replace(machine, checksums=checksums))
        try:
            if self.exists():
                self._writer = self._writer or self._connect(self._file)
                _replace_rows(self._writer, rows)
            elif self._writer or not parts.keys() >= checksums.keys() - {"machine"}:
                raise FileNotFoundError(f"{FILE} was removed")
            else:
                self._create(rows)
        except BaseException:
            self._disconnect()
            self._checksums = {}
            # An empty file can be made on a full disk.
            with (
                suppress(OSError),
                open(os.path.join(self.path, name := f"{BEHIND}@{quote(machine.boot_id, '')}"), "w"),
            ):
                self._markers.add(name)
            raise
        self._checksums = checksums
        while self._markers:
            with suppress(FileNotFoundError):
                os.remove(os.path.join(self.path, self._markers.pop()))

    def failed_writes(self) -> set[str]:
        """The boots in which a daemon's last write failed; "" where that is not known."""
        self._markers = {name for name in self._names() if name.partition("@")[0] == BEHIND}
        return {unquote(name.partition("@")[2]) for name in self._markers}

    def is_read_only(self) -> bool:
        return self.exists() and not (os.access(self.path, os.W_OK) and os.access(self._file, os.W_OK))

    def maintenance(self) -> Maintenance | None:
        """Raises `Damaged` for a file that is not what `set_maintenance` wrote."""
        try:
            with open(os.path.join(self.path, MAINTENANCE), "rb") as file:
                return msgspec.json.decode(file.read(1 << 16), type=Maintenance)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Damaged(error) from None

    def set_maintenance(self, maintenance: Maintenance) -> None:
        """It is on the disk when this returns, since a reboot may follow. The daemon can read it whoever wrote it."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        handle, draft = tempfile.mkstemp(prefix=f".{MAINTENANCE}.", dir=self.path)
        try:
            with open(handle, "wb") as file:
                os.fchmod(handle, 0o644)
                file.write(msgspec.json.encode(maintenance))
            self._put_in_place(draft, MAINTENANCE)
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)

    def set_aside(self, file: str = FILE) -> str:
        """Keeps a damaged file under another name, which it returns."""
        self._disconnect()
        self._checksums = {}
        name, path = f"{file}.damaged-{time.time_ns()}", os.path.join(self.path, file)
        os.rename(path, os.path.join(self.path, name))
        with suppress(FileNotFoundError):
            os.rename(f"{path}-journal", os.path.join(self.path, f"{name}-journal"))
        kept = sorted(
            one for one in os.listdir(self.path) if one.startswith(f"{file}.damaged-") and one[-1].isdigit()
        )
        for old in kept[:-KEPT_DAMAGED]:
            for each in (old, f"{old}-journal"):
                with suppress(FileNotFoundError):
                    os.remove(os.path.join(self.path, each))
        return name

    def request(self, name: str) -> None:
        """An empty file, which the daemon can remove whoever made it."""
        with open(self._request_file(name), "w"):
            pass

    def requests(self) -> set[Request]:
        found = set()
        for file in self._names():
            if file.startswith(REQUEST):
                with suppress(FileNotFoundError):
                    status = os.stat(os.path.join(self.path, file))
                    found.add(Request(unquote(file.removeprefix(REQUEST)), status.st_mtime))
        return found

    def done(self, request: Request) -> None:
        file = self._request_file(request.name)
        with suppress(FileNotFoundError):
            if os.stat(file).st_mtime == request.time:
                os.remove(file)

    def close(self) -> None:
        self._disconnect()
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _request_file(self, name: str) -> str:
        return os.path.join(self.path, REQUEST + quote(name, safe=":"))

    def _names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self.path)
        return []

    def _connect(self, file: str) -> sqlite3.Connection:
        uri = f"file:{quote(os.path.abspath(file))}?mode=rw"
        database = sqlite3.connect(uri, timeout=BUSY_SECONDS, uri=True, check_same_thread=False)
        try:
            database.execute("PRAGMA cache_size = 16")
        except BaseException:
            database.close()
            raise
        return database

    def _create(self, rows: dict[str, bytes]) -> None:
        """The file appears whole, so that one which is empty is known to be damaged."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        draft = f"{self._file}.new"
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        with closing(self._connect(draft)) as database:
            database.executescript(
                "PRAGMA journal_mode = OFF; CREATE TABLE parts (name TEXT PRIMARY KEY, json TEXT);"
                f"PRAGMA user_version = {VERSION}"
            )
            _replace_rows(database, rows)
        with suppress(FileNotFoundError):
            os.remove(f"{self._file}-journal")
        self._put_in_place(draft, FILE)

    def _put_in_place(self, draft: str, name: str) -> None:
        _sync(draft)
        os.replace(draft, os.path.join(self.path, name))
        _sync(self.path)

    def _disconnect(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


def _replace_rows(database: sqlite3.Connection, rows: dict[str, bytes]) -> None:
    with database:
        database.executemany(
            "REPLACE INTO parts VALUES (?, ?)", [(name, text.decode()) for name, text in rows.items()]
        )


def _sync(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
