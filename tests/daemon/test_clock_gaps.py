"""A wrong clock causes no permanent loss, and real downtime still counts."""

import pytest

from schedd.control.history import History
from schedd.model.reasons import ReasonCode
from schedd.model.reservations import Reservation
from schedd.model.state import RESERVATIONS, TOTAL, USAGE_WINDOWS, FairshareCharge
from tests.support.daemon_harness import EPOCH

HOUR, DAY = 3600, 86400
MONTH = 30 * DAY
FAIRSHARE = {"measure": "cores"}
MAINTENANCE = Reservation("repair.0", ((EPOCH + 2 * DAY, EPOCH + 3 * DAY),), (("n1", ()),))
YESTERDAY = EPOCH - EPOCH % DAY - DAY

clock_errors = pytest.mark.parametrize(
    ("wrong_seconds", "with_restart"), [(0, False), (600, False), (0, True), (600, True)]
)


async def set_clock(harness, offset_seconds, with_restart):
    if with_restart:
        await harness.kill_daemon()
    harness.server.step_clock(offset_seconds)
    await (harness.start_daemon() if with_restart else harness.run_iteration())


def get_total_usage(harness):
    return {start_time: window[TOTAL].raw for start_time, window in harness.daemon.state.usage.items()}


@clock_errors
@pytest.mark.parametrize("offset_seconds", [MONTH, HOUR, -MONTH])
async def test_the_state_is_restored_when_the_clock_is_corrected(
    torque25_harness, offset_seconds, wrong_seconds, with_restart
):
    harness = torque25_harness
    harness.server.add_nodes(2)
    harness.server.submit(nodes="1:ppn=4", walltime=DAY)
    await harness.start_daemon(fairshare=FAIRSHARE)
    await harness.daemon.commit_changes(
        [
            RESERVATIONS.set_entry("repair.0", MAINTENANCE),
            USAGE_WINDOWS.set_entry(YESTERDAY, {TOTAL: FairshareCharge(7, 7)}),
        ]
    )
    await harness.advance_time(120)
    counters = harness.daemon.state.short_job_counters
    await set_clock(harness, offset_seconds, with_restart)
    await harness.advance_time(wrong_seconds)
    await set_clock(harness, -offset_seconds, with_restart)
    await harness.advance_time(60)
    await harness.run_iteration()
    assert harness.daemon.state.reservations == {"repair.0": MAINTENANCE}
    assert get_total_usage(harness) == {
        YESTERDAY: 7,
        YESTERDAY + DAY: pytest.approx(4 * harness.elapsed_seconds, abs=8),
    }
    assert harness.daemon.state.short_job_counters == counters != {}


@pytest.mark.parametrize("with_restart", [False, True])
async def test_jobs_with_timestamps_from_a_wrong_clock_are_charged_and_counted(torque25_harness, with_restart):
    harness = torque25_harness
    harness.server.add_nodes(1)
    harness.server.set_server(keep_completed=HOUR)
    harness.server.submit(walltime=600, runtime=10, user="bob")
    await harness.start_daemon(fairshare=FAIRSHARE)
    await harness.advance_time(60)
    await harness.run_iteration()
    await set_clock(harness, MONTH, with_restart)
    harness.server.submit(nodes="1:ppn=4", walltime=600, user="bob")
    await harness.advance_time()
    pending = harness.server.submit(nodes="1:ppn=4", walltime=600)
    await harness.advance_time(60)
    await set_clock(harness, -MONTH, with_restart)
    correction_time = harness.server.get_time()
    await harness.advance_time(120)
    await harness.run_iteration()
    assert sum(get_total_usage(harness).values()) == pytest.approx(10 + 4 * 180, abs=10)
    assert harness.daemon.state.short_job_counters["bob"] == pytest.approx((1, EPOCH + 60), abs=5)
    assert harness.daemon.state.short_job_counters["bob"].job_count == pytest.approx(1, abs=0.01)
    plan = harness.daemon.last_result.plan
    assert plan.wait_start_times[plan.snapshot.find_pending_row(pending.id)] == pytest.approx(correction_time, abs=1)


