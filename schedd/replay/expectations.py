"""The `[[expect]]` entries of a policy test, and their evaluation against a plan."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from schedd.formatting.reasons import format_reason
from schedd.mock.scenario import MAX_JOBS, DurationSeconds, OffsetSeconds, ScenarioError, ScenarioModel
from schedd.model.jobs import ACTIVE_STATES, Job, JobCredentials, JobState, shorten_job_id
from schedd.model.plan import Plan
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import Allocation, sum_by_node
from schedd.model.units import UNLIMITED_WALLTIME, format_duration
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import Decision

_MAX_SHOWN_FAILURES = 5
_SELECTORS = {"at", "job", "user", "queue"}
_SUBJOB_SUFFIX = re.compile(r"-\d+$")

NameList = Annotated[
    list[str],
    BeforeValidator(lambda value: list(map(str, value if isinstance(value, list) else [value]))),
    Field(min_length=1),
]


class Expectation(ScenarioModel):
    at: DurationSeconds = 0
    job: NameList | None = None
    user: str | None = None
    queue: str | None = None

    count: int | None = Field(None, ge=0)
    state: Literal["waiting", "running", "suspended", "done"] | None = None
    action: Literal["start", "requeue", "suspend", "cancel", "resume", "confirm", "deny"] | None = None
    why: ReasonCode | None = None
    booked: bool | OffsetSeconds | None = None
    started_by: OffsetSeconds | None = None
    on: NameList | None = None
    cores: dict[str, int] | None = None
    ahead_of: NameList | None = None

    @model_validator(mode="after")
    def _require_condition(self) -> Self:
        if self.model_fields_set <= _SELECTORS:
            conditions = ", ".join(name for name in type(self).model_fields if name not in _SELECTORS)
            raise ValueError(f"the expectation has no condition: set one of {conditions}")
        return self


@dataclass
class ObservedJob:
    """The state of a job, or of a reservation request, after a plan's decisions."""

    id: str
    name: str = ""
    array_id: str = ""
    credentials: JobCredentials = field(default_factory=lambda: JobCredentials("", queue=""))
    state: str = "waiting"
    allocation: Allocation = ()
    """The current or last allocation, or that of the job reservation."""
    start_time: int = 0
    action: str = ""
    reason: PendingReason | None = None
    reserved_time: int | None = None
    rank: int | None = None

    @classmethod
    def from_job(cls, job: Job) -> ObservedJob:
        state = "running" if job.state in ACTIVE_STATES else "waiting"
        state = job.state.value if job.state in (JobState.SUSPENDED, JobState.DONE) else state
        return cls(job.id, job.name, job.array_id, job.credentials, state, job.allocation, job.start_time)

    def list_names(self) -> set[str]:
        names = {self.id, shorten_job_id(self.id), self.name}
        if self.array_id:
            names |= {shorten_job_id(self.array_id), self.array_id.partition("[")[0], _SUBJOB_SUFFIX.sub("", self.name)}
        return names


