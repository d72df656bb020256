"""The `urgency` order: short jobs rank first, long waits outweigh that, and cheap delays are allowed.

The constants were fitted together, on real logs and on variants of them. docs/urgency.md has the rules.
"""

from collections.abc import Callable
from typing import override

import numpy as np

from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.requests import CORES
from schedd.policy.context import SchedulingContext
from schedd.policy.priority.base import PriorityPolicy, RankExplanation, UrgencyBreakdown
from schedd.policy.priority.short_jobs import count_short_jobs
from schedd.policy.priority.weighted import (
    CREDENTIAL_COMPONENTS,
    MAX_COUNTED_WALLTIME,
    MAX_PRIORITY,
    compute_total_points,
)

MIN_COUNTED_WALLTIME = 10
SAVED_WALLTIME_COUNT = 2
"""A job that is not backfilled now is assumed to wait for this many walltimes of the reserved job."""
REPLACEMENT_CORE_RATIO = 4
"""A delayed job is assumed to start once this many cores have been released for each that it lost."""
MIN_DELAY_FRACTION = 1 / 16
"""That is only an estimate, so this fraction of the worst-case delay always counts."""


class UrgencyPriority(PriorityPolicy):
    """A job's priority is its urgency per day of walltime. Every array is indexed by row."""

    def __init__(self, context: SchedulingContext, eligible_mask: Mask) -> None:
        super().__init__(context, eligible_mask)
        settings = context.config.urgency
        self.wait_seconds = context.wait_seconds
        self.walltime: Ints = np.minimum(context.walltime, MAX_COUNTED_WALLTIME)
        width = context.cores * (settings.width_weight / max(context.snapshot.cluster.totals[CORES], 1))
        age = self.wait_seconds / settings.patience
        self.urgency: Floats = np.square(np.square(age)) + age + width + 1
        self.short_job_divisor: Floats | None = None
        """Grows with the number of short jobs that the job's user has."""
        if settings.crowd:
            ratios = count_short_jobs(context, eligible_mask) / settings.crowd
            self.short_job_divisor = (1 + ratios * ratios * ratios)[context.policy_ids]
            self.urgency /= self.short_job_divisor
        self.factor: Floats | None = None
        """The multiplier from fairshare and credential priority."""
        if context.overrides or context.policies.has_priorities or context.config.fairshare.measure != "off":
            points = compute_total_points(context, CREDENTIAL_COMPONENTS)
            self.factor = settings.max_factor ** np.tanh(points / settings.factor_scale)
            self.urgency *= self.factor
        self.system_priority_rows = {row for row, entry in context.overrides.items() if entry.system_priority}

    @override
    def compute_priorities(self) -> Floats:
        return np.minimum(self.urgency * 86400 / np.maximum(self.walltime, MIN_COUNTED_WALLTIME), MAX_PRIORITY)

    @override
    def explain_rank(self, row: int) -> RankExplanation:
        factor, divisor = (
            1.0 if column is None else column.item(row) for column in (self.factor, self.short_job_divisor)
        )
        urgency, walltime = self.urgency.item(row), self.walltime.item(row)
        return RankExplanation(
            urgency=UrgencyBreakdown(urgency, walltime, factor, divisor, self.has_exceeded_protect_after(row))
        )

    def has_exceeded_protect_after(self, row: int) -> bool:
        """Return whether the job at `row` has waited longer than `urgency.protect_after`."""
        return bool(self.wait_seconds.item(row) > self.context.config.urgency.protect_after)

    def find_rows_worth_delay(
        self, reserved_row: int, start_time: int, get_release_times: Callable[[int, Ints], Ints]
    ) -> Mask:
        """Return the jobs that save more wait by starting now than they cost the job at `reserved_row`.

        That job is reserved from `start_time`. `get_release_times(time, core_counts)` returns when that many
        more cores are released for it after `time`. Waits are weighted by urgency.
        """
        slack = min(start_time - self.context.now, MAX_COUNTED_WALLTIME)
        max_delay = self.walltime - slack
        release_times = get_release_times(start_time, REPLACEMENT_CORE_RATIO * self.context.cores)
        likely_delay = np.minimum(release_times - start_time, max_delay)
        delay = MIN_DELAY_FRACTION * max_delay + (1 - MIN_DELAY_FRACTION) * likely_delay
        saving = self.urgency * (slack + SAVED_WALLTIME_COUNT * self.walltime.item(reserved_row))
        # A job with no walltime could delay the reserved job without bound.
        return (self.urgency.item(reserved_row) * delay <= saving) & (self.walltime < MAX_COUNTED_WALLTIME)
