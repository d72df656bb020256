"""The availability profile and the earliest-start search, compared with a table of every second."""

from random import Random

import numpy as np
import pytest

from schedd.model.state import SchedulerState
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.placement import earliest_start
from schedd.planner.resources import events
from schedd.planner.resources.events import create_events
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.resource_state import ResourceState
from tests.support.builders import (
    HOUR,
    get_job_reservation_times,
    get_started_jobs,
    make_job,
    make_node,
    make_nodes,
    make_running_job,
    plan_jobs,
)
from tests.support.seeds import get_seeds

START_TIME, DURATION_SECONDS, RESOURCE_COUNT, NODE_COUNT = 1000, 40, 2, 3


@pytest.fixture(params=[1, 300])
def event_batch_size(request, monkeypatch):
    monkeypatch.setattr(events, "_FIRST_BATCH_SIZE", request.param)


class ProfileModel:
    """A profile, and a `table` of the free amounts by resource, node and second from START_TIME."""

    def __init__(self, random):
        self.random, self.claims = random, []
        self.table = np.full((RESOURCE_COUNT, NODE_COUNT, 2 * DURATION_SECONDS), 6)
        releases = []
        for _ in range(random.randint(0, 4)):
            claim, _, end_time = self.create_random_claim()
            self.subtract_claim(claim, START_TIME, end_time)
            releases.append(create_events(claim.nodes, end_time, claim.amounts))
        self.profile = AvailabilityProfile(self.table[:, :, 0].copy(), START_TIME, lambda: releases)

    def create_random_claim(self):
        random = self.random
        nodes = random.sample(range(NODE_COUNT), random.randint(1, NODE_COUNT))
        amounts = [[random.randint(0, 3) for _ in nodes] for _ in range(RESOURCE_COUNT)]
        start_offset = random.choice([0, random.randrange(DURATION_SECONDS)])
        return (
            ResourceClaim(np.array(nodes), np.array(amounts)),
            START_TIME + start_offset,
            START_TIME + random.randint(start_offset + 1, DURATION_SECONDS),
        )

    def subtract_claim(self, claim, start_time, end_time):
        self.table[:, claim.nodes, start_time - START_TIME : end_time - START_TIME] -= claim.amounts[:, :, None]

    def apply_random_change(self):
        if self.claims and self.random.random() < 0.25:
            claim, start_time, end_time = self.claims.pop(self.random.randrange(len(self.claims)))
            self.profile.remove_claim(claim, start_time, end_time)
            self.subtract_claim(claim.negate_amounts(), start_time, end_time)
        else:
            self.claims.append(self.create_random_claim())
            self.profile.add_claim(*self.claims[-1])
            self.subtract_claim(*self.claims[-1])

    def get_min_free(self, start_time, end_time):
        return self.table[:, :, start_time - START_TIME : end_time - START_TIME].min(axis=2)


def iterate_models(seed):
    """Yield after only some of the changes, because queries fill the profile's caches."""
    random = Random(seed)
    for _ in range(3):
        model = ProfileModel(random)
        for _ in range(12):
            model.apply_random_change()
            if random.random() < 0.6:
                yield random, model


@pytest.mark.parametrize("seed", get_seeds(15))
def test_get_free_until_returns_the_minimum_up_to_the_end_time(seed, event_batch_size):
    for random, model in iterate_models(seed):
        end_time = START_TIME + random.randint(1, DURATION_SECONDS + 5)
        free, min_end_time = model.profile.get_free_until(end_time)
        assert free.tolist() == model.get_min_free(START_TIME, end_time).tolist()
        assert min_end_time <= end_time
        assert free.tolist() == model.get_min_free(START_TIME, max(min_end_time, START_TIME + 1)).tolist()


@pytest.mark.parametrize("seed", get_seeds(15))
def test_step_function_returns_the_minimum_of_any_interval(seed, event_batch_size):
    for _, model in iterate_models(seed):
        _, start_time, end_time = model.create_random_claim()
        assert (
            model.profile.get_step_function(start_time).get_min_free(start_time, end_time).tolist()
            == model.get_min_free(start_time, end_time).tolist()
        )
        assert (
            model.profile.get_step_function(START_TIME).get_min_free(START_TIME - 5, end_time).tolist()
            == model.get_min_free(START_TIME, end_time).tolist()
        )

        profile_copy, (claim, *interval) = model.profile.copy(), model.create_random_claim()
        profile_copy.add_claim(claim, *interval)
        time_columns = (np.full(len(claim.nodes), time) for time in interval)
        reduced = model.profile.build_reduced_step_function(claim.nodes, *time_columns, claim.amounts)
        model.subtract_claim(claim, *interval)
        for steps in (profile_copy.get_step_function(start_time), reduced):
            assert (
                steps.get_min_free(start_time, end_time).tolist() == model.get_min_free(start_time, end_time).tolist()
            )
        model.subtract_claim(claim.negate_amounts(), *interval)
        assert model.profile.get_free_until(end_time)[0].tolist() == model.get_min_free(START_TIME, end_time).tolist()


