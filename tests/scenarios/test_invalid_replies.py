"""A server whose replies are invalid, late or missing."""

import pytest

from protocol import requests
from tests.support.daemon_harness import EPOCH


def is_start(entry):
    return isinstance(entry.request, requests.RunJob)


async def test_an_unexpected_node_status_reply_costs_one_connection_and_one_iteration(harness):
    harness.server.add_nodes(1)
    await harness.start_daemon(policy="easy")
    harness.server.connect_scheduler = None  # TORQUE 2 counts its own wake-ups as connections.
    connection_count = harness.server.accepted_connection_count
    harness.server.inject_fault("error", "status_node", failure="unknown_job", times=1)
    job = harness.server.submit(walltime=600)
    if not harness.server.dialect.framed:
        harness.daemon.request_iteration()
    await harness.advance_time()
    assert job.state == "Q"
    await harness.advance_time(1)
    assert job.state == "R"
    assert len(harness.find_log_events("poll_failed")) == len(harness.find_log_events("poll_recovered")) == 1
    # OpenPBS's scheduler registers with two connections.
    assert harness.server.accepted_connection_count - connection_count <= (3 if harness.server.dialect.framed else 1)


@pytest.mark.parametrize("effect", ["wrong_kind", "cut", "silence"])
async def test_a_corrupt_job_list_is_never_treated_as_empty(harness, effect):
    harness.server.add_nodes(1)
    running, pending = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=3600)
    await harness.start_daemon(policy="easy")
    previous_result = harness.daemon.last_result
    fault = harness.server.inject_fault(effect, "status_job")
    await harness.advance_time(200)
    assert harness.daemon.last_result is previous_result
    assert harness.daemon.error_message
    assert len(harness.find_log_events("poll_failed")) == 1

    fault.deactivate_fault()
    await harness.advance_time(100)
    assert set(harness.daemon.last_result.plan.snapshot.jobs) == {running.id, pending.id}
    assert not harness.daemon.error_message
    assert len(harness.server.list_requests(requests.RunJob)) == 1


async def test_a_server_that_is_down_is_retried_with_backoff_and_logged_once(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=600)
    harness.server.simulate_restart(downtime=100)
    reports = []
    harness.observers.append(lambda result, report: reports.append(report))
    await harness.start_daemon(policy="easy", server={"poll_interval": 3600})
    await harness.advance_time(125)
    assert job.state == "R"
    assert len(harness.find_log_events("poll_failed")) == 1
    assert reports[0].event_counts["failed_polls"] == len([0, 1, 3, 7, 15, 31, 61, 91])


async def test_after_a_restart_of_the_server_nothing_starts_twice_and_wake_ups_work(harness):
    harness.server.add_nodes(2)
    first = harness.server.submit(nodes="1:ppn=4", walltime=3600)
    await harness.start_daemon(policy="easy")
    harness.server.simulate_restart(downtime=20)
    await harness.advance_time(60)
    second = harness.server.submit(nodes="1:ppn=4", walltime=3600)
    await harness.advance_time()
    assert [(job.state, job.start_count) for job in (first, second)] == [("R", 1)] * 2


async def test_a_server_that_hangs_on_starts_is_not_sent_the_rest_of_the_batch(harness):
    harness.server.add_nodes(25)
    jobs = harness.server.submit_jobs(100, ncpus=1, walltime=3600)
    harness.server.inject_fault("silence", "run", duration=30)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(65)
    assert len([entry for entry in harness.server.log if entry.time < EPOCH + 60 and is_start(entry)]) == 4
    assert not harness.find_log_events("job_started", iteration=1)
    assert {(job.state, job.start_count) for job in jobs} == {("R", 1)}
