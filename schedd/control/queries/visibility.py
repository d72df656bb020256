"""Decides which reservations a caller may see. Every query and page that names a reservation uses it."""

from collections.abc import Iterator, Sequence

from schedd.analysis.node_rejections import find_suitable_nodes
from schedd.control.registry import Caller, QueryContext, Role
from schedd.model.jobs import Job
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.reservations import Reservation
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import ResourceView
from schedd.planner.resources.reservation_index import NO_RESERVATION
from schedd.policy.reservations import get_admission, matches_name

_RESERVATION_REASON_CODES = (ReasonCode.RESERVATION, ReasonCode.AWAITS_RESERVATION)


def find_visible_reservations(context: QueryContext) -> list[Reservation]:
    """Return all reservations for a viewer; otherwise those that admit the caller or affect their jobs."""
    hidden_names = find_hidden_reservation_names(context)
    return [reservation for reservation in context.plan.reservations if reservation.name not in hidden_names]


def find_hidden_reservation_names(context: QueryContext) -> set[str]:
    """Return the names of the plan's reservations that `context.caller` may not see."""
    caller = context.caller
    if caller.role >= Role.VIEWER:
        return set()
    hidden = [reservation for reservation in context.plan.reservations if not _can_admit(reservation, caller)]
    hidden_names = {reservation.name for reservation in hidden}
    if hidden and caller.user:
        own_jobs = [job for job in context.plan.snapshot.jobs.values() if caller.is_user(job.credentials.user)]
        hidden_names.difference_update(
            _find_names_admitting_jobs(context, hidden, own_jobs),
            _find_names_in_job_history(context, own_jobs),
            _find_names_delaying_jobs(context, own_jobs),
        )
    return hidden_names


def redact_reason(reason: PendingReason, hidden_names: set[str]) -> PendingReason:
    """Return `reason` without its subject if that is a reservation in `hidden_names`."""
    is_hidden = reason.code in _RESERVATION_REASON_CODES and reason.subject in hidden_names
    return reason._replace(subject="") if is_hidden else reason


def _can_admit(reservation: Reservation, caller: Caller) -> bool:
    """Return whether `reservation` admits a job of `caller` by user, group, choice of queue or job size."""
    queues = [rule.name.rstrip("*") for rule in reservation.access if rule.credential == "queue"]
    return any(
        get_admission(reservation, {"user": caller.user, "group": caller.group, "queue": queue}, reservation.name, 0)
        for queue in ("", *queues)
    )


def _find_names_admitting_jobs(
    context: QueryContext, reservations: Sequence[Reservation], jobs: Sequence[Job]
) -> Iterator[str]:
    """Yield the names of the `reservations` that admit one of `jobs`, or that one of them must run in."""
    for credentials, requested_name in {(job.credentials, job.request.reservation) for job in jobs}:
        policy = context.cache.get_policy(credentials)
        required_name = requested_name or policy.reservation
        for reservation in reservations:
            is_required = required_name and matches_name(reservation, required_name)
            if is_required or get_admission(reservation, policy.credentials, reservation.name, 0):
                yield reservation.name


def _find_names_in_job_history(context: QueryContext, jobs: Sequence[Job]) -> Iterator[str]:
    """Yield the names of the reservations that have delayed the reserved start of one of `jobs`."""
    if (history := context.history) is not None:
        yield from (
            delay.cause for job in jobs for delay in history.list_delays(job) if delay.delay_type == "reservation"
        )


def _find_names_delaying_jobs(context: QueryContext, jobs: Sequence[Job]) -> set[str]:
    """Return the names of the reservations that delay a pending job in `jobs`.

    A reservation does so if the job's pending reason names it, or if it excludes the job from a suitable node
    before the job would end, were it to start now or at the start of its job reservation.
    """
    plan = context.plan
    start_times = {
        job.id: start_time for job, start_time, *_ in plan.job_reservations if start_time < UNLIMITED_WALLTIME
    }
    names = set()
    rows_by_equivalence_class = {}
    for job in jobs:
        if (row := plan.snapshot.find_pending_row(job.id)) is None or job.error_message:
            continue
        if (reason := plan.get_pending_reason(job.id)) and reason.code in _RESERVATION_REASON_CODES:
            names.add(reason.subject)
        start_time = start_times.get(job.id, plan.now)
        rows_by_equivalence_class[job.credentials, job.request, job.walltime, start_time] = row
    with get_diagnostics(plan).inspect_resources() as resources:
        for (*_, start_time), row in rows_by_equivalence_class.items():
            names.update(_find_names_excluding_job(resources, row, start_time))
    return names


def _find_names_excluding_job(resources: ResourceView, row: int, start_time: int) -> Iterator[str]:
    """Yield the names of reservations that exclude job `row` before a run from `start_time` would end."""
    candidate, reservation_index = resources.create_candidate(row), resources.reservation_index
    assert candidate.access is not None
    end_time, node_mask = start_time + candidate.walltime, find_suitable_nodes(candidate.allocator)
    intervals = candidate.access.list_closed_intervals(resources.now)
    overlap_mask = node_mask[intervals.node] & (intervals.start_time < end_time)
    for index in set(intervals.reservation[overlap_mask].tolist()) - {NO_RESERVATION}:
        yield reservation_index.reservations[index].name
    for index in candidate.access.denied_partial:
        reservation = reservation_index.reservations[index]
        is_overlapping = any(begin < end_time and end > resources.now for begin, end in reservation.intervals)
        if is_overlapping and node_mask[list(reservation_index.reserved_nodes[index].partial)].any():
            yield reservation.name
