"""The cursor over the jobs of a phase, which skips in bulk the jobs that are known not to fit.

Free resources only decrease during a pass. So when a job does not fit, neither does a job of its equivalence
class that requests as much memory and time, nor any job that needs more cores than were available.
"""

from functools import cached_property

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.planner.passes.attempt import FailureCause, Unschedulable
from schedd.planner.passes.job_reservations import find_first_in_both
from schedd.planner.passes.pass_state import PassState
from schedd.planner.placement.equivalence import get_equivalence_classes


class CandidateQueue:
    """Every mask and index here refers to `rows`. A job is tried if it is in `candidate_mask` and not pruned.

    Pruned jobs are skipped only once the pass is backfilling. Before that they are tried, and fail, because the
    first failure is what begins backfill.
    """

    def __init__(self, state: PassState, rows: Ints, candidate_mask: Mask, unprunable_rows: Mask | None) -> None:
        """`candidate_mask` is shared with the caller. `unprunable_rows`, by row, are tried even if they cannot fit."""
        self.rows, self.candidate_mask, self._unprunable_rows = rows, candidate_mask, unprunable_rows
        self.index = -1
        """The current job."""
        self._state, self._context = state, state.context
        self._unpruned_mask = np.ones(len(rows), np.bool_)
        self._viable_mask = self._unpruned_mask
        """`_unpruned_mask`, or a copy without the jobs that are pruned only until a soft reservation moves."""
        self._pre_backfill_mask = self._unpruned_mask.copy()
        """The jobs to try before backfill: all but the pruned reservation-only ones, which delay no other job."""
        self._indexes_by_class: dict[int, Ints] = {}

    def advance_cursor(self, skip_pruned: bool) -> int | None:
        """Move to the next pending job, past the pruned ones if `skip_pruned`. Return its row, or None at the end."""
        mask = self._viable_mask if skip_pruned else self._pre_backfill_mask
        if (index := find_first_in_both(self.candidate_mask, mask, self.index + 1, len(self.rows))) is None:
            return None
        self.index = index
        return self.rows.item(index)

    def repeat_current(self) -> None:
        """Make the current job the next one again, to start another subjob of its array."""
        self.index -= 1

    def restore_temporarily_pruned(self) -> None:
        """Consider again the jobs that only soft reservations, or the cores kept for idle GPUs, had stopped."""
        self._viable_mask = self._unpruned_mask

    def remove_jobs_over_limit(self, soft: bool) -> None:
        """Remove the current job, which exceeds a limit, and the jobs of its policy that exceed it too."""
        limit_usage = self._state.limit_usage
        rule = limit_usage.list_blocking_rules(self.rows.item(self.index), soft)[0]
        indexes = (self._policy_ids == self._policy_ids[self.index]).nonzero()[0]
        sizes = self._context.sizes[rule.measure][self.rows[indexes]]
        self.candidate_mask[indexes[sizes > max(limit_usage.get_remaining(rule, soft), 0)]] = False

    def prune_equivalent(self, failure: Unschedulable) -> None:
        """Skip the jobs that must fail because the current job did, with `failure`."""
        resources, (free, node_mask, min_walltime) = self._state.resources, failure.available
        free_cores = np.maximum(free[CORES_INDEX], 0)
        core_count = int(free_cores.sum() if node_mask is None else free_cores @ node_mask)
        is_temporary = failure.cause is FailureCause.SOFT_RESERVATIONS
        indexes: Ints | slice = slice(None)
        if self._cores[self.index] > core_count:
            must_fail = self._cores > core_count
        else:
            # A GPU job that starts releases the cores which were kept for its GPUs.
            is_temporary |= resources.node_table.cores_per_idle_gpu is not None
            indexes = self._get_class_indexes(self._classes.item(self.index))
            must_fail = self._task_memory[indexes] >= self._task_memory[self.index]

        is_filtered = failure.cause in (FailureCause.NODE_FILTERS, FailureCause.SOFT_RESERVATIONS)
        if min_walltime > 1:
            must_fail &= self._walltime[indexes] >= min_walltime
            # The server ends the jobs of its reservations early, so their walltime is no guide.
            is_filtered |= bool(self._context.snapshot.reservations)
        if is_filtered and resources.node_filters:
            must_fail &= self._filter_keys[indexes] == self._filter_keys[self.index]
        if failure.soft_reservations:
            must_fail &= self._state.job_reservations.find_rows_unable_to_delay(
                failure.soft_reservations, self.rows[indexes]
            )
        if self._unprunable_rows is not None:
            must_fail &= ~self._unprunable_rows[self.rows[indexes]]
        self._prune_jobs(must_fail if isinstance(indexes, slice) else indexes[must_fail], is_temporary)

    def _prune_jobs(self, indexes: Ints | Mask, is_temporary: bool) -> None:
        if not is_temporary:
            self._unpruned_mask[indexes] = False
            if (reservation_only_mask := self._state.resources.reservation_only_mask) is not None:
                self._pre_backfill_mask[indexes] &= ~reservation_only_mask[self.rows[indexes]]
        elif self._viable_mask is self._unpruned_mask:
            self._viable_mask = self._unpruned_mask.copy()
        if self._viable_mask is not self._unpruned_mask:
            self._viable_mask[indexes] = False

    def _get_class_indexes(self, class_id: int) -> Ints:
        if class_id not in self._indexes_by_class:
            self._indexes_by_class[class_id] = (self._classes == class_id).nonzero()[0]
        return self._indexes_by_class[class_id]

    @cached_property
    def _cores(self) -> Ints:
        return self._context.cores[self.rows]

    @cached_property
    def _classes(self) -> Ints:
        return get_equivalence_classes(self._context)[self.rows]

    @cached_property
    def _task_memory(self) -> Ints:
        return self._context.columns[JobColumn.TASK_MEMORY][self.rows]

    @cached_property
    def _walltime(self) -> Ints:
        return self._context.walltime[self.rows]

    @cached_property
    def _policy_ids(self) -> Ints:
        return self._context.policy_ids[self.rows]

    @cached_property
    def _filter_keys(self) -> Ints:
        return self._state.resources.equivalence_keys[self.rows]
