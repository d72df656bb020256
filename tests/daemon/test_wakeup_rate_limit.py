"""Anyone can connect to the wake-up port, so the polls that this causes are rate-limited."""

import pytest
import trio

from protocol import Trigger, encode_wakeup, requests


async def send_wakeups(harness):
    while True:
        async with await harness.server.connect_scheduler() as stream:
            await stream.send_all(encode_wakeup(Trigger.TIMER))
        await trio.sleep(0.05)


@pytest.mark.parametrize(("poll_seconds", "max_poll_count"), [(0, 75), (2, 8)])
async def test_a_flood_of_wakeups_causes_a_bounded_number_of_polls(
    torque25_harness, nursery, poll_seconds, max_poll_count
):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    torque25_harness.server.inject_fault("delay", "status_node", seconds=poll_seconds)
    nursery.start_soon(send_wakeups, torque25_harness)
    await torque25_harness.advance_time(60)
    assert 3 < len(torque25_harness.server.list_requests(requests.StatusNode)) <= max_poll_count


async def test_a_job_starts_within_a_second_during_a_flood(torque25_harness, nursery):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    nursery.start_soon(send_wakeups, torque25_harness)
    await torque25_harness.advance_time(30.3)
    job = torque25_harness.server.submit(walltime=600)
    await torque25_harness.advance_time(1)
    assert job.state == "R"


async def test_wakeups_that_report_changes_are_never_delayed(torque_harness):
    torque_harness.server.add_nodes(10, cores=8)
    await torque_harness.start_daemon()
    for _ in range(80):
        job = torque_harness.server.submit(walltime=600)
        await torque_harness.advance_time(0.01)
        assert job.state == "R"


async def test_gather_time_does_not_delay_an_iteration_beyond_poll_interval(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon(server={"gather_time": 600, "poll_interval": 30})
    job = torque25_harness.server.submit(walltime=600)
    await torque25_harness.advance_time(30)
    assert job.state == "R"
