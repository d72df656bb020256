"""Job, queue and server attributes that the server stores and only the scheduler enforces."""

import pytest

from schedd.model.reasons import ReasonCode
from tests.support.daemon_harness import EPOCH


async def test_a_job_starts_at_its_start_time_and_no_sooner(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=600, not_before=100)
    await harness.start_daemon()
    assert harness.get_pending_reason(job).code is ReasonCode.START_TIME
    await harness.advance_time(101)
    assert job.start_time == pytest.approx(EPOCH + 100, abs=1)


async def test_a_stopped_queue_runs_nothing_until_it_is_started(harness):
    harness.server.add_nodes(1)
    harness.server.set_queue("batch", started=False)
    job = harness.server.submit(walltime=600)
    await harness.start_daemon()
    assert harness.get_pending_reason(job).code is ReasonCode.QUEUE_STOPPED
    harness.server.set_queue("batch", started=True)
    await harness.advance_time(30)
    assert job.state == "R"


@pytest.mark.parametrize(("limit", "expected_users"), [("max_running", ["a", "a"]), ("max_user_run", ["a", "a", "b"])])
async def test_the_servers_run_limits_are_enforced(harness, limit, expected_users):
    harness.server.add_nodes(2)
    harness.server.set_server({limit: 2})
    for user in "aaab":
        harness.server.submit(user=user, walltime=600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(60)
    assert [job.user for job in harness.server.list_jobs("R")] == expected_users


@pytest.mark.parametrize("setting", [{"resources_default.neednodes": "big"}, {"acl_hosts": "big1"}])
async def test_a_queue_restricts_its_jobs_to_its_nodes(torque_harness, setting):
    torque_harness.server.add_nodes(2)
    torque_harness.server.add_nodes(1, "big", properties=["big"])
    torque_harness.server.set_queue("batch", setting)
    jobs = torque_harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await torque_harness.start_daemon()
    assert [job.placement for job in jobs] == [{"big1": 4}, {}]


async def test_an_offline_node_gets_no_job(harness):
    harness.server.add_nodes(2)
    harness.server.set_node("n1", state="offline")
    jobs = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await harness.start_daemon()
    assert [job.placement for job in jobs] == [{"n2": 4}, {}]


async def test_a_job_with_no_walltime_does_not_overlap_a_reservation(harness):
    harness.server.add_nodes(1)
    unlimited, short = harness.server.submit(), harness.server.submit(walltime=600)
    await harness.start_daemon(reservations={"night": {"start": "22:00:00", "end": "23:00:00"}})
    assert (unlimited.state, short.state) == ("Q", "R")


@pytest.mark.parametrize("policy", ["urgency", "easy"])
async def test_a_job_with_no_walltime_is_not_starved_by_a_stream_of_small_ones(torque25_harness, policy):
    server = torque25_harness.server
    server.add_nodes(1)
    server.set_server(scheduler_iteration=86400)
    server.submit(walltime="9h", hosts="n1")
    unlimited = server.submit(nodes="1:ppn=4")
    await torque25_harness.start_daemon(policy=policy, server={"poll_interval": "1d"})
    for _ in range(14):
        server.submit(walltime="9h")
        await torque25_harness.advance_time(6 * 3600)
    assert unlimited.state == "R"


async def test_an_unsupported_request_stays_pending_with_a_reason(torque_harness):
    torque_harness.server.add_nodes(1)
    unsupported, supported = torque_harness.server.submit(nodes="1:mics=2"), torque_harness.server.submit()
    await torque_harness.start_daemon()
    assert (unsupported.state, supported.state) == ("Q", "R")
    assert "mics" in unsupported.comment
