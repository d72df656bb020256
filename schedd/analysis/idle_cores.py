"""Idle cores by cause. The history records them at every iteration, so everything works on whole columns."""

from collections.abc import Collection, Iterator
from enum import StrEnum
from functools import lru_cache

import numpy as np

from schedd.analysis.node_rejections import find_suitable_nodes
from schedd.model.cluster import CORES_INDEX, JOB_SLOTS_INDEX, MEMORY_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.plan import Plan
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.model.requests import CORES, ResourceRequest, Sharing, get_amount, sum_by_node
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import ResourceView
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.placement.equivalence import get_equivalence_classes
from schedd.planner.placement.request import compile_request
from schedd.planner.resources.node_table import NodeTable
from schedd.policy.effective import NodeConstraints

_MAX_GROUP_COUNT = 16
_NO_TASK = 1 << 62


class IdleCause(StrEnum):
    NO_DEMAND = "no_demand"
    """No pending job could use the cores."""
    DRAINING = "draining"
    RESERVED = "reserved"
    MEMORY = "memory"
    LIMITS = "limits"
    SCATTERED = "scattered"
    """Too few are free together for any pending job."""
    UNSHARED = "unshared"
    """Their node is closed by an exclusive job, by its load or by its settings."""
    DOWN = "down"
    PAUSED = "paused"
    """The plan would use them, but is not sent."""


@lru_cache(maxsize=4096)
def _find_feasible_nodes(
    node_table: NodeTable, shape: ResourceRequest, constraints: NodeConstraints
) -> tuple[bytes, int]:
    """Return the mask of the nodes that could take a task of `shape`, and the cores of its smallest task."""
    allocator = NodeAllocator(node_table, compile_request(node_table, shape, constraints))
    mask = find_suitable_nodes(allocator) & allocator.find_feasible_nodes(node_table.capacity, None)
    return mask.tobytes(), min((get_amount(chunk.amounts, CORES) for chunk in shape.chunks), default=0)


class FeasibleNodeGroups:
    """The jobs at `rows`, grouped by the nodes that they may use. The smallest groups are merged."""

    def __init__(self, resources: ResourceView, rows: Ints) -> None:
        classes = get_equivalence_classes(resources.context)[rows]
        shapes, constraints = resources.context.snapshot.interners.shapes.values, resources.context.policies.constraints
        counts = np.bincount(classes)
        class_ids = counts.nonzero()[0]
        group_ids: dict[bytes, int] = {}
        group_by_class, cores_by_class = np.zeros_like(counts), np.zeros_like(counts)
        for class_id in class_ids[(-counts[class_ids]).argsort()].tolist():
            shape_id, constraint_id = divmod(class_id, len(constraints))
            mask, cores_by_class[class_id] = _find_feasible_nodes(
                resources.node_table, shapes[shape_id], constraints[constraint_id]
            )
            group_by_class[class_id] = group_ids.setdefault(mask, len(group_ids))
        self._masks = [np.frombuffer(mask, np.bool_) for mask in group_ids]
        if len(self._masks) > _MAX_GROUP_COUNT:
            self._masks[_MAX_GROUP_COUNT:] = [np.any(self._masks[_MAX_GROUP_COUNT:], axis=0)]
        self._group_ids, self._task_cores = (
            np.minimum(group_by_class, _MAX_GROUP_COUNT)[classes],
            cores_by_class[classes],
        )

    def __iter__(self) -> Iterator[tuple[Mask, Ints, Ints]]:
        """Yield each group's node mask, its indexes into `rows`, and the cores per task of those jobs."""
        for group_id, mask in enumerate(self._masks):
            indexes = (self._group_ids == group_id).nonzero()[0]
            yield mask, indexes, self._task_cores[indexes]


def _classify_nodes(resources: ResourceView, rows: Ints) -> tuple[Mask, Mask, Mask]:
    """Return the nodes that jobs at `rows` may use; those with free cores for a task; those with its memory too."""
    free, task_memory = resources.unreserved_amounts, resources.context.columns[JobColumn.TASK_MEMORY][rows]
    free_cores = free[CORES_INDEX].clip(0)
    max_cores = int(free_cores.max(initial=0))
    is_suitable, min_memory = ~resources.node_table.all_nodes, np.full(resources.node_table.node_count, _NO_TASK)
    for mask, indexes, task_cores in FeasibleNodeGroups(resources, rows):
        memory_by_cores = np.full(max_cores + 2, _NO_TASK)
        np.minimum.at(memory_by_cores, np.minimum(task_cores, max_cores + 1), task_memory[indexes])
        min_memory = np.where(
            mask, np.minimum(min_memory, np.minimum.accumulate(memory_by_cores)[free_cores]), min_memory
        )
        is_suitable |= mask
    return is_suitable, min_memory < _NO_TASK, min_memory <= free[MEMORY_INDEX].clip(0)


