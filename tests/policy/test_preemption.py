"""Victim selection in preemption."""

import os
import random

import pytest

from schedd.daemon.dispatch import build_intent_records
from schedd.model.jobs import JobState
from schedd.model.nodes import NodeState
from schedd.model.plan import StopAction
from schedd.model.reasons import ReasonCode
from schedd.model.requests import TaskAllocation, make_amounts
from schedd.model.state import PersistentJobReservation, SchedulerState, StopRecord
from tests.support.builders import GB, HOUR, NOW, make_job, make_node, make_nodes, make_running_job
from tests.support.policy_cases import PolicyScenario, format_starts, format_stops

FLAGS = 'queues.low.flags = ["preemptee"]; users.vip.flags = ["preemptor"]'
SUSPEND = 'preemption.by = "suspend"'
SEED_COUNT = int(os.environ.get("SCHEDD_PREEMPTION_SEEDS", 120))


def make_preemptee(name, hosts, cores=4, **fields):
    return make_running_job(name, hosts, cores, queue="low", **fields)


def make_preemptor(name="P", cores=4, **fields):
    return make_job(name, cores, user="vip", **fields)


@pytest.mark.parametrize(
    ("jobs", "settings", "expected_stop"),
    [
        pytest.param(
            [make_preemptee("old", "n1"), make_preemptee("young", "n2", elapsed_seconds=60), make_preemptor()],
            "",
            "young",
            id="least work lost",
        ),
        pytest.param(
            [make_preemptee("a", "n1", user="bob"), make_preemptee("b", "n2", elapsed_seconds=60), make_preemptor()],
            "users.bob.priority = -1",
            "a",
            id="lowest priority before least work",
        ),
        pytest.param(
            [make_preemptee("a", "n1 n2"), make_preemptor()],
            "users.alice.priority = 1",
            "",
            id="never a higher priority",
        ),
        pytest.param(
            [make_preemptee("a", "n1 n2", user="vip"), make_preemptor()], "", "", id="never an equal preemptor"
        ),
        pytest.param(
            [
                make_preemptee("a", "n1", 1, elapsed_seconds=1),
                make_preemptee("b", "n1", 3, elapsed_seconds=2),
                make_preemptee("c", "n2"),
                make_preemptor(cores=3),
            ],
            "",
            "b",
            id="no unnecessary victim",
        ),
        pytest.param(
            [
                make_preemptee("a", "n1", 2),
                make_preemptee("b", "n2", elapsed_seconds=1),
                make_preemptor(cores=2, node_count=2),
            ],
            "",
            "b",
            id="idle cores first",
        ),
        pytest.param(
            [
                make_running_job("b", "n1"),
                make_preemptee("a", "n2"),
                make_preemptor("wide", node_count=2, wait_seconds=9),
                make_preemptor(),
            ],
            "scheduling.reservation_depth = 0",
            "a",
            id="for a small job after a large one has failed",
        ),
        pytest.param(
            [
                make_preemptee("a", "n1", elapsed_seconds=1),
                make_preemptee("b", "n2"),
                make_preemptor(1),
                make_preemptor(2),
            ],
            "scheduling.search_budget = 1",
            "a",
            id="within the budget of an iteration",
        ),
        pytest.param(
            [make_preemptee("a", "n1 n2"), make_preemptor()], "users.vip.limits.cores = 3", "", id="not past a limit"
        ),
        pytest.param(
            [make_preemptee("a", "n1 n2"), make_preemptor(walltime=2 * HOUR)],
            'reservations.soon = {start = "9h", end = "10h"}',
            "",
            id="not into a reservation",
        ),
        pytest.param(
            [
                make_preemptee("a", "n1", 1),
                make_preemptee("b", "n1", 1),
                make_running_job("c", "n2", 1),
                make_preemptor(cores=1),
            ],
            'nodes.DEFAULT.access = "single_user"',
            "a b",
            id="all on a single-user node",
        ),
        pytest.param(
            [make_preemptee("a", "n1"), make_preemptor()],
            'reservations.part = {hosts = ["n2"], task_cores = 1}',
            "a",
            id="beside a partial-node reservation",
        ),
        pytest.param(
            [make_running_job("b", "n1"), make_preemptee("a", "n2"), make_preemptor()],
            'reservations.part = {hosts = ["n2"], task_cores = 1, users = ["alice"]}',
            "",
            id="not for cores that go back to a reservation",
        ),
        pytest.param(
            [make_preemptee("a", "n1", 2), make_running_job("b", "n2", 2), make_preemptor(cores=1)],
            'queues.low.flags = ["preemptee", "whole_nodes"]; nodes.n2.max_jobs = 1',
            "a",
            id="for an exclusively allocated node",
        ),
        pytest.param(
            [
                make_running_job("a", "n1", qos="mid"),
                make_running_job("b", "n2", elapsed_seconds=2 * HOUR),
                make_preemptor(),
            ],
            'qos.DEFAULT.flags = ["preemptee"]; system.qos = ["mid"]; users.vip.priority = 1',
            "b",
            id="not a named QoS for DEFAULT's flag",
        ),
        pytest.param(
            [
                make_running_job("a", "n1"),
                make_running_job("b", "n2", elapsed_seconds=2 * HOUR, user="bob"),
                make_preemptor(),
            ],
            'users.DEFAULT.flags = ["preemptee"]; users.alice.flags = []',
            "b",
            id="not a user who overrides DEFAULT",
        ),
    ],
)
def test_the_expected_victims_are_selected(jobs, settings, expected_stop):
    plan = PolicyScenario(make_nodes(2), jobs, FLAGS).create_plan(settings)
    assert format_stops(plan) == ", ".join(f"requeue {name}" for name in expected_stop.split())


