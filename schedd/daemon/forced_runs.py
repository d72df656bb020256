"""Requests to start a job immediately: `runjob`, and OpenPBS's `qrun` without a host list."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from zoneinfo import ZoneInfo

import trio

from schedd.daemon.sender import SendResult
from schedd.executor import Executor
from schedd.formatting.reasons import format_reason
from schedd.model.jobs import PendingSubjobs
from schedd.model.plan import Action, Plan, StartAction
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.snapshot import Snapshot
from schedd.model.state import DEFERRALS, JOB_OVERRIDES, ForceRunOptions, JobOverride, SchedulerState
from schedd.planner.passes.forced_runs import list_overridden_codes

_SUBJOB_INDEX = re.compile(r"\[(\d{1,18})\]", re.ASCII)


@dataclass(eq=False)
class ForceRunRequest:
    """Applies to one iteration and is not stored. Once `done` is set, `start` or `error_message` is the result."""

    job_id: str
    options: ForceRunOptions
    start: StartAction | None = None
    error_message: str = ""
    done: trio.Event = field(default_factory=trio.Event)

    def matches_start(self, start: StartAction) -> bool:
        return self.job_id in (start.job.id, start.job.array_id)

    def record_results(self, starts: Sequence[StartAction], results: Sequence[SendResult]) -> None:
        """Keep the first of `starts` that matches and succeeded, or else the error message of one that failed."""
        for start, failure in zip(starts, results, strict=True):
            if self.start is None and self.matches_start(start):
                if failure is None:
                    self.start = start
                else:
                    self.error_message = failure.message

    async def report_result(self, plan: Plan, time_zone: ZoneInfo, executor: Executor) -> None:
        """Set `done`. If no start was attempted, derive `error_message` from the job's pending reason in `plan`."""
        if self.start is None and not self.error_message:
            # OpenPBS lists a subjob only as part of its array until it starts.
            job_id = self.job_id if self.job_id in plan.snapshot.jobs else _SUBJOB_INDEX.sub("[]", self.job_id)
            reason = await executor(partial(plan.get_pending_reason, job_id))
            self.error_message = _format_failure(self.options, reason, time_zone, plan.now)
        self.done.set()


def apply_forced_runs(
    snapshot: Snapshot, state: SchedulerState, forced_runs: Iterable[ForceRunRequest]
) -> tuple[Snapshot, SchedulerState]:
    """Return copies of `snapshot` and `state` from which the planner starts the jobs of `forced_runs` first."""
    for request in forced_runs:
        job_id = request.job_id
        if job_id not in snapshot.jobs and (match := _SUBJOB_INDEX.search(job_id)):
            index, job_id = int(match[1]), _SUBJOB_INDEX.sub("[]", job_id)
            array = snapshot.jobs.get(job_id)
            if not array or not array.subjobs or not array.subjobs.has_index(index):
                continue
            snapshot = snapshot.apply_updates(jobs=[array._replace(subjobs=PendingSubjobs(((index, index + 1, 1),)))])
        override = state.job_overrides.get(job_id, JobOverride())._replace(force_run=request.options)
        state = state.apply_changes([JOB_OVERRIDES.set_entry(job_id, override), DEFERRALS.delete_entry(job_id)])
    return snapshot, state


def select_forced_starts(actions: Sequence[Action], forced_runs: Sequence[ForceRunRequest]) -> list[StartAction]:
    starts = (action for action in actions if isinstance(action, StartAction))
    return [start for start in starts if any(request.matches_start(start) for request in forced_runs)]


def fail_forced_runs(forced_runs: Iterable[ForceRunRequest], error_message: str) -> None:
    """Complete `forced_runs`, with `error_message` for those that have no result yet."""
    for request in forced_runs:
        request.error_message = request.error_message or error_message
        request.done.set()


def _format_failure(options: ForceRunOptions, reason: PendingReason | None, time_zone: ZoneInfo, now: int) -> str:
    """Format `reason`, or report a lack of resources if `options` override `reason`."""
    if reason is None:
        return "it is not pending"
    if reason.code not in list_overridden_codes(options) | {ReasonCode.PRIORITY}:
        return format_reason(reason, time_zone, now)
    message = "the cores and other resources that it needs are not free"
    if options.restricts_nodes:
        message += " on the nodes named"
    if not options.ignore_reservations:
        message += ", or are reserved"
    if not options.ignore_limits and reason.code is not ReasonCode.PRIORITY:
        message += ", or it is at a limit"
    return message
