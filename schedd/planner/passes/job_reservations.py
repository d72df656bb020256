"""Hard job reservations: resources that are set aside for the highest-ranked unschedulable jobs.

They are made lazily, when a lower-ranked job could start or when a caller asks. No job starts in between, so
the result is the same as if each had been made when its job failed.
"""

from collections.abc import Sequence

import numpy as np

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.plan import JobReservation
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.passes.soft_reservations import SoftJobReservation
from schedd.planner.placement.equivalence import get_equivalence_classes
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import Candidate, Placement
from schedd.policy.eligibility.limit_usage import LimitUsage
from schedd.policy.priority.base import PriorityPolicy


def find_first_in_both(first: Mask, second: Mask, start: int, stop: int) -> int | None:
    """Return the first index from `start` up to `stop` that is set in masks `first` and `second`."""
    if start >= stop:
        return None
    if first.item(start) and second.item(start):
        return start
    both = first[start:stop] & second[start:stop]
    offset = int(both.argmax())
    return start + offset if both.item(offset) else None


class JobReservationTable:
    """A `queue_index` and every mask here refer to `rows`, the jobs of the pass in order."""

    def __init__(
        self,
        resources: ResourceState,
        limit_usage: LimitUsage,
        priority_policy: PriorityPolicy,
        rows: Ints,
        candidate_mask: Mask,
    ) -> None:
        """`candidate_mask` is shared with the pass, which clears the jobs that have started or may not start."""
        self._resources, self._limit_usage, self._context = resources, limit_usage, resources.context
        self._rows, self._candidate_mask = rows, candidate_mask
        self._settings = settings = self._context.config.scheduling
        self.hard: dict[int, tuple[Candidate, Placement]] = {}
        """By row, the reservations that are in the availability profile."""
        self.remaining_searches = settings.search_budget
        self.version = 0
        """Increases when a soft reservation moves or ends, which may admit a job that it had stopped."""
        self.is_depth_exhausted = False
        """A job got no reservation because `scheduling.reservation_depth` was reached."""
        self._cursor = 0
        self._starving_mask = priority_policy.starving_mask
        self._pool_ids = _assign_pools(resources)
        self._remaining_depths = self._list_depths()

        policies, policy_ids = self._context.policies, self._context.policy_ids
        self._reservable_mask = np.full(len(rows), settings.backfill != "none")
        if "no_booking" in policies.flags:
            self._reservable_mask &= ~policies.get_flag_mask("no_booking")[policy_ids[rows]]
        self._beyond_depth_mask: Mask | None = None
        """The jobs that get a reservation whatever the depth."""
        if "always_book" in policies.flags:
            self._beyond_depth_mask = policies.get_flag_mask("always_book")[policy_ids[rows]]

    def is_reservation_only(self, row: int) -> bool:
        """Return whether the job at `row` may run only inside admin, standing or server reservations."""
        mask = self._resources.reservation_only_mask
        return mask is not None and mask.item(row)

    def deny_reservations(self, mask: Mask) -> None:
        """Give no reservation to the jobs in `mask`."""
        self._reservable_mask[mask] = False

    def add_hard_reservation(self, candidate: Candidate, placement: Placement) -> None:
        """Reserve `placement` for `candidate`, which uses up one unit of its pool's depth."""
        self._resources.reserve_claim(placement.claim, placement.start_time, placement.end_time)
        self.hard[candidate.row] = candidate, placement
        self._remaining_depths[self._get_pool_id(candidate.row)] -= 1

    def make_reservations(self, stop_index: int, backfill_candidate: Candidate | None = None) -> None:
        """Reserve for the pending jobs before `stop_index`, while the depth and the search budget last.

        The rest are left for later once the reservations leave too little for `backfill_candidate`.
        """
        while self.remaining_searches > 0 and (queue_index := self._find_next(stop_index)) is not None:
            if backfill_candidate is not None and self._is_certain_to_fail(backfill_candidate):
                return
            self._cursor, row = queue_index + 1, self._rows.item(queue_index)
            if row not in self.hard and self._check_soft_limits_or_deny(row) and self._check_depth_or_deny(queue_index):
                self._make_reservation(self._resources.create_candidate(row))
        self._cursor = max(self._cursor, stop_index)

    def is_complete_before(self, stop_index: int) -> bool:
        """Return whether the profile has every reservation that a job at `stop_index` must respect."""
        return self._find_next(stop_index) is None

    def search_placement(self, candidate: Candidate) -> tuple[Placement, Ints] | None:
        """Return `find_earliest_placement(candidate)`, and count it against the search budget."""
        self.remaining_searches -= 1
        return self._resources.find_earliest_placement(candidate)

    def list_reservations(self) -> list[JobReservation]:
        """Make every remaining reservation, and return them all."""
        self.make_reservations(len(self._rows))
        entries = [(*entry, self._settings.keep_reservations) for entry in self.hard.values()]
        entries += [
            (entry.candidate, entry.placement, False) for entry in self.list_soft_reservations(-1) if entry.placement
        ]
        return [
            JobReservation(
                candidate.job, min(placement.start_time, UNLIMITED_WALLTIME), placement.allocation, persistent
            )
            for candidate, placement, persistent in entries
        ]

    # Hooks for soft reservations, which only `UrgencyReservationTable` has.

    def list_soft_reservations(self, row: int) -> list[SoftJobReservation]:
        """Return the soft reservations of other jobs that the job at `row` must consider."""
        return []

    def find_rows_unable_to_delay(self, reservations: Sequence[SoftJobReservation], rows: Ints) -> Mask:
        """Return which of `rows` must respect all of the soft `reservations`."""
        return np.ones(len(rows), np.bool_)

    def record_start(self, row: int, placement: Placement, may_restart: bool) -> bool:
        """Record that the job at `row` starts on `placement`. Return whether the phase must restart."""
        return False

    def _find_next(self, stop_index: int) -> int | None:
        return find_first_in_both(self._candidate_mask, self._reservable_mask, self._cursor, stop_index)

    def _is_certain_to_fail(self, candidate: Candidate) -> bool:
        """Return whether the existing reservations stop `candidate` while more could still be made."""
        return (
            bool(self.hard)
            and self._remaining_depths[0] > 0
            and not candidate.can_fit(self._resources.get_unreserved_resources(candidate.walltime))
        )

    def _make_reservation(self, candidate: Candidate) -> None:
        if (result := self._search_or_deny(candidate)) is not None:
            self.add_hard_reservation(candidate, result[0])
            self._starving_mask = None  # Only the first starving job is exempt from the depth.

    def _search_or_deny(self, candidate: Candidate) -> tuple[Placement, Ints] | None:
        """Search for `candidate`. If that fails, deny the jobs whose search must fail too."""
        if (result := self.search_placement(candidate)) is None:
            context, row = self._context, candidate.row
            classes, memory = get_equivalence_classes(context), context.columns[JobColumn.TASK_MEMORY]
            is_similar = (classes == classes[row]) & (context.policy_ids == candidate.policy_id)
            self.deny_reservations(
                (is_similar & (memory >= memory[row]) & (context.walltime >= context.walltime[row]))[self._rows]
            )
        return result

    def _check_soft_limits_or_deny(self, row: int) -> bool:
        """Return whether the job at `row` is within its soft limits. If not, deny every such job at once."""
        if not (is_within := self._limit_usage.is_within_limits(row, soft=True)):
            self.deny_reservations(self._limit_usage.get_blocked_mask(soft=True)[self._rows])
        return is_within

    def _check_depth_or_deny(self, queue_index: int) -> bool:
        """Return whether depth remains for the job at `queue_index`. If not, skip the rest of its pool."""
        row, beyond_depth_mask = self._rows.item(queue_index), self._beyond_depth_mask
        pool_id = self._get_pool_id(row)
        if (
            self._remaining_depths[pool_id] > 0
            or (self._starving_mask is not None and self._starving_mask[row])
            or (beyond_depth_mask is not None and beyond_depth_mask[queue_index])
        ):
            return True
        self.is_depth_exhausted |= not self.is_reservation_only(row)
        is_other_pool = False if self._pool_ids is None else self._pool_ids[self._rows] != pool_id
        self._reservable_mask &= is_other_pool if beyond_depth_mask is None else is_other_pool | beyond_depth_mask
        return False

    def _get_pool_id(self, row: int) -> int:
        return 0 if self._pool_ids is None else self._pool_ids.item(row)

    def _list_depths(self) -> list[int]:
        """Return the depth of each pool, in the order of `_assign_pools`."""
        depth = self._settings.reservation_depth
        depths = [depth, *(pool.depth for pool in self._settings.reservation_pools), depth]
        return depths * max(len(self._resources.node_table.partitions), 1)


