"""Requeue, suspend and cancel jobs in the background, because each such request takes the server seconds."""

import math
from collections.abc import Callable, Iterable

import trio

from schedd.daemon.dispatch import get_action_fields
from schedd.daemon.events import EventLogger
from schedd.daemon.sender import BatchSender, get_failure_fields, is_server_failure
from schedd.daemon.state_manager import StateManager
from schedd.model.plan import StopAction
from schedd.model.state import STOP_RECORDS
from schedd.resource_manager import ResourceManager


class StopWorker:
    def __init__(
        self,
        client: ResourceManager,
        sender: BatchSender,
        state_manager: StateManager,
        event_logger: EventLogger,
        can_stop_jobs: Callable[[], bool],
    ) -> None:
        self._pending_job_ids: set[str] = set()
        self._client = client
        self._sender = sender
        self._state_manager = state_manager
        self._event_logger = event_logger
        self._can_stop_jobs = can_stop_jobs
        self._send_channel, self._receive_channel = trio.open_memory_channel[StopAction](math.inf)

    def submit_stops(self, stops: Iterable[StopAction]) -> None:
        for stop in stops:
            if stop.job.id not in self._pending_job_ids:
                self._pending_job_ids.add(stop.job.id)
                self._send_channel.send_nowait(stop)

    def discard_stops(self, stops: Iterable[StopAction]) -> None:
        """Delete the records of `stops`, which were not sent, so that the next plan decides again."""
        self._state_manager.apply_changes([STOP_RECORDS.delete_entry(stop.job.id) for stop in stops])

    def close(self) -> None:
        self._send_channel.close()

    async def process_stops(self) -> None:
        """Send submitted stops until `close` is called, leaving half of the connections for polls and starts."""
        async with trio.open_nursery() as nursery:
            for _ in range(max(1, self._client.connection_count // 2)):
                nursery.start_soon(self._run_worker)

    async def _run_worker(self) -> None:
        async for stop in self._receive_channel:
            if self._sender.is_closing or not self._can_stop_jobs() or not self._is_still_applicable(stop):
                self.discard_stops([stop])
            else:
                await self._send_stop(stop)
            self._pending_job_ids.discard(stop.job.id)

    def _is_still_applicable(self, stop: StopAction) -> bool:
        """Return whether the job of `stop` has neither ended nor restarted while `stop` was queued."""
        job = self._client.snapshot.jobs.get(stop.job.id)
        return job is not None and (job.state, job.start_count) == (stop.job.state, stop.job.start_count)

    async def _send_stop(self, stop: StopAction) -> None:
        failure = await self._client.perform_action(stop)
        self._sender.log_failures("stop", [failure])
        if failure is None:
            self._event_logger.info("job_stopped", **get_action_fields(stop))
            self._client.wakeups.request_iteration()
        elif not is_server_failure(failure):
            # After any failure the stop record remains, which delays the next attempt.
            self._event_logger.warning("action_refused", **get_action_fields(stop), **get_failure_fields(failure))
