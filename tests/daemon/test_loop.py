import pytest
import trio

from protocol import requests
from schedd.config.settings import Config
from schedd.control.scheduler_api import CommandRejectedError
from schedd.daemon import iteration
from schedd.model.plan import StartAction
from schedd.model.requests import TaskAllocation, make_amounts
from schedd.model.state import PAUSED, ForceRunOptions
from schedd.policy.priority.short_jobs import SHORT_JOB_SECONDS

PAUSE = [PAUSED.set_value(True)]


def list_job_changes(harness):
    return harness.server.list_requests((requests.RunJob, requests.ModifyJob, requests.HoldJob))


async def test_an_idle_cluster_is_polled_on_the_timer_and_logs_nothing(harness):
    harness.server.add_nodes(2)
    harness.server.set_node("n2", state="offline")
    await harness.start_daemon()
    event_count, iteration_count = len(harness.log_events), harness.daemon.last_result.iteration
    await harness.advance_time(301)
    assert harness.daemon.last_result.iteration == iteration_count + 10
    assert harness.log_events[event_count:] == []


async def test_a_submission_and_a_job_end_each_trigger_an_iteration(harness):
    harness.server.add_nodes(1)
    await harness.start_daemon(server={"poll_interval": 3600})
    await harness.advance_time(10)
    first, second = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600, runtime=100)
    await harness.advance_time(102)
    assert second.start_time - first.end_time < 1.1
    assert harness.find_log_events("job_started")[0]["at"] == 10


