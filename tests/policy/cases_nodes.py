"""Cases for the settings that select a job's nodes."""

from schedd.model.nodes import Node, NodeMetrics
from schedd.model.requests import Arrangement, ResourceRequest, TaskAllocation, make_amounts
from tests.support.builders import GB, make_chunk, make_job, make_node, make_nodes, make_running_job
from tests.support.policy_cases import PolicyScenario, format_hosts, make_cases


def make_job_with_chunks(*chunks):
    return make_job(1, request=ResourceRequest(chunks, Arrangement.NODES))


def generate_preference_cases():
    cluster = [
        make_node("first", 8, memory=8 * GB),
        make_node("tight", 2, memory=8 * GB),
        make_node("small", 8, memory=4 * GB),
        make_node("unloaded", 8, memory=8 * GB),
        make_node("fast", 8, memory=8 * GB),
        make_node("preferred", 8, memory=8 * GB),
        make_node("last", 8, memory=8 * GB),
    ]
    node_metrics = {node.name: NodeMetrics(0.5 if node.name == "unloaded" else 1.0) for node in cluster}
    scenario = PolicyScenario(
        cluster, [make_job(1)], "nodes.fast.speed = 2; nodes.preferred.priority = 5", node_metrics=node_metrics
    )
    yield from make_cases(scenario, format_hosts, "tight", {
        'placement.prefer = "first"': "first",
        'placement.prefer = "last"': "last",
        'placement.prefer = "least_memory"': "small",
        'placement.prefer = "least_loaded"': "unloaded",
        'placement.prefer = "fastest"': "fast",
        'placement.prefer = "formula"': "preferred",
    })  # fmt: skip
    yield from make_cases(
        scenario, format_hosts, "fast", {"nodes.last.speed = 3": "last"}, 'placement.prefer = "fastest"'
    )
    yield from make_cases(
        scenario, format_hosts, "preferred", {"nodes.last.priority = 6": "last"}, 'placement.prefer = "formula"'
    )

    scenario = PolicyScenario(make_nodes(4), [make_running_job("R", "n2"), make_job(1, 4, 2)])
    yield from make_cases(scenario, format_hosts, "n1+n3", {'placement.prefer = "contiguous"': "n3+n4"})


def generate_formula_cases():
    """Bracket each term's value on n2 between a priority of n1 that is just below it and one just above it."""
    size = make_amounts(cores=8, memory=16 * GB, swap=32 * GB, disk=64 * GB)
    held = (TaskAllocation("n2", make_amounts(cores=2, memory=GB, swap=2 * GB, disk=4 * GB)),)
    scenario = PolicyScenario(
        [Node("n1", size), Node("n2", size)],
        [make_running_job("R", "n2")._replace(allocation=held), make_job(1)],
        'placement.prefer = "formula"; nodes.n2 = {speed = 7, priority = 9};'
        'reservations.both = {users = [{name = "alice", affinity = "first"}]}',
        node_metrics={"n2": NodeMetrics(3.0)},
    )
    for term, value in {
        "cores": 8,
        "free_cores": 6,
        "memory_mb": 16384,
        "free_memory_mb": 15360,
        "swap_mb": 32768,
        "free_swap_mb": 30720,
        "disk_mb": 65536,
        "free_disk_mb": 61440,
        "load": 3,
        "jobs": 1,
        "speed": 7,
        "priority": 9,
        "percent_used": 25,
        "affinity": 1,
    }.items():
        weight = f"nodes.n2.formula.{term} = 2"
        unused = "load" if term == "jobs" else "jobs"
        base_settings = f"nodes.n1.priority = {2 * value - 1}; nodes.n2.formula.{unused} = 0"
        yield from make_cases(scenario, format_hosts, "n1", {weight: "n2"}, base_settings)
        competitor = {f"nodes.n1.priority = {2 * value + 1}": "n1"}
        yield from make_cases(scenario, format_hosts, "n2", competitor, weight)


