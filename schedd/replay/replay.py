"""Runs the planner on recorded inputs and compares the result with the recorded decisions."""

import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from schedd.model.jobs import shorten_job_id
from schedd.model.plan import Plan
from schedd.model.requests import sum_by_node
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner import create_plan
from schedd.planner.validation.plan_validator import validate_plan
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import Decision, PendingSummarizer, PendingSummary, list_decisions
from schedd.recording.reader import RecordedPlan


class PlannerError(Exception):
    """The planner raised an exception, which indicates a bug in schedd."""


@dataclass(frozen=True)
class ReplayResult:
    inputs: PlanInputs
    plan: Plan
    decisions: tuple[Decision, ...]
    pending_summary: PendingSummary


class PlanDifferences(NamedTuple):
    only_recorded: list[Decision]
    only_replayed: list[Decision]
    others: list[str]


def replay_plan(inputs: PlanInputs) -> ReplayResult:
    try:
        plan = create_plan(*inputs)
        _, rejections = validate_plan(plan, inputs.config, inputs.state)
        return ReplayResult(inputs, plan, list_decisions(plan, rejections), PendingSummarizer().summarize_plan(plan))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "/".join(Path(frame.filename).parts[-2:])
        raise PlannerError(f"the planner fails with {error!r} at {location}:{frame.lineno}") from error


def build_decision_row(decision: Decision, plan: Plan) -> dict[str, Any]:
    jobs = plan.snapshot.jobs
    job = jobs.get(decision.job_id) or jobs.get(re.sub(r"\[\d+]", "[]", decision.job_id))
    return {
        "action": decision.action,
        "job": shorten_job_id(decision.job_id),
        "user": job and job.credentials.user,
        "cores": sum_by_node(decision.allocation),
        "start": decision.start_time if 0 < decision.start_time < UNLIMITED_WALLTIME else None,
        "cause": decision.cause,
        "subject": shorten_job_id(decision.subject),
        "rejected": decision.rejected,
    }


def compare_plans(recorded: RecordedPlan, replayed: ReplayResult) -> PlanDifferences:
    """Return the differences between `recorded` and `replayed`, ignoring the parts that were not recorded."""
    old: Sequence[Decision] = recorded.decisions or ()
    new: Sequence[Decision] = () if recorded.decisions is None else replayed.decisions
    others: list[str] = []
    if recorded.pending_summary is not None:
        old = (*old, *recorded.pending_summary.job_reservations)
        new = (*new, *replayed.pending_summary.job_reservations)
        others += _compare_summaries(recorded.pending_summary, replayed.pending_summary)
    common = set(old) & set(new)
    if old != new and set(old) == set(new):
        others.append("the same decisions are in a different order")
    only_recorded = [decision for decision in old if decision not in common]
    return PlanDifferences(only_recorded, [decision for decision in new if decision not in common], others)


def _compare_summaries(recorded: PendingSummary, replayed: PendingSummary) -> Iterator[str]:
    if recorded.order_checksum != replayed.order_checksum:
        yield "the pending jobs are ranked differently"
    for code in sorted(recorded.reason_counts.keys() | replayed.reason_counts.keys()):
        old_count, new_count = recorded.reason_counts.get(code, 0), replayed.reason_counts.get(code, 0)
        if old_count != new_count:
            yield f"jobs pending with reason '{code}': {old_count} recorded, {new_count} replayed"
    if recorded.reason_counts == replayed.reason_counts and recorded.reason_checksum != replayed.reason_checksum:
        yield "some jobs have different pending reasons"
