"""Every cause that keeps one job pending. The plan's own reason is only the first of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from schedd.analysis.queue_position import find_rows_ahead
from schedd.model.plan import Plan
from schedd.model.reasons import ELIGIBLE_CODES, DetailedReason, PendingReason, ReasonCode
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.eligibility import ELIGIBILITY_CHECKS
from schedd.planner.filters.base import NodeGroup, NodeRejection, ResourceView
from schedd.planner.placement.satisfiability import find_scarce_resource
from schedd.planner.resources.reservation_index import NO_RESERVATION, ReservationAccess
from schedd.planner.resources.values import Candidate, intersect_masks

_MAX_NAMED_COUNT = 5
"""Of reservations, and of job reservations."""


def list_detailed_reasons(
    plan: Plan, resources: ResourceView, candidate: Candidate, node_groups: Sequence[NodeGroup], start_time: int | None
) -> list[DetailedReason]:
    """Return the reasons of `candidate`, the plan's own first. `start_time` is its estimated start."""
    row, context = candidate.row, get_diagnostics(plan).context
    own = plan.get_pending_reason(candidate.job.id)
    if own is None or own.code is ReasonCode.PREEMPTING:
        return [] if own is None else [DetailedReason(own)]
    details = [detail for check in ELIGIBILITY_CHECKS for detail in check.explain_job(context, row)]
    details += _explain_idle_limit(plan, row, own)
    if candidate.job.error_message:
        details = [detail for detail in details if detail.reason.code is not ReasonCode.UNSATISFIABLE]
    elif all(detail.reason.code is not ReasonCode.UNSATISFIABLE for detail in details):
        details += _explain_placement(plan, resources, candidate, node_groups, start_time)
        details += _explain_order(plan, row)
    # For an eligible job, the analysis above is more exact than the plan's bulk one.
    key_length = 2 if own.code is ReasonCode.LIMIT else 1
    is_covered = own.code in ELIGIBLE_CODES or any(detail.reason[:key_length] == own[:key_length] for detail in details)
    if not (details and is_covered):
        details.append(DetailedReason(own))
    return sorted(dict.fromkeys(details), key=lambda detail: (detail.reason != own, detail.reason.code != own.code))


def _explain_idle_limit(plan: Plan, row: int, own: PendingReason) -> Iterator[DetailedReason]:
    """If the reason `own` of the job at `row` is an idle limit, yield it with the usage of the jobs ahead."""
    queue = get_diagnostics(plan).queue
    context = queue.context
    for rule in context.get_policy(row).idle_limits:
        if own in (rule.get_reason(ReasonCode.LIMIT, soft) for soft in (False, True)):
            is_counted = np.array(
                [
                    any(other.counter_key == rule.counter_key for other in policy.idle_limits)
                    for policy in context.policies.entries
                ]
            )
            rows, sizes = find_rows_ahead(plan, row), context.sizes[rule.measure]
            rows = rows[is_counted[context.policy_ids[rows]] & queue.block_reasons.unassigned_mask[rows]]
            yield DetailedReason(own, sizes.item(row), float(sizes[rows].sum()))


def _explain_placement(
    plan: Plan, resources: ResourceView, candidate: Candidate, node_groups: Sequence[NodeGroup], start_time: int | None
) -> Iterator[DetailedReason]:
    """Yield the causes for which `candidate` does not fit now, if it does not."""
    if candidate.can_fit(get_diagnostics(plan).get_available_resources(candidate, may_override=True)):
        return
    allocator, table, free = candidate.allocator, resources.node_table, resources.idle.free
    usable_nodes = resources.get_usable_nodes(candidate.row)
    if not allocator.can_fit(table.capacity, usable_nodes):
        yield DetailedReason(PendingReason(ReasonCode.NODES_DOWN))
    elif not allocator.can_fit(free, usable_nodes):
        name, mask = (
            find_scarce_resource(allocator, free, usable_nodes),
            allocator.find_feasible_nodes(table.capacity, usable_nodes),
        )
        free_amount = float(free[table.cluster.resource_indexes[name]].clip(0).sum(where=mask, dtype=np.float64))
        yield DetailedReason(
            PendingReason(ReasonCode.RESOURCES, name), candidate.job.request.get_total(name), free=free_amount
        )
    elif any(group.rejection is NodeRejection.UNSHARED for group in node_groups):
        yield DetailedReason(PendingReason(ReasonCode.RESOURCES, "nodes"))

    if candidate.is_reservation_only:
        yield DetailedReason(
            PendingReason(ReasonCode.AWAITS_RESERVATION, resources.get_required_reservation_name(candidate))
        )
    if candidate.access is not None:
        yield from _explain_reservations(resources, candidate, candidate.access, node_groups, start_time)
    intervals = {job.id: (start, start + job.walltime) for job, start, *_ in plan.job_reservations}
    for group in [group for group in node_groups if group.rejection is NodeRejection.JOB_RESERVATION][
        :_MAX_NAMED_COUNT
    ]:
        interval = intervals.get(group.subject, (plan.now, plan.now)) if group.subject else None
        yield DetailedReason(PendingReason(ReasonCode.PRIORITY, group.subject), interval=interval)


def _explain_reservations(
    resources: ResourceView,
    candidate: Candidate,
    access: ReservationAccess,
    node_groups: Sequence[NodeGroup],
    start_time: int | None,
) -> list[DetailedReason]:
    """Return the reservations that deny `candidate` free nodes or the idle cluster, or end at `start_time`."""
    allocator, capacity, usable_nodes = candidate.allocator, resources.node_table.capacity, resources.usable_nodes
    now, end_time = resources.now, resources.now + candidate.walltime
    closed = access.list_closed_intervals(now)
    is_decisive = closed.end_time == (start_time or 0)
    open_mask = intersect_masks(usable_nodes, access.get_closing_times(now) >= end_time)
    if allocator.can_fit(capacity, usable_nodes) and not allocator.can_fit(capacity, open_mask):
        is_decisive |= closed.start_time < end_time
    is_decisive &= allocator.find_feasible_nodes(capacity, usable_nodes)[closed.node]
    indexes = set(closed.reservation[is_decisive].tolist()) - {NO_RESERVATION}
    names = {group.subject for group in node_groups if group.rejection is NodeRejection.RESERVED}
    details = [
        DetailedReason(PendingReason(ReasonCode.RESERVATION, reservation.name), interval=min(intervals))
        for index, reservation in enumerate(resources.reservation_index.reservations)
        if (index in indexes or reservation.name in names)
        and (intervals := [interval for interval in reservation.intervals if interval[1] > now])
    ]
    return sorted(details, key=lambda detail: detail.interval or ())[:_MAX_NAMED_COUNT]


def _explain_order(plan: Plan, row: int) -> Iterator[DetailedReason]:
    """Yield the higher-ranked job that the job at `row` may not overtake, if there is one."""
    diagnostics = get_diagnostics(plan)
    jobs, policy = diagnostics.context.jobs, diagnostics.context.get_policy(row)
    head_row = diagnostics.get_head_of_line_row(policy)
    if head_row is not None and (plan.order == head_row).argmax() < (plan.order == row).argmax():
        yield DetailedReason(PendingReason(ReasonCode.PRIORITY, jobs[head_row].id))
    elif "no_backfill" in policy.flags and len(rows_ahead := find_rows_ahead(plan, row)):
        yield DetailedReason(PendingReason(ReasonCode.PRIORITY, jobs[rows_ahead.item(0)].id))
