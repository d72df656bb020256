"""Facts that Maui's commands show and that no single iteration contains. They are kept only in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.table import Ints
from schedd.model.plan import StartAction
from schedd.model.snapshot import Snapshot


@dataclass(frozen=True, slots=True, eq=False)
class RecentActivity:
    backfilled_job_ids: frozenset[str] = frozenset()
    node_names: list[str] = field(default_factory=list)
    node_states: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    state_change_times: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each node, the time at which it was first seen in its present state."""

    def apply_iteration(self, snapshot: Snapshot, starts: Sequence[StartAction], now: int) -> RecentActivity:
        job_ids = self.backfilled_job_ids
        if new_ids := [start.job.id for start in starts if start.backfilled]:
            if len(job_ids) > 2 * (len(snapshot.active) + len(snapshot.finished)):
                job_ids = frozenset(job_id for job_id in job_ids if job_id in snapshot.jobs)
            job_ids = job_ids.union(new_ids)
        change_times = self.get_state_change_times(snapshot, now)
        return RecentActivity(job_ids, snapshot.cluster.node_names, _encode_node_states(snapshot), change_times)

    def get_state_change_times(self, snapshot: Snapshot, now: int) -> Ints:
        """Return `state_change_times` for the nodes of `snapshot`, with `now` for a new node or a changed state."""
        names, states = snapshot.cluster.node_names, _encode_node_states(snapshot)
        if names == self.node_names:
            return np.where(states == self.node_states, self.state_change_times, now)
        old_keys = zip(self.node_names, self.node_states.tolist(), strict=True)
        old_times = dict(zip(old_keys, self.state_change_times.tolist(), strict=True))
        return np.array([old_times.get(key, now) for key in zip(names, states.tolist(), strict=True)], np.int64)


def _encode_node_states(snapshot: Snapshot) -> Ints:
    """Return an integer for each node that combines its availability with whether it is idle, running or full."""
    allocated, capacity = snapshot.allocated[CORES_INDEX], snapshot.cluster.capacity[CORES_INDEX]
    states: Ints = snapshot.node_columns.availability * 3 + (allocated > 0) + (allocated >= capacity)
    return states
