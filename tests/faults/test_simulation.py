"""Run a small set of seeds, and verify that the invariant checker detects injected planner defects."""

from dataclasses import replace

import pytest

from schedd.daemon import iteration
from schedd.model.state import SchedulerState
from tests.faults.liveness import check_liveness
from tests.faults.simulation import simulate_seed


@pytest.mark.parametrize("seed", [*range(100), 1045])
def test_invariants_hold_under_random_faults(seed, tmp_path):
    simulate_seed(seed, tmp_path)


@pytest.mark.parametrize("seed", [*range(12), 1000, 1500, 1650])
def test_valid_jobs_start_while_other_jobs_and_nodes_keep_failing(seed, tmp_path):
    simulate_seed(seed, tmp_path, run_check=check_liveness)


def drop_reservations(snapshot, config, state):
    return snapshot, config.model_copy(update={"reservations": {}}), replace(state, reservations={})


def drop_limits(snapshot, config, state):
    return snapshot, config.model_copy(update={"users": {}}), state


def drop_running_jobs(snapshot, config, state):
    nodes = [node._replace(used=()) for node in snapshot.nodes]
    return snapshot.apply_updates(removed_ids=[job.id for job in snapshot.active.items], nodes=nodes), config, state


def reset_charged_until(snapshot, config, state):
    return snapshot, config, replace(state, charged_until=min(state.charged_until, 1))


def drop_usage(snapshot, config, state):
    return snapshot, config, replace(state, usage=SchedulerState().usage)


def enable_preemption(snapshot, config, state):
    preemption = config.preemption.model_copy(update={"queue_priority": 100})
    return snapshot, config.model_copy(update={"preemption": preemption}), state


@pytest.mark.parametrize(
    ("apply_defect", "expected_message"),
    [
        (drop_reservations, "started into a reservation"),
        (drop_limits, "over the limit"),
        (drop_running_jobs, "oversubscribed"),
        (reset_charged_until, "usage overcharged"),
        (drop_usage, "usage lost"),
        (enable_preemption, "preempted without cause"),
    ],
)
def test_the_checker_detects_a_defective_planner(apply_defect, expected_message, tmp_path, monkeypatch):
    def create_defective_plan(snapshot, config, state, now):
        return create_plan(*apply_defect(snapshot, config, state), now)

    create_plan = iteration.create_plan
    monkeypatch.setattr(iteration, "create_plan", create_defective_plan)
    monkeypatch.setattr(iteration, "validate_plan", lambda plan, *_: (plan.actions, []))
    with pytest.raises(ExceptionGroup) as caught:
        for seed in range(50):
            simulate_seed(seed, tmp_path / str(seed))
    assert caught.group_contains(AssertionError, match=expected_message)
