"""Admin actions, through their commands, on the real daemon."""

import pytest

from tests.support.daemon_harness import EPOCH

HOUR = 3600


@pytest.fixture
async def full_cluster(cli_harness):
    """Job 1 fills the only node for an hour, and jobs 2 to 12 are pending."""
    cli_harness.server.add_nodes(1, cores=4)
    cli_harness.server.submit_jobs(12, user="alice", nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon(
        access={"operators": ["olga"]}, users={"alice": {"qos": ["high"]}}, qos={"high": {"priority": 100}, "gold": {}}
    )
    return cli_harness


async def list_held_jobs(console):
    return [job for job, state in (await console.get_job_states()).items() if state == "BatchHold"]


async def get_first_eligible_job(console):
    return (await console.run_json_command("showq"))["idle"][0]["id"]


async def test_a_held_job_is_skipped_until_it_is_released(full_cluster):
    assert await full_cluster.run_command("sethold -b 2") == "job holds adjusted\n"
    await full_cluster.harness.advance_time(HOUR + 60)
    assert (full_cluster.server.get_job(2).state, full_cluster.server.get_job(3).state) == ("Q", "R")
    await full_cluster.run_command("releasehold -a 2")
    await full_cluster.run_command("canceljob 3 4 5 6 7 8 9 10 11 12")
    await full_cluster.harness.advance_time(60)
    assert full_cluster.server.get_job(2).state == "R"


@pytest.mark.parametrize(
    ("arguments", "expected_jobs"),
    [("2", ["2"]), ("2.head", ["2"]), ("'1.'", ["10", "11", "12"]), ("'^(2|3)$'", ["2", "3"]), ("4 5", ["4", "5"])],
)
async def test_a_job_argument_never_matches_part_of_an_id(full_cluster, arguments, expected_jobs):
    await full_cluster.run_command(f"sethold {arguments}")
    assert await list_held_jobs(full_cluster) == expected_jobs


@pytest.mark.parametrize("arguments", ["1", "0", "'1[01]'", "'('", "2 99", "'^0'"])
async def test_an_invalid_job_selection_holds_no_job(full_cluster, arguments):
    await full_cluster.run_failing_command(f"sethold {arguments}")
    assert await list_held_jobs(full_cluster) == []


async def test_holds_can_be_released_in_bulk(full_cluster):
    await full_cluster.run_command("sethold ALL")
    assert len(await list_held_jobs(full_cluster)) == 11
    assert "11 jobs released" in await full_cluster.run_command("releasehold ALL")
    assert full_cluster.harness.daemon.state.job_overrides == {}


async def test_releasehold_suggests_qrls_for_a_server_hold(full_cluster):
    full_cluster.server.qhold(full_cluster.server.get_job(2))
    await full_cluster.harness.run_iteration()
    assert "qrls" in await full_cluster.run_failing_command("releasehold 2")


async def test_releasehold_ends_a_deferral(cli_harness):
    cli_harness.server.add_nodes(4)
    job = cli_harness.server.submit(nodes="1", walltime="1h", refused=True)
    await cli_harness.start_daemon(deferral={"count": 0})
    await cli_harness.harness.advance_time(300)
    assert job.holds == "o"
    assert await cli_harness.get_job_states() == {"1": "Deferred"}
    job.refused = False
    await cli_harness.run_command("releasehold 1")
    assert (await cli_harness.get_job_states())["1"] not in ("Deferred", "Hold")
    assert not job.holds


async def test_an_action_shows_in_the_next_query_even_while_the_server_hangs(full_cluster):
    await full_cluster.run_command("showq")
    full_cluster.server.inject_fault("silence", "status")
    await full_cluster.harness.run_iteration()
    await full_cluster.run_command("sethold 2")
    await full_cluster.run_command("setspri 5 7")
    await full_cluster.run_command("setres -n later -s +5:00:00 -d 60 ALL")
    await full_cluster.run_command("canceljob 3")
    states = await full_cluster.get_job_states()
    assert (states["2"], "3" in states, await get_first_eligible_job(full_cluster)) == ("BatchHold", False, "7")
    assert "later.0" in await full_cluster.run_command("showres")


async def test_each_action_is_logged_with_its_user(full_cluster):
    await full_cluster.run_command("sethold '1.'", user="olga")
    await full_cluster.run_failing_command("setspri 5 2", user="alice")
    (event,) = full_cluster.harness.find_log_events("admin_action")
    assert (event["action"], event["user"], event["jobs"]) == ("sethold", "olga", ["10", "11", "12"])
    assert full_cluster.harness.find_log_events("admin_refused", action="setspri", user="alice")


async def test_an_ordinary_user_cannot_raise_their_jobs_priority(full_cluster):
    assert "not authorized" in await full_cluster.run_failing_command("setspri 1000 9", user="alice")
    assert "not authorized" in await full_cluster.run_failing_command("setspri -r 1000 9", user="alice")
    assert await get_first_eligible_job(full_cluster) == "2"


async def test_setspri_reorders_and_clears(full_cluster):
    assert await full_cluster.run_command("setspri 1 9") == "job system priority adjusted\n"
    assert await get_first_eligible_job(full_cluster) == "9"
    await full_cluster.run_command("setspri 0 9")
    await full_cluster.run_command("setspri -r -50 2")
    assert await get_first_eligible_job(full_cluster) == "3"
    assert "1 to 1000" in await full_cluster.run_failing_command("setspri 1001 2")


async def test_setqos_requires_the_owner_to_have_access_regardless_of_the_caller(full_cluster):
    await full_cluster.run_command("setqos high 9", user="alice")
    assert await get_first_eligible_job(full_cluster) == "9"
    assert "no access" in await full_cluster.run_failing_command("setqos gold 8")
    assert "not authorized" in await full_cluster.run_failing_command("setqos high 8", user="bob")


async def test_canceljob_cancels_the_valid_jobs_and_reports_the_others(full_cluster):
    result = await full_cluster.invoke_command("canceljob 2 99 '1.*' 3", user="alice")
    assert (result.exit_code, result.lines) == (1, ["job '2' cancelled", "job '3' cancelled"])
    assert "cannot locate job '99'" in result.stderr
    assert "not authorized" in await full_cluster.run_failing_command("canceljob 4", user="bob")
    assert [job.state for job in map(full_cluster.server.get_job, (2, 3, 4, 10))] == ["C", "C", "Q", "Q"]


async def test_a_job_argument_can_be_an_array_or_a_subjob(both_families_cli_harness):
    console = both_families_cli_harness
    console.server.add_nodes(1, cores=1)
    array = console.server.submit(array="1-4", walltime="1h")
    await console.start_daemon(server={"poll_interval": HOUR})
    assert await console.run_command("canceljob '1[3]'") == "job '1[3]' cancelled\n"
    assert "State: Idle" in await console.run_command("checkjob '1[4]'")
    await console.run_command("sethold '1[]'")
    await console.harness.advance_time(2 * HOUR)
    assert [subjob.start_count for subjob in array.subjobs] == [1, 0, 0, 0]


async def test_runjob_bypasses_the_queue_but_ignores_limits_only_when_forced(cli_harness):
    cli_harness.server.add_nodes(3, cores=4)
    cli_harness.server.submit_jobs(3, user="alice", nodes="1:ppn=2", walltime="1h")
    await cli_harness.start_daemon(users={"alice": {"limits": {"jobs": 1}}})
    assert "limit" in await cli_harness.run_failing_command("runjob 3")
    assert await cli_harness.run_command("runjob -f -n n2 3") == "job '3' started on 2 procs\n"
    assert cli_harness.server.get_job(3).placement == {"n2": 2}
    assert (await cli_harness.get_job_states())["3"] in ("Starting", "Running")
    assert "not waiting" in await cli_harness.run_failing_command("runjob 3")
    await cli_harness.run_command("setres ALL")
    await cli_harness.run_failing_command("runjob -f 2")
    await cli_harness.run_command("runjob -x 2")


async def test_runjob_never_takes_cores_that_are_in_use(full_cluster):
    await full_cluster.run_failing_command("runjob -x 2")
    assert full_cluster.server.get_job(2).state == "Q"


async def test_a_refused_runjob_does_not_report_constraints_that_it_ignores(cli_harness):
    cli_harness.server.add_nodes(2, cores=4)
    cli_harness.server.submit(user="alice", nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon(users={"alice": {"limits": {"jobs": 1}}})
    cli_harness.server.submit(user="alice", nodes="2:ppn=4", walltime="1h")
    cli_harness.server.submit(user="alice", nodes="1:ppn=4", walltime="1h")
    await cli_harness.harness.advance_time(60)
    (busy_node,) = cli_harness.server.get_job(1).placement
    assert "limit of 1 job" in await cli_harness.run_failing_command("runjob 2")
    assert "are not free, or are reserved\n" in await cli_harness.run_failing_command("runjob -f 2")
    assert "are not free on the nodes named\n" in await cli_harness.run_failing_command(f"runjob -x -n {busy_node} 3")
    await cli_harness.run_command("sethold 2")
    assert "hold" not in await cli_harness.run_failing_command("runjob 2")


@pytest.mark.parametrize("keep_reservations", [False, True])
async def test_runjob_uses_only_the_named_nodes_even_with_a_job_reservation(cli_harness, keep_reservations):
    cli_harness.server.add_nodes(3, cores=4)
    cli_harness.server.submit_jobs(3, nodes="1:ppn=4", walltime="1h")
    await cli_harness.start_daemon(policy="easy", scheduling={"keep_reservations": keep_reservations})
    pending_job = cli_harness.server.submit(nodes="1:ppn=4", walltime="1h")
    await cli_harness.harness.advance_time(60)
    await cli_harness.run_command("schedctl -s")
    (busy_node,), (freed_node,) = cli_harness.server.get_job(1).placement, cli_harness.server.get_job(3).placement
    await cli_harness.run_command("canceljob 2 3")
    await cli_harness.harness.advance_time(60)
    assert "on the nodes named" in await cli_harness.run_failing_command(f"runjob -n {busy_node} 4")
    assert pending_job.state == "Q"
    await cli_harness.run_command(f"runjob -n {freed_node} 4")
    assert pending_job.placement == {freed_node: 4}


async def test_schedctl_pauses_and_resumes(full_cluster):
    await full_cluster.run_command("schedctl -s")
    assert "paused" in (await full_cluster.invoke_command("showq")).stderr
    await full_cluster.harness.advance_time(HOUR + 60)
    assert full_cluster.server.list_jobs("R") == []
    assert (await full_cluster.get_job_states())["2"] == "Idle"
    await full_cluster.run_command("schedctl -r")
    await full_cluster.harness.advance_time(1)
    assert full_cluster.server.get_job(2).state == "R"
    assert "not authorized" in await full_cluster.run_failing_command("schedctl -s", user="olga")
    assert "file" in await full_cluster.run_failing_command("schedctl -m FSDEPTH 3")


@pytest.fixture
async def empty_cluster(cli_harness):
    cli_harness.server.add_nodes(12, cores=4)
    await cli_harness.start_daemon()
    return cli_harness


async def test_a_reservation_admits_only_the_named_users_until_it_is_released(empty_cluster):
    text = await empty_cluster.run_command("setres -u alice:bob ALL")
    assert text.startswith("reservation created\n\nreservation 'alice.0' created on 12 nodes (48 tasks)\nn1:1\n")
    admitted_job, excluded_job = (empty_cluster.server.submit(user=user, walltime="1h") for user in ("bob", "carol"))
    await empty_cluster.harness.advance_time(1)
    assert (admitted_job.state, excluded_job.state) == ("R", "Q")
    assert "alice.0" in await empty_cluster.run_command("showres", user="bob")
    assert "alice.0" in await empty_cluster.run_command("showres", user="carol"), "it delays her job"
    assert "alice.0" not in await empty_cluster.run_command("showres", user="dave")
    assert await empty_cluster.run_command("releaseres alice.0") == "released User reservation 'alice.0'\n"
    await empty_cluster.harness.advance_time(1)
    assert excluded_job.state == "R"


@pytest.mark.parametrize(
    ("arguments", "expected_nodes", "expected_cores"),
    [
        ("n1", ["n1"], 4),
        ("'n1[01]',n2", ["n2", "n10", "n11"], 12),
        ("'n1{2,3}' n3", ["n3", "n11"], 8),
        ("TASKS==2", ["n11", "n12"], 8),
        ("-r PROCS=3 TASKS==2", ["n11", "n12"], 6),
        ("-r 'PROCS=1;MEM=512' n4", ["n4"], 1),
    ],
)
async def test_setres_reserves_exactly_the_requested_nodes(empty_cluster, arguments, expected_nodes, expected_cores):
    response = await empty_cluster.run_json_command(f"setres {arguments}")
    assert (list(response["nodes"]), response["cores"]) == (expected_nodes, expected_cores)


@pytest.mark.parametrize(
    ("arguments", "start_hours", "end_hours"),
    [
        ("-s 14:30 -d 1:00:00", 6.5, 7.5),
        ("-s 8_01/16 -e 24:00_1/16/27", 24, 40),
        ("-s +1:00:00 -e +1:00:00:00", 1, 24),
        ("-s 2027-01-15T12:00+01:00 -d 3600", 3, 4),
        ("-s 7:00 -e 9:00", 0, 1),
    ],
)
async def test_setres_parses_mauis_time_formats(empty_cluster, arguments, start_hours, end_hours):
    response = await empty_cluster.run_json_command(f"setres {arguments} ALL")
    assert (response["start"], response["end"]) == (EPOCH + start_hours * HOUR, EPOCH + end_hours * HOUR)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("n1,n99", "n99"),
        ("'n['", "regular expression"),
        ("TASKS==13", "only 12 of 13"),
        ("-f ib ALL", "features"),
        ("-s 25:00 ALL", "not a time"),
        ("-s 8:00_02/30 ALL", "not a time"),
        ("-s 5:00 -d 60 ALL", "over already"),
        ("-s 12:00 -e 11:00 ALL", "before it starts"),
        ("-d soon ALL", "not a duration"),
        ("-r CPUS=2 ALL", "PROCS=2"),
        ("-x SOMEFLAG ALL", "SOMEFLAG"),
        ("-n 'a b' ALL", "name"),
    ],
)
async def test_setres_reports_an_invalid_argument_and_reserves_nothing(empty_cluster, arguments, expected_message):
    assert expected_message in await empty_cluster.run_failing_command(f"setres {arguments}")
    assert empty_cluster.harness.daemon.state.reservations == {}


async def test_reservations_by_task_count_avoid_each_other_and_running_jobs(empty_cluster):
    empty_cluster.server.submit(nodes="1:ppn=4", walltime="1h", hosts="n12:ppn=4", started=0)
    await empty_cluster.harness.run_iteration()
    first, second = [await empty_cluster.run_json_command("setres TASKS==1") for _ in range(2)]
    assert [(response["reservation"], *response["nodes"]) for response in (first, second)] == [
        ("SYSTEM.0", "n11"),
        ("SYSTEM.1", "n10"),
    ]
    assert "give the whole id" in await empty_cluster.run_failing_command("releaseres SYSTEM")
    assert "may still be running by then: 1" in (await empty_cluster.invoke_command("setres n12")).stderr
