"""Verifies every action of a plan before it is sent, because the server checks almost nothing.

It works on names and plain values, one action at a time, and shares no code with placement.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedd.config.settings import Config
from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS
from schedd.model.columnar.job_columns import AllocationColumn, resolve_sharing
from schedd.model.jobs import ACTIVE_STATES, PENDING_STATES, Job, JobState
from schedd.model.nodes import NodeState
from schedd.model.plan import Action, JobReservation, Plan, ReservationDecision, ResumeAction, StartAction, StopAction
from schedd.model.requests import CORES, Allocation, ResourceRequest, Sharing, get_amount, sum_by_node
from schedd.model.reservations import Reservation
from schedd.model.state import SchedulerState
from schedd.model.units import MAX_AMOUNT, UNLIMITED_WALLTIME
from schedd.planner.validation.allocation_validator import AllocationValidator
from schedd.planner.validation.limit_validator import LimitValidator
from schedd.policy.effective import EffectivePolicy
from schedd.policy.enforcement import can_requeue
from schedd.policy.policy_table import get_policy_table
from schedd.policy.reservations import Admission, get_admission, get_node_settings, matches_name

type _NodeAmounts = dict[tuple[str, str], int]
"""By node name and resource name."""


class ValidationFailure(NamedTuple):
    action: Action
    error_message: str


def validate_plan(plan: Plan, config: Config, state: SchedulerState) -> tuple[list[Action], list[ValidationFailure]]:
    """Return the actions of `plan` that are safe to send, and the failures, each of which is a bug in the planner."""
    accepted: list[Action] = []
    failures: list[ValidationFailure] = []
    if plan.actions:
        validator = _PlanValidator(plan, config, state)
        for action in plan.actions:
            if (error_message := next(validator.find_errors(action), None)) is None:
                accepted.append(action)
            else:
                failures.append(ValidationFailure(action, error_message))
    return accepted, failures


class _PlanValidator:
    """The `find_*` generators are advanced only to their first error.

    So each check may assume that those before it passed, and the code after the last runs only for a valid action.
    """

    def __init__(self, plan: Plan, config: Config, state: SchedulerState) -> None:
        self._plan, self._state = plan, state
        self._snapshot = snapshot = plan.snapshot
        self._cluster = snapshot.cluster
        self._node_settings = get_node_settings(config, snapshot.cluster)
        self._policies = get_policy_table(snapshot, config)
        self._allocation_validator = AllocationValidator(snapshot.cluster, config)
        self._limit_validator = LimitValidator(snapshot)
        self._busy_amounts = np.maximum(snapshot.allocated, snapshot.node_columns.reported_usage)
        self._accepted_job_ids: set[str] = set()
        self._accepted_amounts: _NodeAmounts = {}
        self._accepted_starts: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        """By node, the end time and the cores of each accepted start. Only job reservations need them."""

    def find_errors(self, action: Action) -> Iterator[str]:
        if isinstance(action, ReservationDecision):
            yield from self._find_decision_errors(action)
            return
        if action.job.id in self._accepted_job_ids:
            yield f"job {action.job.id} already has an action in this plan"
        if isinstance(action, StartAction):
            yield from self._find_start_errors(action)
        elif isinstance(action, ResumeAction):
            yield from self._find_resume_errors(action.job.id)
        else:
            yield from self._find_stop_errors(action)
        self._accepted_job_ids.add(action.job.id)

    def _record_start(self, job: Job, amounts: _NodeAmounts) -> None:
        self._limit_validator.record_start(job)
        for key, amount in amounts.items():
            self._accepted_amounts[key] = self._accepted_amounts.get(key, 0) + amount

    def _get_policy(self, job: Job) -> EffectivePolicy:
        return self._policies.entries[self._snapshot.interners.credentials.intern_value(job.credentials)]

    def _get_walltime(self, job: Job) -> int:
        return self._get_policy(job).get_walltime(job)

    def _find_start_errors(self, start: StartAction) -> Iterator[str]:
        job = self._snapshot.jobs.get(start.listed_id)
        if job is None or job.state is not JobState.QUEUED:
            yield f"job {start.listed_id} is not queued"
            return
        subjobs, index = job.subjobs, start.subjob_index
        if (subjobs, index) != (None, None) and (subjobs is None or index is None or not subjobs.has_index(index)):
            yield f"job {job.id} has no pending subjob with index {index}"
        if job.holds or job.error_message or job.not_before > self._plan.now:
            yield f"job {job.id} is held, unsupported or before its start time"
        if (queue := self._snapshot.queues.get(job.credentials.queue)) and (queue.routing or not queue.started):
            yield f"queue {queue.name} does not run jobs"
        yield from self._allocation_validator.find_errors(job.request, start.allocation)
        for task in start.allocation:
            node = self._snapshot.nodes[self._cluster.node_indexes[task.node]]
            if node.state is not NodeState.UP or node.error_message:
                yield f"{node.name} is {NodeState.DOWN if node.error_message else node.state}"
        yield from self._find_capacity_errors(amounts := self._sum_amounts(job.request, start.allocation))
        override = self._state.job_overrides.get(job.id)
        force_run = override and override.force_run
        if not (force_run and force_run.ignore_reservations):
            yield from self._find_reservation_errors(job, start.allocation)
            if self._state.job_reservations:
                yield from self._find_job_reservation_errors(job, start.allocation)
        if not (force_run and force_run.ignore_limits):
            yield from self._limit_validator.find_violations(job)
        self._record_start(job, amounts)
        if self._state.job_reservations:
            end_time = self._get_end_time(job, start.allocation)
            for name, cores in sum_by_node(start.allocation).items():
                self._accepted_starts[name].append((end_time, cores))

    def _sum_amounts(self, request: ResourceRequest, allocation: Allocation) -> _NodeAmounts:
        """Return what `allocation` takes, including the job slots for the sharing mode of `request`."""
        cluster = self._cluster
        totals: _NodeAmounts = {}
        for node, amounts, count, _ in allocation:
            sharing = resolve_sharing(cluster.nodes[cluster.node_indexes[node]].sharing, request.sharing)
            if sharing is Sharing.WHOLE_HOST:
                for index in cluster.get_host_nodes(cluster.node_indexes[node]):
                    totals[cluster.node_names[index], JOB_SLOTS] = ALL_JOB_SLOTS
            totals.setdefault((node, JOB_SLOTS), ALL_JOB_SLOTS if sharing is Sharing.WHOLE_NODE else 1)
            for resource, amount in amounts:
                totals[node, resource] = totals.get((node, resource), 0) + amount * count
        return totals

    def _get_capacity(self, node: str, resource: str) -> int:
        index = self._cluster.node_indexes[node]
        if (configured := (self._node_settings[index].resources or {}).get(resource)) is not None:
            return configured
        return self._cluster.capacity.item(self._cluster.resource_indexes[resource], index)

    def _find_capacity_errors(self, amounts: _NodeAmounts) -> Iterator[str]:
        for (node, resource), amount in amounts.items():
            busy = self._busy_amounts.item(self._cluster.resource_indexes[resource], self._cluster.node_indexes[node])
            free = self._get_capacity(node, resource) - busy - self._accepted_amounts.get((node, resource), 0)
            if amount > free and resource == JOB_SLOTS:
                yield f"{node} would be shared with an exclusive job"
            elif amount > free:
                yield f"{resource}={amount} exceeds the {free} free on {node}"

    @cached_property
    def _reservations_by_node(self) -> dict[str, list[tuple[Reservation, int]]]:
        """For the nodes of the plan's starts: each reservation, and its cores there (MAX_AMOUNT if exclusive)."""
        start_nodes = {task.node for start in self._plan.starts for task in start.allocation}
        result = defaultdict(list)
        for reservation in self._plan.reservations:
            for node, amounts in reservation.nodes:
                if node in start_nodes:
                    result[node].append((reservation, get_amount(amounts, CORES) if amounts else MAX_AMOUNT))
        return result

    def _get_admission(self, job: Job, reservation: Reservation) -> Admission | None:
        policy, request = self._get_policy(job), job.request
        requested_name = request.reservation or policy.reservation
        return get_admission(reservation, policy.credentials, requested_name, request.get_total(CORES))

    def _iterate_active_reservations(self, job: Job, node: str) -> Iterator[tuple[Reservation, int]]:
        """Yield each active reservation on `node` that admits `job`, with the end of its current interval."""
        for reservation, _ in self._reservations_by_node.get(node, ()):
            for start_time, end_time in reservation.intervals:
                if start_time <= self._plan.now < end_time and self._get_admission(job, reservation):
                    yield reservation, end_time

    def _get_end_time(self, job: Job, allocation: Allocation) -> int:
        """Return when `job` ends if it starts now on `allocation`. The server ends a job with its reservation."""
        active = (entry for task in allocation for entry in self._iterate_active_reservations(job, task.node))
        end_times = (end_time for reservation, end_time in active if reservation.origin == "server")
        return min([self._plan.now + self._get_walltime(job), *end_times])

    def _find_reservation_errors(self, job: Job, allocation: Allocation) -> Iterator[str]:
        if not self._plan.reservations and job.request.reservation is None:
            return
        now, end_time, name = self._plan.now, self._get_end_time(job, allocation), job.request.reservation
        for node, cores in sum_by_node(allocation).items():
            if name and not any(matches_name(entry, name) for entry, _ in self._iterate_active_reservations(job, node)):
                yield f"{node} is not in the requested reservation {name}"
            for reservation, reserved_cores in self._reservations_by_node.get(node, ()):
                admission = self._get_admission(job, reservation)
                max_overlap = 0 if admission is None else admission.max_overlap_seconds
                if (
                    max_overlap is not None
                    and cores + reserved_cores > self._get_capacity(node, CORES)
                    and any(min(end_time, end) - max(now, start) > max_overlap for start, end in reservation.intervals)
                ):
                    yield f"the job would overlap reservation {reservation.name} on {node}"

    @cached_property
    def _job_reservations_by_node(self) -> dict[str, list[tuple[JobReservation, int]]]:
        """The stored job reservations that this plan has not moved, each with its cores on the node."""
        result = defaultdict(list)
        for reservation in self._plan.job_reservations:
            stored = self._state.job_reservations.get(reservation.job.id)
            is_unchanged = stored and (stored.start_time, stored.allocation) == (
                reservation.start_time,
                reservation.allocation,
            )
            if is_unchanged and self._plan.now < reservation.start_time < UNLIMITED_WALLTIME:
                for node, cores in sum_by_node(reservation.allocation).items():
                    result[node].append((reservation, cores))
        return result

    def _find_job_reservation_errors(self, job: Job, allocation: Allocation) -> Iterator[str]:
        end_time = self._get_end_time(job, allocation)
        for node, cores in sum_by_node(allocation).items():
            for reservation, reserved_cores in self._job_reservations_by_node.get(node, ()):
                if reservation.start_time < end_time:
                    busy_cores = self._count_busy_cores(node, reservation.start_time)
                    if busy_cores + cores + reserved_cores > self._get_capacity(node, CORES):
                        yield f"the job would delay the job reservation of {reservation.job.id} on {node}"

    def _count_busy_cores(self, node: str, time: int) -> int:
        """Return the cores on `node` of the jobs that are due to run past `time` and are not being stopped."""
        allocations = self._snapshot.allocations
        active_cores = sum(
            allocations.columns.item(AllocationColumn.AMOUNTS + CORES_INDEX, row)
            for row in self._snapshot.get_allocation_rows(self._cluster.node_indexes[node])
            if (job := allocations.items[row]).start_time + self._get_walltime(job) > time
            and job.id not in self._state.stop_records
            and job.id not in self._accepted_job_ids
        )
        return int(active_cores) + sum(cores for end_time, cores in self._accepted_starts[node] if end_time > time)

    def _find_resume_errors(self, job_id: str) -> Iterator[str]:
        job = self._snapshot.jobs.get(job_id)
        if job is None or job.state is not JobState.SUSPENDED:
            yield f"job {job_id} is not suspended"
            return
        if not job.preempted and job_id not in self._state.stop_records:
            yield f"job {job_id} was not suspended by the scheduler"
        for task in job.allocation:
            index = self._cluster.node_indexes.get(task.node)
            if index is None or self._snapshot.nodes[index].state in (NodeState.DOWN, NodeState.OFFLINE):
                yield f"{task.node} is down, offline or deleted"
        # A suspended job has kept all its other resources.
        amounts = self._sum_amounts(job.request, job.allocation)
        amounts = {key: amount for key, amount in amounts.items() if key[1] in (CORES, JOB_SLOTS)}
        yield from self._find_capacity_errors(amounts)
        yield from self._limit_validator.find_violations(job)
        self._record_start(job, amounts)

    def _find_stop_errors(self, stop: StopAction) -> Iterator[str]:
        job = self._snapshot.jobs.get(stop.job.id)
        stoppable_states = PENDING_STATES if stop.cause == "now_or_never" else ACTIVE_STATES - {JobState.SUSPENDED}
        if job is None or job.state not in stoppable_states:
            yield f"job {stop.job.id} is not in a state that allows a stop with cause {stop.cause}"
        elif stop.method == "requeue" and not can_requeue(job):
            yield f"job {job.id} cannot be requeued"
        elif stop.cause == "now_or_never":
            if not job.immediate:
                yield f"job {job.id} is not an immediate job"
        elif stop.cause == "preempted":
            is_preemptible = "preemptee" in self._get_policy(job).flags or self._is_on_owned_nodes(job)
            if stop.method == "cancel" or not is_preemptible:
                yield f"no policy allows preemption of job {job.id} by {stop.method}"
        elif job.resources_used is None or f"{job.id} {stop.subject}" not in self._state.violations:
            yield f"job {job.id} was not over its {stop.subject} limit in two polls"
        elif stop.cause == "walltime" and job.resources_used.walltime <= job.walltime:
            yield f"job {job.id} is within its walltime of {job.walltime} s"

    @cached_property
    def _owned_nodes(self) -> set[int]:
        """The nodes of the hosts that have an active reservation whose owner may preempt."""
        cluster, now = self._cluster, self._plan.now
        return {
            index
            for reservation in self._plan.reservations
            if reservation.owner and any(start <= now < end for start, end in reservation.intervals)
            for node, _ in reservation.nodes
            if node in cluster.node_indexes
            for index in cluster.get_host_nodes(cluster.node_indexes[node])
        }

    def _is_on_owned_nodes(self, job: Job) -> bool:
        return any(self._cluster.node_indexes.get(task.node) in self._owned_nodes for task in job.allocation)

    def _find_decision_errors(self, decision: ReservationDecision) -> Iterator[str]:
        request = next(
            (entry for entry in self._snapshot.reservation_requests if entry.id == decision.reservation), None
        )
        if request is None or len(decision.allocations) not in (0, len(request.intervals)):
            yield f"the decision on reservation {decision.reservation} matches no request of the server"
            return
        for allocation in decision.allocations:
            yield from self._allocation_validator.find_errors(request.request, allocation)
            for (node, resource), amount in self._sum_amounts(request.request, allocation).items():
                if amount > (capacity := self._get_capacity(node, resource)):
                    yield f"{resource}={amount} exceeds the capacity {capacity} of {node}"
