"""Compiles a resource request for one cluster and config: names become resource indexes and node masks."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from schedd.model.cluster import CORES_INDEX, MEMORY_INDEX
from schedd.model.columnar.table import Mask
from schedd.model.requests import CORES, GPUS, Arrangement, Chunk, ResourceRequest, Sharing, get_amount
from schedd.planner.resources.node_table import NodeTable, SlotRequirement
from schedd.policy.effective import NodeConstraints

type IndexedAmounts = tuple[tuple[int, int], ...]
"""Pairs of a resource index and an amount."""


class CompiledChunk(NamedTuple):
    count: int  # type: ignore[assignment]
    amounts: IndexedAmounts
    """Of each of the `count` tasks."""
    node_mask: Mask | None
    """The nodes that it may use; None means all."""
    loose: bool
    """Its tasks may share a host even if the request's arrangement is scatter."""


class CompiledRequest(NamedTuple):
    chunks: tuple[CompiledChunk, ...]
    arrangement: Arrangement
    """Never NODES, which `placement.pack_nodes` resolves to SCATTER or FREE."""
    slot_requirement: SlotRequirement
    placement_sets: tuple[Mask | None, ...]
    """The job must lie within one of these node masks, which are tried in order. None means all nodes."""
    spread: bool
    """Its tasks share a host only if they do not fit on separate hosts."""
    requests_gpus: bool
    same_user: bool

    def add_task_memory(self, task_memory: int) -> CompiledRequest:
        """Return this request, which must have one chunk unless `task_memory` is 0, with that many bytes per task."""
        if not task_memory:
            return self
        count, amounts, node_mask, loose = self.chunks[0]
        chunk = CompiledChunk(count, (*amounts, (MEMORY_INDEX, task_memory)), node_mask, loose)
        return CompiledRequest((chunk,), *self[1:])


def compile_request(node_table: NodeTable, request: ResourceRequest, constraints: NodeConstraints) -> CompiledRequest:
    """Return `request` compiled for the nodes of `node_table` that `constraints` allow. Results are cached."""
    return _get_compiler(node_table)(request, constraints)


@lru_cache(maxsize=4)
def _get_compiler(node_table: NodeTable) -> Callable[[ResourceRequest, NodeConstraints], CompiledRequest]:
    # Each node table has its own cache, because a shared one would keep thousands of old clusters alive.
    return lru_cache(maxsize=4096)(partial(_compile_uncached, node_table))


def _compile_uncached(node_table: NodeTable, request: ResourceRequest, constraints: NodeConstraints) -> CompiledRequest:
    settings, arrangement, spread = node_table.config.placement, request.arrangement, False
    if arrangement is Arrangement.NODES:
        arrangement = Arrangement.SCATTER
        if settings.pack_nodes and request.is_packable:
            arrangement = Arrangement.FREE
            spread = request.task_count > 1 and get_amount(request.chunks[0].amounts, CORES) > 1
    node_mask = node_table.get_constraint_mask(constraints)
    if request.hosts:
        node_mask = node_mask & node_table.get_host_mask(request.hosts)
    if request.excluded_hosts:
        node_mask = node_mask & ~node_table.get_host_mask(request.excluded_hosts)
    sharing = request.sharing
    if constraints.exclusive and sharing is not Sharing.WHOLE_HOST:
        sharing = Sharing.WHOLE_NODE
    exact_cores = settings.exact_cores and request.arrangement is Arrangement.NODES
    return CompiledRequest(
        tuple(_compile_chunk(node_table, chunk, node_mask, exact_cores) for chunk in request.chunks),
        arrangement,
        node_table.get_slot_requirement(sharing),
        tuple(_list_placement_sets(node_table, request, constraints)),
        spread,
        requests_gpus=request.get_total(GPUS) > 0,
        same_user=request.sharing is Sharing.SAME_USER or constraints.same_user,
    )


def _compile_chunk(node_table: NodeTable, chunk: Chunk, node_mask: Mask, exact_cores: bool) -> CompiledChunk:
    node_mask = node_mask & node_table.get_feature_mask(chunk.features)
    if chunk.host is not None:
        node_mask &= node_table.get_host_mask([chunk.host])
    if exact_cores and not chunk.loose:
        node_mask &= node_table.cluster.capacity[CORES_INDEX] == get_amount(chunk.amounts, CORES)
    amounts = tuple((node_table.cluster.resource_indexes[name], amount) for name, amount in chunk.amounts)
    return CompiledChunk(chunk.count, amounts, None if node_mask.all() else node_mask, chunk.loose)


def _list_placement_sets(
    node_table: NodeTable, request: ResourceRequest, constraints: NodeConstraints
) -> list[Mask | None]:
    """Return each node set within each allowed partition and then, if node sets are optional, the partitions."""
    settings = node_table.config.placement
    partitions: list[Mask | None] = [
        None if len(node_table.partitions) == 1 else node_table.partitions[name]
        for name in node_table.list_partitions(constraints)
        if not request.partitions or name in request.partitions
    ]
    if request.group_by:
        features = [name for name in node_table.nodes_by_feature if name.startswith(f"{request.group_by}=")]
    elif not (features := list(request.node_sets or settings.node_sets)):
        return partitions
    node_sets = [node_table.get_feature_mask([feature]) for feature in features]
    placement_sets: list[Mask | None] = [
        node_set if partition is None else node_set & partition for partition in partitions for node_set in node_sets
    ]
    is_required = request.group_by or request.node_sets or settings.node_sets_required
    return placement_sets if is_required else placement_sets + partitions
