"""The reason of every job that stays pending.

The pass prunes most jobs without an attempt, and later starts change what the earlier jobs lack. So reasons
are assigned in bulk, from the resources that are free when the pass ends.
"""

from collections.abc import Sequence

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.plan import JobReservation, PendingReasonTable
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES, MEMORY
from schedd.planner.passes.pass_state import PassState
from schedd.planner.placement.equivalence import count_passing_rows, get_equivalence_classes, group_rows
from schedd.planner.placement.satisfiability import find_scarce_resource
from schedd.planner.resources.resource_state import ResourceState
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.dependencies import DependencyChecker
from schedd.policy.eligibility.limit_checks import assign_limit_reasons, create_array_limit_reason
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


def compute_pending_reasons(
    state: PassState, context: SchedulingContext, job_reservations: Sequence[JobReservation]
) -> PendingReasonTable:
    """Return the reasons after the pass `state`. `context` has the limit usage that the pass left."""
    resources, blocked = state.resources, state.queue.block_reasons
    reasons = PendingReasonBuilder(list(blocked.reasons), blocked.reason_ids.copy())
    if len(context.snapshot.finished):
        dependencies = DependencyChecker(context.snapshot)
        for reason_id in np.flatnonzero(np.bincount(reasons.reason_ids)).tolist():
            if (reason := reasons.reasons[reason_id]) is not None:
                reasons.reasons[reason_id] = dependencies.refine_reason(reason)
    reasons.assign_reason(list(state.preemption.reservations), PendingReason(ReasonCode.PREEMPTING))
    pending_mask = np.ones(len(context.jobs), np.bool_)
    pending_mask[state.started_rows] = False
    assign_limit_reasons(context, reasons, pending_mask, soft=context.config.scheduling.backfill == "none")
    if state.nodes_down_mask is not None:
        reasons.assign_reason(np.flatnonzero(state.nodes_down_mask), PendingReason(ReasonCode.NODES_DOWN))

    unschedulable_mask = pending_mask & reasons.unassigned_mask
    _assign_awaiting_reasons(resources, reasons, unschedulable_mask)
    _assign_resource_reasons(resources, reasons, np.flatnonzero(unschedulable_mask & reasons.unassigned_mask))
    for node_filter in resources.node_filters:
        node_filter.assign_reasons(resources, reasons, np.flatnonzero(unschedulable_mask & reasons.unassigned_mask))
    _assign_priority_reasons(state, reasons, unschedulable_mask, job_reservations)

    # A job reservation tells more than a lack of resources, but less than a reservation that causes both.
    for job, start_time, *_ in job_reservations:
        row = context.snapshot.find_pending_row(job.id)
        if row is not None and start_time > context.now and unschedulable_mask[row]:
            reason = reasons.get_reason(row)
            if reason is not None and reason.code in (ReasonCode.RESOURCES, ReasonCode.PRIORITY):
                reasons.replace_reason(row, PendingReason(ReasonCode.JOB_RESERVATION, value=start_time))

    reasons.reason_ids[state.started_rows] = 0
    for row in state.started_subjob_counts.keys() & state.started_rows:
        subjobs = context.jobs[row].subjobs
        if subjobs and subjobs.max_running is not None and subjobs.subjob_count > state.started_subjob_counts[row]:
            reasons.replace_reason(row, create_array_limit_reason(subjobs.max_running))
    return PendingReasonTable(reasons.reasons, reasons.reason_ids)


def _assign_awaiting_reasons(resources: ResourceState, reasons: PendingReasonBuilder, mask: Mask) -> None:
    """Assign a reason to the jobs in `mask` that must run in a reservation, while none of theirs is active."""
    if resources.reservation_only_mask is None:
        return

    def get_reason(key: int) -> PendingReason | None:
        candidate, now = resources.create_candidate(int((resources.equivalence_keys == key).argmax())), resources.now
        if candidate.access is None or (candidate.access.get_closing_times(now) > now).any():
            return None
        return PendingReason(ReasonCode.AWAITS_RESERVATION, resources.get_required_reservation_name(candidate))

    reasons.assign_by_group(mask & resources.reservation_only_mask, resources.equivalence_keys, get_reason)


def _assign_resource_reasons(resources: ResourceState, reasons: PendingReasonBuilder, rows: Ints) -> None:
    """Assign a reason to those of `rows` that do not fit in the idle resources."""
    context, (free, mask, _) = resources.context, resources.idle
    task_memory, free_cores = context.columns[JobColumn.TASK_MEMORY], np.maximum(free[CORES_INDEX], 0)
    is_too_wide = context.cores[rows] > (free_cores.sum() if mask is None else free_cores @ mask)
    reasons.assign_reason(rows[is_too_wide], PendingReason(ReasonCode.RESOURCES, CORES))
    for group in group_rows(get_equivalence_classes(context), rows[~is_too_wide], task_memory):
        allocator = resources.create_allocator(group.item(0), task_memory=0)
        if not allocator.can_fit(free, mask):
            reasons.assign_reason(
                group, PendingReason(ReasonCode.RESOURCES, find_scarce_resource(allocator, free, mask))
            )
        elif task_memory[group[-1]]:
            fit_count = count_passing_rows(group, lambda row: resources.create_allocator(row).can_fit(free, mask))
            reasons.assign_reason(group[fit_count:], PendingReason(ReasonCode.RESOURCES, MEMORY))


def _assign_priority_reasons(
    state: PassState, reasons: PendingReasonBuilder, mask: Mask, job_reservations: Sequence[JobReservation]
) -> None:
    """Assign a reason to the remaining jobs in `mask`, which fit now but would delay a higher-ranked job."""
    context = state.context

    def get_reason(policy_id: int) -> PendingReason | None:
        row = state.head_of_line.get_row(context.policies.entries[policy_id])
        return None if row is None else PendingReason(ReasonCode.PRIORITY, context.jobs[row].id)

    if state.head_of_line.has_jobs:
        reasons.assign_by_group(mask, context.policy_ids, get_reason)
    rows = np.flatnonzero(mask & reasons.unassigned_mask)
    if len(job_reservations) == 1:
        job_id = job_reservations[0].job.id
        other_rows = rows[rows != context.snapshot.find_pending_row(job_id)]
        reasons.assign_reason(other_rows, PendingReason(ReasonCode.PRIORITY, job_id))
    reasons.assign_reason(rows, PendingReason(ReasonCode.PRIORITY))
