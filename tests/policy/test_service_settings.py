"""Details of the service settings beyond the cases in cases_service.py."""

import json

import pytest
import structlog
import trio

from schedd.config.service import LogSettings
from schedd.control.callers import Caller, Role
from schedd.daemon.logs import LogOutput
from schedd.daemon.options import DaemonOptions
from schedd.daemon.service import get_server_address
from tests.support.builders import make_config
from tests.support.fake_scheduler import FakeScheduler, serve_fake_scheduler


def test_the_command_line_overrides_the_server_address_in_the_file(tmp_path):
    (path := tmp_path / "site.toml").write_text('server.address = "head.example:16001"')
    for option_value, expected in [(None, ("head.example", 16001)), ("spare.example:1", ("spare.example", 1))]:
        options = DaemonOptions(
            config_path=path, server_address=option_value, state_directory=tmp_path, socket_path=tmp_path / "socket"
        )
        address = get_server_address(options.load_config().config)
        assert (address.host, address.port) == expected


@pytest.mark.parametrize(("timeout", "state"), [(5, "Q"), (20, "R")])
async def test_a_reply_slower_than_the_timeout_fails_the_poll(torque25_harness, timeout, state):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit()
    torque25_harness.server.inject_fault("delay", "status_node", seconds=10)
    await torque25_harness.start_daemon(server={"timeout": timeout})
    await torque25_harness.advance_time(30)
    assert job.state == state


@pytest.mark.parametrize("level", (LEVELS := ["debug", "info", "warning", "error"]))
def test_the_log_level_filters_lower_levels(tmp_path, level):
    try:
        LogOutput().configure_logging(LogSettings(level=level, file=tmp_path / "log"))
        for method_name in LEVELS:
            getattr(structlog.get_logger(), method_name)("something")
    finally:
        structlog.reset_defaults()
    logged = [json.loads(line)["level"] for line in (tmp_path / "log").read_text().splitlines()]
    assert logged == LEVELS[LEVELS.index(level) :]


@pytest.mark.parametrize(
    ("setting", "role"), [("admins", Role.ADMIN), ("operators", Role.OPERATOR), ("viewers", Role.VIEWER)]
)
def test_an_access_list_grants_its_role_only_to_its_users(setting, role):
    settings = make_config(access={setting: ["olga"]})
    assert [Caller.from_peer(54321, user, "", settings).role for user in ("olga", "bob")] == [role, Role.ANYONE]


async def test_http_listens_on_the_bind_address():
    async with trio.open_nursery() as nursery:
        url = await nursery.start(serve_fake_scheduler, FakeScheduler(http={"port": 0, "bind": "127.0.0.2"}))
        nursery.cancel_scope.cancel()
    assert url.startswith("http://127.0.0.2:")
