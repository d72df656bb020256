"""Estimates the start times of all pending jobs by running the planner forward, as `showstart` does for one."""

from typing import NamedTuple

from schedd.analysis import iterate_future_plans
from schedd.model.plan import Plan
from schedd.model.units import UNLIMITED_WALLTIME

STEP_BUDGET = 20_000
"""The `budget` of `iterate_future_plans` when `effort` is 1."""


class StartForecast(NamedTuple):
    start_times: dict[str, int]
    """By listed job id. For an array, the start time of its next subjob."""
    end_time: int | None
    """The time that the forecast reached, or None if no other job would ever start."""


def forecast_starts(plan: Plan, effort: float) -> StartForecast:
    """Return the estimated start times after `plan`. `effort` scales STEP_BUDGET."""
    start_times = {
        reservation.job.id: reservation.start_time
        for reservation in plan.job_reservations
        if reservation.start_time < UNLIMITED_WALLTIME
    }
    start_times |= _get_start_times(plan)
    for next_plan in iterate_future_plans(plan, int(STEP_BUDGET * effort)):
        if next_plan is None or not len(plan.snapshot.pending):
            return StartForecast(start_times, None)
        plan = next_plan
        for job_id, timestamp in _get_start_times(plan).items():
            start_times.setdefault(job_id, timestamp)
    return StartForecast(start_times, plan.now)


def _get_start_times(plan: Plan) -> dict[str, int]:
    return {start.listed_id: plan.now for start in plan.starts}
