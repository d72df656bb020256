import subprocess
import sys
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from schedd.cli.mock_server import run_mock_server


@contextmanager
def start_mock_process(*arguments):
    program = "from schedd.cli.mock_server import run_mock_server; run_mock_server()"
    command_line = [sys.executable, "-c", program, "--port", "0", "--wakeup-port", "0", *arguments]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, _, port = process.stdout.readline().split()[-1].partition(":")
            assert address == "127.0.0.1"
            yield port
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("dialect", ["torque-2.5", "openpbs"])
def test_the_subcommands_submit_list_and_take_a_node_down(dialect):
    with start_mock_process("--dialect", dialect, "--nodes", "2") as port:

        def run_subcommand(*arguments):
            result = CliRunner().invoke(run_mock_server, ["--port", port, *arguments])
            return result.exit_code, result.output

        assert run_subcommand("submit", "-l", "nodes=2:ppn=4,walltime=60", "-N", "\x1b[2J") == (0, "1.localhost\n")
        assert run_subcommand("list")[1].splitlines()[1].split() == ["1.localhost", "alice", "Q", "batch", "\\x1b[2J"]
        assert run_subcommand("submit", "-q", "nope") == (1, "Error: Unknown queue MSG=nope\n")
        assert run_subcommand("down", "n2") == (0, "")
        assert run_subcommand("nodes")[1].split()[4:] == ["n1", "free", "8", "n2", "down", "8"]
        assert run_subcommand("up", "n2") == (0, "")
        assert "down" not in run_subcommand("nodes")[1]
        status, output = run_subcommand("--wakeup-port", "0")
        assert (status, f"cannot listen on 127.0.0.1:{port}" in output) == (1, True)
    assert "no mock server answers" in run_subcommand("list")[1]


@pytest.mark.parametrize(
    ("arguments", "sends_wakeups"), [("", True), ("--port 0", False), ("--port 16001 --wakeup-port 16004", True)]
)
def test_only_a_mock_on_the_default_port_wakes_the_default_scheduler(monkeypatch, arguments, sends_wakeups):
    servers = []

    async def record_server(server, bind, port):
        servers.append(server)

    monkeypatch.setattr("schedd.cli.mock_server._serve_until_signalled", record_server)
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert CliRunner().invoke(run_mock_server, arguments).exit_code == 0
    assert (servers[0].connect_scheduler is not None) == sends_wakeups


def test_a_missing_scenario_file_is_a_usage_error(tmp_path):
    result = CliRunner().invoke(run_mock_server, ["--scenario", str(tmp_path / "none.toml")])
    assert (result.exit_code, "none.toml: No such file" in result.output) == (2, True)
