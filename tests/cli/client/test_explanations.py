"""checkjob, showstart, showbf and idle on the real daemon. Time begins on Fri Jan 15 at 08:00."""

import re

import pytest

from tests.support.daemon_harness import EPOCH

HOUR = 3600


async def get_explanation(console, job, user="root"):
    return (await console.run_json_command(f"checkjob {job}", user))["explanation"]


def get_section_lines(explanation, title):
    return next((section["lines"] for section in explanation["sections"] if section["title"] == title), [])


async def get_start_estimate(console, job):
    response = await console.run_json_command(f"showstart {job}")
    return (response["start"] - EPOCH) / HOUR, response["kind"], response["ahead"]


async def get_idle_cores(console):
    return {cause: cores for cause, cores in (await console.run_json_command("idle"))["idle"].items() if cores}


async def test_checkjob_suggests_a_walltime_that_ends_before_maintenance(both_families_cli_harness):
    console, server = both_families_cli_harness, both_families_cli_harness.server
    server.add_nodes(2, cores=4)
    await console.start_daemon()
    await console.run_command("setres -n maintenance -s +10:00:00 -d 10:00:00 ALL")
    long_job, short_job = (server.submit(nodes="1:ppn=4", walltime=walltime) for walltime in ("12h", "8h"))
    await console.harness.advance_time(60)
    assert (long_job.state, short_job.state) == ("Q", "R")
    assert not console.harness.find_log_events("job_deferred")
    assert "maintenance.0" in long_job.comment and "9:55:00" in long_job.comment

    text = await console.run_command("checkjob 1", user="alice")
    assert "Job 1 cannot start now: reservation maintenance.0 closes nodes to it from Fri 2027-01-15 18:00" in text
    assert "It starts now with walltime 9:55:00 or less (qalter -l walltime=9:55:00 1)." in text
    assert await get_start_estimate(console, 1) == (20, "reservation", 0)
    assert await get_idle_cores(console) == {"reserved": 4}

    server.qalter(long_job, walltime="9:55:00")
    await console.harness.advance_time(60)
    assert long_job.state == "R"


@pytest.mark.parametrize(
    ("job_options", "suggestion", "change"),
    [
        ({"nodes": "1:ppn=1", "mem": "7gb"}, "with at most 6gb of memory.", {"mem": "6gb"}),
        ({"nodes": "1:ppn=4"}, "with at most 3 cores.", {"nodes": "1:ppn=3"}),
        ({"nodes": "3:ppn=2"}, "with 2 nodes instead of 3.", {"nodes": "2:ppn=2"}),
        ({"nodes": "1:ppn=1:gold"}, "without asking for gold.", {"nodes": "1:ppn=1"}),
        ({"nodes": "1:ppn=1", "walltime": "99h"}, "with walltime 50:00:00 or less", {"walltime": "50:00:00"}),
    ],
)
async def test_applying_a_suggestion_starts_the_job(cli_harness, job_options, suggestion, change):
    server = cli_harness.server
    server.add_nodes(3, cores=4, memory="8gb")
    for hosts in ("n1:ppn=1", "n2:ppn=1", "n3:ppn=4"):
        server.submit(nodes=hosts, mem="2gb", walltime="9h", hosts=hosts, started=0)
    server.add_nodes(1, cores=4, properties=["gold"], state="down")
    job = server.submit(**{"walltime": "1h", **job_options})
    await cli_harness.start_daemon(system={"job_limits": {"walltime": "50h"}}, placement={"pack_nodes": False})
    assert job.state == "Q"
    assert f"It starts now {suggestion}" in await cli_harness.run_command("checkjob 4")
    server.qalter(job, **change)
    await cli_harness.harness.advance_time(30)
    assert job.state == "R"


