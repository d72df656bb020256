"""Applies to a snapshot what only the scheduler state knows: unconfirmed starts, and QoS overrides."""

from dataclasses import replace

from schedd.config.settings import Config
from schedd.model.columnar.job_columns import JobColumn, build_job_row, find_missing_rows
from schedd.model.columnar.table import Table
from schedd.model.jobs import PENDING_STATES, Job, JobState
from schedd.model.requests import make_amounts
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState, StateChange
from schedd.policy.fairshare import charge_vanished_jobs
from schedd.policy.policy_table import get_policy_table


def apply_unconfirmed_starts(
    snapshot: Snapshot, state: SchedulerState, job_state: JobState = JobState.STARTING
) -> Snapshot:
    """Return `snapshot` with the QoS overrides of `state`, and with its unconfirmed starts as jobs in `job_state`."""
    changed_jobs, started_jobs = _derive_changed_jobs(snapshot, state, job_state)
    nodes = list(snapshot.nodes)
    # The node list does not include these starts yet, so they add to any usage that it reports.
    for task in (task for job in started_jobs for task in job.allocation):
        if (index := snapshot.cluster.node_indexes.get(task.node)) is not None and nodes[index].used:
            used = dict(nodes[index].used)
            for name, amount in task.amounts:
                used[name] = used.get(name, 0) + amount * task.count
            nodes[index] = nodes[index]._replace(used=make_amounts(**used))
    return snapshot.apply_updates(jobs=changed_jobs.values(), nodes=nodes) if changed_jobs else snapshot


def _derive_changed_jobs(
    snapshot: Snapshot, state: SchedulerState, job_state: JobState
) -> tuple[dict[str, Job], list[Job]]:
    """Return the jobs of `snapshot` that `state` changes, by id, and those of them that it starts."""
    changed_jobs: dict[str, Job] = {}
    started_jobs = []
    for job_id, override in state.job_overrides.items():
        if override.qos and (job := snapshot.jobs.get(job_id)) is not None and job.credentials.qos != override.qos:
            changed_jobs[job_id] = job._replace(credentials=job.credentials._replace(qos=override.qos))
    for job_id, start in state.unconfirmed_starts.items():
        job = changed_jobs.get(job_id) or snapshot.jobs.get(job_id)
        array = changed_jobs.get(start.array_id) or snapshot.jobs.get(start.array_id)
        if job is None and array and array.subjobs:
            job = array.create_subjob(start.subjob_index)
            changed_jobs[array.id] = array._replace(subjobs=array.subjobs.remove_index(start.subjob_index))
        if job is not None and job.state in PENDING_STATES:
            changed_jobs[job_id] = job._replace(
                state=job_state, allocation=start.allocation, start_time=start.send_time
            )
            started_jobs.append(changed_jobs[job_id])
    return changed_jobs, started_jobs


def compute_vanished_job_charges(
    before: Snapshot, after: Snapshot, config: Config, state: SchedulerState, now: int
) -> list[StateChange]:
    """Return the fairshare charges of the jobs that ran since `before` and have no end time in `after`.

    `state` must still have the unconfirmed starts that were sent after `before`.
    """
    if config.fairshare.measure == "off":
        return []

    def has_vanished(job_id: str) -> bool:
        job = after.jobs.get(job_id)
        return job is None or (job.state is JobState.DONE and not job.end_time)

    starts = {job_id: start for job_id, start in state.unconfirmed_starts.items() if has_vanished(job_id)}
    changed_jobs, started_jobs = _derive_changed_jobs(
        before, replace(state, unconfirmed_starts=starts), JobState.STARTING
    )
    inactive_jobs = (before.active.items[row] for row in find_missing_rows(after.active, before.active))
    jobs = [changed_jobs.get(job.id, job) for job in inactive_jobs if has_vanished(job.id)] + started_jobs
    rows = [build_job_row(job, before.interners) for job in jobs]
    table = Table[Job].create_empty(JobColumn.COLUMN_COUNT).update_rows((), rows)
    return list(charge_vanished_jobs(before, table, get_policy_table(before, config), state, now))
