"""The effect of `urgency` on a whole log, and its resistance to users who game it."""

import random
from functools import cache

import numpy as np
import pytest

from tests.support.job_logs import DAY, HOUR, generate_workload, make_record, run_simulation

RECORDS = generate_workload(1, 250, load=0.7)
GAMING_USERS = ("1", "2", "3")


@cache
def run_baseline(policy):
    return run_simulation(RECORDS, policy=policy)


def compute_mean_wait(result, is_selected):
    return result.compute_mean_wait(np.array([is_selected(record) for record in result.log.records]))


def compute_gaming_users_wait(result):
    return compute_mean_wait(
        result, lambda record: record.credentials.user in GAMING_USERS and record.job_id != "dummy"
    )


def test_urgency_reduces_waits_without_starvation():
    easy, urgency = (run_baseline(policy).metrics for policy in ("easy", "urgency"))
    bounds = {"slowdown": 0.7, "mean_wait": 0.85, "wide_wait": 1.2}
    assert {key: urgency[key] < max_ratio * easy[key] for key, max_ratio in bounds.items()} == dict.fromkeys(
        bounds, True
    )
    assert urgency["longest_wait"] < 3 * DAY


@pytest.mark.parametrize("burst_count", [2, 10, None], ids=["two bursts", "ten bursts", "a steady stream"])
def test_a_flood_of_short_jobs_raises_the_others_wait_no_more_than_under_easy(burst_count):
    rng, duration_seconds = random.Random(1), RECORDS[-1].submit_time
    submit_times = [
        rng.randrange(burst_count) * duration_seconds // burst_count if burst_count else rng.randrange(duration_seconds)
        for _ in range(500)
    ]
    flood = [make_record("flood", submit_time, 900, 8, user="flooder") for submit_time in submit_times]
    waits = {
        policy: compute_mean_wait(
            run_simulation(RECORDS + flood, policy=policy), lambda record: record.job_id != "flood"
        )
        for policy in ("easy", "urgency")
    }
    increases = {policy: wait - run_baseline(policy).metrics["mean_wait"] for policy, wait in waits.items()}
    assert waits["urgency"] < waits["easy"]
    assert increases["urgency"] < increases["easy"]


def test_overestimating_walltime_increases_the_users_wait():
    padded = [
        record._replace(walltime=4 * record.walltime) if record.credentials.user in GAMING_USERS else record
        for record in RECORDS
    ]
    assert compute_gaming_users_wait(run_simulation(padded)) > compute_gaming_users_wait(run_baseline("urgency"))


def test_a_dummy_job_before_each_job_does_not_reduce_the_wait():
    gaming_records = [record for record in RECORDS if record.credentials.user in GAMING_USERS]
    dummies = [
        make_record("dummy", record.submit_time, 1, walltime=record.walltime, user=record.credentials.user)
        for record in gaming_records
    ]
    assert compute_gaming_users_wait(run_simulation(dummies + RECORDS)) >= 0.95 * compute_gaming_users_wait(
        run_baseline("urgency")
    )


def test_a_job_split_into_many_short_jobs_does_not_overtake_an_older_job():
    older_records = [make_record(1, 0, HOUR, 32), make_record(2, 1, 4 * HOUR, 32, user="2")]
    split_records = [make_record("piece", 2, 600, 4, user="3")] * (24 * 8)
    assert run_simulation(older_records + split_records).schedule.start_times[1] == HOUR
