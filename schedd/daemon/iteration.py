"""The phases of an iteration that follow the poll: reconcile, plan, validate, save, dispatch and write comments."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import trio

from schedd.config.settings import Config
from schedd.control.scheduler_api import IterationResult
from schedd.daemon.comments import CommentUpdate, CommentUpdater
from schedd.daemon.dispatch import ACTION_LOG_NAMES, Dispatcher, build_intent_records, get_action_fields
from schedd.daemon.events import EventLogger
from schedd.daemon.forced_runs import ForceRunRequest, apply_forced_runs, select_forced_starts
from schedd.daemon.reconcile import list_vanished_job_ids, reconcile_state
from schedd.daemon.sender import NOT_SENT, BatchSender, SendResult, is_server_failure
from schedd.daemon.start_failures import StartFailureHandler
from schedd.daemon.state_manager import StateManager
from schedd.daemon.stops import StopWorker
from schedd.executor import Executor
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.plan import Action, Plan, ReservationDecision, ResumeAction, StartAction, StopAction
from schedd.model.reasons import ReasonCode
from schedd.model.snapshot import CLOSED, Snapshot
from schedd.model.state import Deferral, SchedulerState
from schedd.planner import create_plan
from schedd.planner.unconfirmed import compute_vanished_job_charges
from schedd.planner.validation.plan_validator import ValidationFailure, validate_plan
from schedd.policy.context import PlanInputs
from schedd.policy.priority.short_jobs import count_short_job_starts
from schedd.recording.recorder import Recorder
from schedd.resource_manager import FailureSource, ResourceManager

MAX_PLANS_PER_ITERATION = 4
"""Enough for three nodes to refuse a job, and for one more plan that gives its resources to other jobs."""
MAX_STATUS_AGE_SECONDS = 10
"""How long a snapshot is acted on. A hold, a `qrun` or the start of a reservation can invalidate it."""


@dataclass(eq=False)
class Iteration:
    """The inputs of one iteration, and its results so far."""

    number: int
    config: Config
    forced_runs: Sequence[ForceRunRequest]
    poll_time: float = field(default_factory=trio.current_time)
    """When the poll began, on trio's clock."""
    deadline: float = math.inf
    """The time on trio's clock after which the polled status is too old to act on."""
    phase_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    accepted_starts: list[StartAction] = field(default_factory=list)
    deferred_jobs: dict[str, Deferral] = field(default_factory=dict)
    error_message: str = ""
    needs_retry: bool = False
    """Whether work remains for which another iteration should run soon."""
    is_status_expired: bool = False
    """Whether actions were left unsent because `deadline` had passed."""

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.phase_seconds[phase] += time.perf_counter() - start_time


def get_send_block_reason(config: Config, state: SchedulerState, snapshot: Snapshot) -> str:
    """Return why planned actions must not be sent, or an empty string if they may be."""
    if config.server.read_only:
        return "schedd is read-only"
    if state.paused:
        return "an admin has paused scheduling"
    if config.server.obey_scheduling and not snapshot.server.scheduling:
        return "scheduling is off on the server; turn it on with qmgr -c 'set server scheduling = true'"
    return ""


