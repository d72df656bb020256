"""The rarely changing part of a snapshot: the nodes, the queues and their configuration."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.nodes import Node, Queue, RunLimit
from schedd.model.requests import CORES, MEMORY, Amounts

# The first resource indexes of every resource-by-node matrix.
CORES_INDEX, MEMORY_INDEX, JOB_SLOTS_INDEX = range(3)

JOB_SLOTS = " seats"
ALL_JOB_SLOTS = 1 << 30
"""The job slots of a node. A job takes one slot on each of its nodes, or all of them for exclusive use."""


NODE_CONFIG_FIELD_COUNT = Node._fields.index("state")
"""The number of leading `Node` fields that hold configuration rather than status."""


class Cluster:
    """Shared by successive snapshots, so derived values can be cached by its identity."""

    def __init__(
        self,
        nodes: Sequence[Node],
        queues: Iterable[Queue],
        limits: tuple[RunLimit, ...],
        requested_resources: Iterable[str],
    ) -> None:
        self.nodes = tuple([Node(*node[:NODE_CONFIG_FIELD_COUNT]) for node in nodes])  # type: ignore[arg-type]
        self.node_names = [node.name for node in nodes]
        self.node_indexes = {name: index for index, name in enumerate(self.node_names)}
        self.queues = {queue.name: queue for queue in queues}
        self.limits = limits
        node_resources = {name for node in nodes for name, _ in node.capacity}
        self.resources = (
            CORES,
            MEMORY,
            JOB_SLOTS,
            *sorted(node_resources.union(requested_resources) - {CORES, MEMORY}),
        )
        self.resource_indexes = {name: index for index, name in enumerate(self.resources)}
        self.capacity = self.build_matrix([node.capacity for node in nodes])
        self.capacity[JOB_SLOTS_INDEX] = ALL_JOB_SLOTS

    def build_vector(self, amounts: Amounts, count: int = 1) -> list[int]:
        """Return `amounts` times `count` in the order of `resources`, omitting resources not listed there."""
        vector = [0] * len(self.resources)
        for name, amount in amounts:
            if name in self.resource_indexes:
                vector[self.resource_indexes[name]] = amount * count
        return vector

    def build_matrix(self, amounts_by_node: Iterable[Amounts]) -> Ints:
        vectors = np.array([self.build_vector(amounts) for amounts in amounts_by_node], np.int64)
        return vectors.reshape(-1, len(self.resources)).T.copy()

    @cached_property
    def hosts(self) -> dict[str, list[int]]:
        """Node indexes by host name."""
        hosts: dict[str, list[int]] = {}
        for index, node in enumerate(self.nodes):
            hosts.setdefault(node.host or node.name, []).append(index)
        return hosts

    @cached_property
    def _nodes_by_short_name(self) -> dict[str, list[int]]:
        """Node indexes by lower-case host name without its domain. Ambiguous short names are omitted."""
        short_names = {host: host.partition(".")[0].lower() for host in self.hosts}
        host_counts = Counter(short_names.values())
        return {name: self.hosts[host] for host, name in short_names.items() if host_counts[name] == 1}

    def find_nodes(self, name: str) -> list[int]:
        """Return the node indexes for `name`: a node name, or a host name with or without its domain."""
        if name in self.hosts:
            return self.hosts[name]
        if name in self.node_indexes:
            return [self.node_indexes[name]]
        short_name, _, domain = name.lower().partition(".")
        if not (indexes := self._nodes_by_short_name.get(short_name)):
            return []
        node = self.nodes[indexes[0]]
        host_domain = (node.host or node.name).lower().partition(".")[2]
        return [] if domain and host_domain and domain != host_domain else indexes

    def get_host_nodes(self, index: int) -> list[int]:
        """Return the indexes of all nodes on the same host as the node at `index`."""
        node = self.nodes[index]
        return self.hosts[node.host or node.name]

    @cached_property
    def totals(self) -> dict[str, int]:
        return dict(zip(self.resources, map(sum, self.capacity.tolist()), strict=True))

    @cached_property
    def bound_queues(self) -> frozenset[str]:
        """The names of the queues that have dedicated nodes."""
        return frozenset(node.queue for node in self.nodes if node.queue)
