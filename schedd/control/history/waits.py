"""Each job's wait time by reason code. It is kept in arrays, because thousands of reasons can change at once."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from schedd.control.history.store import EntryChanges
from schedd.model.clock import ClockGap
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.plan import Plan
from schedd.model.reasons import ReasonCode

REASON_CODES = tuple(ReasonCode)
NO_REASON_INDEX = len(REASON_CODES)
_REASON_INDEXES = {reason_code: index for index, reason_code in enumerate(REASON_CODES)}
_REASON_NAMES = " ".join(REASON_CODES).encode()
_REASON_NAMES_KEY = "kinds"

# The columns of a job's record, all unsigned 32-bit. Column `_SECONDS + index` is the wait under that reason index.
_CHANGE_TIME, _REASON_INDEX, _SECONDS = range(3)
_COLUMN_COUNT = _SECONDS + len(REASON_CODES) + 1
_SENTINEL_SERIAL = np.iinfo(np.int64).max
_JOURNAL_DTYPE = np.dtype([("serial", "<i8"), ("record", "<u4", (_COLUMN_COUNT,))])


def get_reason_indexes(plan: Plan) -> Ints:
    """Return for each pending job the index of its reason in REASON_CODES, or NO_REASON_INDEX if `plan` starts it."""
    reasons, reason_ids = plan.pending_reasons
    indexes = [NO_REASON_INDEX if reason is None else _REASON_INDEXES[reason.code] for reason in reasons]
    return np.array(indexes, np.int64)[reason_ids]


def count_jobs_by_reason(plan: Plan) -> dict[ReasonCode, int]:
    counts = np.bincount(get_reason_indexes(plan), minlength=NO_REASON_INDEX + 1)
    return dict(zip(REASON_CODES, counts[:NO_REASON_INDEX].tolist(), strict=True))


def _decode_journal(data: bytes, stored_names: bytes) -> NDArray[np.void]:
    """Convert `data`, whose columns follow the reason codes in `stored_names`, to the layout of REASON_CODES.

    Only the seconds of a code that no longer exists are dropped.
    """
    names = stored_names.decode().split()
    stored = np.frombuffer(data, [("serial", "<i8"), ("record", "<u4", (_SECONDS + len(names) + 1,))])
    records = stored["record"]
    if (records[:, _REASON_INDEX] > len(names)).any():
        raise ValueError(f"a wait record has reason index {records[:, _REASON_INDEX].max()}, above {len(names)}")
    index_by_name = {reason_code.value: index for index, reason_code in enumerate(REASON_CODES)}
    indexes = np.array([*(index_by_name.get(name, NO_REASON_INDEX) for name in names), NO_REASON_INDEX])
    journal = np.zeros(len(stored), _JOURNAL_DTYPE)
    journal["serial"] = stored["serial"]
    journal["record"][:, _CHANGE_TIME] = records[:, _CHANGE_TIME]
    journal["record"][:, _REASON_INDEX] = indexes[records[:, _REASON_INDEX]]
    journal["record"][:, _SECONDS + indexes] = records[:, _SECONDS:]
    return journal


class WaitHistory:
    """One record for each pending or active job, which is written only when the job's reason code changes.

    It is stored as a journal of blocks of changed records. The journal is compacted once half of it is obsolete.
    """

    _serials: Ints
    """The jobs' serial numbers in ascending order, followed by `_SENTINEL_SERIAL`."""
    _slots: Ints
    """For each serial, its row in `_records`. The sentinel's row is the template for new records."""
    _reason_indexes: Ints
    """For each serial, a copy of its `_REASON_INDEX` column, so that an iteration need not scan `_records`."""
    _records: NDArray[np.uint32]
    _dirty_mask: Mask
    """For each slot, whether it changed since the last save."""

    def __init__(self) -> None:
        self.load_entries({})

    def apply_plan(self, plan: Plan) -> None:
        pending, active = plan.snapshot.pending, plan.snapshot.active
        serials = np.concatenate(
            [pending.columns[JobColumn.SERIAL], active.columns[JobColumn.SERIAL], [_SENTINEL_SERIAL]]
        )
        serials, first_indexes = np.unique(serials, return_index=True)
        reason_indexes = np.append(get_reason_indexes(plan), np.full(len(active) + 1, NO_REASON_INDEX))[first_indexes]

        old_indexes = self._serials.searchsorted(serials)
        new_jobs = (self._serials[old_indexes] != serials).nonzero()[0]
        old_indexes[new_jobs] = -1
        slots = self._slots[old_indexes]
        if len(new_jobs):
            slots[new_jobs] = self._allocate_slots(len(new_jobs), slots)

        changed_jobs = (self._reason_indexes[old_indexes] != reason_indexes).nonzero()[0]
        records, changed_slots = self._records, slots[changed_jobs]
        elapsed_seconds = np.maximum(plan.now - records[changed_slots, _CHANGE_TIME].astype(np.int64), 0)
        records[changed_slots, _SECONDS + records[changed_slots, _REASON_INDEX]] += elapsed_seconds.astype(np.uint32)
        records[changed_slots, _CHANGE_TIME] = max(plan.now, 0)
        records[changed_slots, _REASON_INDEX] = reason_indexes[changed_jobs]
        self._dirty_mask[changed_slots] = True
        self._serials, self._slots, self._reason_indexes = serials, slots, reason_indexes

    def _allocate_slots(self, count: int, used_slots: Ints) -> Ints:
        """Return `count` slots that are not in `used_slots`, initialized from the template record."""
        if (missing_count := len(used_slots) - len(self._records)) > 0:
            added_count = missing_count + len(used_slots) // 8
            self._records = np.concatenate([self._records, np.zeros((added_count, _COLUMN_COUNT), np.uint32)])
            self._dirty_mask = np.concatenate([self._dirty_mask, np.zeros(added_count, np.bool_)])
        free_mask = np.ones(len(self._records), np.bool_)
        free_mask[used_slots] = False
        slots = free_mask.nonzero()[0][:count]
        self._records[slots], self._dirty_mask[slots] = self._records[used_slots[-1]], False
        return slots

    def get_serials_by_reason(self) -> dict[str, list[int]]:
        return {code: self._serials[self._reason_indexes == index].tolist() for code, index in _REASON_INDEXES.items()}

    def revert_gap(self, gap: ClockGap, serials_by_reason: Mapping[str, Sequence[int]]) -> None:
        """Subtract `gap` from each job's wait. `serials_by_reason` has the reasons that applied at its start."""
        changed_mask = self._records[self._slots, _CHANGE_TIME] >= gap.end_time
        for reason_code, index in _REASON_INDEXES.items():
            slots = self._slots[changed_mask & np.isin(self._serials, serials_by_reason.get(reason_code, ()))]
            self._add_seconds(slots, _SECONDS + index, -gap.seconds)
        self._add_seconds(self._slots[changed_mask], _CHANGE_TIME, -gap.seconds)

    def shift_times(self, seconds: int) -> None:
        """Compensate for a clock step of `seconds`, so that no wait time changes."""
        self._add_seconds(self._slots[:-1], _CHANGE_TIME, seconds)

    def _add_seconds(self, slots: Ints, column_index: int, seconds: int) -> None:
        self._records[slots, column_index] = np.maximum(
            self._records[slots, column_index].astype(np.int64) + seconds, 0
        )
        self._dirty_mask[slots] = True

    def get_wait_seconds(self, serial: int, now: int) -> dict[ReasonCode, int]:
        """Return the wait of job `serial` by reason code, longest first."""
        job_index = np.searchsorted(self._serials, serial)
        if self._serials[job_index] != serial:
            return {}
        change_time, reason_index, *seconds = self._records[self._slots[job_index]].tolist()
        seconds[reason_index] += max(now - change_time, 0)
        waits = [
            (code, seconds[index]) for code, index in _REASON_INDEXES.items() if seconds[index] or index == reason_index
        ]
        return dict(sorted(waits, key=lambda item: -item[1]))

    def load_entries(self, entries: Mapping[str, bytes]) -> None:
        self._block_keys = [key for key in entries if key != _REASON_NAMES_KEY]
        stored_names = entries.get(_REASON_NAMES_KEY, _REASON_NAMES)
        journal = _decode_journal(b"".join(entries[key] for key in reversed(self._block_keys)), stored_names)
        latest = journal[np.unique(journal["serial"], return_index=True)[1]]
        template = np.zeros((1, _COLUMN_COUNT), np.uint32)
        template[0, _REASON_INDEX] = NO_REASON_INDEX
        self._serials = np.append(latest["serial"], _SENTINEL_SERIAL)
        self._records = np.concatenate([latest["record"], template])
        self._slots = np.arange(len(self._serials))
        self._reason_indexes = self._records[:, _REASON_INDEX].astype(np.int64)
        self._dirty_mask = np.zeros(len(self._serials), bool)
        # Length 0 makes the next save rewrite the journal, so that it never mixes two column layouts.
        self._journal_length = len(journal) if stored_names == _REASON_NAMES else 0

    def collect_changes(self, include_all: bool) -> EntryChanges:
        changes: dict[str, bytes | None] = {}
        indexes = np.flatnonzero(self._dirty_mask[self._slots])
        if include_all or not 0 < self._journal_length <= 2 * len(self._serials):
            changes = {**dict.fromkeys(self._block_keys), _REASON_NAMES_KEY: _REASON_NAMES}
            indexes, self._block_keys, self._journal_length = np.arange(len(self._serials) - 1), [], 0
        if len(indexes):
            block = np.empty(len(indexes), _JOURNAL_DTYPE)
            block["serial"], block["record"] = self._serials[indexes], self._records[self._slots[indexes]]
            self._block_keys.append(str(len(self._block_keys)))
            changes[self._block_keys[-1]] = block.tobytes()
            self._journal_length += len(indexes)
            self._dirty_mask[:] = False
        return changes
