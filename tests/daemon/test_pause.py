"""A pause takes effect even if the disk is full."""

from contextlib import nullcontext

import pytest

from schedd.control.scheduler_api import CommandRejectedError
from schedd.model.state import PAUSED
from tests.support.daemon_harness import simulate_full_disk

PAUSE, RESUME = [PAUSED.set_value(True)], [PAUSED.set_value(False)]


@pytest.mark.parametrize("is_full_at_resume", [False, True])
async def test_a_pause_on_a_full_disk_applies_and_survives_a_crash(torque25_harness, is_full_at_resume):
    harness = torque25_harness
    harness.server.add_nodes(1)
    await harness.start_daemon()
    with simulate_full_disk():
        await harness.daemon.commit_changes(PAUSE)
        job = harness.server.submit(walltime=3600)
        await harness.advance_time(60)
        await harness.kill_daemon()
        await harness.start_daemon()
        await harness.advance_time(60)
    assert job.state == "Q"
    with simulate_full_disk() if is_full_at_resume else nullcontext():
        await harness.daemon.commit_changes(RESUME)
        await harness.advance_time(5)
        await harness.kill_daemon()
    await harness.start_daemon()
    assert (job.state, harness.daemon.state.paused) == ("R", False)


async def test_a_pause_applies_even_if_no_file_can_be_created(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    await harness.start_daemon()
    (harness.state_directory / "paused").symlink_to("missing/file")
    with simulate_full_disk():
        await harness.daemon.commit_changes(PAUSE)
        job = harness.server.submit(walltime=3600)
        await harness.advance_time(60)
    await harness.advance_time(60)
    assert (job.state, harness.store.saved_state.paused, len(harness.find_log_events("pause_not_stored"))) == (
        "Q",
        True,
        1,
    )


async def test_a_resume_that_a_restart_would_undo_is_refused(torque25_harness):
    await torque25_harness.start_daemon()
    await torque25_harness.daemon.commit_changes(PAUSE)
    with simulate_full_disk(), pytest.raises(CommandRejectedError, match="nothing was changed"):
        await torque25_harness.daemon.commit_changes(RESUME)
    assert torque25_harness.daemon.state.paused
