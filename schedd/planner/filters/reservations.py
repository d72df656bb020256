"""The node filter for admin, standing and server reservations."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import override

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import Interner, JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.planner.filters.base import (
    MAX_TESTED_GROUP_COUNT,
    DepartingJob,
    FilterInputs,
    NodeFilter,
    NodeGroup,
    NodeRejection,
    ResourceView,
)
from schedd.planner.filters.partial_reservations import PartialReservations
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.placement.equivalence import count_passing_rows, get_equivalence_classes, group_rows
from schedd.planner.resources.occupancy import build_profile
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.reservation_index import NO_RESERVATION, ReservationAccess
from schedd.planner.resources.values import AvailableResources, Candidate, Placement, intersect_masks
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


def _get_access(candidate: Candidate) -> ReservationAccess:
    assert candidate.access is not None
    return candidate.access


class ReservationFilter(NodeFilter):
    """Keeps a job out of the reservations that do not admit it, and inside those that it requires."""

    def __init__(self, inputs: FilterInputs) -> None:
        super().__init__(inputs)
        self._now, self._index = inputs.context.now, inputs.reservation_index
        self._partial = PartialReservations(inputs.context, self._index, inputs.profile)
        self._idle_partial: PartialReservations | None = None
        """As `_partial`, without job reservations. It is built for explanations, after the pass."""

    @classmethod
    @override
    def is_needed(cls, inputs: FilterInputs) -> bool:
        return bool(inputs.reservation_index.reservations) or _has_reservation_requests(inputs.context)

    def find_reservation_only_rows(self) -> Mask | None:
        """Return the jobs that may run only inside reservations, or None if there are none."""
        if not (_has_reservation_requests(self.context) or any(entry.confines for entry in self._index.reservations)):
            return None
        keys, accesses = self._access_classes
        is_required = [access.required_reservations is not None for access in accesses]
        return np.array(is_required)[keys] if any(is_required) else None

    @cached_property
    def _access_classes(self) -> tuple[Ints, list[ReservationAccess]]:
        """The distinct `ReservationAccess` objects, and each row's index among them."""
        context, names = self.context, Interner[str | None]()
        name_ids = [names.intern_value(shape.reservation) for shape in context.snapshot.interners.shapes.values[:]]
        keys = context.policy_ids * len(names.values) + np.array(name_ids, np.int64)[context.columns[JobColumn.SHAPE]]
        for bounds, column in ((self._index.core_bounds, context.cores), (self._index.time_bounds, context.walltime)):
            if bounds:
                keys = keys * (len(bounds) + 1) + np.searchsorted(bounds, column)
        # One row of each key is looked up, and its access replaces it in this table.
        by_key = np.full(keys.max(initial=0) + 1, -1)
        by_key[keys] = np.arange(len(keys))
        used_keys, accesses = np.flatnonzero(by_key >= 0), Interner[ReservationAccess]()
        by_key[used_keys] = [accesses.intern_value(self._get_row_access(row)) for row in by_key[used_keys].tolist()]
        return by_key[keys], accesses.values

    def _get_row_access(self, row: int) -> ReservationAccess:
        context = self.context
        name = context.jobs[row].request.reservation
        return self._index.get_access(
            context.get_policy(row), name, context.cores.item(row), context.walltime.item(row)
        )

    @cached_property
    @override
    def equivalence_keys(self) -> Ints:
        return self._access_classes[0]

    # Filtering

    @override
    def filter_resources(self, candidate: Candidate, available: AvailableResources) -> AvailableResources:
        return self._filter_with(self._partial, candidate, available)

    def _filter_with(
        self, partial_reservations: PartialReservations, candidate: Candidate, available: AvailableResources
    ) -> AvailableResources:
        (free, mask, min_walltime), access, now = available, _get_access(candidate), self._now
        closing_times = access.get_closing_times(now)
        open_mask = closing_times >= now + candidate.walltime
        min_walltime = max(min_walltime, int(closing_times.max(where=~open_mask, initial=0)) + 1 - now)
        if self._index.partial_indexes:
            unreserved, min_end_time = partial_reservations.get_view(access).get_free_until(now + candidate.walltime)
            free = partial_reservations.limit_to_required(np.minimum(free, unreserved), access)
            min_walltime = max(min_walltime, min_end_time - now)
        return AvailableResources(free, intersect_masks(mask, open_mask), min_walltime)

    @override
    def filter_interval(
        self, candidate: Candidate, available: AvailableResources, start_time: int
    ) -> AvailableResources:
        return available.restrict_nodes(
            _get_access(candidate).get_open_nodes(start_time, start_time + candidate.walltime)
        )

    @override
    def filter_after_preemption(
        self, candidate: Candidate, available: AvailableResources, departing: Sequence[DepartingJob]
    ) -> AvailableResources:
        access = _get_access(candidate)
        available = available._replace(free=self._partial.limit_to_required(available.free, access))
        return available.restrict_nodes(access.get_closing_times(self._now) >= self._now + candidate.walltime)

    @override
    def filter_profile(self, candidate: Candidate, profile: AvailabilityProfile) -> AvailabilityProfile:
        return self._partial.get_view(_get_access(candidate))

    @override
    def record_start(self, candidate: Candidate, placement: Placement) -> None:
        self._partial.record_start(placement.claim, placement.end_time, _get_access(candidate))

    @override
    def record_preemption(self, candidate: Candidate, placement: Placement) -> None:
        """The preemptor consumes reserved amounts only once it starts."""

    @override
    def record_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        for view in self._partial.views.values():
            view.add_claim(claim, start_time, end_time)

    @override
    def record_release(self) -> None:
        self._partial.views.clear()

    # Explanation

    def _filter_idle(self, resources: ResourceView, candidate: Candidate) -> AvailableResources:
        """Return the idle `resources` that reservations leave to `candidate`, ignoring job reservations."""
        if self._idle_partial is None and self._index.partial_indexes:
            profile = build_profile(self.context.snapshot, self.node_table, self.context.policies, self._now)
            for claim, end_time in resources.started_claims:
                profile.add_claim(claim, self._now, end_time)
            self._idle_partial = self._partial.replace_profile(profile)
        return self._filter_with(self._idle_partial or self._partial, candidate, resources.idle)

    @override
    def is_rejected(self, resources: ResourceView, candidate: Candidate) -> bool:
        return not candidate.can_fit(self._filter_idle(resources, candidate))

    @override
    def assign_reasons(self, resources: ResourceView, reasons: PendingReasonBuilder, rows: Ints) -> None:
        context, remaining_tests = self.context, MAX_TESTED_GROUP_COUNT
        classes, memory = get_equivalence_classes(context), context.columns[JobColumn.TASK_MEMORY]

        def is_admitted(allocator: NodeAllocator, row: int) -> bool:
            return not self.is_rejected(resources, resources.create_candidate(row)._replace(allocator=allocator))

        for access_rows in group_rows(self.equivalence_keys, rows, classes):
            if remaining_tests <= 0:
                self._assign_reasons_by_cores(resources, reasons, access_rows)
                continue
            groups = list(group_rows(classes, access_rows, context.walltime))
            while groups:
                group, remaining_tests = groups.pop(), remaining_tests - 1
                min_memory, max_memory = int(memory[group].min()), int(memory[group].max())
                allocator = resources.create_allocator(group.item(0), min_memory)
                count = count_passing_rows(group, partial(is_admitted, allocator))
                if count < len(group):
                    shortest = resources.create_candidate(group.item(count))._replace(allocator=allocator)
                    deadline = self._find_latest_end_time(resources, shortest)
                    reasons.assign_reason(group[count:], self._create_reason(resources, shortest, deadline))
                if count and min_memory < max_memory and remaining_tests > 0:
                    group, longest_row = group[:count], group.item(count - 1)
                    if not is_admitted(resources.create_allocator(longest_row, max_memory), longest_row):
                        # Some are rejected only because they need more memory, so the group is bisected.
                        is_small = memory[group] <= (min_memory + max_memory) // 2
                        groups += [half for half in (group[is_small], group[~is_small]) if len(half)]

    def _assign_reasons_by_cores(self, resources: ResourceView, reasons: PendingReasonBuilder, rows: Ints) -> None:
        """Assign a reason to those of `rows`, which have one access, that need more cores than stay open."""
        closing_times = self._get_row_access(rows.item(0)).get_closing_times(self._now)
        order = closing_times.argsort()
        open_cores = np.append(_count_free_cores(resources, None)[order][::-1].cumsum()[::-1], 0)
        first_open = closing_times[order].searchsorted(self._now + self.context.walltime[rows])
        if len(rejected := rows[self.context.cores[rows] > open_cores[first_open]]):
            reasons.assign_reason(
                rejected, self._create_reason(resources, resources.create_candidate(rejected.item(0)), 0)
            )

    def _find_latest_end_time(self, resources: ResourceView, candidate: Candidate) -> int:
        """Return the latest end time with which `candidate` would be admitted now, or 0 if there is none."""
        now, closing_times = self._now, _get_access(candidate).get_closing_times(self._now)
        end_times = np.unique(closing_times[(closing_times > now) & (closing_times < now + candidate.walltime)])

        def is_admitted(end_time: int) -> bool:
            return not self.is_rejected(resources, candidate._replace(walltime=end_time - now))

        count = count_passing_rows(end_times, is_admitted) if len(end_times) else 0
        return end_times.item(count - 1) if count else 0

    def _create_reason(self, resources: ResourceView, candidate: Candidate, deadline: int) -> PendingReason:
        """Name the reservation that denies `candidate` the most free cores, at `deadline` if that is not 0."""
        access, reservations = _get_access(candidate), self._index.reservations
        closing_times = access.get_closing_times(self._now)
        cores = _count_free_cores(resources, candidate.allocator.request.chunks[0].node_mask)
        is_denied = closing_times == deadline if deadline else closing_times < self._now + candidate.walltime
        denied_cores = np.bincount(access.get_closing_reservations(self._now) - NO_RESERVATION, cores * is_denied, 1)[
            1:
        ]
        if denied_cores.any():
            return PendingReason(ReasonCode.RESERVATION, reservations[int(denied_cores.argmax())].name, deadline)
        if candidate.is_reservation_only:
            code = ReasonCode.RESERVATION if deadline else ReasonCode.AWAITS_RESERVATION
            return PendingReason(code, resources.get_required_reservation_name(candidate), deadline)
        indexes = [
            index for index in access.denied_partial if cores[list(self._index.reserved_nodes[index].partial)].any()
        ]
        return PendingReason(ReasonCode.RESERVATION, reservations[indexes[0]].name if indexes else "")

    @override
    def explain_rejection(self, resources: ResourceView, candidate: Candidate) -> Iterator[NodeGroup]:
        access, reservations = _get_access(candidate), self._index.reservations
        rejected = candidate.find_rejected_nodes(self._filter_idle(resources, candidate))
        nodes, start_times, _, indexes = access.list_closed_intervals(self._now)
        is_first = (start_times < self._now + candidate.walltime) & (
            start_times == access.get_closing_times(self._now)[nodes]
        )
        for index in np.unique(indexes[is_first]).tolist():
            mask = rejected & self.node_table.build_mask(nodes[is_first & (indexes == index)].tolist())
            if index == NO_RESERVATION:
                yield NodeGroup(NodeRejection.OUTSIDE, "", mask)
            else:
                yield NodeGroup(NodeRejection.RESERVED, reservations[index].name, mask)
        for index in access.denied_partial:
            mask = rejected & self.node_table.build_mask(self._index.reserved_nodes[index].partial)
            yield NodeGroup(NodeRejection.RESERVED, reservations[index].name, mask)
        yield NodeGroup(NodeRejection.OUTSIDE, "", rejected)


def _has_reservation_requests(context: SchedulingContext) -> bool:
    """Return whether a job or a policy of `context` may require a reservation."""
    return context.policies.has_required_reservations or context.snapshot.interners.has_reservation_shape


def _count_free_cores(resources: ResourceView, node_mask: Mask | None) -> Ints:
    """Return, by node, the idle cores of `resources` on the usable nodes in `node_mask`."""
    mask = intersect_masks(resources.usable_nodes, node_mask)
    return np.maximum(resources.idle.free[CORES_INDEX], 0) * (True if mask is None else mask)
