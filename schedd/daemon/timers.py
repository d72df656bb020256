"""Shorten stored timers that would exceed their full duration, for example after the clock is set back. No I/O."""

from schedd.config.service import DeferralSettings
from schedd.daemon.start_failures import compute_backoff
from schedd.model.state import (
    DEFERRALS,
    JOB_RESERVATIONS,
    NODE_BACKOFFS,
    STOP_RECORDS,
    VIOLATIONS,
    SchedulerState,
    StateChange,
)


def clamp_timers(state: SchedulerState, settings: DeferralSettings, now: int) -> list[StateChange]:
    """Return the changes that limit each timer in `state` to its full duration from `now`."""
    changes = []
    for job_id, deferral in state.deferrals.items():
        max_end_time = now + compute_backoff(max(deferral.deferral_count, 1), settings.longest)
        if (offset := deferral.failure_time - now) > 0:
            retry_times = tuple(retry_time - offset for retry_time in deferral.retry_times)
            deferral = deferral._replace(failure_time=now, retry_times=retry_times)
        if deferral.end_time > max_end_time or offset > 0:
            deferral = deferral._replace(end_time=min(deferral.end_time, max_end_time))
            changes.append(DEFERRALS.set_entry(job_id, deferral))
    for node, node_backoff in state.node_backoffs.items():
        if (offset := node_backoff.failure_time - now) > 0:
            shifted = node_backoff._replace(end_time=node_backoff.end_time - offset, failure_time=now)
            changes.append(NODE_BACKOFFS.set_entry(node, shifted))
    for job_id, stop_record in state.stop_records.items():
        if stop_record.request_time > now:
            changes.append(STOP_RECORDS.set_entry(job_id, stop_record._replace(request_time=now)))
    for job_id, job_reservation in state.job_reservations.items():
        if job_reservation.victims and job_reservation.start_time > now:
            changes.append(JOB_RESERVATIONS.set_entry(job_id, job_reservation._replace(start_time=now)))
    changes += [VIOLATIONS.set_entry(key, now) for key, start_time in state.violations.items() if start_time > now]
    return changes
