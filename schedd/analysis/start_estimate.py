"""Start time estimates: the planner is run forward in time, with every job using its whole walltime."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from schedd.analysis.backlog import estimate_rough_placement
from schedd.analysis.queue_position import find_rows_ahead
from schedd.analysis.what_if import get_min_plan_cost, get_next_inputs, get_pending_row, get_plan_cost
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.jobs import JobState
from schedd.model.nodes import NodeState
from schedd.model.plan import JobReservation, Plan, StopAction
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.model.requests import Allocation
from schedd.model.snapshot import Snapshot
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner import create_plan
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.resources.occupancy import get_expected_end_times
from schedd.policy.context import PlanInputs
from schedd.policy.policy_table import get_policy_table
from schedd.policy.start_failures import list_retry_times

BUDGET = 700
"""In the units of `get_plan_cost`."""
_MIN_PLAN_COUNT = 12
"""Fewer plans would seldom reach a job's start, so the simulation is not begun."""
_TIMED_CODES = (ReasonCode.START_TIME, ReasonCode.DEFERRED)


class StartEstimate(NamedTuple):
    start_time: int | None
    kind: Literal["now", "reservation", "estimate", "rough", "none"]
    """`estimate` is from the planner run forward; `rough` is from the amount of work ahead."""
    jobs_ahead_count: int
    allocation: Allocation = ()


def estimate_start(plan: Plan, job_id: str, budget: int = BUDGET) -> StartEstimate:
    """Estimate, within `budget`, when `job_id` of `plan` starts. For an array, that is its next subjob."""
    row, preemptions = get_pending_row(plan, job_id), get_diagnostics(plan).preemption_reservations
    reason, ahead_count = plan.get_pending_reason(job_id), len(find_rows_ahead(plan, row))
    if reason is None:
        return StartEstimate(plan.now, "now", ahead_count, find_started_allocation(plan, job_id) or ())
    if row in preemptions:
        return StartEstimate(plan.now, "reservation", ahead_count, preemptions[row].allocation)
    unknown, reservation = StartEstimate(None, "none", ahead_count), _find_job_reservation(plan, job_id)
    has_known_end = reason.code in _TIMED_CODES and reason.value
    if reason.code is ReasonCode.NODES_DOWN or not (
        has_known_end or reason.code in ELIGIBLE_CODES | {ReasonCode.LIMIT}
    ):
        return unknown
    # Placement takes longer in proportion to the number of chunks.
    budget //= 1 + len(plan.snapshot.pending.items[row].request.chunks) // 4
    # Other pending jobs can still outrank or delay a reservation that is not persistent.
    if reservation and reservation.persistent:
        estimate = StartEstimate(reservation.start_time, "estimate", ahead_count, reservation.allocation)
    else:
        estimate = _simulate_start(plan, job_id, budget, unknown)
    if estimate.start_time is None or estimate.start_time >= UNLIMITED_WALLTIME:
        return unknown
    if reservation is not None and reservation.start_time == estimate.start_time:
        return estimate._replace(kind="reservation", allocation=reservation.allocation)
    return estimate


def _simulate_start(plan: Plan, job_id: str, budget: int, unknown: StartEstimate) -> StartEstimate:
    """Plan forward from `plan` until `job_id` starts or `budget` is spent. Return `unknown` if it never starts."""
    ahead_count = unknown.jobs_ahead_count
    for future_plan in iterate_future_plans(plan, budget):
        if future_plan is None or future_plan.snapshot.find_pending_row(job_id) is None:
            return unknown
        plan = future_plan
        if (allocation := find_started_allocation(plan, job_id)) is not None:
            return StartEstimate(plan.now, "estimate", ahead_count, allocation)
    reason = plan.get_pending_reason(job_id)
    if reason is None or reason.code not in ELIGIBLE_CODES | {ReasonCode.LIMIT, *_TIMED_CODES}:
        return unknown
    if (reservation := _find_job_reservation(plan, job_id)) is not None:
        return StartEstimate(reservation.start_time, "estimate", ahead_count, reservation.allocation)
    min_start_time = int(reason.value) if reason.code in _TIMED_CODES else 0
    placement = estimate_rough_placement(plan, get_pending_row(plan, job_id), min_start_time)
    return (
        unknown
        if placement is None
        else StartEstimate(placement.start_time, "rough", ahead_count, placement.allocation)
    )


