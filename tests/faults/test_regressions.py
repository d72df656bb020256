"""One test for each kind of fault that the simulation has found."""

import pytest

from protocol import requests
from schedd.model.state import TOTAL

MONTH = 30 * 86400


def get_total_usage(harness):
    return sum(window[TOTAL].raw for window in harness.daemon.state.usage.values())


@pytest.mark.parametrize("array", [None, "1-2"])
async def test_a_start_that_never_arrived_is_not_charged(harness, array):
    harness.server.add_nodes(1)
    job = harness.server.submit(nodes="1:ppn=4", walltime=100, array=array)
    harness.server.inject_fault("drop", "run", times=1, carried_out=False)
    await harness.start_daemon(fairshare={"measure": "cores"})
    await harness.advance_time(50)
    assert (job.state, get_total_usage(harness)) == ("Q", 0)


@pytest.mark.parametrize("failure", ["node_refused", "bad_user"])
async def test_a_backward_clock_step_does_not_extend_a_node_backoff_or_a_deferral(torque25_harness, failure):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit(walltime=600)
    torque25_harness.server.inject_fault("error", "run", failure=failure, times=1)
    await torque25_harness.start_daemon()
    torque25_harness.server.step_clock(-MONTH)
    await torque25_harness.advance_time(61)
    assert job.state == "R"
    assert len(torque25_harness.find_log_events("timers_shortened")) == 1


async def test_charging_continues_after_a_large_backward_clock_step(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon(fairshare={"measure": "cores"})
    torque25_harness.server.step_clock(-MONTH)
    torque25_harness.server.submit(nodes="1:ppn=4", walltime=100)
    await torque25_harness.advance_time(130)
    assert get_total_usage(torque25_harness) == 400


@pytest.mark.parametrize("listing", ["status_server", "status_queue", "status_node", "status_job"])
async def test_a_status_reply_with_the_wrong_object_type_fails_the_poll(harness, listing):
    harness.server.add_nodes(1)
    harness.server.submit(walltime=600)
    await harness.start_daemon()
    previous_result = harness.daemon.last_result
    harness.server.inject_fault("wrong_listing", listing)
    await harness.advance_time(100)
    assert harness.daemon.last_result is previous_result
    assert harness.find_log_events("poll_failed")


async def test_a_slow_server_is_not_sent_starts_from_an_old_plan(torque25_harness):
    torque25_harness.server.add_nodes(2)
    *others, last = torque25_harness.server.submit_jobs(8, walltime=3600)
    torque25_harness.server.inject_fault("delay", "run", seconds=6)
    await torque25_harness.start_daemon(server={"connections": 1})
    torque25_harness.server.qhold(last)
    await torque25_harness.advance_time(42)
    assert {job.state for job in others} == {"R"}
    assert not torque25_harness.find_requests(last, requests.RunJob)


async def test_slow_comments_do_not_delay_starts(torque25_harness):
    torque25_harness.server.add_nodes(1)
    torque25_harness.server.submit_jobs(100, nodes="2", walltime=600)
    torque25_harness.server.inject_fault("delay", "modify", seconds=6)
    await torque25_harness.start_daemon()
    job = torque25_harness.server.submit(walltime=600)
    await torque25_harness.advance_time(13)
    assert job.state == "R"


async def test_the_most_urgent_job_and_the_oldest_do_not_wait_for_each_other(harness):
    harness.server.add_nodes(2)
    oldest = harness.server.submit(nodes="1:ppn=4", at=-100)
    urgent = harness.server.submit(nodes="2:ppn=4", at=-90)
    await harness.start_daemon(policy="urgency")
    assert "R" in (oldest.state, urgent.state)


async def test_a_reservation_that_has_begun_keeps_its_nodes_when_the_clock_is_set_back(openpbs_harness):
    harness = openpbs_harness
    harness.server.add_nodes(1)
    harness.server.submit_reservation(start=10, duration=100, select="1:ncpus=4")
    await harness.start_daemon()
    await harness.advance_time(20)
    harness.server.step_clock(-3600)
    job = harness.server.submit(walltime=60)
    await harness.advance_time(5)
    assert job.state == "Q"
