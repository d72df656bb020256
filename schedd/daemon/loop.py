"""The main loop, and the operations that admin commands call."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import trio

from schedd.config.settings import Config
from schedd.control.report import IterationObserver, IterationReport
from schedd.control.scheduler_api import CommandRejectedError, IterationResult
from schedd.daemon.comments import CommentUpdater
from schedd.daemon.errors import FatalError
from schedd.daemon.events import EventLogger
from schedd.daemon.forced_runs import ForceRunRequest, fail_forced_runs
from schedd.daemon.iteration import Iteration, IterationRunner
from schedd.daemon.sender import get_failure_fields
from schedd.daemon.start_failures import compute_backoff
from schedd.daemon.state_manager import StateManager
from schedd.daemon.state_store import StateStore
from schedd.executor import Executor
from schedd.model.plan import StartAction
from schedd.model.snapshot import Snapshot
from schedd.model.state import DEFERRALS, ForceRunOptions, SchedulerState, StateChange
from schedd.policy.enforcement import list_overrun_job_ids
from schedd.policy.start_failures import list_retry_times
from schedd.recording.recorder import Recorder
from schedd.resource_manager import PollError, ResourceManager, UsageJobIds, compute_owner_id

type StateImporter = Callable[[Snapshot], tuple[Sequence[StateChange], Sequence[str]]]
"""Returns another scheduler's state as changes for a new state database, and notes for the log."""

MAX_RETRY_SECONDS = 30
MIN_CONFIRMATION_POLL_SECONDS = 3
"""A job that a node refuses returns to the queue after two seconds, and the server sends no wake-up for that."""

_QRUN_OPTIONS = ForceRunOptions(ignore_limits=True)


