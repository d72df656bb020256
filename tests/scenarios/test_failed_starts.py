"""Attribution of failed starts to jobs or nodes, and the resulting back-offs."""

import pytest

from protocol import requests
from schedd.model.reasons import ReasonCode


def make_nodes_refuse(harness, refusal_mode, *nodes):
    """`refusal_mode` selects whether a refusal is the reply to the run request, or shows only in a later poll."""
    for node in nodes:
        if refusal_mode == "error_reply":
            harness.server.inject_fault("error", "run", node=node, failure="node_refused")
        else:
            harness.server.set_node(node, behaviour="refuse")


refusal_modes = pytest.mark.parametrize("refusal_mode", ["error_reply", "silent_requeue"])


async def test_missing_rights_are_logged_once_and_cause_no_backoff(harness):
    harness.server.add_nodes(2)
    jobs = harness.server.submit_jobs(8, ncpus=1, walltime=3600)
    fault = harness.server.inject_fault("error", "run", failure="not_permitted")
    await harness.start_daemon(policy="easy")
    await harness.advance_time(600)
    [event] = harness.find_log_events("requests_failing")
    assert event["party"] == "credentials"
    assert "qmgr" in event["problem"]
    assert "qmgr" in harness.daemon.error_message
    assert not harness.daemon.state.deferrals
    assert not harness.daemon.state.node_backoffs

    fault.deactivate_fault()
    await harness.advance_time(31)
    assert {job.state for job in jobs} == {"R"}
    assert len(harness.find_log_events("requests_recovered")) == 1
    assert not harness.find_log_events("job_deferred")
    assert not harness.daemon.error_message


async def test_a_job_that_names_an_unknown_host_waits_with_that_reason_and_others_run(harness):
    harness.server.add_nodes(2)
    unsatisfiable = harness.server.submit(nodes="nowhere:ppn=1", walltime=600)
    other = harness.server.submit(nodes="2:ppn=4", walltime=600)
    await harness.start_daemon(policy="easy")
    assert (unsatisfiable.state, other.state) == ("Q", "R")
    assert harness.get_pending_reason(unsatisfiable).code is ReasonCode.UNSATISFIABLE
    assert "nowhere" in unsatisfiable.comment


@refusal_modes
async def test_jobs_start_on_healthy_nodes_within_seconds_when_half_refuse_every_job(harness, refusal_mode):
    harness.server.add_nodes(4)
    make_nodes_refuse(harness, refusal_mode, "n1", "n2")
    jobs = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=3600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(0 if refusal_mode == "error_reply" else 10)
    assert {node for job in jobs for node in job.placement} == {"n3", "n4"}
    assert {(job.state, job.substate) for job in jobs} == {("R", 42)}
    assert {event["node"] for event in harness.find_log_events("node_avoided")} == {"n1", "n2"}
    assert not harness.find_log_events("job_deferred")


@refusal_modes
async def test_a_wide_job_starts_on_other_nodes_than_a_faulty_one_and_is_never_held(harness, refusal_mode):
    harness.server.add_nodes(3)
    make_nodes_refuse(harness, refusal_mode, "n1")
    job = harness.server.submit(nodes="2:ppn=4", walltime=3600)
    await harness.start_daemon(policy="easy", deferral={"count": 0})
    await harness.advance_time(10)
    assert (job.state, job.placement, job.holds) == ("R", {"n2": 4, "n3": 4}, "")
    assert not harness.find_log_events("job_deferred")
    assert not harness.daemon.state.deferrals


async def test_a_faulty_node_is_retried_with_exponential_backoff_and_used_after_repair(harness):
    harness.server.add_nodes(2)
    harness.server.submit(nodes="n2:ppn=4", walltime=3600)
    fault = harness.server.inject_fault("error", "run", node="n1", failure="node_refused")
    job = harness.server.submit(nodes="1:ppn=2", walltime=3600)
    harness.server.submit(nodes="1:ppn=2", walltime=3600, user="bob")
    await harness.start_daemon(policy="easy", server={"poll_interval": 3600})
    await harness.advance_time(300)
    assert [event["at"] for event in harness.find_log_events("node_avoided")] == [0]
    assert [event["at"] for event in harness.find_log_events("start_refused", job=job.id)] == [0, 30, 90, 210]
    assert harness.get_pending_reason(job).code is ReasonCode.JOB_RESERVATION

    fault.deactivate_fault()
    await harness.advance_time(160)
    assert job.state == "R"
    assert harness.find_log_events("node_recovered", node="n1")
    assert not harness.daemon.state.node_backoffs
    assert not harness.find_log_events("job_deferred")


@refusal_modes
async def test_a_job_that_every_node_refuses_is_deferred_and_the_nodes_are_reopened(harness, refusal_mode):
    harness.server.add_nodes(4)
    failing = harness.server.submit(nodes="1:ppn=4", walltime=600, refused=refusal_mode == "silent_requeue")
    if refusal_mode == "error_reply":
        harness.server.inject_fault("error", "run", job=failing.id, failure="node_refused")
    await harness.start_daemon(policy="easy")
    await harness.advance_time(15)
    assert len(harness.find_requests(failing, requests.RunJob)) == 3
    assert len(harness.find_log_events("job_deferred", job=failing.id)) == 1
    assert harness.find_log_events("job_deferred")[0]["why"] in failing.comment

    wide = harness.server.submit(nodes="4:ppn=4", walltime=600)
    await harness.advance_time()
    assert wide.state == "R"


