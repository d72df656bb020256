"""Confirming or denying the reservations that users request from the server with `pbs_rsub`."""

from schedd.model.columnar.job_columns import AllocationColumn
from schedd.model.jobs import shorten_job_id
from schedd.model.plan import ReservationDecision
from schedd.model.requests import Allocation
from schedd.model.reservations import Reservation, ReservationRequest
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.filters.partial_reservations import PartialReservations
from schedd.planner.passes.pass_state import PassState
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.placement.request import compile_request
from schedd.planner.placement.scoring import NodeScorer
from schedd.planner.resources.occupancy import get_expected_end_times
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.reservation_index import ReservationAccess, get_reservation_index
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import Placement, intersect_masks
from schedd.policy.effective import NodeConstraints


def decide_reservation_requests(state: PassState) -> None:
    """Add a `ReservationDecision` to `state` for each reservation that the server wants confirmed."""
    for request in state.context.snapshot.reservation_requests:
        state.actions.append(ReservationDecision(request.id, _place_reservation(state.resources, request)))


def _place_reservation(resources: ResourceState, request: ReservationRequest) -> tuple[Allocation, ...]:
    """Reserve and return an allocation for each interval of `request`, or none unless all of them fit."""
    table, now = resources.node_table, resources.now
    if request.error_message or not table.node_count:
        return ()
    reservations = resources.reservation_index.reservations
    # A request to alter a reservation does not compete with that reservation or with its jobs.
    altered = {
        entry
        for entry in reservations
        if entry.origin == "server" and shorten_job_id(entry.name) == shorten_job_id(request.id)
    }
    index = get_reservation_index(table, tuple(entry for entry in reservations if entry not in altered))
    no_access = ReservationAccess(index, {}, None, 1 << 62, UNLIMITED_WALLTIME)
    profile = PartialReservations(resources.context, index, _release_jobs_in(resources, altered)).get_view(no_access)
    allocator = NodeAllocator(table, compile_request(table, request.request, NodeConstraints()))
    placements = []
    for start_time, end_time in request.intervals:
        start_time = max(start_time, now)
        free = profile.get_step_function().get_min_free(start_time, max(end_time, start_time + 1))
        mask = intersect_masks(resources.usable_nodes, no_access.get_open_nodes(start_time, end_time))
        if (
            end_time <= now
            or (assignments := allocator.assign_chunks(free, mask, NodeScorer(table, free, None, None))) is None
        ):
            return ()
        allocation = allocator.build_allocation(assignments, request.request)
        placements.append(Placement(start_time, end_time, allocator.build_claim(assignments), allocation))
    for start_time, end_time, claim, _ in placements:
        resources.reserve_claim(claim, start_time, end_time)
    return tuple(placement.allocation for placement in placements)


def _release_jobs_in(resources: ResourceState, reservations: set[Reservation]) -> AvailabilityProfile:
    """Return the profile of `resources` as if the jobs in the queues of `reservations` were not running."""
    queues = {rule.name for reservation in reservations for rule in reservation.access}
    if not queues:
        return resources.profile
    context, profile = resources.context, resources.profile.copy()
    columns, end_times = (
        context.snapshot.allocations.columns,
        get_expected_end_times(context.snapshot, context.policies, context.now),
    )
    for row, job in enumerate(context.snapshot.allocations.items):
        if job.credentials.queue in queues:
            claim = ResourceClaim(columns[AllocationColumn.NODE, [row]], columns[AllocationColumn.AMOUNTS :, [row]])
            profile.remove_claim(claim, context.now, end_times.item(row))
    return profile
