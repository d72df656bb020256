"""Fractional and unlimited settings are shown as configured."""

import pytest

FAIRSHARE = {"measure": "cores"}
SMALL_TARGET = {"fairshare": FAIRSHARE, "users": {"alice": {"fairshare_target": 0.004}}}
UNLIMITED_WALLTIME = {"users": {"alice": {"job_limits": {"walltime": "unlimited"}}}}
CASES = [
    ({"fairshare": {"decay": 0.996}}, "showconfig FSDECAY", " 0.996\n"),
    ({"fairshare": {"decay": 0.996}}, "diagnose -f", "Decay Rate: 0.996\n"),
    ({"fairshare": {"window": "365d"}}, "diagnose -f", "Interval Length: 365:00:00:00 "),
    (SMALL_TARGET, "diagnose -f", " 0.004 "),
    (SMALL_TARGET, "diagnose -u", " 0.004 "),
    (SMALL_TARGET, "showstats -u", " 0.004 "),
    ({"priority": {"queue_time": {"weight": 1234567}}}, "diagnose -p", "(1234567)"),
    ({"users": {"alice": {"priority": 0.04}}}, "diagnose -p", "( 0.04)"),
    ({"nodes": {"n1": {"speed": 1.125}}}, "checknode n1", "Speed:      1.125 "),
    ({"nodes": {"n1": {"speed": 1.125}}}, "diagnose -n", " 1.125 "),
    ({"qos": {"big": {"expansion_target": 1.125}}}, "diagnose -Q", " 1.125 "),
    ({"qos": {"big": {"queue_time_target": "unlimited"}}}, "diagnose -Q", " unlimited "),
    ({"qos": {"big": {"override_limits": {"jobs": -1}}}}, "diagnose -Q", "OMAXJOB=unlimited"),
    ({"qos": {"big": {"override_idle_limits": {"jobs": 3}}}}, "diagnose -Q", "OMAXIJOB=3"),
    ({"users": {"alice": {"limits": {"jobs": {"soft": 2, "hard": -1}}}}}, "diagnose -u", "MAXJOB=2,unlimited"),
    ({"queues": {"batch": {"user_limits": {"jobs": {"soft": 2, "hard": 4}}}}}, "diagnose -c", "MAXJOBPERUSER=2,4"),
    (UNLIMITED_WALLTIME, "diagnose -u", "MAX.WC=unlimited"),
    (UNLIMITED_WALLTIME, "showconfig alice.job_limits.walltime", " unlimited\n"),
    ({"reservations": {"short": {"max_time": "200d"}}}, "diagnose -r", "DURATION<=200:00:00:00"),
    ({"reservations": {"short": {"max_cores": "unlimited"}}}, "diagnose -r", "PROC<=unlimited"),
]


async def start_full_cluster(console, **settings):
    """Start with job 1 running on the only node and job 2 pending, both of user alice."""
    console.server.add_nodes(1, cores=4)
    console.server.submit(nodes="1:ppn=4", walltime="2h", hosts="n1:ppn=4", started=0)
    pending_job = console.server.submit(nodes="1:ppn=4", walltime="1h")
    await console.start_daemon(**settings)
    await console.harness.advance_time(90)
    return pending_job


@pytest.mark.parametrize(("settings", "command_line", "expected_text"), CASES)
async def test_a_setting_is_shown_as_configured(cli_harness, settings, command_line, expected_text):
    await start_full_cluster(cli_harness, **settings)
    assert expected_text in await cli_harness.run_command(command_line)


async def test_a_fractional_percent_cap_is_shown_in_comments_and_commands(cli_harness):
    target = {"value": 0.5, "kind": "percent_cap"}
    job = await start_full_cluster(cli_harness, fairshare=FAIRSHARE, users={"alice": {"fairshare_target": target}})
    expected_text = "limit of 0.5 percent of recent usage for user alice"
    assert expected_text in job.comment
    for command_line in ("checkjob 2", "showq -b", "diagnose -q"):
        assert expected_text in await cli_harness.run_command(command_line)
    assert (await cli_harness.run_json_command("checkjob 2"))["explanation"]["blockers"][0]["reason"]["value"] == 0.5


async def test_usage_below_one_percent_is_not_rounded(cli_harness):
    server = cli_harness.server
    server.add_nodes(1, cores=400)
    server.submit(user="alice", nodes="1:ppn=3", walltime="2h", hosts="n1:ppn=3", started=0)
    server.submit(user="bob", nodes="1:ppn=397", walltime="2h", hosts="n1:ppn=397", started=0)
    server.submit(user="alice", nodes="1:ppn=1", walltime="1h")
    target = {"value": 0.5, "kind": "percent_cap"}
    await cli_harness.start_daemon(fairshare=FAIRSHARE, users={"alice": {"fairshare_target": target}})
    await cli_harness.harness.advance_time(90)
    assert "user alice: 0.75 percent of recent usage in use" in await cli_harness.run_command("checkjob 3")


async def test_checkjob_mentions_no_protection_if_protect_after_is_unlimited(cli_harness):
    await start_full_cluster(cli_harness, policy="urgency", urgency={"protect_after": "unlimited"})
    report = await cli_harness.run_command("checkjob 2")
    assert "Jobs go by urgency" in report and "nothing may delay it" not in report


async def test_a_reservation_accepts_the_largest_valid_task_memory(cli_harness):
    reservation = {"period": "always", "task_memory_mb": 1 << 60}
    await start_full_cluster(cli_harness, reservations={"large": reservation})
    assert "large.0.0" in await cli_harness.run_command("showres")
