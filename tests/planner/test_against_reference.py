"""The planner, on an incrementally updated snapshot, makes the same decisions as the reference planner."""

import pytest

from schedd.model.reasons import ReasonCode
from schedd.model.state import USAGE_WINDOWS
from schedd.planner.resources import events
from tests.planner.reference.planner import ReferencePlanner
from tests.support.builders import create_validated_plan
from tests.support.seeds import get_seeds
from tests.support.workloads import RandomWorkload

ITERATION_COUNT = 12


def normalize_reason_code(reason):
    return ReasonCode.RESERVATION if reason.code is ReasonCode.AWAITS_RESERVATION else reason.code


@pytest.mark.parametrize("seed", get_seeds(60))
def test_plans_equal_those_of_the_reference_planner(seed, monkeypatch):
    # With the default batch size, these clusters have too few events to exercise the horizon.
    monkeypatch.setattr(events, "_FIRST_BATCH_SIZE", (1, 3, 300)[seed % 3])
    workload, wait_times = RandomWorkload(seed), {}
    for _ in range(ITERATION_COUNT):
        plan = create_validated_plan(workload.snapshot, workload.config, workload.state, workload.now)
        charged_state = workload.state.apply_changes(change for change in plan.changes if change.field is USAGE_WINDOWS)
        inputs = workload.config, charged_state, workload.now
        reference = ReferencePlanner(workload.nodes, workload.queues, workload.jobs.values(), *inputs, wait_times)

        pending_jobs = plan.snapshot.pending.items
        assert [pending_jobs[row].id for row in plan.order] == [job.id for job in reference.order]
        assert [(entry.job.id, entry.allocation, entry.backfilled) for entry in plan.starts] == reference.starts
        job_reservations = {entry.job.id: (entry.start_time, entry.allocation) for entry in plan.job_reservations}
        assert job_reservations == reference.job_reservations
        assert {
            job.id: normalize_reason_code(reason) for job, reason in plan.iterate_pending_jobs()
        } == reference.reasons
        for job, reason in plan.iterate_pending_jobs():
            assert reason.code is not ReasonCode.AWAITS_RESERVATION or reason.subject == job.request.reservation
        wait_times = reference.wait_times
        workload.advance_iteration(plan)
