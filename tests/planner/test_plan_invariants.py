"""Invariants of every plan, under random configs that use every feature."""

import gc
import weakref
from collections import Counter, defaultdict
from dataclasses import replace
from math import inf

import pytest

from schedd.config.nodes import NodeSettings
from schedd.model.jobs import JobState
from schedd.model.nodes import NodeState
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.model.requests import Sharing, sum_by_node
from schedd.planner import create_plan
from schedd.planner.passes.candidates import CandidateQueue
from schedd.policy.effective import resolve_policy
from schedd.policy.policy_cache import PolicyCache
from tests.planner.reference.ranking import measure_job
from tests.support.builders import create_validated_plan, make_config
from tests.support.full_workloads import FullRandomWorkload
from tests.support.seeds import get_seeds

ITERATION_COUNT = 10


def iterate_plans(seed):
    workload = FullRandomWorkload(seed)
    for _ in range(ITERATION_COUNT):
        plan = create_validated_plan(workload.snapshot, workload.config, workload.state, workload.now)
        yield workload, plan
        workload.advance_iteration(plan)


def list_decisions(plan):
    return (
        list(plan.actions),
        list(plan.job_reservations),
        list(plan.iterate_pending_jobs()),
        list(plan.changes),
    )


def list_started_jobs(plan):
    return [
        start.job._replace(state=JobState.RUNNING, allocation=start.allocation, start_time=plan.now)
        for start in plan.starts
    ]


def is_forced_run(workload, job):
    override = workload.state.job_overrides.get(job.id) or workload.state.job_overrides.get(job.array_id)
    return (
        override and override.force_run and (override.force_run.ignore_limits or override.force_run.ignore_reservations)
    )


def assert_within_limits(workload, plan):
    used, active = Counter(), plan.snapshot.active.items
    for job in (*active, *list_started_jobs(plan)):
        policy = resolve_policy(job.credentials, workload.config, plan.snapshot.cluster)
        walltime = min(job.walltime, policy.default_walltime or inf) if job.walltime > 1e9 else job.walltime
        for rule in policy.limits:
            size = measure_job(job, rule.measure, max(job.start_time + walltime - plan.now, 0))
            used[rule.counter_key] += size
            assert job in active or is_forced_run(workload, job) or not size or used[rule.counter_key] <= rule.hard


def assert_within_node_rules(workload, plan):
    jobs_by_node, active = defaultdict(list), plan.snapshot.active.items
    for job in (*(other for other in active if other.state is not JobState.SUSPENDED), *list_started_jobs(plan)):
        for node, cores in sum_by_node(job.allocation).items():
            jobs_by_node[node].append((job, cores))
            if job in active or is_forced_run(workload, job):
                continue
            settings, node_jobs = workload.config.nodes.get(node, NodeSettings()), jobs_by_node[node]
            user_cores = [cores for other, cores in node_jobs if other.credentials.user == job.credentials.user]
            assert len(node_jobs) <= (1 if settings.access == "single_job" else settings.max_jobs or inf)
            assert sum(cores for _, cores in node_jobs) <= (settings.max_cores or inf)
            assert len(user_cores) <= (settings.max_user_jobs or inf) and sum(user_cores) <= (
                settings.max_user_cores or inf
            )
            if settings.access == "single_user" or any(
                other.request.sharing is Sharing.SAME_USER for other, _ in node_jobs
            ):
                assert len(user_cores) == len(node_jobs)


def assert_job_reservations_are_consistent(plan):
    reserved_ids = [reservation.job.id for reservation in plan.job_reservations]
    assert len(set(reserved_ids)) == len(reserved_ids)
    assert {start.job.id for start in plan.starts}.isdisjoint(reserved_ids)
    assert all(reservation.start_time >= plan.now for reservation in plan.job_reservations)


def assert_no_deadlock(workload, plan):
    """On idle nodes with no reservations, no job may wait for another."""
    is_busy = any(node.used or node.state is NodeState.BUSY for node in workload.nodes) or len(plan.snapshot.active)
    has_restrictions = plan.reservations or workload.state.job_reservations or workload.config.needs_node_metrics
    if not (is_busy or has_restrictions or plan.actions):
        assert not [
            job.id
            for job, reason in plan.iterate_pending_jobs()
            if reason.code in (ReasonCode.PRIORITY, ReasonCode.JOB_RESERVATION)
        ]


