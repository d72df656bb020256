"""Limits, targets, QoS, partitions and flags, on each kind of credential."""

from tests.support.builders import GB, make_job, make_node, make_nodes, make_running_job
from tests.support.policy_cases import (
    ALICE,
    ALICE_ENTRIES,
    BOB,
    OPEN_QOS,
    PolicyScenario,
    format_hosts,
    format_starts,
    format_stops,
    get_reservation_hours,
    make_cases,
    make_usage_state,
    make_usage_window,
)

# The size of one of alice's jobs in `make_limit_scenario`, by measure.
SIZE = {
    "jobs": 1,
    "nodes": 2,
    "gpus": 4,
    "cores": 6,
    "core_equivalents": 8,
    "walltime": 1000,
    "core_seconds": 6000,
    "memory_mb": 16384,
}


def make_limit_scenario():
    """alice has one running job and the pending jobs 1, 2 and 3. Job 4 is bob's and small. All of them fit."""
    size = {"cores": 3, "memory": 8 * GB, "gpus": 2}
    jobs = [make_job(number, node_count=2, walltime=1000, **size, **ALICE) for number in (1, 2, 3)]
    jobs += [make_running_job(9, "n1 n2", remaining_seconds=1000, **size, **ALICE), make_job(4, walltime=10, **BOB)]
    return PolicyScenario(make_nodes(10, memory=8 * GB, gpus=2), jobs, OPEN_QOS)


def generate_limit_cases():
    scenario = make_limit_scenario()
    # The limit, in job sizes, that lets two more jobs start. Active limits also count the running job.
    tables = {f"{entry}.limits": 3 for entry in ALICE_ENTRIES} | {"queues.fast.user_limits": 3}
    tables |= {f"{entry}.idle_limits": 2 for entry in ALICE_ENTRIES}
    tables |= {"qos.high.override_limits": 3, "qos.high.override_idle_limits": 2}
    for table, jobs in tables.items():
        for measure, size in SIZE.items():
            limit = f"{table}.{measure}"
            yield from make_cases(scenario, format_starts, "1 2 3 4", {f"{limit} = {jobs * size}": "1 2 4"})
            soft = {f"{limit}.soft = {jobs * size}": "1 2 4 3"}
            yield from make_cases(scenario, format_starts, "1 2 3 4", soft, base_settings=f"{limit}.hard = {4 * size}")

    for entry in ("system", *ALICE_ENTRIES):
        for measure in ("cores", "nodes", "walltime", "core_seconds"):
            limit, size = f"{entry}.job_limits.{measure}", SIZE[measure]
            yield from make_cases(
                scenario, format_starts, "1 2 3 4", {f"{limit} = {size - 1}": "4"}, f"{limit} = {size}"
            )

    for exemption, limit in {
        "user_jobs": "users.alice.limits.jobs = 1",
        "user_cores": "users.alice.limits.cores = 6",
        "user_nodes": "users.alice.limits.nodes = 2",
        "user_core_seconds": "users.alice.limits.core_seconds = 6000",
        "user_idle_jobs": "users.alice.idle_limits.jobs = 0",
        "job_cores": "system.job_limits.cores = 5",
        "job_walltime": "system.job_limits.walltime = 999",
        "job_core_seconds": "system.job_limits.core_seconds = 5999",
    }.items():
        yield from make_cases(
            scenario, format_starts, "4", {f'qos.high.exempt_from = ["{exemption}"]': "1 2 3 4"}, limit
        )


def generate_target_cases():
    """alice has used 250 of 1000 core-seconds, and her job would add 100."""
    jobs = [make_job(1, **BOB), make_job(2, walltime=100, **ALICE), make_job(3, **BOB)]
    base_settings = f'{OPEN_QOS}; fairshare = {{measure = "cores", unlisted_shares = 0}}'
    scenario = PolicyScenario(
        make_nodes(1), jobs, base_settings, make_usage_state(make_usage_window((ALICE, 250), (BOB, 750)))
    )
    for entry in ALICE_ENTRIES:
        target = f"{entry}.fairshare_target"
        yield from make_cases(scenario, format_starts, "1 2 3", {f"{target} = 30": "2 1 3", f"{target} = 20": "1 3 2"})
        yield from make_cases(
            scenario, format_starts, "1 3 2", {f'{target}.kind = "floor"': "1 2 3"}, f"{target}.value = 20"
        )
        # 350 of 1100 is 31.8%.
        for value, kind, after in [
            (30, "ceiling", "1 2 3"),
            (31, "percent_cap", "1 3"),
            (32, "percent_cap", "1 2 3"),
            (349, "usage_cap", "1 3"),
            (350, "usage_cap", "1 2 3"),
        ]:
            base_settings = f"{target}.value = {value}"
            yield from make_cases(scenario, format_starts, "2 1 3", {f'{target}.kind = "{kind}"': after}, base_settings)


