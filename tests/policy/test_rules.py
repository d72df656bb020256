"""How settings combine, and the edge cases of each rule."""

import pytest

from schedd.config.load import load_config
from schedd.model.jobs import ResourcesUsed
from schedd.model.nodes import Queue, RunLimit, Server
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import Arrangement, ResourceRequest, TaskAllocation, make_amounts
from schedd.model.state import JobOverride, PersistentJobReservation, SchedulerState
from tests.support.builders import (
    HOUR,
    NOW,
    create_validated_plan,
    make_chunk,
    make_job,
    make_nodes,
    make_running_job,
    make_snapshot,
)
from tests.support.policy_cases import (
    ALICE,
    OPEN_QOS,
    PolicyScenario,
    format_hosts,
    format_starts,
    format_stops,
    get_reservation_hours,
    make_usage_state,
    make_usage_window,
)


def test_priorities_equal_those_recorded_from_maui(tmp_path):
    (tmp_path / "maui.cfg").write_text(
        "FSPOLICY DEDICATEDPS\nFSINTERVAL 24:00:00\nFSDECAY 0.5\nFSUSERWEIGHT 10\nFSGROUPWEIGHT 5\n"
        "XFACTORWEIGHT 10\nPROCWEIGHT 2\nUSERCFG[DEFAULT] FSTARGET=25\nGROUPCFG[phys] FSTARGET=40-\n"
    )
    alice, others = {"user": "alice", "group": "phys"}, {"user": "others"}
    state = make_usage_state(
        make_usage_window((alice, 68), (others, 756)),
        make_usage_window((alice, 20000), (others, 60000)),
        make_usage_window((others, 40000)),
    )
    jobs = [make_job(1, 4, walltime=26 * HOUR, wait_seconds=72, user="bob"), make_job(2, 4, 3, 4 * HOUR, 72, **alice)]
    plan = create_validated_plan(make_snapshot(make_nodes(4), jobs), load_config(tmp_path / "maui.cfg"), state)
    assert plan.priority.tolist() == [269, 87]


def test_a_department_below_its_share_outranks_an_idle_member_of_one_above():
    usage = make_usage_window(({"user": "ann"}, 70), ({"user": "cy"}, 30))
    tree = ["a.shares = 1", "c.shares = 1", 'ann.parent = "a"', 'al.parent = "a"', 'cy.parent = "c"']
    settings = [f"fairshare.tree.{entry}" for entry in tree]
    scenario = PolicyScenario(
        make_nodes(1), [make_job(user, user=user) for user in ("ann", "al", "cy")], state=make_usage_state(usage)
    )
    plan = scenario.create_plan('fairshare = {measure = "cores", unlisted_shares = 0}', *settings)
    # a is 20 points over, c 20 under; within a, ann is 50 over and al 50 under, at half weight.
    assert dict(zip(("al", "ann", "cy"), plan.priority.tolist(), strict=True)) == {
        "ann": -45,
        "al": 5,
        "cy": 20,
    }


FOUR_JOB_SCENARIO = PolicyScenario(
    make_nodes(2), [make_job(f"{user}{number}", user=user, group="g") for user in "ab" for number in (1, 2)]
)


@pytest.mark.parametrize(
    ("settings", "started"),
    [
        ("users.DEFAULT.limits.jobs = 1", "a1 b1"),
        ("groups.DEFAULT.limits.jobs = 3", "a1 a2 b1"),
        ("users.DEFAULT.limits.jobs = 1; users.a.limits.cores = 9", "a1 b1"),
        ("users.DEFAULT.limits.jobs = 1; users.a.limits.jobs = -1", "a1 a2 b1"),
        ("users.a.limits.jobs = 0", "b1 b2"),
        (
            'users.DEFAULT.limits.jobs = 1; users.b.default_qos = "x"; qos.x.override_limits.jobs = 3',
            "a1 b1 b2",
        ),
        ('users.b.default_qos = "x"; qos.x.override_limits.jobs = 3', "a1 a2 b1"),
        ('qos.DEFAULT.limits.jobs = 1; users.b.default_qos = "x"', "a1 b1"),
        ("users.DEFAULT.limits.jobs = {soft = 1, hard = 2}", "a1 b1 a2 b2"),
        ('users.DEFAULT.limits.jobs = {soft = 1, hard = 2}; scheduling.backfill = "none"', "a1 b1"),
        ('users.DEFAULT.idle_limits.jobs = {soft = 1, hard = 2}; scheduling.backfill = "none"', "a1 b1"),
        ("queues.batch.user_limits.jobs = 1", "a1 b1"),
        ("queues.DEFAULT.ignored = true; queues.batch.ignored = false", "a1 a2 b1 b2"),
    ],
)
def test_limits_combine_with_defaults_and_overrides(settings, started):
    assert format_starts(FOUR_JOB_SCENARIO.create_plan(settings)) == started