def count_idle_cores(plan: Plan, sending: bool = True) -> dict[IdleCause, int]:
    """Return the idle cores of `plan` by cause. If `sending`, the cores of its starts are not idle."""
    cluster, counts, diagnostics = plan.snapshot.cluster, dict.fromkeys(IdleCause, 0), get_diagnostics(plan)
    idle = (cluster.capacity[CORES_INDEX] - plan.snapshot.allocated[CORES_INDEX]).clip(0)
    total_before_starts = int(idle.sum())
    for start in plan.starts:
        for node, cores in sum_by_node(start.allocation).items():
            idle[cluster.node_indexes[node]] -= cores
    idle = idle.clip(0)
    counts[IdleCause.PAUSED] = 0 if sending else total_before_starts - int(idle.sum())
    if not idle.any():
        return counts
    reasons, reason_ids = plan.pending_reasons

    def attribute_cores(cause: IdleCause, max_cores: Ints) -> None:
        cores = np.minimum(idle, max_cores)
        idle[:] -= cores
        counts[cause] += int(cores.sum())

    def find_rows(codes: Collection[ReasonCode]) -> Ints:
        return np.array([reason is not None and reason.code in codes for reason in reasons])[reason_ids].nonzero()[0]

    with diagnostics.inspect_resources() as resources:
        if resources.usable_nodes is not None:
            attribute_cores(IdleCause.DOWN, idle * ~resources.usable_nodes)
        free = resources.unreserved_amounts
        has_job_slot = free[JOB_SLOTS_INDEX] >= resources.node_table.get_slot_requirement(Sharing.SHARED).required
        attribute_cores(IdleCause.UNSHARED, (idle - free[CORES_INDEX].clip(0) * has_job_slot).clip(0))
        if plan.reservations:
            used_reasons = [reasons[reason_id] for reason_id in np.bincount(reason_ids).nonzero()[0].tolist()]
            names = {reason.subject for reason in used_reasons if reason and reason.code is ReasonCode.RESERVATION}
            attribute_cores(IdleCause.RESERVED, _count_reserved_cores(resources, names))

        is_suitable, has_cores, has_memory = _classify_nodes(
            resources, find_rows(ELIGIBLE_CODES - {ReasonCode.AWAITS_RESERVATION})
        )
        attribute_cores(IdleCause.MEMORY, idle * (has_cores & ~has_memory))
        draining = idle * is_suitable * diagnostics.has_head_of_line_job
        allocations = [entry.allocation for entry in plan.job_reservations]
        for allocation in allocations + [entry.allocation for entry in diagnostics.preemption_reservations.values()]:
            for node, cores in sum_by_node(allocation).items():
                draining[cluster.node_indexes[node]] += cores
        attribute_cores(IdleCause.DRAINING, draining)
        if len(limited_rows := find_rows({ReasonCode.LIMIT})):
            usable, requested = (
                idle * _classify_nodes(resources, limited_rows)[2],
                resources.context.cores[limited_rows].sum(),
            )
            attribute_cores(IdleCause.LIMITS, (requested - usable.cumsum() + usable).clip(0, usable))
    attribute_cores(IdleCause.SCATTERED, idle * is_suitable)
    attribute_cores(IdleCause.NO_DEMAND, idle)
    return counts


def _count_reserved_cores(resources: ResourceView, names: set[str]) -> Ints:
    """Return, by node, the cores of the reservations that are active or in `names`."""
    index, cores = resources.reservation_index, np.zeros(resources.node_table.node_count, np.int64)
    for reservation, (exclusive, partial) in zip(index.reservations, index.reserved_nodes, strict=True):
        if reservation.name in names or any(start <= resources.now < end for start, end in reservation.intervals):
            cores[exclusive] = resources.node_table.capacity[CORES_INDEX, exclusive]
            cores[list(partial)] += np.array([amounts[CORES_INDEX] for amounts in partial.values()], np.int64)
    return cores
