"""Runs the examples of docs/replay.md verbatim."""

import re
import shutil
import time
from pathlib import Path

import trio
from trio.testing import MockClock

from schedd.control.callers import Caller, Role
from schedd.control.router import RequestRouter
from schedd.executor import run_inline
from schedd.mock.scenario import load_scenario
from schedd.mock.scenario_runner import apply_scenario
from schedd.model.reasons import ReasonCode
from schedd.replay.expectations import Expectation
from schedd.replay.policy_tests import PolicyTest
from tests.support.daemon_harness import open_harness

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/replay.md").read_text()


def list_examples():
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL):
        yield from re.findall(r"^\$ schedd (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def build_output_pattern(expected_output):
    """Return a regular expression for `expected_output`, in which a line `...` matches any lines."""
    return "(?s:.*)".join(map(re.escape, expected_output.split("...\n")))


async def query_live_inputs(policy_test, state_directory):
    """Run the daemon on `policy_test` and return its response to the `inputs` query."""
    async with open_harness("torque-2.5", state_directory) as harness:
        apply_scenario(harness.server, policy_test)
        await harness.start_daemon(policy_test.config.model_copy(update={"timezone": "UTC"}))
        await harness.advance_time(40)
        response = await RequestRouter(harness.daemon, None, run_inline).handle_query(
            "inputs", {}, Caller("root", Role.ADMIN)
        )
    return b"".join(response.parts)


def test_the_examples_print_what_the_page_shows(schedd, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    (tmp_path / "new.toml").write_text(re.search(r"# new.toml\n(.*?)```", PAGE, re.DOTALL)[1])
    policy_test = load_scenario(Path(shutil.copy(ROOT / "conf/policy-test.toml", tmp_path)), PolicyTest)
    response = trio.run(query_live_inputs, policy_test, tmp_path / "schedd", clock=MockClock(autojump_threshold=0))
    monkeypatch.setattr("schedd.cli.client.session.send_request", lambda *request, is_action: response)

    assert len(list(list_examples())) >= 8
    for command_line, expected_output in list_examples():
        result = schedd(command_line)
        assert result.stderr == ""
        assert re.fullmatch(build_output_pattern(expected_output), result.stdout), (
            f"$ schedd {command_line}\n{result.stdout}"
        )


def test_the_page_has_every_key_and_every_reason():
    assert {*Expectation.model_fields, *ReasonCode} <= set(re.findall(r"`(\w+)`", PAGE))
