"""Backfill windows, as `showbf` lists them: the resources that a new job could get now, by walltime."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schedd.analysis.what_if import get_pending_row, plan_with_job
from schedd.model.cluster import CORES_INDEX, MEMORY_INDEX
from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import Job, JobState
from schedd.model.plan import Plan
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES, MEMORY, get_amount
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.diagnostics import PlanDiagnostics, get_diagnostics
from schedd.planner.resources.values import Candidate

_MAX_CORES = 1 << 30
_EXACT_WALLTIME_COUNT = 48
"""After this many walltimes each is at most 3/4 of the previous, so a window may be longer than reported."""


class BackfillWindow(NamedTuple):
    seconds: int
    """UNLIMITED_WALLTIME if it has no end."""
    cores: int
    """At most what the job's limits leave."""
    free: Ints
    """Amounts by resource and node; 0 on the nodes outside the window."""


def find_backfill_windows(
    plan: Plan, probe: Job, node_mask: Mask | None = None
) -> tuple[list[BackfillWindow], PendingReason | None]:
    """Return the windows on `node_mask` for tasks like `probe`'s, shortest first, and any policy that caps them."""
    # The probe is held, so that it takes no resources and displaces no job.
    plan = plan_with_job(plan, probe._replace(state=JobState.HELD, holds="u"))
    diagnostics, row, windows = get_diagnostics(plan), get_pending_row(plan, probe.id), list[BackfillWindow]()
    max_cores, reason = _get_core_limit(diagnostics, row)
    for window in _iterate_windows(diagnostics, row, probe, node_mask):
        if (cores := min(window.cores, max_cores)) > (windows[-1].cores if windows else 0):
            windows.append(window._replace(cores=cores))
    return windows[::-1], reason if max_cores <= (windows[-1].cores if windows else 0) else None


def _get_core_limit(diagnostics: PlanDiagnostics, row: int) -> tuple[int, PendingReason | None]:
    """Return the most cores that policy allows the job at `row`, and the reason."""
    context, policy = diagnostics.context, diagnostics.context.get_policy(row)
    if policy.block_reason and policy.job_credentials.queue:
        return 0, policy.block_reason
    if (head_row := diagnostics.get_head_of_line_row(policy)) is not None:
        return 0, PendingReason(ReasonCode.PRIORITY, context.jobs[head_row].id)
    limits: list[tuple[float, PendingReason | None]] = [(UNLIMITED_WALLTIME, None)]
    for rule in (*policy.limits, *policy.job_limits) if policy.job_credentials.user else ():
        remaining = max(context.limit_usage.get_remaining(rule, soft=False), 0)
        if rule.measure == CORES or (rule.measure in ("jobs", "nodes") and remaining < 1):
            limits.append((remaining, rule.get_reason(ReasonCode.LIMIT)))
    max_cores, reason = min(limits, key=lambda limit: limit[0])
    return int(max_cores), reason


def _iterate_windows(
    diagnostics: PlanDiagnostics, row: int, probe: Job, node_mask: Mask | None
) -> Iterator[BackfillWindow]:
    """Yield a window for each walltime at which more may be available, the longest first."""
    # A job reservation that waits for a job with no walltime does not end a window.
    seconds, window_count, chunk = UNLIMITED_WALLTIME - diagnostics.context.now, 0, probe.request.chunks[0]
    with diagnostics.inspect_resources() as resources:
        # Reservations may admit a job for its short walltime or its few cores.
        index = resources.reservation_index
        while seconds > 0:
            results = []
            for max_cores in (*index.core_bounds, _MAX_CORES):
                request = probe.request._replace(chunks=(chunk._replace(count=max(max_cores, 1)),))
                candidate = resources.create_candidate(row, probe._replace(request=request, walltime=seconds))
                results.append(_build_window(diagnostics, candidate, max_cores, node_mask))
            widest = max((window for window, _ in results), key=lambda window: window.cores)
            yield widest._replace(seconds=seconds if window_count else UNLIMITED_WALLTIME)
            min_walltime = min(max(walltime for _, walltime in results), seconds)
            shorter = max([min_walltime - 1, *(bound for bound in index.time_bounds if bound < seconds)])
            seconds = shorter if window_count < _EXACT_WALLTIME_COUNT else min(shorter, seconds * 3 // 4)
            window_count += 1


def _build_window(
    diagnostics: PlanDiagnostics, candidate: Candidate, max_cores: int, node_mask: Mask | None
) -> tuple[BackfillWindow, int]:
    """Return the window of `candidate`, up to `max_cores`, and the shortest walltime that gives the same."""
    request = candidate.allocator.request
    available = (
        diagnostics.get_available_resources(candidate)
        .restrict_nodes(node_mask)
        .restrict_nodes(request.chunks[0].node_mask)
    )
    free, open_mask = candidate.allocator.restrict_resources(available.free, available.mask)
    free = free.clip(0)
    if memory := get_amount(candidate.job.request.chunks[0].amounts, MEMORY):
        free[CORES_INDEX] = np.minimum(free[CORES_INDEX], free[MEMORY_INDEX] // memory)
    open_mask &= free[CORES_INDEX] > 0
    # A job stays within one placement set.
    masks = [open_mask if mask is None else open_mask & mask for mask in request.placement_sets]
    free *= max(masks, key=lambda mask: free[CORES_INDEX] @ mask, default=np.zeros_like(open_mask))
    return BackfillWindow(
        candidate.walltime, min(int(free[CORES_INDEX].sum()), max_cores), free
    ), available.min_equivalent_walltime
