"""The scheduler state survives a crash of the daemon and a full disk."""

import pytest

from protocol import requests
from schedd.control.scheduler_api import CommandRejectedError
from schedd.daemon.errors import FatalError
from schedd.model.state import JOB_OVERRIDES, TOTAL, JobOverride
from tests.support.daemon_harness import open_harness, simulate_full_disk

HOLD = JobOverride(held_by="root")


def get_total_usage(harness):
    return sum(window[TOTAL].raw for window in harness.daemon.state.usage.values())


async def test_a_start_in_flight_at_a_crash_is_not_resent_and_keeps_its_node(harness):
    harness.server.add_nodes(1)
    first, second = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=3600)
    harness.server.inject_fault("silence", "run", times=1, carried_out=False)
    await harness.start_daemon(policy="easy")
    await harness.kill_daemon()
    await harness.start_daemon()
    await harness.advance_time(20)
    assert len(harness.server.list_requests(requests.RunJob)) == 1
    await harness.advance_time(80)
    assert (first.state, second.state) == ("R", "Q")


async def test_deferrals_and_admin_actions_survive_a_crash(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    await harness.start_daemon()
    held, deferred = harness.server.submit(walltime=600, hold="u"), harness.server.submit(walltime=600)
    harness.server.inject_fault("error", "run", failure="bad_user", times=1)
    await harness.advance_time()
    await harness.daemon.commit_changes([JOB_OVERRIDES.set_entry(held.id, HOLD)])
    await harness.kill_daemon()
    harness.server.qrls(held)
    await harness.start_daemon()
    await harness.advance_time(29)
    assert (held.state, deferred.state) == ("Q", "Q")
    await harness.advance_time(2)
    assert (held.state, deferred.state) == ("Q", "R")


async def test_usage_is_charged_once_across_crashes_up_to_the_last_poll_that_listed_the_job(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    harness.server.set_server(keep_completed=0)
    harness.server.submit(nodes="1:ppn=4", walltime=3600, runtime=1000)
    await harness.start_daemon(fairshare={"measure": "cores"})
    for _ in range(3):
        await harness.advance_time(100)
        await harness.kill_daemon()
        await harness.start_daemon()
    assert get_total_usage(harness) == 4 * 300
    await harness.kill_daemon()
    await harness.advance_time(2000)
    await harness.start_daemon()
    assert get_total_usage(harness) == 4 * 300


async def test_a_full_disk_is_logged_and_rejects_admin_actions_but_scheduling_continues(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    await harness.start_daemon()
    with simulate_full_disk():
        job = harness.server.submit(walltime=3600)
        await harness.advance_time(700)
        with pytest.raises(CommandRejectedError, match="nothing was changed: cannot write"):
            await harness.daemon.commit_changes([JOB_OVERRIDES.set_entry(job.id, JobOverride(system_priority=5))])
    assert (job.state, harness.daemon.state.job_overrides) == ("R", {})
    assert "cannot write" in harness.daemon.error_message
    assert len(harness.find_log_events("ledger_write_failed", log_level="error")) == 2

    await harness.advance_time(60)
    assert len(harness.find_log_events("ledger_write_recovered")) == 1
    assert not harness.daemon.error_message
    assert not harness.store.saved_state.job_overrides
    assert harness.store.saved_state.usage == harness.daemon.state.usage


async def test_a_state_database_of_another_server_is_rejected(tmp_path, autojump_clock):
    async with open_harness("torque-2.5", tmp_path) as harness:
        await harness.start_daemon()
    with pytest.raises(ExceptionGroup) as caught:
        async with open_harness("torque-2.5", tmp_path, name="other") as harness:
            harness.server.add_nodes(1)
            job = harness.server.submit()
            await harness.start_daemon()
    assert caught.group_contains(FatalError, match="belongs to the server head, but other answered")
    assert job.state == "Q"


async def test_imported_state_applies_before_the_first_start_and_is_imported_once(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=600)
    harness.server.simulate_restart(downtime=10)

    def import_state(snapshot):
        return [JOB_OVERRIDES.set_entry(job_id, HOLD) for job_id in snapshot.jobs], ["one hold"]

    for _ in range(3):
        await harness.start_daemon(state_importer=import_state)
        await harness.advance_time(8)
        await harness.kill_daemon()
    assert job.state == "Q"
    assert len(harness.find_log_events("state_imported", notes=["one hold"])) == 1
