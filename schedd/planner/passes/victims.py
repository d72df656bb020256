"""Which active jobs a preemptor may stop, and which are already stopping."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from schedd.model.cluster import CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import AllocationColumn, Interner
from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import Job, JobState
from schedd.planner.filters.base import DepartingJob
from schedd.planner.resources.occupancy import get_allocated_amounts, get_expected_end_times
from schedd.planner.resources.profile import ResourceClaim
from schedd.planner.resources.reservation_index import ReservationIndex
from schedd.policy.context import SchedulingContext
from schedd.policy.effective import EffectivePolicy
from schedd.policy.enforcement import can_requeue
from schedd.policy.priority.weighted import compute_credential_priorities
from schedd.policy.reservations import matches_rule
from schedd.policy.stop_records import can_request_stop, get_outstanding_stop, is_stop_in_progress


def select_suspendable_amounts(amounts: Ints) -> Ints:
    """Return the part of `amounts` that suspension frees: the cores and the job slots."""
    return amounts * np.isin(np.arange(len(amounts)), (CORES_INDEX, JOB_SLOTS_INDEX))[:, None]


class VictimSelector:
    def __init__(self, context: SchedulingContext, reservation_index: ReservationIndex) -> None:
        self._context, self._index = context, reservation_index
        self._owned_indexes = [index for index, entry in enumerate(reservation_index.reservations) if entry.owner]
        """The reservations whose owner may preempt all other jobs on their nodes."""

    def find_preemptors(self) -> Mask | None:
        """Return the rows that may preempt, or None if none may."""
        policies = self._context.policies
        if not (self._owned_indexes or {"preemptor", "preemptee"} <= policies.flags):
            return None
        can_preempt = [
            "preemptor" in policy.flags or bool(self._find_owned_nodes(policy)) for policy in policies.entries
        ]
        return np.array(can_preempt, np.bool_)[self._context.policy_ids]

    def list_departing_jobs(self) -> list[DepartingJob]:
        """Return the jobs that earlier plans stopped, and that have not ignored a stop request before."""
        snapshot, _, state, now, *_ = self._context
        methods = {
            job_id: record.method
            for job_id, record in state.stop_records.items()
            if (job := snapshot.jobs.get(job_id)) and is_stop_in_progress(job, state, now) and record.attempt_count == 1
        }
        if not methods:
            return []
        nodes = {
            snapshot.cluster.node_indexes.get(task.node, -1)
            for job_id in methods
            for task in snapshot.jobs[job_id].allocation
        }
        mask = np.isin(snapshot.allocations.columns[AllocationColumn.NODE], list(nodes))
        return list(self._collect_jobs(mask, lambda job: methods.get(job.id)))

    def list_victims(self, policy_id: int) -> list[DepartingJob]:
        """Return the jobs that a preemptor with `policy_id` may stop, the cheapest first."""
        policies = self._context.policies.entries
        owned_nodes = self._find_owned_nodes(policies[policy_id])
        is_lower = [self.can_preempt(policy_id, other_id) for other_id in range(len(policies))]
        is_non_owner = [bool(owned_nodes) and not self._find_owned_nodes(policy) & owned_nodes for policy in policies]
        return [
            job
            for job in self._stoppable_jobs
            if is_lower[job.policy_id]
            or (is_non_owner[job.policy_id] and not owned_nodes.isdisjoint(job.claim.nodes.tolist()))
        ]

    def can_preempt(self, policy_id: int, victim_policy_id: int) -> bool:
        """Return whether flags and credential priority let jobs of `policy_id` stop those of `victim_policy_id`."""
        flags, victim_flags = (self._context.policies.entries[index].flags for index in (policy_id, victim_policy_id))
        lead = self._priorities[policy_id] - self._priorities[victim_policy_id]
        # Two preemptors of equal priority would preempt each other for ever.
        return (
            "preemptor" in flags
            and "preemptee" in victim_flags
            and (lead > 0 if "preemptor" in victim_flags else lead >= 0)
        )

    @cached_property
    def preemptor_classes(self) -> Ints:
        """By policy id, a number that is equal for policies whose jobs may stop the same victims."""
        classes = Interner[tuple[object, ...]]()
        keys = (
            ("preemptor" in policy.flags, priority, frozenset(self._find_owned_nodes(policy)))
            for policy, priority in zip(self._context.policies.entries, self._priorities, strict=True)
        )
        return np.array([classes.intern_value(key) for key in keys], np.int64)

    @cached_property
    def _priorities(self) -> list[float]:
        return compute_credential_priorities(self._context)

    @cached_property
    def _stoppable_jobs(self) -> list[DepartingJob]:
        """Lowest priority first, then the latest start, which loses the least work."""
        context, method = self._context, self._context.config.preemption.by

        def get_method(job: Job) -> str | None:
            is_running = job.state is JobState.RUNNING and not job.error_message
            is_allowed = can_request_stop(job, context.state, context.now) and (method == "suspend" or can_requeue(job))
            return method if is_running and is_allowed else None

        policy_ids = context.snapshot.allocations.columns[AllocationColumn.CREDENTIALS]
        mask = context.policies.get_flag_mask("preemptee")[policy_ids] | bool(self._owned_indexes)
        return sorted(
            self._collect_jobs(mask, get_method),
            key=lambda entry: (
                entry.ignored_stop_request,
                self._priorities[entry.policy_id],
                -entry.job.start_time,
                entry.job.id,
            ),
        )

    def _find_owned_nodes(self, policy: EffectivePolicy) -> set[int]:
        """Return the nodes of the active reservations whose owner matches `policy`."""
        nodes = set()
        for index in self._owned_indexes:
            reservation = self._index.reservations[index]
            is_active = any(start <= self._context.now < end for start, end in reservation.intervals)
            if is_active and reservation.owner and matches_rule(reservation.owner, policy.credentials):
                nodes.update(self._index.reserved_nodes[index].nodes)
        return nodes

    def _collect_jobs(self, mask: Mask, get_method: Callable[[Job], str | None]) -> Iterator[DepartingJob]:
        """Yield the jobs in the allocation rows `mask` for which `get_method` gives a way to stop them."""
        snapshot, _, state, now, *_ = self._context
        allocations, policies = snapshot.allocations, self._context.policies
        amounts, end_times = get_allocated_amounts(snapshot, policies), get_expected_end_times(snapshot, policies, now)
        suspendable_amounts = select_suspendable_amounts(amounts)
        rows_by_job_id: dict[str, list[int]] = {}
        for row in mask.nonzero()[0].tolist():
            rows_by_job_id.setdefault(allocations.items[row].id, []).append(row)
        for rows in rows_by_job_id.values():
            job = allocations.items[rows[0]]
            if method := get_method(job):
                freed = (suspendable_amounts if method == "suspend" else amounts)[:, rows]
                yield DepartingJob(
                    job,
                    allocations.columns.item(AllocationColumn.CREDENTIALS, rows[0]),
                    ResourceClaim(allocations.columns[AllocationColumn.NODE, rows], freed),
                    end_times.item(rows[0]),
                    ignored_stop_request=get_outstanding_stop(job, state) is not None,
                )
