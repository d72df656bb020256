"""The registry of admin commands, and the context that their handlers receive."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import trio

from schedd.control.callers import Caller, Role
from schedd.control.query_cache import JobUpdates
from schedd.control.registry import Endpoint, Handler, QueryContext, register_endpoint
from schedd.control.scheduler_api import Scheduler
from schedd.model.jobs import Job
from schedd.model.state import JOB_OVERRIDES, JobOverride, SchedulerState, StateChange

COMMANDS: dict[str, Endpoint] = {}


def register_command[Function: Handler](name: str, role: Role) -> Callable[[Function], Function]:
    """Return a decorator that registers `async handler(context, parameters) -> Json` as the command `name`."""
    return register_endpoint(COMMANDS, name, role)


class QueryRunner(Protocol):
    def __call__[Value](self, function: Callable[[QueryContext], Value], /) -> Awaitable[Value]: ...


@dataclass(frozen=True, slots=True)
class CommandContext:
    scheduler: Scheduler
    caller: Caller
    _state_lock: trio.Lock
    run_query: QueryRunner
    """Calls a function with the latest `QueryContext`, off the event loop."""
    invalidate_cache: Callable[[JobUpdates], None]
    """Makes the next query reflect the command."""
    after_response: list[Callable[[], None]] = field(default_factory=list)
    """Callbacks to run once the response has been sent."""

    async def update_state(
        self, compute_changes: Callable[[SchedulerState], Sequence[StateChange]]
    ) -> Sequence[StateChange]:
        """Commit and return `compute_changes(state)`, atomically with respect to other commands."""
        async with self._state_lock:
            changes = compute_changes(self.scheduler.state)
            await self.scheduler.commit_changes(changes)
            self.invalidate_cache({})
        return changes

    async def update_overrides(self, jobs: Iterable[Job], **field_values: Any) -> None:
        """Set `field_values` in the `JobOverride` of each of `jobs`."""

        def compute_change(state: SchedulerState, job_id: str) -> StateChange:
            override = state.job_overrides.get(job_id, JobOverride())._replace(**field_values)
            if override == JobOverride():
                return JOB_OVERRIDES.delete_entry(job_id)
            return JOB_OVERRIDES.set_entry(job_id, override)

        await self.update_state(lambda state: [compute_change(state, job.id) for job in jobs])