class IterationRunner:
    def __init__(
        self,
        client: ResourceManager,
        state_manager: StateManager,
        event_logger: EventLogger,
        clock: Callable[[], float],
        executor: Executor,
        recorder: Recorder,
    ) -> None:
        self.last_result: IterationResult | None = None
        self.sender = BatchSender(event_logger, client.connection_count)
        self.stop_worker = StopWorker(client, self.sender, state_manager, event_logger, self._can_stop_jobs)
        self.comment_updater = CommentUpdater()
        self._dispatcher = Dispatcher(client, self.sender, state_manager, event_logger)
        self._previous_snapshot: Snapshot | None = None
        self._latency_seconds = 0.0
        """The time that the previous iteration took from the start of its poll to its first plan."""
        self._client = client
        self._state_manager = state_manager
        self._event_logger = event_logger
        self._clock = clock
        self._executor = executor
        self._recorder = recorder

    async def run_iteration(self, iteration: Iteration, snapshot: Snapshot, now: int) -> IterationResult:
        """Schedule the jobs of `snapshot`, which must be complete and freshly polled. Return the final plan."""
        with iteration.measure_phase("settle"):
            await self._reconcile_state(iteration, snapshot, now)
            _log_unavailable_nodes(self._event_logger, snapshot)
            _log_unsupported_jobs(self._event_logger, snapshot)
        result = await self._plan_and_dispatch(iteration, snapshot, now)
        with iteration.measure_phase("record"):
            await self._state_manager.save_state()
        for request in iteration.forced_runs:
            await request.report_result(result.plan, iteration.config.time_zone, self._executor)
        with iteration.measure_phase("comment"):
            iteration.deferred_jobs = await self._dispatcher.send_holds(iteration.deferred_jobs, result.sending)
            if result.sending and iteration.config.server.write_comments:
                await self._update_comments(iteration, result.plan)
        return result

    async def _reconcile_state(self, iteration: Iteration, snapshot: Snapshot, now: int) -> None:
        """Update the scheduler state for the time that has passed and for the outcomes of earlier starts."""
        config, manager = iteration.config, self._state_manager
        finished_jobs = await self._client.fetch_finished_jobs(list_vanished_job_ids(snapshot, manager.state))
        manager.advance_clock(snapshot, config, now)
        self._charge_vanished_jobs(snapshot, config, now)
        reconciliation = reconcile_state(snapshot, finished_jobs, manager.state, now, config.server.timeout)
        manager.apply_changes(reconciliation.changes)
        started_jobs = [job for job, _ in reconciliation.confirmed]
        manager.apply_changes(count_short_job_starts(started_jobs, snapshot, config, manager.state, now))
        with self._collect_start_failures(iteration) as handler:
            self._dispatcher.handle_reconciliation(reconciliation, handler)

    def _charge_vanished_jobs(self, snapshot: Snapshot, config: Config, now: int) -> None:
        previous, self._previous_snapshot = self._previous_snapshot, snapshot
        if previous is not None and config.fairshare.measure != "off":
            state = self._state_manager.state
            # An unacknowledged start may never have reached the server.
            acknowledged = {job_id: start for job_id, start in state.unconfirmed_starts.items() if start.acknowledged}
            state = replace(state, unconfirmed_starts=acknowledged)
            self._state_manager.apply_changes(compute_vanished_job_charges(previous, snapshot, config, state, now))

    @contextmanager
    def _collect_start_failures(self, iteration: Iteration) -> Iterator[StartFailureHandler]:
        """Yield a handler for one batch of failed starts, then apply its deferrals and node back-offs."""
        node_count = int(np.count_nonzero(self._client.snapshot.node_columns.availability != CLOSED))
        state, settings = self._state_manager.state, iteration.config.deferral
        handler = StartFailureHandler(state, settings, int(self._clock()), node_count)
        yield handler
        self._dispatcher.apply_backoffs(handler.changes)
        iteration.deferred_jobs.update(handler.changes.deferred_jobs)

    async def _plan_and_dispatch(self, iteration: Iteration, snapshot: Snapshot, now: int) -> IterationResult:
        """Plan and send the actions. If starts fail, plan again so that other jobs can use their resources."""
        # Without the allowance for latency, a consistently slow server would never be sent a start.
        iteration.deadline = iteration.poll_time + self._latency_seconds + MAX_STATUS_AGE_SECONDS
        for plan_index in range(MAX_PLANS_PER_ITERATION):
            result, actions, validation_failures = await self._plan_actions(iteration, snapshot, now)
            if plan_index == 0:
                self._latency_seconds = trio.current_time() - iteration.poll_time
            with iteration.measure_phase("dispatch"):
                should_replan = await self._dispatch_actions(iteration, actions, validation_failures)
            iteration.is_status_expired |= should_replan and trio.current_time() > iteration.deadline
            if not should_replan or iteration.error_message or iteration.is_status_expired or self.sender.is_closing:
                return result
        iteration.needs_retry = True
        return result

    async def _plan_actions(
        self, iteration: Iteration, snapshot: Snapshot, now: int
    ) -> tuple[IterationResult, Sequence[Action], Sequence[ValidationFailure]]:
        """Create a plan and save its state changes. Return it, the actions to send and the invalid actions."""
        config, manager = iteration.config, self._state_manager
        forced_runs = [] if config.server.read_only else [run for run in iteration.forced_runs if run.start is None]

        def plan_and_validate() -> tuple[IterationResult, Sequence[Action], Sequence[ValidationFailure]]:
            plan_snapshot, state = apply_forced_runs(snapshot, manager.state, forced_runs)
            is_sending = not get_send_block_reason(config, state, snapshot)
            with iteration.measure_phase("record"):
                self._recorder.record_inputs(iteration.number, PlanInputs(plan_snapshot, config, state, now))
            with iteration.measure_phase("plan"):
                plan = create_plan(plan_snapshot, config, state, now)
            with iteration.measure_phase("check"):
                actions, validation_failures = validate_plan(plan, config, state)
            with iteration.measure_phase("record"):
                self._recorder.record_decisions(plan, validation_failures, is_sending)
            return IterationResult(iteration.number, config, state, plan, is_sending), actions, validation_failures

        async with manager.planning_lock:
            result, actions, validation_failures = await self._executor(plan_and_validate)
            block_reason = get_send_block_reason(config, result.state, snapshot)
            _log_send_status(self._event_logger, block_reason, actions if config.server.read_only else ())
            if block_reason:
                actions, validation_failures = select_forced_starts(actions, forced_runs), ()
            with iteration.measure_phase("record"):
                manager.apply_changes([*result.plan.changes, *build_intent_records(actions, result.state, now)])
                if actions:
                    await manager.save_state()
        self.last_result = result
        return result, actions, validation_failures

    async def _dispatch_actions(
        self, iteration: Iteration, actions: Sequence[Action], validation_failures: Sequence[ValidationFailure]
    ) -> bool:
        """Send `actions`. Return whether to plan again on this snapshot, because a failure changed the state."""
        stops = [action for action in actions if isinstance(action, StopAction)]
        if stops and trio.current_time() > iteration.deadline:
            self.stop_worker.discard_stops(stops)
            iteration.is_status_expired = True
        else:
            self.stop_worker.submit_stops(stops)

        starts = [action for action in actions if isinstance(action, StartAction)]
        results = await self._dispatcher.send_starts(starts, iteration.deadline)
        iteration.accepted_starts += [start for start, failure in zip(starts, results, strict=True) if failure is None]
        self.comment_updater.record_starts(starts)
        for request in iteration.forced_runs:
            request.record_results(starts, results)
        with self._collect_start_failures(iteration) as handler:
            self._dispatcher.handle_start_results(starts, results, handler)
            self._dispatcher.handle_validation_failures(validation_failures, handler)
        has_new_backoffs = bool(handler.changes.state_changes)

        other_actions = [action for action in actions if isinstance(action, ResumeAction | ReservationDecision)]
        results += await self._dispatcher.send_resumes_and_decisions(other_actions, iteration.deadline)
        for failure in filter(None, results):
            if failure is NOT_SENT:
                iteration.is_status_expired = True
            elif is_server_failure(failure):
                iteration.error_message = failure.message
            elif failure.source is FailureSource.STALE_VIEW:
                iteration.needs_retry = True
        if has_new_backoffs and other_actions:
            # The snapshot does not show the resumed jobs and confirmed reservations, so poll before replanning.
            iteration.needs_retry = True
            return False
        return has_new_backoffs

    def _can_stop_jobs(self) -> bool:
        return self.last_result is not None and self.last_result.sending and not self._state_manager.state.paused

    async def _update_comments(self, iteration: Iteration, plan: Plan) -> None:
        updater, time_zone, deferred_jobs = self.comment_updater, iteration.config.time_zone, iteration.deferred_jobs
        if deferred_jobs:
            await self._send_comments(updater.select_deferral_updates(plan, time_zone, deferred_jobs))
        if iteration.error_message:
            return
        deferrals = self._state_manager.state.deferrals
        updates = await self._executor(partial(updater.select_updates, plan, time_zone, deferrals, deferred_jobs))
        if updater.abandoned_job_ids:
            self._event_logger.warning("comments_abandoned", jobs=updater.abandoned_job_ids)
        results = await self._send_comments(updates, trio.current_time() + MAX_STATUS_AGE_SECONDS)
        updater.record_results(updates, results)

    async def _send_comments(self, updates: Sequence[CommentUpdate], deadline: float = math.inf) -> list[SendResult]:
        async def send_comment(update: CommentUpdate) -> SendResult:
            return await self._client.set_comment(update.job_id, update.text, update.estimated_start_time)

        results = await self.sender.send_batch("comment", updates, send_comment, deadline)
        if written_count := results.count(None):
            self._event_logger.event_counts["comments"] += written_count
        return results