async def test_the_commands_in_a_suggestion_start_the_job(cli_harness):
    cli_harness.server.add_nodes(1)
    first = cli_harness.server.submit(nodes="1:ppn=1", walltime="1h")
    await cli_harness.start_daemon(
        users={"alice": {"limits": {"jobs": 1}, "qos": ["extra"]}}, qos={"extra": {"override_limits": {"jobs": 2}}}
    )
    second = cli_harness.server.submit(nodes="1:ppn=1", walltime="1h")
    await cli_harness.harness.advance_time(30)
    await cli_harness.run_command("sethold 2")
    suggestions = {
        suggestion["outcome"]: suggestion["text"] for suggestion in (await get_explanation(cli_harness, 2))["remedies"]
    }
    assert suggestions["eligible"] == "It waits its turn once an operator lifts the batch hold (releasehold 2)."
    for command in re.findall(r"\((.*?)\)", suggestions["now"]):
        assert second.state == "Q"
        await cli_harness.run_command(command)
        await cli_harness.harness.advance_time(30)
    assert (first.state, second.state) == ("R", "R")


async def test_checkjob_lists_every_reason_and_groups_nodes_by_rejection(cli_harness):
    server = cli_harness.server
    server.add_nodes(1, cores=2, memory="8gb", properties=["fast"])
    server.add_nodes(5, cores=4, memory="8gb", properties=["fast"])
    server.add_nodes(1, cores=4, memory="8gb", properties=["fast"], state="offline")
    server.add_nodes(1, cores=4, memory="8gb")
    server.submit(group="chem", nodes="1:ppn=3", walltime="1h", hosts="n2:ppn=3", started=0)
    server.submit(group="chem", nodes="1:ppn=1", mem="7gb", walltime="1h", hosts="n3:ppn=1", started=0)
    server.submit(user="bob", nodes="n2:ppn=4+n4:ppn=4", walltime="1h", name="secret", account="secret")
    server.submit(group="chem", nodes="2:ppn=3:fast", mem="4gb", walltime="2h", hold="u")
    await cli_harness.start_daemon(
        users={"alice": {"limits": {"jobs": 2}}},
        groups={"chem": {"limits": {"cores": 8}}},
        reservations={"course": {"period": "always", "hosts": ["n5"], "users": ["carol"]}},
    )
    explanation = await get_explanation(cli_harness, 4, "alice")
    assert get_section_lines(explanation, "What blocks it") == [
        "Held by its owner.",
        "Blocked by the limit of 2 jobs for user alice: 2 jobs in use, and it would add 1 job.",
        "Blocked by the limit of 8 cores for group chem: 4 cores in use, and it would add 6 cores.",
        "Reservation course closes nodes to it with no end.",
        "It would delay job 3, for which free nodes are reserved from Fri 2027-01-15 09:00:00.",
    ]
    assert get_section_lines(explanation, "Nodes") == [
        "1 node lacking its properties, or not among its hosts (n8)",
        "1 node too small for a task (n1)",
        "1 node offline (n7)",
        "1 node short of free cores (n2)",
        "1 node short of free memory (n3)",
        "1 node kept for reservation course (n5)",
        "1 node reserved for job 3 (n4)",
        "1 node able to take a task now (n6)",
    ]
    assert get_section_lines(explanation, "Request")[0].startswith(
        "2 tasks of 3 cores and 2gb of memory, on nodes with fast"
    )
    assert not explanation["never"]
    assert "secret" not in await cli_harness.run_command("checkjob -v 4 --json", "alice")
    assert "\nn4                       rejected : reserved for job 3\n\n" in await cli_harness.run_command(
        "checkjob -n n4 4"
    )


@pytest.mark.parametrize("settings", [{"policy": "fcfs"}, {"users": {"bob": {"flags": ["no_backfill"]}}}])
async def test_checkjob_names_the_job_that_prevents_backfill(cli_harness, settings):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit_jobs(2, nodes="1:ppn=3", walltime="1h")
    cli_harness.server.submit(user="bob", nodes="1:ppn=1", walltime="10m")
    await cli_harness.start_daemon(**settings)
    assert "Job 3 cannot start now: it may not pass job 2.\n" in await cli_harness.run_command("checkjob 3")


