"""The inputs of one plan, and the columns that are derived from them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schedd.config.settings import Config
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints
from schedd.model.jobs import Job
from schedd.model.snapshot import Snapshot
from schedd.model.state import JobOverride, SchedulerState
from schedd.policy.effective import EffectivePolicy
from schedd.policy.eligibility.limit_usage import LimitUsage
from schedd.policy.fairshare import FairshareUsage
from schedd.policy.job_sizes import JobSizeColumns
from schedd.policy.policy_table import PolicyTable, get_policy_table
from schedd.policy.wait_times import WaitTimes


class PlanInputs(NamedTuple):
    """The arguments of `create_plan`. Equal inputs give equal plans."""

    snapshot: Snapshot
    config: Config
    state: SchedulerState
    now: int


class SchedulingContext(NamedTuple):
    """Read-only. Every array has one element for each row of `snapshot.pending`."""

    snapshot: Snapshot
    config: Config
    state: SchedulerState
    now: int
    jobs: Sequence[Job]
    columns: Ints
    policies: PolicyTable
    policy_ids: Ints
    """The index of each job's policy in `policies.entries`."""
    cores: Ints
    walltime: Ints
    """With the default walltime applied."""
    sizes: JobSizeColumns
    fairshare_usage: FairshareUsage
    limit_usage: LimitUsage
    """The usage of the active jobs. A pass adds its starts to a copy."""
    wait_times: WaitTimes
    overrides: Mapping[int, JobOverride]
    special_rows: Sequence[int]
    """The rows of arrays and of immediate jobs."""

    def get_policy(self, row: int) -> EffectivePolicy:
        """Return the effective policy of the job at `row`."""
        return self.policies.entries[self.policy_ids.item(row)]

    @property
    def wait_seconds(self) -> Ints:
        return np.maximum(self.now - self.wait_times.start_times, 0)


def build_context(snapshot: Snapshot, config: Config, state: SchedulerState, now: int) -> SchedulingContext:
    """Derive the columns of the pending jobs in `snapshot` under `config` and `state` at time `now`."""
    columns, policies = snapshot.pending.columns, get_policy_table(snapshot, config)
    walltime = policies.get_walltimes(columns)
    sizes = JobSizeColumns(snapshot, snapshot.pending, walltime)
    fairshare_usage = FairshareUsage(config.fairshare, state, now)
    return SchedulingContext(
        snapshot,
        config,
        state,
        now,
        jobs=snapshot.pending.items,
        columns=columns,
        policies=policies,
        policy_ids=columns[JobColumn.CREDENTIALS],
        cores=columns[JobColumn.CORES],
        walltime=walltime,
        sizes=sizes,
        fairshare_usage=fairshare_usage,
        limit_usage=LimitUsage(snapshot, policies, sizes, fairshare_usage, now),
        wait_times=WaitTimes.unpack_state(snapshot, state.wait_times, now),
        overrides={
            row: override
            for job_id, override in state.job_overrides.items()
            if (row := snapshot.find_pending_row(job_id)) is not None
        },
        special_rows=columns[JobColumn.SPECIAL].nonzero()[0].tolist(),
    )
