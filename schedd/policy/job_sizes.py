"""The sizes of jobs, by each measure that a limit, a priority factor or fairshare can name."""

import numpy as np

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints, Table
from schedd.model.jobs import Job
from schedd.model.requests import CORES, DISK, MEMORY, REQUESTED_WALLTIME, SWAP
from schedd.model.snapshot import Snapshot
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.policy_table import PolicyTable

_COLUMNS_BY_MEASURE = {CORES: JobColumn.CORES, MEMORY: JobColumn.MEMORY, "nodes": JobColumn.NODES}


class JobSizeColumns(dict[str, Floats]):
    """By measure, the size of each row of `table`. A column is computed at first use."""

    def __init__(self, snapshot: Snapshot, table: Table[Job], remaining_seconds: Ints) -> None:
        self._snapshot, self._columns, self._remaining_seconds = snapshot, table.columns, remaining_seconds

    @classmethod
    def measure_active_jobs(cls, snapshot: Snapshot, policies: PolicyTable, now: int) -> JobSizeColumns:
        """Return the sizes of `snapshot.active`, counting only the walltime that remains at `now`."""
        columns = snapshot.active.columns
        start_times = np.where(columns[JobColumn.START_TIME], columns[JobColumn.START_TIME], now)
        return cls(snapshot, snapshot.active, np.maximum(start_times + policies.get_walltimes(columns) - now, 0))

    def __missing__(self, measure: str) -> Floats:
        column = self[measure] = np.asarray(self._compute_column(measure), np.float64)
        return column

    def _compute_column(self, measure: str) -> Floats | Ints:
        if measure in _COLUMNS_BY_MEASURE:
            return self._columns[_COLUMNS_BY_MEASURE[measure]]
        if measure == "jobs":
            return np.ones(len(self._remaining_seconds))
        if measure == "walltime":
            return self._remaining_seconds
        if measure == REQUESTED_WALLTIME:
            walltime = self._columns[JobColumn.WALLTIME]
            return np.where(walltime < UNLIMITED_WALLTIME, walltime, 0)
        if measure in ("core_seconds", "usage", "usage_percent"):
            return self[CORES] * self._remaining_seconds
        if measure == "core_equivalents":
            totals = self._snapshot.cluster.totals
            equivalents = [
                self[name] * totals[CORES] / totals[name] for name in (MEMORY, SWAP, DISK) if totals.get(name)
            ]
            return np.maximum.reduce([self[CORES], *equivalents])
        return self._snapshot.interners.get_shape_totals(measure)[self._columns[JobColumn.SHAPE]]
