"""Each extension point needs one class and one list entry, which also provide the explanation."""

import numpy as np
import pytest

from schedd.analysis import explain_job
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.planner.eligibility import ELIGIBILITY_CHECKS
from schedd.planner.filters import NODE_FILTERS
from schedd.planner.filters.base import NodeFilter, NodeRejection
from schedd.policy.eligibility.check import EligibilityCheck
from schedd.policy.priority import PRIORITY_POLICIES
from schedd.policy.priority.base import PriorityPolicy, RankExplanation
from tests.support.builders import (
    HOUR,
    NOW,
    get_job_reservation_times,
    get_started_jobs,
    make_job,
    make_nodes,
    make_running_job,
    plan_jobs,
)

EVENING = NOW // 86400 * 86400 + 18 * 3600


class NightCheck(EligibilityCheck):
    """Blocks jobs of more than 64 cores until 18:00."""

    def block_jobs(self, context, reasons):
        evening = context.now // 86400 * 86400 + 18 * 3600
        if context.now < evening:
            rows = np.flatnonzero(context.cores > 64)
            reasons.assign_reason(rows, PendingReason(ReasonCode.START_TIME, value=evening))


class GuestFilter(NodeFilter):
    """Keeps the jobs of the user `guest` off the node `n1`."""

    @classmethod
    def is_needed(cls, inputs):
        return any(policy.credentials["user"] == "guest" for policy in inputs.context.policies.entries)

    def filter_resources(self, candidate, available):
        is_guest = candidate.job.credentials.user == "guest"
        return available.restrict_nodes(~self.node_table.get_host_mask(["n1"]) if is_guest else None)


class WidestFirstPriority(PriorityPolicy):
    def compute_priorities(self):
        return self.context.cores.astype(np.float64)

    def explain_rank(self, row):
        return RankExplanation(points={"cores": self.context.cores.item(row)})


@pytest.fixture
def night_check():
    ELIGIBILITY_CHECKS.append(NightCheck())
    yield
    ELIGIBILITY_CHECKS.pop()


@pytest.fixture
def guest_filter():
    NODE_FILTERS.append(GuestFilter)
    yield
    NODE_FILTERS.pop()


def test_an_eligibility_check_blocks_jobs_and_is_explained_beside_other_reasons(night_check):
    jobs = [make_job(1, cores=100), make_job(2, cores=100, holds="u"), make_job(3, cores=64)]
    plan = plan_jobs(make_nodes(1, cores=200), jobs)
    reason = PendingReason(ReasonCode.START_TIME, value=EVENING)
    assert get_started_jobs(plan) == {"3": {"n1": 64}}
    assert plan.get_pending_reason("1") == reason
    details = explain_job(plan, "2").detailed_reasons
    assert [detail.reason for detail in details] == [PendingReason(ReasonCode.HELD, "u"), reason]
    assert "1" in get_started_jobs(plan_jobs(make_nodes(1, cores=200), jobs, now=EVENING))


def test_a_node_filter_applies_to_starts_job_reservations_and_explanations(guest_filter):
    guest_jobs = [make_job(job_id, cores=4, user="guest", wait_seconds=60) for job_id in (2, 3)]
    jobs = [make_running_job(1, "n2"), *guest_jobs, make_job(4, cores=2)]
    plan = plan_jobs(make_nodes(3), jobs, placement={"prefer": "first"})
    assert get_started_jobs(plan) == {"2": {"n3": 4}, "4": {"n1": 2}}
    assert get_job_reservation_times(plan) == {"3": HOUR}

    plan = plan_jobs(make_nodes(2), [make_running_job(1, "n2"), *guest_jobs])
    assert plan.get_pending_reason("3") == PendingReason(ReasonCode.RESOURCES, "nodes")
    groups = {group.rejection: group.nodes.tolist() for group in explain_job(plan, "3").node_groups}
    assert groups == {NodeRejection.UNSHARED: [True, False], NodeRejection.INSUFFICIENT: [False, True]}


def test_a_node_filter_applies_to_preemption(guest_filter):
    jobs = [make_running_job(1, "n1", elapsed_seconds=1), make_running_job(2, "n2"), make_job(3, 4, user="guest")]
    plan = plan_jobs(make_nodes(2), jobs, users={"alice": {"flags": ["preemptee"]}, "guest": {"flags": ["preemptor"]}})
    assert [action.job.id for action in plan.actions] == ["2"]


def test_a_priority_policy_orders_jobs_and_explains_the_order(monkeypatch):
    monkeypatch.setitem(PRIORITY_POLICIES, "submitted", WidestFirstPriority)
    jobs = [make_job(1, cores=2, wait_seconds=60), make_job(2, cores=3)]
    plan = plan_jobs(make_nodes(1), jobs, scheduling={"order": "submitted"})
    assert get_started_jobs(plan) == {"2": {"n1": 3}}
    assert explain_job(plan, "1").queue_position.points == {"cores": 2}