def _assign_pools(resources: ResourceState) -> Ints | None:
    """Return, by row, the pool on whose depth the job draws; None if every job uses pool 0.

    Each partition has a default pool, the configured pools by QoS, and one for reservation-only jobs, which
    would otherwise use up the depth of the others. A job draws on the partition that it tries first.
    """
    context, node_table = resources.context, resources.node_table
    pools, policies = context.config.scheduling.reservation_pools, context.policies
    if not pools and resources.reservation_only_mask is None and len(node_table.partitions) <= 1:
        return None
    ids_by_qos = {qos: pool_id for pool_id, pool in reversed(list(enumerate(pools, 1))) for qos in pool.qos}
    pool_ids = np.array([ids_by_qos.get(policy.credentials["qos"], 0) for policy in policies.entries], np.int64)[
        context.policy_ids
    ]
    if resources.reservation_only_mask is not None:
        pool_ids[resources.reservation_only_mask] = len(pools) + 1
    if len(names := list(node_table.partitions)) > 1:
        first_partitions = [
            names.index([*node_table.list_partitions(entry), names[0]][0]) for entry in policies.constraints
        ]
        pool_ids += (len(pools) + 2) * np.array(first_partitions, np.int64)[policies.constraint_ids][context.policy_ids]
    return pool_ids
