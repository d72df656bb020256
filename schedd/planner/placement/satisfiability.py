"""Whether a job is satisfiable, which means that it fits on the idle cluster, and what it lacks if not."""

from bisect import bisect_left
from functools import lru_cache
from typing import override

import numpy as np

from schedd.model.cluster import CORES_INDEX, MEMORY_INDEX
from schedd.model.columnar.job_columns import InternTables, JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES, SIZE_RESOURCES, Arrangement, ResourceRequest
from schedd.model.units import MAX_AMOUNT, format_size
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.placement.equivalence import get_equivalence_classes
from schedd.planner.placement.request import CompiledRequest, compile_request
from schedd.planner.resources.node_table import NodeTable, get_node_table
from schedd.policy.context import SchedulingContext
from schedd.policy.effective import NodeConstraints
from schedd.policy.eligibility.check import EligibilityCheck
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder

_NOT_COMPUTED = -2
_UNSATISFIABLE = -1
_MAX_LISTED_NAMES = 8


class SatisfiabilityCheck(EligibilityCheck):
    """Blocks jobs that do not fit even if every node is up and idle."""

    @override
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        cache, classes = _get_cache(context, None), get_equivalence_classes(context)
        mask = cache.find_unsatisfiable(classes, context.columns[JobColumn.TASK_MEMORY])
        if np.count_nonzero(mask):
            reasons.assign_by_group(mask, classes, cache.get_reason)


def find_unsatisfiable_rows(context: SchedulingContext, node_mask: Mask) -> Mask:
    """Return the jobs of `context` that do not fit on the nodes in `node_mask`, even if those are idle."""
    classes, task_memory = get_equivalence_classes(context), context.columns[JobColumn.TASK_MEMORY]
    return _get_cache(context, node_mask.tobytes()).find_unsatisfiable(classes, task_memory)


def find_scarce_resource(allocator: NodeAllocator, free: Ints, mask: Mask | None) -> str:
    """Return the one resource whose shortage in `free` stops `allocator`'s job, or else cores."""
    indexes = {index for chunk in allocator.request.chunks for index, _ in chunk.amounts} - {CORES_INDEX}
    for index in sorted(indexes):
        replenished = free.copy()
        replenished[index] = allocator.node_table.capacity[index]
        if allocator.can_fit(replenished, mask):
            return allocator.node_table.cluster.resources[index]
    return CORES


def find_max_task_memory(node_table: NodeTable, request: CompiledRequest, free: Ints, mask: Mask | None) -> int:
    """Return the most memory per task with which `request` fits in `free`, or -1 if it never fits."""
    if not NodeAllocator(node_table, request).can_fit(free, mask):
        return _UNSATISFIABLE
    if len(request.chunks) > 1:
        return 0

    def is_too_large(memory: int) -> bool:
        return not NodeAllocator(node_table, request.add_task_memory(memory)).can_fit(free, mask)

    free_memory = free[MEMORY_INDEX].clip(0).tolist()
    if request.chunks[0].count == 1 or request.arrangement is not Arrangement.FREE:
        # With one task per node, the answer is usually the free memory of some node.
        amounts = sorted(set(free_memory))
        estimate: int = [0, *amounts][bisect_left(amounts, True, key=is_too_large)]
        if is_too_large(estimate + 1):
            return estimate
    return bisect_left(range(1, min(sum(free_memory), MAX_AMOUNT) + 1), True, key=is_too_large)


