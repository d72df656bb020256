"""What is busy when a plan begins, and until when."""

from collections.abc import Iterator

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import AllocationColumn
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.nodes import NodeMetrics
from schedd.model.requests import MEMORY, SWAP
from schedd.model.snapshot import CLOSED, OPEN, Snapshot
from schedd.model.state import SchedulerState
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner.resources.events import Events, create_events
from schedd.planner.resources.node_table import NodeTable
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.policy.policy_table import PolicyTable

_MIN_OVERRUN_SECONDS = 60
_UNTRACKED_USAGE_SECONDS = 600
"""Usage that no job accounts for is expected to last this long."""
_NO_METRICS = NodeMetrics()
_UNKNOWN_FREE_AMOUNT = 1 << 62


def get_expected_end_times(snapshot: Snapshot, policies: PolicyTable, now: int) -> Ints:
    """Return the end of each row of `snapshot.allocations`. A job that has overrun is given as long again."""
    allocations = snapshot.allocations
    end_times: Ints = allocations.columns[AllocationColumn.END_TIME]
    if policies.has_default_walltimes:
        end_times = end_times.copy()
        for row in np.flatnonzero(end_times >= UNLIMITED_WALLTIME).tolist():
            job, policy_id = allocations.items[row], allocations.columns.item(AllocationColumn.CREDENTIALS, row)
            if (walltime := policies.entries[policy_id].get_walltime(job)) != job.walltime:
                end_times[row] = (job.start_time or now) + walltime
    if len(end_times) and end_times.min() <= now:
        return np.where(end_times > now, end_times, now + np.maximum(now - end_times, _MIN_OVERRUN_SECONDS))
    return end_times


def get_allocated_amounts(snapshot: Snapshot, policies: PolicyTable) -> Ints:
    """Return the amounts of each row of `snapshot.allocations`, with all job slots for a `whole_nodes` job."""
    columns = snapshot.allocations.columns
    amounts = columns[AllocationColumn.AMOUNTS :]
    if "whole_nodes" in policies.flags:
        is_exclusive = policies.get_flag_mask("whole_nodes")[columns[AllocationColumn.CREDENTIALS]]
        amounts = amounts.copy()
        amounts[JOB_SLOTS_INDEX, is_exclusive & (amounts[JOB_SLOTS_INDEX] > 0)] = ALL_JOB_SLOTS
    return amounts


def find_usable_nodes(snapshot: Snapshot, state: SchedulerState, now: int) -> Mask | None:
    """Return the nodes that are not down, offline or backing off at `now`; None means all."""
    mask, node_indexes = snapshot.node_columns.availability != CLOSED, snapshot.cluster.node_indexes
    for name, backoff in state.node_backoffs.items():
        if backoff.end_time > now and name in node_indexes:
            mask[node_indexes[name]] = False
    return None if np.count_nonzero(mask) == len(mask) else mask


def get_node_loads(snapshot: Snapshot) -> Floats:
    metrics = snapshot.node_metrics
    return np.array([metrics.get(name, _NO_METRICS).load for name in snapshot.cluster.node_names], np.float64)


def build_profile(snapshot: Snapshot, node_table: NodeTable, policies: PolicyTable, now: int) -> AvailabilityProfile:
    """Return the capacity of `node_table` less what the jobs or the nodes of `snapshot` report as busy."""
    amounts, nodes = get_allocated_amounts(snapshot, policies), snapshot.allocations.columns[AllocationColumn.NODE]
    allocated = snapshot.allocated
    if "whole_nodes" in policies.flags:
        allocated = allocated.copy()
        allocated[JOB_SLOTS_INDEX] = np.bincount(nodes, amounts[JOB_SLOTS_INDEX], node_table.node_count)

    def get_releases() -> Iterator[Events]:
        yield create_events(nodes, get_expected_end_times(snapshot, policies, now), amounts)

    profile, columns = AvailabilityProfile(node_table.capacity - allocated, now, get_releases), snapshot.node_columns
    if (
        node_table.needs_node_metrics
        or np.count_nonzero(columns.reported_usage > allocated)
        or np.count_nonzero(columns.availability != OPEN)
    ):
        usage = _compute_untracked_usage(snapshot, node_table, allocated, profile.free)
        if len(busy_nodes := np.flatnonzero(usage.any(axis=0))):
            profile.add_claim(ResourceClaim(busy_nodes, usage[:, busy_nodes]), now, now + _UNTRACKED_USAGE_SECONDS)
    return profile


def _compute_untracked_usage(snapshot: Snapshot, node_table: NodeTable, allocated: Ints, free: Ints) -> Ints:
    """Return what the node list or the node metrics show as busy beyond `allocated`, which leaves `free`."""
    usage: Ints = np.maximum(snapshot.node_columns.reported_usage - allocated, 0)
    has_free_cores, is_busy = free[CORES_INDEX] > 0, snapshot.node_columns.availability != OPEN
    if node_table.needs_node_metrics:
        settings, cluster, nodes = node_table.config.placement, node_table.cluster, has_free_cores.nonzero()[0]
        metrics = [snapshot.node_metrics.get(cluster.node_names[node], _NO_METRICS) for node in nodes.tolist()]
        loads = np.array([entry.load for entry in metrics], np.float64)
        is_busy[nodes] |= loads >= node_table.max_load[nodes]
        measured_free: dict[int, Ints] = {}
        if settings.free_cores == "both":
            loaded_cores = np.rint(loads.clip(0, 1e9)).astype(np.int64)
            measured_free[CORES_INDEX] = node_table.capacity[CORES_INDEX, nodes] - loaded_cores
        for resource, field in ((MEMORY, "free_memory"), (SWAP, "free_swap")):
            if getattr(settings, field) == "both" and resource in cluster.resource_indexes:
                values = (getattr(entry, field) for entry in metrics)
                amounts = [_UNKNOWN_FREE_AMOUNT if value is None else value for value in values]
                measured_free[cluster.resource_indexes[resource]] = np.array(amounts, np.int64)
        for index, measured in measured_free.items():
            usage[index, nodes] = np.maximum(usage[index, nodes], free[index, nodes] - np.maximum(measured, 0))
    usage[JOB_SLOTS_INDEX, is_busy & has_free_cores] = ALL_JOB_SLOTS
    return usage
