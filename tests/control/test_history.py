from zoneinfo import ZoneInfo

import pytest

from schedd.control.history import JobTotals, StartDelay, format_delay, totals
from schedd.model.jobs import JobCredentials, JobState
from schedd.model.nodes import NodeState
from schedd.model.reasons import ReasonCode
from schedd.model.reservations import Reservation
from schedd.model.state import JOB_OVERRIDES, RESERVATIONS, JobOverride
from schedd.model.units import UNLIMITED_WALLTIME
from tests.support.fake_scheduler import EPOCH, HOUR, FakeScheduler


def test_wait_seconds_are_attributed_to_the_reason_at_the_time():
    scheduler = FakeScheduler()
    running, job = scheduler.submit_job(4), scheduler.submit_job(4, state=JobState.HELD, holds="u")
    scheduler.run_iteration()
    scheduler.update_job(job, state=JobState.QUEUED, holds="")
    scheduler.run_iteration(100)
    scheduler.update_job(job, state=JobState.HELD, holds="u")
    scheduler.run_iteration(500)
    assert list(scheduler.history.get_wait_seconds(job, EPOCH + 620).items()) == [
        (ReasonCode.JOB_RESERVATION, 500),
        (ReasonCode.HELD, 120),
    ]

    scheduler.update_job(job, state=JobState.QUEUED, holds="")
    scheduler.remove_job(running)
    scheduler.run_iteration(50)
    scheduler.run_iterations(300)
    assert scheduler.history.get_wait_seconds(job, scheduler.current_time) == {
        ReasonCode.JOB_RESERVATION: 500,
        ReasonCode.HELD: 150,
    }
    assert scheduler.history.get_wait_seconds(running, scheduler.current_time) == {}


