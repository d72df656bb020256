"""Commands, JSON answers and pages agree with showres on which reservations a caller may see."""

import pytest

from schedd.model.state import SchedulerState
from schedd.model.units import FOREVER
from tests.support.fake_scheduler import make_busy_scheduler, serve_fake_scheduler
from tests.support.http_client import PAGE_PATHS, HttpTestClient


async def list_reservations(console, user):
    rows = (await console.run_json_command("showres", user))["reservations"]
    return [row["id"] for row in rows if row["type"] == "User"]


async def test_an_owner_sees_the_reservation_that_delays_their_job_everywhere(both_families_cli_harness):
    console, server = both_families_cli_harness, both_families_cli_harness.server
    server.add_nodes(2, cores=4)
    await console.start_daemon()
    await console.run_command("setres -n maintenance -s +10:00:00 -d 10:00:00 ALL")
    await console.run_command("setres -n later -s +10:00:00:00 -d 10:00:00 ALL")
    assert await list_reservations(console, "alice") == []

    job = server.submit(user="alice", nodes="1:ppn=4", walltime="12h")
    await console.harness.advance_time(60)
    assert "maintenance.0" in job.comment
    assert "maintenance.0" in await console.run_command("checkjob 1", "alice")
    assert "maintenance.0" in await console.run_command("showres -n maintenance", "alice")
    assert await list_reservations(console, "alice") == ["maintenance.0"]

    assert await list_reservations(console, "bob") == []
    assert "cannot locate" in await console.run_failing_command("showres maintenance", "bob")
    for command_line in ("showq -i --json", "showq -b", "showstart 1", "showbf"):
        assert "maintenance" not in await console.run_command(command_line, "bob")

    server.qdel(job)
    await console.harness.advance_time(60)
    assert await list_reservations(console, "alice") == []


@pytest.mark.parametrize("task_option", ["", "-r PROCS=2"])
async def test_a_reservation_on_nodes_that_the_job_cannot_use_stays_hidden(cli_harness, task_option):
    cli_harness.server.add_nodes(1, cores=4, properties=["fast"])
    cli_harness.server.add_nodes(1, cores=4)
    await cli_harness.start_daemon()
    await cli_harness.run_command(f"setres -n near -u bob {task_option} n1")
    await cli_harness.run_command(f"setres -n far -u bob {task_option} n2")
    cli_harness.server.submit(user="alice", nodes="1:ppn=4:fast", walltime="1h", hold="u")
    await cli_harness.harness.advance_time(60)
    report = await cli_harness.run_command("checkjob -v 1 --json", "alice")
    assert "near.0" in report and "far.0" not in report
    assert await list_reservations(cli_harness, "alice") == ["near.0"]


async def test_a_reservation_that_admits_an_owners_account_is_listed(cli_harness):
    cli_harness.server.add_nodes(2, cores=4)
    await cli_harness.start_daemon()
    await cli_harness.run_command("setres -n project -a grant n1")
    cli_harness.server.submit(user="alice", account="grant", nodes="1:ppn=1", walltime="1h")
    await cli_harness.harness.advance_time(60)
    assert await list_reservations(cli_harness, "alice") == ["project.0"]
    assert await list_reservations(cli_harness, "bob") == []


async def test_showstart_does_not_name_a_hidden_reservation(cli_harness):
    cli_harness.server.add_nodes(1, cores=4)
    await cli_harness.start_daemon()
    await cli_harness.run_command("setres -n secret -u bob ALL")
    command_line = "showstart -l nodes=1,walltime=60"
    assert "reservation secret.0" in await cli_harness.run_failing_command(command_line)
    assert "the free nodes belong to a reservation" in await cli_harness.run_failing_command(command_line, "alice")
    assert await list_reservations(cli_harness, "alice") == []


async def test_checkjob_does_not_name_a_hidden_reservation_that_only_the_estimate_reaches(cli_harness):
    server = cli_harness.server
    server.add_nodes(1, cores=4)
    server.submit(user="bob", nodes="1:ppn=4", walltime="5h", hosts="n1:ppn=4", started=0)
    server.submit(user="bob", nodes="1:ppn=4", walltime="1h")
    server.submit(user="alice", nodes="1:ppn=4", walltime="2h")
    await cli_harness.start_daemon()
    await cli_harness.run_command("setres -n secret -u carol -s +7:00:00 -d 1:00:00 ALL")
    await cli_harness.harness.advance_time(60)
    assert "Reservation secret.0 closes nodes to it" in await cli_harness.run_command("checkjob 3")
    assert "A reservation closes nodes to it" in await cli_harness.run_command("checkjob 3", "alice")
    assert "secret" not in await cli_harness.run_command("checkjob -v 3 --json", "alice")
    assert await list_reservations(cli_harness, "alice") == []


async def test_a_reservation_in_a_jobs_history_is_listed_for_its_owner(cli_harness):
    server = cli_harness.server
    server.add_nodes(1, cores=4)
    server.submit(user="bob", nodes="1:ppn=4", walltime="5h", hosts="n1:ppn=4", started=0)
    job = server.submit(user="alice", nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon()
    await cli_harness.run_command("setres -n repair -s +5:00:00 -d 1:00:00 ALL")
    await cli_harness.harness.advance_time(60)
    server.finish_job(1)
    await cli_harness.harness.advance_time(60)
    assert job.state == "R"
    assert "reservation repair.0 took its nodes" in await cli_harness.run_command("checkjob 2", "alice")
    assert await list_reservations(cli_harness, "alice") == ["repair.0"]


async def test_an_anonymous_http_caller_sees_no_name_of_a_hidden_reservation(nursery):
    scheduler = make_busy_scheduler(role="anyone")
    reservation = scheduler.state.reservations["secret-repair"]._replace(
        intervals=((0, FOREVER),), nodes=tuple((node.name, ()) for node in scheduler.snapshot.nodes)
    )
    scheduler.state = SchedulerState(reservations={reservation.name: reservation})
    for job in scheduler.snapshot.active.items:
        scheduler.remove_job(job)
    scheduler.run_iteration(30)
    client = HttpTestClient(await nursery.start(serve_fake_scheduler, scheduler))
    query_paths = ["/api/showres", "/api/showq", "/api/showbf", "/api/showstart?resources=nodes=1&user=bob"]
    for path in [*PAGE_PATHS, *query_paths]:
        assert "secret-repair" not in (await client.get(path)).text, path
    assert "reservation" in (await client.get(query_paths[-1])).json["error"]