async def test_a_job_that_the_only_node_refuses_does_not_block_others(harness):
    harness.server.add_nodes(1)
    harness.server.submit(nodes="1:ppn=4", walltime=600, refused=True)
    valid = harness.server.submit(nodes="1:ppn=4", walltime=600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(120)
    assert (valid.state, valid.substate) == ("R", 42)


@pytest.mark.parametrize("failure", ["bad_user", "bad_value", "resources_busy"])
async def test_a_job_that_keeps_failing_to_start_does_not_block_others(harness, failure):
    harness.server.add_nodes(2)
    failing, valid = harness.server.submit_jobs(2, nodes="2:ppn=4", walltime=600)
    harness.server.inject_fault("error", "run", job=failing.id, failure=failure)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(5)
    assert (failing.state, valid.state) == ("Q", "R")


async def test_a_deferred_job_backs_off_then_is_held_until_an_admin_releases_it(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=600)
    fault = harness.server.inject_fault("error", "run", failure="bad_user")
    await harness.start_daemon(policy="easy", deferral={"longest": 100, "count": 3})
    assert "Bad UID" in job.comment
    assert harness.get_pending_reason(job).code is ReasonCode.DEFERRED
    await harness.advance_time(1000)
    assert [event["at"] for event in harness.find_log_events("job_deferred")] == [0, 30, 90, 190]
    assert (job.state, job.holds) == ("H", "o")
    assert job.comment.startswith("Held after 4 failed starts")
    assert len(harness.find_requests(job, requests.ModifyJob)) == 4

    fault.deactivate_fault()
    harness.server.qrls(job, "o")
    await harness.advance_time(30)
    assert job.state == "R"
    assert harness.find_log_events("job_released", job=job.id)


async def test_a_deferred_job_keeps_its_rank(harness):
    harness.server.add_nodes(1)
    first = harness.server.submit(nodes="1:ppn=4", walltime=600)
    harness.server.inject_fault("error", "run", failure="bad_user", times=1)
    second, third = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=100)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(110)
    assert [job.state for job in (first, third)] == ["R", "Q"]
    assert second.exit_status == 0


async def test_an_invalid_run_request_is_logged_as_an_error_and_never_holds_the_job(harness):
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=600)
    harness.server.inject_fault("error", "run", failure="bad_value")
    await harness.start_daemon(policy="easy", deferral={"count": 0})
    await harness.advance_time(100)
    assert [event["at"] for event in harness.find_log_events("request_faulty", log_level="error")] == [0, 30, 90]
    assert job.state == "Q"
    assert not harness.daemon.state.node_backoffs


@pytest.mark.parametrize("carried_out", [True, False])
async def test_a_start_without_a_reply_keeps_its_nodes_until_a_poll_resolves_it(harness, carried_out):
    harness.server.add_nodes(1)
    first, second = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=3600)
    harness.server.inject_fault("drop", "run", times=1, carried_out=carried_out)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(50)
    assert len(harness.server.list_requests(requests.RunJob)) == 1
    await harness.advance_time(50)
    assert (first.state, first.start_count, second.state) == ("R", 1, "Q")
    assert len(harness.find_log_events("start_confirmed")) == carried_out
    assert not harness.find_log_events("job_deferred")


async def test_a_job_whose_nodes_are_down_is_not_deferred_and_starts_when_they_return(harness):
    harness.server.add_nodes(2)
    harness.server.set_node("n2", state="down")
    older = harness.server.submit(nodes="2:ppn=4", walltime=3600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(299)
    assert harness.get_pending_reason(older).code is ReasonCode.NODES_DOWN
    harness.server.set_node("n2", state="free")
    await harness.advance_time(30)
    assert older.state == "R"
    younger = harness.server.submit(nodes="2:ppn=4", walltime=3600)
    await harness.advance_time(30)
    assert younger.state == "Q"
    assert not harness.find_log_events("job_deferred")
    assert len(harness.find_log_events("node_unavailable", node="n2")) == 1


async def test_a_failing_unlisted_subjob_defers_its_array(openpbs_harness):
    harness = openpbs_harness
    harness.server.add_nodes(1)
    array = harness.server.submit(array="1-3", walltime=600)
    harness.server.inject_fault("error", "run", failure="hook_refused", duration=10)
    await harness.start_daemon(policy="easy")
    assert [event["job"] for event in harness.find_log_events("job_deferred")] == [array.id]
    await harness.advance_time(31)
    assert [subjob.state for subjob in array.subjobs] == ["R"] * 3


async def test_subjobs_start_on_other_nodes_than_one_that_silently_requeues_them(harness):
    harness.server.add_nodes(2, cores=2)
    harness.server.set_node("n1", behaviour="refuse")
    array = harness.server.submit(array="1-2", ncpus=1, walltime=600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(10)
    assert [(subjob.state, subjob.placement) for subjob in array.subjobs] == [("R", {"n2": 1})] * 2
