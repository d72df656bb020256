"""For each node, the first cause that keeps a job off it."""

from collections.abc import Iterator, Sequence

import numpy as np

from schedd.model.cluster import CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.table import Mask
from schedd.model.nodes import NodeState
from schedd.model.plan import Plan
from schedd.model.snapshot import CLOSED
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import NodeGroup, NodeRejection, ResourceView
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.resources.values import AvailableResources, Candidate


def group_nodes_by_rejection(plan: Plan, resources: ResourceView, candidate: Candidate) -> list[NodeGroup]:
    """Return every node once, under the first rejection that applies to a task of `candidate`."""
    remaining = resources.node_table.all_nodes.copy()
    masks: dict[tuple[NodeRejection, str], Mask] = {}
    for rejection, subject, nodes in _iterate_rejections(plan, resources, candidate):
        if (mask := nodes & remaining).any():
            masks[rejection, subject] = mask | masks.get((rejection, subject), False)
            remaining &= ~mask
    return [NodeGroup(*key, mask) for key, mask in masks.items()]


def find_suitable_nodes(allocator: NodeAllocator) -> Mask:
    """Return the nodes that the properties, hosts, queue and partitions of `allocator`'s job allow."""
    all_nodes, request = allocator.node_table.all_nodes, allocator.request

    def unite_masks(masks: Sequence[Mask | None]) -> Mask:
        return np.any([~all_nodes, *(all_nodes if mask is None else mask for mask in masks)], axis=0)

    return unite_masks([chunk.node_mask for chunk in request.chunks]) & unite_masks(request.placement_sets)


def _iterate_rejections(plan: Plan, resources: ResourceView, candidate: Candidate) -> Iterator[NodeGroup]:
    """Yield groups of nodes in order of precedence. A node can be in several."""
    table, snapshot, idle = resources.node_table, plan.snapshot, resources.idle
    yield NodeGroup(NodeRejection.UNSUITABLE, "", ~find_suitable_nodes(candidate.allocator))
    available = AvailableResources(table.capacity.copy(), None)
    yield NodeGroup(NodeRejection.TOO_SMALL, "", candidate.find_rejected_nodes(available))
    if (usable_nodes := resources.get_usable_nodes(candidate.row)) is not None:
        is_closed = snapshot.node_columns.availability == CLOSED
        offline = (node for node in is_closed.nonzero()[0].tolist() if snapshot.nodes[node].state is NodeState.OFFLINE)
        yield NodeGroup(NodeRejection.OFFLINE, "", table.build_mask(offline))
        yield NodeGroup(NodeRejection.DOWN, "", is_closed)
        yield NodeGroup(NodeRejection.AVOIDED, "", ~usable_nodes)

    # One resource after another is lowered from the node's capacity to its free amount.
    for index in sorted(
        {CORES_INDEX, *(index for chunk in candidate.allocator.request.chunks for index, _ in chunk.amounts)}
    ):
        available.free[index] = idle.free[index]
        yield NodeGroup(
            NodeRejection.INSUFFICIENT, table.cluster.resources[index], candidate.find_rejected_nodes(available)
        )
    available.free[JOB_SLOTS_INDEX] = idle.free[JOB_SLOTS_INDEX]
    yield NodeGroup(
        NodeRejection.UNSHARED, "", candidate.find_rejected_nodes(available) | candidate.find_rejected_nodes(idle)
    )

    for node_filter in resources.node_filters:
        yield from node_filter.explain_rejection(resources, candidate)

    diagnostics = get_diagnostics(plan)
    if (
        reserved := candidate.find_rejected_nodes(diagnostics.get_available_resources(candidate, may_override=True))
    ).any():
        claims = [(entry.start_time, entry.job.id, entry.allocation) for entry in plan.job_reservations]
        claims += [
            (plan.now, diagnostics.context.jobs[row].id, entry.allocation)
            for row, entry in diagnostics.preemption_reservations.items()
        ]
        for start_time, job_id, allocation in sorted(claims, key=lambda claim: claim[0]):
            if job_id != candidate.job.id and start_time < plan.now + candidate.walltime:
                mask = table.build_mask(table.cluster.node_indexes[task.node] for task in allocation)
                yield NodeGroup(NodeRejection.JOB_RESERVATION, job_id, reserved & mask)
        yield NodeGroup(NodeRejection.JOB_RESERVATION, "", reserved)
    yield NodeGroup(NodeRejection.NONE, "", table.all_nodes)
