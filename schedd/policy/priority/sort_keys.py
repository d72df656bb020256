"""pbs_sched's job order: starving jobs first, then by queue or round robin, then by sort keys."""

from collections.abc import Callable
from datetime import datetime
from typing import override

import numpy as np

from schedd.config.priority import WEEKDAYS, SortingSettings
from schedd.config.settings import Config
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.reservations import CREDENTIAL_TYPES
from schedd.policy.context import SchedulingContext
from schedd.policy.priority.base import PriorityPolicy, RankExplanation, add_priority_offsets


def get_sort_settings(config: Config, now: int) -> SortingSettings:
    """Return the peak or the off-peak sort settings of `config`, whichever apply at `now`."""
    if config.off_peak is None:
        return config.sorting
    local_time = datetime.fromtimestamp(now, config.time_zone)
    day_seconds = local_time.hour * 3600 + local_time.minute * 60 + local_time.second
    start, end = config.off_peak.peak_hours.get(WEEKDAYS[local_time.weekday()], (0, 0))
    is_peak = start <= day_seconds < end if start <= end else not end <= day_seconds < start
    is_holiday = local_time.date() in config.off_peak.holidays
    return config.sorting if is_peak and not is_holiday else config.off_peak.sorting


def _compute_fairshare_key(context: SchedulingContext) -> Floats:
    scores = context.fairshare_usage.compute_scores(context.policies)
    return np.zeros(len(context.jobs)) if scores is None else -scores[0, context.policy_ids]


_ASCENDING_KEYS: dict[str, Callable[[SchedulingContext], Floats | Ints]] = {
    "cpu_time": lambda context: np.array([job.cpu_time for job in context.jobs], np.int64),
    "memory": lambda context: context.columns[JobColumn.MEMORY],
    "priority": lambda context: np.array([job.user_priority for job in context.jobs], np.int64),
    "walltime": lambda context: context.walltime,
    "fairshare": _compute_fairshare_key,
}


class SortKeyPriority(PriorityPolicy):
    """A job's priority is the number of jobs that sort after it."""

    def __init__(self, context: SchedulingContext, eligible_mask: Mask) -> None:
        super().__init__(context, eligible_mask)
        self._settings = settings = get_sort_settings(context.config, context.now)
        self.is_strict_within_queue = settings.strict_within_queue
        if settings.starving_after is not None:
            self.starving_mask = context.wait_seconds >= settings.starving_after

    @override
    def compute_priorities(self) -> Floats:
        context, settings = self.context, self._settings
        keys: list[Floats | Ints] = [np.arange(len(context.jobs))]
        for key in reversed(settings.keys):
            direction, _, name = key.partition("_")
            values = _ASCENDING_KEYS[name or direction](context)
            keys.append(-values if direction in ("longest", "largest", "highest") else values)
        order = np.lexsort(keys)
        if settings.queues != "merged":
            queue_ranks = self._rank_queues()[context.policy_ids]
            order = order[queue_ranks[order].argsort(kind="stable")]
            if settings.queues == "round_robin":
                # A job's round is the number of eligible jobs ahead of it in its own queue.
                ahead_counts = self.eligible_mask[order].cumsum() - self.eligible_mask[order]
                rounds = ahead_counts - ahead_counts[queue_ranks[order].searchsorted(queue_ranks[order])]
                order = order[rounds.argsort(kind="stable")]
        if self.starving_mask is not None:
            starving_keys = np.where(self.starving_mask, -context.wait_seconds - 1, 0)
            order = order[starving_keys[order].argsort(kind="stable")]
        priorities = np.empty(len(order))
        priorities[order] = np.arange(len(order))[::-1]
        return add_priority_offsets(context, priorities)

    @override
    def explain_rank(self, row: int) -> RankExplanation:
        is_starving = self.starving_mask is not None and bool(self.starving_mask[row])
        return RankExplanation(sort_keys=self._settings.keys, starving=is_starving)

    def _rank_queues(self) -> Ints:
        """Return, by policy id, the rank of the queue: by priority if configured, then in server order."""
        server_order = {name: index for index, name in enumerate(self.context.snapshot.queues)}
        keys = [
            (
                -policy.priorities[CREDENTIAL_TYPES.index("queue")] * self._settings.by_queue_priority,
                server_order.get(policy.job_credentials.queue, 0),
                policy.job_credentials.queue,
            )
            for policy in self.context.policies.entries
        ]
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        return np.array([ranks[key] for key in keys], np.int64)
