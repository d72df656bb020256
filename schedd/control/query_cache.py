"""The result of one iteration, with the effects of later admin commands and the data that queries derive from it."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, Literal

from schedd.config.credentials import DEFAULT
from schedd.config.nodes import NodeSettings
from schedd.control.errors import NotFoundError
from schedd.control.scheduler_api import IterationResult
from schedd.model.jobs import ACTIVE_STATES, Job, JobCredentials, JobState, shorten_job_id
from schedd.model.plan import JobReservation, Plan, StartAction
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.planner import create_plan
from schedd.planner.diagnostics import get_diagnostics
from schedd.policy.context import SchedulingContext
from schedd.policy.effective import EffectivePolicy, resolve_policy
from schedd.policy.policy_table import get_policy_table
from schedd.policy.reservations import get_node_settings

type JobUpdates = Mapping[str, Literal["cancelled", "released"]]
"""By job id: changes that the server has acknowledged but that no status shows yet."""

_LEGACY_SUBJOB_ID = re.compile(r"(\d+)-(\d+)")
_SUBJOB_ID = re.compile(r"(\d+)\[(\d{1,18})\]")


class QueryCache:
    """Properties are computed on first use. That needs no lock, because only one query runs at a time."""

    def __init__(
        self, iteration_result: IterationResult, command_effects: tuple[SchedulerState, JobUpdates, int] | None = None
    ) -> None:
        """`command_effects` is the state, job updates and time after a command that `iteration_result` predates."""
        self.iteration_result = iteration_result
        self.config = iteration_result.config
        self.state = command_effects[0] if command_effects else iteration_result.state
        self._command_effects = command_effects
        self._computed_values: dict[Hashable, Any] = {}

    @cached_property
    def plan(self) -> Plan:
        if self._command_effects is None:
            return self.iteration_result.plan
        state, job_updates, now = self._command_effects
        snapshot = _apply_job_updates(self.iteration_result.plan.snapshot, job_updates)
        return create_plan(snapshot, self.config, state, now)

    @cached_property
    def starts(self) -> dict[str, StartAction]:
        """The starts that were sent, by job id. A plan that was recomputed for queries has none."""
        was_sent = self.iteration_result.sending and self._command_effects is None
        return {start.job.id: start for start in self.plan.starts} if was_sent else {}

    @cached_property
    def snapshot(self) -> Snapshot:
        """The plan's snapshot, with the jobs in `starts` on their nodes."""
        return self.plan.snapshot.apply_updates(
            jobs=[
                start.job._replace(state=JobState.STARTING, allocation=start.allocation, start_time=self.plan.now)
                for start in self.starts.values()
            ]
        )

    @cached_property
    def job_reservations(self) -> dict[str, JobReservation]:
        return {job_reservation.job.id: job_reservation for job_reservation in self.plan.job_reservations}

    @cached_property
    def scheduling_context(self) -> SchedulingContext:
        return get_diagnostics(self.plan).queue.context

    @cached_property
    def node_settings(self) -> list[NodeSettings]:
        return get_node_settings(self.config, self.plan.snapshot.cluster)

    def get_partition(self, node: str) -> str:
        index = self.plan.snapshot.cluster.node_indexes.get(node)
        return (None if index is None else self.node_settings[index].partition) or DEFAULT

    def get_policy(self, credentials: JobCredentials) -> EffectivePolicy:
        if credentials not in self._policies:
            self._policies[credentials] = resolve_policy(credentials, self.config, self.plan.snapshot.cluster)
        return self._policies[credentials]

    @cached_property
    def _policies(self) -> dict[JobCredentials, EffectivePolicy]:
        return {policy.job_credentials: policy for policy in get_policy_table(self.plan.snapshot, self.config).entries}

    def get_or_compute[Value](self, compute: Callable[[QueryCache], Value]) -> Value:
        """Return `compute(self)`, which is evaluated once for this cache."""
        if compute not in self._computed_values:
            self._computed_values[compute] = compute(self)
        value: Value = self._computed_values[compute]
        return value

    def get_job(self, job_id: str) -> Job:
        if (job := self.find_job(job_id)) is None:
            if subjob := self.find_pending_subjob(job_id):
                raise NotFoundError(
                    f"job {job_id} has yet to start, and until then only the whole of "
                    f"{shorten_job_id(subjob.array_id)} can be named"
                )
            if subjobs := self.list_subjobs(job_id):
                raise NotFoundError(f"job {job_id} is an array; name a member, such as {shorten_job_id(subjobs[0].id)}")
            raise NotFoundError(f"cannot locate job '{job_id}'")
        return job

    def find_job(self, job_id: str) -> Job | None:
        """Return the job `job_id`, whose server suffix may be complete, partial or absent."""
        if job := self.snapshot.jobs.get(job_id):
            return job
        short_id, _, server = job_id.partition(".")
        job = self._jobs_by_short_id.get(short_id)
        if job is None and (match := _LEGACY_SUBJOB_ID.fullmatch(short_id)):
            job = self._jobs_by_short_id.get(f"{match[1]}[{match[2]}]")
        job = job or self._jobs_by_short_id.get(f"{short_id}[]")
        return job if job and _matches_server(server, job) else None

    def list_subjobs(self, job_id: str) -> list[Job]:
        """Return the subjobs of the array `job_id` that the server lists individually."""
        short_id, _, server = job_id.partition(".")
        short_id = short_id.removesuffix("[]")
        prefixes = (f"{short_id}[", f"{short_id}-")
        jobs = (job for name, job in self._jobs_by_short_id.items() if name.startswith(prefixes))
        return [job for job in jobs if _matches_server(server, job)]

    def find_pending_subjob(self, job_id: str) -> Job | None:
        """Return the subjob `job_id` if it is pending in an array that the server lists as one job."""
        short_id, dot, server = job_id.partition(".")
        match = _SUBJOB_ID.fullmatch(short_id)
        array = match and self.find_job(f"{match[1]}[]{dot}{server}")
        if match and array and array.subjobs and self.find_job(job_id) is None:
            index = int(match[2])
            return array.create_subjob(index) if array.subjobs.has_index(index) else None
        return None

    @cached_property
    def _jobs_by_short_id(self) -> dict[str, Job]:
        return {shorten_job_id(job_id): job for job_id, job in self.snapshot.jobs.items()}


def _matches_server(server_name: str, job: Job) -> bool:
    requested, actual = f"{server_name}.", f"{job.id.partition('.')[2]}."
    return not server_name or requested.startswith(actual) or actual.startswith(requested)


def _apply_job_updates(snapshot: Snapshot, job_updates: JobUpdates) -> Snapshot:
    changed_jobs, removed_ids = [], []
    for job_id, update in job_updates.items():
        if (job := snapshot.jobs.get(job_id)) is None:
            continue
        if update == "released":
            holds = job.holds.replace("o", "")
            queued = job.state is JobState.HELD and not holds
            changed_jobs.append(job._replace(holds=holds, state=JobState.QUEUED if queued else job.state))
        elif job.state in ACTIVE_STATES:
            changed_jobs.append(job._replace(state=JobState.EXITING))
        else:
            removed_ids.append(job_id)
    return snapshot.apply_updates(jobs=changed_jobs, removed_ids=removed_ids)
