"""The rules of `urgency`, each tested on a single plan."""

import pytest

from schedd.model.jobs import JobState, PendingSubjobs
from schedd.model.requests import Arrangement, ResourceRequest
from schedd.model.reservations import Reservation
from schedd.model.state import FairshareCharge, JobOverride, SchedulerState, ShortJobCounter
from schedd.policy.priority.short_jobs import count_short_job_starts
from tests.support.builders import (
    HOUR,
    NOW,
    get_job_reservation_times,
    get_started_jobs,
    make_chunk,
    make_config,
    make_job,
    make_node,
    make_nodes,
    make_running_job,
    make_snapshot,
    plan_jobs,
)

DAY = 24 * HOUR
NO_SHORT_JOB_PENALTY = {"crowd": 0}


def plan_with_urgency(cluster, jobs, state=None, **settings):
    return plan_jobs(cluster, jobs, state, policy="urgency", **settings)


def compute_priorities(jobs, state=None, **settings):
    """Return the priority of each of `jobs` by id, on one fully allocated node of 12 cores."""
    result = plan_with_urgency(
        [make_node("n1", 12)], [make_running_job(0, "n1", 12, user="other"), *jobs], state, **settings
    )
    return {job.id: result.priority[row] for row, job in enumerate(result.snapshot.pending.items)}


@pytest.mark.parametrize(
    ("pending_job", "settings", "expected"),
    [
        (make_job(1, 4, walltime=DAY), {}, 2),
        (make_job(1, 4, walltime=HOUR), {}, 48),
        (make_job(1, 4, walltime=1), {}, 2 * 8640),
        (make_job(1, 12, walltime=DAY), {}, 4),
        (make_job(1, 12, walltime=DAY), {"width_weight": 10}, 11),
        (make_job(1, 4, walltime=DAY, wait_seconds=60 * HOUR), {}, 2 + 2 + 16),
        (make_job(1, 4, walltime=DAY, wait_seconds=60 * HOUR), {"patience": 60 * HOUR}, 4),
    ],
)
def test_priority_is_urgency_per_requested_day(pending_job, settings, expected):
    assert compute_priorities([pending_job], urgency=NO_SHORT_JOB_PENALTY | settings) == pytest.approx({"1": expected})


@pytest.mark.parametrize(
    ("points", "settings", "factor"),
    [(10**9, {}, 4), (-(10**9), {}, 1 / 4), (10**9, {"max_factor": 2}, 2), (5, {"factor_scale": 5}, 2.874)],
)
def test_credential_priority_scales_urgency_by_a_bounded_factor(points, settings, factor):
    priorities = compute_priorities(
        [make_job(1), make_job(2, user="bob")], users={"bob": {"priority": points}}, urgency=settings
    )
    assert priorities["2"] / priorities["1"] == pytest.approx(factor, rel=1e-3)


