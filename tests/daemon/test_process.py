"""`schedd run` and `schedd demo` as real processes, on sockets and files that each test makes for itself."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import trio

from protocol import requests
from schedd.daemon.options import get_default_state_directory
from schedd.daemon.systemd import SystemdNotifier
from schedd.executor import MonitoredExecutor
from schedd.mock import MockServer

TIMEOUT_SECONDS = 60


class ProcessHarness:
    """A mock server on a free port, and a directory for the daemon's files."""

    def __init__(self, directory, server, port):
        self.directory, self.server, self.port = directory, server, port
        self.config_path = directory / "schedd.toml"
        self.environment = {**os.environ, "SCHEDD_SOCKET": str(directory / "control.sock")}
        self.write_config()

    def write_config(self, text="", wakeup_port=0):
        self.config_path.write_text(f"[server]\nwakeup_port = {wakeup_port}\n{text}\n")

    def build_command(self, *arguments):
        options = (
            "--config",
            self.config_path,
            "--server",
            f"127.0.0.1:{self.port}",
            "--state-dir",
            self.directory / "state",
        )
        return [sys.executable, "-m", "schedd", "run", *options, *arguments]

    async def run_daemon(self, *arguments):
        options = {"capture_stdout": True, "capture_stderr": True, "check": False, "env": self.environment}
        with trio.fail_after(TIMEOUT_SECONDS):
            result = await trio.run_process(self.build_command(*arguments), **options)
        return result.returncode, list(map(json.loads, result.stdout.splitlines())), result.stderr.decode()

    def open_daemon(self, *arguments):
        return open_process(self.build_command(*arguments), self.environment)


class MonitoredProcess:
    def __init__(self, process):
        self.process, self._buffer = process, b""

    async def read_line(self):
        while b"\n" not in self._buffer:
            chunk = await self.process.stdout.receive_some()
            assert chunk, "the process has ended"
            self._buffer += chunk
        line, self._buffer = self._buffer.split(b"\n", 1)
        return line.decode()

    async def wait_for_event(self, name):
        while (wait_for_event := json.loads(await self.read_line()))["event"] != name:
            pass
        return wait_for_event

    async def stop_with_signal(self, signal_number):
        self.process.send_signal(signal_number)
        return await self.process.wait()


@asynccontextmanager
async def open_process(command, environment):
    start = partial(trio.run_process, command, stdout=subprocess.PIPE, env=environment, check=False)
    with trio.fail_after(TIMEOUT_SECONDS):
        async with trio.open_nursery() as nursery:
            process = await nursery.start(start)
            async with process.stdout:
                yield MonitoredProcess(process)
            nursery.cancel_scope.cancel()


@pytest.fixture
def directory():
    """A path shorter than tmp_path, which can exceed the length limit of Unix sockets."""
    with TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
async def process_harness(directory, nursery):
    server = MockServer()
    server.add_nodes(1)
    return ProcessHarness(directory, server, await nursery.start(server.serve_tcp))


