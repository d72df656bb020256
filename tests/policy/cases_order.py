"""Cases for the settings of queue order, backfill, priority and fairshare."""

from dataclasses import replace

import numpy as np

from schedd.config.priority import WEEKDAYS
from schedd.model.jobs import ResourcesUsed
from schedd.model.nodes import Node, Queue
from schedd.model.requests import Arrangement, ResourceRequest, TaskAllocation, make_amounts
from schedd.model.state import PackedWaitTimes, PersistentJobReservation, SchedulerState
from schedd.policy.wait_times import WaitTimes
from tests.support.builders import GB, HOUR, NOW, make_chunk, make_job, make_nodes, make_running_job
from tests.support.policy_cases import (
    ALICE,
    BOB,
    DAY,
    OPEN_QOS,
    TABLES,
    PolicyScenario,
    format_starts,
    get_reservation_hours,
    make_cases,
    make_usage_state,
    make_usage_window,
)


def generate_policy_cases():
    """n4 is idle. B can have all four nodes in 2 hours, unless C starts on n4."""
    scenario = PolicyScenario(
        make_nodes(4),
        [
            make_running_job("R", "n1 n2 n3"),
            make_job("A", 4, 3, wait_seconds=40),
            make_job("B", 4, 4, wait_seconds=30, qos="high"),
            make_job("C", 4, walltime=10 * HOUR, wait_seconds=20),
            make_job("D", 4, walltime=HOUR // 2, wait_seconds=10),
        ],
        OPEN_QOS,
    )
    pool = 'scheduling.reservation_pools = [{{qos = ["{}"], depth = {}}}]'.format
    yield from make_cases(scenario, format_starts, "", {'policy = "easy"': "C"}, base_settings='policy = "fcfs"')
    yield from make_cases(scenario, format_starts, "C", {
        'policy = "conservative"': "D",
        'policy = "fcfs"': "",
        'policy = "urgency"': "D",
        'scheduling.order = "urgency"': "D",
        'scheduling.backfill = "none"': "",
        "scheduling.reservation_depth = 2": "D",
    })  # fmt: skip
    yield from make_cases(
        scenario, format_starts, "D", {pool("high", 0): "C", pool("low", 1): "C"}, base_settings=pool("high", 1)
    )
    yield from make_cases(
        scenario, format_starts, "D", {"scheduling.search_budget = 1": "C"}, 'policy = "conservative"'
    )


def generate_order_cases():
    scenario = PolicyScenario(
        make_nodes(1),
        [
            make_job(1, walltime=300, wait_seconds=3),
            make_job(2, walltime=100, wait_seconds=2),
            make_job(3, walltime=200, user="bob"),
        ],
        'users.bob.priority = 10; sorting.keys = ["shortest_walltime"]; scheduling.order = "submitted"',
    )
    changes = {'scheduling.order = "priority"': "3 1 2", 'scheduling.order = "sorted"': "2 3 1"}
    yield from make_cases(scenario, format_starts, "1 2 3", changes)
    back = {'scheduling.order = "submitted"': "1 2 3"}
    yield from make_cases(scenario, format_starts, "3 1 2", back, base_settings='scheduling.order = "priority"')


def generate_backfill_cases():
    """Four cores are idle for ten hours, until W starts."""
    scenario = PolicyScenario(
        make_nodes(2),
        [
            make_running_job("R", "n1", remaining_seconds=10 * HOUR),
            make_job("W", 4, 2, wait_seconds=50),
            make_job("W2", 4, 2, wait_seconds=45),
            make_job("tiny", 1, walltime=HOUR, wait_seconds=40),
            make_job("long", 2, walltime=9 * HOUR, wait_seconds=30),
            make_job("big", 3, walltime=7 * HOUR, wait_seconds=20),
            make_job("wide", 4, walltime=HOUR, wait_seconds=10),
        ],
    )
    best = 'scheduling.backfill = "best_fit"'
    yield from make_cases(scenario, format_starts, "tiny long", {best: "wide", "scheduling.backfill_depth = 1": "tiny"})
    yield from make_cases(scenario, format_starts, "wide", base_settings=best, changes={
        'scheduling.best_fit_measure = "seconds"': "long tiny",
        'scheduling.best_fit_measure = "core_seconds"': "big tiny",
    })  # fmt: skip


def generate_persistence_and_horizon_cases():
    whole_node = (TaskAllocation("n1", make_amounts(cores=4)),)
    scenario = PolicyScenario(
        make_nodes(1),
        [
            make_running_job("R", "n1", 2),
            make_job("W", 4, wait_seconds=60),
            make_job("new", 2, walltime=4 * HOUR, user="bob"),
        ],
        "users.bob.priority = 100",
        SchedulerState(job_reservations={"W": PersistentJobReservation(NOW + HOUR, whole_node)}),
    )
    yield from make_cases(scenario, format_starts, "new", {"scheduling.keep_reservations = true": ""})
    scenario = PolicyScenario(
        make_nodes(1),
        [make_running_job("R", "n1", remaining_seconds=10 * DAY), make_job("W", 4)],
        'reservations.nights = {start = "20h", end = "22h"}',
    )
    yield from make_cases(scenario, get_reservation_hours, {"W": 240}, {'scheduling.horizon = "8d"': {}})


def generate_wait_count_cases():
    """Two older jobs, one over a limit and one in an ignored queue, are blocked for an hour."""
    jobs = [
        make_running_job("R", "n1", user="bob", remaining_seconds=2 * HOUR),
        make_job("limited", user="bob", wait_seconds=3000),
        make_job("ignored", user="eve", queue="off", wait_seconds=2000),
        make_job("free", 4, wait_seconds=1000),
    ]
    blocked = PolicyScenario(make_nodes(1), jobs, "users.bob.limits.jobs = 1; queues.off.ignored = true")

    class UnblockedScenario:
        base_settings = blocked.base_settings

        def create_plan(self, *settings):
            state = SchedulerState().apply_changes(blocked.create_plan(*settings).changes)
            new_job = make_job("new", user="zoe", wait_seconds=-3000)
            return PolicyScenario(make_nodes(2), [*jobs[1:], new_job], "", state, NOW + HOUR).create_plan(*settings)

    # The counted wait is 4600 s for `free` and 600 s for `new` in every case.
    yield from make_cases(UnblockedScenario(), format_starts, "free limited ignored new", {
        'scheduling.wait_counts = "since_limit"': "ignored free new limited",
        'scheduling.wait_counts = "since_blocked"': "free new limited ignored",
        'scheduling.wait_counts = "always"': "limited ignored free new",
    })  # fmt: skip


# Component, then each factor's value for job 1 (bob's) and for job 2 (alice's).
FACTORS = {
    "credential": {"user": (1, 11), "group": (2, 12), "account": (3, 13), "queue": (4, 14), "qos": (5, 15)},
    "fairshare": {
        "fairshare_user": (1, 51),
        "fairshare_group": (2, 52),
        "fairshare_account": (3, 53),
        "fairshare_queue": (4, 54),
        "fairshare_qos": (5, 55),
    },
    "service": {"queue_time": (30, 240), "expansion": (1.5, 3), "bypass": (2, 7)},
    "target": {"target_expansion": (0.25, 4), "target_queue_time": (0.0625, 16)},
    "resources": {
        "nodes": (1, 2),
        "cores": (2, 6),
        "memory": (1024, 32768),
        "swap": (2048, 8192),
        "disk": (3072, 10240),
        "walltime": (3600, 7200),
        "core_seconds": (7200, 43200),
        "core_equivalents": (2, 8),
        "user_cores": (1, 5),
        "user_jobs": (1, 2),
    },
}


def make_priority_scenario():
    """There are GPUs for only one of two jobs. With every weight at 0, the older job starts."""
    size = make_amounts(cores=16, memory=64 * GB, swap=64 * GB, disk=100 * GB, gpus=1)
    small = ResourceRequest((make_chunk(1, 2, gpus=1, memory=GB, swap=2 * GB, disk=3 * GB),), Arrangement.NODES)
    large = ResourceRequest((make_chunk(2, 3, gpus=1, memory=16 * GB, swap=4 * GB, disk=5 * GB),), Arrangement.NODES)
    jobs = [
        make_running_job(7, "n1", 1, **BOB),
        make_running_job(8, "n1", 2, **ALICE),
        make_running_job(9, "n2", 3, **ALICE),
        make_job(1, request=small, wait_seconds=DAY, eligible_time=NOW - HOUR // 2, **BOB),
        make_job(2, request=large, wait_seconds=4 * HOUR, walltime=2 * HOUR, **ALICE),
    ]
    base_settings = [OPEN_QOS, 'fairshare.measure = "cores"']
    base_settings += [f"priority.{name}.weight = 0" for factors in FACTORS.values() for name in factors]
    for number, (credential, table) in enumerate(TABLES.items(), 1):
        # bob has used 75% and alice 25%.
        base_settings += [
            f"{table}.{BOB[credential]} = {{priority = {number}, fairshare_target = {75 + number}}}",
            f"{table}.{ALICE[credential]} = {{priority = {10 + number}, fairshare_target = {75 + number}}}",
        ]
    base_settings += [
        'qos.low = {expansion_target = 3.5, queue_time_target = "34m"}',
        'qos.high = {expansion_target = 3.5, queue_time_target = "04:00:15"}',
    ]
    scenario = PolicyScenario([Node("n1", size), Node("n2", size)], jobs, ";".join(base_settings))
    bypassed = WaitTimes.unpack_state(scenario.snapshot, PackedWaitTimes(), NOW).pack_state(None, np.array([2, 7]))
    scenario.state = replace(make_usage_state(make_usage_window((BOB, 750), (ALICE, 250))), wait_times=bypassed)
    return scenario


def get_starts_and_priorities(plan):
    return format_starts(plan), *plan.priority.tolist()


def generate_weight_and_cap_cases():
    scenario = make_priority_scenario()
    for component, factors in FACTORS.items():
        for name, (low, high) in factors.items():
            weight, weighted = f"priority.{name}.weight = 16", ("2", 16 * low, 16 * high)
            capped = "1", 16 * low, 16 * low
            yield from make_cases(scenario, get_starts_and_priorities, ("1", 0, 0), {weight: weighted})
            yield from make_cases(
                scenario, get_starts_and_priorities, weighted, {f"priority.{name}.cap = {low}": capped}, weight
            )
        yield from make_cases(scenario, get_starts_and_priorities, weighted, base_settings=weight, changes={
            f"priority.{component}.weight = -2": ("1", -32 * low, -32 * high),
            f"priority.{component}.cap = {16 * low}": capped,
        })  # fmt: skip

    yield from make_cases(scenario, get_starts_and_priorities, ("1", 0, 0), {
        "qos.high.queue_time_weight = 2": ("2", 0, 480),
        "qos.high.expansion_weight = 2": ("2", 0, 6),
    })  # fmt: skip
    for weight, before, change, after in [
        ("target_expansion", (4, 64), "qos.high.expansion_target = 7", (4, 1)),
        ("target_queue_time", (1, 256), 'qos.high.queue_time_target = "244m"', (1, 1)),
        ("user", (16, 176), "users.alice.priority = 0.5", (16, 8)),
        ("group", (32, 192), "groups.chem.priority = 1", (32, 16)),
        ("account", (48, 208), "accounts.grant.priority = 1", (48, 16)),
        ("queue", (64, 224), "queues.fast.priority = 1", (64, 16)),
        ("qos", (80, 240), "qos.high.priority = 1", (80, 16)),
    ]:
        base_settings = f"priority.{weight}.weight = 16"
        yield from make_cases(
            scenario, get_starts_and_priorities, ("2", *before), {change: ("1", *after)}, base_settings
        )


def generate_priority_edge_cases():
    scenario = PolicyScenario(
        make_nodes(1),
        [make_job(1, walltime=10, wait_seconds=100), make_job(2, walltime=100, wait_seconds=90)],
        "priority = {queue_time.weight = 0, expansion.weight = 100}",
    )
    # 110/120 and 190/120; then 110/10 and 190/100.
    yield from make_cases(
        scenario, get_starts_and_priorities, ("2 1", 91, 158), {"priority.shortest_walltime = 1": ("1 2", 1100, 190)}
    )

    scenario = PolicyScenario(
        make_nodes(1),
        [make_job(1, user="bob"), make_job(2), make_job(3, user="eve")],
        "users.bob.priority = -4000; users.alice.priority = -1500; users.eve.priority = 2",
    )
    changes = {'priority.negative = "raise_to_one"': "3 1 2", 'priority.negative = "block"': "3"}
    yield from make_cases(scenario, format_starts, "3 2 1", changes)

    scenario = PolicyScenario(
        make_nodes(1),
        [make_running_job("R", "n1", 1), make_job(1, wait_seconds=600)],
        'users.alice.limits.jobs = {soft = 1, hard = 2}; priority.negative = "block"',
    )
    weight = "priority.over_soft_limit.weight = -16"
    yield from make_cases(scenario, get_starts_and_priorities, ("1", 10), {weight: ("", -6)})
    yield from make_cases(
        scenario, get_starts_and_priorities, ("", -6), {"priority.over_soft_limit.cap = 0.5": ("1", 2)}, weight
    )


def generate_sorting_cases():
    scenario = PolicyScenario(
        make_nodes(1, memory=16 * GB),
        [
            make_job(1, walltime=200, memory=3 * GB, cpu_time=20, user_priority=1, user="bob"),
            make_job(2, walltime=300, memory=1 * GB, cpu_time=10, user_priority=3, user="eve"),
            make_job(3, walltime=100, memory=2 * GB, cpu_time=30, user_priority=2),
        ],
        'scheduling.order = "sorted"; fairshare.measure = "cores"',
        make_usage_state(make_usage_window(({"user": "bob"}, 50), ({"user": "eve"}, 30), ({"user": "alice"}, 20))),
    )
    by_key = {
        "shortest_cpu_time": "2 1 3",
        "longest_cpu_time": "3 1 2",
        "smallest_memory": "2 3 1",
        "largest_memory": "1 3 2",
        "highest_priority": "2 3 1",
        "lowest_priority": "1 3 2",
        "shortest_walltime": "3 1 2",
        "longest_walltime": "2 1 3",
        "fairshare": "3 2 1",
    }
    queued = PolicyScenario(
        make_nodes(1, cores=5),
        [
            make_job("a1", queue="a", wait_seconds=60),
            make_job("b1", queue="b", wait_seconds=50),
            make_job("a2", queue="a", wait_seconds=40),
            make_job("b2", queue="b", wait_seconds=30),
            make_job("b3", 5, queue="b", wait_seconds=20),
            make_job("b4", queue="b", wait_seconds=10, walltime=60),
        ],
        'scheduling.order = "sorted"',
        queues=[Queue("a"), Queue("b", priority=5)],
    )
    # With no peak hours it is always off-peak.
    for section in ("sorting", "off_peak.sorting"):
        changes = {f'{section}.keys = ["{key}"]': order for key, order in by_key.items()}
        yield from make_cases(scenario, format_starts, "1 2 3", changes)
        yield from make_cases(queued, format_starts, "a1 b1 a2 b2 b4", {
            f'{section}.queues = "one_by_one"': "b1 b2 b4 a1 a2",
            f'{section}.queues = "round_robin"': "b1 a1 b2 a2 b4",
            f"{section}.strict_within_queue = true": "a1 b1 a2 b2",
        })  # fmt: skip
        base_settings = f'{section}.queues = "one_by_one"'
        yield from make_cases(queued, format_starts, "b1 b2 b4 a1 a2", base_settings=base_settings, changes={
            f"{section}.by_queue_priority = false": "a1 a2 b1 b2 b4",
            f"{section}.starving_after = 45": "a1 b1 b2 b4 a2",
        })  # fmt: skip

    off_peak = 'off_peak.sorting.keys = ["shortest_walltime"]'
    for days, day in enumerate(WEEKDAYS[4:] + WEEKDAYS[:4]):
        shifted_scenario = PolicyScenario(
            scenario.snapshot.nodes, scenario.snapshot.pending.items, scenario.base_settings, now=NOW + days * DAY
        )
        yield from make_cases(
            shifted_scenario, format_starts, "3 1 2", {f'off_peak.peak_hours.{day} = ["8h", "9h"]': "1 2 3"}, off_peak
        )
    peak = f'{off_peak}; off_peak.peak_hours.fri = ["8h", "9h"]'
    changes = {"off_peak.holidays = [2027-01-15]": "3 1 2", 'timezone = "Europe/Berlin"': "3 1 2"}
    yield from make_cases(scenario, format_starts, "1 2 3", changes, peak)


def generate_fairshare_cases():
    """One core is free. Today alice used 100 and bob 300; the day before yesterday alice used 500."""
    state = make_usage_state(make_usage_window((ALICE, 100), (BOB, 300)), {}, make_usage_window((ALICE, 500)))
    scenario = PolicyScenario(make_nodes(1, 1), [make_job("alice", **ALICE), make_job("bob", **BOB)], OPEN_QOS, state)
    on = 'fairshare.measure = "cores"'
    yield from make_cases(scenario, format_starts, "alice", {on: "bob"})
    # By default alice has 100 + 0.64 * 500 = 420 of 720.
    yield from make_cases(scenario, format_starts, "bob", base_settings=on, changes={
        "fairshare.depth = 2": "alice",
        "fairshare.decay = 0.6": "alice",
        'fairshare.window = "8h"': "alice",
        "fairshare.unlisted_shares = 0": "alice",
        "fairshare.tree.alice.shares = 2": "alice",
    })  # fmt: skip
    # bob has one of three shares and uses 42%. Under the parent `big`, alice's target rises above her usage.
    tree = f"{on}; fairshare.unlisted_shares = 0; fairshare.tree = {{alice = {{}}, bob = {{}}, big.shares = 8}}"
    yield from make_cases(scenario, format_starts, "bob", {'fairshare.tree.alice.parent = "big"': "alice"}, tree)
    # alice uses 58% with a target of 48% (10 points, 20% over); bob 42% with 33% (9 points, 25% over).
    targets = f"{on}; priority.fairshare.weight = 100; users.bob.fairshare_target = 33"
    base_settings = f"{targets}; users.alice.fairshare_target = 48"
    yield from make_cases(scenario, format_starts, "bob", {"fairshare.relative = true": "alice"}, base_settings)


def generate_charging_cases():
    """For an hour alice has held 2 cores, half idle, and bob 1 core with 3/8 of the memory, half idle."""
    jobs = [
        make_running_job(1, "n1", 2, resources_used=ResourcesUsed(HOUR, HOUR // 4), **ALICE),
        make_running_job(2, "n1", 1, memory=6 * GB, resources_used=ResourcesUsed(HOUR, HOUR // 2), **BOB),
    ]
    cluster = make_nodes(1, 8, memory=16 * GB)
    past = PolicyScenario(cluster, jobs, OPEN_QOS, SchedulerState(charged_until=NOW - HOUR))

    class ChargedScenario:
        base_settings = OPEN_QOS

        def create_plan(self, *settings):
            state = past.state.apply_changes(past.create_plan(*settings).changes)
            waiting = [make_job("alice", 8, **ALICE), make_job("bob", 8, **BOB)]
            return PolicyScenario(cluster, waiting, OPEN_QOS, state).create_plan(*settings)

    # alice's share is 2/3 by cores, 2/5 by core equivalents, and 1/3 by CPU time.
    scenario, by_cores = ChargedScenario(), 'fairshare.measure = "cores"'
    yield from make_cases(scenario, get_starts_and_priorities, ("bob", -16, 16), base_settings=by_cores, changes={
        'fairshare.measure = "core_equivalents"': ("alice", 10, -10),
        'fairshare.measure = "cpu_time"': ("alice", 16, -16),
        "queues.fast.charge_factor = 0.125": ("alice", 30, -30),
    })  # fmt: skip


def generate_urgency_cases():
    def make_urgency_cases(jobs, before, changes, base_settings=""):
        scenario = PolicyScenario(make_nodes(2), jobs, 'policy = "urgency"')
        return make_cases(scenario, format_starts, before, changes, base_settings)

    jobs = [make_job("narrow", wait_seconds=10), make_job("wide", 4)]
    yield from make_urgency_cases(jobs, "wide narrow", {"urgency.width_weight = 0": "narrow wide"})
    jobs = [make_job("old", walltime=4 * HOUR, wait_seconds=10 * HOUR), make_job("short")]
    yield from make_urgency_cases(jobs, "short old", {'urgency.patience = "1h"': "old short"})
    jobs = [*(make_job(job_id, walltime=60) for job_id in (1, 2, 3)), make_job("bob", walltime=120, user="bob")]
    yield from make_urgency_cases(jobs, "1 2 3 bob", {"urgency.crowd = 1": "bob 1 2 3"})
    # bob's priority multiplies his urgency by 3.8, which outweighs twice the walltime.
    jobs = [make_job("alice"), make_job("bob", walltime=2 * HOUR, user="bob")]
    changes = {"urgency.max_factor = 1.5": "alice bob", "urgency.factor_scale = 1000": "alice bob"}
    yield from make_urgency_cases(jobs, "bob alice", changes, "users.bob.priority = 100")
    # Starting "small" on the idle node delays "wide" by an hour.
    jobs = [
        make_running_job("R", "n1"),
        make_job("wide", 4, 2, walltime=10 * HOUR, wait_seconds=2 * HOUR),
        make_job("small", 4, walltime=2 * HOUR),
    ]
    yield from make_urgency_cases(jobs, "small", {'urgency.protect_after = "1h"': ""})


CASES = [
    *generate_policy_cases(),
    *generate_urgency_cases(),
    *generate_order_cases(),
    *generate_backfill_cases(),
    *generate_persistence_and_horizon_cases(),
    *generate_wait_count_cases(),
    *generate_weight_and_cap_cases(),
    *generate_priority_edge_cases(),
    *generate_sorting_cases(),
    *generate_fairshare_cases(),
    *generate_charging_cases(),
]