@pytest.mark.parametrize("seed", get_seeds(15))
def test_startable_task_count_is_an_upper_bound(seed, event_batch_size):
    for random, model in iterate_models(seed):
        steps, duration = model.profile.get_step_function(START_TIME), random.randint(1, DURATION_SECONDS)
        for max_tasks in (1, 3):
            intervals = steps.find_start_intervals((steps.free[0] // 2).clip(0, max_tasks), duration)
            task_counts = intervals.count_startable_tasks(steps.change_times)
            exact_counts = [
                (model.get_min_free(time, time + duration)[0] // 2).clip(0, max_tasks).sum()
                for time in steps.change_times
            ]
            assert (task_counts == exact_counts).all() if max_tasks == 1 else (task_counts >= exact_counts).all()


@pytest.mark.parametrize("seed", get_seeds(10))
@pytest.mark.parametrize("prefix_length", [1, 200])
def test_each_job_reservation_starts_at_the_earliest_feasible_second(
    seed, prefix_length, event_batch_size, monkeypatch
):
    monkeypatch.setattr(earliest_start, "_FIRST_PREFIX_LENGTH", prefix_length)
    random, nodes = Random(seed), make_nodes(5, cores=4)
    table = np.full((5, 1200), 4)
    jobs = [
        make_running_job(100 + index, f"n{index + 1}", remaining_seconds=random.randint(1, 20)) for index in range(5)
    ]
    for index, job in enumerate(jobs):
        table[index, : job.walltime - HOUR] = 0
    jobs += [make_job(index, random.randint(1, 4), random.randint(1, 4), random.randint(1, 25)) for index in range(40)]
    plan = plan_jobs(nodes, jobs, policy="conservative", placement={"pack_nodes": seed % 2 == 1})

    assert len(plan.job_reservations) == 40
    for reservation in plan.job_reservations:
        (chunk,), walltime = reservation.job.request.chunks, reservation.job.walltime
        start_offset = reservation.start_time - plan.now
        cores, max_tasks = dict(chunk.amounts)["cores"], chunk.count if seed % 2 else 1
        task_counts = (
            (table[:, time : time + walltime].min(axis=1) // cores).clip(0, max_tasks).sum() for time in range(1200)
        )
        assert start_offset == next(time for time, tasks in enumerate(task_counts) if tasks >= chunk.count)
        for task in reservation.allocation:
            table[int(task.node[1:]) - 1, start_offset : start_offset + walltime] -= cores * task.count
    assert table.min() >= 0


def test_search_attempts_few_of_many_candidate_times(monkeypatch):
    attempts, create_scorer = [], ResourceState._create_scorer
    monkeypatch.setattr(
        ResourceState, "_create_scorer", lambda *arguments: attempts.append(1) or create_scorer(*arguments)
    )
    # The upper bound ignores single-user access, so the end of every job is a candidate time.
    jobs = [
        make_running_job(100 + index, "n1", cores=1, remaining_seconds=index + 1, user="bob") for index in range(2000)
    ]
    plan = plan_jobs(make_nodes(1, cores=2000), [*jobs, make_job(1)], nodes={"n1": {"access": "single_user"}})
    assert get_job_reservation_times(plan) == {"1": 2000}
    assert len(attempts) < 200


@pytest.mark.parametrize("other_node_count", [0, 700])
def test_gpu_that_is_released_later_does_not_delay_a_job_reservation(other_node_count):
    nodes = [make_node("gpu", 8, gpus=1), make_node("cpu", 8), *make_nodes(other_node_count, cores=1)]
    jobs = [
        make_running_job(100, "gpu", cores=7, remaining_seconds=600),
        make_running_job(101, "gpu", cores=1, gpus=1, remaining_seconds=20 * HOUR),
        make_running_job(102, "cpu", cores=8, remaining_seconds=30 * HOUR),
        *(
            make_running_job(200 + index, f"n{index + 1}", cores=1, remaining_seconds=700 + index)
            for index in range(other_node_count)
        ),
        make_job(1, cores=6, walltime=24 * HOUR),
    ]
    assert get_job_reservation_times(plan_jobs(nodes, jobs, nodes={"gpu": {"cores_per_idle_gpu": 4}})) == {"1": 600}


def test_job_without_walltime_does_not_backfill_ahead_of_a_job_reservation():
    jobs = [
        make_running_job(100 + index, "n1", cores=1, remaining_seconds=0, elapsed_seconds=HOUR + index)
        for index in range(7)
    ]
    plan = plan_jobs(make_nodes(1, cores=8), [*jobs, make_job(1, cores=6, wait_seconds=HOUR), make_job(2, walltime=0)])
    assert get_started_jobs(plan) == {}
    assert plan.get_pending_reason("1").value == UNLIMITED_WALLTIME


def test_renewing_persistent_reservations_counts_against_the_search_budget():
    jobs = [make_running_job(100, "n1"), *(make_job(index, cores=4) for index in range(10))]
    settings = {"policy": "conservative", "scheduling": {"keep_reservations": True, "search_budget": 3}}
    state = SchedulerState().apply_changes(plan_jobs(make_nodes(1), jobs, **settings).changes)
    assert get_job_reservation_times(plan_jobs(make_nodes(1), jobs, state, **settings)) == {
        "0": HOUR,
        "1": 2 * HOUR,
        "2": 3 * HOUR,
    }


def test_oldest_job_with_no_backfill_flag_delays_no_other_job():
    jobs = [make_job(1, cores=4, walltime=0, wait_seconds=100 * HOUR), make_job(2, cores=4, walltime=60, user="bob")]
    settings = {"urgency": {"patience": 1000 * HOUR}, "users": {"alice": {"flags": ["no_backfill"]}}}
    assert get_started_jobs(plan_jobs(make_nodes(1), jobs, policy="urgency", **settings)) == {"2": {"n1": 4}}
