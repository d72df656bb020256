"""The columns of a snapshot's tables, the interning of their values, and the conversion of jobs to rows."""

import re
import threading
from collections.abc import Hashable, Iterator
from functools import lru_cache
from operator import add
from typing import Any, Final, NamedTuple
from zlib import crc32

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX, Cluster
from schedd.model.columnar.table import Floats, Key, Row, Table
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES, MEMORY, Arrangement, Chunk, ResourceRequest, Sharing, get_amount
from schedd.model.units import UNLIMITED_WALLTIME


class JobColumn:
    """Column indexes of the pending, active and finished job tables."""

    SERIAL: Final = 0
    """An integer derived from the job id, equal in every snapshot."""
    CREDENTIALS: Final = 1
    SHAPE: Final = 2
    TASK_MEMORY: Final = 3
    """The memory per task, which the shape omits."""
    CORES: Final = 4
    MEMORY: Final = 5
    NODES: Final = 6
    WALLTIME: Final = 7
    ELIGIBLE_TIME: Final = 8
    BLOCK_REASON: Final = 9
    """The id in `InternTables.block_reasons` of the job's first server block reason; 0 if it has none."""
    NOT_BEFORE: Final = 10
    START_TIME: Final = 11
    END_TIME: Final = 12
    SPECIAL: Final = 13
    """Non-zero for jobs that need individual handling: SUSPENDED, EXITING, or 1 for immediate jobs and arrays."""
    COMMENT: Final = 14
    """The `hash` of the job's comment."""
    COLUMN_COUNT: Final = 15

    SUSPENDED: Final = 2
    EXITING: Final = 3


class AllocationColumn:
    """Column indexes of the allocation table, which has one row per active job and node."""

    NODE: Final = 0
    END_TIME: Final = 1
    CREDENTIALS: Final = 2
    AMOUNTS: Final = 3
    """The first of the amount columns, one for each of `Cluster.resources`."""


class Interner[Value: Hashable]:
    """Maps values to consecutive integer ids. It is append-only, so snapshots on different threads can share it."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._ids: dict[Value, int] = {}
        self._lock = threading.Lock()

    def intern_value(self, value: Value) -> int:
        value_id = self._ids.get(value)
        if value_id is None:
            with self._lock:
                if value not in self._ids:
                    self.values.append(value)
                value_id = self._ids.setdefault(value, len(self.values) - 1)
        return value_id

    def copy_values(self) -> Interner[Value]:
        """Return an independent interner with the same ids."""
        copy = Interner[Value]()
        with self._lock:
            copy.values, copy._ids = self.values.copy(), self._ids.copy()
        return copy


class InternTables:
    """The credentials, shapes and block reasons that the columns refer to by id."""

    def __init__(self) -> None:
        self.credentials: Interner[JobCredentials] = Interner()
        self.shapes: Interner[ResourceRequest] = Interner()
        self.block_reasons: Interner[PendingReason | None] = Interner()
        self.block_reasons.intern_value(None)
        self._totals: dict[str, Floats] = {}

    def get_shape_totals(self, resource: str) -> Floats:
        """Return the total requested amount of `resource` by shape id."""
        totals = self._totals.get(resource, np.zeros(0))
        if new_shapes := self.shapes.values[len(totals) :]:
            new_totals = [float(shape.get_limit_amount(resource)) for shape in new_shapes]
            totals = self._totals[resource] = np.append(totals, new_totals)
        return totals

    @property
    def has_reservation_shape(self) -> bool:
        return _find_special_shapes(self, len(self.shapes.values))[0]

    @property
    def has_same_user_shape(self) -> bool:
        return _find_special_shapes(self, len(self.shapes.values))[1]

    def copy_tables(self) -> InternTables:
        """Return independent tables that give the same ids to the values interned so far."""
        tables = InternTables()
        tables.credentials, tables.shapes = self.credentials.copy_values(), self.shapes.copy_values()
        tables.block_reasons, tables._totals = self.block_reasons.copy_values(), self._totals.copy()
        return tables

    def __len__(self) -> int:
        return len(self.credentials.values) + len(self.shapes.values) + len(self.block_reasons.values)


@lru_cache(maxsize=4)
def _find_special_shapes(interners: InternTables, shape_count: int) -> tuple[bool, bool]:
    """Return whether any of the first `shape_count` shapes requires a reservation, and whether any is SAME_USER."""
    shapes = interners.shapes.values[:shape_count]
    has_reservation = any(shape.reservation is not None for shape in shapes)
    return has_reservation, any(shape.sharing is Sharing.SAME_USER for shape in shapes)


class RequestSummary(NamedTuple):
    shape: ResourceRequest
    """The request without its memory, which is often the only difference between thousands of jobs."""
    task_memory: int
    cores: int
    memory: int
    nodes: int
    resources: frozenset[str]


def summarize_request(request: ResourceRequest) -> RequestSummary:
    """Return the shape and totals of `request`. Memory is split from the shape only if there is a single chunk."""
    if len(chunks := request.chunks) == 1:
        task_count, amounts = chunks[0].count, chunks[0].amounts
        for index, (name, amount) in enumerate(amounts):
            if name == MEMORY:
                chunk_fields = (task_count, amounts[:index] + amounts[index + 1 :], *chunks[0][2:])
                shape, cores, nodes, resources = _summarize_shape(((chunk_fields,), *request[1:]))
                return RequestSummary(shape, amount, cores, amount * task_count, nodes, resources)
    shape, cores, nodes, resources = _summarize_shape(request)
    return RequestSummary(shape, 0, cores, request.get_total(MEMORY), nodes, resources)


@lru_cache(maxsize=4096)
def _summarize_shape(fields: tuple[Any, ...]) -> tuple[ResourceRequest, int, int, frozenset[str]]:
    """Return the shape with `fields` and its totals. A plain tuple is a much cheaper cache key to construct."""
    shape = ResourceRequest(tuple(map(Chunk._make, fields[0])), *fields[1:])
    nodes = 1 if shape.arrangement in (Arrangement.FREE, Arrangement.PACK) else shape.task_count
    resources = frozenset(name for chunk in shape.chunks for name, _ in chunk.amounts)
    return shape, shape.get_total(CORES), nodes, resources


_MAX_MEMORY = 1 << 62
_SPECIAL_BY_STATE = {JobState.SUSPENDED: JobColumn.SUSPENDED, JobState.EXITING: JobColumn.EXITING}
_JOB_ID_PATTERN = re.compile(r"(\d{0,18})(?:[\[-](\d{1,18}))?", re.ASCII)


def get_arrival_key(job: Job) -> Key:
    """Return the sort key of `job` in the job tables: submit time, job number, subjob index and id."""
    number, index = _JOB_ID_PATTERN.match(job.id).groups()  # type: ignore[union-attr]
    return job.submit_time, int(number) if number else 0, int(index) if index else 0, job.id


def list_server_block_reasons(job: Job) -> Iterator[PendingReason]:
    """Yield each reason in the server's record of `job` for which it may not run."""
    if job.error_message:
        yield PendingReason(ReasonCode.UNSUPPORTED, job.error_message)
    if job.state is JobState.HELD or job.holds:
        # The server implements a dependency as a system hold.
        has_dependency = job.dependency and (not job.holds or "s" in job.holds)
        holds = job.holds.replace("s", "") if has_dependency else job.holds
        if holds or not has_dependency:
            yield PendingReason(ReasonCode.HELD, holds)
        if has_dependency:
            yield PendingReason(ReasonCode.DEPENDENCY, job.dependency)
    if job.state is JobState.WAITING:
        yield PendingReason(ReasonCode.START_TIME, value=job.not_before)


