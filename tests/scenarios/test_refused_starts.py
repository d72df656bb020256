"""Starts that the server refuses or redirects: array slot limits, pinned jobs and unresolvable nodes."""

from itertools import pairwise

import pytest

from protocol import requests
from schedd.mock import job_lifecycle
from schedd.resource_manager import FailureSource


def list_backoff_events(harness):
    return (
        harness.find_log_events("job_deferred")
        + harness.find_log_events("job_held")
        + harness.find_log_events("node_avoided")
    )


def count_assigned_cores(harness):
    return sum(node.assigned["ncpus"] for node in harness.server.cluster.nodes.values())


def submit_array(harness, spec):
    harness.server.add_nodes(3, cores=4)
    return harness.server.submit(array=spec, nodes="1:ppn=2", walltime=600, runtime=100)


async def test_an_array_whose_limit_was_lowered_finishes_after_few_refusals(torque_harness):
    harness = torque_harness
    array = submit_array(harness, "0-5")
    harness.server.qalter(array, array="%1")
    await harness.start_daemon(policy="easy")
    assert count_assigned_cores(harness) <= 4
    assert "array" in array.subjobs[-1].comment
    await harness.advance_time(700)
    assert [subjob.exit_status for subjob in array.subjobs] == [0] * 6
    runs = sorted((subjob.start_time, subjob.end_time) for subjob in array.subjobs)
    assert all(0 <= later[0] - earlier[1] < 5 for earlier, later in pairwise(runs))
    assert count_assigned_cores(harness) == 0
    assert len(harness.server.list_requests(requests.RunJob)) <= 6 + harness.client.connection_count
    assert not list_backoff_events(harness)


async def test_deleting_an_array_after_a_refused_start_frees_its_cores(torque_harness):
    harness = torque_harness
    array = submit_array(harness, "0-5")
    harness.server.qalter(array, array="%1")
    await harness.start_daemon(policy="easy")
    harness.server.qdel(array)
    await harness.advance_time(60)
    assert count_assigned_cores(harness) == 0
    assert not harness.find_log_events("cores_leaked")


async def test_cores_that_only_a_server_restart_frees_are_reported(torque25_harness):
    harness = torque25_harness
    harness.server.set_server(keep_completed=None)
    array = submit_array(harness, "0-5")
    harness.server.qalter(array, array="%1")
    await harness.start_daemon(policy="easy")
    harness.server.qdel(array)
    await harness.advance_time(60)
    [event] = harness.find_log_events("cores_leaked")
    assert "restart pbs_server" in event["remedy"]


async def test_a_slot_limit_is_enforced_without_server_holds_and_can_be_raised(torque_harness):
    harness = torque_harness
    harness.server.set_server(moab_array_compatible=False)
    array = submit_array(harness, "0-4%2")
    await harness.start_daemon(policy="easy")
    await harness.advance_time(10)
    assert sorted(subjob.state for subjob in array.subjobs) == list("QQQRR")
    assert count_assigned_cores(harness) == 4
    harness.server.qalter(array, array="%5")
    await harness.advance_time(61)
    assert [subjob.state for subjob in array.subjobs] == list("RRRRR")
    assert not list_backoff_events(harness)


@pytest.mark.parametrize("cause", ["dead", "refuse", "qrerun"])
async def test_an_array_finishes_after_a_failed_start_or_names_the_remedy(torque_harness, cause):
    harness = torque_harness
    array = submit_array(harness, "0-2%1")
    if cause != "qrerun":
        harness.server.set_node("n1", behaviour=cause)
    await harness.start_daemon(policy="easy")
    if cause == "qrerun":
        harness.server.qrerun(array.subjobs[0])
    await harness.advance_time(90)
    if not harness.server.cluster.is_torque_6:
        assert f"qalter -t %2 '{array.id}'" in array.subjobs[0].comment
        assert len(harness.find_log_events("array_slots_leaked", array=array.id)) == 1
        assert count_assigned_cores(harness) == 0
        harness.server.set_node("n1", state="offline")
        harness.server.qalter(array, array="%2")
    await harness.advance_time(400)
    assert [subjob.exit_status for subjob in array.subjobs] == [0] * 3
    assert count_assigned_cores(harness) == 0
    assert not harness.find_log_events("job_deferred")


@pytest.mark.parametrize("hosts", ["n3:ppn=4", "n3:ppn=2+n2:ppn=2"])
async def test_a_checkpointed_job_waits_for_its_previous_nodes(harness, hosts):
    harness.server.add_nodes(4, cores=4)
    job = harness.server.submit(nodes="2:ppn=2" if "+" in hosts else "1:ppn=4", walltime=3600, hosts=hosts)
    expected_placement = job.placement
    job_lifecycle.checkpoint_job(harness.server.cluster, job)
    harness.server.submit(nodes="1:ppn=4", walltime=600, hosts="n3:ppn=4")
    await harness.start_daemon(policy="easy")
    await harness.advance_time(300)
    assert job.state == "Q"
    await harness.advance_time(310)
    assert (job.state, job.placement) == ("R", expected_placement)
    assert [event["tasks"] for event in harness.find_log_events("job_started")] == [expected_placement]
    assert not list_backoff_events(harness)


async def test_a_requeued_job_without_a_checkpoint_may_run_anywhere(harness):
    harness.server.add_nodes(2, cores=4)
    job = harness.server.submit(nodes="1:ppn=4", walltime=3600, hosts="n2:ppn=4")
    job_lifecycle.requeue_job(harness.server.cluster, job)
    harness.server.set_node("n2", state="offline")
    await harness.start_daemon(policy="easy")
    assert job.placement == {"n1": 4}


async def test_an_unresolvable_node_is_excluded_and_not_reported_as_missing_rights(harness):
    harness.server.add_nodes(2, cores=4)
    harness.server.set_node("n1", behaviour="unresolvable")
    job = harness.server.submit(nodes="1:ppn=4", walltime=600)
    await harness.start_daemon(policy="easy")
    assert job.placement == {"n2": 4}
    [event] = harness.find_log_events("node_avoided", node="n1")
    assert "resolve" in event["why"]
    assert not harness.find_log_events("requests_failing")


async def test_a_rejected_scheduler_host_is_still_reported_as_missing_rights(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(hold="u")
    await harness.start_daemon(policy="easy")
    harness.server.inject_fault("error", "any", failure="host_not_allowed")
    assert (await harness.client.cancel_job(job.id)).source is FailureSource.CREDENTIALS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"resources": {"prologue": "/home/alice/prologue"}}, False),
        ({"attributes": {"Variable_List": "PBS_O_HOST=head,PBS_O_INITDIR=/missing"}}, False),
        ({"attributes": {"interactive": "40000"}}, False),
    ],
)
async def test_a_launch_failure_is_evidence_only_if_the_request_cannot_cause_it(torque_harness, options, expected):
    harness = torque_harness
    harness.server.add_nodes(1, behaviour="abort")
    job = harness.server.submit(walltime=600, **options)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(5)
    assert job.exit_status == -2
    assert harness.client.snapshot.jobs[job.id].launch_failed is expected
