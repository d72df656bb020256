"""Preemption and enforcement through the daemon, on TORQUE and OpenPBS."""

import pytest

from protocol import requests
from schedd.model.reasons import ReasonCode
from tests.support.daemon_harness import EPOCH
from tests.support.policy_cases import merge_settings

FLAGS = 'policy = "easy"; users.vip.flags = ["preemptor"]; users.alice.flags = ["preemptee"]'
STOPS = (requests.RerunJob, requests.SignalJob, requests.PreemptJobs)
FOR_EACH_STOP_METHOD = pytest.mark.parametrize(("method", "stopped_state"), [("requeue", "Q"), ("suspend", "S")])


def submit_running_job(harness, node, cores=4, elapsed_seconds=100, **options):
    options = {"walltime": "10h", **options}
    return harness.server.submit(
        nodes=f"1:ppn={cores}", hosts=f"{node}:ppn={cores}", started=-elapsed_seconds, **options
    )


def submit_preemptor(harness, nodes="1:ppn=4", **options):
    return harness.server.submit(user="vip", nodes=nodes, **{"walltime": 300, **options})


async def start_daemon(harness, *settings, method="requeue"):
    await harness.start_daemon(**merge_settings(FLAGS, f'preemption.by = "{method}"', *settings))


def reject_stop_requests(harness, job):
    """Make the server reject every kind of stop request for `job`, and return the faults."""
    harness.server.set_scheduler(preempt_order="C")
    return [harness.server.inject_fault("error", request, job=job.id) for request in ("rerun", "signal")]


def list_stop_request_times(harness, job):
    return [
        round(entry.time - EPOCH)
        for entry in harness.server.log
        if isinstance(entry.request, STOPS) and job.id in repr(entry.request)
    ]


@FOR_EACH_STOP_METHOD
async def test_the_victim_stops_and_runs_again_after_the_preemptor(harness, method, stopped_state):
    harness.server.add_nodes(1)
    victim = submit_running_job(harness, "n1")
    older = harness.server.submit(user="bob", nodes="1:ppn=4", walltime="1h", at=-50, hold="u")
    preemptor = submit_preemptor(harness)
    await start_daemon(harness, method=method)
    await harness.advance_time(5)
    assert (victim.state, preemptor.state) == (stopped_state, "R")

    harness.server.qrls(older)
    await harness.advance_time(310)
    assert (victim.state, older.state, victim.start_count) == ("R", "Q", 2 if method == "requeue" else 1)
    await harness.advance_time(30)
    assert not harness.daemon.state.stop_records and not harness.daemon.state.job_reservations


@FOR_EACH_STOP_METHOD
async def test_freed_nodes_are_reserved_for_the_preemptor_while_a_slow_victim_stops(harness, method, stopped_state):
    harness.server.add_nodes(2)
    quick, slow = submit_running_job(harness, "n1"), submit_running_job(harness, "n2")
    reject_stop_requests(harness, slow)
    harness.server.call_later(60, lambda: harness.server.finish_job(slow))
    preemptor = submit_preemptor(harness, "2:ppn=4")
    await start_daemon(harness, "users.bob.priority = 1000", method=method)
    competitor = harness.server.submit(user="bob", walltime=10)
    await harness.advance_time(30)
    await harness.kill_daemon()
    await harness.start_daemon()
    await harness.advance_time(25)
    assert (quick.state, competitor.state, harness.get_pending_reason(preemptor).code) == (
        stopped_state,
        "Q",
        ReasonCode.PREEMPTING,
    )
    await harness.advance_time(10)
    assert (preemptor.state, competitor.state, len(list_stop_request_times(harness, quick))) == ("R", "Q", 1)


@FOR_EACH_STOP_METHOD
async def test_no_job_is_stopped_unless_the_preemptor_can_then_start(harness, method, stopped_state):
    harness.server.add_nodes(2)
    victim, safe = submit_running_job(harness, "n1"), submit_running_job(harness, "n2", user="bob", runtime=200)
    preemptor = submit_preemptor(harness, "2:ppn=4")
    await start_daemon(harness, method=method)
    await harness.advance_time(90)
    assert (victim.state, safe.state, list_stop_request_times(harness, victim)) == ("R", "R", [])
    await harness.advance_time(20)
    assert (victim.state, preemptor.state) == (stopped_state, "R")


