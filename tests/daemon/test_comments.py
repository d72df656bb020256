from protocol import requests
from tests.support.daemon_harness import EPOCH


def submit_whole_node_jobs(harness, pending_count):
    harness.server.add_nodes(1)
    return harness.server.submit_jobs(1 + pending_count, nodes="1:ppn=4", walltime=3600)


def list_modified_job_ids(harness):
    return [request.job for request in harness.server.list_requests(requests.ModifyJob)]


async def test_at_most_100_comments_are_written_per_iteration_in_priority_order(torque25_harness):
    _, *pending = submit_whole_node_jobs(torque25_harness, 150)
    await torque25_harness.start_daemon(policy="easy")
    await torque25_harness.run_iteration()
    assert [event["comments"] for event in torque25_harness.find_log_events("iteration_done")] == [100, 50]
    assert set(list_modified_job_ids(torque25_harness)[:100]) == {job.id for job in pending[:100]}
    assert all(job.comment for job in pending)


async def test_a_comment_is_written_once_even_across_a_restart(harness):
    _, *pending = submit_whole_node_jobs(harness, 3)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(120)
    await harness.stop_daemon()
    await harness.start_daemon()
    assert sorted(list_modified_job_ids(harness)) == [job.id for job in pending]


async def test_a_comment_that_another_program_overwrote_is_repaired_every_time(harness):
    _, job = submit_whole_node_jobs(harness, 1)
    await harness.start_daemon(policy="easy")
    expected_comment = job.comment
    for _ in range(5):
        await harness.run_iteration()
        harness.server.qalter(job, attributes={"comment": "Not Running: Strict fifo order"})
        assert job.comment != expected_comment
        await harness.run_iteration()
        assert job.comment == expected_comment


async def test_a_refused_comment_is_abandoned_and_later_ones_are_written(torque25_harness):
    harness = torque25_harness
    _, *pending = submit_whole_node_jobs(harness, 101)
    harness.server.inject_fault("error", "modify", failure="invalid_request", times=300)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(600)
    assert list_modified_job_ids(harness).count(pending[0].id) == 3
    assert [bool(job.comment) for job in pending] == [False] * 100 + [True]
    assert len(harness.find_log_events("comments_abandoned")) == 1


async def test_comments_are_retried_after_server_failures(torque25_harness):
    _, job = submit_whole_node_jobs(torque25_harness, 1)
    torque25_harness.server.inject_fault("error", "modify", failure="system", duration=300)
    await torque25_harness.start_daemon(policy="easy")
    await torque25_harness.advance_time(340)
    assert job.comment
    assert len(torque25_harness.find_log_events("requests_failing")) == 1


async def test_the_pending_reason_is_cleared_when_a_job_starts(harness):
    running, job = submit_whole_node_jobs(harness, 1)
    await harness.start_daemon(policy="easy")
    reason = job.comment
    harness.server.finish_job(running)
    await harness.advance_time(10)
    assert job.state == "R"
    assert reason
    assert job.comment != reason


async def test_the_estimated_start_time_is_set_and_cleared_with_the_job_reservation(openpbs_harness):
    harness = openpbs_harness
    _, reserved, next_job = submit_whole_node_jobs(harness, 2)
    await harness.start_daemon(policy="easy")
    assert reserved.attributes["estimated.start_time"] == str(EPOCH + 3600)
    assert "estimated.start_time" not in next_job.attributes
    harness.server.qhold(reserved)
    await harness.run_iteration()
    assert reserved.attributes.get("estimated.start_time", "0") == "0"
    assert next_job.attributes["estimated.start_time"] == str(EPOCH + 3600)
