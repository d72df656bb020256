"""Counts each user's short jobs, so that a user with very many does not outrank everyone else under `urgency`.

Both pending and recently started jobs count, because a steady stream of short jobs has few pending at any one time.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from schedd.config.settings import Config
from schedd.model.clock import ClockGap
from schedd.model.columnar.table import Floats, Mask
from schedd.model.jobs import Job
from schedd.model.snapshot import Snapshot
from schedd.model.state import SHORT_JOB_COUNTERS, SchedulerState, ShortJobCounter, StateChange
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.context import SchedulingContext
from schedd.policy.policy_table import get_policy_table

SHORT_JOB_SECONDS = 600
"""A job with this walltime counts as half a short job, and a longer one as less."""
_STARTED_JOB_WEIGHT = 0.2
_HALF_LIFE_SECONDS = 3 * 86400
_COUNTER_EXPIRY_SECONDS = 30 * _HALF_LIFE_SECONDS


def _get_decayed_count(counter: ShortJobCounter | None, now: int) -> float:
    if counter is None:
        return 0.0
    return counter.job_count * 0.5 ** (max(now - counter.update_time, 0) / _HALF_LIFE_SECONDS)


def revert_short_job_counts(
    before: Mapping[str, ShortJobCounter], after: Mapping[str, ShortJobCounter], gap: ClockGap
) -> dict[str, ShortJobCounter]:
    """Return the counters from `before` the clock `gap`, plus the starts that `after` has gained since."""
    counters = dict(before)
    for user, counter in after.items():
        previous = before.get(user)
        if previous is None or counter.job_count != previous.job_count:
            corrected_time = max(counter.update_time - gap.seconds, gap.start_time)
            added_count = max(counter.job_count - _get_decayed_count(previous, counter.update_time), 0)
            counters[user] = ShortJobCounter(_get_decayed_count(previous, corrected_time) + added_count, corrected_time)
    return counters


def count_short_jobs(context: SchedulingContext, eligible_mask: Mask) -> Floats:
    """Return, by policy id, the short jobs of its user. The count is complete only for policies with pending jobs."""
    user_ids, counters = context.policies.get_credential_ids("user"), context.state.short_job_counters
    weights = eligible_mask * SHORT_JOB_SECONDS / (context.walltime + SHORT_JOB_SECONDS)
    for row in context.special_rows:
        if (subjobs := context.jobs[row].subjobs) is not None:
            weights[row] *= subjobs.subjob_count
    counts = np.bincount(user_ids[context.policy_ids], weights, len(user_ids)).astype(np.float64)[user_ids]
    if counters and len(policy_ids := np.bincount(context.policy_ids).nonzero()[0]):
        users = (context.policies.entries[policy_id].job_credentials.user for policy_id in policy_ids.tolist())
        started_counts = [_get_decayed_count(counters.get(user), context.now) for user in users]
        counts[policy_ids] += _STARTED_JOB_WEIGHT * np.array(started_counts)
    return counts


def count_short_job_starts(
    jobs: Sequence[Job], snapshot: Snapshot, config: Config, state: SchedulerState, now: int
) -> list[StateChange]:
    """Return the changes that add `jobs`, which have started and belong to `snapshot`, to the counters of `state`."""
    if not jobs or config.scheduling.order != "urgency":
        return []
    counters, counts = state.short_job_counters, dict[str, float]()
    for job in jobs:
        user, walltime = job.credentials.user, job.walltime
        if walltime == UNLIMITED_WALLTIME:  # Only then is the policy table needed, which may have to be built.
            policies = get_policy_table(snapshot, config).entries
            walltime = policies[snapshot.interners.credentials.intern_value(job.credentials)].get_walltime(job)
        previous_count = counts[user] if user in counts else _get_decayed_count(counters.get(user), now)
        counts[user] = previous_count + SHORT_JOB_SECONDS / (walltime + SHORT_JOB_SECONDS)
    changes: list[StateChange] = []
    if not counts.keys() <= counters.keys():  # Only a new user makes the state grow.
        expired_users = (
            user for user, counter in counters.items() if now - counter.update_time > _COUNTER_EXPIRY_SECONDS
        )
        changes += map(SHORT_JOB_COUNTERS.delete_entry, expired_users)
    return changes + [SHORT_JOB_COUNTERS.set_entry(user, ShortJobCounter(count, now)) for user, count in counts.items()]
