"""Eligibility checks for holds, start times, queue states and deferrals."""

from collections.abc import Iterator
from typing import override

from schedd.model.columnar.job_columns import JobColumn, list_server_block_reasons
from schedd.model.jobs import Job, JobState
from schedd.model.reasons import DetailedReason, PendingReason, ReasonCode
from schedd.model.state import Deferral
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.check import EligibilityCheck, WaitEffect
from schedd.policy.eligibility.dependencies import DependencyChecker
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


def _is_held_by_schedd(job: Job, deferral: Deferral) -> bool:
    return deferral.held and "o" in job.holds


class ServerStateCheck(EligibilityCheck):
    """Blocks jobs that the server holds or that schedd cannot understand. It must be the first check."""

    wait_effect = WaitEffect.RESTARTED

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        # The snapshot already has these reasons as a column, which is copied whole.
        reasons.reasons[:] = context.snapshot.interners.block_reasons.values
        reasons.reason_ids[:] = context.columns[JobColumn.BLOCK_REASON]
        for job_id, deferral in context.state.deferrals.items():
            row = context.snapshot.find_pending_row(job_id) if deferral.held else None
            if row is not None and _is_held_by_schedd(context.jobs[row], deferral):
                reasons.replace_reason(row, PendingReason(ReasonCode.DEFERRED, deferral.message))

    @override
    def explain_job(self, context: SchedulingContext, row: int) -> Iterator[DetailedReason]:
        job = context.jobs[row]
        if (deferral := context.state.deferrals.get(job.id)) and _is_held_by_schedd(job, deferral):
            yield DetailedReason(PendingReason(ReasonCode.DEFERRED, deferral.message))
            job = job._replace(state=JobState.QUEUED, holds=job.holds.replace("o", ""))
        dependencies = DependencyChecker(context.snapshot)
        for reason in list_server_block_reasons(job):
            yield DetailedReason(dependencies.refine_reason(reason))


class StartTimeCheck(EligibilityCheck):
    """Blocks jobs whose earliest start time (`qsub -a`) is in the future."""

    wait_effect = WaitEffect.RESTARTED

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        start_times = context.columns[JobColumn.NOT_BEFORE]
        for row in (start_times > context.now).nonzero()[0].tolist():
            if reasons.get_reason(row) is None:
                reasons.replace_reason(row, PendingReason(ReasonCode.START_TIME, value=start_times.item(row)))


class QueueAccessCheck(EligibilityCheck):
    """Blocks jobs in a routing or stopped queue, and jobs that request a QoS which they may not use."""

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        if context.policies.has_blocked_entries:
            policies = context.policies.entries
            reasons.assign_by_group(
                reasons.unassigned_mask, context.policy_ids, lambda policy_id: policies[policy_id].block_reason
            )


class BatchHoldCheck(EligibilityCheck):
    """Blocks jobs that an admin has held with `sethold`."""

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        for row, job_override in context.overrides.items():
            if job_override.held_by:
                reasons.assign_reason([row], PendingReason(ReasonCode.BATCH_HOLD, job_override.held_by))


class DeferralCheck(EligibilityCheck):
    """Blocks jobs that are backing off after failed starts. They keep their accrued wait."""

    wait_effect = WaitEffect.NONE

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        for job_id, deferral in context.state.deferrals.items():
            row = context.snapshot.find_pending_row(job_id) if deferral.end_time > context.now else None
            if row is not None and not _is_held_by_schedd(context.jobs[row], deferral):
                reasons.assign_reason([row], PendingReason(ReasonCode.DEFERRED, deferral.message, deferral.end_time))
