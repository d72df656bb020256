"""Verifies that an allocation has the tasks, nodes and arrangement that a request specifies."""

from collections import Counter
from collections.abc import Iterator

from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.requests import Allocation, Amounts, Arrangement, Chunk, ResourceRequest, TaskAllocation, make_amounts
from schedd.policy.reservations import get_node_settings


def _group_tasks(allocation: Allocation) -> list[list[TaskAllocation]]:
    """Return a list for each run of equal tasks. It has several parts only for one task that spans vnodes."""
    groups: list[list[TaskAllocation]] = []
    for part in allocation:
        if part.continues_task and groups:
            groups[-1].append(part)
        else:
            groups.append([part])
    return groups


def _get_task_amounts(parts: list[TaskAllocation]) -> Amounts | None:
    """Return the amounts of each task of the group `parts`, or None if its counts are invalid."""
    if len(parts) == 1:
        return parts[0].amounts if parts[0].count > 0 else None
    if any(part.count != 1 for part in parts):
        return None
    return make_amounts(**sum((Counter(dict(part.amounts)) for part in parts), Counter()))


class AllocationValidator:
    def __init__(self, cluster: Cluster, config: Config) -> None:
        self._cluster, self._pack_nodes = cluster, config.placement.pack_nodes
        self._node_settings = get_node_settings(config, cluster)

    def find_errors(self, request: ResourceRequest, allocation: Allocation) -> Iterator[str]:
        """Yield a message for each way in which `allocation` differs from `request`."""
        if unknown_nodes := [task.node for task in allocation if task.node not in self._cluster.node_indexes]:
            yield f"node {unknown_nodes[0]} does not exist"
            return
        groups, scattered_nodes = _group_tasks(allocation)[::-1], []
        for chunk in request.chunks:
            missing_count = chunk.count
            while missing_count > 0 and groups:
                parts = groups.pop()
                missing_count -= parts[0].count
                yield from self._find_task_errors(chunk, parts)
                if not chunk.loose:
                    scattered_nodes += [parts[0].node] * min(parts[0].count, 2)  # Two are enough to show a repeat.
            if missing_count:
                yield f"wrong task count: {chunk.count - missing_count} for a chunk of {chunk.count}"
        if groups:
            yield f"wrong task count: more than the requested {request.task_count}"
        yield from self._find_arrangement_errors(request.arrangement, allocation, scattered_nodes)
        for host in sorted(request.excluded_hosts):
            if any(self._matches_host(task.node, host) for task in allocation):
                yield f"the allocation uses the excluded host {host}"
        if request.hosts or request.group_by or request.node_sets:
            yield from self._find_node_set_errors(request, {task.node for task in allocation})

    def _get_host(self, node: str) -> str:
        return self._cluster.nodes[self._cluster.node_indexes[node]].host or node

    def _get_features(self, node: str) -> frozenset[str]:
        index = self._cluster.node_indexes[node]
        return self._cluster.nodes[index].features.union(self._node_settings[index].features or ())

    def _matches_host(self, node: str, name: str) -> bool:
        return self._cluster.node_indexes[node] in self._cluster.find_nodes(name)

    def _has_feature(self, node: str, feature: str) -> bool:
        """As in TORQUE, a node's name counts as a feature."""
        return feature in self._get_features(node) or self._matches_host(node, feature)

    def _find_task_errors(self, chunk: Chunk, parts: list[TaskAllocation]) -> Iterator[str]:
        if _get_task_amounts(parts) != chunk.amounts:
            yield f"a task on {parts[0].node} does not have the requested amounts"
        if len(parts) > 1 and len({self._get_host(part.node) for part in parts}) > 1:
            yield f"a task on {parts[0].node} spans hosts"
        for part in parts:
            for feature in chunk.features:
                if not self._has_feature(part.node, feature):
                    yield f"{part.node} lacks the requested property {feature}"
            if chunk.host is not None and not self._matches_host(part.node, chunk.host):
                yield f"{part.node} is not the requested host {chunk.host}"

    def _find_arrangement_errors(
        self, arrangement: Arrangement, allocation: Allocation, scattered_nodes: list[str]
    ) -> Iterator[str]:
        if len(scattered_nodes) < 2 and len(allocation) < 2:
            return
        if arrangement is Arrangement.PACK and len({self._get_host(task.node) for task in allocation}) > 1:
            yield "a packed job spans hosts"
        if arrangement is Arrangement.SCATTER or (arrangement is Arrangement.NODES and not self._pack_nodes):
            scattered_nodes = list(map(self._get_host, scattered_nodes))
        elif arrangement is not Arrangement.VSCATTER:
            return
        for name, count in Counter(scattered_nodes).items():
            if count > 1:
                yield f"scattered tasks share {name}"

    def _find_node_set_errors(self, request: ResourceRequest, nodes: set[str]) -> Iterator[str]:
        allowed_indexes = {index for host in request.hosts for index in self._cluster.find_nodes(host)}
        for node in sorted(nodes) if request.hosts else ():
            if self._cluster.node_indexes[node] not in allowed_indexes:
                yield f"{node} is not among the requested hosts"
        if request.group_by:
            common_features = frozenset.intersection(*map(self._get_features, nodes))
            if not any(name.startswith(f"{request.group_by}=") for name in common_features):
                yield f"the nodes have no common value of {request.group_by}"
        elif request.node_sets and not any(
            all(self._has_feature(node, name) for node in nodes) for name in request.node_sets
        ):
            yield f"the nodes are not within one of the node sets {', '.join(request.node_sets)}"