async def test_an_unsatisfiable_job_is_reported_as_permanent_with_the_smallest_sufficient_change(cli_harness):
    cli_harness.server.add_nodes(1, cores=4, memory="8gb")
    cli_harness.server.submit(nodes="1:ppn=4", walltime="1h")
    cli_harness.server.submit(nodes="1:ppn=1", mem="9gb", walltime="1h", hold="u")
    await cli_harness.start_daemon()
    explanation = await get_explanation(cli_harness, 2)
    assert explanation["never"]
    assert explanation["headline"] == (
        "Job 2 will never start as it is: the nodes that it may use have memory for at most 8gb a task."
    )
    assert get_section_lines(explanation, "What would start it") == [
        "It waits its turn with at most 8gb of memory, once its hold is released (qrls 2)."
    ]


async def test_checkjob_suggests_a_walltime_for_a_later_start_before_maintenance(cli_harness):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit(nodes="1:ppn=4", walltime="2h")
    await cli_harness.start_daemon(server={"poll_interval": HOUR})
    await cli_harness.run_command("setres -n maintenance -s +10:00:00 -d 10:00:00 ALL")
    job = cli_harness.server.submit(nodes="1:ppn=4", walltime="9h")
    await cli_harness.harness.advance_time(30)
    explanation = await get_explanation(cli_harness, 2)
    assert [blocker["reason"]["why"] for blocker in explanation["blockers"]] == ["resources", "reservation"]
    assert "it needs 4 cores, and the nodes that it may use have none free (and 1 more" in explanation["headline"]
    assert get_section_lines(explanation, "What would start it") == [
        "It should start by Fri 2027-01-15 10:00:00 with walltime 7:55:00 or less (qalter -l walltime=7:55:00 2)."
    ]
    cli_harness.server.qalter(job, walltime="7:55:00")
    await cli_harness.harness.advance_time(2 * HOUR)
    assert job.state == "R"


async def test_checkjob_shows_the_time_under_each_reason_and_each_start_delay(cli_harness):
    server = cli_harness.server
    server.add_nodes(1)
    running_job, pending_job = (
        server.submit(nodes="1:ppn=4", walltime="1h"),
        server.submit(nodes="1:ppn=4", walltime="1h"),
    )
    await cli_harness.start_daemon()
    await cli_harness.run_command("sethold 2")
    await cli_harness.harness.advance_time(600)
    await cli_harness.run_command("releasehold 2")
    await cli_harness.harness.advance_time(300)
    server.qalter(running_job, walltime="2:00:00")
    await cli_harness.harness.run_iteration()
    held_line, reserved_line, delay_line = get_section_lines(
        await get_explanation(cli_harness, pending_job.id), "History"
    )
    assert (held_line, reserved_line) == ("0:10:00 waited: held by an admin", "0:05:00 waited: job reservation")
    assert delay_line.endswith("from Jan 15 09:00 to Jan 15 10:00, because job 1 was given more time")


