"""Parsing of node requests, selects, host lists and exec_vnodes, and the server's own first-fit placement."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from protocol import Failure
from schedd.mock.cluster import MockCluster
from schedd.mock.records import Amounts, MockAllocation, MockJob, MockNode
from schedd.mock.values import MAX_CORES, MockRequestError, parse_amount, try_parse_amount

_NUMBER_PATTERN = re.compile(r"\d{1,9}", re.ASCII)


class MockNodeRequest(NamedTuple):
    """One `+`-separated part of `nodes=`. `labels` are host names or properties."""

    node_count: int
    cores: int
    gpus: int
    labels: tuple[str, ...]


@lru_cache(maxsize=16_384)
def parse_nodes(text: str, failure: Failure = Failure.BAD_VALUE) -> tuple[MockNodeRequest, ...]:
    parts = []
    for part in text.partition("#")[0].split("+"):
        terms = part.split(":")
        count = int(terms.pop(0)) if _NUMBER_PATTERN.fullmatch(terms[0]) else 1
        options = dict(term.split("=", 1) for term in terms if "=" in term)
        cores, gpus = options.get("ppn", "1"), options.get("gpus", "0")
        if not (_NUMBER_PATTERN.fullmatch(cores) and _NUMBER_PATTERN.fullmatch(gpus) and all(terms)):
            raise MockRequestError(failure, f"cannot parse {text!r}")
        parts.append(MockNodeRequest(count, int(cores), int(gpus), tuple(term for term in terms if "=" not in term)))
    return tuple(parts)


def parse_select(text: str) -> list[tuple[int, dict[str, str]]]:
    chunks = []
    for chunk in text.split("+"):
        terms = chunk.split(":")
        count = int(terms.pop(0)) if _NUMBER_PATTERN.fullmatch(terms[0]) else 1
        if not all("=" in term for term in terms):
            raise MockRequestError(Failure.BAD_VALUE, f"cannot parse {text!r}")
        chunks.append((count, dict(term.split("=", 1) for term in terms)))
    return chunks


def count_requested_cores(job: MockJob) -> int:
    attributes = job.attributes
    if "schedselect" in attributes:
        return parse_amount(attributes.get("Resource_List.ncpus", "0"))
    if nodes := attributes.get("Resource_List.nodes"):
        return sum(part.node_count * part.cores for part in parse_nodes(nodes))
    return parse_amount(attributes.get("Resource_List.procs") or attributes.get("Resource_List.ncpus") or "1")


def parse_host_list(cluster: MockCluster, job: MockJob, text: str) -> tuple[MockAllocation, ...]:
    """Parse TORQUE's host list `text` (`n1:ppn=4+n2:gpus=1`). Parts without a host name are placed first fit."""
    text = text or job.attributes.get("Resource_List.neednodes") or f"1:ppn={count_requested_cores(job)}"
    assignments: list[tuple[MockNode, MockNodeRequest]] = []
    for part in parse_nodes(text, Failure.UNKNOWN_NODE):
        named_node = cluster.nodes.get(part.labels[0].partition("/")[0]) if part.labels else None
        if named_node and not _can_satisfy(named_node, part._replace(labels=())):
            raise MockRequestError(Failure.UNKNOWN_NODE, f"{named_node.name} is too small")
        nodes = [named_node] if named_node else find_first_fit(cluster, part, {node for node, _ in assignments})
        assignments += [(node, part) for node in nodes]
    task_count = sum(part.cores for _, part in assignments)
    if not task_count:
        raise MockRequestError(Failure.UNKNOWN_NODE, "job allocation request is corrupt")
    task_memory = parse_amount(job.attributes.get("Resource_List.mem", "0")) // task_count
    if not cluster.is_openpbs:
        task_memory = max(task_memory, parse_amount(job.attributes.get("Resource_List.pmem", "0")))
    return tuple(
        MockAllocation(node, {"ncpus": part.cores, "ngpus": part.gpus, "mem": task_memory * part.cores})
        for node, part in assignments
    )


def _can_satisfy(node: MockNode, part: MockNodeRequest) -> bool:
    has_capacity = node.capacity["ncpus"] >= part.cores and node.capacity.get("ngpus", 0) >= part.gpus
    return has_capacity and all(label == node.name or label in node.properties for label in part.labels)


def find_first_fit(cluster: MockCluster, part: MockNodeRequest, excluded_nodes: set[MockNode]) -> list[MockNode]:
    feasible_nodes = [
        node for node in cluster.nodes.values() if node not in excluded_nodes and _can_satisfy(node, part)
    ]
    if len(feasible_nodes) < part.node_count:
        raise MockRequestError(Failure.UNKNOWN_NODE, "cannot locate feasible nodes")
    free_nodes = [
        node
        for node in feasible_nodes
        if not node.flags and node.get_free_amount() >= part.cores and node.get_free_amount("ngpus") >= part.gpus
    ]
    if len(free_nodes) < part.node_count:
        raise MockRequestError(Failure.RESOURCES_BUSY, "job allocation request exceeds currently available nodes")
    return free_nodes[: part.node_count]


