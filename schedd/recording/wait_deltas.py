"""Delta and run-length encoding of wait times, which are numerous and mostly change by equal amounts."""

from typing import Any

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.state import WAIT_TIMES_DTYPE, PackedWaitTimes

_MAX_ROW_COUNT = 10_000_000

type Runs = list[list[int]]
"""A pair of lists: values and their run lengths."""


def diff_wait_times(old: PackedWaitTimes, new: PackedWaitTimes) -> list[Runs]:
    """Return the delta from `old` to `new` as runs.

    The first element maps each new row to the nearest old row, as index increments. The others hold the difference
    from that row for each array of `PackedWaitTimes`.
    """
    serials = np.frombuffer(old.serials, WAIT_TIMES_DTYPE)
    indexes = serials.searchsorted(np.frombuffer(new.serials, WAIT_TIMES_DTYPE))
    differences = (
        np.frombuffer(new_array, WAIT_TIMES_DTYPE) - _take_values(old_array, indexes) if new_array else indexes[:0]
        for old_array, new_array in zip(old, new, strict=True)
    )
    return [_encode_run_lengths(np.diff(indexes, prepend=0)), *map(_encode_run_lengths, differences)]


def apply_wait_delta(old: PackedWaitTimes, delta: Any) -> PackedWaitTimes:
    increments, *differences = map(_decode_run_lengths, delta)
    indexes = increments.cumsum()
    return PackedWaitTimes(
        *(
            (_take_values(old_array, indexes) + difference).astype(WAIT_TIMES_DTYPE).tobytes()
            if len(difference)
            else b""
            for old_array, difference in zip(old, differences, strict=True)
        )
    )


def _take_values(array: bytes, indexes: Ints) -> Ints:
    values: Ints = np.frombuffer(array or bytes(8), WAIT_TIMES_DTYPE)
    return values.take(indexes, mode="clip")


def _encode_run_lengths(values: Ints) -> Runs:
    if not len(values):
        return [[], []]
    boundaries = np.concatenate(([0], (values[1:] != values[:-1]).nonzero()[0] + 1, [len(values)]))
    return [values[boundaries[:-1]].tolist(), (boundaries[1:] - boundaries[:-1]).tolist()]


def _decode_run_lengths(runs: Runs) -> Ints:
    values, run_lengths = runs
    if (row_count := sum(run_lengths)) > _MAX_ROW_COUNT:
        raise ValueError(f"wait time row count {row_count} exceeds the maximum of {_MAX_ROW_COUNT}")
    return np.repeat(np.array(values, np.int64), np.array(run_lengths, np.int64))
