"""A rough start time from the amount of work ahead, for a job too far down the queue to simulate."""

from bisect import bisect_left
from math import inf

import numpy as np

from schedd.analysis.idle_cores import FeasibleNodeGroups
from schedd.analysis.queue_position import find_rows_ahead
from schedd.analysis.what_if import get_next_inputs
from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import AllocationColumn, JobColumn
from schedd.model.columnar.table import Floats, Ints
from schedd.model.plan import Plan
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import ResourceView
from schedd.planner.resources.occupancy import get_expected_end_times
from schedd.planner.resources.profile import ResourceClaim
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import Placement
from schedd.policy.context import SchedulingContext, build_context
from schedd.policy.job_sizes import JobSizeColumns

_TRIED_WAIT_SECONDS: list[int] = [0, *np.geomspace(60, UNLIMITED_WALLTIME, 4096).astype(np.int64).tolist()]
"""Half a percent apart."""
_TIME_DEPENDENT_MEASURES = ("walltime", "core_seconds", "usage", "usage_percent")
"""A job counts against a limit on any other measure with a constant amount for as long as it runs."""


def estimate_rough_placement(plan: Plan, row: int, min_start_time: int) -> Placement | None:
    """Place the job at `row` from `min_start_time`, and after the jobs ahead of it have started."""
    rows = (plan.snapshot.find_pending_row(start.listed_id) for start in plan.starts)
    started_rows, rows_ahead = (
        np.array([entry for entry in rows if entry is not None], np.int64),
        find_rows_ahead(plan, row),
    )
    with get_diagnostics(plan).inspect_resources() as view:
        node_wait = _estimate_node_wait(view, row, started_rows, rows_ahead)
        limit_wait = _estimate_limit_wait(view.context, row, started_rows, rows_ahead)
    start_time = max(plan.now + max(node_wait, limit_wait), min_start_time)
    # The job reservations of the jobs ahead are part of that work, so the search uses fresh resources.
    context = build_context(*get_next_inputs(plan))
    next_row = context.snapshot.find_pending_row(plan.snapshot.pending.items[row].id)
    if start_time >= UNLIMITED_WALLTIME or next_row is None:
        return None
    resources = ResourceState(context, plan.reservations, context.limit_usage)
    if start_time > plan.now:
        job_slots = np.zeros_like(resources.node_table.capacity)
        job_slots[JOB_SLOTS_INDEX] = 2 * ALL_JOB_SLOTS
        resources.reserve_claim(
            ResourceClaim(np.arange(resources.node_table.node_count), job_slots), plan.now, start_time
        )
    result = resources.find_earliest_placement(resources.create_candidate(next_row))
    return result and result[0]


def _estimate_node_wait(resources: ResourceView, row: int, started_rows: Ints, rows_ahead: Ints) -> int:
    """Return the seconds until the nodes of the job at `row` have capacity beyond the jobs ahead of it."""
    context, capacity, allocator = resources.context, resources.node_table.capacity, resources.create_allocator(row)
    node_mask, columns = (
        allocator.find_feasible_nodes(capacity, resources.usable_nodes),
        context.snapshot.allocations.columns,
    )
    is_on_nodes = node_mask[columns[AllocationColumn.NODE]]
    remaining_seconds = get_expected_end_times(context.snapshot, context.policies, context.now) - context.now
    remaining_seconds = np.append(remaining_seconds[is_on_nodes], context.walltime[started_rows])

    # A job ahead competes in proportion to the fraction of its feasible cores that are on these nodes.
    fractions = np.zeros(len(rows_ahead))
    for feasible_mask, indexes, _ in FeasibleNodeGroups(resources, rows_ahead):
        fractions[indexes] = (
            capacity[CORES_INDEX] @ (feasible_mask & node_mask) / max(capacity[CORES_INDEX] @ feasible_mask, 1)
        )
    waits = [0]
    for index, _ in allocator.request.chunks[0].amounts:
        sizes = context.sizes[resources.node_table.cluster.resources[index]]
        active_sizes = np.append(
            columns[AllocationColumn.AMOUNTS + index][is_on_nodes], sizes[started_rows] * node_mask.mean()
        )
        total = float(capacity[index].sum(where=node_mask, dtype=np.float64))
        waits.append(
            _solve_wait(
                total, active_sizes, remaining_seconds, sizes[rows_ahead] * fractions, context.walltime[rows_ahead]
            )
        )
    return max(waits)


def _estimate_limit_wait(context: SchedulingContext, row: int, started_rows: Ints, rows_ahead: Ints) -> int:
    """Return the seconds until the limits of the job at `row` have capacity beyond the jobs ahead of it."""
    active_policy_ids, waits = context.snapshot.active.columns[JobColumn.CREDENTIALS], [0]
    active = JobSizeColumns.measure_active_jobs(context.snapshot, context.policies, context.now)
    remaining_seconds = np.append(active["walltime"], context.sizes["walltime"][started_rows])
    for rule in context.get_policy(row).limits:
        if rule.hard < inf and rule.measure not in _TIME_DEPENDENT_MEASURES:
            is_counted = np.array(
                [
                    any(other.counter_key == rule.counter_key for other in policy.limits)
                    for policy in context.policies.entries
                ]
            )
            sizes = context.sizes[rule.measure] * is_counted[context.policy_ids]
            active_sizes = np.append(active[rule.measure] * is_counted[active_policy_ids], sizes[started_rows])
            waits.append(
                _solve_wait(rule.hard, active_sizes, remaining_seconds, sizes[rows_ahead], context.walltime[rows_ahead])
            )
    return max(waits)


def _solve_wait(
    capacity: float, active_sizes: Floats, remaining_seconds: Floats | Ints, sizes: Floats, walltimes: Ints
) -> int:
    """Return the shortest wait with a mean load below `capacity`, if jobs of `sizes` start evenly within it."""

    def is_below_capacity(wait: int) -> bool:
        if not wait:
            return bool(active_sizes.sum() + sizes.sum() < capacity)
        fractions = np.minimum(walltimes / wait, 1)
        # `@` would start a thread pool for long columns of floats.
        active_load = (active_sizes * np.minimum(remaining_seconds / wait, 1)).sum()
        return bool(active_load + (sizes * (fractions - fractions * fractions / 2)).sum() < capacity)

    if is_below_capacity(0):
        return 0
    return _TRIED_WAIT_SECONDS[
        bisect_left(_TRIED_WAIT_SECONDS, True, 1, len(_TRIED_WAIT_SECONDS) - 1, key=is_below_capacity)
    ]