def parse_exec_vnode(cluster: MockCluster, text: str) -> tuple[MockAllocation, ...]:
    allocations = []
    for term in re.sub(r"[()]", "", text).split("+"):
        name, *pairs = term.split(":")
        amounts: Amounts = {}
        for resource, equals, value in (pair.partition("=") for pair in pairs):
            if not equals:
                raise MockRequestError(Failure.BAD_EXEC_VNODE, term)
            if resource not in cluster.resources:
                raise MockRequestError(Failure.UNKNOWN_RESOURCE, resource)
            if (amount := try_parse_amount(value)) is not None:
                amounts[resource] = amount
        if max(amounts.get("ncpus", 0), amounts.get("ngpus", 0)) > MAX_CORES:
            raise MockRequestError(Failure.BAD_EXEC_VNODE, f"the mock supports at most {MAX_CORES} cores on a node")
        allocations.append(MockAllocation(cluster.get_node(name), amounts))
    return tuple(allocations)


def format_amount(cluster: MockCluster, resource: str, amount: int) -> str:
    return f"{amount // 1024}kb" if cluster.resources.get(resource, "  ")[0] == "size" else str(amount)


def format_exec_vnode(cluster: MockCluster, allocations: tuple[MockAllocation, ...]) -> str:
    def format_chunk(allocation: MockAllocation) -> str:
        amounts = (f"{key}={format_amount(cluster, key, value)}" for key, value in allocation.amounts.items() if value)
        return f"({':'.join([allocation.node.name, *amounts])})"

    return "+".join(map(format_chunk, allocations))


def _convert_legacy_request(cluster: MockCluster, resources: Mapping[str, str]) -> tuple[str, str]:
    """Return the `select` and `place` equivalent to `nodes=`, `procs=` or a job-wide `ncpus=` in `resources`."""
    if "nodes" in resources:
        parts, place_spec = parse_nodes(resources["nodes"]), "scatter"
    elif "procs" in resources:
        parts, place_spec = (MockNodeRequest(parse_amount(resources["procs"]), 1, 0, ()),), "free"
    else:
        chunk_resources = (name for name in resources if "h" in cluster.resources.get(name, "  ")[1])
        return ":".join(["1", *(f"{name}={resources[name]}" for name in chunk_resources)]), "pack"
    memory = parse_amount(resources.get("mem", "0")) // 1024 // max(1, sum(part.node_count for part in parts))

    def iterate_terms(part: MockNodeRequest) -> Iterator[str]:
        yield f"{part.node_count}:ncpus={part.cores}"
        for label in part.labels:
            yield f"{label}=True" if label in cluster.resources else f"host={label}"
        if part.gpus:
            yield f"ngpus={part.gpus}"
        if memory:
            yield f"mem={memory}kb"
        if part.cores > 1:
            yield f"mpiprocs={part.cores}"

    return "+".join(":".join(iterate_terms(part)) for part in parts), place_spec


def derive_select(cluster: MockCluster, attributes: dict[str, str], queue: Mapping[str, str]) -> None:
    """Add `schedselect`, `place` and the chunk totals to `attributes`, as OpenPBS does at submission."""
    prefix = "Resource_List."
    resources = {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}
    select, place_spec = resources.get("select"), "free"
    if select is None:
        select, place_spec = _convert_legacy_request(cluster, resources)
    settings = {**cluster.settings, **queue}
    defaults = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith("default_chunk.")}
    totals: Counter[str] = Counter()
    chunk_texts = []
    for count, chunk in parse_select(select):
        chunk |= {name: value for name, value in defaults.items() if name not in chunk}
        totals["nodect"] += count
        for name, value in chunk.items():
            if name not in cluster.resources:
                raise MockRequestError(Failure.UNKNOWN_RESOURCE, name)
            if set(cluster.resources[name][1]) & set("nfq"):
                totals[name] += count * parse_amount(value)
        chunk_texts.append(":".join([str(count), *map("=".join, chunk.items())]))
    attributes.pop(prefix + "procs", None)
    attributes["schedselect"] = "+".join(chunk_texts)
    attributes[prefix + "select"] = resources.get("select", attributes["schedselect"])
    attributes.setdefault(prefix + "place", place_spec)
    attributes |= {prefix + name: format_amount(cluster, name, total) for name, total in totals.items()}
