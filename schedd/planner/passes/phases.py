"""The phases of a pass under each backfill policy. A phase is one traversal of some jobs in some order."""

from collections.abc import Callable, Iterator
from typing import override

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.planner.passes.attempt import FailureCause, Started, Unschedulable
from schedd.planner.passes.candidates import CandidateQueue
from schedd.planner.passes.pass_state import PassState
from schedd.planner.resources.values import Candidate

type BlockingPolicy = Callable[[PassState, Candidate, Unschedulable], None]
"""Applies what an unschedulable job means for the jobs that rank below it."""


def create_phases(state: PassState) -> Iterator[Phase]:
    """Yield the phases of the pass `state`. Each depends on the outcome of those before it."""
    backfill, rows = state.context.config.scheduling.backfill, state.rows
    over_soft_limits = None
    if state.context.policies.has_soft_limits:
        over_soft_limits = state.queue.find_rows_over_soft_limits(state.limit_usage)
        state.candidate_mask &= ~over_soft_limits[rows]

    blocking_policy: BlockingPolicy = _allow_backfill
    unprunable_rows = state.preemption.preemptor_mask
    if backfill == "none" or state.queue.priority_policy.is_strict_within_queue:
        blocking_policy = _block_partitions if backfill == "none" else _block_queue
        unprunable_rows = np.ones(len(state.context.jobs), np.bool_)
    candidates = CandidateQueue(state, rows, state.candidate_mask, unprunable_rows)
    phase_type = ReservationDepthPhase if backfill == "best_fit" else RankOrderPhase
    yield (phase := phase_type(state, candidates, blocking_policy))
    while phase.needs_restart:
        state.is_backfilling = False
        yield (phase := phase_type(state, candidates, blocking_policy))

    if backfill == "best_fit" and state.is_backfilling:
        yield _create_backfill_phase(state, rows, use_soft_limits=True)
    if backfill != "none" and over_soft_limits is not None:
        over_soft_limits |= state.limit_usage.get_blocked_mask(soft=True)
        yield _create_backfill_phase(state, rows[over_soft_limits[rows]], use_soft_limits=False)


def _create_backfill_phase(state: PassState, rows: Ints, use_soft_limits: bool) -> Phase:
    """Return a phase that backfills `rows` around all job reservations, within the soft or the hard limits."""
    settings = state.context.config.scheduling
    state.job_reservations.make_reservations(len(state.rows))
    state.is_backfilling = True
    rows = rows[~np.isin(rows, state.excluded_rows)]
    if settings.backfill == "best_fit":
        sizes = state.context.sizes["walltime" if settings.best_fit_measure == "seconds" else settings.best_fit_measure]
        rows = rows[(-sizes[rows]).argsort(kind="stable")]
    return Phase(state, CandidateQueue(state, rows, np.ones(len(rows), np.bool_), None), use_soft_limits)


class Phase:
    """Starts every job that fits. An unschedulable job has no effect on the others."""

    may_restart = False
    """Whether the phase begins again when the oldest job starts, which `urgency` had reserved resources for."""

    def __init__(self, state: PassState, candidates: CandidateQueue, use_soft_limits: bool) -> None:
        self.state, self.candidates, self._use_soft_limits = state, candidates, use_soft_limits
        self.needs_restart = False
        self._reservation_version = state.job_reservations.version
        candidates.index = -1

    @property
    def reservation_stop_index(self) -> int:
        """The jobs before this queue index get their job reservations before the current job is tried."""
        return 0

    def iterate_candidates(self) -> Iterator[Candidate]:
        """Yield the jobs to try, until there are none or the phase ends."""
        state, candidates = self.state, self.candidates
        while (
            not self.needs_restart and (row := candidates.advance_cursor(skip_pruned=state.is_backfilling)) is not None
        ):
            if row in state.job_reservations.hard:
                state.is_backfilling |= not state.job_reservations.is_reservation_only(row)
            elif not state.limit_usage.is_within_limits(row, self._use_soft_limits):
                candidates.remove_jobs_over_limit(self._use_soft_limits)
            elif state.is_backfilling and self._is_backfill_finished():
                return
            elif not state.is_backfilling or self._can_backfill(row):
                yield state.resources.create_candidate(row)

    def handle_start(self, candidate: Candidate, start: Started) -> None:
        """Update the soft job reservations and the pruned jobs after `candidate` has started."""
        table = self.state.job_reservations
        if start.has_more_subjobs:
            self.candidates.repeat_current()
        self.needs_restart = table.record_start(candidate.row, start.placement, self.may_restart)
        if self._reservation_version != table.version or candidate.allocator.request.requests_gpus:
            self._reservation_version = table.version
            self.candidates.restore_temporarily_pruned()

    def handle_failure(self, candidate: Candidate, failure: Unschedulable) -> None:
        """React to `candidate` being unschedulable with `failure`."""

    def _is_backfill_finished(self) -> bool:
        return 0 < self.state.context.config.scheduling.backfill_depth <= len(self.state.backfilled_rows)

    def _can_backfill(self, row: int) -> bool:
        policy = self.state.context.get_policy(row)
        return (
            "no_backfill" not in policy.flags
            and policy.job_credentials.queue not in self.state.head_of_line.row_by_queue
        )


