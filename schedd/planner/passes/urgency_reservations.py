"""Job reservations under the `urgency` order: soft ones for the top jobs, and one for the oldest job."""

from collections.abc import Sequence
from typing import override

import numpy as np

from schedd.model.columnar.table import Ints, Mask
from schedd.planner.passes.job_reservations import JobReservationTable
from schedd.planner.passes.soft_reservations import SoftJobReservation
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import Candidate, Placement
from schedd.policy.eligibility.limit_usage import LimitUsage
from schedd.policy.priority.base import PriorityPolicy
from schedd.policy.priority.urgency import UrgencyPriority


class UrgencyReservationTable(JobReservationTable):
    """With `scheduling.keep_reservations`, the top jobs get hard reservations, and only the oldest a soft one."""

    def __init__(
        self,
        resources: ResourceState,
        limit_usage: LimitUsage,
        priority_policy: PriorityPolicy,
        rows: Ints,
        candidate_mask: Mask,
    ) -> None:
        super().__init__(resources, limit_usage, priority_policy, rows, candidate_mask)
        assert isinstance(priority_policy, UrgencyPriority)
        self._urgency = priority_policy
        self._soft: list[SoftJobReservation] = []
        """Those of the top jobs."""
        self._oldest: SoftJobReservation | None = None
        self._protectable_mask = self._reservable_mask.copy() if self._remaining_depths[0] else None
        """The reservable jobs regardless of depth; None if the oldest job needs no protection."""

    @override
    def deny_reservations(self, mask: Mask) -> None:
        super().deny_reservations(mask)
        if self._protectable_mask is not None:
            self._protectable_mask[mask] = False

    @override
    def add_hard_reservation(self, candidate: Candidate, placement: Placement) -> None:
        super().add_hard_reservation(candidate, placement)
        if self._oldest is not None:
            self._discard_oldest()  # The new reservation may overlap it, or be for the same job.

    @override
    def is_complete_before(self, stop_index: int) -> bool:
        return False  # Soft reservations are never in the profile.

    @override
    def list_soft_reservations(self, row: int) -> list[SoftJobReservation]:
        urgency = self._urgency
        self._soft = [entry for entry in self._soft if self._ensure_placement(entry)]
        others = [entry for entry in self._soft if entry.candidate.row != row]
        if row in urgency.system_priority_rows:
            return others  # A long wait does not delay a job with system priority.
        while (oldest := self._find_oldest()) is not None and oldest.candidate.row != row:
            if self._ensure_placement(oldest):
                return [*(entry for entry in others if entry is not oldest), oldest]
            self._oldest = None
            self.deny_reservations(self._rows == oldest.candidate.row)
        if oldest is None:
            return others
        if urgency.has_exceeded_protect_after(row):
            return [entry for entry in others if entry.candidate.row in urgency.system_priority_rows]
        # A job that is reserved from now is waiting for the oldest job, which must not wait for it in turn.
        return [entry for entry in others if entry.placement and entry.placement.start_time > self._context.now]

    @override
    def find_rows_unable_to_delay(self, reservations: Sequence[SoftJobReservation], rows: Ints) -> Mask:
        is_exempt = np.zeros(len(rows), np.bool_)
        for reservation in reservations:
            is_exempt |= reservation.can_be_delayed_by(rows)
        reserved_rows = (entry.candidate.row for entry in (*reservations, self._oldest) if entry)
        for row in (*self._urgency.system_priority_rows, *reserved_rows):
            is_exempt |= rows == row
        return ~is_exempt

    @override
    def record_start(self, row: int, placement: Placement, may_restart: bool) -> bool:
        """When the oldest job starts, the jobs that it had stopped are due another attempt, if `may_restart`."""
        if self._oldest is not None and self._oldest.candidate.row == row:
            self._discard_oldest()
            # With no searches left, the discarded reservations could not be made again.
            if may_restart and self.remaining_searches > 0:
                self._discard_soft_reservations()
                return True
        oldest = self._oldest
        self._soft = [entry for entry in self._soft if entry.candidate.row != row]
        for reservation in self._soft if oldest is None or oldest in self._soft else (*self._soft, oldest):
            self.version += reservation.record_start(placement)
        if oldest is not None and not self._limit_usage.is_within_limits(oldest.candidate.row, soft=True):
            oldest.is_oldest = False
            self._discard_oldest()
        return False

    @override
    def _is_certain_to_fail(self, candidate: Candidate) -> bool:
        return False

    @override
    def _make_reservation(self, candidate: Candidate) -> None:
        if self._settings.keep_reservations:
            self._make_hard_reservation(candidate)
            return
        reservation = self._oldest
        if reservation is None or reservation.candidate.row != candidate.row:
            reservation = SoftJobReservation(candidate, self._resources, self._urgency)
        if self._ensure_placement(reservation):
            self._remaining_depths[self._get_pool_id(candidate.row)] -= 1
            self._soft.append(reservation)

    def _make_hard_reservation(self, candidate: Candidate) -> None:
        """A hard reservation is permanent, so it is placed around that of the oldest job."""
        placements = [entry.placement for entry in self.list_soft_reservations(candidate.row) if entry.placement]
        for start_time, end_time, claim, _ in placements:
            self._resources.reserve_claim(claim, start_time, end_time)
        result = self._search_or_deny(candidate)
        for start_time, end_time, claim, _ in placements:
            self._resources.release_claim(claim, start_time, end_time)
        if result is not None:
            self.add_hard_reservation(candidate, result[0])

    def _ensure_placement(self, reservation: SoftJobReservation) -> bool:
        """Search for a placement if `reservation` has none. Return whether it has one afterwards."""
        if reservation.placement is None and (result := self._search_or_deny(reservation.candidate)) is not None:
            reservation.set_placement(*result)
        return reservation.placement is not None

    def _find_oldest(self) -> SoftJobReservation | None:
        """Return the reservation, perhaps not yet placed, of the protectable job that has waited longest."""
        context, reservation_only_mask = self._context, self._resources.reservation_only_mask
        while self._oldest is None and self._protectable_mask is not None and self.remaining_searches > 0:
            rows = self._rows[self._protectable_mask & self._candidate_mask]
            if reservation_only_mask is not None:
                rows = rows[~reservation_only_mask[rows]]
            if "no_backfill" in context.policies.flags:
                # Such a job could not overtake the jobs that wait for it, so all would wait.
                rows = rows[~context.policies.get_flag_mask("no_backfill")[context.policy_ids[rows]]]
            if not len(rows):
                break
            wait_seconds = self._urgency.wait_seconds[rows]
            row = int(rows[wait_seconds == wait_seconds.max()].min())
            if row in self.hard:
                self._protectable_mask = None
            elif self._check_soft_limits_or_deny(row):
                existing = next((entry for entry in self._soft if entry.candidate.row == row), None)
                self._oldest = existing or SoftJobReservation(
                    self._resources.create_candidate(row), self._resources, self._urgency
                )
                self._oldest.is_oldest = True
        return self._oldest

    def _discard_oldest(self) -> None:
        self._oldest = None
        self.version += 1

    def _discard_soft_reservations(self) -> None:
        if self._protectable_mask is not None and not self._settings.keep_reservations:
            self._soft, self._cursor, self._remaining_depths = [], 0, self._list_depths()
            self.is_depth_exhausted = False
            self._reservable_mask |= self._protectable_mask
