"""The installed scripts, against `schedd run` and `schedd mock-server` as processes."""

import json
import os
import pwd
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from schedd.control.address import SERVICE_SOCKET, get_daemon_socket_path, list_socket_paths

BIN_DIRECTORY = Path(sys.executable).parent
SCRIPTS = {
    script.name: script
    for script in entry_points(group="console_scripts")
    if script.module.startswith("schedd.cli.client")
}
ROLES = {"anyone": "nobody", "viewer": "bin", "operator": "daemon", "admin": "sys"}

SCENARIO = """
[[nodes]]
name = "n"
count = 2
cores = 4

[[jobs]]
nodes = "1:ppn=4"
walltime = "10h"
hosts = "n1:ppn=4"
started = 0

[[jobs]]
count = 2
user = "nobody"
nodes = "2:ppn=4"
walltime = "1h"

[[jobs]]
count = 1500
user = "alice"
nodes = "1:ppn=1"
walltime = "20h"
"""
CONFIG = """
policy = "easy"
server.wakeup_port = 0
http.port = {port}
users.DEFAULT.qos = ["high"]
access = {{ admins = ["sys"], operators = ["daemon"], viewers = ["bin"] }}
"""
# Other users may be unable to read the checkout, so the command is imported before the user id changes.
RUN_AS_USER_PROGRAM = """
import os, pwd, sys, difflib, gettext, locale, shutil
from importlib import import_module
account, module, name = pwd.getpwnam(sys.argv[1]), *sys.argv[2:4]
command = getattr(import_module(module), name)
os.setgroups([]); os.setgid(account.pw_gid); os.setuid(account.pw_uid)
command(sys.argv[4:])
"""


class ScriptRunner:
    def __init__(self, directory):
        self.socket = directory / "run" / "control.sock"
        self.log = directory / "log"
        self.environment = {"PATH": os.environ["PATH"], "SCHEDD_SOCKET": str(self.socket)}

    def run_script(self, name, *arguments, user=None, **environment):
        program = (
            [sys.executable, "-c", RUN_AS_USER_PROGRAM, user, SCRIPTS[name].module, name]
            if user
            else [BIN_DIRECTORY / name]
        )
        return subprocess.run(
            [*program, *arguments], env=self.environment | environment, capture_output=True, text=True, timeout=60
        )


@pytest.fixture(scope="module")
def scripts():
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as port_probe:
        directory, http_port = Path(name), port_probe.getsockname()[1]
        port_probe.close()
        directory.chmod(0o755)
        (directory / "scenario.toml").write_text(SCENARIO)
        (directory / "schedd.toml").write_text(CONFIG.format(port=http_port))
        runner = ScriptRunner(directory)
        runner.url = f"http://127.0.0.1:{http_port}"
        mock_command = [BIN_DIRECTORY / "schedd", "mock-server", "--port", "0", "--wakeup-port", "0"]
        mock_command += ["--scenario", directory / "scenario.toml"]
        with (
            subprocess.Popen(mock_command, stdout=subprocess.PIPE, text=True) as runner.mock,
            runner.log.open("w") as log,
        ):
            try:
                address = re.search(r"127\.0\.0\.1:\d+", runner.mock.stdout.readline())[0]
                daemon_command = [BIN_DIRECTORY / "schedd", "run", "--server", address]
                daemon_command += ["--config", directory / "schedd.toml", "--state-dir", directory / "state"]
                with subprocess.Popen(
                    daemon_command, env=runner.environment, stdout=log, stderr=log, umask=0o077
                ) as runner.daemon:
                    try:
                        deadline = time.monotonic() + 60
                        while runner.run_script("showres").returncode:
                            assert runner.daemon.poll() is None and time.monotonic() < deadline, runner.log.read_text()
                            time.sleep(0.2)
                        yield runner
                    finally:
                        runner.daemon.kill()
            finally:
                runner.mock.kill()


@pytest.fixture
def other_accounts():
    if os.geteuid() != 0 or not set(ROLES.values()) <= {account.pw_name for account in pwd.getpwall()}:
        pytest.skip("changing the user id requires root and the usual system accounts")


