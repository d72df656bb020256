"""Tracks the stop requests that schedd has sent: which have completed, and when one may be repeated."""

from collections.abc import Iterator

from schedd.model.jobs import PENDING_STATES, Job, JobState
from schedd.model.plan import StopAction
from schedd.model.snapshot import Snapshot
from schedd.model.state import STOP_RECORDS, SchedulerState, StateChange, StopRecord

STOP_TIMEOUT_SECONDS = 120
"""A job that still runs this long after a stop request has ignored it."""
EXIT_TIMEOUT_SECONDS = 600
"""How long nodes stay reserved for a preemptor while its victims exit."""
MAX_STOP_RETRY_SECONDS = 3600


def create_stop_record(stop: StopAction, state: SchedulerState, now: int) -> StopRecord:
    """Return the record that must be stored in `state` before `stop` is sent."""
    previous = get_outstanding_stop(stop.job, state)
    attempt_count = previous.attempt_count + 1 if previous else 1
    return StopRecord(stop.method, now, stop.job.start_count, stop.cause == "preempted", attempt_count)


def is_stop_completed(job: Job | None, record: StopRecord) -> bool:
    """Return whether the request in `record` has taken effect on `job`, which is None if it is no longer listed."""
    return (
        job is None
        or record.completed
        or job.start_count != record.start_count
        or job.state is JobState.DONE
        or (record.method != "cancel" and (job.state is JobState.SUSPENDED or job.state in PENDING_STATES))
    )


def get_outstanding_stop(job: Job, state: SchedulerState) -> StopRecord | None:
    record = state.stop_records.get(job.id)
    return None if record is None or is_stop_completed(job, record) else record


def is_stop_in_progress(job: Job, state: SchedulerState, now: int) -> bool:
    """Return whether `job` has an outstanding stop request that has not timed out at `now`."""
    record = get_outstanding_stop(job, state)
    timeout_seconds = EXIT_TIMEOUT_SECONDS if job.state is JobState.EXITING else STOP_TIMEOUT_SECONDS
    return record is not None and abs(now - record.request_time) < timeout_seconds


def can_request_stop(job: Job, state: SchedulerState, now: int) -> bool:
    """Return whether a stop of `job` may be sent at `now`. Ignored requests are repeated with exponential backoff."""
    if (record := get_outstanding_stop(job, state)) is None:
        return True
    return abs(now - record.request_time) >= min(STOP_TIMEOUT_SECONDS << record.attempt_count, MAX_STOP_RETRY_SECONDS)


def is_resumable(job: Job, state: SchedulerState) -> bool:
    """Return whether `job` was suspended by preemption, rather than by an admin or for exceeding a limit."""
    record = state.stop_records.get(job.id)
    was_preempted = job.preempted if record is None else record.preempted and record.method == "suspend"
    return job.state is JobState.SUSPENDED and was_preempted


def update_stop_records(snapshot: Snapshot, state: SchedulerState) -> Iterator[StateChange]:
    """Delete completed records, or mark them as completed while the job is suspended or a preemptor awaits it."""
    victim_ids = {victim for reservation in state.job_reservations.values() for victim in reservation.victims}
    for job_id, record in state.stop_records.items():
        job = snapshot.jobs.get(job_id)
        if not is_stop_completed(job, record):
            continue
        if job_id not in victim_ids and (job is None or job.state is not JobState.SUSPENDED):
            yield STOP_RECORDS.delete_entry(job_id)
        elif not record.completed:
            yield STOP_RECORDS.set_entry(job_id, record._replace(completed=True))
