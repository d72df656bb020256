"""Hold the current scheduler state, and decide when it is written to the state database."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import trio

from schedd.config.settings import Config
from schedd.control.scheduler_api import CommandRejectedError
from schedd.daemon.clock import ClockUpdate
from schedd.daemon.errors import FatalError
from schedd.daemon.events import EventLogger
from schedd.daemon.state_store import StateStore, StateWriteError
from schedd.daemon.timers import clamp_timers
from schedd.executor import Executor
from schedd.model.snapshot import Snapshot
from schedd.model.state import PAUSED, SchedulerState, StateChange

WAIT_TIMES_SAVE_INTERVAL_SECONDS = 60
WRITE_ERROR_LOG_INTERVAL_SECONDS = 600
_PAUSE = PAUSED.set_value(True)
_RESUME = PAUSED.set_value(False)


class StateManager:
    def __init__(self, store: StateStore, event_logger: EventLogger, executor: Executor) -> None:
        self.state = store.saved_state.apply_changes([_PAUSE] if store.has_pause_file else [])
        self.server_name = store.server_name
        self.state_directory = store.path.parent
        self.error_message = ""
        self.planning_lock = trio.StrictFIFOLock()
        """Held from reading `state` for a plan until the plan's changes are applied. Admin commands wait for it."""
        self._store = store
        self._event_logger = event_logger
        self._executor = executor
        self._write_lock = trio.StrictFIFOLock()
        self._next_wait_times_save_time = self._next_error_log_time = -math.inf
        self._clock_state = store.clock_state
        self._last_monotonic_time: float | None = None

    def advance_clock(self, snapshot: Snapshot, config: Config, now: int) -> None:
        """Advance `state` to `now`, correcting it for any step of the wall clock."""
        previous_time, self._last_monotonic_time = self._last_monotonic_time, trio.current_time()
        elapsed_seconds = None if previous_time is None else self._last_monotonic_time - previous_time
        update = ClockUpdate(self.state, self._clock_state, snapshot, config, now, elapsed_seconds)
        self.state, self._clock_state = update.state, update.clock_state
        if update.reverted_seconds:
            self._event_logger.warning("clock_corrected", seconds=-update.reverted_seconds)
        if update.step_seconds:
            self._event_logger.warning("clock_stepped", seconds=update.step_seconds)
        if changes := clamp_timers(self.state, config.deferral, now):
            self.apply_changes(changes)
            self._event_logger.warning("timers_shortened", entries=len(changes))

    def apply_changes(self, changes: Iterable[StateChange]) -> None:
        self.state = self.state.apply_changes(changes)

    def bind_to_server(self, server_name: str) -> None:
        """Record `server_name` on first use. Raise FatalError if the state belongs to a different server."""
        self.server_name = self.server_name or server_name
        if self.server_name.lower() != server_name.lower():
            raise FatalError(
                f"{self._store.path} belongs to the server {self.server_name}, but {server_name} answered. "
                "Correct server.address, or use a different --state-dir"
            )

    async def save_state(self, *, is_final: bool = False) -> None:
        """Write the unsaved changes. A failure is only logged, and the next successful write includes them."""
        async with self._write_lock:
            store = self._store
            is_saved = self.state is store.saved_state and self._clock_state.has_same_entries(store.clock_state)
            if is_saved and self.server_name == store.server_name and not store.last_write_failed:
                return
            now = trio.current_time()
            if include_wait_times := is_final or now >= self._next_wait_times_save_time:
                self._next_wait_times_save_time = now + WAIT_TIMES_SAVE_INTERVAL_SECONDS
            try:
                await self._write_state(self.state, include_wait_times=include_wait_times)
            except StateWriteError as error:
                self.error_message = str(error)
                if is_final or now >= self._next_error_log_time:
                    self._next_error_log_time = now + WRITE_ERROR_LOG_INTERVAL_SECONDS
                    self._event_logger.error("ledger_write_failed", problem=self.error_message)
            else:
                if self.error_message:
                    self._event_logger.info("ledger_write_recovered")
                    self.error_message, self._next_error_log_time = "", -math.inf

    async def commit_changes(self, changes: Sequence[StateChange]) -> None:
        """Write an admin's `changes` durably and apply them, or raise CommandRejectedError. A pause never fails."""
        async with self.planning_lock, self._write_lock:
            # A client that disconnects must not leave the changes stored but not applied.
            with trio.CancelScope(shield=True):
                try:
                    await self._write_state(self.state.apply_changes(changes), durable=True)
                except StateWriteError as error:
                    if not await self._record_in_pause_file(changes):
                        raise CommandRejectedError(f"nothing was changed: {error}") from error
                self.apply_changes(changes)

    async def _write_state(self, state: SchedulerState, **options: bool) -> None:
        write = partial(self._store.save_state, state, self.server_name, clock_state=self._clock_state, **options)
        await self._executor(write)

    async def _record_in_pause_file(self, changes: Sequence[StateChange]) -> bool:
        """After a failed write, store a pause or its end in the pause file. Return whether to apply `changes`."""
        is_pause = list(changes) == [_PAUSE]
        if not is_pause and (list(changes) != [_RESUME] or self._store.saved_state.paused):
            return False
        try:
            await self._executor(partial(self._store.set_pause_file, is_pause))
        except OSError as error:
            if is_pause:
                self._event_logger.warning("pause_not_stored", problem=str(error))
            return is_pause
        return True