async def test_wake_ups_within_the_gather_time_are_one_iteration(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon(server={"gather_time": 5})
    await torque25_harness.advance_time(10)
    for _ in range(4):
        torque25_harness.server.submit(walltime=600)
        await torque25_harness.advance_time(1)
    await torque25_harness.advance_time(1)
    assert len({event["iteration"] for event in torque25_harness.find_log_events("job_started", at=15)}) == 1
    assert len(torque25_harness.find_log_events("job_started", at=15)) == 4


async def test_the_summary_and_the_report_have_counts_and_timings(torque25_harness):
    torque25_harness.server.add_nodes(1)
    jobs = torque25_harness.server.submit_jobs(5, walltime=600)
    reports = []
    torque25_harness.observers.append(lambda result, report: reports.append(report))
    await torque25_harness.start_daemon()
    [summary] = torque25_harness.find_log_events("iteration_done", nodes=1, running=4, waiting=1, started=4, comments=1)
    assert set(summary["ms"]) == {"poll", "settle", "plan", "check", "record", "dispatch", "comment", "total"}
    assert [start.job.id for start in reports[0].accepted_starts] == [job.id for job in jobs[:4]]
    assert sum(report.event_counts["job_started"] for report in reports) == 4


async def test_the_status_line_has_no_negative_count_after_subjobs_start(openpbs_harness):
    openpbs_harness.server.add_nodes(1)
    daemon, statuses = await openpbs_harness.start_daemon(), []
    daemon.on_status = statuses.append
    openpbs_harness.server.submit(array="1-3", ncpus=1, walltime=600)
    await openpbs_harness.advance_time()
    assert statuses[0] == "3 jobs running, 0 waiting"


async def test_starts_are_sent_concurrently_on_all_connections(torque_harness):
    harness = torque_harness
    harness.server.add_nodes(3)
    harness.server.submit_jobs(12, walltime=600)
    harness.server.inject_fault("delay", "run", seconds=1)
    await harness.start_daemon(server={"connections": 4})
    await harness.advance_time(4)
    assert [event["at"] for event in harness.find_log_events("job_started")] == [1] * 4 + [2] * 4 + [3] * 4


async def test_stopping_completes_requests_in_flight_and_discards_unsent_starts(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(3)
    jobs = harness.server.submit_jobs(12, walltime=600)
    fault = harness.server.inject_fault("delay", "run", seconds=5)
    await harness.start_daemon()
    await harness.stop_daemon()
    assert len(harness.find_log_events("job_started")) == len(harness.server.list_jobs("R")) == 4
    fault.deactivate_fault()
    await harness.start_daemon()
    assert {job.state for job in jobs} == {"R"}


async def test_stopping_does_not_wait_for_a_poll(torque25_harness):
    torque25_harness.server.inject_fault("silence", "status_job")
    await torque25_harness.start_daemon()
    await torque25_harness.stop_daemon()
    assert torque25_harness.elapsed_seconds < 1


async def test_with_scheduling_off_on_the_server_it_plans_and_sends_nothing(harness):
    harness.server.add_nodes(1)
    harness.server.set_server(scheduling=False)
    job, _ = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await harness.start_daemon()
    await harness.advance_time(100)
    assert (
        len(harness.daemon.last_result.plan.starts),
        harness.daemon.last_result.sending,
        list_job_changes(harness),
    ) == (1, False, [])
    assert len(harness.find_log_events("sending_stopped")) == 1
    harness.server.set_server(scheduling=True)
    await harness.advance_time()
    assert job.state == "R"
    assert len(harness.find_log_events("sending_resumed")) == 1


async def test_a_daemon_that_started_read_only_sends_nothing_until_it_is_restarted(torque25_harness):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit()
    daemon = await torque25_harness.start_daemon(server={"read_only": True})
    daemon.apply_config(Config(timezone="UTC"))
    await torque25_harness.advance_time(100)
    assert job.state == "Q"
    await torque25_harness.stop_daemon()
    await torque25_harness.start_daemon(Config(timezone="UTC"))
    assert job.state == "R"


async def test_a_read_only_daemon_logs_each_withheld_action_once(harness):
    harness.server.add_nodes(1)
    job, _ = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await harness.start_daemon(server={"read_only": True})
    await harness.advance_time(100)
    [withheld] = harness.find_log_events("action_withheld")
    assert (withheld["action"], withheld["job"], withheld["tasks"]) == ("start", job.id, {"n1": 4})
    for command in (harness.daemon.cancel_job(job.id, "root"), harness.daemon.run_job(job.id, ForceRunOptions())):
        with pytest.raises(CommandRejectedError, match="read-only"):
            await command
    assert (list_job_changes(harness), job.state, harness.server.is_scheduler_registered) == ([], "Q", False)


async def test_only_forced_runs_start_while_paused(harness):
    harness.server.add_nodes(1)
    await harness.start_daemon()
    await harness.daemon.commit_changes(PAUSE)
    first, second = harness.server.submit_jobs(2, ncpus=1, walltime=600)
    start = await harness.daemon.run_job(second.id, ForceRunOptions())
    await harness.advance_time(60)
    assert (start.job.id, first.state, second.state) == (second.id, "Q", "R")
    assert not harness.daemon.state.job_overrides


async def test_a_forced_run_that_cannot_start_is_rejected_with_the_reason(torque25_harness):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit(nodes="nowhere", walltime=600)
    await torque25_harness.start_daemon()
    with pytest.raises(CommandRejectedError, match="nowhere"):
        await torque25_harness.daemon.run_job(job.id, ForceRunOptions())
    torque25_harness.server.simulate_restart(downtime=60)
    with pytest.raises(CommandRejectedError, match="was not started"):
        await torque25_harness.daemon.run_job(job.id, ForceRunOptions())


async def test_qrun_overrides_limits_even_with_scheduling_off(openpbs_harness):
    harness = openpbs_harness
    harness.server.add_nodes(1)
    harness.server.set_server(scheduling=False)
    harness.server.set_queue("batch", max_running=1)
    first, second, third = harness.server.submit_jobs(3, ncpus=1, walltime=600)
    array = harness.server.submit(array="1-5", ncpus=1, walltime=600)
    too_wide = harness.server.submit(ncpus=4, walltime=600)
    await harness.start_daemon()
    codes = []
    for job in (third, second, array.subjobs[3], too_wide):
        qrun = harness.server.request_scheduler_run(job)
        await qrun.finished.wait()
        codes.append(qrun.reply.code)
    assert [job.state for job in (first, second, third, too_wide)] == ["Q", "R", "R", "Q"]
    assert [subjob.state for subjob in array.subjobs] == ["Q", "Q", "Q", "R", "Q"]
    assert [code == 0 for code in codes] == [True, True, True, False]


async def test_releasing_a_job_removes_only_the_hold_that_schedd_placed(harness):
    harness.server.add_nodes(1)
    deferred = harness.server.submit(walltime=600)
    manually_held = harness.server.submit(walltime=600, hold="o")
    harness.server.inject_fault("error", "run", failure="bad_user", times=1)
    await harness.start_daemon(deferral={"count": 0})
    assert deferred.state == "H"
    for job in (deferred, manually_held):
        await harness.daemon.release_job(job.id)
    await harness.advance_time()
    assert (deferred.state, manually_held.state) == ("R", "H")


async def test_cancel_job_deletes_the_job_or_reports_the_failure(harness):
    job = harness.server.submit(walltime=600)
    await harness.start_daemon()
    await harness.daemon.cancel_job(job.id, "root")
    assert job.state in "CF"
    with pytest.raises(CommandRejectedError):
        await harness.daemon.cancel_job("99.head", "root")


async def test_new_settings_take_effect_at_once(torque25_harness):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit(walltime=600)
    torque25_harness.server.set_server(scheduling=False)
    await torque25_harness.start_daemon()
    torque25_harness.daemon.apply_config(Config(server={"obey_scheduling": False}))
    await torque25_harness.advance_time()
    assert job.state == "R"


async def test_an_exception_in_an_iteration_is_logged_once_and_the_daemon_continues(torque25_harness, monkeypatch):
    torque25_harness.allow_bug_events = True
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit(walltime=600)
    with monkeypatch.context() as patch:
        patch.setattr(iteration, "create_plan", lambda *inputs: 1 / 0)
        await torque25_harness.start_daemon()
        await torque25_harness.advance_time(100)
    await torque25_harness.advance_time(30)
    assert len(torque25_harness.find_log_events("iteration_failed")) == 1
    assert job.state == "R"


async def test_an_invalid_action_is_not_sent_and_blocks_no_other_job(torque25_harness, monkeypatch):
    def create_oversubscribed_plan(*inputs):
        plan = create_plan(*inputs)
        plan.actions[:] = [
            StartAction(start.job, (TaskAllocation("n1", make_amounts(cores=5)),))
            if start.job.id == invalid.id
            else start
            for start in plan.actions
        ]
        return plan

    create_plan, torque25_harness.allow_bug_events = iteration.create_plan, True
    monkeypatch.setattr(iteration, "create_plan", create_oversubscribed_plan)
    torque25_harness.server.add_nodes(1)
    invalid, valid = torque25_harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600)
    await torque25_harness.start_daemon()
    assert [request.job for request in torque25_harness.server.list_requests(requests.RunJob)] == [valid.id]
    assert len(torque25_harness.find_log_events("action_rejected", job=invalid.id, log_level="error")) == 1


async def test_an_admin_action_made_during_an_iteration_is_not_lost(torque25_harness):
    torque25_harness.server.add_nodes(1)
    torque25_harness.server.submit_jobs(4, walltime=600)
    torque25_harness.server.inject_fault("delay", "run", seconds=5)
    await torque25_harness.start_daemon()
    with trio.fail_after(1):
        await torque25_harness.daemon.commit_changes(PAUSE)
    await torque25_harness.advance_time(10)
    await torque25_harness.kill_daemon()
    await torque25_harness.start_daemon()
    assert torque25_harness.daemon.state.paused


async def test_each_confirmed_start_is_counted_once_for_its_user(harness):
    harness.server.add_nodes(1)
    harness.server.submit_jobs(2, walltime=SHORT_JOB_SECONDS, user="bob")
    await harness.start_daemon(policy="urgency")
    await harness.advance_time(40)
    assert {user: counter[0] for user, counter in harness.daemon.state.short_job_counters.items()} == {"bob": 1}
