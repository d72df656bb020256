"""Runs a policy test with the real daemon and the mock server on a fake clock."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import structlog
import trio
import trio.testing
from pydantic import model_validator

from schedd.config.diagnostics import ConfigError
from schedd.config.service import ReplaySettings
from schedd.config.settings import Config
from schedd.control.report import IterationReport
from schedd.control.scheduler_api import IterationResult
from schedd.daemon.errors import unwrap_exception_group
from schedd.daemon.log_capture import redirect_log_events
from schedd.daemon.loop import Daemon
from schedd.daemon.state_store import open_state_store
from schedd.executor import run_inline
from schedd.mock.memory_listener import MemoryListener
from schedd.mock.scenario import Scenario, ScenarioError
from schedd.mock.scenario_runner import apply_scenario
from schedd.mock.server import DEFAULT_DIALECT, MockServer
from schedd.model.codec import diff_states
from schedd.model.jobs import Job
from schedd.model.state import SchedulerState
from schedd.model.units import format_duration
from schedd.pbs import PbsClient, PollError
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import list_decisions
from schedd.replay.expectations import Expectation, ExpectationChecker
from schedd.replay.replay import replay_plan
from schedd.replay.state import ScenarioState

MAX_TEST_SECONDS = 31 * 86400
_QUIESCE_SECONDS = 0.001
"""The fake clock advances only when all tasks are blocked, so any sleep waits until the daemon is idle."""
_BUG_EVENTS = ("iteration_failed", "action_rejected")


class PolicyTest(Scenario):
    config: Config | None = None
    state: ScenarioState = ScenarioState()
    expect: list[Expectation] = []

    @model_validator(mode="after")
    def _validate_times(self) -> Self:
        max_offset = max((expectation.at for expectation in self.expect), default=0)
        if max_offset > MAX_TEST_SECONDS:
            raise ValueError(f"expect.at must be at most {MAX_TEST_SECONDS // 86400} days, not {max_offset:g} seconds")
        if max_offset and self.state.snapshot is not None:
            raise ValueError("state.snapshot describes only the start: remove it to use expect.at")
        return self

    def get_start_time(self, config: Config) -> int:
        """Return `start`, by default 09:00 on a fixed Monday so that results do not depend on the current date."""
        # Evaluated even if `start` is set, so that an unnamed time zone raises ConfigError before the daemon runs.
        default_start = datetime(2030, 1, 7, 9, tzinfo=config.time_zone)
        return int((self.start or default_start).timestamp())


class PolicyTestResult(NamedTuple):
    failures: dict[int, list[str]]
    """Messages by the index of the expectation in the file."""
    errors: list[str]
    """Scenario steps that the mock server rejected, and bugs that the daemon logged."""


def build_initial_inputs(policy_test: PolicyTest, config: Config, source: str) -> PlanInputs:
    """Return the planner's inputs at the start of `policy_test`. `source` names the file in error messages."""

    async def poll_snapshot() -> Any:
        async with _open_mock(policy_test, config, source, []) as (_, client):
            usage_ids = "all" if config.needs_all_job_usage else ()
            try:
                return await client.poll_status(with_node_metrics=config.needs_node_metrics, usage_job_ids=usage_ids)
            except PollError as error:
                raise ScenarioError(f"{source}: the initial status poll failed: {error}") from None

    try:
        serialized = policy_test.state.snapshot
        snapshot = serialized.build_snapshot() if serialized else _run_with_fake_clock(poll_snapshot, [])
        state = policy_test.state.build_scheduler_state(snapshot)
        return PlanInputs(snapshot, config, state, policy_test.get_start_time(config))
    except OverflowError:
        raise ScenarioError(f"{source}: state: a number is too large") from None


def run_policy_test(policy_test: PolicyTest, config: Config, source: str) -> PolicyTestResult:
    result = PolicyTestResult({}, [])
    indexes_by_offset: defaultdict[float, list[int]] = defaultdict(list)
    for index, expected in enumerate(policy_test.expect):
        indexes_by_offset[expected.at].append(index)

    def check_expectations(offset: float, checker: ExpectationChecker) -> None:
        for index in indexes_by_offset[offset]:
            if failures := checker.list_failures(policy_test.expect[index]):
                result.failures[index] = failures

    if 0 in indexes_by_offset:
        initial = replay_plan(build_initial_inputs(policy_test, config, source))
        check_expectations(0, ExpectationChecker(initial.inputs, initial.plan, initial.decisions, initial.inputs.now))
    if later_offsets := sorted(indexes_by_offset.keys() - {0}):
        run = _DaemonRun(policy_test, config, source, result.errors)
        _run_with_fake_clock(lambda: run.run_checks(later_offsets, check_expectations), result.errors)
    return result


