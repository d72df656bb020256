"""Verifies starts and resumptions against the limits of the server and its queues, without using `policy`."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.nodes import CountedJobs, RunLimit
from schedd.model.requests import CORES, MEMORY, REQUESTED_WALLTIME
from schedd.model.snapshot import Snapshot
from schedd.model.units import UNLIMITED_WALLTIME

_RELATIVE_TOLERANCE = 1e-12
"""The planner adds fractions in another order."""
_EXCLUDED_STATES: dict[CountedJobs, list[int]] = {
    "unsuspended": [JobColumn.SUSPENDED],
    "running": [JobColumn.SUSPENDED, JobColumn.EXITING],
}

type _CounterKey = tuple[str | None, str, str, CountedJobs, bool]
"""The queue (None for the server), a limit's `per`, `measure` and `counted_jobs`, and whether the jobs in
running reservations are exempt from it."""


class LimitValidator:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._usage: dict[_CounterKey, defaultdict[str, float]] = {}
        self._limits: dict[JobCredentials, dict[_CounterKey, RunLimit]] = {}

    def find_violations(self, job: Job) -> Iterator[str]:
        """Yield a message for each limit that starting or resuming `job` would exceed."""
        for key, limit, amount in self._list_increments(job):
            total = self._get_usage(key)[_get_entity_name(job.credentials, limit.per)] + amount
            total += limit.reserved_amount or 0
            if total > limit.max_amount * (1 + _RELATIVE_TOLERANCE):
                location = "the server" if key[0] is None else f"queue {key[0]}"
                yield f"{limit.measure}={total:g} exceeds the limit {limit.max_amount} ({limit.per}) of {location}"

    def record_start(self, job: Job) -> None:
        """Count `job` as running."""
        for key, limit, amount in self._list_increments(job):
            if limit.counted_jobs != "none":
                self._get_usage(key)[_get_entity_name(job.credentials, limit.per)] += amount

    def _list_increments(self, job: Job) -> Iterator[tuple[_CounterKey, RunLimit, float]]:
        if job.credentials not in self._limits:
            self._limits[job.credentials] = self._select_limits(job.credentials)
        for key, limit in self._limits[job.credentials].items():
            is_uncounted = job.state is not JobState.SUSPENDED or limit.counted_jobs in _EXCLUDED_STATES
            if is_uncounted and (amount := _get_requested_amount(job, limit.measure)):
                yield key, limit, amount

    def _select_limits(self, credentials: JobCredentials) -> dict[_CounterKey, RunLimit]:
        """Return the limits on `credentials`. One that names the entity overrides the generic one."""
        queue = self._snapshot.queues.get(credentials.queue)
        limits_by_queue = {None: self._snapshot.server.limits, credentials.queue: queue.limits if queue else ()}
        selected: dict[_CounterKey, RunLimit] = {}
        for queue_name, limits in limits_by_queue.items():
            for limit in limits:
                has_exemption = limit.reserved_amount is not None
                if has_exemption and self._is_in_reservation(credentials):
                    continue
                key = queue_name, limit.per, limit.measure, limit.counted_jobs, has_exemption
                name = _get_entity_name(credentials, limit.per)
                if name and (limit.name == name or (not limit.name and key not in selected)):
                    selected[key] = limit
        return selected

    def _is_in_reservation(self, credentials: JobCredentials) -> bool:
        queue = self._snapshot.queues.get(credentials.queue)
        return queue is not None and queue.in_running_reservation

    def _get_usage(self, key: _CounterKey) -> defaultdict[str, float]:
        """Return the amounts in use by entity name, starting from those of the active jobs."""
        if key not in self._usage:
            usage = self._usage[key] = defaultdict(float)
            queue_name, entity_type, measure, counted_jobs, has_exemption = key
            if counted_jobs != "none":
                columns = self._snapshot.active.columns
                counted_mask = ~np.isin(columns[JobColumn.SPECIAL], _EXCLUDED_STATES.get(counted_jobs, []))
                totals = np.bincount(columns[JobColumn.CREDENTIALS], self._get_active_amounts(measure) * counted_mask)
                for credentials, total in zip(
                    self._snapshot.interners.credentials.values, totals.tolist(), strict=False
                ):
                    if (
                        total
                        and queue_name in (None, credentials.queue)
                        and not (has_exemption and self._is_in_reservation(credentials))
                    ):
                        usage[_get_entity_name(credentials, entity_type)] += total
        return self._usage[key]

    def _get_active_amounts(self, measure: str) -> Floats | Ints:
        columns: Ints = self._snapshot.active.columns
        if measure == "jobs":
            return np.ones(columns.shape[1])
        if measure == REQUESTED_WALLTIME:
            return np.where(columns[JobColumn.WALLTIME] < UNLIMITED_WALLTIME, columns[JobColumn.WALLTIME], 0)
        if measure in (CORES, MEMORY):
            amounts: Ints = columns[JobColumn.CORES if measure == CORES else JobColumn.MEMORY]
            return amounts
        return self._snapshot.interners.get_shape_totals(measure).take(columns[JobColumn.SHAPE])


def _get_entity_name(credentials: JobCredentials, entity_type: str) -> str:
    return "all" if entity_type == "all" else getattr(credentials, entity_type)


def _get_requested_amount(job: Job, measure: str) -> float:
    if measure == "jobs":
        return 1
    if measure == REQUESTED_WALLTIME:
        return job.walltime if job.walltime < UNLIMITED_WALLTIME else 0
    if measure in (CORES, MEMORY):
        return job.request.get_total(measure)
    return job.request.get_limit_amount(measure)
