"""The extension point for job order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from schedd.model.columnar.table import Floats, Mask
from schedd.policy.context import SchedulingContext


class UrgencyBreakdown(NamedTuple):
    urgency: float
    walltime: int
    """The walltime by which the urgency is divided."""
    factor: float
    """The multiplier from fairshare and credential priority."""
    short_job_divisor: float
    overdue: bool
    """The job has waited longer than `urgency.protect_after`."""


class RankExplanation(NamedTuple):
    """What determines one job's priority. A policy fills in the fields that apply to it."""

    points: Mapping[str, float] = {}
    """By component, for a priority that is a sum."""
    urgency: UrgencyBreakdown | None = None
    sort_keys: tuple[str, ...] = ()
    starving: bool = False


class PriorityPolicy(ABC):
    """Computes and explains the priorities of the jobs in one plan."""

    starving_mask: Mask | None = None
    """The rows that get a job reservation even beyond `scheduling.reservation_depth`."""
    is_strict_within_queue = False
    """No job may start ahead of an unschedulable job of its own queue."""

    def __init__(self, context: SchedulingContext, eligible_mask: Mask) -> None:
        self.context, self.eligible_mask = context, eligible_mask

    @abstractmethod
    def compute_priorities(self) -> Floats:
        """Return a new array with each row's priority. Rows of equal priority rank in order of submission."""

    def explain_rank(self, row: int) -> RankExplanation:
        """Return what determines the priority of the job at `row`."""
        return RankExplanation()


def add_priority_offsets(context: SchedulingContext, priorities: Floats) -> Floats:
    """Add the offsets that admins have set with `setspri -r` to `priorities`, in place, and return it."""
    for row, job_override in context.overrides.items():
        priorities[row] += job_override.priority_offset
    return priorities