def _log_unavailable_nodes(event_logger: EventLogger, snapshot: Snapshot) -> None:
    entries = {}
    for node_index in np.flatnonzero(snapshot.node_columns.availability == CLOSED).tolist():
        node = snapshot.nodes[node_index]
        fields = {"node": node.name, "state": node.state, "note": node.error_message or node.note}
        entries[node.name, node.state, bool(node.error_message)] = fields
    event_logger.log_new_entries(event_logger.info, "node_unavailable", entries)


def _log_unsupported_jobs(event_logger: EventLogger, snapshot: Snapshot) -> None:
    reasons = enumerate(snapshot.interners.block_reasons.values)
    reason_ids = [reason_id for reason_id, reason in reasons if reason and reason.code is ReasonCode.UNSUPPORTED]
    entries = {}
    if reason_ids:
        for row in np.flatnonzero(np.isin(snapshot.pending.columns[JobColumn.BLOCK_REASON], reason_ids)).tolist():
            job = snapshot.pending.items[row]
            job_id = job.array_id or job.id
            entries[job_id] = {"job": job_id, "user": job.credentials.user, "problem": job.error_message}
    event_logger.log_new_entries(event_logger.warning, "job_set_aside", entries)


def _log_send_status(event_logger: EventLogger, block_reason: str, withheld_actions: Sequence[Action]) -> None:
    if block_reason:
        event_logger.log_new_entries(event_logger.warning, "sending_stopped", {block_reason: {"why": block_reason}})
    elif event_logger.end_condition("sending_stopped"):
        event_logger.info("sending_resumed")
    events = ({"action": ACTION_LOG_NAMES[type(action)], **get_action_fields(action)} for action in withheld_actions)
    event_logger.log_new_entries(event_logger.info, "action_withheld", {repr(fields): fields for fields in events})