@pytest.mark.parametrize("job_options", [{"rerunnable": False}, {"attributes": {"interactive": "40000"}}])
async def test_a_job_that_cannot_be_rerun_is_never_requeued_but_may_be_suspended(harness, job_options):
    harness.server.add_nodes(1)
    victim, preemptor = submit_running_job(harness, "n1", **job_options), submit_preemptor(harness)
    await start_daemon(harness)
    await harness.advance_time(60)
    assert (victim.state, preemptor.state, list_stop_request_times(harness, victim)) == ("R", "Q", [])
    await harness.stop_daemon()
    await start_daemon(harness, method="suspend")
    await harness.advance_time(5)
    assert (victim.state, preemptor.state) == ("S", "R")


@FOR_EACH_STOP_METHOD
async def test_small_preemptors_share_one_victim_even_if_submitted_separately(harness, method, stopped_state):
    harness.server.add_nodes(3)
    victims = [submit_running_job(harness, f"n{number}", elapsed_seconds=100 * number) for number in (1, 2, 3)]
    preemptors = [submit_preemptor(harness, "1:ppn=1") for _ in range(2)]
    await start_daemon(harness, method=method)
    await harness.advance_time(0.5)
    preemptors += [submit_preemptor(harness, "1:ppn=1", walltime=200) for _ in range(2)]
    await harness.advance_time(10)
    assert [job.state for job in victims] == [stopped_state, "R", "R"]
    assert [job.placement for job in preemptors] == [{"n1": 1}] * 4


@FOR_EACH_STOP_METHOD
async def test_an_unresponsive_victim_is_replaced_by_another(harness, method, stopped_state):
    harness.server.add_nodes(2)
    unresponsive, other = (
        submit_running_job(harness, "n1", elapsed_seconds=100),
        submit_running_job(harness, "n2", elapsed_seconds=200),
    )
    reject_stop_requests(harness, unresponsive)
    preemptor = submit_preemptor(harness)
    await start_daemon(harness, method=method)
    await harness.advance_time(110)
    assert (other.state, preemptor.state) == ("R", "Q")
    await harness.advance_time(50)
    assert (other.state, preemptor.placement, list_stop_request_times(harness, unresponsive)) == (
        stopped_state,
        {"n2": 4},
        [0],
    )


async def test_stop_requests_to_an_unresponsive_victim_back_off_and_other_victims_are_requeued_once(harness):
    harness.server.add_nodes(2)
    unresponsive, other = submit_running_job(harness, "n1"), submit_running_job(harness, "n2", walltime="1h")
    faults = reject_stop_requests(harness, unresponsive)
    preemptor = submit_preemptor(harness, "2:ppn=4")
    await start_daemon(harness, "server.poll_interval = 120")
    await harness.advance_time(1000)
    first, second, third = list_stop_request_times(harness, unresponsive)
    assert (first, second - first >= 240, third - second >= 480) == (0, True, True)
    assert (other.state, other.start_count) == ("R", 2)

    for fault in faults:
        fault.deactivate_fault()
    await harness.advance_time(1000)
    assert preemptor.start_count == 1


async def test_a_suspended_job_is_resumed_after_a_restart_and_when_the_preemptor_is_deleted(harness):
    harness.server.add_nodes(2)
    victim, by_admin = submit_running_job(harness, "n1"), submit_running_job(harness, "n2", user="bob")
    harness.server.suspend_job(by_admin)
    submit_running_job(harness, "n2", user="bob", runtime=150)
    preemptor = submit_preemptor(harness, walltime="1h")
    await start_daemon(harness, method="suspend")
    await harness.advance_time(200)
    await harness.kill_daemon()
    harness.server.qdel(preemptor)
    await harness.start_daemon()
    await harness.advance_time(35)
    assert (victim.state, by_admin.state) == ("R", "S")


