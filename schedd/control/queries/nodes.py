"""The nodes and checknode queries."""

from collections import Counter

import numpy as np

from schedd.control.errors import NotFoundError
from schedd.control.queries.reservations import iterate_job_reservation_rows, iterate_occurrence_rows
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.model.cluster import ALL_JOB_SLOTS, JOB_SLOTS
from schedd.model.jobs import shorten_job_id
from schedd.model.nodes import Node, NodeState
from schedd.model.requests import CORES, GPUS, MEMORY, SWAP, get_amount


class ChecknodeParameters(Parameters):
    node: Name


def _get_state_label(node: Node, used: dict[str, int]) -> str:
    if node.error_message or node.state is NodeState.DOWN:
        return "Down"
    if node.state is NodeState.OFFLINE:
        return "Drained"
    is_full = used[CORES] >= get_amount(node.capacity, CORES) or used[JOB_SLOTS] >= ALL_JOB_SLOTS
    return "Busy" if node.state is NodeState.BUSY or is_full else "Running" if used[CORES] else "Idle"


def _list_used_amounts(cache: QueryCache) -> list[dict[str, int]]:
    """Return each node's used resources: the maximum of what the job list and the node list report."""
    snapshot = cache.snapshot
    columns = np.maximum(snapshot.allocated, snapshot.node_columns.reported_usage).T.tolist()
    return [dict(zip(snapshot.cluster.resources, column, strict=True)) for column in columns]


def build_node_rows(cache: QueryCache) -> list[Json]:
    """Return the fields of each node that every caller may see."""
    snapshot, backoffs, now = cache.snapshot, cache.state.node_backoffs, cache.plan.now
    job_ids_by_node: list[list[str]] = [[] for _ in snapshot.nodes]
    for node_index, _, job_id in snapshot.allocations.keys:
        job_ids_by_node[node_index].append(shorten_job_id(job_id))
    rows = []
    for node, settings, used, job_ids in zip(
        snapshot.nodes, cache.node_settings, cache.get_or_compute(_list_used_amounts), job_ids_by_node, strict=True
    ):
        row: Json = {"name": node.name, "state": _get_state_label(node, used)}
        for resource in (CORES, MEMORY, GPUS):
            row[resource], row[f"used_{resource}"] = get_amount(node.capacity, resource), used.get(resource, 0)
        row["features"] = sorted(node.features.union(settings.features or ()))
        row["jobs"] = job_ids
        row["avoided"] = node.name in backoffs and backoffs[node.name].end_time > now
        rows.append(row)
    return rows


def _count_reservations(cache: QueryCache) -> Counter[str]:
    counts = Counter(name for reservation in cache.plan.reservations for name, _ in reservation.nodes)
    for job_reservation in cache.plan.job_reservations:
        counts.update({task.node for task in job_reservation.allocation})
    return counts


def build_node_details(context: QueryContext, node_indexes: list[int]) -> list[Json]:
    """Return the fields that a viewer may see of each of `node_indexes`."""
    cache = context.cache
    snapshot, rows = cache.snapshot, cache.get_or_compute(build_node_rows)
    change_times = context.recent_activity.get_state_change_times(snapshot, context.now)
    queue_names = [name for name, queue in snapshot.queues.items() if not queue.routing]

    def build_details(index: int) -> Json:
        node, settings, row = snapshot.nodes[index], cache.node_settings[index], rows[index]
        metrics, utilized = snapshot.node_metrics.get(node.name), {}
        if metrics:
            utilized[CORES] = min(round(metrics.load), row["cores"])
            for resource, free in ((MEMORY, metrics.free_memory), (SWAP, metrics.free_swap)):
                if free is not None:
                    utilized[resource] = max(get_amount(node.capacity, resource) - free, 0)
        backoff = cache.state.node_backoffs[node.name] if row["avoided"] else None
        used = cache.get_or_compute(_list_used_amounts)[index]
        return row | {
            "since": change_times.item(index),
            "host": node.host or node.name,
            "partition": cache.get_partition(node.name),
            "queues": [node.queue] if node.queue else queue_names,
            "configured": dict(node.capacity) | (settings.resources or {}),
            "dedicated": {name: amount for name, amount in used.items() if amount and name != JOB_SLOTS},
            "utilized": utilized,
            "load": metrics.load if metrics else None,
            "speed": settings.speed or 1.0,
            "reservation_count": len(row["jobs"]) + cache.get_or_compute(_count_reservations)[node.name],
            "note": node.note,
            "problem": node.error_message,
            "avoidance": backoff and {"until": backoff.end_time, "why": backoff.message},
        }

    return [build_details(index) for index in node_indexes]


def get_node_index(cache: QueryCache, name: str) -> int:
    """Return the index of the node with the full or unambiguous short `name`, or raise NotFoundError."""
    cluster = cache.snapshot.cluster
    if name in cluster.node_indexes:
        return cluster.node_indexes[name]
    short_name = name.partition(".")[0]
    indexes = cluster.hosts.get(name) or [
        index
        for index, other in enumerate(cluster.node_names)
        if other == short_name or other.partition(".")[0] == name
    ]
    if len(indexes) != 1:
        choices = ", ".join(cluster.node_names[index] for index in indexes[:10])
        raise NotFoundError(f"'{name}' could be {choices}" if indexes else f"cannot locate node '{name}'")
    return indexes[0]


@register_query("nodes", Role.ANYONE)
def list_nodes(context: QueryContext, parameters: Parameters) -> Json:
    """List the state and usage of every node."""
    return {"nodes": context.cache.get_or_compute(build_node_rows)}


def _group_reservations_by_node(cache: QueryCache) -> dict[str, list[tuple[Json, Json]]]:
    """Return for each node name the showres rows that include it, each with its entry for that node."""
    rows = [row for _, row in iterate_job_reservation_rows(cache, with_nodes=True)]
    for reservation in cache.plan.reservations:
        rows += iterate_occurrence_rows(cache, reservation, 2, with_nodes=True)
    rows_by_node: dict[str, list[tuple[Json, Json]]] = {}
    for row in rows:
        for entry in row["nodes"]:
            rows_by_node.setdefault(entry["node"], []).append((row, entry))
    return rows_by_node


@register_query("checknode", Role.VIEWER)
def checknode(context: QueryContext, parameters: ChecknodeParameters) -> Json:
    """Show one node, with its jobs and reservations."""
    (node,) = build_node_details(context, [get_node_index(context.cache, parameters.node)])
    rows = context.cache.get_or_compute(_group_reservations_by_node).get(node["name"], ())
    return {"node": node, "reservations": [row | {"nodes": [entry]} for row, entry in rows]}