def test_the_servers_own_limits_and_queue_priorities_apply():
    jobs = [
        make_job(1),
        make_job(2),
        make_job(3, user="bob"),
        make_job(4, user="bob", queue="hi"),
        make_job(5, user="eve", queue="hi"),
    ]
    queues = [Queue("hi", priority=10, limits=(RunLimit("jobs", 1),))]
    scenario = PolicyScenario(make_nodes(2), jobs, queues=queues, server=Server(limits=(RunLimit("jobs", 1, "user"),)))
    assert format_starts(scenario.create_plan()) == "4 1"
    assert format_starts(scenario.create_plan("queues.hi.priority = 0")) == "1 3 5"


def test_a_running_job_counts_against_limits_with_its_default_walltime():
    scenario = PolicyScenario(
        make_nodes(1), [make_running_job("R", "n1", 1, remaining_seconds=None), make_job(1, walltime=None)]
    )
    limit = "queues.batch.default_walltime = 7200; users.alice.limits.core_seconds = {}".format
    assert (format_starts(scenario.create_plan(limit(10800))), format_starts(scenario.create_plan(limit(10799)))) == (
        "1",
        "",
    )


def test_an_explicit_qos_list_does_not_inherit_qos_combine_from_default():
    scenario = PolicyScenario(make_nodes(1), [make_job(1, **ALICE)], OPEN_QOS)
    only = 'users.DEFAULT = {qos = ["low"], qos_combine = "only"}'
    assert scenario.create_plan(only).get_pending_reason("1") == PendingReason(ReasonCode.QOS_DENIED, "high")
    assert format_starts(scenario.create_plan(only, 'users.alice.qos = ["other"]')) == "1"


def test_a_system_priority_outranks_any_weight():
    scenario = PolicyScenario(
        make_nodes(1, 1),
        [make_job(1), make_job(2, user="bob")],
        state=SchedulerState(job_overrides={"2": JobOverride(system_priority=1)}),
    )
    assert format_starts(scenario.create_plan("users.alice.priority = 1e12")) == "2"


def test_a_no_backfill_job_does_not_start_ahead_of_a_persistent_job_reservation():
    state = SchedulerState(
        job_reservations={"W": PersistentJobReservation(NOW + HOUR, (TaskAllocation("n1", make_amounts(cores=4)),))}
    )
    jobs = [
        make_running_job("R", "n1", 2),
        make_job("W", 4, wait_seconds=60),
        make_job(1, walltime=60, user="bob"),
        make_job(2, walltime=60),
    ]
    plan = PolicyScenario(make_nodes(1), jobs, state=state).create_plan(
        'scheduling.keep_reservations = true; users.bob.flags = ["no_backfill"]'
    )
    assert [(start.job.id, start.backfilled) for start in plan.starts] == [("2", True)]


def test_a_job_that_waits_for_its_reservation_uses_no_reservation_depth():
    reserved_job = make_job(
        "C", request=ResourceRequest((make_chunk(2, 4),), Arrangement.NODES, reservation="late"), wait_seconds=90
    )
    jobs = [
        make_running_job("R", "n1"),
        reserved_job,
        make_job("W", 4, 2, wait_seconds=60),
        make_job("long", walltime=2 * HOUR),
    ]
    plan = PolicyScenario(make_nodes(2), jobs).create_plan('reservations.late = {start = "20h", users = ["alice"]}')
    assert (format_starts(plan), get_reservation_hours(plan)) == ("", {"C": 12, "W": 1})