class ExpectationChecker:
    """Evaluates expectations against the state of all jobs after one plan."""

    def __init__(
        self,
        inputs: PlanInputs,
        plan: Plan,
        decisions: Iterable[Decision],
        start_time: int,
        earlier_jobs: Iterable[Job] = (),
    ) -> None:
        """Offsets count from `start_time`. Those of `earlier_jobs` that `plan` does not list count as done."""
        self._time_zone, self._now, self._start_time = inputs.config.time_zone, plan.now, start_time
        self._jobs = {job.id: ObservedJob.from_job(job._replace(state=JobState.DONE)) for job in earlier_jobs}
        self._jobs |= {job.id: ObservedJob.from_job(job) for job in plan.snapshot.jobs.values()}
        self._add_pending_jobs(plan)
        self._add_decisions(decisions)
        self._by_name: defaultdict[str, list[ObservedJob]] = defaultdict(list)
        for observed in self._jobs.values():
            for name in observed.list_names():
                self._by_name[name].append(observed)

    def _add_pending_jobs(self, plan: Plan) -> None:
        job_reservations = {job_reservation.job.id: job_reservation for job_reservation in plan.job_reservations}
        reasons, reason_ids = plan.pending_reasons
        if sum(job.subjobs.subjob_count for job in plan.snapshot.pending.items if job.subjobs) > MAX_JOBS:
            raise ScenarioError(f"a scenario's arrays may have at most {MAX_JOBS} subjobs")
        for rank, row in enumerate(plan.order.tolist()):
            listed_job = plan.snapshot.pending.items[row]
            del self._jobs[listed_job.id]
            for job in iterate_subjobs(listed_job):
                self._jobs[job.id] = observed = ObservedJob.from_job(job)
                observed.rank, observed.reason = rank, reasons[reason_ids[row]]
                if job_reservation := job_reservations.get(job.id) or job_reservations.get(listed_job.id):
                    observed.reserved_time, observed.allocation = job_reservation.start_time, job_reservation.allocation

    def _add_decisions(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            observed = self._jobs.setdefault(decision.job_id, ObservedJob(decision.job_id))
            observed.action, observed.allocation = decision.action, decision.allocation or observed.allocation
            if decision.action == "start" and not decision.rejected:
                observed.state, observed.start_time = "running", self._now
                observed.reason = observed.reserved_time = None

    def list_failures(self, expected: Expectation) -> list[str]:
        """Return one message for each way in which `expected` is not met."""
        names = (*(expected.job or ()), *(expected.ahead_of or ()))
        if unknown_names := [name for name in names if name not in self._by_name]:
            return [f"there is no job {name} at that time" for name in unknown_names]
        jobs = self._select_jobs(expected)
        if not jobs and expected.count is None:
            return ["no job matches `user` and `queue` at that time"]
        later_jobs = [job for name in expected.ahead_of or () for job in self._by_name[name]]
        failures = [
            f"job {_format_job(job)} {mismatch}"
            for job in jobs
            if (mismatch := next(self._iterate_mismatches(job, expected, later_jobs), None))
        ]
        if expected.count is not None:
            if (match_count := len(jobs) - len(failures)) == expected.count:
                return []
            return [f"{match_count} of {len(jobs)} jobs meet the conditions, but count = {expected.count}"]
        if (omitted_count := len(failures) - _MAX_SHOWN_FAILURES) > 0:
            return [*failures[:_MAX_SHOWN_FAILURES], f"and {omitted_count} more"]
        return failures

    def _select_jobs(self, expected: Expectation) -> list[ObservedJob]:
        jobs = {job.id: job for name in expected.job for job in self._by_name[name]} if expected.job else self._jobs
        return [
            job
            for job in jobs.values()
            if expected.user in (None, job.credentials.user) and expected.queue in (None, job.credentials.queue)
        ]

    def _iterate_mismatches(
        self, job: ObservedJob, expected: Expectation, later_jobs: list[ObservedJob]
    ) -> Iterator[str]:
        if expected.state not in (None, job.state):
            yield f"should be {expected.state}, but {self._describe_state(job)}"
        if expected.action not in (None, job.action):
            yield f"should get the action {expected.action}, but gets {job.action or 'none'}"
        if expected.why not in (None, job.reason and job.reason.code):
            yield f"should be pending with reason '{expected.why}', but {self._describe_state(job)}"
        if (expected_reservation := expected.booked) is not None:
            offset = None if job.reserved_time is None else job.reserved_time - self._start_time
            if expected_reservation != (offset is not None if isinstance(expected_reservation, bool) else offset):
                actual = "none" if job.reserved_time is None else f"one from {self._format_offset(job.reserved_time)}"
                yield f"should have {_describe_job_reservation(expected_reservation)}, but has {actual}"
        if (max_offset := expected.started_by) is not None and not 0 < job.start_time <= self._start_time + max_offset:
            yield f"should have started by {format_duration(int(max_offset))}, but {self._describe_state(job)}"
        cores = sum_by_node(job.allocation)
        if expected.on and not (cores and cores.keys() <= set(expected.on)):
            yield f"should use only nodes {', '.join(expected.on)}, but has {_format_cores(cores)}"
        if expected.cores not in (None, cores):
            yield f"should have {_format_cores(expected.cores or {})}, but has {_format_cores(cores)}"
        for later_job in later_jobs:
            if _get_start_order_key(job) >= _get_start_order_key(later_job):
                yield f"should be ahead of job {_format_job(later_job)}, but is not"

    def _describe_state(self, job: ObservedJob) -> str:
        if job.reason:
            text = format_reason(job.reason, self._time_zone, self._now)
            return f"it is pending with reason '{job.reason.code}': {text}"
        suffix = f", having started at {self._format_offset(job.start_time)}" if job.start_time else ""
        return f"it is {job.state}{suffix}"

    def _format_offset(self, timestamp: int) -> str:
        return "an unknown time" if timestamp >= UNLIMITED_WALLTIME else format_duration(timestamp - self._start_time)


def iterate_subjobs(job: Job) -> Iterable[Job]:
    """Return the pending subjobs of `job` if it is an array listed as one job, and otherwise `job` itself."""
    return map(job.create_subjob, job.subjobs.iterate_indexes()) if job.subjobs else [job]


def _get_start_order_key(job: ObservedJob) -> tuple[float, int]:
    """Return a sort key that puts started jobs first, by start time, and then pending jobs, by rank."""
    if job.state == "waiting" or not job.start_time:
        return float("inf"), UNLIMITED_WALLTIME if job.rank is None else job.rank
    return job.start_time, -1 if job.rank is None else job.rank


def _describe_job_reservation(expected: bool | float) -> str:
    if isinstance(expected, bool):
        return "a job reservation" if expected else "no job reservation"
    return f"a job reservation from {format_duration(int(expected))}"


def _format_cores(cores: Mapping[str, int]) -> str:
    return "+".join(f"{node}:{count}" for node, count in cores.items()) or "no nodes"


def _format_job(job: ObservedJob) -> str:
    return shorten_job_id(job.id) + (f" ({job.name})" if job.name not in ("", "STDIN") else "")
