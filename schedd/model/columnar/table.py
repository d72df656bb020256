"""A sorted, immutable table of integer columns. An update touches no Python object of an unchanged row."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.int64]
type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]

type Key = tuple[Any, ...]
"""A sort key whose first element is an integer."""
type Row[Item] = tuple[Key, Item, tuple[int, ...]]

_MAX_STALE_ROWS = 32
_FIRST_KEY, _STORE_INDEX = -2, -1
"""The two internal columns that follow the public ones: `key[0]`, and the row's index in the row store."""


class _RowStore[Item]:
    """The keys and items of successive tables. It is append-only, so tables on different threads can share it."""

    def __init__(self, keys: list[Key], items: list[Item]) -> None:
        self.keys, self.items = keys, items
        self._lock = threading.Lock()

    def append_rows(self, keys: Sequence[Key], items: Sequence[Item]) -> range:
        with self._lock:
            self.keys += keys
            self.items += items
            return range(len(self.keys) - len(keys), len(self.keys))


class _RowView[Item](Sequence[Item]):
    __slots__ = ("_store_indexes", "_values")

    def __init__(self, values: list[Item], store_indexes: Sequence[int]) -> None:
        self._values, self._store_indexes = values, store_indexes

    def __getitem__(self, row: int) -> Item:  # type: ignore[override]
        return self._values[self._store_indexes[row]]

    def __iter__(self) -> Iterator[Item]:
        return map(self._values.__getitem__, self._store_indexes)

    def __len__(self) -> int:
        return len(self._store_indexes)


def _list_other_rows(rows: list[int] | Ints, row_count: int) -> Ints:
    if not len(rows):
        return np.arange(row_count)
    is_excluded = np.zeros(row_count, np.bool_)
    is_excluded.put(rows, True)
    return (~is_excluded).nonzero()[0]


class Table[Item]:
    """Rows are sorted by key, so a table's contents do not depend on the order of its updates."""

    __slots__ = ("_first_keys", "_matrix", "_store", "_store_indexes", "columns", "items")

    def __init__(self, row_store: _RowStore[Item], matrix: Ints) -> None:
        self._store, self._matrix = row_store, matrix
        self._first_keys: Sequence[int] = matrix[_FIRST_KEY].data
        self._store_indexes: Sequence[int] = matrix[_STORE_INDEX].data
        self.items: Sequence[Item] = _RowView(row_store.items, self._store_indexes)
        self.columns: Ints = matrix[:_FIRST_KEY]
        """Indexed as `columns[column, row]`, so that each column is contiguous."""

    @classmethod
    def create_empty(cls, column_count: int) -> Table[Item]:
        return cls(_RowStore([], []), np.zeros((column_count + 2, 0), np.int64))

    @property
    def keys(self) -> Sequence[Key]:
        return _RowView(self._store.keys, self._store_indexes)

    def __len__(self) -> int:
        return len(self._store_indexes)

    def find_row(self, key: Key) -> int:
        """Return the row with `key`, or the row at which `key` would be inserted."""
        start = bisect_left(self._first_keys, key[0])
        stop = bisect_right(self._first_keys, key[0], start)
        return bisect_left(self._store_indexes, key, start, stop, key=self._store.keys.__getitem__)

    def update_rows(self, removed: Collection[Key], added: list[Row[Item]]) -> Table[Item]:
        """Return a table without the keys in `removed`, which must exist, and with the rows in `added`."""
        if not removed and not added:
            return self
        row_count = len(self) - len(removed) + len(added)
        removed_rows = {key: self.find_row(key) for key in removed}
        kept_rows = _list_other_rows(list(removed_rows.values()), len(self))
        if len(self._store.keys) + len(added) > row_count * 9 // 8 + _MAX_STALE_ROWS:
            return self._compact_store(kept_rows).update_rows((), added)
        if not added:
            return Table(self._store, self._matrix.take(kept_rows, axis=1))

        keys, items, values = zip(*sorted(added, key=itemgetter(0)), strict=True)
        internal_columns = [key[0] for key in keys], self._store.append_rows(keys, items)
        added_matrix = np.array([*zip(*values, strict=True), *internal_columns], np.int64)
        if not len(kept_rows):
            return Table(self._store, added_matrix)
        old_rows = [removed_rows[key] if key in removed_rows else self.find_row(key) for key in keys]
        new_rows = kept_rows.searchsorted(old_rows) + np.arange(len(keys))
        # One gather copies all kept rows. The added rows get row 0 as a placeholder, which is then overwritten.
        source_rows = np.zeros(row_count, np.int64)
        source_rows[_list_other_rows(new_rows, row_count)] = kept_rows
        matrix = self._matrix.take(source_rows, axis=1)
        matrix[:, new_rows] = added_matrix
        return Table(self._store, matrix)

    def _compact_store(self, rows: Ints) -> Table[Item]:
        """Return a table of only `rows` with a new row store, so that removed items can be freed."""
        matrix, store = self._matrix.take(rows, axis=1), self._store
        indexes = matrix[_STORE_INDEX].tolist()
        matrix[_STORE_INDEX] = np.arange(len(rows))
        keys, items = list(_RowView(store.keys, indexes)), list(_RowView(store.items, indexes))
        return Table(_RowStore(keys, items), matrix)