async def test_real_downtime_is_charged_and_ends_reservations(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(2)
    harness.server.submit(nodes="1:ppn=4", walltime=2 * MONTH)
    await harness.start_daemon(fairshare=FAIRSHARE)
    await harness.daemon.commit_changes([RESERVATIONS.set_entry("repair.0", MAINTENANCE)])
    await set_clock(harness, MONTH, with_restart=True)
    await set_clock(harness, -600, with_restart=False)
    usage = get_total_usage(harness)
    assert (len(usage), usage[min(usage)]) == (harness.daemon.config.fairshare.depth, 4 * DAY)
    assert not harness.daemon.state.reservations


async def test_usage_is_charged_once_after_a_permanent_backward_step(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(2)
    harness.server.set_server(keep_completed=DAY)
    harness.server.submit(nodes="1:ppn=4", walltime=DAY)
    harness.server.submit(walltime=600, runtime=100)
    await harness.start_daemon(fairshare=FAIRSHARE)
    await harness.advance_time(200)
    await harness.run_iteration()
    await set_clock(harness, -HOUR, with_restart=False)
    await harness.advance_time(2 * HOUR)
    await harness.run_iteration()
    assert sum(get_total_usage(harness).values()) == pytest.approx(100 + 4 * (200 + 2 * HOUR), abs=8)


async def test_a_restored_reservation_is_renamed_on_conflict_and_a_released_one_is_not_restored(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    later = MAINTENANCE._replace(intervals=((EPOCH + 2 * MONTH, EPOCH + 3 * MONTH),))
    await harness.start_daemon()
    await harness.daemon.commit_changes(
        [RESERVATIONS.set_entry("repair.0", MAINTENANCE), RESERVATIONS.set_entry("old.0", later)]
    )
    await set_clock(harness, MONTH, with_restart=False)
    await harness.daemon.commit_changes([RESERVATIONS.set_entry("repair.0", later), RESERVATIONS.delete_entry("old.0")])
    await set_clock(harness, -MONTH, with_restart=True)
    expected = {"repair.0": later, "repair.1": MAINTENANCE._replace(name="repair.1")}
    assert harness.daemon.state.reservations == expected


async def test_a_clock_step_does_not_affect_cancellation_for_walltime(torque25_harness):
    harness = torque25_harness
    harness.server.add_nodes(1)
    job = harness.server.submit(walltime=HOUR, overruns=True)
    await harness.start_daemon(enforcement={"overrun": 60})
    await harness.advance_time(60)
    await set_clock(harness, MONTH, with_restart=False)
    await harness.advance_time(HOUR - 60)
    assert job.state == "R"
    await harness.advance_time(180)
    assert job.state != "R"


@clock_errors
async def test_the_history_is_restored_when_the_clock_is_corrected(
    torque25_harness, tmp_path, wrong_seconds, with_restart
):
    harness, path = torque25_harness, tmp_path / "history.sqlite3"
    history = History(path)
    harness.observers.append(lambda result, report: history.record_iteration(result, report))

    async def step_clock(offset_seconds):
        nonlocal history
        if with_restart:
            history.close()
            history = History(path)
        await set_clock(harness, offset_seconds, with_restart)

    harness.server.add_nodes(2)
    harness.server.set_server(keep_completed=HOUR)
    short, _ = harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=DAY)
    reserved, held = harness.server.submit_jobs(2, nodes="2:ppn=4", walltime=DAY)
    harness.server.qhold(held)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(300)
    await harness.run_iteration()
    await step_clock(MONTH)

    harness.server.finish_job(short)
    harness.server.qrls(held)
    await harness.advance_time(wrong_seconds)
    await harness.run_iteration()
    await step_clock(-MONTH)
    await harness.advance_time(60)
    await harness.run_iteration()

    now, jobs = harness.server.get_time(), harness.daemon.last_result.plan.snapshot.jobs
    wait_seconds = history.get_wait_seconds(jobs[held.id], now)
    assert wait_seconds[ReasonCode.HELD] == pytest.approx(300, abs=2)
    assert sum(wait_seconds.values()) == pytest.approx(harness.elapsed_seconds, abs=2)
    assert history.list_delays(jobs[reserved.id]) == []
    assert history.get_totals("all")[""].core_seconds == pytest.approx(4 * 300, abs=8)
    assert history.get_totals("all")[""].jobs == 1
    for range_seconds in (HOUR // 2, DAY // 2, 6 * DAY):
        samples = history.list_samples(now - range_seconds, now + HOUR)
        assert sum(sample.seconds for sample in samples) == pytest.approx(harness.elapsed_seconds, abs=10)
    history.close()
