"""Invariants of explanations and estimates, under random configs that use every feature."""

import copy

import numpy as np
import pytest

from schedd.analysis import count_idle_cores, explain_job, find_backfill_windows
from schedd.control.queries.jobs import build_checkjob_response
from schedd.control.scheduler_api import IterationResult
from schedd.model.jobs import JobCredentials
from schedd.model.plan import StartAction
from schedd.model.reasons import PERMANENT_CODES, ReasonCode
from schedd.model.requests import ResourceRequest, sum_by_node
from schedd.model.state import JOB_OVERRIDES
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner import create_plan
from tests.support.builders import create_validated_plan, make_chunk, make_job
from tests.support.full_workloads import FullRandomWorkload
from tests.support.seeds import get_seeds

ITERATION_COUNT = 4


def plan_workload(workload):
    return create_validated_plan(workload.snapshot, workload.config, workload.state, workload.now)


def iterate_stable_plans(seed):
    """Yield the plans that only start jobs, and that have no unconfirmed starts or untracked node usage."""
    workload = FullRandomWorkload(seed)
    for _ in range(ITERATION_COUNT):
        plan = plan_workload(workload)
        has_untracked_usage = (
            workload.state.unconfirmed_starts
            or (workload.snapshot.node_columns.reported_usage > workload.snapshot.allocated).any()
        )
        if not has_untracked_usage and all(isinstance(action, StartAction) for action in plan.actions):
            yield workload, plan
        workload.advance_iteration(plan)


def plan_next_iteration(workload, plan, changed_job, changes=()):
    """Return the plan that follows the starts of `plan`, with `changed_job` stored and `changes` applied."""
    workload = copy.copy(workload)
    workload.jobs, workload.nodes = dict(workload.jobs), list(workload.nodes)
    workload.draw_feature = lambda *feature: False
    workload.state = workload.state.apply_changes(plan.changes)
    for start in plan.starts:
        workload.execute_action(start)
    for job_id, override in workload.state.job_overrides.items():
        workload.update_state(JOB_OVERRIDES.set_entry(job_id, override._replace(force_run=None)))
    workload.state = workload.state.apply_changes(changes)
    workload.store_job(changed_job)
    workload.update_snapshot()
    workload.snapshot = workload.snapshot.apply_updates(node_metrics=plan.snapshot.node_metrics)
    return plan_workload(workload)


def has_started(plan, job_id):
    return any(job_id in (start.job.id, start.job.array_id) for start in plan.starts)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_applying_a_suggestion_starts_the_job(seed):
    for workload, plan in iterate_stable_plans(seed):
        for job, _ in list(plan.iterate_pending_jobs())[:4]:
            for suggestion in explain_job(plan, job.id).suggestions:
                next_plan = plan_next_iteration(workload, plan, suggestion.job, suggestion.changes)
                assert has_started(next_plan, job.id) == (suggestion.outcome == "now")
                if suggestion.outcome != "now":
                    assert next_plan.get_pending_reason(job.id).code not in PERMANENT_CODES | {ReasonCode.HELD}
                assert suggestion.job.walltime <= job.walltime
                assert suggestion.job.request.get_total("cores") <= job.request.get_total("cores")


@pytest.mark.parametrize("seed", get_seeds(12))
def test_every_job_has_an_explanation_and_explaining_changes_no_plan(seed):
    workload = FullRandomWorkload(seed)
    for _ in range(ITERATION_COUNT):
        plan = plan_workload(workload)
        iteration = IterationResult(1, workload.config, workload.state, plan, True)
        for job, reason in list(plan.iterate_pending_jobs())[-4:]:
            explanation = build_checkjob_response(iteration, job.id)["explanation"]
            assert explanation["blockers"]
            assert explanation["never"] or reason.code not in PERMANENT_CODES
            assert sum(group["count"] for group in explanation["nodes"]) == len(workload.nodes)
            assert (explanation["estimate"]["start"] or workload.now) >= workload.now
            assert not (explanation["never"] and explanation["estimate"]["start"])
        repeated_plan = create_plan(workload.snapshot, workload.config, workload.state, workload.now)
        assert (repeated_plan.actions, list(repeated_plan.iterate_pending_jobs())) == (
            plan.actions,
            list(plan.iterate_pending_jobs()),
        )
        workload.advance_iteration(plan)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_idle_cores_equal_unallocated_cores(seed):
    for workload, plan in iterate_stable_plans(seed):
        busy_cores = dict.fromkeys(plan.snapshot.cluster.node_names, 0)
        active_jobs = [entry for entry in plan.snapshot.active.items if entry.state != "suspended"]
        for entry in (*active_jobs, *plan.starts):
            for node, cores in sum_by_node(entry.allocation).items():
                busy_cores[node] = busy_cores.get(node, 0) + cores
        idle_cores = sum(max(dict(node.capacity)["cores"] - busy_cores[node.name], 0) for node in workload.nodes)
        cores_by_cause = count_idle_cores(plan)
        assert min(cores_by_cause.values()) >= 0
        assert sum(cores_by_cause.values()) == idle_cores


@pytest.mark.parametrize("seed", get_seeds(20))
def test_job_of_the_size_of_a_backfill_window_fits(seed):
    for workload, plan in iterate_stable_plans(seed):
        probe = make_job(9999)._replace(
            credentials=JobCredentials("newcomer"), submit_time=workload.now, request=ResourceRequest((make_chunk(),))
        )
        for window in find_backfill_windows(plan, probe)[0]:
            assert np.all(window.free >= 0)
            window_job = probe._replace(
                request=ResourceRequest((make_chunk(window.cores),)),
                walltime=min(window.seconds, UNLIMITED_WALLTIME // 2),
            )
            next_plan = plan_next_iteration(workload, plan, window_job)
            assert (
                has_started(next_plan, probe.id)
                or next_plan.starts
                or next_plan.get_pending_reason(probe.id).code in (ReasonCode.LIMIT, ReasonCode.TOO_LARGE)
            ), next_plan.get_pending_reason(probe.id)
