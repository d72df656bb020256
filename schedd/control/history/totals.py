"""Totals of finished jobs, by credential."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from schedd.config.settings import Config
from schedd.control.history.store import JsonSection
from schedd.model.clock import ClockGap, remove_gaps
from schedd.model.columnar.job_columns import find_missing_rows
from schedd.model.columnar.table import Table
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.plan import Plan, StartAction
from schedd.model.requests import CORES, sum_by_node
from schedd.model.reservations import CREDENTIAL_TYPES
from schedd.model.snapshot import Snapshot
from schedd.model.stored_names import store_as
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.policy_table import get_policy_table

MAX_NAME_COUNT = 10_000
"""Per credential type. Users can invent account names, so the least recently used names are evicted."""


@store_as("jobs succeeded core_seconds requested_core_seconds wait longest_wait expansion largest_expansion accuracy")
class JobTotals(NamedTuple):
    """Sums over jobs, except for the `max_` fields."""

    jobs: int = 0
    succeeded: int = 0
    """Jobs whose exit status is 0 or unknown."""
    core_seconds: int = 0
    requested_core_seconds: int = 0
    wait_seconds: int = 0
    max_wait_seconds: int = 0
    expansion: float = 0.0
    """The sum of (wait + run time) / run time."""
    max_expansion: float = 0.0
    accuracy: float = 0.0
    """The sum of run time / walltime. A job without a walltime adds 1."""


def _compute_job_totals(job: Job) -> JobTotals:
    core_count = sum(sum_by_node(job.allocation).values()) or job.request.get_total(CORES)
    run_seconds, wait_seconds = max(job.end_time - job.start_time, 0), max(job.start_time - job.submit_time, 0)
    walltime = job.walltime if job.walltime < UNLIMITED_WALLTIME else run_seconds
    expansion = 1 + wait_seconds / max(run_seconds, 1)
    accuracy = run_seconds / walltime if run_seconds < walltime else 1.0
    core_seconds = core_count * run_seconds, core_count * walltime
    return JobTotals(1, not job.exit_status, *core_seconds, wait_seconds, wait_seconds, expansion, expansion, accuracy)


def _combine_totals(totals: Sequence[JobTotals]) -> JobTotals:
    return JobTotals._make(map(sum, zip(*totals, strict=True)))._replace(
        max_wait_seconds=max(item.max_wait_seconds for item in totals),
        max_expansion=max(item.max_expansion for item in totals),
    )


def map_timestamps(job: Job, convert: Callable[[int], int]) -> Job:
    return job._replace(
        submit_time=convert(job.submit_time), start_time=convert(job.start_time), end_time=convert(job.end_time)
    )


def _group_totals(jobs: Sequence[Job], snapshot: Snapshot, config: Config) -> dict[tuple[str, str], list[JobTotals]]:
    """Return the totals of each of `jobs`, by credential type and name."""
    totals_by_credentials: dict[JobCredentials, list[JobTotals]] = defaultdict(list)
    for job in jobs:
        totals_by_credentials[job.credentials].append(_compute_job_totals(job))
    groups: dict[tuple[str, str], list[JobTotals]] = defaultdict(list)
    policy_ids = [snapshot.interners.credentials.intern_value(credentials) for credentials in totals_by_credentials]
    policies = get_policy_table(snapshot, config).entries
    for policy_id, totals in zip(policy_ids, totals_by_credentials.values(), strict=True):
        for key in (("all", ""), *policies[policy_id].credentials.items()):
            groups[key] += totals
    return groups


class TotalsHistory:
    def __init__(self) -> None:
        self.sections: dict[str, JsonSection[str, JobTotals]] = {
            credential_type: JsonSection(JobTotals._make) for credential_type in (*CREDENTIAL_TYPES, "all")
        }
        self.without_gaps: JsonSection[str, JobTotals] = JsonSection(JobTotals._make)
        """By `END_TIME CREDENTIAL_TYPE NAME`: the totals that apply if the gap with that end time is reverted."""

    def add_without_gaps(
        self, jobs: Sequence[Job], snapshot: Snapshot, config: Config, gaps: Sequence[ClockGap], now: int
    ) -> None:
        """Update `without_gaps` for each of `gaps`. Call it before `add_jobs` receives the same `jobs`."""
        for index, gap in enumerate(gaps):
            convert = partial(remove_gaps, gaps=gaps[index:][::-1], last_time=now)
            corrected_jobs = [map_timestamps(job, convert) for job in jobs]
            for (credential_type, name), job_totals in _group_totals(corrected_jobs, snapshot, config).items():
                key = f"{gap.end_time} {credential_type} {name}"
                totals = self.without_gaps.values.get(key) or self.sections[credential_type].values.get(
                    name, JobTotals()
                )
                self.without_gaps.set_entry(key, _combine_totals([totals, *job_totals]))

    def close_gap(self, gap: ClockGap, *, revert: bool) -> None:
        """Remove the totals without `gap`. If `revert`, they replace the current totals."""
        for key, totals in list(self.without_gaps.values.items()):
            end_time, credential_type, name = key.split(" ", 2)
            if int(end_time) == gap.end_time:
                self.without_gaps.remove_entry(key)
                if revert:
                    self.sections[credential_type].set_entry(name, totals)

    def add_jobs(self, jobs: Sequence[Job], snapshot: Snapshot, config: Config) -> None:
        for (credential_type, name), job_totals in _group_totals(jobs, snapshot, config).items():
            section = self.sections[credential_type]
            section.set_entry(name, _combine_totals([section.values.get(name, JobTotals()), *job_totals]))
        for section in self.sections.values():
            for name in list(islice(section.values, max(len(section.values) - MAX_NAME_COUNT, 0))):
                section.remove_entry(name)


def find_finished_jobs(plan: Plan, starts: Sequence[StartAction], snapshot: Snapshot, end_time: int) -> Iterator[Job]:
    """Yield the jobs that ended between `plan`, whose accepted starts were `starts`, and the later `snapshot`.

    A server may purge a finished job immediately. Such a job is assumed to have ended at `end_time`.
    """
    short_jobs = [
        start.job._replace(allocation=start.allocation, start_time=plan.now)
        for start in starts
        if (listed_job := snapshot.jobs.get(start.job.id)) is None or listed_job.state is JobState.DONE
    ]
    last_seen_jobs = {job.id: job for job in (*short_jobs, *_find_missing_jobs(plan.snapshot.active, snapshot.active))}
    for job in _find_missing_jobs(snapshot.finished, plan.snapshot.finished):
        last_seen = last_seen_jobs.get(job.id, job)
        if start_time := job.start_time or last_seen.start_time:
            allocation = job.allocation or last_seen.allocation
            yield job._replace(start_time=start_time, end_time=job.end_time or end_time, allocation=allocation)
    for job in last_seen_jobs.values():
        if job.start_time and job.id not in snapshot.jobs:
            yield job._replace(end_time=end_time)


def _find_missing_jobs(table: Table[Job], other: Table[Job]) -> list[Job]:
    """Return the jobs of `table` that are not in `other`."""
    return [table.items[row] for row in find_missing_rows(other, table)]