def _find_job_reservation(plan: Plan, job_id: str) -> JobReservation | None:
    return next((entry for entry in plan.job_reservations if entry.job.id == job_id), None)


def find_started_allocation(plan: Plan, job_id: str) -> Allocation | None:
    """Return the allocation on which `plan` starts `job_id`, or its first subjob; None if it does not."""
    return next((start.allocation for start in plan.starts if job_id in (start.job.id, start.job.array_id)), None)


def iterate_future_plans(plan: Plan, budget: int) -> Iterator[Plan | None]:
    """Yield a plan for each later event while `budget` lasts, and None if no further event can occur."""
    if get_min_plan_cost(plan.snapshot) * _MIN_PLAN_COUNT > budget:
        return
    inputs = get_next_inputs(plan)
    inputs = inputs._replace(snapshot=_clear_node_usage(inputs.snapshot))
    end_times: dict[str, int] = {}
    while budget > 0:
        # The first expected end is kept, or a job that overruns would never end.
        end_times = {
            job_id: min(end, end_times.get(job_id, end)) for job_id, end in _get_end_times(inputs, plan).items()
        }
        if (now := min([*end_times.values(), _find_next_timer(inputs, plan)])) >= UNLIMITED_WALLTIME:
            yield None
            return
        plan = create_plan(
            *_advance_time(inputs, now, [job_id for job_id, end in end_times.items() if end <= now], plan)
        )
        yield plan
        budget -= get_plan_cost(plan)
        inputs = get_next_inputs(plan)


def _clear_node_usage(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` without the usage that nodes report, which would outlast the jobs that cause it."""
    nodes = [
        node._replace(used=(), state=NodeState.UP if node.state is NodeState.BUSY else node.state)
        for node in snapshot.nodes
    ]
    return snapshot.apply_updates(nodes=nodes, node_metrics={}, reservation_requests=())


def _get_end_times(inputs: PlanInputs, plan: Plan) -> dict[str, int]:
    """Return each active job's expected end. A job that `plan` or an earlier one stops ends at once."""
    snapshot, config, state, now = inputs
    times = get_expected_end_times(snapshot, get_policy_table(snapshot, config), now).tolist()
    end_times = {job.id: end_time for job, end_time in zip(snapshot.allocations.items, times, strict=True)}
    stopped_ids = [*state.stop_records, *(action.job.id for action in plan.actions if isinstance(action, StopAction))]
    return end_times | {job_id: now + 1 for job_id in stopped_ids if job_id in end_times}


def _find_next_timer(inputs: PlanInputs, plan: Plan) -> int:
    """Return the next time at which something other than the end of a job may let a job start."""
    snapshot, _, state, now = inputs
    start_times = snapshot.pending.columns[JobColumn.NOT_BEFORE]
    times = [int(start_times.min(where=start_times > now, initial=UNLIMITED_WALLTIME)), *list_retry_times(state)]
    times += [edge for reservation in plan.reservations for interval in reservation.intervals for edge in interval]
    return min(time for time in times if time > now)


def _advance_time(inputs: PlanInputs, now: int, ended_ids: list[str], previous_plan: Plan) -> PlanInputs:
    """Return `inputs` at time `now`, with the jobs `ended_ids` finished."""
    snapshot = inputs.snapshot
    # A job is listed as finished once, as on a server, so that fairshare charges all of its time.
    jobs = [snapshot.jobs[job_id]._replace(state=JobState.DONE, end_time=now) for job_id in ended_ids]
    start_times = snapshot.pending.columns[JobColumn.NOT_BEFORE]
    for row in np.flatnonzero((start_times > 0) & (start_times <= now)).tolist():
        if (job := snapshot.pending.items[row]).state is JobState.WAITING:
            jobs.append(job._replace(state=JobState.QUEUED))
    removed_ids = [job.id for job in snapshot.finished.items]
    removed_ids += [
        entry.job.id
        for entry in previous_plan.actions
        if isinstance(entry, StopAction) and entry.cause == "now_or_never"
    ]
    return PlanInputs(
        snapshot.apply_updates(jobs=jobs, removed_ids=removed_ids),
        inputs.config,
        replace(inputs.state, stop_records={}),
        now,
    )
