"""Groups of similar jobs, so that one placement test decides for many."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

import numpy as np

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints
from schedd.policy.context import SchedulingContext


def get_equivalence_classes(context: SchedulingContext) -> Ints:
    """Return, by row, a number that is equal for jobs with the same shape and node constraints.

    Jobs of one class differ only in memory, walltime and credentials.
    """
    shapes: Ints = context.columns[JobColumn.SHAPE]
    count = len(context.policies.constraints)
    return shapes if count == 1 else shapes * count + context.policies.constraint_ids[context.policy_ids]


def group_rows(keys: Ints, rows: Ints, sort_keys: Ints) -> Iterator[Ints]:
    """Yield `rows` in groups of equal `keys`, each sorted by `sort_keys`."""
    if len(rows):
        rows = rows[np.lexsort((sort_keys[rows], keys[rows]))]
        yield from np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1)


def count_passing_rows(rows: Ints, predicate: Callable[[int], bool]) -> int:
    """Return how many of `rows` satisfy `predicate`, which must be true only for a prefix of them."""
    if not predicate(rows.item(0)):
        return 0
    if len(rows) == 1 or predicate(rows.item(-1)):
        return len(rows)
    return bisect_left(rows, True, 1, len(rows) - 1, key=lambda row: not predicate(int(row)))