async def test_later_preemptors_use_a_suspended_jobs_cores_before_it_resumes(harness):
    harness.server.add_nodes(2)
    victim, other = (
        submit_running_job(harness, "n1", elapsed_seconds=100),
        submit_running_job(harness, "n2", elapsed_seconds=200),
    )
    submit_preemptor(harness, "1:ppn=1", walltime=100)
    await start_daemon(harness, method="suspend")
    await harness.advance_time(10)
    second = submit_preemptor(harness, "1:ppn=3", walltime=200)
    await harness.advance_time(150)
    assert (second.placement, victim.state, list_stop_request_times(harness, other)) == ({"n1": 3}, "S", [])
    await harness.advance_time(55)
    assert (victim.state, list_stop_request_times(harness, victim)[:-1]) == ("R", [0])


async def test_a_resumed_job_can_be_suspended_again_at_once(harness):
    harness.server.add_nodes(1)
    victim = submit_running_job(harness, "n1")
    await start_daemon(harness, method="suspend")
    for _ in range(3):
        preemptor = submit_preemptor(harness, runtime=10)
        await harness.advance_time(5)
        assert (victim.state, preemptor.state) == ("S", "R")
        await harness.advance_time(15)
        assert victim.state == "R"


async def test_a_job_is_cancelled_at_the_second_poll_that_shows_it_past_its_overrun(harness):
    harness.server.add_nodes(1)
    job = submit_running_job(harness, "n1", elapsed_seconds=100, walltime=100, overruns=True)
    await harness.start_daemon(enforcement={"overrun": 45})
    await harness.advance_time(600)
    # Polls come at 0, 30, 60 and 90 s.
    assert [(event["at"], event["how"]) for event in harness.find_log_events("job_stopped")] == [(90, "cancel")]
    assert job.end_time is not None


async def test_by_default_nothing_is_enforced(torque25_harness):
    torque25_harness.server.add_nodes(1)
    job = submit_running_job(torque25_harness, "n1", elapsed_seconds=9000, walltime=100, overruns=True, mem="1mb")
    await torque25_harness.start_daemon()
    await torque25_harness.advance_time(120)
    assert job.state == "R"


async def test_suspended_time_does_not_count_toward_an_overrun(harness):
    harness.server.add_nodes(1)
    job = submit_running_job(harness, "n1", elapsed_seconds=10, walltime=100)
    harness.server.suspend_job(job)
    harness.server.call_later(200, lambda: harness.server.resume_job(job))
    await harness.start_daemon(enforcement={"overrun": 0})
    await harness.advance_time(280)
    assert (job.state, harness.find_log_events("job_stopped")) == ("R", [])


async def test_a_violation_must_be_seen_in_two_consecutive_polls(torque25_harness):
    torque25_harness.server.add_nodes(1)
    job = submit_running_job(torque25_harness, "n1", elapsed_seconds=100, walltime=10, overruns=True)
    await torque25_harness.start_daemon(enforcement={"overrun": 0, "cores": {}})
    for walltime in (9000, 10, 9000, 10):
        torque25_harness.server.qalter(job, walltime=walltime)
        await torque25_harness.advance_time(30)
    assert torque25_harness.find_log_events("job_stopped") == []
    await torque25_harness.advance_time(30)
    assert [event["at"] for event in torque25_harness.find_log_events("job_stopped")] == [150]


@pytest.mark.parametrize(("action", "state"), [("suspend", "S"), ("requeue", "R")])
async def test_a_job_over_its_memory_is_suspended_but_not_requeued_unless_rerunnable(harness, action, state):
    harness.server.add_nodes(1)
    job = submit_running_job(harness, "n1", mem="1mb", rerunnable=False)  # The mock's jobs use 4 MB.
    await harness.start_daemon(enforcement={"memory": {"action": action}})
    await harness.advance_time(300)
    assert (job.state, len(list_stop_request_times(harness, job))) == (state, int(action == "suspend"))
