"""The read-only interface to a finished scheduling pass. `schedd.analysis` sees nothing else of it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from schedd.model.plan import JobReservation, PendingReasonTable, Plan
from schedd.model.state import PersistentJobReservation
from schedd.planner.filters.base import ResourceView
from schedd.planner.passes.pass_state import PassState
from schedd.planner.passes.soft_reservations import subtract_soft_reservations
from schedd.planner.pending_reasons import compute_pending_reasons
from schedd.planner.resources.values import AvailableResources, Candidate
from schedd.policy.effective import EffectivePolicy


class PlanDiagnostics:
    """Job reservations and pending reasons are computed at first use, because a simulation needs neither.

    They do not depend on when or by which thread they are first read.
    """

    def __init__(self, pass_state: PassState) -> None:
        self.queue = pass_state.queue
        self.context = pass_state.context._replace(limit_usage=pass_state.limit_usage)
        """With the plan's starts counted against the limits."""
        self.preemption_reservations: Mapping[int, PersistentJobReservation] = pass_state.preemption.reservations
        """By row, the nodes that are being cleared for a preemptor."""
        self._pass_state = pass_state
        self._lock = threading.RLock()
        self._job_reservations: Sequence[JobReservation] | None = None
        self._pending_reasons: PendingReasonTable | None = None

    @property
    def search_count(self) -> int:
        """The number of searches for an earliest start that the plan has run."""
        return self.context.config.scheduling.search_budget - self._pass_state.job_reservations.remaining_searches

    @property
    def has_head_of_line_job(self) -> bool:
        return self._pass_state.head_of_line.has_jobs

    def get_head_of_line_row(self, policy: EffectivePolicy) -> int | None:
        """Return the row of the job that a strict order keeps ahead of jobs with `policy`, if any."""
        return self._pass_state.head_of_line.get_row(policy)

    def get_job_reservations(self) -> Sequence[JobReservation]:
        """Return the job reservations of the jobs that stay pending."""
        if self._job_reservations is None:
            with self._lock:
                if self._job_reservations is None:
                    self._job_reservations = self._pass_state.job_reservations.list_reservations()
        return self._job_reservations

    def get_pending_reasons(self) -> PendingReasonTable:
        """Return the reason of every job that stays pending."""
        if self._pending_reasons is None:
            with self._lock:
                self._pending_reasons = self._pending_reasons or compute_pending_reasons(
                    self._pass_state, self.context, self.get_job_reservations()
                )
        return self._pending_reasons

    @contextmanager
    def inspect_resources(self) -> Iterator[ResourceView]:
        """Yield the resources that the plan leaves. Reading them fills caches, so this holds a lock."""
        with self._lock:
            self.get_job_reservations()
            yield self._pass_state.resources

    def get_available_resources(self, candidate: Candidate, *, may_override: bool = False) -> AvailableResources:
        """Return what `candidate` could use now, beside the reservations of other jobs.

        With `may_override`, the soft job reservations that it is allowed to delay are ignored.
        """
        with self.inspect_resources():
            resources, table, row = self._pass_state.resources, self._pass_state.job_reservations, candidate.row
            own_placement = table.hard[row][1] if row in table.hard else None
            available = resources.get_available_resources(candidate, own_placement)
            soft = table.list_soft_reservations(row)
            undelayable = [entry for entry in soft if not (may_override and entry.can_be_delayed_by(row))]
            return subtract_soft_reservations(available, undelayable, resources.now, candidate.walltime)


def get_diagnostics(plan: Plan) -> PlanDiagnostics:
    """Return the diagnostics of `plan`, which must come from `create_plan`."""
    assert isinstance(plan.diagnostics, PlanDiagnostics)
    return plan.diagnostics