@pytest.fixture
def notifications(directory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(str(directory / "notify"))
        yield trio.socket.from_stdlib_socket(receiver)


async def wait_for_notification(receiver, prefix):
    while not (await receiver.recv(1000)).startswith(prefix):
        pass


async def test_the_service_handles_wakeups_and_reloads_notifies_systemd_and_exits_with_0(
    process_harness, notifications
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process_harness.write_config("poll_interval = 3600", wakeup_port=port)
    process_harness.server.connect_scheduler = partial(trio.open_tcp_stream, "127.0.0.1", port)
    process_harness.environment |= {
        "NOTIFY_SOCKET": str(process_harness.directory / "notify"),
        "WATCHDOG_USEC": "600000",
    }
    async with process_harness.open_daemon() as daemon:
        await wait_for_notification(notifications, b"READY=1")
        await daemon.wait_for_event("iteration_done")
        job = process_harness.server.submit(nodes="1:ppn=2", walltime=600)
        started = await daemon.wait_for_event("job_started")
        assert (started["job"], started["tasks"], started["level"]) == (job.id, {"n1": 2}, "info")
        await wait_for_notification(notifications, b"WATCHDOG=1")

        process_harness.write_config("pol_interval = 5")
        daemon.process.send_signal(signal.SIGHUP)
        assert "poll_interval" in (await daemon.wait_for_event("config_rejected"))["problem"]
        await wait_for_notification(notifications, b"RELOADING=1")
        await wait_for_notification(notifications, b"READY=1")

        process_harness.write_config('connections = 2\n[log]\nlevel = "debug"', wakeup_port=port)
        daemon.process.send_signal(signal.SIGHUP)
        assert (await daemon.wait_for_event("restart_needed"))["settings"] == ["server.connections"]
        await daemon.wait_for_event("pbs_exchange")

        daemon.process.terminate()
        await wait_for_notification(notifications, b"STOPPING=1")
        await daemon.wait_for_event("daemon_stopped")
        assert await daemon.process.wait() == 0
    assert not (process_harness.directory / "control.sock").exists()


async def test_sighup_reopens_the_log_file_even_if_the_configuration_is_bad(process_harness, notifications):
    log = process_harness.directory / "log"
    process_harness.environment["NOTIFY_SOCKET"] = str(process_harness.directory / "notify")
    async with process_harness.open_daemon("--log-file", log) as daemon:
        await wait_for_notification(notifications, b"READY=1")
        log.rename(process_harness.directory / "log.1")
        process_harness.write_config("nonsense")
        daemon.process.send_signal(signal.SIGHUP)
        await wait_for_notification(notifications, b"READY=1")
        assert await daemon.stop_with_signal(signal.SIGINT) == 0
    assert "daemon_started" in (process_harness.directory / "log.1").read_text()
    assert "config_rejected" in log.read_text()


async def test_a_second_daemon_is_refused_and_an_acknowledged_pause_survives_sigkill(process_harness):
    async with process_harness.open_daemon() as daemon:
        await daemon.wait_for_event("iteration_done")
        exit_code, _, stderr = await process_harness.run_daemon()
        assert (exit_code, stderr.startswith("schedd: another schedd is using")) == (1, True)
        pause = [sys.executable, "-m", "schedd", "schedctl", "-s"]
        await trio.run_process(pause, env=process_harness.environment, capture_stdout=True)
        assert await daemon.stop_with_signal(signal.SIGKILL) == -signal.SIGKILL
    job = process_harness.server.submit()
    async with process_harness.open_daemon() as daemon:
        assert "paused" in (await daemon.wait_for_event("sending_stopped"))["why"]
        await daemon.wait_for_event("iteration_done")
    assert job.state == "Q"


async def test_a_wakeup_port_in_use_stops_the_daemon_but_not_a_dry_run(process_harness):
    job = process_harness.server.submit()
    with socket.create_server(("127.0.0.1", 0)) as other_listener:
        process_harness.write_config(
            f'[log]\nfile = "{process_harness.directory}/live.log"', wakeup_port=other_listener.getsockname()[1]
        )
        exit_code, events, _ = await process_harness.run_daemon("--dry-run", "--once")
        assert (
            exit_code,
            [wait_for_event["job"] for wait_for_event in events if wait_for_event["event"] == "action_withheld"],
        ) == (0, [job.id])
        assert list(process_harness.directory.iterdir()) == [process_harness.config_path]

        exit_code, _, stderr = await process_harness.run_daemon()
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert "another scheduler is probably running" in stderr
    assert not process_harness.server.list_requests((requests.RunJob, requests.ModifyJob))


async def test_once_starts_the_jobs_that_fit_and_reports_failure_in_its_exit_code(process_harness):
    first, second = process_harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    process_harness.server.inject_fault("error", "run", failure="not_permitted", times=1)
    exit_code, _, stderr = await process_harness.run_daemon("--once")
    assert (exit_code, "qmgr" in stderr) == (1, True)
    exit_code, _, stderr = await process_harness.run_daemon("--once")
    assert (exit_code, stderr, first.state, second.state) == (0, "", "R", "Q")
    assert second.comment


async def test_an_invalid_configuration_exits_with_2_and_no_traceback(process_harness):
    process_harness.write_config("timeout = -1")
    exit_code, events, stderr = await process_harness.run_daemon()
    assert (exit_code, events) == (2, [])
    assert re.fullmatch(r"schedd: .*schedd.toml.*timeout.*\n", stderr)


async def test_an_invalid_server_address_exits_with_2_before_state_is_created(process_harness):
    exit_code, events, stderr = await process_harness.run_daemon("--server", "127.0.0.1:port")
    assert (exit_code, events, stderr.count("\n")) == (2, [], 1)
    assert not (process_harness.directory / "state").exists()


async def test_the_demo_schedules_jobs_and_serves_its_dashboard(directory):
    environment = {**os.environ, "TMPDIR": str(directory)}
    environment.pop("SCHEDD_SOCKET", None)
    async with open_process([sys.executable, "-m", "schedd", "demo"], environment) as demo:
        output = ""
        while "iteration_done" not in output:
            output += await demo.read_line() + "\n"
        assert "job_started" in output
        assert Path(re.search(r"export SCHEDD_SOCKET=(\S+)", output)[1]).is_socket()
        url = re.search(r"Dashboard +(http://127.0.0.1:\d+/)", output)[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with await trio.to_thread.run_sync(opener.open, url) as page:
            assert page.status == 200
        assert await demo.stop_with_signal(signal.SIGINT) == 0
    assert not list(directory.iterdir())


async def test_the_demo_exits_without_an_error_message_when_stdout_is_closed(directory):
    environment = {**os.environ, "TMPDIR": str(directory), "SCHEDD_SOCKET": str(directory / "control.sock")}
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, trio.fail_after(TIMEOUT_SECONDS):
        command = [sys.executable, "-m", "schedd", "demo"]
        demo = await trio.run_process(command, stdout=pipe, capture_stderr=True, env=environment, check=False)
    assert (demo.returncode, demo.stderr) == (1, b"")


async def test_watchdog_pings_stop_while_an_iteration_is_blocked(directory, notifications, autojump_clock):
    notifier = SystemdNotifier({"NOTIFY_SOCKET": str(directory / "notify"), "WATCHDOG_USEC": "60000000"})
    with trio.move_on_after(600):
        await notifier.send_watchdog_pings(get_blocked_seconds=lambda: max(trio.current_time() - 55, 0))
    messages = []
    while select.select([notifications], [], [], 0)[0]:
        messages.append(await notifications.recv(100))
    assert messages == [b"WATCHDOG=1"] * len([0, 20, 40, 60, 80, 100])


async def test_the_executor_reports_the_duration_of_a_running_function(mock_clock):
    executor = MonitoredExecutor()

    def advance_clock():
        trio.from_thread.run_sync(mock_clock.jump, 90)
        return trio.from_thread.run_sync(executor.get_longest_running_seconds)

    assert (await executor(advance_clock), executor.get_longest_running_seconds()) == (90, 0)


def test_the_default_state_directory_is_the_services_or_else_the_users(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/home/alice/state")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/other")
    assert get_default_state_directory() == Path("/home/alice/state/schedd")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/schedd")
    assert get_default_state_directory() == Path("/var/lib/schedd")


async def test_an_unnamed_time_zone_exits_with_2(process_harness):
    process_harness.environment["TZ"] = "CET-1CEST"
    exit_code, events, stderr = await process_harness.run_daemon()
    assert (exit_code, events) == (2, [])
    assert re.fullmatch(r"schedd: this machine's time zone has no name .*\n", stderr)
