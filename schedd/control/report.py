"""The report that the daemon passes to its observers after each iteration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from schedd.control.scheduler_api import IterationResult
from schedd.model.plan import StartAction


@dataclass(frozen=True, slots=True)
class IterationReport:
    """All counts cover the time since the previous report, so they can be summed."""

    phase_seconds: Mapping[str, float]
    """By phase: poll, settle, plan, check, record, dispatch, comment and total."""
    event_counts: Mapping[str, int]
    """By log event name, such as job_started, plus the keys comments and failed_polls."""
    failure_counts: Mapping[str, int]
    """Failed requests by `FailureSource`."""
    accepted_starts: Sequence[StartAction]


type IterationObserver = Callable[[IterationResult, IterationReport], None]
"""Called off the event loop, one call at a time, after the iteration's requests are sent."""
