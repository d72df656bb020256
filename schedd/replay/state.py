"""The `[state]` table of a scenario: the scheduler state, wait times and an optional exact snapshot."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schedd.mock.scenario import ScenarioModel
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.jobs import Job
from schedd.model.nodes import Node, NodeMetrics
from schedd.model.snapshot import Snapshot
from schedd.model.state import WAIT_TIMES_DTYPE, PackedWaitTimes, SchedulerState
from schedd.model.stored_names import store_as
from schedd.recording.deltas import SnapshotHeader


@store_as("setting nodes jobs readings")
class SerializedSnapshot(NamedTuple):
    """A snapshot as plain values."""

    header: SnapshotHeader = SnapshotHeader()
    nodes: tuple[Node, ...] = ()
    jobs: tuple[Job, ...] = ()
    node_metrics: Mapping[str, NodeMetrics] = {}

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> SerializedSnapshot:
        jobs = (*snapshot.finished.items, *snapshot.active.items, *snapshot.pending.items)
        return cls(SnapshotHeader.from_snapshot(snapshot), tuple(snapshot.nodes), jobs, snapshot.node_metrics)

    def build_snapshot(self) -> Snapshot:
        return self.header.build_snapshot(self.jobs, self.nodes, self.node_metrics)


@store_as("since bypassed")
class JobWaitTime(NamedTuple):
    """One job's entry in `PackedWaitTimes`."""

    start_time: int
    bypass_count: int = 0


class ScenarioState(ScenarioModel):
    ledger: SchedulerState = SchedulerState()
    waits: dict[str, JobWaitTime] = {}
    snapshot: SerializedSnapshot | None = None

    def build_scheduler_state(self, snapshot: Snapshot) -> SchedulerState:
        return replace(self.ledger, wait_times=pack_wait_times(snapshot, self.waits))


def unpack_wait_times(snapshot: Snapshot, packed: PackedWaitTimes) -> dict[str, JobWaitTime]:
    """Return the entries of `packed` for the pending jobs of `snapshot`, by job id."""
    serials, start_times, bypass_counts = (np.frombuffer(array, WAIT_TIMES_DTYPE).tolist() for array in packed)
    wait_times = map(JobWaitTime, start_times, bypass_counts or [0] * len(serials), strict=True)
    by_serial = dict(zip(serials, wait_times, strict=True))
    return {job.id: by_serial[serial] for job, serial in _list_serials(snapshot) if serial in by_serial}


def pack_wait_times(snapshot: Snapshot, wait_times: Mapping[str, JobWaitTime]) -> PackedWaitTimes:
    rows = sorted((serial, *wait_times[job.id]) for job, serial in _list_serials(snapshot) if job.id in wait_times)
    return PackedWaitTimes(*(np.array(column, WAIT_TIMES_DTYPE).tobytes() for column in zip(*rows, strict=True)))


def _list_serials(snapshot: Snapshot) -> list[tuple[Job, int]]:
    return list(zip(snapshot.pending.items, snapshot.pending.columns[JobColumn.SERIAL].tolist(), strict=True))
