"""A job's position in the ranked queue, and what determines it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.jobs import Job
from schedd.model.plan import Plan
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.planner.diagnostics import get_diagnostics
from schedd.policy.priority.base import UrgencyBreakdown

_MAX_NAMED_JOB_COUNT = 5


class QueuePosition(NamedTuple):
    ahead_count: int
    own_ahead_count: int
    """How many of the jobs ahead belong to the same user."""
    first_jobs: list[Job]
    """The first few of the jobs ahead."""
    eligible_count: int
    priority: float
    wait_seconds: int
    """The part of the wait that counts towards priority."""
    points: Mapping[str, float]
    """This field and the following ones are those of `RankExplanation`."""
    urgency: UrgencyBreakdown | None
    sort_keys: tuple[str, ...]
    starving: bool


def find_rows_ahead(plan: Plan, row: int) -> Ints:
    """Return the jobs that outrank the job at `row` and are eligible, or blocked by the same limit."""
    reasons, reason_ids = plan.pending_reasons
    own_reason = reasons[reason_ids[row]]
    is_competing = np.array(
        [
            reason is not None
            and (reason.code in ELIGIBLE_CODES or (reason.code is ReasonCode.LIMIT and reason == own_reason))
            for reason in reasons
        ]
    )
    higher_rows = plan.order[: int((plan.order == row).argmax())]
    return higher_rows[is_competing[reason_ids[higher_rows]]]


def get_queue_position(plan: Plan, row: int) -> QueuePosition:
    """Return the position of the job at `row` in `plan`."""
    queue, rows_ahead, (reasons, reason_ids) = (
        get_diagnostics(plan).queue,
        find_rows_ahead(plan, row),
        plan.pending_reasons,
    )
    context = queue.context
    user_ids = context.policies.get_credential_ids("user")[context.policy_ids]
    is_eligible = np.array([reason is not None and reason.code in ELIGIBLE_CODES for reason in reasons])[reason_ids]
    return QueuePosition(
        len(rows_ahead),
        int((user_ids[rows_ahead] == user_ids[row]).sum()),
        [context.jobs[other_row] for other_row in rows_ahead[:_MAX_NAMED_JOB_COUNT].tolist()],
        int(is_eligible.sum()),
        plan.priority.item(row),
        context.wait_seconds.item(row),
        *queue.priority_policy.explain_rank(row),
    )
