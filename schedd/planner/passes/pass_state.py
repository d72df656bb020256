"""Everything that one scheduling pass changes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.plan import Action, StartAction
from schedd.model.reservations import Reservation
from schedd.model.state import PersistentJobReservation
from schedd.planner.passes.job_reservations import JobReservationTable
from schedd.planner.passes.preemption import PreemptionPlanner
from schedd.planner.passes.urgency_reservations import UrgencyReservationTable
from schedd.planner.resources.node_table import NodeTable
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import AvailableResources, Candidate, Placement
from schedd.policy.effective import EffectivePolicy
from schedd.policy.eligibility.limit_checks import count_startable_subjobs
from schedd.policy.priority.urgency import UrgencyPriority
from schedd.policy.ranked_queue import RankedQueue
from schedd.policy.start_failures import find_demoted_rows


class HeadOfLine:
    """Under a strict order, the rows of the unschedulable jobs that no lower-ranked job may overtake."""

    def __init__(self, node_table: NodeTable) -> None:
        self._node_table = node_table
        self.row_by_queue: dict[str, int] = {}
        self.row_by_partition: dict[str, int] = {}

    @property
    def has_jobs(self) -> bool:
        return bool(self.row_by_queue or self.row_by_partition)

    def get_row(self, policy: EffectivePolicy) -> int | None:
        """Return the row of the job that jobs with `policy` may not overtake, if there is one."""
        if not self.row_by_partition:
            return self.row_by_queue.get(policy.job_credentials.queue)
        partitions = self._node_table.list_partitions(policy.constraints)
        return next((row for name, row in self.row_by_partition.items() if name in partitions), None)


class PassState:
    """A `row` indexes the pending jobs of the snapshot; a `queue_index` indexes `rows`."""

    def __init__(self, queue: RankedQueue, reservations: Sequence[Reservation]) -> None:
        self.queue, self.context = queue, queue.context
        self.limit_usage = self.context.limit_usage.copy_usage()
        self.resources = resources = ResourceState(self.context, reservations, self.limit_usage)
        self.preemption = PreemptionPlanner(resources, self.limit_usage)
        self.head_of_line = HeadOfLine(resources.node_table)

        self.nodes_down_mask = resources.find_rows_needing_down_nodes()
        rows = queue.eligible_rows
        if self.nodes_down_mask is not None:
            rows = rows[~self.nodes_down_mask[rows]]
        demoted_mask = find_demoted_rows(self.context) if self.context.state.deferrals else None
        self.rows: Ints = rows if demoted_mask is None else rows[demoted_mask[rows].argsort(kind="stable")]
        """The jobs of the pass, in the order in which they are considered."""
        self.candidate_mask = np.ones(len(rows), np.bool_)
        """By queue index, the jobs that may still start in rank order or get a job reservation."""
        table_type = (
            UrgencyReservationTable if isinstance(queue.priority_policy, UrgencyPriority) else JobReservationTable
        )
        self.job_reservations = table_type(
            resources, self.limit_usage, queue.priority_policy, self.rows, self.candidate_mask
        )
        if demoted_mask is not None:
            self.job_reservations.deny_reservations(demoted_mask[self.rows])

        self.actions: list[Action] = []
        self.started_rows: list[int] = []
        """An array is listed once no further subjob of it may start."""
        self.backfilled_rows: list[int] = []
        self.excluded_rows: list[int] = []
        """The rows that no phase tries, such as started jobs and preemptors with a reservation."""
        self.restored_reservations: list[tuple[Candidate, Placement, PersistentJobReservation]] = []
        self.is_backfilling = False
        """A higher-ranked job is unschedulable, so a job that starts now overtakes it."""
        self.last_attempt_succeeded = False
        self.started_subjob_counts: Counter[int] = Counter()
        self._subjob_indexes: dict[int, Iterator[int]] = {}

    @cached_property
    def _queue_indexes(self) -> Ints:
        """By row; -1 for a job that is not in `rows`."""
        indexes = np.full(len(self.context.jobs), -1)
        indexes[self.rows] = np.arange(len(self.rows))
        return indexes

    @cached_property
    def _startable_subjob_counts(self) -> dict[int, int]:
        return count_startable_subjobs(self.context)

    def exclude_job(self, row: int) -> None:
        """Remove the job at `row` from every phase."""
        self.excluded_rows.append(row)
        if (queue_index := self._queue_indexes.item(row)) >= 0:
            self.candidate_mask[queue_index] = False

    def start_job(self, candidate: Candidate, placement: Placement) -> bool:
        """Start `candidate` on `placement`. Return whether it is an array with more subjobs to start."""
        row, job, subjob_index = candidate.row, candidate.job, None
        if job.subjobs is not None:
            subjob_index = next(self._subjob_indexes.setdefault(row, job.subjobs.iterate_indexes()))
            job = job.create_subjob(subjob_index)
            self.started_subjob_counts[row] += 1
        self.resources.record_start(candidate, placement)
        if self.context.policies.measures:
            self.limit_usage.add_job(row, len({task.node for task in placement.allocation}))
        self.actions.append(StartAction(job, placement.allocation, self.is_backfilling, subjob_index))
        if self.is_backfilling:
            self.backfilled_rows.append(row)
        if subjob_index is not None and self.started_subjob_counts[row] < self._startable_subjob_counts[row]:
            return True
        self.started_rows.append(row)
        self.exclude_job(row)
        return False

    def start_out_of_order(self, candidate: Candidate, available: AvailableResources | None = None) -> bool:
        """Start `candidate` if it fits in `available`, by default all that it may use. Return whether it did."""
        placement = self.resources.place_now(candidate, available or self.resources.get_available_resources(candidate))
        if placement is not None:
            self.start_job(candidate, placement)
        return placement is not None