class RankOrderPhase(Phase):
    """Takes the jobs in rank order. Unschedulable jobs preempt, or get job reservations."""

    may_restart = True

    def __init__(self, state: PassState, candidates: CandidateQueue, blocking_policy: BlockingPolicy) -> None:
        super().__init__(state, candidates, use_soft_limits=True)
        self._blocking_policy = blocking_policy

    @property
    @override
    def reservation_stop_index(self) -> int:
        has_unschedulable_jobs = self.state.is_backfilling or self.state.resources.reservation_only_mask is not None
        return self.candidates.index if has_unschedulable_jobs else 0

    @override
    def handle_failure(self, candidate: Candidate, failure: Unschedulable) -> None:
        state, preemption = self.state, self.state.preemption
        if preemption.preemptor_mask is not None and preemption.preemptor_mask[candidate.row]:
            state.job_reservations.make_reservations(self.candidates.index)
            state.actions += preemption.preempt_jobs(candidate)
        if candidate.row in preemption.reservations:
            state.exclude_job(candidate.row)
        elif not candidate.is_reservation_only:  # A job that waits for its own reservation delays no other.
            self._blocking_policy(state, candidate, failure)


class ReservationDepthPhase(RankOrderPhase):
    """The first phase of best fit: rank order holds only while every unschedulable job gets a reservation."""

    @override
    def _is_backfill_finished(self) -> bool:
        table = self.state.job_reservations
        if not (is_finished := super()._is_backfill_finished()):
            table.make_reservations(self.candidates.index)
        return is_finished or table.is_depth_exhausted


def _allow_backfill(state: PassState, candidate: Candidate, failure: Unschedulable) -> None:
    """Let lower-ranked jobs start wherever they delay no job reservation."""
    state.is_backfilling = True


def _block_queue(state: PassState, candidate: Candidate, failure: Unschedulable) -> None:
    """Let only the jobs of other queues backfill."""
    if not _bypass_filtered_job(state, candidate, failure):
        state.is_backfilling = True
        state.head_of_line.row_by_queue[candidate.job.credentials.queue] = candidate.row


def _block_partitions(state: PassState, candidate: Candidate, failure: Unschedulable) -> None:
    """Start no lower-ranked job that could use a partition of `candidate`."""
    context, node_table, table = state.context, state.resources.node_table, state.job_reservations
    if _bypass_filtered_job(state, candidate, failure):
        return
    # If reservations leave the job no time at all, a strict order would wait for ever.
    if candidate.access is not None and table.remaining_searches > 0 and table.search_placement(candidate) is None:
        return
    partitions = node_table.list_partitions(context.get_policy(candidate.row).constraints)
    state.head_of_line.row_by_partition |= dict.fromkeys(partitions, candidate.row)
    if len(state.head_of_line.row_by_partition) == len(node_table.partitions):
        state.candidate_mask[:] = False
    else:
        is_open = np.array([state.head_of_line.get_row(policy) is None for policy in context.policies.entries])
        state.candidate_mask &= is_open[context.policy_ids[state.rows]]


def _bypass_filtered_job(state: PassState, candidate: Candidate, failure: Unschedulable) -> bool:
    """Remove `candidate` from the phase if a node filter lets a strict order continue. Return whether it did."""
    resources = state.resources
    can_be_bypassed = failure.cause is not FailureCause.IDLE_RESOURCES and any(
        node_filter.can_be_bypassed(resources, candidate) for node_filter in resources.node_filters
    )
    if can_be_bypassed:
        state.candidate_mask &= state.rows != candidate.row
    return can_be_bypassed