def test_fairshare_puts_the_light_user_first_but_not_before_a_far_shorter_job():
    charge = FairshareCharge(1e9, 1e9)
    usage = {NOW - NOW % DAY: {"total": charge, "user:alice": charge, "user:bob": FairshareCharge()}}
    jobs = [make_job(1), make_job(2, user="bob"), make_job(3, walltime=HOUR // 20)]
    priorities = compute_priorities(
        jobs, SchedulerState(usage=usage, charged_until=NOW), fairshare={"measure": "cores"}
    )
    assert priorities["1"] < priorities["2"] < priorities["3"]


@pytest.mark.parametrize(("job_count", "crowd", "divisor"), [(40, 20, 2), (80, 20, 9), (40, 10, 9), (40, 0, 1)])
def test_a_users_short_jobs_divide_the_urgency_of_all_that_users_jobs(job_count, crowd, divisor):
    flood = [make_job(job_id, walltime=600, queue="fast") for job_id in range(10, 10 + job_count)]
    priorities = compute_priorities(
        [make_job(1, walltime=None), make_job(2, walltime=None, user="bob"), *flood], urgency={"crowd": crowd}
    )
    assert priorities["2"] / priorities["1"] == pytest.approx(divisor)


def test_an_array_counts_as_its_subjobs_and_held_jobs_do_not_count():
    array = make_job("3[]", walltime=600, subjobs=PendingSubjobs(((0, 80, 1),)))
    held = [make_job(job_id, walltime=600, user="bob", state=JobState.HELD) for job_id in range(10, 90)]
    priorities = compute_priorities([make_job(1, walltime=None), make_job(2, walltime=None, user="bob"), array, *held])
    assert priorities["2"] / priorities["1"] == pytest.approx(9)


def test_started_short_jobs_count_a_fifth_and_decay():
    running_jobs = [
        make_running_job(job_id, "n1", 1, remaining_seconds=300, elapsed_seconds=300) for job_id in range(400)
    ]
    snapshot = make_snapshot(make_nodes(1, 400), running_jobs)
    initial_state = SchedulerState(short_job_counters={"gone": ShortJobCounter(5, NOW - 200 * DAY)})
    state = initial_state.apply_changes(
        count_short_job_starts(running_jobs, snapshot, make_config(policy="urgency"), initial_state, NOW - 3 * DAY)
    )
    assert state.short_job_counters == {"alice": ShortJobCounter(200, NOW - 3 * DAY)}
    priorities = compute_priorities([make_job(1, walltime=None), make_job(2, walltime=None, user="bob")], state)
    assert priorities["2"] / priorities["1"] == pytest.approx(2)


def test_the_default_walltime_determines_whether_a_started_job_is_short():
    running_jobs = [make_running_job(1, "n1", remaining_seconds=None)]
    settings = make_config(policy="urgency", queues={"batch": {"default_walltime": 600}})
    changes = count_short_job_starts(
        running_jobs, make_snapshot(make_nodes(1), running_jobs), settings, SchedulerState(), NOW
    )
    assert changes[0].value == ShortJobCounter(0.5, NOW)


def is_backfilled(walltime, wait_seconds=HOUR, state=None, **settings):
    """Return whether a job of `walltime` starts on the free node, which a two-node job needs in one hour."""
    jobs = [
        make_running_job(1, "n1"),
        make_job(2, 4, 2, wait_seconds=wait_seconds),
        make_job(3, 4, walltime=walltime, user="bob"),
    ]
    return "3" in get_started_jobs(plan_with_urgency(make_nodes(2), jobs, state, **settings))


def test_the_allowed_delay_of_a_job_reservation_shrinks_with_the_wait_time():
    # 4.03 * (walltime - 1 h) may be at most 2.5 * (1 h + 2 * 1 h).
    assert [is_backfilled(hours * HOUR) for hours in (1, 2, 3, 1000)] == [True, True, False, False]
    assert not is_backfilled(2 * HOUR, wait_seconds=48 * HOUR)
    assert not is_backfilled(None)


def test_nothing_delays_the_oldest_job_once_it_is_overdue():
    assert is_backfilled(HOUR + 1, wait_seconds=72 * HOUR)
    assert not is_backfilled(HOUR + 1, wait_seconds=72 * HOUR + 1)
    assert not is_backfilled(HOUR + 1, urgency={"protect_after": HOUR - 1})
    assert is_backfilled(HOUR, wait_seconds=1000 * HOUR)


def test_setspri_outranks_any_urgency_and_its_job_is_never_delayed():
    assert is_backfilled(
        10 * HOUR, wait_seconds=100 * HOUR, state=SchedulerState(job_overrides={"3": JobOverride(system_priority=1)})
    )
    assert not is_backfilled(HOUR + 1, state=SchedulerState(job_overrides={"2": JobOverride(system_priority=1)}))


@pytest.mark.parametrize(("features", "expected"), [(["big"], True), ([], False)])
def test_a_long_job_is_backfilled_if_the_reserved_job_can_use_other_nodes_soon_after(features, expected):
    cluster = [make_node("n1", 4, ["big"]), make_node("n2", 4, ["big"]), make_node("n3", 4, features)]
    large_job = make_job(3, wait_seconds=HOUR, request=ResourceRequest((make_chunk(2, 4, ["big"]),), Arrangement.NODES))
    jobs = [
        make_running_job(1, "n1"),
        make_running_job(2, "n3", remaining_seconds=HOUR + 60),
        large_job,
        make_job(4, walltime=10 * HOUR, user="bob"),
    ]
    assert ("4" in get_started_jobs(plan_with_urgency(cluster, jobs))) is expected


def test_urgency_never_overrides_a_reservation_or_a_limit():
    maintenance = Reservation("maintenance", ((NOW + HOUR, NOW + 2 * HOUR),), (("n1", ()),))
    state = SchedulerState(reservations={"maintenance": maintenance})
    assert not get_started_jobs(
        plan_with_urgency(make_nodes(1), [make_job(1, walltime=HOUR + 1, wait_seconds=30 * DAY)], state)
    )
    jobs = [make_running_job(1, "n1", 1), make_job(2, walltime=1, wait_seconds=30 * DAY)]
    assert not get_started_jobs(plan_with_urgency(make_nodes(1), jobs, users={"alice": {"limits": {"jobs": 1}}}))


@pytest.mark.parametrize(
    "old_job",
    [
        make_job(2, 4, 2, wait_seconds=30 * DAY, state=JobState.HELD, holds="u"),
        make_job(2, 4, 3, wait_seconds=30 * DAY),
        make_job(2, 4, 2, wait_seconds=30 * DAY, user="limited"),
    ],
    ids=["held", "impossible", "over a limit"],
)
def test_a_job_that_is_not_eligible_is_never_protected(old_job):
    jobs = [make_running_job(1, "n1", user="limited"), old_job, make_job(3, 4, walltime=10 * DAY, user="bob")]
    result = plan_with_urgency(make_nodes(2), jobs, users={"limited": {"limits": {"jobs": 1}}})
    assert (list(get_started_jobs(result)), get_job_reservation_times(result)) == (["3"], {})


def test_time_spent_over_a_limit_adds_no_urgency():
    limits = {"users": {"alice": {"limits": {"jobs": 1}}}, "urgency": NO_SHORT_JOB_PENALTY}
    pending_job = make_job(2, 4, walltime=DAY)
    blocked = plan_with_urgency(make_nodes(1, 12), [make_running_job(1, "n1"), pending_job], **limits)
    later = plan_with_urgency(
        make_nodes(1, 12), [pending_job], SchedulerState().apply_changes(blocked.changes), now=NOW + 9 * DAY, **limits
    )
    assert later.priority.tolist() == [2]
