"""Settings of the scheduling pass: job order, backfill and job reservations."""

from typing import Annotated, Literal

from pydantic import Field

from schedd.config.fields import Count, Duration, Section


class ReservationPoolSettings(Section):
    qos: tuple[str, ...]
    """Job reservations for these QoS count against this pool."""
    depth: Count
    """The maximum number of job reservations in this pool."""


class SchedulingSettings(Section):
    order: Literal["urgency", "priority", "submitted", "sorted"] = "urgency"
    """Rank jobs by `[urgency]`, by the weights in `[priority]`, by submit time, or by `[sorting]`."""
    backfill: Literal["first_fit", "best_fit", "none"] = "first_fit"
    """Which job is backfilled next: the highest-ranked or the largest. `none` disables backfill and job reservations."""
    best_fit_measure: Literal["cores", "seconds", "core_seconds"] = "cores"
    """The job size that `best_fit` maximizes."""
    backfill_depth: Count = 0
    """The maximum number of jobs that backfill starts in one plan. An iteration has several plans only if starts fail. 0: no limit."""
    reservation_depth: Count = 1
    """The maximum number of job reservations in each partition. `urgency` additionally protects the oldest job."""
    reservation_pools: tuple[ReservationPoolSettings, ...] = ()
    """Separate reservation depths for the listed QoS."""
    keep_reservations: bool = False
    """A job keeps its job reservation when other jobs outrank it later."""
    wait_counts: Literal["while_eligible", "since_limit", "since_blocked", "always"] = "while_eligible"
    """How wait time accrues. In order, the values mean: it pauses while the job is blocked, it resets when a limit blocks the job, it resets when anything blocks the job, or it always accrues."""
    horizon: Annotated[Duration, Field(ge=8 * 86400, le=400 * 86400)] = 35 * 86400
    """How far ahead the occurrences of standing reservations are computed. Beyond that time they count as continuous."""
    search_budget: Annotated[int, Field(ge=1)] = 500
    """The maximum number of searches for a future start time in one plan. The same limit applies to searches for preemption victims."""
