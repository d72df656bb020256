"""Dispatches requests from the control socket and from HTTP, with rate limits and a cache of results."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from time import thread_time
from typing import Any, NamedTuple

import structlog
import trio
from pydantic_core import PydanticSerializationError, to_json

from schedd.control import commands, queries  # noqa: F401 (importing them registers their endpoints)
from schedd.control.callers import Caller, Role
from schedd.control.commands.registry import COMMANDS, CommandContext
from schedd.control.errors import ConflictError, NotFoundError, RequestError
from schedd.control.query_cache import JobUpdates, QueryCache
from schedd.control.rate_limit import CallerSemaphores, CpuRateLimiter
from schedd.control.recent_activity import RecentActivity
from schedd.control.registry import QUERIES, Json, QueryContext
from schedd.control.report import IterationReport
from schedd.control.scheduler_api import CommandRejectedError, IterationResult, Scheduler
from schedd.executor import Executor
from schedd.formatting.limits import ConfigSyntax
lazy from schedd.control.history import History

type _EncodedResult = tuple[Json, bytes]

MAX_CACHE_BYTES = 32 << 20
MAX_CACHE_ENTRY_COUNT = 1024
# The event loop's CPU time for a request is estimated, because it cannot be measured apart from the loop's other work.
CPU_SECONDS_PER_REQUEST = 0.0005
CPU_SECONDS_PER_BYTE = 1e-9

log = structlog.get_logger()


class ControlResponse(NamedTuple):
    header: Json
    """The age of the result and the status of the daemon."""
    result: Json
    encoded: bytes
    """`result` as JSON."""
    after_response: Sequence[Callable[[], None]] = ()
    """Callbacks to run once the response has been sent."""

    @property
    def data(self) -> Json:
        return self.header | self.result

    @property
    def parts(self) -> Sequence[bytes | memoryview]:
        """`data` as JSON, in buffers that share the cached result instead of copying it."""
        header = json.dumps(self.header, separators=(",", ":")).encode()
        return (header[:-1] + b",", memoryview(self.encoded)[1:]) if self.result else (header,)


class RequestRouter:
    """A daemon has one router, which is called on the event loop. Rate limits apply per `client_key`."""

    def __init__(
        self,
        scheduler: Scheduler,
        history: History | None = None,
        executor: Executor = trio.to_thread.run_sync,
        config_syntax: ConfigSyntax | None = None,
    ) -> None:
        self.scheduler = scheduler
        self._history = history
        self._executor = executor
        self._config_syntax = config_syntax
        self._recent_activity = RecentActivity()
        self._query_limiter = CpuRateLimiter(cpu_share=0.3, burst_seconds=0.6, is_iterating=lambda: scheduler.iterating)
        self._request_limiter = CpuRateLimiter(
            cpu_share=0.2, burst_seconds=0.2, is_iterating=lambda: scheduler.iterating
        )
        self._command_semaphores = CallerSemaphores()
        self._state_lock = trio.Lock()
        self._cache: QueryCache | None = None
        self._results: dict[Hashable, _EncodedResult] = {}
        self._job_updates: JobUpdates = {}
        self._last_command_iteration: int | None = None

    async def handle_query(
        self, name: str, raw_parameters: Mapping[str, Any], caller: Caller, client_key: Hashable = ""
    ) -> ControlResponse:
        """Run the query `name`, or raise RequestError. Commands are not reachable through this method."""
        client_key = client_key or caller.user
        await self.throttle_request(client_key)
        if name not in QUERIES:
            raise NotFoundError(f"there is no query {name[:80]!r}; there are {', '.join(sorted(QUERIES))}")
        endpoint = QUERIES[name]
        parameters = endpoint.validate_request(caller, raw_parameters)
        key = (name, parameters, caller if endpoint.is_caller_specific or caller.role < Role.VIEWER else None)
        context = self._create_context(caller)
        if (result := self._results.get(key)) is None:
            async with self._query_limiter.acquire(client_key):
                # While this request waited, an iteration may have ended or another request cached the result.
                context, results = self._create_context(caller), self._results
                if (result := results.get(key)) is None:
                    result = await self._run_and_charge(lambda: _encode_result(endpoint.handler(context, parameters)))
                    if context.latest_cache is not None:
                        _cache_result(results, key, result)
        self._request_limiter.charge_seconds(len(result[1]) * CPU_SECONDS_PER_BYTE)
        cache = context.latest_cache
        return ControlResponse(self._build_header(cache.iteration_result if cache else None), *result)

    async def handle_command(self, name: str, raw_parameters: Mapping[str, Any], caller: Caller) -> ControlResponse:
        """Run the admin command `name` and log it with its `caller`, or raise RequestError."""
        await self.throttle_request(caller.user)
        endpoint = COMMANDS[name]
        log_fields: Json = {"action": name, "user": caller.user, "uid": caller.uid}
        run_query = partial(self.run_with_context, caller)
        context = CommandContext(self.scheduler, caller, self._state_lock, run_query, self._invalidate_cache)
        try:
            parameters = endpoint.validate_request(caller, raw_parameters)
            log_fields["parameters"] = parameters.model_dump(mode="json", exclude_defaults=True)
            async with self._command_semaphores.acquire(caller.user):
                result = await endpoint.handler(context, parameters)
        except (RequestError, CommandRejectedError) as error:
            log.warning("admin_refused", **log_fields, problem=str(error))
            if isinstance(error, CommandRejectedError):
                raise ConflictError(str(error)) from None
            raise
        outcome = {key: result[key] for key in ("jobs", "reservation", "reservations", "problems") if result.get(key)}
        if outcome.keys() == {"problems"}:
            log.warning("admin_refused", **log_fields, problem="; ".join(result["problems"]))
        else:
            log.info("admin_action", **log_fields, **outcome)
        return ControlResponse(self.get_header(), *_encode_result(result), context.after_response)

    async def run_throttled[Value](self, client_key: Hashable, function: Callable[[], Value]) -> Value:
        """Run `function` off the event loop, under the rate limit of queries."""
        async with self._query_limiter.acquire(client_key):
            return await self._run_and_charge(function)

    async def run_with_context[Value](
        self, caller: Caller, function: Callable[[QueryContext], Value], client_key: Hashable = ""
    ) -> Value:
        """Like `run_throttled`, for a `function` that takes the latest query context of `caller`."""
        async with self._query_limiter.acquire(client_key or caller.user):
            return await self._run_and_charge(partial(function, self._create_context(caller)))

    def get_header(self) -> Json:
        return self._build_header(self.scheduler.last_result)

    def record_iteration(self, result: IterationResult, report: IterationReport) -> None:
        """An `IterationObserver`. Unlike the other methods, it may be called on any thread."""
        plan = result.plan
        self._recent_activity = self._recent_activity.apply_iteration(plan.snapshot, report.accepted_starts, plan.now)

    async def throttle_request(self, client_key: Hashable) -> None:
        """Wait until the rate limit allows the event loop to spend time on a request of `client_key`."""
        async with self._request_limiter.acquire(client_key):
            self._request_limiter.charge_seconds(CPU_SECONDS_PER_REQUEST)

    async def _run_and_charge[Value](self, function: Callable[[], Value]) -> Value:
        """Run `function` on the executor, and charge its CPU time to the query limiter."""
        cpu_seconds = 0.0

        def run_timed() -> Value:
            nonlocal cpu_seconds
            start_seconds = thread_time()
            try:
                return function()
            finally:
                cpu_seconds = thread_time() - start_seconds

        try:
            return await self._executor(run_timed)
        finally:
            self._query_limiter.charge_seconds(cpu_seconds)

    def _invalidate_cache(self, job_updates: JobUpdates) -> None:
        result = self.scheduler.last_result
        self._last_command_iteration = result.iteration if result else 0
        self._job_updates = {**self._job_updates, **job_updates}
        self._cache = None

    def _create_context(self, caller: Caller) -> QueryContext:
        scheduler, result = self.scheduler, self.scheduler.last_result
        config, cache = (result.config, self._get_cache(result)) if result else (scheduler.config, None)
        return QueryContext(
            caller, config, self._history, self._recent_activity, cache, scheduler.error_message, self._config_syntax
        )

    def _get_cache(self, result: IterationResult) -> QueryCache:
        if self._cache is None or self._cache.iteration_result is not result:
            self._cache, self._results = QueryCache(result), {}
            # The iteration in progress during a command may not reflect it, but the one after it does.
            if self._last_command_iteration is None or result.iteration > self._last_command_iteration + 1:
                self._last_command_iteration, self._job_updates = None, {}
            elif result.iteration <= self._last_command_iteration or self._is_missing_commands(result):
                self._cache = QueryCache(
                    result, (self.scheduler.state, self._job_updates, int(self.scheduler.get_time()))
                )
        return self._cache

    def _is_missing_commands(self, result: IterationResult) -> bool:
        """Return whether `result` was planned without the effects of some completed command."""
        old, new = result.state, self.scheduler.state
        return (
            (old.job_overrides, old.reservations, old.paused) != (new.job_overrides, new.reservations, new.paused)
            or not old.deferrals.keys() <= new.deferrals.keys()
            or not self._job_updates.keys().isdisjoint(result.plan.snapshot.jobs)
        )

    def _build_header(self, result: IterationResult | None) -> Json:
        now, config = self.scheduler.get_time(), self.scheduler.config
        age_seconds = round(max(now - result.plan.now, 0.0), 1) if result else None
        return {
            "now": int(now),
            "as_of": result and result.plan.now,
            "age": age_seconds,
            "stale": age_seconds is not None and age_seconds > 2 * config.server.poll_interval + 5,
            "problem": self.scheduler.error_message or None,
            "iteration": result and result.iteration,
            "sending": result is not None and result.sending,
            "paused": self.scheduler.state.paused,
            "timezone": config.timezone,
        }


def _encode_result(result: Json) -> _EncodedResult:
    try:
        return result, to_json(result)
    except PydanticSerializationError:
        # Only the slower standard encoder can escape text that is not valid UTF-8.
        return result, json.dumps(result).encode()


def _cache_result(results: dict[Hashable, _EncodedResult], key: Hashable, result: _EncodedResult) -> None:
    if len(results) >= MAX_CACHE_ENTRY_COUNT or sum(len(encoded) for _, encoded in results.values()) > MAX_CACHE_BYTES:
        results.clear()
    results[key] = result
