"""A column of pending reasons that is filled in bulk."""

from collections.abc import Callable

import numpy as np

from schedd.model.columnar.table import Ints, Mask
from schedd.model.reasons import PendingReason


class PendingReasonBuilder:
    """Holds one reason for each pending job. The first reason that a job is assigned is kept."""

    def __init__(self, reasons: list[PendingReason | None], reason_ids: Ints) -> None:
        """`reason_ids` has each row's index into `reasons`, whose first element is None."""
        self.reasons, self.reason_ids = reasons, reason_ids
        self._ids: dict[PendingReason | None, int] = {None: 0}

    @property
    def unassigned_mask(self) -> Mask:
        return self.reason_ids == 0

    def get_reason(self, row: int) -> PendingReason | None:
        """Return the reason of `row`, or None if it has none yet."""
        return self.reasons[self.reason_ids.item(row)]

    def assign_reason(self, rows: Ints | list[int], reason: PendingReason) -> None:
        """Assign `reason` to those of `rows` that have none."""
        current_ids = self.reason_ids[rows]
        self.reason_ids[rows] = np.where(current_ids, current_ids, self._intern_reason(reason))

    def assign_by_group(self, mask: Mask, group_ids: Ints, get_reason: Callable[[int], PendingReason | None]) -> None:
        """Assign `get_reason(group_ids[row])` to each row in `mask` that has no reason, once per group."""
        rows = np.flatnonzero(mask & self.unassigned_mask)
        if len(rows):
            ids_by_group = np.bincount(group_ids[rows])
            groups = np.flatnonzero(ids_by_group)
            ids_by_group[groups] = [self._intern_reason(get_reason(group)) for group in groups.tolist()]
            self.reason_ids[rows] = ids_by_group[group_ids[rows]]

    def replace_reason(self, row: int, reason: PendingReason) -> None:
        """Assign `reason` to `row`, even if it has one."""
        self.reason_ids[row] = self._intern_reason(reason)

    def _intern_reason(self, reason: PendingReason | None) -> int:
        if reason not in self._ids:
            self._ids[reason] = len(self.reasons)
            self.reasons.append(reason)
        return self._ids[reason]
