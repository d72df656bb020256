"""Eligibility checks for limits on job size, on an array's running subjobs, and on running jobs."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import override

from schedd.model.columnar.table import Mask
from schedd.model.reasons import DetailedReason, PendingReason, ReasonCode
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.check import EligibilityCheck, WaitEffect
from schedd.policy.eligibility.limit_rules import LimitRule
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


def _get_rule_reason(
    get_rule: Callable[[int], LimitRule], code: ReasonCode, soft: bool, policy_id: int
) -> PendingReason:
    return get_rule(policy_id).get_reason(code, soft)


def assign_limit_reasons(context: SchedulingContext, reasons: PendingReasonBuilder, mask: Mask, soft: bool) -> None:
    """Assign a reason to the rows in `mask` that would exceed a hard limit, or a soft one if `soft`."""
    for blocked_mask, get_rule in context.limit_usage.list_blocked_rows(soft):
        get_reason = partial(_get_rule_reason, get_rule, ReasonCode.LIMIT, soft)
        reasons.assign_by_group(blocked_mask & mask, context.policy_ids, get_reason)


def count_startable_subjobs(context: SchedulingContext) -> dict[int, int]:
    """Return, by the row of each array in `context`, how many more of its subjobs may start."""
    counts = {}
    active_counts: Counter[str] | None = None
    for row in context.special_rows:
        if (subjobs := context.jobs[row].subjobs) is not None:
            counts[row] = subjobs.subjob_count
            if subjobs.max_running is not None:
                active_counts = active_counts or Counter(job.array_id for job in context.snapshot.active.items)
                counts[row] = min(counts[row], subjobs.max_running - active_counts[context.jobs[row].id])
    return counts


def create_array_limit_reason(max_running: int) -> PendingReason:
    """Return the reason of an array that already has `max_running` active subjobs."""
    return PendingReason(ReasonCode.LIMIT, "the array", max_running, "jobs")


def _list_exceeded_rules(context: SchedulingContext, row: int) -> list[LimitRule]:
    """Return the rules that the job at `row` exceeds by itself."""
    rules = context.get_policy(row).size_limits
    return [rule for rule in rules if context.sizes[rule.measure][row] > rule.hard]


class JobSizeCheck(EligibilityCheck):
    """Blocks jobs that exceed a limit by themselves."""

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        for measure, (max_sizes, rules) in context.policies.job_size_limits.items():
            is_too_large = context.sizes[measure] > max_sizes[context.policy_ids]
            get_reason = partial(_get_rule_reason, rules.__getitem__, ReasonCode.TOO_LARGE, False)
            reasons.assign_by_group(is_too_large, context.policy_ids, get_reason)

    @override
    def explain_job(self, context: SchedulingContext, row: int) -> Iterator[DetailedReason]:
        for rule in _list_exceeded_rules(context, row):
            yield DetailedReason(rule.get_reason(ReasonCode.TOO_LARGE), context.sizes[rule.measure].item(row))


class ArrayLimitCheck(EligibilityCheck):
    """Blocks arrays that have reached their limit of running subjobs."""

    wait_effect = WaitEffect.LIMITED

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        for row, count in count_startable_subjobs(context).items():
            if count <= 0 and (subjobs := context.jobs[row].subjobs) is not None:
                reasons.assign_reason([row], create_array_limit_reason(subjobs.max_running or 0))


class RunLimitCheck(EligibilityCheck):
    """Blocks jobs that would exceed a hard limit together with the active jobs."""

    wait_effect = WaitEffect.LIMITED

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        if context.policies.measures:
            assign_limit_reasons(context, reasons, reasons.unassigned_mask, soft=False)

    @override
    def explain_job(self, context: SchedulingContext, row: int) -> Iterator[DetailedReason]:
        """Soft limits are included, since they leave the job to backfill."""
        usage, exceeded_rules = context.limit_usage, _list_exceeded_rules(context, row)
        hard_rules = usage.list_blocking_rules(row, soft=False)
        for rule in usage.list_blocking_rules(row, soft=True):
            if rule in exceeded_rules:
                continue
            if rule.measure == "usage_percent":
                percent = context.fairshare_usage.get_percent(rule.usage_key)
                yield DetailedReason(rule.get_reason(ReasonCode.LIMIT), used=percent)
            else:
                size, soft = context.sizes[rule.measure].item(row), rule not in hard_rules
                yield DetailedReason(rule.get_reason(ReasonCode.LIMIT, soft), size, usage.get_used(rule), soft)
