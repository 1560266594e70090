"""Gives each snapshot what was stored, and stores what the stages put into it. No poll waits for a write."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterable

import structlog
from msgspec.structs import asdict, replace

from exporter.daemon.state import machine
from exporter.daemon.state.folder import FILE, MAINTENANCE, Damaged, Request, StateFolder, TooNew
from exporter.daemon.state.usage_file import UsageFile
from exporter.linux.files import Files
from exporter.model.maintenance import Maintenance
from exporter.model.problems import Problem
from exporter.model.snapshot import Snapshot, SourceView, StateView
from exporter.model.state import NODE_NAME, AccountsRecord, MachineRecord, RecordsState, StoredState, is_named
from exporter.model.usage_record import Origin, Page
from exporter.polling.guard import GuardedCall
from exporter.polling.runner import Step
from exporter.polling.scheduler import Call
from exporter.util.errors import UserError, describe

NAME = "state"
BLOCKED_SECONDS = 5
WRITE_FIX = (
    "Make it writable, or name another with --state.directory. Until then, a restart forgets new findings."
)
CLEAR_FIX = f"Check the devices, then run accel-exporter health --clear {NODE_NAME}, or reboot."


class StateKeeper:
    """Only a daemon `writes`. A command reads the state once, and changes nothing.

    While the folder has no state, that of `earlier_path` is read, where release 0.3.0 kept it.
    """

    def __init__(self, path: str, root: Files, *, writes: bool, earlier_path: str | None = None) -> None:
        self._earlier = StateFolder(earlier_path) if earlier_path else None
        self._folder, self._root, self._writes = StateFolder(path), root, writes
        self._call = GuardedCall(self._work, BLOCKED_SECONDS, backend=NAME)
        self._loaded: StoredState | None = None
        self._machine = MachineRecord()
        self._is_same_machine = self._owned = False
        self._maintenance: Maintenance | None = None
        self._maintenance_problem: Problem | None = None
        self._trouble: Problem | None = None
        # Each part as it should be, and as it is in the file.
        self._parts: dict[str, object] = {}
        self._stored: dict[str, object] = {}
        # The latest state to store, with the requests that it has followed.
        self._wanted: tuple[StoredState, frozenset[Request]] = StoredState(), frozenset()
        self._requests: set[Request] = set()
        self._followed: frozenset[Request] = frozenset()
        self._closed = False
        self._origin: Origin | None = None
        self._usage = UsageFile(path)
        # How many of the records that this daemon has closed are in their file.
        self._records_written: int | None = None

    def calls(self, step: Step, snapshot: Snapshot) -> Iterable[Call]:
        """After the first reading, it looks for requests along with the other sources."""
        if self._call.outcome is None:
            return (self._call,) if step is Step.DISCOVER else ()
        return (self._call,) if step is Step.READ_OTHERS and self._writes else ()

    def add_results(self, step: Step, snapshot: Snapshot) -> Snapshot:
        if step is not Step.DISCOVER:
            return snapshot
        call, trouble, loaded, requests = self._call, self._trouble, self._loaded, self._requests
        if call.overdue:
            trouble = self._problem("it does not answer", "Put it on a local disk.")
        elif call.outcome and call.outcome.failure:
            trouble = call.outcome.failure.problem(self._folder.path)
        if loaded is None:
            reason = f"its state cannot be read: {trouble.message}" if trouble else "the exporter is starting"
            view = SourceView(NAME, not trouble, (trouble,) if trouble else (), pending=not trouble)
            return replace(
                snapshot.adding({}, [view]),
                state=StateView(None, reason),
                pending=snapshot.pending or not trouble,
            )
        now, wall_clock = time.monotonic(), time.time()
        cleared = {one.name: now - max(wall_clock - one.time, 0) for one in requests - self._followed}
        self._followed = frozenset(requests)
        if any(is_named(name, NODE_NAME) for name in cleared):
            self._machine = replace(self._machine, unknown_reason="")
        if reason := self._machine.unknown_reason:
            trouble = trouble or self._problem(reason, CLEAR_FIX)
        trouble, work = trouble or self._maintenance_problem, self._maintenance
        view = SourceView(NAME, not trouble, (trouble,) if trouble else (), last_success=wall_clock)
        # What the work does to the counts of errors is then seen before it ends.
        poll = replace(snapshot.poll, thorough=True) if work and work.lasts_at(wall_clock) else snapshot.poll
        state = StateView(
            loaded,
            reason,
            cleared,
            work,
            self._is_same_machine,
            origin=self._origin,
            records_written=self._records_written or 0,
        )
        return replace(snapshot.adding({}, [view]), state=state, poll=poll)

    def store(self, snapshot: Snapshot) -> Iterable[Call]:
        """The call that stores a finished snapshot's state, if that has changed."""
        before = self._wanted
        if snapshot.state.loaded is not None and snapshot.state.loaded is self._loaded:
            self._wanted = replace(snapshot.to_store, machine=self._machine), self._followed
        return (self._call,) if self._writes and self._wanted != before else ()

    @property
    def busy(self) -> bool:
        return self._call.submitted

    def ticks(self) -> Iterable[tuple[float, Call]]:
        return ()

    def close(self) -> Iterable[Call]:
        self._closed = True
        return (self._call,)

    def _work(self) -> None:
        try:
            self._read_maintenance()
            if self._owned:
                self._write()
            elif not self._closed:
                self._open()
            self._requests = self._folder.requests()
        except (OSError, sqlite3.Error) as error:
            self._trouble = self._problem(describe(error), WRITE_FIX)
        finally:
            if self._closed:
                self._folder.close()

    def _read_maintenance(self) -> None:
        """One that cannot be read does not last, so that no alert is held back."""
        try:
            self._maintenance, self._maintenance_problem = self._folder.maintenance(), None
        except (Damaged, OSError) as error:
            problem = self._problem(
                f"{MAINTENANCE}: {describe(error)}", "Run accel-exporter maintenance start or end."
            )
            self._maintenance, self._maintenance_problem = None, problem

    def _open(self) -> None:
        """Tried at each poll until this daemon owns the folder."""
        trouble, owned = None, False
        try:
            if self._writes and not (owned := self._folder.lock()):
                trouble = self._problem(
                    "another daemon has it", "Give each daemon its own --state.directory."
                )
        except OSError as error:
            trouble = self._problem(describe(error), WRITE_FIX)
        if owned or self._loaded is None:
            try:
                self._load(owned)
            except TooNew as error:
                trouble, owned = (
                    self._problem(str(error), f"Go back to the later release, or move {FILE} away."),
                    False,
                )
            except Damaged as error:
                trouble = self._problem(
                    f"{FILE} is damaged: {error}", "The daemon sets it aside when it starts."
                )
        if not owned:
            self._trouble = trouble

    def _load(self, owned: bool) -> None:
        now = machine.describe(self._root)
        self._origin = machine.origin(self._root) if self._writes else None
        source = self._earlier if self._earlier and not self._folder.exists() else self._folder
        failed_writes, doubt = source.failed_writes(), ""
        # A daemon writes its records only after its state.
        if self._usage.exists() and not self._folder.exists():
            doubt = f"its state may lack a fault, since {FILE} was removed"
        try:
            stored = source.read()
        except Damaged:
            if not owned:
                raise
            kept_as = self._folder.set_aside() if source is self._folder else os.path.join(source.path, FILE)
            stored, doubt = StoredState(), f"its state was damaged, and is kept as {kept_as}"
        loaded = machine.brought_up_to_date(stored, now)
        is_this_boot = stored.machine is None or stored.machine.boot_id == now.boot_id
        is_read_only = self._writes and source.is_read_only()
        if is_read_only or now.boot_id in failed_writes or (is_this_boot and "" in failed_writes):
            doubt = doubt or "its state may lack a fault, since it could not be written"
        self._machine = loaded.machine or now
        self._machine = replace(self._machine, unknown_reason=self._machine.unknown_reason or doubt)
        self._is_same_machine = machine.is_same(stored.machine, now)
        accounts = loaded.accounts if owned else None
        if accounts and (failed_writes or is_read_only):
            accounts = replace(accounts, behind=True)
        loaded = replace(loaded, accounts=accounts, records=loaded.records if owned else None)
        # A reboot is stored together with all that it ends.
        self._parts, self._stored, self._wanted = asdict(loaded), {}, (StoredState(), frozenset())
        self._owned, self._requests = owned, self._folder.requests()
        try:
            if owned:
                self._write()
        except (OSError, sqlite3.Error):
            loaded = replace(loaded, accounts=accounts and _only_ended(accounts))
            raise
        finally:
            self._loaded = loaded

    def _write(self) -> None:
        wanted, followed = self._wanted
        self._parts |= {name: part for name, part in asdict(wanted).items() if part is not None}
        self._parts["machine"] = own = wanted.machine or self._machine
        stored = {} if self._trouble else self._stored
        if changed := {
            name: part for name, part in self._parts.items() if name not in stored or part != stored[name]
        }:
            try:
                self._folder.write(changed, own)
            except sqlite3.DatabaseError as error:
                # What was in the file is still in memory, and the next write stores all of it.
                if type(error) is sqlite3.DatabaseError:
                    self._folder.set_aside()
                raise
            self._stored |= changed
            self._trouble = None
        for request in followed:
            self._folder.done(request)
        # Only what is in `state.db` goes on to the records' file, so that a restart does not make the same records again.
        if wanted.records and wanted.records.closed_count != self._records_written:
            self._append(wanted.records)

    def _append(self, records: RecordsState) -> None:
        try:
            self._usage.append(records.closed)
            self._records_written = records.closed_count
        except TooNew as error:
            self._trouble = self._problem(str(error), "Go back to the later release, or move it away.")
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:
                structlog.get_logger().error(
                    "the usage records were damaged", kept_as=self._usage.set_aside()
                )
            raise

    def usage(self, cursor: str, with_records: bool, job: str = "") -> Page:
        """It reads only the files, so that any thread may call it. Raises `UserError`."""
        try:
            page = self._usage.page(cursor, job=job) if with_records else self._usage.page(cursor, 0)
        except (OSError, sqlite3.Error, Damaged, TooNew) as error:
            raise UserError(
                f"{self._folder.path}: the usage records cannot be read: {describe(error)}"
            ) from None
        if self._writes and (self._trouble or not (self._owned and page.folder)):
            raise UserError(
                f"{self._folder.path}: {self._trouble.message if self._trouble else 'the exporter is starting'}"
            )
        return replace(page, node=self._origin.node) if self._origin else page

    def _problem(self, message: str, fix: str) -> Problem:
        return Problem(self._folder.path, message, fix)


def _only_ended(accounts: AccountsRecord) -> AccountsRecord:
    """A daemon that cannot note that it has counted an account on would count the same time again at its next start."""
    return replace(
        accounts, accounts=tuple(one for one in accounts.accounts if one.ended), unlisted=(), behind=True
    )