class Daemon:
    """Runs the main loop, and implements `schedd.control.scheduler_api.Scheduler`."""

    def __init__(
        self,
        config: Config,
        client: ResourceManager,
        store: StateStore,
        *,
        clock: Callable[[], float],
        executor: Executor,
        state_importer: StateImporter | None = None,
    ) -> None:
        self.config = config
        self.get_time = clock
        self.iterating = False
        self.event_logger = EventLogger()
        recorder = Recorder(store.path.parent, lambda: client.dialect_name)
        self.observers: list[IterationObserver] = [lambda result, report: recorder.record_pending_summary()]
        self.on_status: Callable[[str], None] = lambda status: None
        """Called with a one-line status after each iteration."""
        self._client = client
        self._executor = executor
        self._state_importer = state_importer
        self._state_manager = StateManager(store, self.event_logger, executor)
        self._runner = IterationRunner(client, self._state_manager, self.event_logger, clock, executor, recorder)
        self._forced_runs: list[ForceRunRequest] = []
        self._error_message = ""
        self._retry_count = 0
        self._job_counts: tuple[int, int] | None = None
        """Running and pending jobs after the last iteration. Starting several subjobs can make the latter negative."""
        self._stop_scope = trio.CancelScope()
        self._is_always_read_only = config.server.read_only
        if not config.server.read_only:
            client.lease.set_owner(compute_owner_id(store.path.parent), clock)

    @property
    def last_result(self) -> IterationResult | None:
        return self._runner.last_result

    @property
    def state(self) -> SchedulerState:
        return self._state_manager.state

    @property
    def error_message(self) -> str:
        return self._error_message or self._state_manager.error_message

    @property
    def _is_stopping(self) -> bool:
        return self._runner.sender.is_closing

    async def run(self, *, once: bool = False) -> None:
        """Iterate until `request_stop` is called, or only `once`. A FatalError is raised in an exception group."""
        async with self._client.lease.renew_in_background(self.request_iteration), trio.open_nursery() as nursery:
            nursery.start_soon(self._runner.stop_worker.process_stops)
            while not self._is_stopping:
                self.iterating = True
                iteration = await self._run_cycle()
                self.iterating = False
                if iteration.is_status_expired and not iteration.error_message:
                    continue  # Actions were left unsent, so poll again immediately.
                if once:
                    break
                await self._wait_for_next_iteration()
            self._runner.stop_worker.close()
        fail_forced_runs(self._forced_runs, "schedd is stopping")
        await self._state_manager.save_state(is_final=True)

    async def _run_cycle(self) -> Iteration:
        """Run one iteration for the pending wake-ups and forced runs, and reply to the server's `qrun` requests."""
        async with self._client.wakeups.open_cycle() as cycle:
            qruns = [ForceRunRequest(job_id, _QRUN_OPTIONS) for job_id in cycle.qrun_job_ids]
            forced_runs, self._forced_runs = self._forced_runs + qruns, []
            iteration = Iteration(self.last_result.iteration + 1 if self.last_result else 1, self.config, forced_runs)
            self.event_logger.bind_fields(iteration=iteration.number)
            with self._catch_internal_errors(iteration):
                cycle.has_found_change = await self._run_iteration(iteration)
            fail_forced_runs(forced_runs, iteration.error_message or "schedd is stopping")
            for request in qruns:
                await cycle.reply_to_qrun(request.job_id, None if request.start else request.error_message)
        if forced_runs:
            self.request_iteration()  # The plan's pending reasons reflect overrides that no longer apply.
        self._error_message = iteration.error_message
        self._retry_count = self._retry_count + 1 if iteration.error_message or iteration.needs_retry else 0
        running_count, pending_count = self._job_counts or (0, 0)
        self.on_status(self.error_message or f"{running_count} jobs running, {max(pending_count, 0)} waiting")
        return iteration

    async def _run_iteration(self, iteration: Iteration) -> bool:
        """Poll, schedule and notify the observers. Return whether an event was logged or the job counts changed."""
        start_cpu_seconds = time.process_time()
        with iteration.measure_phase("total"):
            snapshot = None
            with iteration.measure_phase("poll"), self._cancel_on_stop():
                snapshot = await self._poll_server(iteration)
            if snapshot is None:
                return False
            await self._bind_to_server(snapshot)
            result = await self._runner.run_iteration(iteration, snapshot, int(self.get_time()))
        event_counts, failure_counts = self.event_logger.pop_counts()
        report = IterationReport(dict(iteration.phase_seconds), event_counts, failure_counts, iteration.accepted_starts)
        await self._executor(partial(self._notify_observers, result, report))
        return self._log_summary(snapshot, report, time.process_time() - start_cpu_seconds)

    async def _poll_server(self, iteration: Iteration) -> Snapshot | None:
        """Return a new snapshot, or None after setting `iteration.error_message`."""
        config, client, event_logger = iteration.config, self._client, self.event_logger
        usage_job_ids: UsageJobIds = "all"
        if not config.needs_all_job_usage:
            usage_job_ids = list_overrun_job_ids(client.snapshot, config, int(self.get_time()))
        try:
            snapshot = await client.poll_status(config.needs_node_metrics, usage_job_ids)
        except PollError as error:
            failure = error.failure
            iteration.error_message = failure.message
            event_logger.event_counts["failed_polls"] += 1
            event_logger.failure_counts[failure.source] += 1
            if event_logger.begin_condition("polling", (failure.source, failure.code, client.lease.other_scheduler)):
                event_logger.error("poll_failed", **get_failure_fields(failure))
            return None
        if event_logger.end_condition("polling"):
            event_logger.info("poll_recovered")
        return snapshot

    async def _bind_to_server(self, snapshot: Snapshot) -> None:
        """Verify the server's name. It is first saved together with the imported state, so the import runs once."""
        if not self._state_manager.server_name and self._state_importer is not None:
            changes, notes = await self._executor(partial(self._state_importer, snapshot))
            self._state_manager.apply_changes(changes)
            self.event_logger.info("state_imported", entries=len(changes), notes=list(notes))
        self._state_manager.bind_to_server(snapshot.server.name or "unnamed")

    def _notify_observers(self, result: IterationResult, report: IterationReport) -> None:
        for observer in self.observers:
            observer(result, report)

    def _log_summary(self, snapshot: Snapshot, report: IterationReport, cpu_seconds: float) -> bool:
        start_count = len(report.accepted_starts)
        job_counts = len(snapshot.active) + start_count, len(snapshot.pending) - start_count
        has_changes = bool(report.event_counts or report.failure_counts) or job_counts != self._job_counts
        self._job_counts = running_count, pending_count = job_counts
        self.event_logger.log_summary(
            "iteration_done",
            has_changes,
            nodes=len(snapshot.nodes),
            running=running_count,
            waiting=max(pending_count, 0),
            started=start_count,
            deferred=report.event_counts.get("job_deferred", 0),
            refused=sum(report.failure_counts.values()),
            comments=report.event_counts.get("comments", 0),
            cpu_ms=round(cpu_seconds * 1000, 1),
            ms={phase: round(seconds * 1000, 1) for phase, seconds in report.phase_seconds.items()},
        )
        return has_changes

    @contextmanager
    def _catch_internal_errors(self, iteration: Iteration) -> Iterator[None]:
        """Turn an unexpected exception into a failure of `iteration`, which is retried like a failed poll."""
        try:
            yield
        except FatalError:
            raise
        except Exception as error:
            iteration.error_message = f"schedd has a bug: {error!r}"
            self.event_logger.event_counts["failed_iterations"] += 1
            if self.event_logger.begin_condition("failing", type(error).__name__):
                self.event_logger.error("iteration_failed", problem=iteration.error_message, exc_info=error)
        else:
            self.event_logger.end_condition("failing")

    async def _wait_for_next_iteration(self) -> None:
        with self._cancel_on_stop(), trio.move_on_after(self._compute_sleep_seconds()):
            await self._client.wakeups.wait_for_wakeup()
            await trio.sleep(self.config.server.gather_time)

    def _compute_sleep_seconds(self) -> float:
        """Return the time until the next poll, retry or expiry of a back-off, none of which causes a wake-up."""
        poll_interval = self.config.server.poll_interval
        if self._retry_count:
            return min(poll_interval, compute_backoff(self._retry_count, MAX_RETRY_SECONDS, min_seconds=1))
        state, now = self.state, self.get_time()
        delays: list[float] = [poll_interval]
        send_times = [start.send_time for start in state.unconfirmed_starts.values()]
        send_times += [stop_record.request_time for stop_record in state.stop_records.values()]
        if send_times:
            # Sleeping for the age of the newest request doubles the interval between confirmation polls.
            delays.append(max(now - max(send_times), MIN_CONFIRMATION_POLL_SECONDS))
        plan_time = self.last_result.plan.now if self.last_result else now
        delays += [max(retry_time - now, 1) for retry_time in list_retry_times(state) if retry_time > plan_time]
        return min(delays)

    @contextmanager
    def _cancel_on_stop(self) -> Iterator[None]:
        with trio.CancelScope() as self._stop_scope:
            if self._is_stopping:
                self._stop_scope.cancel()
            yield

    def request_iteration(self) -> None:
        self._client.wakeups.request_iteration()

    def request_stop(self) -> None:
        """Make `run` return once the requests in flight have completed."""
        self._runner.sender.is_closing = True
        self._stop_scope.cancel()

    def apply_config(self, config: Config) -> None:
        if self._is_always_read_only:
            # A daemon that started read-only has no wake-up port, so another scheduler may be active.
            config = config.model_copy(update={"server": config.server.model_copy(update={"read_only": True})})
        self.config = config
        self._client.timeout = config.server.timeout
        self._runner.comment_updater = CommentUpdater()
        self.event_logger.bind_fields()
        self.request_iteration()

    async def commit_changes(self, changes: Sequence[StateChange]) -> None:
        await self._state_manager.commit_changes(changes)
        self.request_iteration()

    async def run_job(self, job_id: str, options: ForceRunOptions) -> StartAction:
        self._require_can_send()
        request = ForceRunRequest(job_id, options)
        self._forced_runs.append(request)
        self.request_iteration()
        await request.done.wait()
        if request.start is None:
            raise CommandRejectedError(f"{job_id} was not started: {request.error_message}")
        return request.start

    async def cancel_job(self, job_id: str, by: str) -> None:
        self._require_can_send()
        if failure := await self._client.cancel_job(job_id, f"cancelled by {by}"):
            raise CommandRejectedError(failure.message)
        self.request_iteration()

    async def release_job(self, job_id: str) -> None:
        deferral = self.state.deferrals.get(job_id)
        if deferral is None:
            return
        if deferral.held:
            self._require_can_send()
            if failure := await self._client.release_job(job_id):
                raise CommandRejectedError(failure.message)
        await self.commit_changes([DEFERRALS.delete_entry(job_id)])

    def _require_can_send(self) -> None:
        if self.config.server.read_only:
            raise CommandRejectedError("schedd is read-only, and sends nothing to the server")
        if self._is_stopping:
            raise CommandRejectedError("schedd is stopping")
