"""Job reservations, standing reservations, usage and wait times through the daemon, on TORQUE and OpenPBS."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from schedd.model.reasons import ReasonCode
from tests.support.builders import HOUR
from tests.support.daemon_harness import EPOCH
from tests.support.policy_cases import DAY, merge_settings

BERLIN = ZoneInfo("Europe/Berlin")


async def start_daemon(harness, *settings):
    await harness.start_daemon(**merge_settings('policy = "easy"', *settings))


def format_local_time(timestamp):
    return datetime.fromtimestamp(timestamp, BERLIN).strftime("%a %H:%M %Z")


async def test_a_persistent_job_reservation_survives_a_restart_and_advances_when_nodes_are_freed_early(harness):
    harness.server.add_nodes(1)
    harness.server.submit(nodes="1:ppn=2", hosts="n1:ppn=2", walltime=1000, runtime=300)
    wide = harness.server.submit(nodes="1:ppn=4", walltime=1000)
    await start_daemon(harness, "scheduling.keep_reservations = true; users.bob.priority = 1000")
    await harness.kill_daemon()
    competitor = harness.server.submit(user="bob", nodes="1:ppn=2", walltime=1001)
    await harness.start_daemon()
    assert harness.get_pending_reason(wide)[::2] == (ReasonCode.JOB_RESERVATION, EPOCH + 1000)
    await harness.advance_time(301)
    assert (wide.start_time, competitor.state) == (pytest.approx(EPOCH + 300, abs=1), "Q")


async def test_a_held_job_loses_its_persistent_reservation(harness):
    harness.server.add_nodes(1)
    harness.server.submit(nodes="1:ppn=2", hosts="n1:ppn=2", walltime=1000)
    wide, long = harness.server.submit(nodes="1:ppn=4", walltime=1000), harness.server.submit(walltime="1d")
    await start_daemon(harness, "scheduling.keep_reservations = true")
    assert long.state == "Q"
    harness.server.qhold(wide)
    await harness.advance_time(30)
    assert (long.state, harness.daemon.state.job_reservations) == ("R", {})


@pytest.mark.parametrize(
    ("evening", "hours", "morning"),
    [
        ("2027-01-16", 8, "Sun 06:00 CET"),
        ("2027-03-27", 7, "Sun 06:00 CEST"),
        ("2027-10-30", 9, "Sun 06:00 CET"),
    ],
)
async def test_a_nightly_reservation_ends_by_the_local_clock(harness, evening, hours, morning):
    evening_time = datetime.fromisoformat(f"{evening}T22:00").replace(tzinfo=BERLIN).timestamp()
    harness.server.step_clock(evening_time - HOUR - EPOCH)
    harness.server.add_nodes(2)
    other_job = harness.server.submit(walltime="2h")
    reserved_job = harness.server.submit(user="owl", walltime=hours * HOUR - 60)
    await start_daemon(
        harness,
        'timezone = "Europe/Berlin"; server.poll_interval = "1h"',
        'reservations.night = {days = ["sat"], start = "22h", end = "6h", users = ["owl"], confines = true}',
    )
    await harness.advance_time((hours + 1) * HOUR + 60)
    assert (int(reserved_job.start_time), format_local_time(other_job.start_time)) == (evening_time, morning)


def get_charged_usage(harness, key):
    """Return the core-seconds charged to `key`, by the start minute of each window."""
    windows = harness.daemon.state.usage.items()
    return {(start - EPOCH) // 60: window[key].charged for start, window in windows if key in window}


FAIRSHARE = 'fairshare = {measure = "cores", window = "10m", depth = 3}; server.poll_interval = 170'


@pytest.mark.parametrize("downtime", [0, 700])
async def test_usage_is_charged_once_to_its_windows_across_a_restart(harness, downtime):
    harness.server.add_nodes(1)
    if not harness.server.dialect.framed:
        harness.server.set_server(keep_completed=900)
    harness.server.submit(nodes="1:ppn=3", walltime=1500)
    await start_daemon(harness, FAIRSHARE)
    await harness.advance_time(400)
    await harness.kill_daemon()
    await harness.advance_time(downtime)
    await harness.start_daemon()
    await harness.advance_time(1300 - downtime)
    assert (
        get_charged_usage(harness, "user:alice") == get_charged_usage(harness, "total") == {0: 1800, 10: 1800, 20: 900}
    )
    await harness.advance_time(400)
    assert get_charged_usage(harness, "user:alice") == {10: 1800, 20: 900}


async def test_a_job_that_the_server_purges_on_exit_is_charged_until_its_end(harness):
    harness.server.add_nodes(1)
    harness.server.submit(nodes="1:ppn=2", walltime=1000, runtime=150)
    await start_daemon(harness, FAIRSHARE)
    await harness.advance_time(400)
    assert get_charged_usage(harness, "user:alice") == {0: 300}


async def test_a_suspended_job_is_not_charged(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=1000, hosts="n1")
    await start_daemon(harness, FAIRSHARE, "server.poll_interval = 10")
    harness.server.call_later(100, lambda: harness.server.suspend_job(job))
    await harness.advance_time(200)
    assert get_charged_usage(harness, "user:alice") == {0: pytest.approx(100, abs=10)}


async def test_fairshare_alternates_between_two_users(harness):
    harness.server.add_nodes(1, cores=1)
    for user in ("alice", "bob"):
        harness.server.submit_jobs(3, user=user, walltime=100)
    await start_daemon(harness, FAIRSHARE, "server.poll_interval = 50")
    await harness.advance_time(510)
    assert [event["user"] for event in harness.find_log_events("job_started")] == ["alice", "bob"] * 3


@pytest.mark.parametrize(
    ("counts", "order"), [("while_eligible", "alice alice bob alice"), ("always", "alice alice alice bob")]
)
async def test_jobs_over_an_idle_limit_accrue_no_wait_time_across_a_restart(harness, counts, order):
    harness.server.add_nodes(1, cores=1)
    harness.server.submit_jobs(3, walltime=200)
    await start_daemon(harness, f'users.DEFAULT.idle_limits.jobs = 1; scheduling.wait_counts = "{counts}"')
    await harness.advance_time(100)
    assert harness.get_pending_reason(harness.server.list_jobs("Q")[-1])[:3] == (
        ReasonCode.LIMIT,
        "waiting jobs of user alice",
        1,
    )
    harness.server.submit(user="bob", walltime=200)
    await harness.advance_time()
    await harness.kill_daemon()
    await harness.start_daemon()
    await harness.advance_time(520)
    assert " ".join(event["user"] for event in harness.find_log_events("job_started")) == order


async def test_an_idle_limit_does_not_slow_the_filling_of_an_empty_cluster(harness):
    harness.server.add_nodes(2)
    jobs = harness.server.submit_jobs(8, walltime=DAY)
    await start_daemon(harness, "users.DEFAULT.idle_limits.jobs = 2")
    await harness.advance_time(10)
    assert {job.state for job in jobs} == {"R"}


async def test_a_stopped_queue_pauses_the_wait_time_of_its_jobs(harness):
    harness.server.add_nodes(1, cores=1)
    harness.server.submit(walltime=DAY, hosts="n1")
    job = harness.server.submit(walltime=100, at=-HOUR)
    await start_daemon(harness, "server.poll_interval = 300")
    harness.server.set_queue("batch", started="False")
    await harness.run_iteration()
    await harness.advance_time(599)
    harness.server.set_queue("batch", started="True")
    await harness.run_iteration()
    plan = harness.daemon.last_result.plan
    assert plan.now - plan.wait_start_times[plan.snapshot.find_pending_row(job.id)] == HOUR


@pytest.mark.parametrize("counts", ["while_eligible", "since_limit", "since_blocked"])
async def test_a_job_blocked_for_negative_priority_accrues_wait_time_until_it_is_eligible(torque25_harness, counts):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit()
    await start_daemon(
        torque25_harness,
        f'users.alice.priority = -5; priority.negative = "block"; scheduling.wait_counts = "{counts}"',
    )
    await torque25_harness.advance_time(200)
    assert torque25_harness.get_pending_reason(job).code is ReasonCode.NEGATIVE_PRIORITY
    await torque25_harness.advance_time(110)
    assert job.state == "R"


async def test_each_backfilled_job_increments_the_bypass_count_of_jobs_ahead(harness):
    harness.server.add_nodes(1)
    harness.server.submit(walltime=DAY, hosts="n1")
    wide = harness.server.submit(nodes="1:ppn=4", walltime=100)
    harness.server.submit_jobs(5, walltime=20)
    await start_daemon(harness, "priority = {queue_time.weight = 0, bypass.weight = 1}")
    await harness.advance_time(60)
    plan = harness.daemon.last_result.plan
    assert plan.priority[plan.snapshot.find_pending_row(wide.id)] == 5
