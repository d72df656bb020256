"""The state database: one SQLite row for each entry of each field of `SchedulerState`.

`save_state` writes the difference from the last saved state, so the next write also covers one that failed.
Rows of the field `clock` hold the `ClockState`, which is written in the same transaction.
"""

import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from schedd.daemon.clock import ClockState
from schedd.daemon.errors import FatalError
from schedd.model.codec import decode_change, diff_states, encode_json, encode_state_value, validate_value
from schedd.model.state import SchedulerState

FILE_NAME = "ledger.sqlite"
PAUSE_FILE_NAME = "paused"
"""An empty file, which needs no free disk block. It records a pause until the database can be written."""

MIGRATIONS = (
    """
    CREATE TABLE entries (field TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (field, key)) WITHOUT ROWID;
    CREATE TABLE server (name TEXT NOT NULL);
    """,
)
"""Script N upgrades schema version N to N + 1. Appending a field with a default to a stored tuple needs none."""

_APPLICATION_ID = int.from_bytes(b"schd")
_CLOCK_FIELD = "clock"


class StateWriteError(Exception):
    """A write failed and was rolled back."""


class StateStore:
    """Not thread-safe: use it from one thread at a time."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self._database = database
        self._durable: bool | None = None
        self.last_write_failed = False
        self._pause_path = path.with_name(PAUSE_FILE_NAME)
        self.has_pause_file = self._pause_path.exists()
        rows = database.execute("SELECT key, value FROM entries WHERE field = ?", (_CLOCK_FIELD,))
        self.clock_state: ClockState = validate_value(ClockState, {key: json.loads(value) for key, value in rows})
        rows = database.execute("SELECT field, key, value FROM entries WHERE field != ?", (_CLOCK_FIELD,))
        self.saved_state = SchedulerState().apply_changes(
            decode_change(field, json.loads(key), json.loads(value)) for field, key, value in rows
        )
        self.server_name: str = next(database.execute("SELECT name FROM server"), ("",))[0]
        """The server that the state belongs to; empty until the first successful poll."""

    def save_state(
        self,
        state: SchedulerState,
        server_name: str = "",
        *,
        clock_state: ClockState | None = None,
        durable: bool = False,
        include_wait_times: bool = True,
    ) -> None:
        """Write `state` so that it survives a process crash and, if `durable`, a power failure."""
        if not include_wait_times:
            state = replace(state, wait_times=self.saved_state.wait_times)
        updated_rows, deleted_rows = [], []
        for field, key, value in diff_states(self.saved_state, state):
            if value is None:
                deleted_rows.append((field.stored_name, encode_json(key)))
            else:
                updated_rows.append((field.stored_name, encode_json(key), encode_state_value(value)))
        server_name = self.server_name or server_name
        clock_state = clock_state or self.clock_state
        is_unchanged = not updated_rows and not deleted_rows and clock_state.has_same_entries(self.clock_state)
        if is_unchanged and server_name == self.server_name and not self.last_write_failed and not self.has_pause_file:
            return
        updated_rows += _encode_clock_changes(self.clock_state, clock_state)
        database = self._database
        try:
            if durable != self._durable:
                database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with database:
                database.executemany("DELETE FROM entries WHERE field = ? AND key = ?", deleted_rows)
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", updated_rows)
                if server_name != self.server_name:
                    database.execute("INSERT INTO server VALUES (?)", (server_name,))
                if self.last_write_failed:
                    # Force a write even without changes, to detect that disk space is available again.
                    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        except sqlite3.Error as error:
            self.last_write_failed = True
            raise StateWriteError(f"cannot write {self.path}: {error}") from error
        self.saved_state, self.server_name, self.last_write_failed = state, server_name, False
        self.clock_state = clock_state
        with suppress(OSError):
            self.set_pause_file(False)

    def set_pause_file(self, present: bool) -> None:
        """Create the pause file if `present`, otherwise remove it. Raise OSError on failure."""
        if present:
            self._pause_path.touch(mode=0o600)
        elif self.has_pause_file:
            self._pause_path.unlink(missing_ok=True)
        self.has_pause_file = present


def _encode_clock_changes(old: ClockState, new: ClockState) -> Iterator[tuple[str, str, str]]:
    """Yield a row for each field in which `new` differs from `old`."""
    if new.last_time != old.last_time:
        yield _CLOCK_FIELD, "last_time", encode_json(new.last_time)
    if new.expired_reservations is not old.expired_reservations:
        yield _CLOCK_FIELD, "expired_reservations", encode_json(new.expired_reservations)
    if new.checkpoints is not old.checkpoints:
        checkpoints = [
            checkpoint._replace(wait_times=json.loads(encode_state_value(checkpoint.wait_times)))
            for checkpoint in new.checkpoints
        ]
        yield _CLOCK_FIELD, "checkpoints", encode_json(checkpoints)


@contextmanager
def open_state_store(directory: Path) -> Iterator[StateStore]:
    """Lock `directory` and open or create its state database. Raise FatalError on failure."""
    path = directory / FILE_NAME
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not path.exists():
                _create_database(path)
                os.fsync(descriptor)
            # SQLite would silently open an unwritable file in read-only mode.
            os.close(os.open(path, os.O_RDWR))
        except BlockingIOError:
            raise FatalError(f"another schedd is using {directory}: stop it, or use a different --state-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise FatalError(f"cannot keep state in {directory}: {error}") from error
        try:
            # Verify read-only: closing a writable connection would checkpoint the WAL into a file that is rejected.
            with closing(_connect_database(path, "?mode=ro&vfs=unix-none")) as database:
                _verify_database(database, path)
            database = stack.enter_context(closing(_connect_database(path)))
            _migrate_database(database)
            store = StateStore(path, database)
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            raise FatalError(_format_open_error(path, error)) from error
        yield store


def _format_open_error(path: Path, error: Exception) -> str:
    error_message = str(error).partition("\n")[0]
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_READONLY,
    ):
        return f"cannot open {path}: {error_message}"
    return (
        f"{path} is damaged ({error_message}) and was left as it is. Restore it from a backup, or move it aside "
        "to start without fairshare history, admin reservations and admin holds"
    )


def _connect_database(path: Path, options: str = "") -> sqlite3.Connection:
    database = sqlite3.connect(path.absolute().as_uri() + options, uri=True, check_same_thread=False)
    # In exclusive mode the WAL needs no shared-memory file, which could not be created on a full disk.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    database.execute("PRAGMA journal_size_limit = 4194304")
    # The state is read once and kept in memory.
    database.execute("PRAGMA cache_size = -256")
    return database


def _create_database(path: Path) -> None:
    """Create the database under a temporary name and rename it to `path`, so that creation is atomic."""
    temporary_path = path.with_suffix(".new")
    for stale_path in path.parent.glob(f"{temporary_path.name}*"):
        stale_path.unlink()
    # SQLite would replay the WAL of a database that was moved away into the new one.
    if (wal_path := path.with_name(f"{path.name}-wal")).exists():
        wal_path.rename(path.with_name(f"{path.name}-wal.orphaned"))
    temporary_path.touch(mode=0o600)
    with closing(_connect_database(temporary_path)) as database:
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        database.execute("PRAGMA journal_mode = WAL")
        _migrate_database(database)
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    temporary_path.rename(path)


def _read_pragma(database: sqlite3.Connection, name: str) -> Any:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _verify_database(database: sqlite3.Connection, path: Path) -> None:
    if _read_pragma(database, "application_id") != _APPLICATION_ID:
        raise ValueError("it is not a schedd state database")
    if (version := _read_pragma(database, "user_version")) > len(MIGRATIONS):
        raise FatalError(
            f"{path} was written by a newer schedd (schema version {version}; this one reads up to "
            f"{len(MIGRATIONS)}) and was left as it is. Upgrade schedd, or restore an older backup"
        )
    if (check_result := _read_pragma(database, "quick_check")) != "ok":
        raise ValueError(" ".join(check_result.split()))


def _migrate_database(database: sqlite3.Connection) -> None:
    version = _read_pragma(database, "user_version")
    for new_version, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {script}; PRAGMA user_version = {new_version}; COMMIT")
