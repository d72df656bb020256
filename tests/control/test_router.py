"""Roles, result caching and rate limits of the request router."""

import pytest
import trio

from schedd.config.settings import Config
from schedd.control.callers import Caller, Role
from schedd.control.commands.registry import COMMANDS
from schedd.control.errors import BusyError, ForbiddenError, NotFoundError
from schedd.control.rate_limit import MAX_REQUESTS_PER_CLIENT, CpuRateLimiter
from schedd.control.registry import QUERIES
from schedd.control.router import RequestRouter
from tests.support.cli_harness import cli_harness, restored_time_zone, run_without_checkpoint  # noqa: F401
from tests.support.fake_scheduler import FakeScheduler

ALICE, BOB = Caller("alice", Role.ANYONE), Caller("bob", Role.ANYONE)


@pytest.fixture
def scheduler():
    scheduler = FakeScheduler()
    scheduler.submit_job(cores=4)
    scheduler.submit_job(name="private")
    scheduler.run_iteration()
    return scheduler


def test_endpoints_require_mauis_roles():
    roles = {name: endpoint.role for name, endpoint in (QUERIES | COMMANDS).items()}
    for role, names in {
        Role.ANYONE: "showq showstart showbf showres checkjob canceljob setqos",
        Role.VIEWER: "checknode diagnose showstats showconfig",
        Role.OPERATOR: "setspri sethold releasehold runjob setres releaseres",
        Role.ADMIN: "schedctl inputs",
    }.items():
        assert {roles[name] for name in names.split()} == {role}


def test_all_in_access_lists_grants_only_the_viewer_role():
    config = Config(access={"viewers": ["ALL"], "operators": ["ALL"], "admins": ["ALL"]})
    assert Caller.from_peer(54321, "bob", "", config).role is Role.VIEWER


async def test_commands_are_not_reachable_as_queries(scheduler):
    for name in COMMANDS:
        with pytest.raises(NotFoundError):
            await RequestRouter(scheduler, executor=run_without_checkpoint).handle_query(
                name, {}, Caller("root", Role.ADMIN)
            )


async def test_result_is_computed_once_per_iteration(scheduler):
    router = RequestRouter(scheduler, executor=run_without_checkpoint)
    first = await router.handle_query("showq", {}, ALICE)
    scheduler.current_time += 7
    second = await router.handle_query("showq", {}, ALICE)
    assert second.encoded is first.encoded
    assert (first.data["age"], second.data["age"]) == (0, 7)
    scheduler.submit_job()
    scheduler.run_iteration()
    assert len((await router.handle_query("showq", {}, ALICE)).data["idle"]) == 2


async def test_result_cached_for_the_owner_is_not_returned_to_other_users(scheduler):
    router = RequestRouter(scheduler, executor=run_without_checkpoint)
    assert b"private" in (await router.handle_query("showq", {}, ALICE)).encoded
    assert b"private" not in (await router.handle_query("showq", {}, BOB)).encoded
    await router.handle_query("checkjob", {"job": "2"}, ALICE)
    with pytest.raises(ForbiddenError):
        await router.handle_query("checkjob", {"job": "2"}, BOB)


async def test_flooding_client_is_rate_limited_and_does_not_starve_others(autojump_clock):
    limiter, served_keys = CpuRateLimiter(cpu_share=0.5, burst_seconds=1), []

    async def send_request(client_key):
        async with limiter.acquire(client_key):
            await trio.sleep(1)
            limiter.charge_seconds(1)
        served_keys.append(client_key)

    async with trio.open_nursery() as nursery:
        for _ in range(MAX_REQUESTS_PER_CLIENT):
            nursery.start_soon(send_request, "flooding")
        await trio.sleep(0.5)
        with pytest.raises(BusyError):
            await send_request("flooding")
        nursery.start_soon(send_request, "other")
    assert served_keys.index("other") == 1
    assert trio.current_time() >= 2 * (len(served_keys) - 2)


async def test_twenty_users_get_responses_while_the_server_hangs(cli_harness):  # noqa: F811
    cli_harness.server.add_nodes(1)
    users = [f"user{number}" for number in range(20)]
    for user in users:
        cli_harness.server.submit(user=user, nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon()
    fault = cli_harness.server.inject_fault("silence", "status")
    await cli_harness.harness.advance_time(80)

    async def check_job(number, user):
        with trio.fail_after(1):
            response = await cli_harness.run_json_command(f"checkjob {number}", user)
        assert (round(response["age"]), response["stale"]) == (80, True)

    async with trio.open_nursery() as nursery:
        for number, user in enumerate(users, 1):
            nursery.start_soon(check_job, number, user)
    assert (
        "last got a complete status from the server 00:01:20 ago" in (await cli_harness.invoke_command("showq")).stderr
    )
    fault.deactivate_fault()
    await cli_harness.harness.advance_time(120)
    assert cli_harness.harness.find_log_events("poll_failed") and cli_harness.harness.find_log_events("poll_recovered")
    assert not (await cli_harness.run_json_command("showq"))["stale"]


async def test_queries_are_served_during_a_long_planning_pass(cli_harness):  # noqa: F811
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit_jobs(2, nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon()

    async def run_slowly(function, *arguments):
        await trio.sleep(600)
        return function(*arguments)

    cli_harness.harness.daemon._runner._executor = run_slowly
    iteration = cli_harness.harness.daemon.last_result.iteration
    await cli_harness.harness.advance_time(100)
    with trio.fail_after(1):
        response = await cli_harness.run_json_command("showstart 2")
    assert (response["iteration"], round(response["age"])) == (iteration, 100)