def generate_qos_access_cases():
    jobs = [
        make_job("plain", **ALICE | {"qos": ""}),
        make_job("gold", **ALICE | {"qos": "gold"}),
        make_job("silver", **ALICE | {"qos": "silver"}),
    ]
    scenario = PolicyScenario(make_nodes(1), jobs, "qos.blocked.limits.jobs = 0")
    for entry in ("system", *ALICE_ENTRIES[:-1]):
        other = "users.alice" if entry == "system" else "system"
        changes = {f'{entry}.qos = ["gold"]': "gold plain", f'{entry}.default_qos = "blocked"': ""}
        yield from make_cases(scenario, format_starts, "plain", changes)
        both = f'{entry}.qos = ["gold"]; {other}.qos = ["silver"]'
        changes = {f'{entry}.qos_combine = "{method}"': "gold plain" for method in ("intersect", "only")}
        yield from make_cases(scenario, format_starts, "gold plain silver", changes, both)

    scenario = PolicyScenario(
        make_nodes(1), [make_job(1, **ALICE | {"account": ""})], f"{OPEN_QOS}; accounts.blocked.limits.jobs = 0"
    )
    entries = ("users.alice", "groups.chem", "queues.fast")
    yield from make_cases(
        scenario, format_starts, "1", {f'{entry}.default_account = "blocked"': "" for entry in entries}
    )


def generate_partition_cases():
    base_settings = f'{OPEN_QOS}; nodes.n2.partition = "b"; nodes.n3.partition = "c"'
    scenario = PolicyScenario(make_nodes(3), [make_job(number, 4, **ALICE) for number in (1, 2, 3)], base_settings)
    for entry in ("system", *ALICE_ENTRIES):
        other = "users.alice" if entry == "system" else "system"
        yield from make_cases(scenario, format_hosts, "n1 n2 n3", {f'{entry}.default_partition = "c"': "n3 n1 n2"})
        closed = "system.partitions = []"
        yield from make_cases(scenario, format_hosts, "", {f'{entry}.partitions = ["c"]': "n3"}, closed)
        both = f'{entry}.partitions = ["c"]; {other}.partitions = ["b"]'
        changes = {f'{entry}.partitions_combine = "{method}"': "n3" for method in ("intersect", "only")}
        yield from make_cases(scenario, format_hosts, "n2 n3", changes, both)


def generate_flag_cases():
    backfill = PolicyScenario(
        make_nodes(2),
        [
            make_running_job("R", "n1", **BOB),
            make_job("W", 4, 2, wait_seconds=60, **BOB),
            make_job(1, walltime=60, **ALICE),
        ],
        OPEN_QOS,
    )
    full = PolicyScenario(make_nodes(1), [make_running_job("R", "n1", **BOB), make_job(1, **ALICE)], OPEN_QOS)
    victim = PolicyScenario(make_nodes(1), [make_running_job("R", "n1", **ALICE), make_job(1, **BOB)], OPEN_QOS)
    pair = PolicyScenario(make_nodes(2), [make_job(1, **ALICE), make_job(2, **BOB)], OPEN_QOS)
    single_job = PolicyScenario(make_nodes(2), [make_job(1, **ALICE)], OPEN_QOS)
    at_night = 'reservations.nights = {start = "20h", users = ["alice"]}'
    for entry in ("system", *ALICE_ENTRIES):
        for flag, scenario, observe, base_settings, before, after in [
            ("no_backfill", backfill, format_starts, "", "1", ""),
            ("no_booking", full, get_reservation_hours, "", {"1": 1}, {}),
            ("always_book", full, get_reservation_hours, "scheduling.reservation_depth = 0", {}, {"1": 1}),
            ("whole_nodes", pair, format_hosts, "", "n1 n1", "n1 n2"),
            ("reserved_only", single_job, format_starts, at_night, "1", ""),
            ("preemptor", full, format_stops, 'users.bob = {flags = ["preemptee"], priority = -1}', "", "requeue R"),
            ("preemptee", victim, format_stops, 'users.bob.flags = ["preemptor"]', "", "requeue R"),
        ]:
            yield from make_cases(scenario, observe, before, {f'{entry}.flags = ["{flag}"]': after}, base_settings)


def generate_queue_and_qos_cases():
    cluster = [make_node("n1"), make_node("n2"), make_node("n3", features=["big"])]
    scenario = PolicyScenario(cluster, [make_job(1, **ALICE), make_job(2, **ALICE), make_job(3, **BOB)], OPEN_QOS)
    lab = 'reservations.lab = {hosts = ["n2"], users = [{name = "alice", affinity = "last"}]}'
    yield from make_cases(scenario, format_hosts, "n1 n1 n1", {'qos.high.reservation = "lab"': "n2 n2 n1"}, lab)
    yield from make_cases(scenario, format_hosts, "n1 n1 n1", {
        'queues.fast.node_access = "single_user"': "n1 n1 n2",
        'queues.fast.node_access = "single_job"': "n1 n2 n3",
        'queues.fast.features = ["big"]': "n3 n3 n3",
        'queues.fast.hosts = ["n2"]': "n2 n2 n2",
        "queues.fast.ignored = true": "n1",
    })  # fmt: skip
    base_settings = 'queues.DEFAULT.node_access = "single_job"'
    yield from make_cases(
        scenario, format_hosts, "n1 n2 n3", {'queues.fast.node_access = "shared"': "n1 n1 n2"}, base_settings
    )

    scenario = PolicyScenario(
        make_nodes(2),
        [make_running_job("R", "n1"), make_job("W", 4, 2, wait_seconds=60), make_job(1, walltime=None, **ALICE)],
        OPEN_QOS,
    )
    hour = 'queues.fast.default_walltime = "1h"'
    yield from make_cases(scenario, format_starts, "", {hour: "1"})
    yield from make_cases(scenario, format_starts, "1", {'qos.high.default_walltime = "61m"': ""}, hour)


CASES = [
    *generate_limit_cases(),
    *generate_target_cases(),
    *generate_qos_access_cases(),
    *generate_partition_cases(),
    *generate_flag_cases(),
    *generate_queue_and_qos_cases(),
]
