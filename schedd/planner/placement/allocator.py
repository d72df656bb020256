"""Assigns the tasks of one request to nodes, given what is free. It knows nothing of time or of other jobs.

A request has one or more chunks, and a chunk is a number of equal tasks. `free` is a matrix with a row for each
resource and a column for each node, and a `mask` selects nodes. Tasks are counted by *unit*: a unit is a node, or a
host if hosts have several vnodes, since a task may then span the vnodes of its host.

The basic operation divides the free amounts by a task's amounts, which gives the number of tasks that fit on every
unit at once. `assign_chunks` tries each placement set in order and, for a packed job, each host within it. There, a
single chunk fills the units in the order of a `NodeRanker`. Several chunks compete for units, so these methods are
tried until one succeeds:

1. Greedy: one chunk after another, the one with the fewest feasible units first. Not used if tasks must scatter.
2. Bipartite matching, which gives each task a unit of its own whenever that is possible. It is tried first for a
   request that prefers to spread.
3. Backtracking over every distribution of each chunk's tasks. This is bin packing, so the search is bounded.

The result is a list of `ChunkAssignment`. `build_claim` converts it for the availability profile, and
`build_allocation` for the server.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.table import Ints, Mask
from schedd.model.requests import Allocation, Arrangement, ResourceRequest, TaskAllocation
from schedd.planner.placement.matching import iterate_distributions, match_hosts
from schedd.planner.placement.request import CompiledChunk, CompiledRequest, IndexedAmounts
from schedd.planner.resources.node_table import NodeTable
from schedd.planner.resources.profile import ResourceClaim

type NodeRanker = Callable[[Ints, Ints, int], Ints]
"""Takes the feasible nodes, the tasks that fit by node index, and the tasks to place. Returns the nodes, best first."""

_MAX_BACKTRACKING_STEPS = 300
_MAX_BACKTRACKING_TASKS = 64
_SCATTER_ARRANGEMENTS = (Arrangement.SCATTER, Arrangement.VSCATTER)


def rank_in_order(nodes: Ints, task_capacities: Ints, task_count: int) -> Ints:
    return nodes


def rank_by_task_capacity(nodes: Ints, task_capacities: Ints, task_count: int) -> Ints:
    return nodes[(-task_capacities[nodes]).argsort(kind="stable")]


class ChunkAssignment(NamedTuple):
    """`count` tasks of one chunk on one node, or that node's part of a task which spans vnodes."""

    chunk_index: int
    node: int
    count: int  # type: ignore[assignment]
    amounts: IndexedAmounts
    continues_task: bool = False
    """It is a further part of the previous assignment's task."""


