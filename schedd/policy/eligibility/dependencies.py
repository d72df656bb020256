"""Detects dependencies that can never be satisfied. The server enforces dependencies; schedd only reports them."""

from collections import defaultdict
from functools import cached_property

from schedd.model.jobs import Job, JobState, shorten_job_id
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.snapshot import Snapshot

_REQUIRES_SUCCESS = {"afterok": True, "afternotok": False, "afterokarray": True, "afternotokarray": False}


class DependencyChecker:
    """Uses the exit statuses of the finished jobs that the server still lists."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def refine_reason(self, reason: PendingReason) -> PendingReason:
        """Return `reason`, with the code DEPENDENCY_NEVER_SATISFIED if it is such a dependency."""
        if reason.code is ReasonCode.DEPENDENCY and self.is_never_satisfied(reason.subject):
            return reason._replace(code=ReasonCode.DEPENDENCY_NEVER_SATISFIED)
        return reason

    def is_never_satisfied(self, dependency: str) -> bool:
        """Return whether `dependency`, such as `afterok:1:2,afternotok:3`, names a job that ended the wrong way."""
        return any(
            self._has_wrong_outcome(shorten_job_id(parent_id), _REQUIRES_SUCCESS[kind])
            for kind, *parent_ids in (clause.split(":") for clause in dependency.split(","))
            if kind in _REQUIRES_SUCCESS
            for parent_id in parent_ids
        )

    def _has_wrong_outcome(self, short_id: str, requires_success: bool) -> bool:
        jobs = self._finished_jobs.get(short_id, ()) if short_id else ()
        if not (statuses := [job.exit_status for job in jobs if job.exit_status is not None]):
            return False
        if requires_success:
            return any(statuses)
        return not any(statuses) and not (short_id.endswith("[]") and short_id in self._unfinished_array_ids)

    @cached_property
    def _finished_jobs(self) -> dict[str, list[Job]]:
        """By the short id of the job, and by that of its array."""
        jobs = defaultdict(list)
        for job in self._snapshot.finished.items:
            for short_id in {shorten_job_id(job.id), shorten_job_id(job.array_id)}:
                jobs[short_id].append(job)
        return jobs

    @cached_property
    def _unfinished_array_ids(self) -> set[str]:
        array_ids = {job.array_id for job in self._snapshot.jobs.values() if job.state is not JobState.DONE}
        return set(map(shorten_job_id, array_ids))
