"""Planning again with changed inputs, and what that costs."""

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from schedd.model.columnar.job_columns import InternTables
from schedd.model.jobs import Job, JobState
from schedd.model.plan import Plan
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState, StateChange, UnconfirmedStart
from schedd.planner import create_plan
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.unconfirmed import apply_unconfirmed_starts
from schedd.policy.context import PlanInputs
from schedd.policy.priority.short_jobs import count_short_job_starts

_MAX_ADDED_VALUE_COUNT = 500
_interner_copies: WeakKeyDictionary[InternTables, tuple[int, InternTables]] = WeakKeyDictionary()
"""By the scheduler's intern tables: their size when they were copied, and the copy that what-ifs add to."""


def get_pending_row(plan: Plan, job_id: str) -> int:
    """Return the row of `job_id` in `plan`. Raise ValueError unless the job is pending."""
    if (row := plan.snapshot.find_pending_row(job_id)) is None:
        raise ValueError(f"job {job_id} is not waiting")
    return row


def get_next_inputs(plan: Plan) -> PlanInputs:
    """Return the inputs of `plan` with its starts running, as they will be when a user acts on an answer."""
    _, config, state, now, *_ = get_diagnostics(plan).context
    state = state.apply_changes(plan.changes)
    state = state.apply_changes(
        count_short_job_starts([start.job for start in plan.starts], plan.snapshot, config, state, now)
    )
    starts = {
        job.id: UnconfirmedStart(allocation, now, job.start_count, job.array_id, subjob_index or 0)
        for job, allocation, _, subjob_index in plan.starts
    }
    snapshot = plan.snapshot
    if starts:
        snapshot = apply_unconfirmed_starts(snapshot, SchedulerState(unconfirmed_starts=starts), JobState.RUNNING)
    # A forced run applies to one iteration.
    overrides = {job_id: entry._replace(force_run=None) for job_id, entry in state.job_overrides.items()}
    return PlanInputs(snapshot, config, replace(state, unconfirmed_starts={}, job_overrides=overrides), now)


def plan_with_changes(inputs: PlanInputs, job: Job, changes: Iterable[StateChange] = ()) -> Plan:
    """Plan on `inputs` with `job` added or replaced, and with `changes` applied to the state."""
    snapshot = replace(inputs.snapshot, interners=_get_interner_copy(inputs.snapshot.interners))
    return create_plan(
        snapshot.apply_updates(jobs=[job]), inputs.config, inputs.state.apply_changes(changes), inputs.now
    )


def plan_with_job(plan: Plan, job: Job) -> Plan:
    """Return the plan that would follow `plan` if `job` were added or replaced."""
    return plan_with_changes(get_next_inputs(plan), job)


def _get_interner_copy(interners: InternTables) -> InternTables:
    """Return a copy of `interners`, where each added value would slow every iteration of the scheduler.

    The copy is reused while it is current, because the planner's caches are keyed by it.
    """
    size = len(interners)
    copied_size, copy = _interner_copies.get(interners, (None, interners))
    if copied_size != size or len(copy) > size + _MAX_ADDED_VALUE_COUNT:
        _, copy = _interner_copies[interners] = size, interners.copy_tables()
    return copy


def get_min_plan_cost(snapshot: Snapshot) -> int:
    """Return the least cost of a plan for `snapshot`, in budget units of some tens of microseconds."""
    return 10 + len(snapshot.pending) // 200 + (len(snapshot.allocations) + len(snapshot.nodes)) // 100


def get_plan_cost(plan: Plan) -> int:
    """Return the cost of `plan` so far, in the units of `get_min_plan_cost`."""
    search_cost = 4 + len(plan.snapshot.allocations) // 200
    return get_min_plan_cost(plan.snapshot) + get_diagnostics(plan).search_count * search_cost + 3 * len(plan.starts)