def assert_reasons_are_true(workload, plan):
    """A job whose reason is a lack of nodes must not start when it is the only pending job."""
    if any(action not in plan.starts for action in plan.actions) or workload.state.unconfirmed_starts:
        return
    reasons = {job: reason for job, reason in plan.iterate_pending_jobs() if reason.code in ELIGIBLE_CODES}
    state = replace(workload.state, job_reservations={}, job_overrides={})
    removed_ids = [job.id for job in plan.snapshot.pending.items]
    removed_ids += [job.id for job in plan.snapshot.active.items if job.state is JobState.SUSPENDED]
    for job in workload.random.sample(list(reasons), min(len(reasons), 2)):
        if len(removed_ids) == len(plan.snapshot.pending) and not job.subjobs:
            nodes = [node._replace(used=()) for node in workload.nodes]
            if not workload.draw_feature("faults") and not workload.config.needs_node_metrics:
                snapshot = plan.snapshot.apply_updates(
                    jobs=[*list_started_jobs(plan), job], removed_ids=removed_ids, nodes=nodes
                )
                starts, code = create_plan(snapshot, workload.config, state, plan.now).starts, reasons[job].code
                allowed_codes = (ReasonCode.PRIORITY, ReasonCode.JOB_RESERVATION, ReasonCode.PREEMPTING)
                assert not starts or code in allowed_codes, (job, reasons[job])


@pytest.mark.parametrize("seed", get_seeds(20))
def test_plans_are_valid_respect_limits_and_have_true_reasons(seed):
    for workload, plan in iterate_plans(seed):
        assert_within_limits(workload, plan)
        assert_within_node_rules(workload, plan)
        assert_job_reservations_are_consistent(plan)
        assert_reasons_are_true(workload, plan)
        assert_no_deadlock(workload, plan)


@pytest.mark.parametrize("seed", get_seeds(8))
def test_plans_depend_on_neither_earlier_polls_nor_earlier_calls(seed):
    for workload, plan in iterate_plans(seed):
        fresh_plan = create_plan(
            workload.build_fresh_snapshot(), make_config(**workload.settings), workload.state, workload.now
        )
        repeated_plan = create_plan(workload.snapshot, workload.config, workload.state, workload.now)
        assert list_decisions(fresh_plan) == list_decisions(repeated_plan) == list_decisions(plan)


@pytest.mark.parametrize("seed", get_seeds(8))
def test_pruning_changes_no_decision(seed, monkeypatch):
    for workload, plan in iterate_plans(seed):
        with monkeypatch.context() as patch:
            patch.setattr(CandidateQueue, "prune_equivalent", lambda *_, **__: None)
            unpruned_plan = create_plan(workload.snapshot, workload.config, workload.state, workload.now)
        assert list_decisions(unpruned_plan) == list_decisions(plan)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_cached_policies_of_unconfigured_users_and_groups_equal_resolved_ones(seed):
    workload = FullRandomWorkload(seed)
    cluster = workload.snapshot.cluster
    cache = PolicyCache(workload.config, cluster)
    for credentials in {job.credentials for job in workload.snapshot.jobs.values()}:
        for variant in (credentials, credentials._replace(user="new"), credentials._replace(user="newer", group="new")):
            assert cache[variant] == resolve_policy(variant, workload.config, cluster)


@pytest.mark.parametrize("seed", get_seeds(10))
def test_plan_is_freed_without_the_garbage_collector(seed):
    workload = FullRandomWorkload(seed)
    gc.disable()
    try:
        plan = create_plan(workload.snapshot, workload.config, workload.state, workload.now)
        list_decisions(plan)
        with plan.diagnostics.inspect_resources() as resources:
            references = [weakref.ref(plan.diagnostics.context.limit_usage), weakref.ref(resources)]
        del plan, resources
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
