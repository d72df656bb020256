"""Reservations of part of a node. Admitted jobs consume the reserved amounts; other jobs leave them free."""

from copy import copy

import numpy as np

from schedd.model.cluster import JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import AllocationColumn
from schedd.model.columnar.table import Ints
from schedd.model.requests import CORES
from schedd.model.units import FOREVER
from schedd.planner.resources.occupancy import get_expected_end_times
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.reservation_index import ReservationAccess, ReservationIndex
from schedd.policy.context import SchedulingContext


class PartialReservations:
    """Derives, from one profile, a view for each set of partial reservations that jobs are denied."""

    def __init__(self, context: SchedulingContext, index: ReservationIndex, profile: AvailabilityProfile) -> None:
        self._index, self._profile, self._now = index, profile, profile.now
        self.views: dict[tuple[int, ...], AvailabilityProfile] = {}
        """A cache, by the indexes of the denied reservations. It must follow changes of the profile."""
        self._admitted_jobs: dict[tuple[int, int], list[tuple[int, Ints]]] = {}
        """By reservation index and node: the end time and the amounts of each admitted active job."""
        if not index.partial_indexes:
            return
        snapshot, policies = context.snapshot, context.policies
        columns, end_times = snapshot.allocations.columns, get_expected_end_times(snapshot, policies, self._now)
        for reservation_index in index.partial_indexes:
            for node in index.reserved_nodes[reservation_index].partial:
                jobs = self._admitted_jobs[reservation_index, node] = []
                for row in snapshot.get_allocation_rows(node):
                    job, policy = (
                        snapshot.allocations.items[row],
                        policies.entries[columns[AllocationColumn.CREDENTIALS, row]],
                    )
                    access = index.get_access(
                        policy, job.request.reservation, job.request.get_total(CORES), job.walltime
                    )
                    if access.allowed_overlap_seconds[reservation_index] == FOREVER:
                        jobs.append((end_times.item(row), columns[AllocationColumn.AMOUNTS :, row]))

    def replace_profile(self, profile: AvailabilityProfile) -> PartialReservations:
        """Return a copy whose views derive from `profile`."""
        result = copy(self)
        result._profile, result.views = profile, {}
        return result

    def get_view(self, access: ReservationAccess) -> AvailabilityProfile:
        """Return the profile without the unused amounts of the reservations that `access` denies."""
        denied = access.denied_partial
        if denied and denied not in self.views:
            view = self.views[denied] = self._profile.copy()
            for reservation_index in denied:
                self._subtract_unused_amounts(view, reservation_index)
        return self.views[denied] if denied else self._profile

    def limit_to_required(self, free: Ints, access: ReservationAccess) -> Ints:
        """Return `free`, limited to the unused amounts of the active reservations that `access` requires."""
        free = free.copy() if access.required_partial else free
        for reservation_index in access.required_partial:
            if any(start <= self._now < end for start, end in self._index.reservations[reservation_index].intervals):
                for node, reserved in self._index.reserved_nodes[reservation_index].partial.items():
                    unused = np.array(reserved) - sum(
                        amounts for _, amounts in self._admitted_jobs[reservation_index, node]
                    )
                    is_limited = np.array(reserved) > 0
                    is_limited[JOB_SLOTS_INDEX] = False
                    free[is_limited, node] = np.minimum(free[is_limited, node], unused[is_limited])
        return free

    def record_start(self, claim: ResourceClaim, end_time: int, access: ReservationAccess) -> None:
        """Count `claim` until `end_time` against the partial reservations that `access` admits."""
        for reservation_index in access.affinities if self._admitted_jobs else ():
            for column, node in enumerate(claim.nodes.tolist()):
                if (reservation_index, node) in self._admitted_jobs:
                    self._admitted_jobs[reservation_index, node].append((end_time, claim.amounts[:, column]))
                    self.views.clear()

    def _subtract_unused_amounts(self, view: AvailabilityProfile, reservation_index: int) -> None:
        reserved_by_node = self._index.reserved_nodes[reservation_index].partial
        claim = ResourceClaim(np.array(list(reserved_by_node)), np.array(list(reserved_by_node.values())).T)
        for start_time, end_time in self._index.reservations[reservation_index].intervals:
            if end_time <= self._now:
                continue
            view.add_claim(claim, start_time, end_time)
            # The profile already lacks what admitted jobs use, so that part is not subtracted twice.
            for node, reserved in reserved_by_node.items():
                unused = np.array(reserved)
                for job_end_time, amounts in sorted(
                    self._admitted_jobs[reservation_index, node], key=lambda job: -job[0]
                ):
                    if job_end_time > start_time:
                        used = np.minimum(amounts, unused)
                        unused = unused - used
                        view.remove_claim(
                            ResourceClaim(np.array([node]), used[:, None]), start_time, min(end_time, job_end_time)
                        )