class SatisfiabilityCache:
    """By equivalence class, the most memory per task with which a job fits on a set of idle nodes."""

    def __init__(
        self,
        node_table: NodeTable,
        interners: InternTables,
        constraints: tuple[NodeConstraints, ...],
        mask_bytes: bytes | None,
    ) -> None:
        self._node_table, self._interners, self._constraints = node_table, interners, constraints
        self._mask = None if mask_bytes is None else np.frombuffer(mask_bytes, np.bool_)
        self._max_memory = np.zeros(0, np.int64)
        self._reasons: dict[int, PendingReason] = {}

    def find_unsatisfiable(self, classes: Ints, task_memory: Ints) -> Mask:
        """Return which jobs do not fit, given their equivalence `classes` and `task_memory`."""
        max_memory = self._max_memory
        if (new_count := len(self._interners.shapes.values) * len(self._constraints) - len(max_memory)) > 0:
            max_memory = self._max_memory = np.append(max_memory, np.full(new_count, _NOT_COMPUTED))
        mask: Mask = task_memory > max_memory[classes]
        if np.count_nonzero(mask):
            for class_id in set(classes[max_memory[classes] == _NOT_COMPUTED].tolist()):
                max_memory[class_id] = self._compute_max_memory(*self._decode_class(class_id))
            mask = task_memory > max_memory[classes]
        return mask

    def get_reason(self, class_id: int) -> PendingReason:
        """Return the reason of the unsatisfiable jobs of equivalence class `class_id`."""
        if class_id not in self._reasons:
            request, constraints = self._decode_class(class_id)
            message = _describe_shortage(self._node_table, request, constraints, self._max_memory.item(class_id))
            self._reasons[class_id] = PendingReason(ReasonCode.UNSATISFIABLE, message)
        return self._reasons[class_id]

    def _decode_class(self, class_id: int) -> tuple[ResourceRequest, NodeConstraints]:
        shape_id, constraint_id = divmod(class_id, len(self._constraints))
        return self._interners.shapes.values[shape_id], self._constraints[constraint_id]

    def _compute_max_memory(self, request: ResourceRequest, constraints: NodeConstraints) -> int:
        table = self._node_table
        if _is_forbidden_multi_part(table, request):
            return _UNSATISFIABLE
        return find_max_task_memory(table, compile_request(table, request, constraints), table.capacity, self._mask)


_get_shared_cache = lru_cache(maxsize=8)(SatisfiabilityCache)


def _get_cache(context: SchedulingContext, mask_bytes: bytes | None) -> SatisfiabilityCache:
    node_table = get_node_table(context.config, context.snapshot.cluster)
    return _get_shared_cache(node_table, context.snapshot.interners, tuple(context.policies.constraints), mask_bytes)


def _is_forbidden_multi_part(node_table: NodeTable, request: ResourceRequest) -> bool:
    return not node_table.config.placement.multi_part and request.is_multi_part


def _describe_shortage(
    table: NodeTable, request: ResourceRequest, constraints: NodeConstraints, max_memory: int
) -> str:
    """Return what the nodes of `table` lack for `request`, which fits with `max_memory` per task or never."""
    cluster = table.cluster
    if max_memory != _UNSATISFIABLE:
        if not table.capacity[MEMORY_INDEX].any():
            return "no node reports its memory"
        rounded = max_memory >> 20 << 20 or max_memory
        return f"the nodes that it may use have memory for at most {format_size(rounded)} a task"
    if _is_forbidden_multi_part(table, request):
        return "this site does not allow requests of several unlike parts"
    if excluded := sorted(request.excluded_hosts):
        request = request._replace(excluded_hosts=frozenset())
        if NodeAllocator(table, compile_request(table, request, constraints)).can_fit(table.capacity, None):
            names = ", ".join(excluded[:_MAX_LISTED_NAMES]) + ", ..." * (len(excluded) > _MAX_LISTED_NAMES)
            return f"it does not fit without the excluded hosts {names}"
    compiled = compile_request(table, request, constraints)
    for chunk, compiled_chunk in zip(request.chunks, compiled.chunks, strict=True):
        for host in (chunk.host, *sorted(request.hosts)):
            if host is not None and not cluster.find_nodes(host):
                return f"there is no host {host}"
        for feature in sorted(chunk.features | constraints.features):
            if not table.get_feature_mask([feature]).any():
                return f"no node has the property {feature}"
        mask = table.all_nodes if compiled_chunk.node_mask is None else compiled_chunk.node_mask
        if not mask.any():
            return "no node that its queue may use matches its hosts and properties"
        for name, amount in chunk.amounts:
            max_amount = int(np.bincount(table.host_ids, table.capacity[cluster.resource_indexes[name]] * mask).max())
            if amount > max_amount:
                format_amount = format_size if name in SIZE_RESOURCES else str
                return (
                    f"it needs {format_amount(amount)} {name} on one host, "
                    f"and the most on any that it may use is {format_amount(max_amount)}"
                )
    if not compiled.placement_sets:
        return "no partition or node set is open to it"
    scope = " within one partition or node set" if len(compiled.placement_sets) > 1 else ""
    tasks = "task" if request.task_count == 1 else f"{request.task_count} tasks"
    return f"the nodes that it may use cannot hold its {tasks}{scope}"
