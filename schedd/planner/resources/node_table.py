"""The nodes with the config applied: capacities, features, partitions and sharing rules, as arrays by node index."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from math import inf

import numpy as np

from schedd.config.credentials import DEFAULT
from schedd.config.nodes import NodeSettings
from schedd.config.settings import Config
from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, Cluster
from schedd.model.columnar.job_columns import resolve_sharing
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.requests import GPUS, Sharing
from schedd.policy.effective import NodeConstraints
from schedd.policy.reservations import get_node_settings

NO_LIMIT = 1 << 40


class SlotRequirement:
    """The job slots for a job with one kind of sharing. An idle node has ALL_JOB_SLOTS; an exclusive job takes all."""

    def __init__(self, node_table: NodeTable, requested_sharing: Sharing) -> None:
        modes = [resolve_sharing(node.sharing, requested_sharing) for node in node_table.cluster.nodes]
        is_exclusive = np.array([mode in (Sharing.WHOLE_NODE, Sharing.WHOLE_HOST) for mode in modes], np.bool_)
        max_jobs = node_table.build_setting_column(
            lambda node: 1 if node.access == "single_job" else node.max_jobs, ALL_JOB_SLOTS
        )
        self.required: Ints = np.maximum(ALL_JOB_SLOTS + 1 - max_jobs, is_exclusive * ALL_JOB_SLOTS)
        """By node, the slots that must be free. That many are free only while it has fewer than `max_jobs` jobs."""
        self.consumed: list[int] = np.where(is_exclusive, ALL_JOB_SLOTS, 1).tolist()
        mask = np.array([mode is Sharing.WHOLE_HOST for mode in modes], np.bool_)
        self.exclusive_host_mask: Mask | None = mask if node_table.has_multi_vnode_hosts and mask.any() else None
        """The nodes on which the job also takes the other vnodes of the host."""


class NodeTable:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self.config, self.cluster = config, cluster
        self.settings = get_node_settings(config, cluster)
        self.node_count = len(cluster.nodes)
        self.all_nodes: Mask = np.ones(self.node_count, np.bool_)
        self.capacity = cluster.capacity.copy()
        """By resource and node."""
        for index, settings in enumerate(self.settings):
            for name, amount in (settings.resources or {}).items():
                if name in cluster.resource_indexes:
                    self.capacity[cluster.resource_indexes[name], index] = amount
        max_cores = self.build_setting_column(lambda node: node.max_cores, NO_LIMIT)
        self.capacity[CORES_INDEX] = np.minimum(self.capacity[CORES_INDEX], max_cores)

        self.has_multi_vnode_hosts = len(cluster.hosts) < self.node_count
        self.host_ids = np.zeros(self.node_count, np.int64)
        for host_id, nodes in enumerate(cluster.hosts.values()):
            self.host_ids[nodes] = host_id

        gpu_index = cluster.resource_indexes.get(GPUS)
        self.gpu_index = gpu_index if gpu_index is not None and self.capacity[gpu_index].any() else None
        cores_per_gpu = self.build_setting_column(lambda node: node.cores_per_idle_gpu, 0)
        self.cores_per_idle_gpu = cores_per_gpu if self.gpu_index is not None and cores_per_gpu.any() else None
        self.single_user = self.build_setting_column(lambda node: node.access == "single_user", 0).astype(np.bool_)
        self.max_user_jobs = self.build_setting_column(lambda node: node.max_user_jobs, NO_LIMIT)
        self.max_user_cores = self.build_setting_column(lambda node: node.max_user_cores, NO_LIMIT)
        has_user_limit = np.minimum(self.max_user_jobs, self.max_user_cores) < NO_LIMIT
        self.has_user_rules = bool((self.single_user | has_user_limit).any())
        self.needs_node_metrics = config.needs_node_metrics
        self._slot_requirements: dict[Sharing, SlotRequirement] = {}
        self._constraint_masks: dict[NodeConstraints, Mask] = {}

    def build_setting_column(self, get_value: Callable[[NodeSettings], int | None], default: int) -> Ints:
        """Return `get_value` of each node's settings, with `default` for None."""
        return np.array([default if (value := get_value(node)) is None else value for node in self.settings], np.int64)

    def get_slot_requirement(self, sharing: Sharing) -> SlotRequirement:
        if sharing not in self._slot_requirements:
            self._slot_requirements[sharing] = SlotRequirement(self, sharing)
        return self._slot_requirements[sharing]

    def build_mask(self, nodes: Iterable[int]) -> Mask:
        mask = np.zeros(self.node_count, np.bool_)
        mask[list(nodes)] = True
        return mask

    @cached_property
    def nodes_by_feature(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for index, (node, settings) in enumerate(zip(self.cluster.nodes, self.settings, strict=True)):
            for feature in node.features.union(settings.features or ()):
                nodes[feature].append(index)
        return dict(sorted(nodes.items()))

    def get_feature_mask(self, features: Iterable[str]) -> Mask:
        """Return the nodes that have all `features`. As in TORQUE, a node's name counts as a feature."""
        mask = self.all_nodes
        for feature in features:
            mask = mask & self.build_mask(self.nodes_by_feature.get(feature) or self.cluster.find_nodes(feature))
        return mask

    def get_host_mask(self, hosts: Iterable[str]) -> Mask:
        return self.build_mask(node for host in hosts for node in self.cluster.find_nodes(host))

    @cached_property
    def partitions(self) -> dict[str, Mask]:
        names = [settings.partition or DEFAULT for settings in self.settings]
        return {name: np.array(names) == name for name in dict.fromkeys(names)}

    def list_partitions(self, constraints: NodeConstraints) -> list[str]:
        """Return the partitions that `constraints` allow, in the order in which they are tried."""
        names = sorted(self.partitions, key=lambda name: name != constraints.first_partition)
        return [name for name in names if constraints.partitions is None or name in constraints.partitions]

    def get_constraint_mask(self, constraints: NodeConstraints) -> Mask:
        """Return the nodes that the features, host lists and queue binding of `constraints` allow."""
        if constraints not in self._constraint_masks:
            mask = self.get_feature_mask(constraints.features)
            for hosts in constraints.host_lists:
                mask = mask & self.get_host_mask(hosts)
            if self.cluster.bound_queues:
                mask = mask & np.array([node.queue == constraints.bound_queue for node in self.cluster.nodes])
            self._constraint_masks[constraints] = mask
        return self._constraint_masks[constraints]

    @cached_property
    def max_load(self) -> Floats:
        return np.array([settings.max_load or inf for settings in self.settings])

    @cached_property
    def speed(self) -> Floats:
        return np.array([settings.speed or 1.0 for settings in self.settings])

    @cached_property
    def priority(self) -> Floats:
        pairs = zip(self.cluster.nodes, self.settings, strict=True)
        return np.array(
            [node.priority if entry.priority is None else entry.priority for node, entry in pairs], np.float64
        )

    @cached_property
    def formula(self) -> dict[str, Floats]:
        """By term of the `formula` setting, its weight on each node."""
        weights: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(self.node_count))
        for index, settings in enumerate(self.settings):
            for term, weight in (settings.formula or {"priority": 1.0}).items():
                weights[term][index] = weight
        return dict(weights)


@lru_cache(maxsize=4)
def get_node_table(config: Config, cluster: Cluster) -> NodeTable:
    return NodeTable(config, cluster)
