"""The server's status, as objects and as columns.

The daemon, the simulator and what-if queries all build snapshots with `Snapshot.apply_updates`, which returns a new
snapshot at a cost proportional to the changes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import is_not

import numpy as np

from schedd.model.cluster import JOB_SLOTS_INDEX, NODE_CONFIG_FIELD_COUNT, Cluster
from schedd.model.columnar.job_columns import (
    AllocationColumn,
    InternTables,
    JobColumn,
    build_allocation_rows,
    build_job_row,
    get_arrival_key,
    summarize_request,
)
from schedd.model.columnar.overlay import apply_overlay
from schedd.model.columnar.table import Ints, Key, Row, Table
from schedd.model.jobs import ACTIVE_STATES, PENDING_STATES, Job, JobState
from schedd.model.nodes import Node, NodeMetrics, NodeState, Queue, Server
from schedd.model.reservations import Reservation, ReservationRequest

CLOSED, RESERVABLE, OPEN = range(3)
_AVAILABILITY_BY_STATE = {
    NodeState.UP: OPEN,
    NodeState.BUSY: RESERVABLE,
    NodeState.OFFLINE: CLOSED,
    NodeState.DOWN: CLOSED,
}
_PENDING, _ACTIVE, _FINISHED = range(3)
_TABLE_INDEX_BY_STATE = (
    dict.fromkeys(PENDING_STATES, _PENDING) | dict.fromkeys(ACTIVE_STATES, _ACTIVE) | {JobState.DONE: _FINISHED}
)
_MAX_STALE_INTERNED_VALUES = 5000


@dataclass(frozen=True, slots=True, eq=False)
class NodeColumns:
    nodes: Sequence[Node]
    availability: Ints
    reported_usage: Ints
    """The resource-by-node matrix of usage according to the node status."""

    @classmethod
    def create_blank(cls, cluster: Cluster) -> NodeColumns:
        return cls(cluster.nodes, np.full(len(cluster.nodes), OPEN), np.zeros_like(cluster.capacity))

    def update_nodes(self, nodes: Sequence[Node], changed_indexes: list[int], cluster: Cluster) -> NodeColumns:
        if not changed_indexes:
            return self
        availability, usage = self.availability.copy(), self.reported_usage.copy()
        changed_nodes = [nodes[index] for index in changed_indexes]
        availability[changed_indexes] = [
            CLOSED if node.error_message else _AVAILABILITY_BY_STATE[node.state] for node in changed_nodes
        ]
        usage[:, changed_indexes] = cluster.build_matrix(node.used for node in changed_nodes)
        usage[JOB_SLOTS_INDEX, changed_indexes] = [bool(node.used) for node in changed_nodes]
        return NodeColumns(tuple(nodes), availability, usage)


@dataclass(slots=True, eq=False)
class Snapshot:
    """Start from `create_empty`. Never assign to a field: snapshots are shared between threads."""

    server: Server
    cluster: Cluster
    node_columns: NodeColumns
    interners: InternTables
    jobs: Mapping[str, Job]
    pending: Table[Job]
    """Sorted by arrival, like `active` and `finished`."""
    active: Table[Job]
    finished: Table[Job]
    allocations: Table[Job]
    """One row per active job and node, sorted by node and then by the job's end time."""
    allocated: Ints
    """The resource-by-node matrix of usage according to the job status."""
    node_metrics: Mapping[str, NodeMetrics] = field(default_factory=dict)
    reservations: tuple[Reservation, ...] = ()
    reservation_requests: tuple[ReservationRequest, ...] = ()
    jobs_version: object = field(default_factory=object)
    """An identity token for `jobs` that holds no reference to them."""
    jobs_delta: tuple[object, Iterable[str]] = (None, ())
    """The `jobs_version` of the previous snapshot, and the ids of all jobs that may differ from it."""

    @classmethod
    def create_empty(cls, cluster: Cluster | None = None) -> Snapshot:
        cluster = cluster or Cluster((), (), (), ())
        pending, active, finished = (Table[Job].create_empty(JobColumn.COLUMN_COUNT) for _ in range(3))
        allocations: Table[Job] = Table.create_empty(AllocationColumn.AMOUNTS + len(cluster.resources))
        nodes, allocated = NodeColumns.create_blank(cluster), np.zeros_like(cluster.capacity)
        return cls(Server(), cluster, nodes, InternTables(), {}, pending, active, finished, allocations, allocated)

    @property
    def nodes(self) -> Sequence[Node]:
        return self.node_columns.nodes

    @property
    def queues(self) -> Mapping[str, Queue]:
        return self.cluster.queues

    def find_pending_row(self, job_id: str) -> int | None:
        """Return the row of `job_id` in `pending`, or None if the job is not pending."""
        job = self.jobs.get(job_id)
        return self.pending.find_row(get_arrival_key(job)) if job and job.state in PENDING_STATES else None

    def get_allocation_rows(self, node_index: int) -> range:
        return range(self.allocations.find_row((node_index,)), self.allocations.find_row((node_index + 1,)))

    def apply_updates(
        self,
        *,
        jobs: Iterable[Job] = (),
        removed_ids: Iterable[str] = (),
        nodes: Sequence[Node] | None = None,
        queues: Iterable[Queue] | None = None,
        server: Server | None = None,
        node_metrics: Mapping[str, NodeMetrics] | None = None,
        reservations: tuple[Reservation, ...] | None = None,
        reservation_requests: tuple[ReservationRequest, ...] | None = None,
    ) -> Snapshot:
        """Return a snapshot with the new or changed `jobs` and without `removed_ids`.

        Each other argument, unless None, replaces the whole value. Nodes are compared by identity.
        """
        changes: dict[str, Job | None] = dict.fromkeys(removed_ids)
        changes.update({job.id: job for job in jobs})
        server = server or self.server
        base, cluster, columns = self, self.cluster, self.node_columns
        queues = cluster.queues.values() if queues is None else list(queues)

        changed_indexes: list[int] | None = []
        if nodes is None:
            nodes = columns.nodes
        else:
            changed_indexes = self._find_changed_nodes(nodes)
        requested = {
            name for job in changes.values() if job for chunk in job.request.chunks for name, _ in chunk.amounts
        }
        if reservation_requests is None:
            reservation_requests = self.reservation_requests
        if reservation_requests:
            requested.update(
                *(summarize_request(reservation.request).resources for reservation in reservation_requests)
            )
        if (
            changed_indexes is None
            or not requested <= cluster.resource_indexes.keys()
            or len(self.interners) > 4 * len(self.jobs) + _MAX_STALE_INTERNED_VALUES
        ):
            base, changes = self._prepare_rebuild(nodes, queues, server, requested, changes)
            cluster, columns, changed_indexes = base.cluster, base.node_columns, list(range(len(nodes)))
        elif server.limits != cluster.limits or list(queues) != list(cluster.queues.values()):
            cluster = Cluster(nodes, queues, server.limits, cluster.resources[JOB_SLOTS_INDEX + 1 :])

        return Snapshot(
            server,
            cluster,
            columns.update_nodes(nodes, changed_indexes, cluster),
            base.interners,
            *base._update_job_tables(changes),
            self.node_metrics if node_metrics is None else node_metrics,
            self.reservations if reservations is None else reservations,
            reservation_requests,
            object() if changes else self.jobs_version,
            (self.jobs_version, changes),
        )

    def _find_changed_nodes(self, nodes: Sequence[Node]) -> list[int] | None:
        """Return the indexes of the changed `nodes`, or None if the node list or a node's configuration changed."""
        if len(nodes) != len(self.nodes):
            return None
        indexes = list(compress(range(len(nodes)), map(is_not, nodes, self.nodes, strict=True)))
        for index in indexes:
            if nodes[index][:NODE_CONFIG_FIELD_COUNT] != self.cluster.nodes[index][:NODE_CONFIG_FIELD_COUNT]:
                return None
        return indexes

    def _prepare_rebuild(
        self,
        nodes: Sequence[Node],
        queues: Iterable[Queue],
        server: Server,
        requested: set[str],
        changes: dict[str, Job | None],
    ) -> tuple[Snapshot, dict[str, Job | None]]:
        """Return an empty snapshot and the changes that fill it, to reindex nodes, resources and interned values."""
        unchanged_jobs = (job for job in self.jobs.values() if job.id not in changes)
        requested = requested.union(*{summarize_request(job.request).resources for job in unchanged_jobs})
        return Snapshot.create_empty(Cluster(nodes, queues, server.limits, requested)), {**self.jobs, **changes}

    def _update_job_tables(
        self, changes: dict[str, Job | None]
    ) -> tuple[Mapping[str, Job], Table[Job], Table[Job], Table[Job], Table[Job], Ints]:
        if not changes:
            return self.jobs, self.pending, self.active, self.finished, self.allocations, self.allocated
        cluster, interners = self.cluster, self.interners
        removed: tuple[list[Key], ...] = ([], [], [])
        added: tuple[list[Row[Job]], ...] = ([], [], [])
        released: list[Row[Job]] = []
        acquired: list[Row[Job]] = []
        for job_id, job in changes.items():
            if (old_job := self.jobs.get(job_id)) is not None:
                removed[table_index := _TABLE_INDEX_BY_STATE[old_job.state]].append(get_arrival_key(old_job))
                if table_index == _ACTIVE:
                    released += build_allocation_rows(old_job, cluster, interners)
            if job is not None:
                added[table_index := _TABLE_INDEX_BY_STATE[job.state]].append(build_job_row(job, interners))
                if table_index == _ACTIVE:
                    acquired += build_allocation_rows(job, cluster, interners)

        allocated = self.allocated
        for rows, accumulate in ((released, np.subtract.at), (acquired, np.add.at)):
            if rows:
                values = np.array([row[2] for row in rows], np.int64)
                allocated = allocated.copy()
                accumulate(allocated.T, values[:, AllocationColumn.NODE], values[:, AllocationColumn.AMOUNTS :])
        return (
            apply_overlay(self.jobs, changes, len(self.jobs) + sum(map(len, added)) - sum(map(len, removed))),
            self.pending.update_rows(removed[_PENDING], added[_PENDING]),
            self.active.update_rows(removed[_ACTIVE], added[_ACTIVE]),
            self.finished.update_rows(removed[_FINISHED], added[_FINISHED]),
            self.allocations.update_rows([row[0] for row in released], acquired),
            allocated,
        )