def generate_shape_cases():
    yield from make_cases(
        PolicyScenario(make_nodes(3), [make_job(1, 1, 3)]),
        format_hosts,
        "n1+n2+n3",
        {"placement.pack_nodes = true": "n1"},
    )
    scenario = PolicyScenario(
        [make_node("n1", 8), make_node("n2", 4)], [make_running_job("R", "n2", 1), make_job(1, 4)]
    )
    yield from make_cases(scenario, format_hosts, "n1", {"placement.exact_cores = true": ""})
    scenario = PolicyScenario(make_nodes(2), [make_job_with_chunks(make_chunk(1, 4), make_chunk(1, 2))])
    yield from make_cases(scenario, format_hosts, "n1+n2", {"placement.multi_part = false": ""})

    racks = [make_node(f"n{number}", features=[rack]) for number, rack in enumerate("abb", 1)]
    sets = 'placement.node_sets = ["a", "b"]'
    yield from make_cases(PolicyScenario(racks, [make_job(1, 4, 2)]), format_hosts, "n1+n2", {
        sets: "n2+n3",
        'nodes.n1.partition = "apart"': "n2+n3",
    })  # fmt: skip
    scenario = PolicyScenario(racks, [make_job(1, 4, 3)], sets)
    yield from make_cases(scenario, format_hosts, "", {"placement.node_sets_required = false": "n1+n2+n3"})

    scenario = PolicyScenario(make_nodes(2), [make_job_with_chunks(make_chunk(features=["ib"]))])
    yield from make_cases(scenario, format_hosts, "", {'nodes.n2.features = ["ib"]': "n2"})
    scenario = PolicyScenario(
        make_nodes(2), [make_job_with_chunks(make_chunk(matlab=1))._replace(id=name) for name in "123"]
    )
    yield from make_cases(scenario, format_hosts, "", {"nodes.n2.resources.matlab = 2": "n2 n2"})


def generate_node_metrics_cases():
    """The server reports no job on n1, but its metrics show high load and little free memory."""
    size = make_amounts(cores=4, memory=8 * GB, swap=8 * GB)
    scenario = PolicyScenario(
        [Node("n1", size), Node("n2", size)],
        [make_job_with_chunks(make_chunk(cores=2, memory=2 * GB, swap=2 * GB))],
        node_metrics={"n1": NodeMetrics(3.0, GB, GB), "n2": NodeMetrics(2.0, 2 * GB, 2 * GB)},
    )
    changes = {f'placement.free_{resource} = "both"': "n2" for resource in ("cores", "memory", "swap")}
    yield from make_cases(scenario, format_hosts, "n1", changes | {"nodes.DEFAULT.max_load = 3": "n2"})


def generate_sharing_cases():
    jobs = [make_job(1), make_job(2), make_job(3), make_job(4, user="bob")]
    scenario = PolicyScenario(make_nodes(4), jobs, 'placement.prefer = "first"')
    yield from make_cases(scenario, format_hosts, "n1 n1 n1 n1", {
        'nodes.DEFAULT.access = "single_user"': "n1 n1 n1 n2",
        'nodes.DEFAULT.access = "single_job"': "n1 n2 n3 n4",
        "nodes.n1.max_jobs = 2": "n1 n1 n2 n2",
        "nodes.n1.max_cores = 1": "n1 n2 n2 n2",
        "nodes.n1.max_user_jobs = 2": "n1 n1 n2 n1",
        "nodes.n1.max_user_cores = 1": "n1 n2 n2 n1",
    })  # fmt: skip
    base_settings = 'nodes.DEFAULT.access = "single_job"'
    yield from make_cases(
        scenario, format_hosts, "n1 n2 n3 n4", {'nodes.n2.access = "shared"': "n1 n2 n2 n2"}, base_settings
    )
    scenario = PolicyScenario(make_nodes(1, gpus=1), jobs)
    yield from make_cases(scenario, format_hosts, "n1 n1 n1 n1", {"nodes.n1.cores_per_idle_gpu = 3": "n1"})


CASES = [
    *generate_preference_cases(),
    *generate_formula_cases(),
    *generate_shape_cases(),
    *generate_node_metrics_cases(),
    *generate_sharing_cases(),
]
