"""Decisions that were compared with a real Maui. The expected values are Maui's."""

import pytest

from schedd.model.reasons import PendingReason, ReasonCode
from tests.support.builders import (
    HOUR,
    create_validated_plan,
    get_job_reservation_times,
    get_started_jobs,
    make_job,
    make_nodes,
    make_running_job,
    make_snapshot,
)


@pytest.fixture
def plan_with_maui_config(load_maui_text):
    return lambda text, jobs, cluster=None: create_validated_plan(
        make_snapshot(cluster or make_nodes(4), jobs), load_maui_text(text).config
    )


def test_a_job_with_no_account_gets_the_priority_of_the_default_account(plan_with_maui_config):
    text = "ACCOUNTWEIGHT 1\nACCOUNTCFG[DEFAULT] PRIORITY=100\nACCOUNTCFG[lab] PRIORITY=7"
    jobs = [make_job(1), make_job(2, account="other"), make_job(3, account="lab")]
    assert plan_with_maui_config(text, jobs).priority.tolist() == [100, 100, 7]


@pytest.mark.parametrize(("policy", "expected"), [("", [1, 120]), ("JOBNODEMATCHPOLICY EXACTNODE", [120, 120])])
def test_single_cores_that_may_be_packed_count_as_no_nodes(plan_with_maui_config, policy, expected):
    jobs = [make_job(1, node_count=3), make_job(2, node_count=3, cores=2)]
    assert plan_with_maui_config(f"NODEWEIGHT 40\n{policy}", jobs).priority.tolist() == expected


@pytest.mark.parametrize(
    ("lines", "priority"),
    [
        ("USERCFG[alice] QDEF=high\nCLASSCFG[batch] QLIST=low&", 5),
        ("GROUPCFG[g] QLIST=high^", 500),
        ("GROUPCFG[DEFAULT] QDEF=high\nGROUPCFG[g] QLIST=low", 1),
        ("ACCOUNTCFG[DEFAULT] QDEF=high", 1),
        ("ACCOUNTCFG[DEFAULT] QDEF=high\nGROUPCFG[g] QLIST=high", 500),
    ],
)
def test_the_default_qos_is_one_that_the_lists_allow(plan_with_maui_config, lines, priority):
    text = f"QOSWEIGHT 1\nQOSCFG[high] PRIORITY=500\nQOSCFG[low] PRIORITY=5\n{lines}"
    assert plan_with_maui_config(text, [make_job(1, group="g", queue="batch")]).priority.tolist() == [priority]


def test_a_groups_own_default_account_comes_before_the_default_users(plan_with_maui_config):
    text = "ACCOUNTWEIGHT 1\nACCOUNTCFG[lab] PRIORITY=7\nUSERCFG[DEFAULT] ADEF=all\nGROUPCFG[g] ADEF=lab"
    assert plan_with_maui_config(text, [make_job(1, group="g"), make_job(2, group="h")]).priority.tolist() == [7, 1]


def test_an_override_also_limits_the_total_of_its_qos(plan_with_maui_config):
    jobs = [make_job(job_id, user=f"user{job_id}") for job_id in range(3)]
    assert list(get_started_jobs(plan_with_maui_config("SYSCFG QDEF=low\nQOSCFG[low] OMAXJOB=2", jobs))) == ["0", "1"]


TWO_PARTITIONS = """
JOBNODEMATCHPOLICY EXACTNODE
SYSCFG PLIST=
NODECFG[DEFAULT] PARTITION=west
NODECFG[n3] PARTITION=east
NODECFG[n4] PARTITION=east
GROUPCFG[w] PLIST=west
GROUPCFG[e] PLIST=east
"""


def test_strict_order_blocks_only_the_partition_of_the_unschedulable_job(plan_with_maui_config):
    jobs = [
        make_running_job(1, "n1", group="w"),
        make_job(2, 4, 2, group="w"),
        make_job(3, group="w"),
        make_job(4, group="e"),
    ]
    result = plan_with_maui_config(f"{TWO_PARTITIONS}BACKFILLPOLICY NONE", jobs)
    assert (get_started_jobs(result), result.get_pending_reason("3")) == (
        {"4": {"n4": 1}},
        PendingReason(ReasonCode.PRIORITY, "2"),
    )


def test_each_partition_has_its_own_reservation_depth(plan_with_maui_config):
    jobs = [make_running_job(1, "n1", group="w"), make_running_job(2, "n3", group="e")]
    jobs += [make_job(3, 4, 2, group="w"), make_job(4, 4, 2, group="w"), make_job(5, 4, 2, group="e")]
    result = plan_with_maui_config(TWO_PARTITIONS, [*jobs, make_job(6, walltime=9 * HOUR, group="e")])
    assert (get_started_jobs(result), get_job_reservation_times(result)) == ({}, {"3": HOUR, "5": HOUR})


def test_an_override_replaces_the_per_user_limit_of_a_class(plan_with_maui_config):
    text = "SYSCFG QDEF=high\nQOSCFG[high] OMAXJOB=2\nCLASSCFG[batch] MAXJOBPERUSER=1"
    jobs = [make_job(job_id, queue="batch") for job_id in range(3)]
    assert len(get_started_jobs(plan_with_maui_config(text, jobs))) == 2


def test_best_fit_follows_rank_until_an_unschedulable_job_gets_no_job_reservation(plan_with_maui_config):
    jobs = [make_running_job(1, "n1"), make_job(2, 4, 2), make_job(3, 2, walltime=60), make_job(4, 4, walltime=60)]
    assert list(get_started_jobs(plan_with_maui_config("BACKFILLPOLICY BESTFIT", jobs, make_nodes(2)))) == ["3"]


def test_backfill_does_not_delay_a_job_reservation_on_a_single_user_node(plan_with_maui_config):
    jobs = [
        make_running_job(1, "n1", cores=1),
        make_job(2, user="bob"),
        make_job(3, walltime=9 * HOUR),
        make_job(4, walltime=60),
    ]
    result = plan_with_maui_config("NODEACCESSPOLICY SINGLEUSER", jobs, make_nodes(1))
    assert (list(get_started_jobs(result)), get_job_reservation_times(result)) == (["4"], {"2": HOUR})


def test_a_job_excluded_by_a_permanent_reservation_does_not_block_strict_order(plan_with_maui_config):
    text = "BACKFILLPOLICY NONE\nSRCFG[r] HOSTLIST=n1 PERIOD=INFINITY USERLIST=bob"
    assert list(get_started_jobs(plan_with_maui_config(text, [make_job(1, 4, 4), make_job(2)]))) == ["2"]
