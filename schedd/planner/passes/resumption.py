"""Resuming the jobs that schedd has suspended."""

import numpy as np

from schedd.model.cluster import CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Mask
from schedd.model.plan import ResumeAction
from schedd.model.units import MAX_START_TIME
from schedd.planner.passes.pass_state import PassState
from schedd.planner.passes.victims import select_suspendable_amounts
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.placement.request import compile_request
from schedd.planner.resources.profile import ResourceClaim
from schedd.policy.stop_records import is_resumable

_MIN_REMAINING_SECONDS = 60
_MAX_TRIED_START_TIMES = 64


def resume_suspended_jobs(state: PassState) -> None:
    """Resume each suspended job whose cores are free, and reserve the cores of the others."""
    active = state.context.snapshot.active
    rows = (active.columns[JobColumn.SPECIAL] == JobColumn.SUSPENDED).nonzero()[0].tolist()
    rows = [row for row in rows if is_resumable(active.items[row], state.context.state)]
    if rows and state.preemption.preemptor_mask is not None:
        _start_preemptors_first(state, rows, state.preemption.preemptor_mask)
    for row in rows:
        if state.limit_usage.can_resume(row):
            _resume_or_reserve(state, row)


def _start_preemptors_first(state: PassState, suspended_rows: list[int], preemptor_mask: Mask) -> None:
    """Start preemptors on the nodes of `suspended_rows`, which they would otherwise suspend again."""
    context, resources, active = state.context, state.resources, state.context.snapshot.active
    nodes_by_policy_id: dict[int, Mask] = {}
    for row in suspended_rows:
        policy_id = active.columns.item(JobColumn.CREDENTIALS, row)
        nodes = resources.node_table.get_host_mask(task.node for task in active.items[row].allocation)
        nodes_by_policy_id[policy_id] = nodes_by_policy_id.get(policy_id, False) | nodes
    all_nodes = np.logical_or.reduce(list(nodes_by_policy_id.values()))
    rows = state.rows[
        preemptor_mask[state.rows] & ~np.isin(state.rows, [*state.started_rows, *state.preemption.reservations])
    ]
    rows = rows[context.cores[rows] <= resources.profile.free[CORES_INDEX].clip(0) @ all_nodes]
    for row in rows[: context.config.scheduling.search_budget].tolist():
        if row not in state.job_reservations.hard and state.limit_usage.is_within_limits(row, soft=True):
            candidate, mask = resources.create_candidate(row), all_nodes
            for policy_id, nodes in nodes_by_policy_id.items():
                if not state.preemption.victim_selector.can_preempt(candidate.policy_id, policy_id):
                    mask = mask & ~nodes
            state.start_out_of_order(candidate, resources.get_available_resources(candidate).restrict_nodes(mask))


def _resume_or_reserve(state: PassState, active_row: int) -> None:
    """Resume the suspended job at `active_row`, or reserve its cores from when they are free."""
    context, resources, table = state.context, state.resources, state.resources.node_table
    job, stop_records = context.snapshot.active.items[active_row], context.state.stop_records
    policy = context.policies.entries[context.snapshot.active.columns[JobColumn.CREDENTIALS, active_row]]
    allocator = NodeAllocator(table, compile_request(table, job.request, policy.constraints))
    if not job.allocation or (claim := resources.build_claim(job.allocation, allocator)) is None:
        return
    nodes, amounts = claim = ResourceClaim(claim.nodes, select_suspendable_amounts(claim.amounts))
    if resources.usable_nodes is not None and not resources.usable_nodes[nodes].all():
        return
    required = amounts.copy()
    required[JOB_SLOTS_INDEX] = np.maximum(
        required[JOB_SLOTS_INDEX], allocator.request.slot_requirement.required[nodes]
    )
    walltime = policy.get_walltime(job)
    elapsed_seconds = stop_records[job.id].request_time - job.start_time if job.id in stop_records else 0
    remaining_seconds = max(walltime - elapsed_seconds, _MIN_REMAINING_SECONDS)
    access, steps = resources.get_access(job, policy, walltime), resources.profile.get_step_function()
    start_times = np.unique(steps.start_time[np.isin(steps.node, nodes) & (steps.start_time <= MAX_START_TIME)])
    for start_time in start_times[:_MAX_TRIED_START_TIMES].tolist():
        end_time = access.limit_end_time(start_time, start_time + remaining_seconds)
        is_free = (steps.get_min_free(start_time, end_time)[:, nodes] >= required) | (required == 0)
        if is_free.all() and access.get_open_nodes(start_time, end_time)[nodes].all():
            state.limit_usage.add_resumed(active_row)
            if start_time == context.now:
                resources.occupy_claim(claim, end_time)
                state.actions.append(ResumeAction(job))
            else:
                resources.reserve_claim(claim, start_time, end_time)
            return
