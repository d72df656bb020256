from itertools import accumulate

import pytest

from schedd.model.state import TOTAL
from tests.support.job_logs import DAY, HOUR, generate_workload, get_start_times, make_record, run_simulation


def schedule_reference_easy(records, cores):
    """Return the start time of each job under textbook EASY backfill, computed without the planner."""
    unsubmitted, queue, running, start_times = records[::-1], [], [], {}
    while unsubmitted or queue:
        now = min(
            [start_times[job.job_id] + job.runtime for job in running] + [job.submit_time for job in unsubmitted[-1:]]
        )
        running = [job for job in running if start_times[job.job_id] + job.runtime > now]
        while unsubmitted and unsubmitted[-1].submit_time == now:
            queue.append(unsubmitted.pop())
        shadow_time = extra_cores = None
        for job in queue[:]:
            free_cores = cores - sum(other.core_count for other in running)
            if job.core_count <= free_cores and (
                shadow_time is None or now + job.walltime <= shadow_time or job.core_count <= extra_cores
            ):
                if shadow_time is not None and now + job.walltime > shadow_time:
                    extra_cores -= job.core_count
                start_times[job.job_id] = now
                running.append(job)
                queue.remove(job)
            elif shadow_time is None:
                ends = [(start_times[other.job_id] + other.walltime, other.core_count) for other in running]
                slack_by_time = {
                    time: free_cores - job.core_count + sum(core_count for end, core_count in ends if end <= time)
                    for time, _ in ends
                }
                shadow_time, extra_cores = min((time, slack) for time, slack in slack_by_time.items() if slack >= 0)
    return start_times


@pytest.mark.parametrize("seed", range(2))
def test_easy_starts_every_job_when_the_textbook_algorithm_does(seed):
    records = generate_workload(seed, 300)
    assert get_start_times(run_simulation(records, policy="easy")) == schedule_reference_easy(records, 32)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("fcfs", [0, 100, 200, 300]), ("easy", [0, 100, 1003, 3]), ("conservative", [0, 100, 200, 300])],
)
def test_the_policies_differ_in_which_jobs_backfill_may_delay(policy, expected):
    records = [
        make_record(1, 0, 100, 3),
        make_record(2, 1, 100, 2),
        make_record(3, 2, 100, 4),
        make_record(4, 3, 1000, 1),
    ]
    assert run_simulation(records, 4, policy=policy).schedule.start_times == expected


def test_metrics_follow_their_definitions():
    result = run_simulation(
        [make_record(1, 0, 100, 4), make_record(2, 40, 2, 1), make_record(3, 50, 98, 2)], 4, policy="fcfs"
    )
    assert result.metrics == pytest.approx(
        {
            "jobs": 3,
            "slowdown": (1 + 62 / 10 + 148 / 98) / 3,
            "mean_wait": 110 / 3,
            "p99_wait": 59.8,
            "longest_wait": 60,
            "wide_wait": 25,
            "use": (400 + 2 + 196) / (4 * 198),
            "never_started": 0,
            "preemptions": 0,
        }
    )


def test_a_job_that_fits_the_pool_waits_where_the_free_cores_are_on_separate_nodes():
    records = [make_record(1, 0, 100, 3), make_record(2, 0, 200, 3), make_record(3, 1, 50, 2)]
    assert [get_start_times(run_simulation(records, 8, size))["3"] for size in (None, 4)] == [1, 100]


@pytest.mark.parametrize("policy", ["urgency", "conservative"])
def test_on_nodes_every_job_runs_once_and_cores_are_never_oversubscribed(policy):
    result = run_simulation(generate_workload(3, 120, cores=36), 36, 8, policy=policy)
    for job, start, end in zip(result.log.records, result.schedule.start_times, result.schedule.end_times, strict=True):
        assert job.submit_time <= start == end - job.runtime
    steps = sorted(step for start, end, cores in result.schedule.runs for step in ((start, cores), (end, -cores)))
    assert max(accumulate(change for _, change in steps)) <= 36


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fairshare": {"measure": "cores", "window": 6 * HOUR, "depth": 3}},
        {"policy": "easy", "priority": {"bypass": {"weight": 50}}},
        {"users": {"DEFAULT": {"limits": {"jobs": 1}}}},
    ],
    ids=["plain", "fairshare", "bypass", "limits"],
)
def test_skipping_plans_changes_neither_start_times_nor_state(settings):
    with_skipping, without_skipping = (
        run_simulation(generate_workload(4, 120), plan_always=plan_always, **settings).schedule
        for plan_always in (False, True)
    )
    assert (with_skipping.start_times, with_skipping.state) == (without_skipping.start_times, without_skipping.state)
    assert with_skipping.plan_count < without_skipping.plan_count or "users" in settings


def test_fairshare_is_charged_for_every_job():
    records = generate_workload(5, 60)
    usage = run_simulation(records, fairshare={"measure": "cores", "depth": 100}).schedule.state.usage
    assert sum(window[TOTAL].raw for window in usage.values()) == sum(job.runtime * job.core_count for job in records)


def test_the_end_of_a_standing_reservation_triggers_a_plan():
    daytime = {"day": {"start": 8 * HOUR, "end": 17 * HOUR, "users": ["staff"]}}
    result = run_simulation([make_record(1, 9 * HOUR, HOUR), make_record(2, 9 * HOUR, 2 * DAY)], reservations=daytime)
    assert result.schedule.start_times == [17 * HOUR, -1]
    assert result.metrics["never_started"] == 1
    assert "reservation day" in next(iter(result.count_never_started_reasons()))


@pytest.mark.parametrize(("method", "expected_last_run"), [("requeue", (151, 1151)), ("suspend", (151, 1051))])
def test_a_preempted_job_starts_again_or_resumes(method, expected_last_run):
    queues = {"batch": {"flags": ["preemptee"]}, "fast": {"flags": ["preemptor"], "priority": 1000}}
    records = [make_record(1, 0, 1000, 4), make_record(2, 100, 50, 4, queue="fast")]
    result = run_simulation(records, 4, queues=queues, preemption={"by": method})
    assert result.schedule.runs == [(0, 100, 4), (101, 151, 4), (*expected_last_run, 4)]
    assert result.metrics["preemptions"] == 1