class _DaemonRun:
    def __init__(self, policy_test: PolicyTest, config: Config, source: str, errors: list[str]) -> None:
        # A read-only config would start no job, so it is tested as it will run in production.
        server = config.server.model_copy(update={"read_only": False})
        self._config = config.model_copy(update={"server": server, "replay": ReplaySettings(size_mb=0)})
        self._policy_test, self._source, self._errors = policy_test, source, errors
        self._seen_jobs: dict[str, Job] = {}
        self._last_result: IterationResult | None = None

    async def run_checks(
        self, offsets: list[float], check_expectations: Callable[[float, ExpectationChecker], None]
    ) -> None:
        policy_test, config = self._policy_test, self._config
        with TemporaryDirectory(prefix="schedd-") as directory, open_state_store(Path(directory)) as store:
            async with (
                _open_mock(policy_test, config, self._source, self._errors) as (server, client),
                trio.open_nursery() as nursery,
            ):
                daemon = Daemon(
                    config,
                    client,
                    store,
                    clock=server.get_time,
                    executor=run_inline,
                    state_importer=lambda snapshot: (
                        list(diff_states(SchedulerState(), policy_test.state.build_scheduler_state(snapshot))),
                        (),
                    ),
                )
                daemon.observers.append(self._record_iteration)
                listener = MemoryListener()
                server.connect_scheduler = listener.connect
                await nursery.start(client.wakeups.serve_wakeups, [listener])
                nursery.start_soon(daemon.run)
                start_time = trio.current_time()
                for offset in offsets:
                    await trio.sleep_until(start_time + offset + _QUIESCE_SECONDS)
                    daemon.request_iteration()
                    await trio.sleep(config.server.gather_time + _QUIESCE_SECONDS)
                    check_expectations(offset, self._create_checker(offset))
                nursery.cancel_scope.cancel()

    def _record_iteration(self, result: IterationResult, report: IterationReport) -> None:
        """Keep `result` and the jobs in it, because the server purges finished jobs."""
        self._last_result = result
        self._seen_jobs.update(result.plan.snapshot.jobs)
        for start in report.accepted_starts:
            self._seen_jobs[start.job.id] = start.job._replace(allocation=start.allocation, start_time=result.plan.now)

    def _create_checker(self, offset: float) -> ExpectationChecker:
        if (result := self._last_result) is None:
            raise ScenarioError(f"{self._source}: by {format_duration(int(offset))} no iteration has succeeded")
        plan, start_time = result.plan, self._policy_test.get_start_time(self._config)
        earlier_jobs = (job for job in self._seen_jobs.values() if job.subjobs is None)
        inputs = PlanInputs(plan.snapshot, result.config, result.state, plan.now)
        decisions = list_decisions(plan) if result.sending else ()
        return ExpectationChecker(inputs, plan, decisions, start_time, earlier_jobs)


@asynccontextmanager
async def _open_mock(
    policy_test: PolicyTest, config: Config, source: str, errors: list[str]
) -> AsyncIterator[tuple[MockServer, PbsClient]]:
    server = MockServer(policy_test.dialect or DEFAULT_DIALECT, epoch=policy_test.get_start_time(config))
    apply_scenario(server, policy_test, source, errors.append)
    async with trio.open_nursery() as nursery:
        await nursery.start(server.run)
        async with PbsClient(server.connect, timeout=config.server.timeout) as client:
            yield server, client
        nursery.cancel_scope.cancel()


def _run_with_fake_clock[Result](async_function: Callable[[], Awaitable[Result]], errors: list[str]) -> Result:
    def record_bug_event(level: str, event: structlog.typing.EventDict) -> None:
        if event["event"] in _BUG_EVENTS:
            errors.append(f"the daemon logged {event['event']}: {event.get('problem')}")

    try:
        with redirect_log_events(record_bug_event, "warning"):
            return trio.run(async_function, clock=trio.testing.MockClock(autojump_threshold=0))
    except* ConfigError as group:
        error = unwrap_exception_group(group)
    raise error
