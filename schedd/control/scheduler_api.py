"""The interface of the daemon that queries and admin commands use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from schedd.config.settings import Config
from schedd.model.plan import Plan, StartAction
from schedd.model.state import ForceRunOptions, SchedulerState, StateChange


@dataclass(frozen=True, slots=True)
class IterationResult:
    """The inputs and the result of the last complete iteration. Safe to read from any thread."""

    iteration: int
    config: Config
    state: SchedulerState
    """The state from which `plan` was made."""
    plan: Plan
    sending: bool
    """False if the plan's actions were not sent: a dry run, a pause, or the server's `scheduling` off."""


class CommandRejectedError(Exception):
    """An admin command was not executed. The message is shown to the admin."""


class Scheduler(Protocol):
    """The running daemon. Its methods are called on the event loop."""

    @property
    def last_result(self) -> IterationResult | None: ...

    @property
    def config(self) -> Config: ...

    @property
    def state(self) -> SchedulerState:
        """The current state, including every acknowledged admin command."""

    @property
    def error_message(self) -> str:
        """The error of the last iteration; empty if it succeeded."""

    @property
    def iterating(self) -> bool: ...

    def get_time(self) -> float: ...

    async def commit_changes(self, changes: Sequence[StateChange]) -> None:
        """Store `changes` durably and request an iteration, or raise CommandRejectedError."""

    async def run_job(self, job_id: str, options: ForceRunOptions) -> StartAction:
        """Run an iteration with `job_id` ranked first. Return its start, or raise CommandRejectedError."""

    async def cancel_job(self, job_id: str, requester: str, /) -> None: ...

    async def release_job(self, job_id: str) -> None:
        """Remove the deferral of `job_id`, and release its operator hold if schedd placed it."""

    def request_stop(self) -> None: ...