def test_suspending_frees_no_memory():
    scenario = PolicyScenario(
        make_nodes(1, memory=8 * GB), [make_preemptee("a", "n1", memory=6 * GB), make_preemptor(memory=4 * GB)], FLAGS
    )
    assert (format_stops(scenario.create_plan()), format_stops(scenario.create_plan(SUSPEND))) == ("requeue a", "")


def plan_during_preemption(state, seconds, first=NodeState.UP):
    """Return the plan `seconds` after job `a` on n1, now in `state`, was asked to stop for the preemptor P."""
    scheduler_state = SchedulerState(
        job_reservations={
            "P": PersistentJobReservation(NOW - seconds, (TaskAllocation("n1", make_amounts(cores=4)),), ("a",))
        },
        stop_records={"a": StopRecord("requeue", NOW - seconds, 0)},
    )
    cluster = [make_node("n1", state=first), make_node("n2")]
    return PolicyScenario(
        cluster,
        [make_preemptee("a", "n1", state=state), make_preemptee("b", "n2"), make_preemptor()],
        FLAGS,
        scheduler_state,
    ).create_plan()


@pytest.mark.parametrize(
    ("state", "seconds", "expected_stop"),
    [
        (JobState.RUNNING, 119, ""),
        (JobState.RUNNING, 120, "requeue b"),
        (JobState.EXITING, 599, ""),
        (JobState.EXITING, 600, "requeue b"),
    ],
)
def test_a_stop_times_out_after_two_minutes_or_after_ten_while_exiting(state, seconds, expected_stop):
    plan = plan_during_preemption(state, seconds)
    assert (format_stops(plan), plan.get_pending_reason("P").code) == (expected_stop, ReasonCode.PREEMPTING)


def test_a_preemptor_does_not_wait_for_a_node_that_went_down():
    assert format_stops(plan_during_preemption(JobState.RUNNING, 5, NodeState.DOWN)) == "requeue b"


EXTRAS = [
    SUSPEND,
    'policy = "urgency"',
    'policy = "conservative"',
    "scheduling.keep_reservations = true",
    "users.vip.priority = 100",
    "users.vip.limits.cores = 7",
    'nodes.n1.access = "single_user"',
    "nodes.n2.max_jobs = 2",
    "nodes.n3.max_user_cores = 3",
    'users.vip.flags = ["preemptor", "whole_nodes"]',
    'reservations.part = {hosts = ["n[23]"], task_cores = 1, users = ["bob"], start = "9h"}',
    'reservations.soon = {hosts = ["n1"], start = "10h", end = "11h"}',
    'reservations.own = {hosts = ["n3"], max_cores = 99};'
    'reservations.own.preempting_owner = {credential = "user", name = "vip"}',
]


def generate_scenario(rng):
    jobs = []
    for host in ("n1", "n2", "n3"):
        for number, cores in enumerate(rng.choice([[4], [2, 2], [1, 3], [1, 1, 2], [3], [1]])):
            fields = {
                "queue": rng.choice(["low", "low", "batch"]),
                "user": rng.choice(["alice", "bob"]),
            }
            times = {"remaining_seconds": rng.randint(1, 8) * HOUR // 2, "elapsed_seconds": rng.randint(1, 999)}
            jobs.append(make_running_job(f"{host}-{number}", host, cores, memory=2 * GB, **fields, **times))
    for number in range(rng.randint(1, 5)):
        size = {"node_count": rng.randint(1, 2), "memory": rng.choice([0, GB, 3 * GB])}
        times = {"walltime": rng.randint(1, 8) * HOUR // 2, "wait_seconds": rng.randint(0, 999)}
        user = rng.choice(["vip", "vip", "eve"])
        jobs.append(make_job(number, rng.randint(1, 4), user=user, **size, **times))
    return PolicyScenario(make_nodes(3, memory=8 * GB), jobs, ";".join([FLAGS, *rng.sample(EXTRAS, 3)]))


def test_preemptors_start_once_their_victims_have_stopped():
    preemption_count = 0
    for seed in range(SEED_COUNT):
        scenario = generate_scenario(random.Random(seed))
        plan = scenario.create_plan()
        state = SchedulerState().apply_changes(
            [*plan.changes, *build_intent_records(plan.actions, SchedulerState(), NOW)]
        )
        if not (
            preemptors := {name for name, job_reservation in state.job_reservations.items() if job_reservation.victims}
        ):
            assert format_stops(plan) == ""
            continue
        preemption_count += 1
        jobs = dict(scenario.snapshot.jobs)
        for start in plan.starts:
            jobs[start.job.id] = start.job._replace(state=JobState.RUNNING, allocation=start.allocation, start_time=NOW)
        intermediate_scenario = PolicyScenario(
            scenario.snapshot.nodes, jobs.values(), scenario.base_settings, state, NOW
        )
        assert not [
            action
            for action in intermediate_scenario.create_plan().actions
            if isinstance(action, StopAction) and action.subject in preemptors
        ], seed
        for stop in (action for action in plan.actions if isinstance(action, StopAction)):
            suspended = stop.job._replace(state=JobState.SUSPENDED)
            requeued = stop.job._replace(state=JobState.QUEUED, allocation=(), start_time=0)
            jobs[stop.job.id] = suspended if stop.method == "suspend" else requeued
        after = PolicyScenario(scenario.snapshot.nodes, jobs.values(), scenario.base_settings, state, NOW).create_plan()
        assert preemptors <= set(format_starts(after).split()), seed
    assert preemption_count > SEED_COUNT // 5
