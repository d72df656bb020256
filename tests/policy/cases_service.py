"""Cases for the settings that change the daemon's behaviour and not a single plan."""

import json
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from typing import NamedTuple
from urllib.parse import urlsplit

import structlog
import tomli_w
import trio
import trio.testing

from schedd.control.callers import Caller, Role
from schedd.daemon.logs import LogOutput
from schedd.daemon.service import get_server_address
from tests.support.builders import make_config
from tests.support.daemon_harness import open_harness
from tests.support.fake_scheduler import FakeScheduler, serve_fake_scheduler

FREE_PORT = 1
"""As a setting's value, this is replaced with a port that is free when the case runs."""
LOG_LEVELS = ["debug", "info", "warning", "error"]


class ServiceCase(NamedTuple):
    observe: Callable
    """Takes the settings as a dict and an empty directory, and returns the observed behaviour."""
    base_settings: str
    before: object
    change: str
    after: object


def make_service_cases(observe, before, changes, base_settings=""):
    return [ServiceCase(observe, base_settings, before, change, after) for change, after in changes.items()]


def run_with_harness(observe):
    """Adapt `observe(harness, settings)` to `ServiceCase.observe`, with one mock node and a fake clock."""

    async def observe_daemon(settings, directory):
        async with open_harness("torque-2.5", directory) as harness:
            harness.server.add_nodes(1)
            return await observe(harness, settings)

    clock_type = trio.testing.MockClock
    return wraps(observe)(
        lambda *arguments: trio.run(observe_daemon, *arguments, clock=clock_type(autojump_threshold=0))
    )


def list_event_times(harness, event_name):
    return [event["at"] for event in harness.find_log_events(event_name)]


@run_with_harness
async def get_start_times_after_wakeup(harness, settings):
    await harness.start_daemon(**settings)
    await harness.advance_time(10)
    harness.server.submit(walltime=600)
    await harness.advance_time(15)
    return list_event_times(harness, "job_started")


@run_with_harness
async def get_start_times_without_wakeup(harness, settings):
    await harness.start_daemon(**settings)
    harness.server.connect_scheduler = None
    harness.server.submit(walltime=600)
    await harness.advance_time(60)
    return list_event_times(harness, "job_started")


@run_with_harness
async def get_start_times_with_slow_replies(harness, settings):
    harness.server.submit_jobs(4, walltime=600)
    harness.server.inject_fault("delay", "run", seconds=2)
    await harness.start_daemon(**settings)
    await harness.advance_time(10)
    return list_event_times(harness, "job_started")


@run_with_harness
async def get_job_state_with_scheduling_off(harness, settings):
    harness.server.set_server(scheduling="False")
    job = harness.server.submit(walltime=600)
    await harness.start_daemon(**settings)
    return job.state


@run_with_harness
async def has_pending_job_comment(harness, settings):
    _, pending_job = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await harness.start_daemon(**settings)
    await harness.advance_time(60)
    return bool(pending_job.comment)


@run_with_harness
async def get_deferral_times(harness, settings):
    harness.server.submit(walltime=600)
    harness.server.inject_fault("error", "run", failure="bad_user")
    await harness.start_daemon(**settings)
    await harness.advance_time(200)
    return list_event_times(harness, "job_deferred")


@run_with_harness
async def has_recording(harness, settings):
    harness.server.submit(walltime=600)
    await harness.start_daemon(**settings)
    await harness.stop_daemon()
    return any(harness.state_directory.glob("replay/*.gz"))


def get_server_name(settings, directory):
    return get_server_address(make_config(**settings)).host


def get_logged_levels(settings, directory):
    """Log one event at each level, and return the levels on standard output and in the file `log`."""
    output_path, log_path, log_settings = directory / "stdout", directory / "log", settings.get("log", {})
    if "file" in log_settings:
        log_settings = log_settings | {"file": directory / log_settings["file"]}
    log_path.touch()
    try:
        with output_path.open("w") as output, redirect_stdout(output):
            LogOutput().configure_logging(make_config(log=log_settings).log)
            for level in LOG_LEVELS:
                getattr(structlog.get_logger(), level)("example")
    finally:
        structlog.reset_defaults()
    return [[json.loads(line)["level"] for line in path.read_text().splitlines()] for path in (output_path, log_path)]