@pytest.mark.parametrize(
    "steps",
    [
        {"showq": "Total Jobs: 1503"},
        {"checkjob 2": "State: Idle"},
        {"checknode n1": "JobList:  1"},
        {"showstart 2": "job 2 requires 8 procs for 1:00:00"},
        {"showbf": "4 procs available for"},
        {"showres": "2 reservations located"},
        {"showstats": "Current Active/Total Procs:"},
        {"showconfig": "RESERVATIONDEPTH[0]"},
        {"diagnose -n": "Total Nodes: 2"},
        {"schedd idle": "4 of 8 cores are idle"},
        {"setres -n maint n2": "'maint.0' created", "releaseres maint.0": "released User reservation"},
        {"sethold 9": "job holds adjusted", "releasehold 9": "job holds adjusted"},
        {"setspri -r -5 10": "job system priority adjusted"},
        {"setqos high 11": "adjusted"},
        {"schedctl -s": "will stop", "schedctl -r": "will resume"},
        {"runjob -n n2 12": "job '12' started on 1 proc", "canceljob 12": "job '12' cancelled"},
    ],
    ids=" ".join,
)
def test_each_script_works(scripts, steps):
    for command_line, expected in steps.items():
        result = scripts.run_script(*command_line.split())
        assert result.returncode == 0, result.stderr
        assert expected in result.stdout


@pytest.mark.parametrize(
    ("role", "allowed", "refused"),
    [
        (
            "anyone",
            ["showq -u nobody", "checkjob 2", "setqos high 3"],
            ["checkjob 20", "checknode n1", "diagnose -p", "showstats", "showconfig", "setspri 9 2"],
        ),
        (
            "viewer",
            ["checkjob 20", "showconfig"],
            [
                "canceljob 20",
                "sethold 20",
                "releasehold 20",
                "runjob 20",
                "setqos high 20",
                "setres ALL",
                "releaseres x",
            ],
        ),
        ("operator", ["sethold 21", "canceljob 22"], ["schedctl -k"]),
        ("admin", ["schedctl -r"], []),
    ],
)
def test_peer_credentials_determine_the_role(scripts, other_accounts, role, allowed, refused):
    user = ROLES[role]
    for command_line in allowed:
        result = scripts.run_script(*command_line.split(), user=user)
        assert result.returncode == 0, result.stderr
    for command_line in refused:
        result = scripts.run_script(*command_line.split(), user=user, USER="root", LOGNAME="root")
        assert result.returncode == 1
        assert f"user {user} is not authorized" in result.stderr


def test_a_login_node_reads_over_http_and_changes_nothing(scripts):
    environment = {"SCHEDD_SOCKET": "", "SCHEDD_URL": scripts.url}
    assert "Idle Jobs: 2" in scripts.run_script("showq", "-u", "nobody", **environment).stdout
    assert "requires 2 procs" in scripts.run_script("showstart", "-l", "nodes=2,walltime=60", **environment).stdout
    assert "http.role" in scripts.run_script("checknode", "n1", **environment).stderr
    refused = scripts.run_script("canceljob", "2", **environment)
    assert (refused.returncode, "can only read" in refused.stderr) == (1, True)


def test_a_closed_output_pipe_causes_no_error(scripts):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([BIN_DIRECTORY / "showq"], env=scripts.environment, **options) as showq:
        showq.stdout.close()
        assert (showq.stderr.read(), showq.wait()) == (b"", 0)


def test_commands_are_answered_while_the_server_hangs(scripts):
    scripts.mock.send_signal(signal.SIGSTOP)
    try:
        assert scripts.run_script("sethold", "30").returncode == 0
        assert json.loads(scripts.run_script("checkjob", "30", "--json").stdout)["job"]["state"] == "BatchHold"
    finally:
        scripts.mock.send_signal(signal.SIGCONT)


def test_commands_import_no_large_package():
    modules = ", ".join({script.module for script in SCRIPTS.values()})
    program = f"import sys, schedd.cli.main, {modules}; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"trio", "numpy", "pydantic", "structlog", "protocol", "schedd.model", "http.client"}.isdisjoint(
        loaded_modules
    )


def test_every_command_is_installed_and_documented():
    manual = (Path(__file__).parents[3] / "docs/commands.md").read_text()
    assert len(SCRIPTS) == 18
    for name, script in SCRIPTS.items():
        command = script.load()
        assert f"`{name}" in manual
        assert "--json" in [option.opts[0] for option in command.params]


def test_an_ordinary_user_finds_the_services_socket(monkeypatch):
    monkeypatch.delenv("SCHEDD_SOCKET", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/user/1000")
    monkeypatch.setenv("RUNTIME_DIRECTORY", "/run/sshd")
    assert list_socket_paths() == [Path("/run/user/1000/schedd/control.sock"), SERVICE_SOCKET]
    monkeypatch.setenv("RUNTIME_DIRECTORY", "/run/schedd")
    assert get_daemon_socket_path() == SERVICE_SOCKET


def test_after_a_shutdown_the_error_names_the_socket(scripts):
    """This test is last, because it stops the daemon."""
    assert scripts.run_script("schedctl", "-k").stdout == "schedd will be shut down immediately\n"
    assert scripts.daemon.wait(60) == 0
    result = scripts.run_script("showq")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot reach schedd at {scripts.socket}" in result.stderr
    assert any(json.loads(line).get("action") == "schedctl" for line in scripts.log.read_text().splitlines())
