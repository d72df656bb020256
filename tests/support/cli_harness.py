"""Run client commands against a daemon on a fake clock."""

import json
import os
import shlex
import time
from typing import NamedTuple
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from schedd.cli.main import main
from schedd.control.callers import Caller
from schedd.control.errors import RequestError
from schedd.control.history import History
from schedd.control.router import RequestRouter
from tests.support.daemon_harness import open_harness

ROOT = "root"


async def run_without_checkpoint(function):
    return function()


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def lines(self):
        return self.stdout.splitlines()


class _RequestCaptured(BaseException):
    pass


class CliHarness:
    """Adds commands to a `DaemonHarness`: `await cli_harness.run_command("showq -r", user="bob")`."""

    def __init__(self, harness):
        self.harness, self.server = harness, harness.server
        self.history = History()
        self._router = None
        harness.observers += [
            self.history.record_iteration,
            lambda result, report: self.router.record_iteration(result, report),
        ]

    @property
    def router(self):
        if self._router is None or self._router.scheduler is not self.harness.daemon:
            self._router = RequestRouter(self.harness.daemon, self.history, run_without_checkpoint)
        return self._router

    async def start_daemon(self, **settings):
        await self.harness.start_daemon(**{"policy": "easy", "replay": {"size_mb": 0}, **settings})
        await self.harness.run_iteration()

    async def invoke_command(self, command_line, user=ROOT):
        """Run `command_line` twice, since it is not async: to capture its request, then to process the response."""
        arguments = shlex.split(command_line)

        def invoke_cli(send_request):
            with patch("schedd.cli.client.session.send_request", send_request):
                result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            return CliResult(result.exit_code, result.stdout, result.stderr)

        def capture_request(name, parameters, *, is_action):
            raise _RequestCaptured(name, json.loads(json.dumps(parameters)), is_action)

        try:
            return invoke_cli(capture_request)
        except _RequestCaptured as captured:
            name, parameters, is_action = captured.args
        caller = Caller.from_peer(0 if user == ROOT else 54321, user, "staff", self.harness.daemon.config)
        try:
            response = await (self.router.handle_command if is_action else self.router.handle_query)(
                name, parameters, caller
            )
            body = b"".join(response.parts)
        except RequestError as error:
            body = json.dumps({"error": str(error)}).encode()
        return invoke_cli(lambda *arguments, **options: body)

    async def run_command(self, command_line, user=ROOT):
        result = await self.invoke_command(command_line, user)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    async def run_json_command(self, command_line, user=ROOT):
        return json.loads(await self.run_command(f"{command_line} --json", user))

    async def run_failing_command(self, command_line, user=ROOT):
        result = await self.invoke_command(command_line, user)
        assert result.exit_code == 1, result.stdout
        assert result.stderr.startswith(f"ERROR:    '{command_line.split()[0]}' failed\n")
        return result.stderr

    async def get_job_states(self):
        queue = await self.run_json_command("showq")
        return {job["id"]: job["state"] for key in ("active", "idle", "blocked") for job in queue[key]}


def _make_cli_fixture(*dialects):
    @pytest.fixture(params=dialects)
    async def fixture(request, tmp_path, autojump_fixture_clock, restored_time_zone):
        async with open_harness(request.param, tmp_path / "state") as harness:
            yield CliHarness(harness)

    return fixture


@pytest.fixture
def restored_time_zone():
    """Restore TZ, which commands set to the daemon's time zone."""
    with patch.dict(os.environ):
        yield
    time.tzset()


cli_harness = _make_cli_fixture("torque-2.5")
both_families_cli_harness = _make_cli_fixture("torque-6.1", "openpbs")
