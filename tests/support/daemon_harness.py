"""The real daemon and the mock server, joined by memory streams, on trio's autojumping fake clock.

    async def test_a_job_starts(harness):
        harness.server.add_nodes(2, cores=4)
        job = harness.server.submit(nodes="2:ppn=4", walltime=600)
        await harness.start_daemon(policy="easy")
        assert job.placement == {"n1": 4, "n2": 4}
        await harness.advance_time(600)

Import the fixtures `harness` (once per dialect), `torque_harness`, `openpbs_harness`, `torque25_harness` or
`both_families_harness` (TORQUE 2.5 and OpenPBS) into a conftest.py, or use `open_harness` directly.
"""

import resource
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from schedd.config.settings import Config
from schedd.daemon.log_capture import redirect_log_events
from schedd.daemon.loop import Daemon
from schedd.daemon.state_store import open_state_store
from schedd.executor import run_inline
from schedd.mock import MockServer
from schedd.mock.memory_listener import MemoryListener
from schedd.pbs import PbsClient

EPOCH = 1_800_000_000
TORQUE_DIALECTS = ("torque-2.1", "torque-2.5", "torque-6.1")
BUG_EVENTS = ("iteration_failed", "action_rejected")


class DaemonHarness:
    def __init__(self, server, state_directory, nursery):
        self.server = server
        self.state_directory = state_directory
        self.log_events = []
        self.observers = []
        """Added to each daemon that is started."""
        self.allow_bug_events = False
        self.daemon = self.client = self.store = None
        self._nursery = nursery
        self._config = Config(timezone="UTC")

    async def start_daemon(self, config=None, *, state_importer=None, **settings):
        """Start a daemon with `config` or `settings` (default: the previous ones), and wait until it is idle."""
        if config or settings:
            self._config = config or Config(**{"timezone": "UTC", **settings})
        await self._nursery.start(self._run_daemon, state_importer)
        await self.advance_time()
        return self.daemon

    async def _run_daemon(self, state_importer, task_status):
        settings, self._daemon_exited = self._config.server, trio.Event()
        self.client = PbsClient(self.server.connect, timeout=settings.timeout, connection_count=settings.connections)
        with trio.CancelScope() as self._daemon_scope, open_state_store(self.state_directory) as self.store:
            self.daemon = Daemon(
                self._config,
                self.client,
                self.store,
                clock=self.server.get_time,
                executor=run_inline,
                state_importer=state_importer,
            )
            self.daemon.observers += self.observers
            async with self.client, trio.open_nursery() as nursery:
                if not settings.read_only:
                    listener = MemoryListener()
                    self.server.connect_scheduler = listener.connect
                    await nursery.start(self.client.wakeups.serve_wakeups, [listener])
                task_status.started()
                await self.daemon.run()
                nursery.cancel_scope.cancel()
        self.server.connect_scheduler = None
        self._daemon_exited.set()

    async def stop_daemon(self):
        """Stop the daemon as SIGTERM does."""
        self.daemon.request_stop()
        await self._daemon_exited.wait()

    async def kill_daemon(self):
        """Stop the daemon as SIGKILL does: nothing more is sent or stored."""
        self._daemon_scope.cancel()
        await self._daemon_exited.wait()

    async def advance_time(self, seconds=0):
        """Advance the clock by `seconds`, then wait until all tasks are blocked."""
        await trio.sleep(seconds + 0.001)

    async def run_iteration(self):
        self.daemon.request_iteration()
        await self.advance_time()

    @property
    def elapsed_seconds(self):
        return self.server.get_time() - EPOCH

    def find_log_events(self, event_name, **expected_fields):
        """Return the `event_name` events that contain `expected_fields`. Each has `log_level` and `at` (elapsed s)."""
        expected = {"event": event_name, **expected_fields}.items()
        return [event for event in self.log_events if expected <= event.items()]

    def find_requests(self, job, request_type):
        return [request for request in self.server.list_requests(request_type) if request.job == job.id]

    def get_pending_reason(self, job):
        return self.daemon.last_result.plan.get_pending_reason(job.id)


@contextmanager
def simulate_full_disk():
    """Make every write to a regular file fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def capture_log_events(harness):
    def record_event(level, event):
        harness.log_events.append({**event, "log_level": level, "at": round(harness.elapsed_seconds)})

    return redirect_log_events(record_event, "info")


@asynccontextmanager
async def open_harness(dialect, state_directory, **mock_options):
    """Requires an autojumping clock. On exit, assert that no bug event was logged and the mock saw no violation."""
    async with trio.open_nursery() as nursery:
        harness = DaemonHarness(MockServer(dialect, epoch=EPOCH, **mock_options), state_directory, nursery)
        with capture_log_events(harness):
            await nursery.start(harness.server.run)
            try:
                yield harness
            finally:
                nursery.cancel_scope.cancel()
    for event in harness.log_events:
        if event["event"] in BUG_EVENTS and not harness.allow_bug_events:
            raise event.get("exc_info") or AssertionError(event)
    assert [violation for violation in harness.server.violations if not violation.refused] == []


def _make_harness_fixture(*dialects):
    @pytest.fixture(params=dialects)
    async def fixture(request, tmp_path, autojump_fixture_clock):
        async with open_harness(request.param, tmp_path / "state") as harness:
            yield harness

    return fixture


harness = _make_harness_fixture(*TORQUE_DIALECTS, "openpbs")
torque_harness = _make_harness_fixture(*TORQUE_DIALECTS)
openpbs_harness = _make_harness_fixture("openpbs")
both_families_harness = _make_harness_fixture("torque-2.5", "openpbs")
torque25_harness = _make_harness_fixture("torque-2.5")