def build_job_row(job: Job, interners: InternTables) -> Row[Job]:
    key = get_arrival_key(job)
    shape, task_memory, cores, memory, nodes, _ = summarize_request(job.request)
    if job.allocation:
        cores = sum([task.count * get_amount(task.amounts, CORES) for task in job.allocation])
        nodes = len({task.node for task in job.allocation})
    # The index distinguishes subjobs of one array, and the checksum distinguishes jobs of different servers.
    checksum = crc32(job.id.rpartition("]")[2].encode("utf-8", "replace"))
    values = (
        (key[1] & 0x7FFFFFFF) << 32 | (checksum + key[2]) & 0xFFFFFFFF,
        interners.credentials.intern_value(job.credentials),
        interners.shapes.intern_value(shape),
        task_memory,
        cores,
        min(memory, _MAX_MEMORY),
        nodes,
        min(max(job.walltime, 1), UNLIMITED_WALLTIME),
        max(job.eligible_time, job.submit_time),
        interners.block_reasons.intern_value(next(list_server_block_reasons(job), None)),
        job.not_before,
        job.start_time,
        job.end_time,
        _SPECIAL_BY_STATE.get(job.state) or job.immediate or job.subjobs is not None,
        hash(job.comment),
    )
    return key, job, values


def find_missing_rows(other: Table[Job], table: Table[Job]) -> list[int]:
    """Return the rows of `table` whose jobs are not in `other`."""
    if table is other:
        return []
    serials, other_serials = table.columns[JobColumn.SERIAL], np.sort(other.columns[JobColumn.SERIAL], kind="stable")
    rows: list[int] = np.flatnonzero(
        np.append(other_serials, -1)[other_serials.searchsorted(serials)] != serials
    ).tolist()
    return rows


def build_allocation_rows(job: Job, cluster: Cluster, interners: InternTables) -> list[Row[Job]]:
    is_suspended = job.state is JobState.SUSPENDED
    vectors: dict[int, list[int]] = {}
    for task in job.allocation:
        index = cluster.node_indexes.get(task.node)
        if index is not None:
            vector = cluster.build_vector(task.amounts, task.count)
            if index in vectors:
                vector = list(map(add, vectors[index], vector, strict=True))
            vectors[index] = vector
    for index, vector in list(vectors.items()):
        if is_suspended:
            vector[CORES_INDEX] = 0
            continue
        sharing = resolve_sharing(cluster.nodes[index].sharing, job.request.sharing)
        vector[JOB_SLOTS_INDEX] = ALL_JOB_SLOTS if sharing is Sharing.WHOLE_NODE else vector[JOB_SLOTS_INDEX] or 1
        if sharing is Sharing.WHOLE_HOST:
            for sibling in cluster.get_host_nodes(index):
                vectors.setdefault(sibling, cluster.build_vector(()))[JOB_SLOTS_INDEX] = ALL_JOB_SLOTS
    # Without a start time, or while suspended, the job's end is unknown and is treated as unlimited.
    end_time = UNLIMITED_WALLTIME
    if job.start_time and not is_suspended:
        end_time = job.start_time + min(job.walltime, UNLIMITED_WALLTIME)
    credentials_id = interners.credentials.intern_value(job.credentials)
    return [
        ((index, end_time, job.id), job, (index, end_time, credentials_id, *vector))
        for index, vector in vectors.items()
    ]


def resolve_sharing(forced: Sharing | None, requested: Sharing) -> Sharing:
    """Return the effective sharing mode of a job with `requested` on a node that enforces `forced`."""
    if forced is None or (forced is Sharing.WHOLE_NODE and requested is Sharing.WHOLE_HOST):
        return requested
    return forced