def get_roles(settings, directory):
    """Return the role of the local user olga and that of an HTTP client."""
    config = make_config(**settings)
    return Caller.from_peer(54321, "olga", "", config).role, Caller.from_http(config).role


def get_http_address_and_acceptance(settings, directory):
    """Return the listening address, and whether a request for the host dashboard.example succeeds."""

    async def send_request():
        scheduler = FakeScheduler(**settings)
        scheduler.run_iteration()
        async with trio.open_nursery() as nursery:
            url = urlsplit(await nursery.start(serve_fake_scheduler, scheduler))
            async with await trio.open_tcp_stream(url.hostname, url.port) as stream:
                await stream.send_all(b"GET /metrics HTTP/1.1\r\nHost: dashboard.example\r\n\r\n")
                response = await stream.receive_some()
            nursery.cancel_scope.cancel()
        return url.hostname, response.startswith(b"HTTP/1.1 200")

    return trio.run(send_request)


def is_listening_on_free_port(settings, directory):
    """Run `schedd run` with `settings`, and return whether it listens on the port that replaces FREE_PORT."""
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = {
            section: {key: port if value == FREE_PORT else value for key, value in values.items()}
            for section, values in settings.items()
        }
        (config_path := directory / "schedd.toml").write_text(tomli_w.dumps(settings))
        command = [sys.executable, "-m", "schedd", "run", "--config", config_path, "--state-dir", directory / "state"]
        command += ["--server", f"127.0.0.1:{unresponsive_server.getsockname()[1]}"]
        environment = {"SCHEDD_SOCKET": str(directory / "socket")}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as daemon, socket.socket() as client:
            try:
                assert any(json.loads(line)["event"] == "daemon_started" for line in daemon.stdout)
                return client.connect_ex(("127.0.0.1", port)) == 0
            finally:
                daemon.kill()


CASES = [
    *make_service_cases(
        get_server_name, "a.example", {'server.address = "b.example"': "b.example"}, 'server.address = "a.example"'
    ),
    *make_service_cases(
        get_start_times_after_wakeup, [10], {"server.gather_time = 5": [15], "server.read_only = true": []}
    ),
    *make_service_cases(get_start_times_without_wakeup, [30], {"server.poll_interval = 45": [45]}),
    *make_service_cases(
        get_start_times_with_slow_replies,
        [2, 2, 2, 2],
        {"server.connections = 2": [2, 2, 4, 4], "server.timeout = 1": []},
    ),
    *make_service_cases(get_job_state_with_scheduling_off, "Q", {"server.obey_scheduling = false": "R"}),
    *make_service_cases(has_pending_job_comment, True, {"server.write_comments = false": False}),
    *make_service_cases(
        get_deferral_times, [0, 30, 90], {"deferral.longest = 50": [0, 30, 80, 130, 180], "deferral.count = 1": [0, 30]}
    ),
    *make_service_cases(has_recording, True, {"replay.size_mb = 0": False}),
    *make_service_cases(
        get_logged_levels,
        [["info", "warning", "error"], []],
        {
            'log.level = "debug"': [LOG_LEVELS, []],
            'log.level = "warning"': [["warning", "error"], []],
            'log.level = "error"': [["error"], []],
            'log.file = "log"': [[], ["info", "warning", "error"]],
        },
    ),
    *make_service_cases(
        get_roles,
        (Role.ANYONE, Role.ANYONE),
        {
            'access.admins = ["olga"]': (Role.ADMIN, Role.ANYONE),
            'access.operators = ["olga"]': (Role.OPERATOR, Role.ANYONE),
            'access.viewers = ["olga"]': (Role.VIEWER, Role.ANYONE),
            'http.role = "viewer"': (Role.ANYONE, Role.VIEWER),
        },
    ),
    *make_service_cases(
        get_http_address_and_acceptance,
        ("127.0.0.1", False),
        {'http.bind = "127.0.0.2"': ("127.0.0.2", False), 'http.hosts = ["dashboard.example"]': ("127.0.0.1", True)},
        "http.port = 0",
    ),
    *make_service_cases(
        is_listening_on_free_port,
        False,
        {f"server.wakeup_port = {FREE_PORT}": True, f"http.port = {FREE_PORT}": True},
        "server.wakeup_port = 0",
    ),
]