@pytest.mark.parametrize(
    ("reservations", "expected_hosts"),
    [
        ('a = {users = ["alice"]}; b = {groups = ["chem"]}', "n1"),
        ('a = {users = ["alice"]}; b = {groups = ["bio"]}', ""),
        ('a = {users = ["bob"], max_time = "2h"}', "n1"),
        ('a = {start = "9h", max_time = "1h"}', "n1"),
        ('a = {start = "08:59:59", max_time = "1h"}', ""),
        ('a = {start = "10h"}', "n1"),
        ('a = {start = "09:59:59"}', ""),
        ('a = {days = ["thu"], start = "22h", end = "08:00:01"}', ""),
        ('a = {days = ["thu"], start = "22h", end = "8h"}', "n1"),
        ('a = {period = "week", start = "6d", end = "5:08:00:01"}', ""),
        ('a = {period = "week", start = "6d", end = "5:08:00:00"}', "n1"),
    ],
)
def test_whether_reservations_admit_a_two_hour_job_on_friday_at_eight(reservations, expected_hosts):
    scenario = PolicyScenario(make_nodes(1), [make_job(1, walltime=2 * HOUR, group="chem")])
    assert (
        format_hosts(scenario.create_plan(*(f"reservations.{table.strip()}" for table in reservations.split(";"))))
        == expected_hosts
    )


def test_a_job_with_no_walltime_does_not_start_across_a_reservation():
    plan = PolicyScenario(make_nodes(1), [make_job(1, walltime=None)]).create_plan(
        'reservations.repair = {period = "dates", dates = [[2029-01-01T00:00:00, 2029-01-02T00:00:00]]}'
    )
    assert plan.get_pending_reason("1")[:2] == (ReasonCode.RESERVATION, "repair")


@pytest.mark.parametrize(
    ("used", "ran", "expected_stop"),
    [(ResourcesUsed(2 * HOUR), 2 * HOUR, "cancel R"), (None, 2 * HOUR, ""), (ResourcesUsed(2 * HOUR), 10, "")],
    ids=["measured", "not measured", "measured in an earlier run"],
)
def test_only_usage_that_the_server_reports_for_this_run_is_enforced(used, ran, expected_stop):
    overdue_job = make_running_job("R", "n1", elapsed_seconds=ran, remaining_seconds=HOUR - ran, resources_used=used)
    scenario = PolicyScenario(make_nodes(1), [overdue_job], state=SchedulerState(violations={"R walltime": NOW - 30}))
    assert format_stops(scenario.create_plan("enforcement = {overrun = 0, memory = {}}")) == expected_stop


EXTENSIONS = [
    ("QOS:gold", "qos", "gold", {"n3": 1}),
    ("FLAGS:ADVRES:lab.0.0", "advres", "lab", {"n2": 1}),
    ("HOSTLIST:n2", "hostlist", "n2", {"n2": 1}),
    ("PARTITION:far", "partition", "far", {"n3": 1}),
    ("NODESET:ONEOF:FEATURE:ib", "nodeset", "ONEOF:FEATURE:ib", {"n2": 1}),
    ("NACCESSPOLICY:SINGLEJOB", "naccesspolicy", "singlejob", {"n3": 1}),
    ("GRES:matlab", "gres", "matlab", {"n2": 1}),
    ("QOS:forbidden", "qos", "forbidden", {}),
]
SITE = {
    "users": {"alice": {"qos": ["gold"]}},
    "qos": {"gold": {"partitions": ["far"], "partitions_combine": "only"}},
    "nodes": {"n2": {"features": ["ib"], "resources": {"matlab": 2}}, "n3": {"partition": "far"}},
    "reservations": {"lab": {"hosts": ["n2"], "users": [{"name": "alice", "affinity": "last"}]}},
}


async def test_each_extension_selects_the_node_in_both_syntaxes(torque25_harness):
    server = torque25_harness.server
    server.add_nodes(3)
    for host in ("n1", "n2"):
        server.submit(hosts=host)
    await torque25_harness.start_daemon(policy="easy", **SITE)
    for extension, name, value, placement in EXTENSIONS:
        for options in ({"attributes": {"x": extension}}, {"resources": {name: value}}):
            submitted_job = server.submit(runtime=1, **options)
            await torque25_harness.advance_time(2)
            assert submitted_job.placement == placement, options


async def test_a_job_that_must_start_at_once_is_cancelled_if_it_cannot(torque25_harness):
    torque25_harness.server.add_nodes(1, cores=1)
    first, second = torque25_harness.server.submit_jobs(2, attributes={"x": "QUEUEJOB:FALSE"})
    await torque25_harness.start_daemon(policy="easy")
    assert (first.state, second.state) == ("R", "C")
