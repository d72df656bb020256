"""One attempt to start one job, and its result."""

from enum import Enum, auto
from typing import NamedTuple

from schedd.planner.passes.pass_state import PassState
from schedd.planner.passes.soft_reservations import SoftJobReservation, subtract_soft_reservations
from schedd.planner.resources.values import AvailableResources, Candidate, Placement


class FailureCause(Enum):
    """The first restriction under which a job does not fit, from the most general to the most job-specific."""

    IDLE_RESOURCES = auto()
    JOB_RESERVATIONS = auto()
    NODE_FILTERS = auto()
    SOFT_RESERVATIONS = auto()


class Started(NamedTuple):
    placement: Placement
    has_more_subjobs: bool


class Unschedulable(NamedTuple):
    cause: FailureCause
    available: AvailableResources
    """The resources in which the job does not fit."""
    soft_reservations: tuple[SoftJobReservation, ...] = ()
    """Those that were subtracted from `available`."""


def try_start(candidate: Candidate, state: PassState, reservation_stop_index: int) -> Started | Unschedulable:
    """Start `candidate` if it fits beside the reservations of the jobs before `reservation_stop_index`."""
    result = _find_placement(candidate, state, reservation_stop_index)
    state.last_attempt_succeeded = isinstance(result, Placement)
    return Started(result, state.start_job(candidate, result)) if isinstance(result, Placement) else result


def _find_placement(candidate: Candidate, state: PassState, stop_index: int) -> Placement | Unschedulable:
    resources, table, walltime = state.resources, state.job_reservations, candidate.walltime
    # While jobs start one after another, the tests below would only repeat the work of placing them.
    if (
        state.last_attempt_succeeded
        and len(candidate.allocator.request.chunks) == 1
        and table.is_complete_before(stop_index)
        and (placement := resources.place_now(candidate, resources.get_available_resources(candidate)))
    ):
        return placement
    if not candidate.can_fit(resources.idle):
        return Unschedulable(FailureCause.IDLE_RESOURCES, resources.idle)

    table.make_reservations(stop_index, candidate)
    unreserved = resources.get_unreserved_resources(walltime)
    filtered = resources.apply_node_filters(candidate, unreserved)
    soft = table.list_soft_reservations(candidate.row)
    if placement := resources.place_now(candidate, subtract_soft_reservations(filtered, soft, resources.now, walltime)):
        return placement
    undelayable = tuple(entry for entry in soft if not entry.can_be_delayed_by(candidate.row))
    available = subtract_soft_reservations(filtered, undelayable, resources.now, walltime)
    if len(undelayable) < len(soft) and (placement := resources.place_now(candidate, available)):
        return placement

    if resources.node_filters and not candidate.can_fit(unreserved):
        return Unschedulable(FailureCause.JOB_RESERVATIONS, unreserved)
    if available.free is not filtered.free:
        return Unschedulable(FailureCause.SOFT_RESERVATIONS, available, undelayable)
    return Unschedulable(
        FailureCause.NODE_FILTERS if resources.node_filters else FailureCause.JOB_RESERVATIONS, filtered
    )