class NodeAllocator:
    def __init__(self, node_table: NodeTable, request: CompiledRequest) -> None:
        self.node_table, self.request = node_table, request
        self._is_scattered = request.arrangement in _SCATTER_ARRANGEMENTS
        self._is_packed = request.arrangement is Arrangement.PACK
        self.units_are_hosts = node_table.has_multi_vnode_hosts and request.arrangement is not Arrangement.VSCATTER

    # Counting

    def restrict_resources(self, free: Ints, mask: Mask | None, nodes: Ints | None = None) -> tuple[Ints, Mask]:
        """Return `free` less the cores kept for idle GPUs, and the part of `mask` that has the job slots required.

        If the columns of `free` are the steps of a `StepFunction`, `nodes` has the node of each.
        """
        table, slots = self.node_table, self.request.slot_requirement
        is_open = free[JOB_SLOTS_INDEX] >= (slots.required if nodes is None else slots.required[nodes])
        if mask is not None:
            is_open &= mask if nodes is None else mask[nodes]
        if slots.exclusive_host_mask is not None and nodes is None:
            busy_counts = np.bincount(table.host_ids, free[JOB_SLOTS_INDEX] < ALL_JOB_SLOTS)
            is_open &= ~slots.exclusive_host_mask | (busy_counts[table.host_ids] == 0)
        if (cores_per_gpu := table.cores_per_idle_gpu) is not None and not self.request.requests_gpus:
            idle_gpus = free[table.gpu_index]
            if nodes is not None:
                # Only GPUs that are idle throughout the job count, so an upper bound must use the node's minimum.
                min_idle_gpus = np.full(table.node_count, idle_gpus.max(initial=0))
                np.minimum.at(min_idle_gpus, nodes, idle_gpus)
                idle_gpus, cores_per_gpu = min_idle_gpus[nodes], cores_per_gpu[nodes]
            free = free.copy()
            free[CORES_INDEX] -= np.maximum(idle_gpus, 0) * cores_per_gpu
        return free, is_open

    def count_tasks(self, free: Ints, mask: Mask, chunk: CompiledChunk) -> Ints:
        """Return how many tasks of `chunk` fit in each column of `free` within `mask`; as int8 if at most one may."""
        if chunk.count == 1 or (self._is_scattered and not chunk.loose):
            for resource_index, amount in chunk.amounts:
                mask = mask & (free[resource_index] >= amount)
            return mask.view(np.int8)
        counts: Ints = mask * chunk.count
        for resource_index, amount in chunk.amounts:
            np.minimum(counts, free[resource_index] // amount, out=counts)
        return np.maximum(counts, 0, out=counts)

    def _count_tasks_by_unit(self, free: Ints, mask: Mask, chunk: CompiledChunk) -> Ints:
        mask = _restrict_mask(mask, chunk.node_mask)
        if not self.units_are_hosts:
            return self.count_tasks(free, mask, chunk)
        host_ids = self.node_table.host_ids
        free_by_host = np.zeros((len(free), len(self.node_table.cluster.hosts)), np.int64)
        for resource_index, _ in chunk.amounts:
            np.add.at(free_by_host[resource_index], host_ids, np.maximum(free[resource_index], 0) * mask)
        return self.count_tasks(free_by_host, np.bincount(host_ids, mask) > 0, chunk)

    def find_feasible_nodes(self, free: Ints, mask: Mask | None) -> Mask:
        """Return the nodes of `mask` on whose unit at least one task fits in `free`."""
        free, mask = self.restrict_resources(free, mask)
        is_feasible = np.zeros(len(mask), np.bool_)
        for chunk in self.request.chunks:
            fits = self._count_tasks_by_unit(free, mask, chunk) > 0
            fits = fits[self.node_table.host_ids] if self.units_are_hosts else fits
            is_feasible |= fits & _restrict_mask(mask, chunk.node_mask)
        return is_feasible

    def can_fit(self, free: Ints, mask: Mask | None) -> bool:
        """Return whether `assign_chunks` would succeed. For one chunk that is not packed, counting is enough."""
        if len(self.request.chunks) > 1 or self._is_packed:
            return self.assign_chunks(free, mask, rank_in_order) is not None
        (free, mask), chunk = self.restrict_resources(free, mask), self.request.chunks[0]
        for placement_set in self.request.placement_sets:
            counts = self._count_tasks_by_unit(free, _restrict_mask(mask, placement_set), chunk)
            if (np.count_nonzero(counts) if chunk.count == 1 else counts.sum()) >= chunk.count:
                return True
        return False

    # Assignment

    def assign_chunks(self, free: Ints, mask: Mask | None, ranker: NodeRanker) -> list[ChunkAssignment] | None:
        """Assign every task within `free` and `mask`, on the nodes that `ranker` prefers. None if they do not fit."""
        free, mask = self.restrict_resources(free, mask)
        for placement_set in self.request.placement_sets:
            set_mask = _restrict_mask(mask, placement_set)
            for node_mask in self._iterate_host_masks(free, set_mask, ranker) if self._is_packed else (set_mask,):
                if (assignments := self._assign_within(free, node_mask, ranker)) is not None:
                    return assignments
        return None

    def _iterate_host_masks(self, free: Ints, mask: Mask, ranker: NodeRanker) -> Iterator[Mask]:
        """Yield, best first, each host that fits every chunk by itself and has the total amounts of all."""
        chunks = self.request.chunks
        if len(chunks) > 1:
            chunks = (*chunks, CompiledChunk(1, tuple(_sum_amounts(chunks).items()), None, loose=False))
        fits = np.logical_and.reduce([self._count_tasks_by_unit(free, mask, chunk) >= chunk.count for chunk in chunks])
        for unit in self._rank_units(fits.astype(np.int64), mask, 1, ranker).tolist():
            yield mask & (self.node_table.host_ids == unit)

    def _rank_units(self, capacities: Ints, mask: Mask, task_count: int, ranker: NodeRanker) -> Ints:
        """Return the units whose task capacity in `capacities` is not 0. A host ranks as its best vnode does."""
        if not self.units_are_hosts:
            nodes = capacities.astype(np.bool_).nonzero()[0]
            return nodes if len(nodes) < 2 else ranker(nodes, capacities, task_count)
        node_capacities = capacities[self.node_table.host_ids] * mask
        hosts = self.node_table.host_ids[ranker(node_capacities.nonzero()[0], node_capacities, task_count)]
        return hosts[np.sort(np.unique(hosts, return_index=True)[1])]

    def _assign_within(self, free: Ints, mask: Mask, ranker: NodeRanker) -> list[ChunkAssignment] | None:
        chunks = self.request.chunks
        if len(chunks) == 1:
            return self._assign_chunk(0, free, mask, ranker)
        if self.request.spread and (result := self._assign_by_matching(free, mask, ranker)):
            return result
        if not self._is_scattered and (result := self._assign_greedily(free, mask, ranker, [], range(len(chunks)))):
            return result
        if (result := self._assign_by_matching(free, mask, ranker)) is not None:
            return result
        if self._is_packed or (self._is_scattered and not any(chunk.loose for chunk in chunks)):
            return None  # No chunk has a choice that the methods above could have made wrongly.
        return self._assign_by_backtracking(free, mask, ranker)

    def _assign_chunk(
        self, chunk_index: int, free: Ints, mask: Mask, ranker: NodeRanker
    ) -> list[ChunkAssignment] | None:
        chunk = self.request.chunks[chunk_index]
        capacities, remaining_count = self._count_tasks_by_unit(free, mask, chunk), chunk.count
        if chunk.count == 1:
            units = self._rank_units(capacities, mask, 1, ranker)
            return self._assign_to_unit(chunk_index, units.item(0), 1, free, mask) if len(units) else None
        unit_count = np.count_nonzero(capacities)
        if unit_count < chunk.count and capacities.sum() < chunk.count:
            return None
        if self.request.spread and unit_count >= chunk.count:
            capacities = np.minimum(capacities, 1)
        assignments: list[ChunkAssignment] = []
        for unit in self._rank_units(capacities, mask, chunk.count, ranker)[: chunk.count].tolist():
            count = min(capacities.item(unit), remaining_count)
            assignments += self._assign_to_unit(chunk_index, unit, count, free, mask)
            if not (remaining_count := remaining_count - count):
                break
        return assignments

    def _assign_greedily(
        self, free: Ints, mask: Mask, ranker: NodeRanker, assignments: list[ChunkAssignment], indexes: Sequence[int]
    ) -> list[ChunkAssignment] | None:
        """Extend `assignments` by the chunks at `indexes`: fewest feasible units first, then largest tasks first."""
        chunks, free = self.request.chunks, _subtract_assignments(free.copy(), assignments)

        def get_sort_key(index: int) -> tuple[int, list[int]]:
            unit_count = int(np.count_nonzero(self._count_tasks_by_unit(free, mask, chunks[index])))
            return unit_count, [-amount for _, amount in chunks[index].amounts]

        for index in sorted(indexes, key=get_sort_key):
            if (added := self._assign_chunk(index, free, mask, ranker)) is None:
                return None
            assignments += added
            _subtract_assignments(free, added)
        return sorted(assignments, key=attrgetter("chunk_index"))

    def _assign_by_matching(self, free: Ints, mask: Mask, ranker: NodeRanker) -> list[ChunkAssignment] | None:
        """Give each task a unit of its own, and then assign the loose chunks greedily."""
        chunks = {index: chunk for index, chunk in enumerate(self.request.chunks) if not chunk.loose}
        ranked_units = [
            self._rank_units(self._count_tasks_by_unit(free, mask, chunk), mask, chunk.count, ranker).tolist()
            for chunk in chunks.values()
        ]
        if (matched_units := match_hosts(ranked_units, [chunk.count for chunk in chunks.values()])) is None:
            return None
        assignments = [
            assignment
            for index, units in zip(chunks, matched_units, strict=True)
            for unit in units
            for assignment in self._assign_to_unit(index, unit, 1, free, mask)
        ]
        loose_indexes = [index for index, chunk in enumerate(self.request.chunks) if chunk.loose]
        return self._assign_greedily(free, mask, ranker, assignments, loose_indexes)

    def _assign_by_backtracking(self, free: Ints, mask: Mask, ranker: NodeRanker) -> list[ChunkAssignment] | None:
        """Try the distributions of each chunk, starting with the chunk that has the least surplus capacity."""
        chunks = self.request.chunks
        if sum(chunk.count for chunk in chunks) > _MAX_BACKTRACKING_TASKS or any(
            free[index].sum(where=mask & (free[index] > 0)) < total for index, total in _sum_amounts(chunks).items()
        ):
            return None
        step_budget = iter(range(_MAX_BACKTRACKING_STEPS))  # Shared by all levels of the recursion.

        def assign_remaining(
            indexes: list[int], free: Ints, scattered_units: list[int]
        ) -> list[ChunkAssignment] | None:
            if not indexes:
                return []
            index, *other_indexes = indexes
            chunk, capacities = chunks[index], self._count_tasks_by_unit(free, mask, chunks[index]).copy()
            if is_scattered := self._is_scattered and not chunk.loose:
                capacities[scattered_units] = 0
            units = self._rank_units(capacities, mask, _MAX_BACKTRACKING_TASKS, ranker)
            distributions = iterate_distributions(units.tolist(), capacities[units].tolist(), chunk.count)
            for counts, _ in zip(distributions, step_budget, strict=False):
                added = [
                    entry for unit, count in counts for entry in self._assign_to_unit(index, unit, count, free, mask)
                ]
                used_units = scattered_units + [unit for unit, _ in counts if is_scattered]
                rest = assign_remaining(other_indexes, _subtract_assignments(free.copy(), added), used_units)
                if rest is not None:
                    return added + rest
            return None

        surpluses = [self._count_tasks_by_unit(free, mask, chunk).sum() - chunk.count for chunk in chunks]
        assignments = assign_remaining(sorted(range(len(chunks)), key=lambda index: surpluses[index]), free, [])
        return None if assignments is None else sorted(assignments, key=attrgetter("chunk_index"))

    def _assign_to_unit(self, chunk_index: int, unit: int, count: int, free: Ints, mask: Mask) -> list[ChunkAssignment]:
        """Assign `count` tasks to `unit`. On a host, only the tasks that fit on no single vnode are split."""
        chunk = self.request.chunks[chunk_index]
        if not self.units_are_hosts:
            return [ChunkAssignment(chunk_index, unit, count, chunk.amounts)]
        nodes = _restrict_mask(mask & (self.node_table.host_ids == unit), chunk.node_mask).nonzero()[0].tolist()
        free_by_node = {node: np.maximum(free[:, node], 0).tolist() for node in nodes}
        assignments = []
        for node, node_free in free_by_node.items():
            if node_task_count := min([count, *(node_free[index] // amount for index, amount in chunk.amounts)]):
                assignments.append(ChunkAssignment(chunk_index, node, node_task_count, chunk.amounts))
                count -= node_task_count
                for index, amount in chunk.amounts:
                    node_free[index] -= node_task_count * amount
        for _ in range(count):
            assignments += _split_task(chunk_index, chunk.amounts, free_by_node)
        return assignments

    # Conversion

    def build_claim(self, assignments: list[ChunkAssignment]) -> ResourceClaim:
        """Return the amounts and the job slots that `assignments` take on each node."""
        slots, resource_count = self.request.slot_requirement, len(self.node_table.capacity)
        amounts_by_node: dict[int, list[int]] = {}
        for _, node, count, amounts, _ in assignments:
            if node not in amounts_by_node:
                amounts_by_node[node] = [0] * resource_count
                amounts_by_node[node][JOB_SLOTS_INDEX] = slots.consumed[node]
            for resource_index, amount in amounts:
                amounts_by_node[node][resource_index] += count * amount
        if slots.exclusive_host_mask is not None:
            for node in [node for node in amounts_by_node if slots.exclusive_host_mask[node]]:
                for host_node in self.node_table.cluster.get_host_nodes(node):
                    amounts_by_node.setdefault(host_node, [0] * resource_count)[JOB_SLOTS_INDEX] = ALL_JOB_SLOTS
        return ResourceClaim(np.array(list(amounts_by_node)), np.array(list(amounts_by_node.values())).T)

    def build_allocation(self, assignments: list[ChunkAssignment], request: ResourceRequest) -> Allocation:
        """Return `assignments` with node and resource names. `request` is the uncompiled request."""
        cluster, allocation = self.node_table.cluster, []
        for chunk_index, node, count, amounts, continues_task in assignments:
            named_amounts = request.chunks[chunk_index].amounts
            if amounts is not self.request.chunks[chunk_index].amounts:  # A part of a split task.
                named_amounts = tuple(sorted((cluster.resources[index], amount) for index, amount in amounts))
            allocation.append(TaskAllocation(cluster.node_names[node], named_amounts, count, continues_task))
        return tuple(allocation)


def _restrict_mask(mask: Mask, allowed: Mask | None) -> Mask:
    return mask if allowed is None else mask & allowed


def _sum_amounts(chunks: tuple[CompiledChunk, ...]) -> Counter[int]:
    """Return, by resource index, the total of all tasks of `chunks`."""
    totals: Counter[int] = Counter()
    for chunk in chunks:
        for resource_index, amount in chunk.amounts:
            totals[resource_index] += chunk.count * amount
    return totals


def _subtract_assignments(free: Ints, assignments: list[ChunkAssignment]) -> Ints:
    """Subtract `assignments` from `free`, in place, and return it."""
    for _, node, count, amounts, _ in assignments:
        for resource_index, amount in amounts:
            free[resource_index, node] -= count * amount
    return free


def _split_task(
    chunk_index: int, amounts: IndexedAmounts, free_by_node: dict[int, list[int]]
) -> Iterator[ChunkAssignment]:
    """Yield the parts of one task of `amounts` on the vnodes of `free_by_node`, from which they are subtracted."""
    missing, continues_task = dict(amounts), False
    for node, free in free_by_node.items():
        part = tuple((index, min(amount, free[index])) for index, amount in missing.items() if amount and free[index])
        for index, amount in part:
            free[index] -= amount
            missing[index] -= amount
        if part:
            yield ChunkAssignment(chunk_index, node, 1, part, continues_task)
            continues_task = True
