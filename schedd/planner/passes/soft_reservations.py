"""A soft job reservation is not in the availability profile, and a job may delay it if that is cheap."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import AllocationColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.units import FOREVER
from schedd.planner.resources.occupancy import get_expected_end_times
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import AvailableResources, Candidate, Placement
from schedd.policy.priority.urgency import UrgencyPriority


class SoftJobReservation:
    slack: Ints
    """What is free on the nodes of `placement` besides its own claim."""

    def __init__(self, candidate: Candidate, resources: ResourceState, urgency: UrgencyPriority) -> None:
        self.candidate, self._resources, self._urgency = candidate, resources, urgency
        self.is_oldest = False
        """It protects the job that has waited longest."""
        self.placement: Placement | None = None
        """None until it is needed, and again after a start has delayed it."""
        self._delay_mask: Mask | None = None

    def set_placement(self, placement: Placement, free: Ints) -> None:
        """Reserve `placement`, throughout which the amounts `free` are available without it."""
        self.placement, self._delay_mask = placement, None
        self.slack = free[:, placement.claim.nodes] - placement.claim.amounts

    def record_start(self, started: Placement) -> bool:
        """Subtract the placement `started` from the slack. Return whether that delays this reservation."""
        if self.placement is None or self.placement.start_time >= started.end_time:
            return False
        claimed = np.zeros_like(self._resources.profile.free)
        claimed[:, started.claim.nodes] = started.claim.amounts
        claimed = claimed[:, self.placement.claim.nodes]
        self.slack -= claimed
        if np.count_nonzero((self.slack < 0) & (claimed > 0)):
            self.placement = None
        return self.placement is None

    def can_be_delayed_by(self, rows: Ints | int) -> Mask:
        """Return which of `rows` may start although that delays this reservation."""
        assert self.placement is not None
        urgency, row = self._urgency, self.candidate.row
        if row in urgency.system_priority_rows or (self.is_oldest and urgency.has_exceeded_protect_after(row)):
            return np.zeros(np.shape(rows), np.bool_)
        if self._delay_mask is None:
            self._delay_mask = urgency.find_rows_worth_delay(row, self.placement.start_time, self._get_release_times)
        return self._delay_mask[rows]

    @cached_property
    def _core_releases(self) -> tuple[Ints, Ints]:
        """The end times of the active jobs, and the cumulative cores usable by this job that they release.

        This estimate needs no search. It ignores the jobs that start in this pass.
        """
        resources, context = self._resources, self._resources.context
        columns = context.snapshot.allocations.columns
        end_times = get_expected_end_times(context.snapshot, context.policies, context.now)
        node_mask = self.candidate.allocator.find_feasible_nodes(resources.node_table.capacity, resources.usable_nodes)
        cores = columns[AllocationColumn.AMOUNTS + CORES_INDEX] * node_mask[columns[AllocationColumn.NODE]]
        order = end_times.argsort()
        return np.concatenate(([0], end_times[order], [FOREVER])), np.concatenate(([0], cores[order].cumsum()))

    def _get_release_times(self, start_time: int, core_counts: Ints) -> Ints:
        """Return when each of `core_counts` more cores will have been released after `start_time`."""
        times, totals = self._core_releases
        return times[totals.searchsorted(totals[times.searchsorted(start_time, "right") - 1] + core_counts)]


def subtract_soft_reservations(
    available: AvailableResources, reservations: Iterable[SoftJobReservation], now: int, walltime: int
) -> AvailableResources:
    """Return the part of `available` that a job can use from `now` for `walltime` and delay no `reservations`."""
    free, mask, min_walltime = available
    for reservation in reservations:
        assert reservation.placement is not None
        start_time, _, (nodes, _), _ = reservation.placement
        if start_time < now + walltime:
            free = free.copy()
            free[:, nodes] = np.minimum(free[:, nodes], reservation.slack)
            min_walltime = max(min_walltime, start_time + 1 - now)
    return AvailableResources(free, mask, min_walltime)
