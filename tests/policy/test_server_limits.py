"""Which jobs count against the server's limits, in the planner and in the plan validator."""

import random
from dataclasses import replace

import pytest

from schedd.model.jobs import JobState
from schedd.model.nodes import Queue, RunLimit, Server
from schedd.model.plan import ResumeAction
from schedd.model.requests import ResourceRequest
from schedd.model.state import ForceRunOptions, JobOverride, SchedulerState
from schedd.planner.validation.plan_validator import validate_plan
from tests.support.builders import (
    HOUR,
    create_validated_plan,
    make_chunk,
    make_config,
    make_job,
    make_nodes,
    make_running_job,
    make_snapshot,
)


def create_plan(jobs, limits, queue_limits=(), state=None):
    queues = [Queue("batch", limits=queue_limits)]
    return create_validated_plan(
        make_snapshot(make_nodes(8), jobs, queues, Server(limits=limits)), make_config(), state
    )


def check_unlimited_plan(jobs, limits, queue_limits=(), state=None):
    """Plan `jobs` without limits; return the ids of the jobs whose actions the validator accepts with them."""
    actions = create_plan(jobs, (), state=state).actions
    faulty_plan = replace(create_plan(jobs, limits, queue_limits, state), actions=actions)
    return [action.job.id for action in validate_plan(faulty_plan, make_config(), state or SchedulerState())[0]]


@pytest.mark.parametrize(
    ("counted_jobs", "expected_start_count"), [("active", 1), ("unsuspended", 2), ("running", 3), ("none", 5)]
)
def test_suspended_and_exiting_jobs_count_as_the_limit_says(counted_jobs, expected_start_count):
    states = (JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING)
    jobs = [*(make_running_job(state.value, "n1", 1, state=state) for state in states), *map(make_job, range(5))]
    limits = (RunLimit("cores", 4, counted_jobs=counted_jobs),)
    assert len(create_plan(jobs, limits).starts) == expected_start_count
    assert len(check_unlimited_plan(jobs, limits)) == expected_start_count


@pytest.mark.parametrize(("max_jobs", "expected_ids"), [(1, []), (2, ["S1"]), (3, ["S1", "S2"])])
def test_preempted_jobs_resume_within_the_limit_and_before_new_jobs(max_jobs, expected_ids):
    suspended = [make_running_job(name, "n2", 1, state=JobState.SUSPENDED, preempted=True) for name in ("S1", "S2")]
    jobs = [make_running_job("R", "n1", 1), *suspended, make_job("new")]
    limits = (RunLimit("jobs", max_jobs, "user", counted_jobs="running"),)
    assert [(type(action), action.job.id) for action in create_plan(jobs, limits).actions] == [
        (ResumeAction, job_id) for job_id in expected_ids
    ]
    assert check_unlimited_plan(jobs, limits) == expected_ids


def test_a_forced_start_may_exceed_a_limit_and_counts_against_it():
    state = SchedulerState(job_overrides={"3": JobOverride(force_run=ForceRunOptions(ignore_limits=True))})
    jobs = [make_job(1), make_job(2), make_job(3, cores=4)]
    assert check_unlimited_plan(jobs, (RunLimit("cores", 2),), state=state) == ["3"]


@pytest.mark.parametrize("seed", range(40))
def test_the_validator_accepts_exactly_the_starts_of_the_planner(seed):
    generator = random.Random(seed)
    units = {"jobs": 1, "cores": 1, "requested_walltime": HOUR, "ratio": 0.25}
    names = {"all": [""], "user": ["", "a", "b"], "group": ["", "a", "b"], "project": ["", "a", "b"]}

    def create_limits():
        keys = [(measure, per, name) for measure in units for per in names for name in names[per]]
        return tuple(
            RunLimit(measure, units[measure] * generator.randint(1, 8), per, name, "running")
            for measure, per, name in generator.sample(keys, 6)
        )

    def create_job(index):
        fields = {credential: generator.choice("abc") for credential in ("user", "group", "project")}
        fields["queue"] = generator.choice(["batch", "other"])
        request = ResourceRequest((make_chunk(),), job_wide=(("ratio", generator.randint(1, 3) / 4),))
        if index < 4:
            return make_running_job(index, "n1", 1, **fields)._replace(request=request)
        return make_job(index, walltime=generator.choice([None, HOUR, 2 * HOUR]), request=request, **fields)

    arguments = [create_job(index) for index in range(24)], create_limits(), create_limits()
    assert check_unlimited_plan(*arguments) == [start.job.id for start in create_plan(*arguments).starts]
