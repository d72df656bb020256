"""Send validated actions to the server, log the results, and pass failed starts to a `StartFailureHandler`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from schedd.daemon.events import EventLogger
from schedd.daemon.reconcile import Reconciliation
from schedd.daemon.send_progress import discard_unsent_starts, open_progress_writer
from schedd.daemon.sender import NOT_SENT, BatchSender, SendResult, get_failure_fields, is_server_failure
from schedd.daemon.start_failures import BackoffChanges, StartFailureHandler
from schedd.daemon.state_manager import StateManager
from schedd.model.jobs import Job
from schedd.model.plan import Action, ReservationDecision, ResumeAction, StartAction, StopAction
from schedd.model.requests import Allocation, sum_by_node
from schedd.model.state import (
    DEFERRALS,
    STOP_RECORDS,
    UNCONFIRMED_STARTS,
    Deferral,
    SchedulerState,
    StateChange,
    UnconfirmedStart,
)
from schedd.planner.validation.plan_validator import ValidationFailure
from schedd.policy.stop_records import create_stop_record
from schedd.resource_manager import FailureSource, ResourceManager

MAX_STALE_FAILURE_COUNT = 3
ACTION_LOG_NAMES = {StartAction: "start", StopAction: "stop", ResumeAction: "resume", ReservationDecision: "answer"}


def build_intent_records(actions: Sequence[Action], state: SchedulerState, now: int) -> list[StateChange]:
    """Return the changes that must be saved before `actions` are sent, so that a crash repeats none of them."""
    changes, position = [], 0
    for action in actions:
        if isinstance(action, StartAction):
            job, position = action.job, position + 1
            array_id = "" if action.subjob_index is None else job.array_id
            record = UnconfirmedStart(
                action.allocation, now, job.start_count, array_id, action.subjob_index or 0, batch_position=position
            )
            changes.append(UNCONFIRMED_STARTS.set_entry(job.id, record))
        elif isinstance(action, StopAction):
            changes.append(STOP_RECORDS.set_entry(action.job.id, create_stop_record(action, state, now)))
    return changes


def get_action_fields(action: Action) -> dict[str, Any]:
    """Return the log fields of `action`."""
    if isinstance(action, StartAction):
        return {**_get_start_fields(action.job, action.allocation), "backfilled": action.backfilled}
    if isinstance(action, ReservationDecision):
        return {"reservation": action.reservation, "confirmed": bool(action.allocations)}
    fields = {"job": action.job.id, "user": action.job.credentials.user}
    if isinstance(action, StopAction):
        fields.update(how=action.method, cause=action.cause, subject=action.subject)
    return fields


def _get_start_fields(job: Job, allocation: Allocation) -> dict[str, Any]:
    credentials = job.credentials
    return {"job": job.id, "user": credentials.user, "queue": credentials.queue, "tasks": sum_by_node(allocation)}


class Dispatcher:
    """Every `deadline` parameter is a time on trio's clock after which no request is sent."""

    def __init__(
        self, client: ResourceManager, sender: BatchSender, state_manager: StateManager, event_logger: EventLogger
    ) -> None:
        self._client = client
        self._sender = sender
        self._state_manager = state_manager
        self._event_logger = event_logger
        self._stale_failure_counts: Counter[str] = Counter()
        """Consecutive STALE_VIEW failures by job id."""
        state_manager.apply_changes(discard_unsent_starts(state_manager.state, state_manager.state_directory))

    async def send_starts(self, starts: Sequence[StartAction], deadline: float) -> list[SendResult]:
        """Send `starts` in order, and delete the intent records of those that certainly did not take effect."""
        if not starts:
            return []
        with open_progress_writer(self._state_manager.state_directory) as write_position:
            write_position(0)
            send_start = partial(self._send_start, write_position)
            results = await self._sender.send_batch("start", starts, send_start, deadline)
        records = self._state_manager.state.unconfirmed_starts
        changes = []
        for start, failure in zip(starts, results, strict=True):
            if failure is None or failure.source is FailureSource.NO_ANSWER:
                record = records[start.job.id]._replace(acknowledged=failure is None, batch_position=0)
                changes.append(UNCONFIRMED_STARTS.set_entry(start.job.id, record))
            else:
                changes.append(UNCONFIRMED_STARTS.delete_entry(start.job.id))
        self._state_manager.apply_changes(changes)
        return results

    async def _send_start(self, write_position: Callable[[int], None], start: StartAction) -> SendResult:
        write_position(self._state_manager.state.unconfirmed_starts[start.job.id].batch_position)
        failure = await self._client.perform_action(start)
        if failure is None:
            self._event_logger.info("job_started", **get_action_fields(start))
        return failure

    async def send_resumes_and_decisions(
        self, actions: Sequence[ResumeAction | ReservationDecision], deadline: float
    ) -> list[SendResult]:
        """Send `actions` and wait for the replies: unlike stops, they allocate resources, which polls must show."""
        results = await self._sender.send_batch("resume or confirm", actions, self._client.perform_action, deadline)
        refusals = {}
        for action, failure in zip(actions, results, strict=True):
            fields = get_action_fields(action)
            if failure is None and isinstance(action, ResumeAction):
                self._event_logger.info("job_resumed", **fields)
            elif failure is None:
                self._event_logger.info("reservation_answered", **fields)
            elif not is_server_failure(failure):
                refusals[tuple(fields.values())] = fields | get_failure_fields(failure)
        self._event_logger.log_new_entries(self._event_logger.warning, "action_refused", refusals)
        return results

    async def send_holds(self, deferrals: Mapping[str, Deferral], is_sending: bool) -> dict[str, Deferral]:
        """Hold the jobs whose entry in `deferrals` is `held`. Return `deferrals` with `held` reset on failure."""
        job_ids = [job_id for job_id, deferral in deferrals.items() if deferral.held]
        results: Sequence[SendResult] = [NOT_SENT] * len(job_ids)
        if is_sending:
            results = await self._sender.send_batch("hold", job_ids, self._client.hold_job)
        updated = dict(deferrals)
        for job_id, failure in zip(job_ids, results, strict=True):
            deferral = deferrals[job_id]
            if failure is None:
                self._event_logger.warning("job_held", job=job_id, count=deferral.deferral_count, why=deferral.message)
            elif failure.source is not FailureSource.NO_ANSWER:
                updated[job_id] = deferral._replace(held=False)
                self._state_manager.apply_changes([DEFERRALS.set_entry(job_id, updated[job_id])])
                if not is_server_failure(failure):
                    self._event_logger.warning("action_refused", job=job_id, how="hold", **get_failure_fields(failure))
        return updated

    def handle_start_results(
        self, starts: Sequence[StartAction], results: Sequence[SendResult], handler: StartFailureHandler
    ) -> None:
        """Log the failures among `results`, and record those of a job or a node in `handler`."""
        stale_counts: Counter[str] = Counter()
        for start, failure in zip(starts, results, strict=True):
            if failure is None or failure.source in (FailureSource.SERVER, FailureSource.CREDENTIALS):
                continue
            # The failure of a subjob that the server does not list counts against its array.
            job, source = start.job._replace(id=start.listed_id), failure.source
            fields = _get_start_fields(start.job, start.allocation) | get_failure_fields(failure)
            if source is FailureSource.REQUEST:
                self._event_logger.error("request_faulty", **fields)
            elif source is FailureSource.STALE_VIEW:
                self._event_logger.info("start_refused", **fields)
                stale_counts[job.id] = self._stale_failure_counts[job.id] + 1
                if stale_counts[job.id] >= MAX_STALE_FAILURE_COUNT:
                    # The failure persists across polls, so stale status is not its cause.
                    source = FailureSource.NODE if failure.node else FailureSource.REQUEST
            else:
                self._event_logger.warning("start_refused", **fields)

            if source is FailureSource.NODE:
                handler.record_refusal(job, start.allocation, failure.node, failure.message)
            elif source in (FailureSource.JOB, FailureSource.REQUEST):
                handler.defer_job(job.id, failure.message, can_hold=source is FailureSource.JOB)
        self._stale_failure_counts = stale_counts

    def handle_validation_failures(self, failures: Sequence[ValidationFailure], handler: StartFailureHandler) -> None:
        entries = {}
        for action, message in failures:
            fields = {**get_action_fields(action), "problem": message}
            entries[repr(fields)] = fields
            if isinstance(action, StartAction):
                # Otherwise every plan would repeat the invalid start, and its resources would stay idle.
                handler.defer_job(action.listed_id, f"schedd's plan validation failed: {message}", can_hold=False)
        self._event_logger.log_new_entries(self._event_logger.error, "action_rejected", entries)

    def handle_reconciliation(self, reconciliation: Reconciliation, handler: StartFailureHandler) -> None:
        """Log the outcomes in `reconciliation`, and record its failed starts in `handler`."""
        for job, start in reconciliation.confirmed:
            if not start.acknowledged:
                self._event_logger.info("start_confirmed", **_get_start_fields(job, job.allocation or start.allocation))
        for job, start in reconciliation.requeued:
            message = "the job came back to the queue without running"
            self._log_failed_start(job, start, message)
            handler.record_refusal(job, start.allocation, None, message)
        for job, start in reconciliation.aborted:
            message = f"the node ended the job with exit status {job.exit_status} before its script began"
            self._log_failed_start(job, start, message)
            handler.record_abort(job, (job.allocation or start.allocation)[0].node, message)
        for node in reconciliation.faulty_nodes:
            handler.confirm_node_fault(node)
        for job, _ in reconciliation.ignored:
            handler.defer_job(job.id, "the server accepted its start but did not run it", can_hold=False)
        for node in reconciliation.recovered_nodes:
            self._event_logger.info("node_recovered", node=node)
        for job_id in reconciliation.released_job_ids:
            self._event_logger.info("job_released", job=job_id)

    def _log_failed_start(self, job: Job, start: UnconfirmedStart, message: str) -> None:
        self._event_logger.failure_counts[FailureSource.NODE] += 1
        self._event_logger.warning("start_failed", **_get_start_fields(job, start.allocation), problem=message)

    def apply_backoffs(self, changes: BackoffChanges) -> None:
        """Apply `changes` to the scheduler state, and log them."""
        event_logger = self._event_logger
        self._state_manager.apply_changes(changes.state_changes)
        for node, backoff in changes.excluded_nodes.items():
            event_logger.warning(
                "node_avoided", node=node, until=backoff.end_time, failures=backoff.backoff_count, why=backoff.message
            )
        for node in changes.reopened_nodes:
            event_logger.info("node_forgiven", node=node)
        for job_id, deferral in changes.deferred_jobs.items():
            event_logger.warning(
                "job_deferred", job=job_id, until=deferral.end_time, count=deferral.deferral_count, why=deferral.message
            )
