import shlex

import pytest
import trio
import trio.testing
from click.testing import CliRunner

from schedd.cli.main import main
from tests.support.busy_cluster import run_busy_cluster
from tests.support.cli_harness import CliResult, cli_harness, restored_time_zone  # noqa: F401
from tests.support.daemon_harness import open_harness, torque25_harness  # noqa: F401


@pytest.fixture
def schedd(tmp_path, monkeypatch, restored_time_zone):  # noqa: F811
    """Return a function that runs a schedd command line in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line):
        result = CliRunner().invoke(main, shlex.split(command_line), catch_exceptions=False)
        return CliResult(result.exit_code, result.stdout, result.stderr)

    return run_command


@pytest.fixture(scope="session", params=[("torque-2.5", 1), ("openpbs", 4)], ids=lambda parameter: parameter[0])
def busy_state(request, tmp_path_factory):
    """Return the state directory of a daemon that has scheduled the busy cluster's workload."""
    (dialect, seed), directory = request.param, tmp_path_factory.mktemp("state")

    async def run_daemon():
        async with open_harness(dialect, directory) as harness:
            await run_busy_cluster(harness, seed, steps=12)

    trio.run(run_daemon, clock=trio.testing.MockClock(autojump_threshold=0))
    return directory
