"""The only imports of undocumented names. A rename changes this file and no golden file."""

from contextlib import asynccontextmanager, contextmanager
from unittest.mock import patch

from schedd.cli.main import main
from schedd.config.settings import Config
from schedd.control.callers import Caller
from schedd.control.history import History
from schedd.control.metrics import Metrics
from schedd.daemon.state_store import open_state_store
from schedd.replay.policy_tests import PolicyTest
from tests.support.cli_harness import CliHarness
from tests.support.daemon_harness import open_harness

ROOT_COMMAND = main


def get_config_schema():
    return Config.model_json_schema()


def get_scenario_schema():
    return PolicyTest.model_json_schema()


def read_state_database(state_directory):
    """Return the scheduler state in `state_directory`, and the name of its server."""
    with open_state_store(state_directory) as store:
        return store.saved_state, store.server_name


@contextmanager
def export_verbatim(scheduler_state=None):
    """Make `schedd replay --export` keep all names, write `[state.snapshot]`, and use `scheduler_state`."""

    def replace_state(inputs):
        return inputs if scheduler_state is None else inputs._replace(state=scheduler_state)

    with (
        patch("schedd.replay.export.anonymize_inputs", replace_state),
        patch("schedd.replay.export._is_reproduced_by_tables", return_value=False),
    ):
        yield


class CompatibilityHarness:
    """The daemon and its commands on a mock server, with a fake clock."""

    def __init__(self, harness):
        self._harness, self._cli = harness, CliHarness(harness)
        self.server, self.log_events = harness.server, harness.log_events
        self.advance_time, self.run_iteration = harness.advance_time, harness.run_iteration
        self._metrics = None
        harness.observers.append(lambda *arguments: self._get_metrics().record_iteration(*arguments))

    async def start_daemon(self, **settings):
        await self._harness.start_daemon(**settings)
        await self._harness.run_iteration()

    def open_history(self, path, *, is_recording):
        """Answer queries from the history in `path`. Call this before `start_daemon`, and close the result."""
        self._cli.history = history = History(path)
        if is_recording:
            self._harness.observers.append(history.record_iteration)
        return history

    async def run_json_command(self, command_line):
        return await self._cli.run_json_command(command_line)

    async def attempt_command(self, command_line, user):
        return (await self._cli.invoke_command(command_line, user)).stdout

    async def query_api(self, name, **parameters):
        """Return the JSON text of `GET /api/NAME`."""
        caller = Caller.from_http(self._harness.daemon.config)
        return b"".join((await self._cli.router.handle_query(name, parameters, caller)).parts)

    def scrape_metrics(self):
        return self._get_metrics().render_text().decode()

    def _get_metrics(self):
        self._metrics = self._metrics or Metrics(self._harness.daemon)
        return self._metrics


@asynccontextmanager
async def open_daemon_harness(dialect, state_directory):
    async with open_harness(dialect, state_directory) as harness:
        yield CompatibilityHarness(harness)