@pytest.mark.parametrize(
    ("policy", "expected_text"),
    [
        ("urgency", "Jobs go by urgency"),
        ("easy", "Jobs go by priority. It has 10: 10 for waiting."),
        ("fcfs", "Jobs go in order of arrival."),
    ],
)
async def test_checkjob_describes_the_queue_position_and_the_order(cli_harness, policy, expected_text):
    cli_harness.server.add_nodes(1)
    for user in ("bob", "bob", "alice", "alice"):
        cli_harness.server.submit(user=user, nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon(policy=policy)
    await cli_harness.harness.advance_time(600)
    await cli_harness.harness.run_iteration()
    position_line, order_line, *_ = get_section_lines(await get_explanation(cli_harness, 4), "Place in the queue")
    assert position_line == "Number 3 of 3 eligible jobs, with 2 jobs ahead of it (1 of them its owner's): 2 and 3."
    assert order_line.startswith(expected_text)


async def test_checkjob_and_diagnose_show_the_short_job_divisor(cli_harness):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit(user="bob", nodes="1:ppn=4", walltime="1h", hosts="n1:ppn=4", started=0)
    cli_harness.server.submit_jobs(40, nodes="1:ppn=4", walltime=60)
    await cli_harness.start_daemon(policy="urgency")
    report = await cli_harness.run_json_command("diagnose -p")
    (divisor,) = set(report["urgency"]["crowding"])
    assert divisor > 2
    assert report["priority"][0] == pytest.approx(report["urgency"]["urgency"][0] * 24 * 60)
    assert f"which divides its urgency by {divisor:.3g}." in await cli_harness.run_command("checkjob 2")
    assert (await cli_harness.run_command("diagnose -p")).splitlines()[5].endswith(f" {divisor:.3g}")


@pytest.mark.parametrize("policy", ["easy", "urgency", "fcfs"])
async def test_estimates_are_exact_when_jobs_use_their_full_walltime(cli_harness, policy):
    server = cli_harness.server
    server.add_nodes(2, cores=4)
    shapes = [("2:ppn=3", 2), ("2:ppn=4", 1), ("1:ppn=4", 3), ("1:ppn=2", 1), ("1:ppn=2", 2), ("2:ppn=4", 1)]
    jobs = [server.submit(nodes=nodes, walltime=hours * 600) for nodes, hours in shapes]
    jobs += server.submit_jobs(2, user="bob", nodes="1:ppn=1", walltime=300)
    jobs.append(server.submit(nodes="1:ppn=1", walltime=60, not_before=2 * HOUR))
    await cli_harness.start_daemon(policy=policy, users={"bob": {"limits": {"jobs": 1}}}, server={"poll_interval": 600})
    estimated_times = [(await cli_harness.run_json_command(f"showstart {job.id}"))["start"] for job in jobs]
    await cli_harness.harness.advance_time(2 * HOUR + 30)
    actual_times = {event["job"]: event["at"] + EPOCH for event in cli_harness.harness.find_log_events("job_started")}
    assert estimated_times == [pytest.approx(actual_times[job.id], abs=15) for job in jobs]


async def test_showstart_counts_the_jobs_ahead_and_states_the_type_of_estimate(cli_harness):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit_jobs(300, nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon()
    assert await get_start_estimate(cli_harness, 1) == (0, "started", 0)
    assert await get_start_estimate(cli_harness, 2) == (1, "reservation", 0)
    assert await get_start_estimate(cli_harness, 5) == (4, "estimate", 3)
    assert await get_start_estimate(cli_harness, 300) == (pytest.approx(299, rel=0.01), "rough", 298)
    assert (await cli_harness.run_command("showstart 5")).endswith(
        "Jobs ahead: 3\nThis is an estimate, from planning ahead with the jobs that wait now.\n"
    )


async def test_a_rough_estimate_respects_limits_and_reservations(cli_harness):
    cli_harness.server.add_nodes(8)
    cli_harness.server.submit_jobs(400, nodes="1:ppn=1", walltime="1h")
    await cli_harness.start_daemon(users={"alice": {"limits": {"jobs": 2}}})
    assert await get_start_estimate(cli_harness, 400) == (pytest.approx(199, rel=0.02), "rough", 397)
    await cli_harness.run_command("setres -s +195:00:00 -d 20:00:00 ALL")
    assert (await get_start_estimate(cli_harness, 400))[0] >= 215


async def test_showstart_estimates_a_hypothetical_job(both_families_cli_harness):
    console = both_families_cli_harness
    console.server.add_nodes(4, cores=8)
    console.server.submit_jobs(2, nodes="3:ppn=8", walltime="1h")
    await console.start_daemon()
    assert await get_start_estimate(console, "-l nodes=4:ppn=8,walltime=2:00:00") == (2, "estimate", 1)
    assert await get_start_estimate(console, "-l select=1:ncpus=8 -l walltime=0:30:00") == (0, "now", 1)
    assert len(await console.get_job_states()) == 2
    for arguments, expected_message in {
        "-l nodes=5:ppn=8": "can never start",
        "-l gres=unobtainium": "no node has unobtainium",
        "-l nodes=1,colour=red": "'colour' is not a resource",
        f"-l nodes={'+'.join(f'1:p{index}' for index in range(65))}": "at most 64 parts",
        "-l walltime=soon": "not a duration",
        "-l nodes=1 -q nowhere": "no queue 'nowhere'",
    }.items():
        assert expected_message in await console.run_failing_command(f"showstart {arguments}")


async def test_other_users_see_only_the_reason_code_when_there_is_no_estimate(cli_harness):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit(nodes="1:ppn=4", account="secret")
    await cli_harness.start_daemon(accounts={"secret": {"limits": {"cores": 2}}})
    assert "account secret" in await cli_harness.run_failing_command("showstart 1", "alice")
    assert (await cli_harness.run_failing_command("showstart 1", "bob")).endswith("for job 1: larger than a limit\n")


async def test_showbf_is_capped_by_the_users_remaining_limits(cli_harness):
    cli_harness.server.add_nodes(2)
    cli_harness.server.submit(nodes="1:ppn=2", walltime="1h")
    await cli_harness.start_daemon(users={"alice": {"limits": {"cores": 3}}})
    result = await cli_harness.invoke_command("showbf", "alice")
    assert result.lines[2:] == ["  1 proc available with no timelimit"]
    assert "limit of 3 cores for user alice" in result.stderr
    assert (await cli_harness.run_command("showbf -A", "alice")).endswith("  6 procs available with no timelimit\n")


async def test_idle_cores_are_split_by_cause_now_and_over_time(cli_harness):
    server = cli_harness.server
    for name in ("spare", "wide", "wide", "kept", "thin", "capped"):
        server.add_nodes(1, cores=4, memory="8gb", properties=[name])
    server.add_nodes(1, cores=4, state="down")
    server.submit(nodes="1:ppn=1", walltime="9h", hosts="n2:ppn=1", started=0)
    server.submit(nodes="1:ppn=1", mem="8gb", walltime="9h", hosts="n5:ppn=1", started=0)
    server.submit(user="bob", nodes="1:ppn=1", walltime="9h", hosts="n6:ppn=1", started=0)
    server.submit(nodes="2:ppn=4:wide", walltime="1h")
    server.submit(nodes="1:ppn=1:thin", mem="1gb", walltime="1h")
    server.submit(user="bob", nodes="1:ppn=2:capped", walltime="1h")
    await cli_harness.start_daemon(
        users={"bob": {"limits": {"jobs": 1}}},
        reservations={"course": {"period": "always", "hosts": ["n4"], "users": ["carol"]}},
    )
    assert await get_idle_cores(cli_harness) == {
        "no_demand": 5,
        "draining": 7,
        "reserved": 4,
        "memory": 3,
        "limits": 2,
        "down": 4,
    }
    await cli_harness.harness.advance_time(600)
    await cli_harness.run_command("canceljob 4")
    await cli_harness.harness.advance_time(600)
    await cli_harness.harness.run_iteration()
    text = await cli_harness.run_command("idle", "nobody")
    assert text.startswith("25 of 28 cores are idle.")
    assert re.search(r"^draining for a job +0 +0.0% +3.5 +12.5%$", text, re.MULTILINE)


async def test_checkjob_and_idle_report_paused_scheduling(cli_harness):
    cli_harness.server.add_nodes(1)
    await cli_harness.start_daemon()
    await cli_harness.run_command("schedctl -s")
    cli_harness.server.submit(nodes="1:ppn=3")
    await cli_harness.harness.advance_time(30)
    assert "would start now, but scheduling is paused" in await cli_harness.run_command("checkjob 1")
    assert await get_idle_cores(cli_harness) == {"paused": 3, "no_demand": 1}


async def test_queries_succeed_on_a_cluster_without_nodes(cli_harness):
    cli_harness.server.submit(procs=1, hold="u")
    await cli_harness.start_daemon()
    assert "will never start" in await cli_harness.run_command("checkjob -v 1")
    assert "no procs available" in await cli_harness.run_command("showbf")
    assert "0 of 0 cores" in await cli_harness.run_command("idle")