def test_wait_records_are_independent_when_jobs_are_added_and_removed():
    scheduler = FakeScheduler()
    jobs = []
    for index in range(12):
        jobs.append(scheduler.submit_job(state=JobState.HELD, holds="u"))
        if index % 3 == 2:
            scheduler.remove_job(jobs.pop(index // 3))
        scheduler.run_iteration()
        scheduler.current_time += 10
    for job in jobs:
        assert scheduler.history.get_wait_seconds(job, scheduler.current_time) == {
            ReasonCode.HELD: scheduler.current_time - job.submit_time
        }


def test_backward_clock_step_does_not_reduce_a_wait():
    scheduler = FakeScheduler()
    scheduler.submit_job(4)
    job = scheduler.submit_job(4, state=JobState.HELD, holds="u")
    scheduler.run_iteration()
    scheduler.update_job(job, state=JobState.QUEUED, holds="")
    scheduler.run_iteration(-600)
    assert scheduler.history.get_wait_seconds(job, scheduler.current_time + 5) == {ReasonCode.JOB_RESERVATION: 5}


def create_job_reservation(cores=4):
    """Return a scheduler, a running job of `cores`, and a job with a job reservation at that job's end."""
    scheduler = FakeScheduler()
    running, pending = scheduler.submit_job(cores), scheduler.submit_job(4)
    scheduler.run_iteration()
    scheduler.run_iteration(30)
    assert [
        (reservation.job, reservation.start_time) for reservation in scheduler.last_result.plan.job_reservations
    ] == [(pending, EPOCH + HOUR)]
    return scheduler, running, pending


def set_system_priority(scheduler, job):
    scheduler.state = scheduler.state.apply_changes([JOB_OVERRIDES.set_entry(job.id, JobOverride(system_priority=10))])


def test_delay_names_the_job_that_started_on_the_reserved_nodes():
    scheduler, _, pending = create_job_reservation(cores=2)
    small = scheduler.submit_job(1, 4 * HOUR)
    set_system_priority(scheduler, small)
    scheduler.run_iteration(30)
    scheduler.run_iterations(120)
    assert scheduler.history.list_delays(pending) == [
        StartDelay(EPOCH + 60, EPOCH + HOUR, EPOCH + 60 + 4 * HOUR, small.id, "started")
    ]


def test_lost_job_reservation_is_attributed_when_the_job_is_reserved_again():
    scheduler, running, pending = create_job_reservation()
    promoted = scheduler.submit_job(4, 2 * HOUR)
    set_system_priority(scheduler, promoted)
    scheduler.run_iteration(30)
    assert scheduler.history.list_delays(pending) == []
    scheduler.remove_job(running)
    scheduler.run_iteration(HOUR - 60)
    assert scheduler.history.list_delays(pending) == [
        StartDelay(EPOCH + HOUR, EPOCH + HOUR, EPOCH + 3 * HOUR, promoted.id, "outranked")
    ]


def test_long_overrun_is_one_delay():
    scheduler, running, pending = create_job_reservation()
    scheduler.run_iterations(2 * HOUR, interval_seconds=120)
    [delay] = scheduler.history.list_delays(pending)
    assert (delay.old_start_time, delay.cause, delay.delay_type) == (EPOCH + HOUR, running.id, "overran")
    assert delay.new_start_time >= scheduler.current_time


def test_delay_names_the_job_whose_walltime_was_extended():
    scheduler, running, pending = create_job_reservation()
    scheduler.update_job(running, walltime=2 * HOUR)
    scheduler.run_iteration(30)
    assert [delay[2:] for delay in scheduler.history.list_delays(pending)] == [
        (EPOCH + 2 * HOUR, running.id, "extended")
    ]


def test_delay_names_a_new_reservation():
    scheduler, _, pending = create_job_reservation()
    maintenance = Reservation("repair", ((EPOCH + HOUR, EPOCH + 5 * HOUR),), (("n1", ()),))
    scheduler.state = scheduler.state.apply_changes([RESERVATIONS.set_entry("repair", maintenance)])
    scheduler.run_iteration(30)
    assert [delay[2:] for delay in scheduler.history.list_delays(pending)] == [
        (EPOCH + 5 * HOUR, "repair", "reservation")
    ]


def test_delay_names_a_node_that_went_down():
    scheduler = FakeScheduler(node_count=2)
    scheduler.submit_job(4), scheduler.submit_job(4, 3 * HOUR)
    pending = scheduler.submit_job(4)
    scheduler.run_iteration()
    [reservation] = scheduler.run_iteration(30).job_reservations
    scheduler.update_node(reservation.allocation[0].node, state=NodeState.DOWN)
    scheduler.run_iteration(30)
    assert [delay[2:] for delay in scheduler.history.list_delays(pending)] == [
        (EPOCH + 3 * HOUR, reservation.allocation[0].node, "nodes")
    ]


def test_start_one_poll_after_the_reserved_time_is_not_a_delay():
    scheduler, running, pending = create_job_reservation()
    scheduler.remove_job(running)
    assert [start.job for start in scheduler.run_iteration(HOUR).starts] == [pending]
    scheduler.run_iteration(30)
    assert scheduler.history.list_delays(pending) == []


def test_formatted_delay_includes_its_cause():
    delay = StartDelay(EPOCH, EPOCH + HOUR, UNLIMITED_WALLTIME, "7.head", "started")
    assert format_delay(delay, ZoneInfo("UTC")) == (
        "Jan 15 08:00: its start moved from Jan 15 09:00 to an unknown time, because job 7 started on its nodes"
    )


def test_utilization_is_weighted_by_time_not_by_iterations():
    scheduler = FakeScheduler()
    job = scheduler.submit_job(4)
    scheduler.run_iteration()
    scheduler.run_iterations(60, interval_seconds=2)
    scheduler.remove_job(job)
    scheduler.run_iteration()
    scheduler.run_iteration(240)
    [sample] = scheduler.history.list_samples(EPOCH - 2 * HOUR, scheduler.current_time)
    assert (sample.seconds, sample.cores, sample.busy, sample.running) == (300, 4, 0.8, 0.2)
    assert scheduler.history.get_mean_idle_cores(EPOCH, scheduler.current_time) == (
        300,
        {"no_demand": pytest.approx(3.2)},
    )


def test_interval_without_status_is_not_counted():
    scheduler = FakeScheduler()
    scheduler.run_iteration()
    scheduler.run_iteration(60)
    scheduler.run_iteration(5 * HOUR)
    scheduler.run_iteration(30)
    assert scheduler.history.get_mean_idle_cores(EPOCH, scheduler.current_time)[0] == 90


def test_finished_job_is_counted_once_whether_listed_or_purged():
    scheduler = FakeScheduler(qos={"high": {}}, users={"bob": {"default_qos": "high"}})
    listed, purged = (
        scheduler.submit_job(2, 400),
        scheduler.submit_job(2, 400, credentials=JobCredentials("bob", "chem")),
    )
    cancelled = scheduler.submit_job(4)
    scheduler.current_time += 100
    scheduler.run_iteration()
    scheduler.run_iteration(100)
    scheduler.update_job(listed, state=JobState.DONE, end_time=EPOCH + 200, exit_status=1)
    scheduler.remove_job(purged)
    scheduler.update_job(cancelled, state=JobState.DONE, end_time=EPOCH + 200)
    scheduler.run_iteration(100)
    scheduler.run_iteration(30)
    scheduler.remove_job(listed)
    scheduler.run_iteration(30)
    assert scheduler.history.get_totals("user") == {
        "alice": JobTotals(1, 0, 200, 800, 100, 100, 2.0, 2.0, 0.25),
        "bob": JobTotals(1, 1, 400, 800, 100, 100, 1.5, 1.5, 0.5),
    }
    assert scheduler.history.get_totals("group") == {"chem": JobTotals(2, 1, 600, 1600, 200, 100, 3.5, 2.0, 0.75)}
    assert scheduler.history.get_totals("all")[""] == scheduler.history.get_totals("group")["chem"]
    assert scheduler.history.get_totals("qos")["high"].jobs == 1


def test_job_shorter_than_a_poll_is_counted_and_a_requeued_job_is_not():
    scheduler = FakeScheduler()
    short, requeued = scheduler.submit_job(), scheduler.submit_job()
    scheduler.run_iteration()
    scheduler.remove_job(short)
    scheduler.run_iteration(10)
    scheduler.update_job(requeued, state=JobState.HELD, holds="u", allocation=())
    scheduler.run_iteration(10)
    assert scheduler.history.get_totals("all")[""][:3] == (1, 1, 10)


def test_least_recently_used_account_names_are_evicted(monkeypatch):
    monkeypatch.setattr(totals, "MAX_NAME_COUNT", 3)
    scheduler = FakeScheduler()
    for account in "abacad":
        job = scheduler.submit_job(credentials=JobCredentials("alice", account=account))
        scheduler.run_iteration(10)
        scheduler.remove_job(job)
        scheduler.run_iteration(10)
    assert {name: job_totals.jobs for name, job_totals in scheduler.history.get_totals("account").items()} == {
        "a": 3,
        "c": 1,
        "d": 1,
    }
