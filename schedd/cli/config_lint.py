"""Checks of a configuration against the nodes and queues of a cluster."""

import time
from collections.abc import Iterator

from schedd.config.credentials import DEFAULT
from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.jobs import JobCredentials
from schedd.model.requests import CORES, get_amount
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.planner.resources.node_table import NodeTable
from schedd.policy.effective import resolve_policy
from schedd.policy.reservations import list_reservations


def lint_config(config: Config, cluster: Cluster) -> Iterator[str]:
    node_table = NodeTable(config, cluster)
    yield from _find_unknown_names(config, cluster, set(node_table.nodes_by_feature), set(node_table.partitions))
    yield from _check_reservations(config, cluster)
    for name, queue in cluster.queues.items():
        constraints = resolve_policy(JobCredentials("", queue=name), config, cluster).constraints
        # A user's or group's list may add partitions, so only a queue's list that restricts them counts.
        queue_settings = config.queues.get(name)
        allowed_partitions = (
            queue_settings.partitions if queue_settings and queue_settings.partitions_combine != "add" else None
        )
        node_mask = node_table.get_constraint_mask(constraints)
        if not queue.routing and not any(
            (node_mask & partition_mask).any()
            for partition, partition_mask in node_table.partitions.items()
            if allowed_partitions is None or partition in allowed_partitions
        ):
            requirements = {
                "features": constraints.features,
                "hosts": frozenset().union(*constraints.host_lists),
                "partitions": allowed_partitions,
            }
            description = "; ".join(
                f"{label} {', '.join(sorted(names))}" for label, names in requirements.items() if names
            )
            yield f"no node can serve the queue {name}" + (f", which needs {description}" if description else "")


def _find_unknown_names(config: Config, cluster: Cluster, features: set[str], partitions: set[str]) -> Iterator[str]:
    for name in sorted(config.nodes.keys() - {DEFAULT}):
        if not cluster.find_nodes(name):
            yield f"the server has no node {name}"
    for name in sorted(config.queues.keys() - {*cluster.queues, DEFAULT}):
        yield f"the server has no queue {name}"
    for name in sorted(set(config.placement.node_sets) - features):
        yield f"no node has the feature {name}, which names a node set"
    tables = (config.users, config.groups, config.accounts, config.queues, config.qos)
    configured_partitions = {
        name
        for settings in (config.system, *(entry for table in tables for entry in table.values()))
        for name in (*(settings.partitions or ()), settings.default_partition)
        if name
    }
    for name in sorted(configured_partitions - partitions):
        yield f"no node is in the partition {name}"


def _check_reservations(config: Config, cluster: Cluster) -> Iterator[str]:
    for reservation in list_reservations(Snapshot.create_empty(cluster), config, SchedulerState(), int(time.time())):
        name, nodes = reservation.name, reservation.nodes
        settings = config.reservations[name]
        core_count = sum(get_amount(amounts, CORES) for _, amounts in nodes)
        task_count = core_count // settings.task_cores if settings.task_cores else len(nodes)
        if not nodes:
            yield f"the reservation {name} matches no node"
        elif settings.tasks and task_count < settings.tasks and (settings.task_cores or not settings.task_memory_mb):
            yield f"the reservation {name} gets only {task_count} of its {settings.tasks} tasks"
