"""The complete explanation of one pending job, which `checkjob` shows."""

from typing import NamedTuple

from schedd.analysis.detailed_reasons import list_detailed_reasons
from schedd.analysis.node_rejections import group_nodes_by_rejection
from schedd.analysis.queue_position import QueuePosition, get_queue_position
from schedd.analysis.start_estimate import StartEstimate, estimate_start
from schedd.analysis.suggestions import Suggestion, find_suggestions
from schedd.analysis.what_if import get_pending_row
from schedd.model.plan import Plan
from schedd.model.reasons import PERMANENT_CODES, DetailedReason, PendingReason
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import NodeGroup


class Explanation(NamedTuple):
    reason: PendingReason | None
    """The plan's reason; None if the plan starts the job."""
    is_permanent: bool
    """The job cannot start unless it, the cluster or the policy changes."""
    detailed_reasons: list[DetailedReason]
    node_groups: list[NodeGroup]
    queue_position: QueuePosition
    estimate: StartEstimate
    suggestions: list[Suggestion]


def explain_job(plan: Plan, job_id: str) -> Explanation:
    """Explain why `job_id` is pending in `plan`. Raise ValueError if it is not in the plan's pending jobs."""
    row, reason, estimate = get_pending_row(plan, job_id), plan.get_pending_reason(job_id), estimate_start(plan, job_id)
    with get_diagnostics(plan).inspect_resources() as resources:
        candidate = resources.create_candidate(row)
        has_valid_request = reason is not None and not candidate.job.error_message
        node_groups = group_nodes_by_rejection(plan, resources, candidate) if has_valid_request else []
        details = list_detailed_reasons(plan, resources, candidate, node_groups, estimate.start_time)
        suggestions = find_suggestions(plan, resources, row, details, estimate.start_time)
    is_permanent = any(detail.reason.code in PERMANENT_CODES for detail in details)
    return Explanation(reason, is_permanent, details, node_groups, get_queue_position(plan, row), estimate, suggestions)
