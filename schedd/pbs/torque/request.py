"""Conversion of a TORQUE job's resource list to a `ResourceRequest`."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from schedd.model.requests import CORES, DISK, GPUS, MEMORY, SWAP, Arrangement, Chunk, ResourceRequest, Sharing
from schedd.model.units import MEBIBYTE, parse_size
from schedd.pbs.torque import extensions
from schedd.pbs.torque.node_spec import NodeNames, NodeSpec, NodeSpecPart, parse_node_spec
from schedd.pbs.torque.resource_table import check_supported
from schedd.pbs.values import check_request_bounds, check_total_amount, parse_count, sort_amounts

type _Parts = list[NodeSpecPart]

WORD_BYTES = 4
PLATFORM_RESOURCES = ("arch", "opsys")
SHAPE_RESOURCES = frozenset({"nodes", "procs", "ncpus", "gpus", "mem", "pmem", "vmem", "pvmem", "file"})

# The model's resource, and whether the size is for each core instead of the whole job.
_SIZES = {
    "mem": (MEMORY, False),
    "pmem": (MEMORY, True),
    "dmem": (MEMORY, True),
    "vmem": (SWAP, False),
    "pvmem": (SWAP, True),
    "file": (DISK, True),
    "ddisk": (DISK, True),
}


class TorqueRequest(NamedTuple):
    request: ResourceRequest
    qos: str = ""
    immediate: bool = False


def parse_request(
    resources: Mapping[str, str], extension: str, names: NodeNames, exclusive: bool = False, *, strict: bool = True
) -> TorqueRequest:
    """Parse `resources` (`-l`) and `extension` (`-W x=`, which has lower precedence), or raise ValueError.

    With `strict=False`, unsupported resources, keys and flags are skipped, as suits a job that has started.
    """
    clauses = extensions.split_extensions(extension) if extension else {}
    if clauses:
        resources = extensions.merge_extensions(resources, clauses)
    if strict:
        check_supported(resources, clauses)
        extensions.check_policies(resources)
    node_spec = parse_node_spec(resources["nodes"], names) if resources.get("nodes") else NodeSpec(())
    parts, loose_parts, arrangement = _resolve_parts(node_spec, resources)
    fields = extensions.parse_constraints(resources)
    if exclusive or node_spec.exclusive:
        fields["sharing"] = Sharing.WHOLE_NODE
    if arrangement is Arrangement.NODES and extensions.requires_exact_nodes(resources):
        arrangement = Arrangement.SCATTER
    request = ResourceRequest(_build_chunks(parts, loose_parts, resources), arrangement, **fields)
    if request.is_multi_part and not node_spec.is_multi_part:
        request = request._replace(split_by_parser=True)
    request = add_sizes(
        check_request_bounds(request), [(name, resources[name]) for name in _SIZES if name in resources]
    )
    return TorqueRequest(request, resources.get("qos", ""), extensions.requires_immediate_start(resources))


def _resolve_parts(node_spec: NodeSpec, resources: Mapping[str, str]) -> tuple[_Parts, _Parts, Arrangement]:
    """Return the parts that the arrangement constrains, the loose parts that may run anywhere, and the arrangement."""
    procs, ncpus, gpus, tasks_per_node = (
        parse_count(name, resources[name]) if name in resources else 0 for name in ("procs", "ncpus", "gpus", "tpn")
    )
    parts, loose_parts = list(node_spec.parts), [NodeSpecPart(procs)] if procs else []
    arrangement = Arrangement.NODES if parts else Arrangement.FREE
    if not parts:
        parts, loose_parts = loose_parts if procs >= max(ncpus, 1) else [NodeSpecPart(1, ncpus or 1)], []
    elif ncpus > _count_cores(parts + loose_parts):
        # Often `ncpus` or `nodes` is only a queue's default, so the job gets the larger.
        cores_per_node = -(-(ncpus - procs) // sum(part.count for part in parts))
        parts = [part._replace(cores=max(part.cores, cores_per_node)) for part in parts]
    if tasks_per_node:
        parts, loose_parts, arrangement = _regroup_parts(parts + loose_parts, tasks_per_node), [], Arrangement.SCATTER
    if gpus and arrangement is Arrangement.FREE:
        parts = [parts[0]._replace(count=1, gpus=gpus), parts[0]._replace(count=parts[0].count - 1)]
    elif gpus:
        parts = [part._replace(gpus=part.gpus or gpus) for part in parts]
    return [part for part in parts if part.count], loose_parts, arrangement


def _count_cores(parts: _Parts) -> int:
    return sum(part.count * part.cores for part in parts)


def _regroup_parts(parts: _Parts, cores_per_node: int) -> _Parts:
    if all(part.cores == cores_per_node for part in parts):
        return parts
    if len(parts) > 1 or parts[0].host or parts[0].gpus:
        raise ValueError(f"tpn={cores_per_node} contradicts the parts, hosts or GPUs in nodes=")
    full_node_count, remaining_cores = divmod(_count_cores(parts), cores_per_node)
    return [
        parts[0]._replace(count=full_node_count, cores=cores_per_node),
        parts[0]._replace(count=int(remaining_cores > 0), cores=remaining_cores),
    ]


def _build_chunks(parts: _Parts, loose_parts: _Parts, resources: Mapping[str, str]) -> tuple[Chunk, ...]:
    features = {f"{name}={resources[name]}" for name in PLATFORM_RESOURCES if name in resources}
    if "feature" in resources and "|" not in resources["feature"]:
        features.update(extensions.split_list(resources["feature"]))
    generic_resources = extensions.parse_generic_resources(resources.get("gres", ""))
    licences = extensions.parse_generic_resources(resources.get("software", ""))
    # Licences are charged once, to a first chunk of one task.
    if licences and parts[0].count > 1:
        parts = [parts[0]._replace(count=1), parts[0]._replace(count=parts[0].count - 1), *parts[1:]]

    chunks = []
    for index, part in enumerate(parts + loose_parts):
        amounts = generic_resources | (licences if index == 0 else {})
        for name, amount in ((CORES, part.cores), (GPUS, part.gpus)):
            amounts[name] = max(amount, amounts.get(name, 0))
        is_loose = index >= len(parts)
        chunks.append(Chunk(part.count, sort_amounts(amounts), part.features | features, part.host, is_loose))
    return tuple(chunks)


@lru_cache(maxsize=4096)
def _parse_size(name: str, text: str) -> int:
    if not text:
        return 0
    try:
        return parse_size(text, WORD_BYTES) * (MEBIBYTE if name in ("dmem", "ddisk") and text.isdigit() else 1)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def add_sizes(request: ResourceRequest, sizes: Iterable[tuple[str, str]]) -> ResourceRequest:
    """Return `request` with `sizes`, which are (name, text) pairs. For each resource, the largest amount applies."""
    for name, text in sizes:
        (resource, is_per_core), size = _SIZES[name], _parse_size(name, text)
        core_count = 1 if is_per_core else request.get_total(CORES)
        chunks, total = [], 0
        for chunk in request.chunks:
            amounts = dict(chunk.amounts)
            # Rounded down, so that the tasks of a job that requests all of a node's memory still fit on that node.
            amounts[resource] = max(size * amounts[CORES] // core_count, amounts.get(resource, 0))
            chunks.append(chunk._replace(amounts=sort_amounts(amounts)))
            total += chunk.count * amounts[resource]
        check_total_amount(resource, total)
        request = request._replace(chunks=tuple(chunks))
    return request
