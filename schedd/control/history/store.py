"""The history's SQLite file. It is read once, at start-up, and then only written.

The history is not essential, so a storage error is logged once and not raised.
"""

import json
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import structlog

SCHEMA_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS entries (part TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (part, key));
PRAGMA user_version = {SCHEMA_VERSION};
"""
# An exclusive lock avoids the shared-memory file, which neither a full disk nor NFS can provide.
# All entries are kept in memory, so SQLite needs only a small cache.
_PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -128;
PRAGMA journal_size_limit = 4194304;
"""

log = structlog.get_logger()

type EntryChanges = Mapping[str, bytes | None]
"""New values by key. None deletes the entry."""


class HistorySection(Protocol):
    def load_entries(self, entries: Mapping[str, bytes]) -> None:
        """Replace the contents with `entries`. Raise ValueError or TypeError if they are corrupt."""

    def collect_changes(self, include_all: bool) -> EntryChanges:
        """Return the entries that changed since the last call, or all entries if `include_all`."""


class JsonSection[Key: (str, int), Value]:
    """A section whose values are stored as JSON. `values` is ordered from least to most recently written."""

    def __init__(self, decode_value: Callable[[Any], Value]) -> None:
        self.values: dict[Key, Value] = {}
        self._decode_value = decode_value
        self._dirty_keys: dict[Key, None] = {}

    def set_entry(self, key: Key, value: Value) -> None:
        self.remove_entry(key)
        self.values[key] = value

    def remove_entry(self, key: Key) -> None:
        self.values.pop(key, None)
        self._dirty_keys.pop(key, None)
        self._dirty_keys[key] = None

    def load_entries(self, entries: Mapping[str, bytes]) -> None:
        self.values = {json.loads(key): self._decode_value(json.loads(value)) for key, value in entries.items()}

    def collect_changes(self, include_all: bool) -> EntryChanges:
        keys, self._dirty_keys = self.values if include_all else self._dirty_keys, {}
        return {json.dumps(key): json.dumps(self.values[key]).encode() if key in self.values else None for key in keys}


class HistoryStore:
    def __init__(self, path: Path | None, sections: Mapping[str, HistorySection]) -> None:
        self._path = path
        self._sections = sections
        self._connection: sqlite3.Connection | None = None
        self._has_schema = False
        self._needs_full_write = False
        """The last write failed, so the next one replaces all entries."""
        if path is not None:
            self._open_database(path)

    def _open_database(self, path: Path) -> None:
        try:
            try:
                self._load_sections(path)
            except sqlite3.OperationalError:
                raise  # The file is locked or inaccessible, not corrupt.
            except (sqlite3.DatabaseError, ValueError, TypeError) as error:
                self.close()
                backup_path = path.replace(path.with_name(f"{path.name}.damaged"))
                log.warning("history_damaged", problem=str(error), moved_to=str(backup_path))
                self._load_sections(path)
        except (sqlite3.Error, OSError) as error:
            self._disable_persistence(str(error))

    def _load_sections(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._connection = connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
        connection.executescript(_PRAGMAS)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            self._disable_persistence(f"it was written by a newer schedd (schema {version}); upgrade, or remove it")
            return
        self._has_schema = version > 0
        for name, section in self._sections.items():
            query = "SELECT key, value FROM entries WHERE part = ? ORDER BY rowid"
            section.load_entries(dict(connection.execute(query, (name,))) if self._has_schema else {})
        # If the disk is full, the first write retries this and logs the error.
        with suppress(sqlite3.OperationalError):
            self._create_schema(connection)

    def _create_schema(self, connection: sqlite3.Connection) -> None:
        if not self._has_schema:
            connection.executescript(_SCHEMA)
            self._has_schema = True

    def _disable_persistence(self, error_message: str) -> None:
        self.close()
        log.warning("history_in_memory_only", file=str(self._path), problem=error_message)

    def save_changes(self) -> None:
        changes = {name: section.collect_changes(self._needs_full_write) for name, section in self._sections.items()}
        if self._connection is None:
            return
        try:
            self._write_changes(self._connection, changes)
        except sqlite3.Error as error:
            if not self._needs_full_write:
                log.warning("history_not_saved", file=str(self._path), problem=str(error))
            self._needs_full_write = True
        else:
            if self._needs_full_write:
                log.info("history_saved_again", file=str(self._path))
            self._needs_full_write = False

    def _write_changes(self, connection: sqlite3.Connection, changes: Mapping[str, EntryChanges]) -> None:
        self._create_schema(connection)
        rows = [(name, key, value) for name, entries in changes.items() for key, value in entries.items()]
        with connection:
            if self._needs_full_write:
                connection.execute("DELETE FROM entries")
            deleted_keys = (row[:2] for row in rows if row[2] is None)
            connection.executemany("DELETE FROM entries WHERE part = ? AND key = ?", deleted_keys)
            connection.executemany("REPLACE INTO entries VALUES (?, ?, ?)", (row for row in rows if row[2] is not None))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
