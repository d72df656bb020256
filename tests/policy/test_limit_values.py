"""Limit values that are not finite integers."""

import pytest

from schedd.model.reasons import PendingReason, ReasonCode
from tests.support.builders import make_job, make_nodes, make_running_job
from tests.support.policy_cases import PolicyScenario, format_starts, make_usage_state, make_usage_window


@pytest.mark.parametrize(
    "settings",
    [
        "qos.big.override_limits.nodes = 64",
        "users.alice.limits.nodes = -1",
        "users.alice.limits.nodes = {soft = 9, hard = -1}",
        'users.alice = {limits.nodes = 9, default_qos = "free"}; qos.free.exempt_from = ["user_nodes"]',
    ],
)
def test_pending_reasons_are_computed_under_an_unlimited_node_limit(settings):
    jobs = [make_running_job("R", "n1", 2), make_job("first", 4, wait_seconds=60), make_job("second", 2, walltime=None)]
    plan = PolicyScenario(make_nodes(1), jobs).create_plan(settings)
    assert format_starts(plan) == ""
    assert {pending.id: reason.code for pending, reason in plan.iterate_pending_jobs()} == {
        "first": ReasonCode.JOB_RESERVATION,
        "second": ReasonCode.PRIORITY,
    }


def test_a_fractional_percent_cap_is_reported_unrounded():
    usage = make_usage_state(make_usage_window(({"user": "alice"}, 70), ({"user": "bob"}, 30)))
    plan = PolicyScenario(make_nodes(1), [make_job(1)], state=usage).create_plan(
        'fairshare.measure = "cores"', 'users.alice.fairshare_target = {value = 0.5, kind = "percent_cap"}'
    )
    assert plan.get_pending_reason("1") == PendingReason(ReasonCode.LIMIT, "user alice", 0.5, "usage_percent")
