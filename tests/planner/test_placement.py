"""On small clusters, a job starts exactly when an exhaustive search finds an assignment of its tasks."""

from collections import Counter
from itertools import combinations_with_replacement, product
from random import Random

import pytest

from schedd.model.reasons import ReasonCode
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, Sharing, TaskAllocation, make_amounts
from tests.support.builders import (
    GB,
    get_started_jobs,
    make_chunk,
    make_job,
    make_node,
    make_nodes,
    make_running_job,
    plan_jobs,
)
from tests.support.seeds import get_seeds


def create_random_nodes(random):
    nodes, has_vnodes = [], random.random() < 0.5
    for host in range(random.randint(1, 4)):
        features = {f"rack={random.randint(1, 2)}", *random.sample(["a", "b"], random.randint(0, 2))}
        for vnode_index in range(random.randint(1, 2) if has_vnodes else 1):
            capacity = {"cores": random.randint(1, 6), "memory": random.randint(1, 6) * GB}
            nodes.append(make_node(f"h{host}v{vnode_index}", features=features, host=f"h{host}", **capacity))
    return nodes


def create_random_request(random):
    arrangement = random.choice([Arrangement.FREE, *Arrangement])
    chunks = tuple(
        Chunk(
            random.choice([1, 1, 2, 3]),
            make_amounts(cores=random.randint(1, 3), memory=random.choice([0, 0, 1, 2]) * GB),
            frozenset(random.choice(["", "", "", "a", "b"])),
            "h0" if random.random() < 0.1 else None,
            loose=arrangement is Arrangement.NODES and random.random() < 0.3,
        )
        for _ in range(random.randint(1, 3))
    )
    node_sets = random.choice([{}, {}, {}, {"group_by": "rack"}, {"node_sets": ("a", "b")}])
    sharing = random.choice([Sharing.SHARED] * 3 + [Sharing.WHOLE_NODE, Sharing.WHOLE_HOST])
    return ResourceRequest(chunks, arrangement, sharing, **node_sets)


def find_open_units(nodes, busy, request):
    """Return, by host (by vnode under vscatter), one of its nodes and the free amounts."""
    units = {}
    for node in nodes:
        host_nodes = [other.name for other in nodes if other.host == node.host]
        exclusive_names = {Sharing.WHOLE_NODE: [node.name], Sharing.WHOLE_HOST: host_nodes}.get(request.sharing, [])
        if not any(name in busy for name in exclusive_names):
            name = node.name if request.arrangement is Arrangement.VSCATTER else node.host
            free = units.setdefault(name, (node, Counter()))[1]
            free.update(dict(node.capacity))
            free.subtract(busy.get(node.name, {}))
    return units


def is_valid_assignment(request, units, assignment):
    used, scattered_units = Counter(), []
    for chunk, names in zip(request.chunks, assignment, strict=True):
        scattered_units += [] if chunk.loose else names
        for name, (resource, amount) in product(names, chunk.amounts):
            used[name, resource] += amount
    used_nodes = [units[name][0] for name, _ in used]
    common_features = frozenset.intersection(*(node.features for node in used_nodes))
    return (
        all(amount <= units[name][1][resource] for (name, resource), amount in used.items())
        and (request.arrangement is not Arrangement.PACK or len({node.host for node in used_nodes}) == 1)
        and (
            request.arrangement in (Arrangement.FREE, Arrangement.PACK)
            or len(set(scattered_units)) == len(scattered_units)
        )
        and (not request.group_by or any(feature.startswith("rack=") for feature in common_features))
        and (not request.node_sets or not common_features.isdisjoint(request.node_sets))
    )


def has_valid_assignment(nodes, busy, request):
    units = find_open_units(nodes, busy, request)
    assignments_by_chunk = [
        combinations_with_replacement(
            [
                name
                for name, (node, _) in units.items()
                if chunk.features <= node.features and chunk.host in (None, node.host)
            ],
            chunk.count,
        )
        for chunk in request.chunks
    ]
    return any(is_valid_assignment(request, units, assignment) for assignment in product(*assignments_by_chunk))


@pytest.mark.parametrize("seed", get_seeds(20))
def test_a_job_starts_if_and_only_if_some_placement_exists(seed):
    random = Random(seed)
    for _ in range(20):
        nodes, request = create_random_nodes(random), create_random_request(random)
        busy = {node.name: {"cores": 1} for node in nodes if random.random() < 0.25}
        running_jobs = [make_running_job(100 + index, name, cores=1) for index, name in enumerate(busy)]
        prefer = random.choice(["tightest", "last", "contiguous"])

        plan = plan_jobs(nodes, [*running_jobs, make_job(1, request=request)], placement={"prefer": prefer})

        assert bool(plan.starts) == has_valid_assignment(nodes, busy, request), (nodes, busy, request)
        for start in plan.starts:
            for resource in ("cores", "memory"):
                allocated = sum(task.count * dict(task.amounts).get(resource, 0) for task in start.allocation)
                assert allocated == request.get_total(resource)
        if not plan.starts:
            assert (plan.get_pending_reason("1").code is ReasonCode.UNSATISFIABLE) == (
                not has_valid_assignment(nodes, {}, request)
            )


def test_chunks_with_only_one_valid_assignment_start():
    request = ResourceRequest((make_chunk(2, cores=3), make_chunk(4, cores=2)))
    assert get_started_jobs(plan_jobs(make_nodes(2, cores=7), [make_job(1, request=request)])) == {
        "1": {"n1": 7, "n2": 7}
    }


def test_a_task_spans_the_vnodes_of_one_host():
    nodes = [make_node("a0", 2, host="a"), make_node("b0", 2, host="b"), make_node("b1", 2, host="b")]
    (start,) = plan_jobs(nodes, [make_job(1, request=ResourceRequest((make_chunk(cores=3),)))]).starts
    assert start.allocation == (
        TaskAllocation("b0", make_amounts(cores=2)),
        TaskAllocation("b1", make_amounts(cores=1), continues_task=True),
    )


def test_a_billion_small_tasks_are_not_placed_one_by_one():
    nodes = [make_node("a0", memory=GB, host="a"), make_node("a1", memory=GB, host="a")]
    (start,) = plan_jobs(nodes, [make_job(1, request=ResourceRequest((make_chunk(10**9, cores=0, memory=2),)))]).starts
    assert [(task.node, task.count) for task in start.allocation] == [
        ("a0", GB // 2),
        ("a1", 10**9 - GB // 2),
    ]


@pytest.mark.parametrize("policy", ["easy", "fcfs"])
def test_request_for_cores_only_respects_a_node_limit(policy):
    busy = [make_running_job(100 + index, f"n{index}", cores=3, user="bob") for index in (1, 2, 3)]
    jobs = [
        make_job(1, request=ResourceRequest((make_chunk(9),))),
        make_job(2, request=ResourceRequest((make_chunk(8),))),
        make_job(3),
    ]
    plan = plan_jobs(make_nodes(5), busy + jobs, policy=policy, users={"alice": {"limits": {"nodes": 2}}})
    assert get_started_jobs(plan) == {"2": {"n4": 4, "n5": 4}}
    assert [plan.get_pending_reason(job_id).code for job_id in "13"] == [ReasonCode.LIMIT, ReasonCode.LIMIT]
