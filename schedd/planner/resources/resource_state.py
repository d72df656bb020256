"""The free resources during one pass: where a job can be placed, now or later, and what it then claims."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.jobs import Job
from schedd.model.requests import CORES, Allocation
from schedd.model.reservations import Reservation
from schedd.planner.filters import NODE_FILTERS
from schedd.planner.filters.base import DepartingJob, FilterInputs
from schedd.planner.filters.reservations import ReservationFilter
from schedd.planner.placement.allocator import ChunkAssignment, NodeAllocator, NodeRanker, rank_by_task_capacity
from schedd.planner.placement.earliest_start import find_earliest_start
from schedd.planner.placement.request import CompiledRequest, compile_request
from schedd.planner.placement.satisfiability import find_unsatisfiable_rows
from schedd.planner.placement.scoring import NodeScorer
from schedd.planner.resources import occupancy
from schedd.planner.resources.node_table import get_node_table
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.reservation_index import ReservationAccess, get_reservation_index
from schedd.planner.resources.step_function import StepFunction
from schedd.planner.resources.values import AvailableResources, Candidate, Placement
from schedd.policy.context import SchedulingContext
from schedd.policy.effective import EffectivePolicy
from schedd.policy.eligibility.limit_usage import LimitUsage


class ResourceState:
    """Combines the availability profile with the node filters. It implements `ResourceView`."""

    def __init__(
        self, context: SchedulingContext, reservations: Sequence[Reservation], limit_usage: LimitUsage
    ) -> None:
        snapshot = context.snapshot
        self.context, self.now = context, context.now
        self.node_table = table = get_node_table(context.config, snapshot.cluster)
        self.reservation_index = get_reservation_index(table, tuple(reservations))
        self.usable_nodes = occupancy.find_usable_nodes(snapshot, context.state, self.now)
        self.profile = occupancy.build_profile(snapshot, table, context.policies, self.now)
        self.started_claims: list[tuple[ResourceClaim, int]] = []
        """The claim and the end time of each job that the pass has started or resumed."""
        inputs = FilterInputs(context, table, self.reservation_index, self.profile, limit_usage)
        self.node_filters = [filter_type(inputs) for filter_type in NODE_FILTERS if filter_type.is_needed(inputs)]
        reservation_filter = next((entry for entry in self.node_filters if type(entry) is ReservationFilter), None)
        self._uses_reservations = reservation_filter is not None
        self.reservation_only_mask = reservation_filter.find_reservation_only_rows() if reservation_filter else None
        """The rows that may run only inside reservations; None if there are none."""
        self._requests: dict[tuple[int, int], CompiledRequest] = {}
        self._idle_amounts = self.profile.free
        """The profile's own array, until resources are reserved from now for a job that does not start."""

    # Candidates

    def create_allocator(self, row: int, task_memory: int | None = None) -> NodeAllocator:
        """Return an allocator for the job at `row`, with `task_memory` in place of its own if given."""
        context = self.context
        key = (
            context.columns.item(JobColumn.SHAPE, row),
            context.policies.constraint_ids.item(context.policy_ids.item(row)),
        )
        if (request := self._requests.get(key)) is None:
            shape, constraints = context.snapshot.interners.shapes.values[key[0]], context.policies.constraints[key[1]]
            request = self._requests[key] = compile_request(self.node_table, shape, constraints)
        if task_memory is None:
            task_memory = context.columns.item(JobColumn.TASK_MEMORY, row)
        return NodeAllocator(self.node_table, request.add_task_memory(task_memory))

    def create_candidate(self, row: int, modified_job: Job | None = None) -> Candidate:
        """Return the job at `row` as a candidate, with the request of `modified_job` if given."""
        context = self.context
        if modified_job is None:
            job, walltime, allocator = context.jobs[row], context.walltime.item(row), self.create_allocator(row)
        else:
            job, policy = modified_job, context.get_policy(row)
            walltime = policy.get_walltime(job)
            allocator = NodeAllocator(
                self.node_table, compile_request(self.node_table, job.request, policy.constraints)
            )
        access = self.get_access(job, context.get_policy(row), walltime) if self._uses_reservations else None
        if access is not None and access.required_server:
            walltime = access.limit_end_time(self.now, self.now + walltime) - self.now
        return Candidate(row, job, context.policy_ids.item(row), walltime, allocator, access)

    def get_access(self, job: Job, policy: EffectivePolicy, walltime: int) -> ReservationAccess:
        """Return the access to reservations of `job`, which has `policy` and `walltime`."""
        return self.reservation_index.get_access(
            policy, job.request.reservation, job.request.get_total(CORES), walltime
        )

    def get_required_reservation_name(self, candidate: Candidate) -> str:
        """Return the name of the reservation in which `candidate` must run, or "" if any will do."""
        indexes = candidate.access and candidate.access.required_reservations
        if indexes and len(indexes) == 1:
            return self.reservation_index.reservations[indexes[0]].name
        return candidate.job.request.reservation or self.context.get_policy(candidate.row).reservation or ""

    @cached_property
    def equivalence_keys(self) -> Ints:
        """By row, a small number that is equal for jobs which every node filter treats alike."""
        keys = np.zeros(len(self.context.jobs), np.int64)
        for index, node_filter in enumerate(self.node_filters):
            own_keys = node_filter.equivalence_keys
            keys = (
                np.unique(keys * (own_keys.max(initial=0) + 1) + own_keys, return_inverse=True)[1]
                if index
                else own_keys
            )
        return keys

    # Availability

    @property
    def idle(self) -> AvailableResources:
        """What is free now, including what is reserved."""
        return AvailableResources(self._idle_amounts, self.usable_nodes)

    @property
    def unreserved_amounts(self) -> Ints:
        """What is free now and not reserved from now for a job."""
        return self.profile.free

    def get_usable_nodes(self, row: int) -> Mask | None:
        """Return the nodes that the job at `row` may use at all in this plan; None means all."""
        mask = self.usable_nodes
        for node_filter in self.node_filters:
            mask = node_filter.filter_nodes(row, mask)
        return mask

    def find_rows_needing_down_nodes(self) -> Mask | None:
        """Return the jobs that fit only with down, offline or avoided nodes; None if none can."""
        mask = None if self.usable_nodes is None else find_unsatisfiable_rows(self.context, self.usable_nodes)
        for row in (row for node_filter in self.node_filters for row in node_filter.restricted_rows):
            if not self.create_allocator(row).can_fit(self.node_table.capacity, self.get_usable_nodes(row)):
                mask = np.zeros(len(self.context.jobs), np.bool_) if mask is None else mask
                mask[row] = True
        return mask

    def get_unreserved_resources(self, walltime: int, profile: AvailabilityProfile | None = None) -> AvailableResources:
        """Return what the hard job reservations leave to any job that starts now and runs for `walltime`."""
        free, min_end_time = (profile or self.profile).get_free_until(self.now + walltime)
        return AvailableResources(free, self.usable_nodes, min_end_time - self.now)

    def apply_node_filters(self, candidate: Candidate, available: AvailableResources) -> AvailableResources:
        """Return the part of `available` that every node filter allows `candidate` to use from now."""
        for node_filter in self.node_filters:
            available = node_filter.filter_resources(candidate, available)
        return available

    def get_available_resources(self, candidate: Candidate, ignored: Placement | None = None) -> AvailableResources:
        """Return what `candidate` may use from now, as if the job reservation `ignored` did not exist."""
        profile = self.profile
        if ignored is not None:
            profile = profile.copy()
            profile.remove_claim(ignored.claim, ignored.start_time, ignored.end_time)
        return self.apply_node_filters(candidate, self.get_unreserved_resources(candidate.walltime, profile))

    def get_resources_after_preemption(
        self, candidate: Candidate, victims: Sequence[DepartingJob], departing: Sequence[DepartingJob]
    ) -> AvailableResources:
        """Return what `candidate` may use once `victims` and the already `departing` jobs have stopped."""
        profile = self._get_profile(candidate)
        if victims:
            nodes = np.concatenate([victim.claim.nodes for victim in victims])
            amounts = np.concatenate([victim.claim.amounts for victim in victims], axis=1)
            end_times = np.repeat(
                [victim.end_time for victim in victims], [len(victim.claim.nodes) for victim in victims]
            )
            steps = profile.build_reduced_step_function(nodes, np.zeros_like(end_times), end_times, -amounts)
        else:
            steps = profile.get_step_function()
        free = steps.get_min_free(self.now + 1, self.now + max(candidate.walltime, 2))
        available = AvailableResources(free, self.usable_nodes)
        for node_filter in self.node_filters:
            available = node_filter.filter_after_preemption(candidate, available, (*victims, *departing))
        return available

    def _get_profile(self, candidate: Candidate) -> AvailabilityProfile:
        profile = self.profile
        for node_filter in self.node_filters:
            profile = node_filter.filter_profile(candidate, profile)
        return profile

    # Placement

    def place_now(
        self, candidate: Candidate, available: AvailableResources, ranker: NodeRanker | None = None
    ) -> Placement | None:
        """Place `candidate` in `available` from now, on the nodes that `ranker` or the site prefers."""
        ranker = ranker or self._create_scorer(candidate, self.profile.free, self.now)
        assignments = self._assign_chunks(candidate, available, ranker)
        return None if assignments is None else _build_placement(candidate, self.now, assignments)

    def find_earliest_placement(self, candidate: Candidate) -> tuple[Placement, Ints] | None:
        """Return the earliest placement of `candidate`, and what is free throughout it without the job."""
        access, walltime = candidate.access, candidate.walltime
        if not self.node_table.node_count or (
            access is not None and (access.required_server or access.required_partial)
        ):
            return None
        profile, usable_nodes = self._get_profile(candidate), self.get_usable_nodes(candidate.row)
        free_by_start_time: dict[int, Ints] = {}

        def assign_chunks_at(start_time: int) -> list[ChunkAssignment] | None:
            free = profile.get_step_function(start_time).get_min_free(start_time, start_time + walltime)
            free_by_start_time[start_time], available = free, AvailableResources(free, usable_nodes)
            for node_filter in self.node_filters:
                available = node_filter.filter_interval(candidate, available, start_time)
            return self._assign_chunks(candidate, available, self._create_scorer(candidate, available.free, start_time))

        steps = _exclude_reserved_intervals(profile, access) if access else None
        result = find_earliest_start(
            lambda horizon: steps or profile.get_step_function(horizon),
            candidate.allocator,
            usable_nodes,
            walltime,
            assign_chunks_at,
        )
        if result is None:
            return None
        placement = _build_placement(candidate, *result)
        for node_filter in self.node_filters:
            placement = node_filter.extend_future_placement(candidate, placement)
        return placement, free_by_start_time[placement.start_time]

    def build_claim(self, allocation: Allocation, allocator: NodeAllocator) -> ResourceClaim | None:
        """Return the claim of an existing `allocation`; None if one of its nodes or resources is gone."""
        cluster, assignments = self.node_table.cluster, []
        for node, amounts, count, _ in allocation:
            if node not in cluster.node_indexes or not dict(amounts).keys() <= cluster.resource_indexes.keys():
                return None
            indexed_amounts = tuple((cluster.resource_indexes[name], amount) for name, amount in amounts)
            assignments.append(ChunkAssignment(0, cluster.node_indexes[node], count, indexed_amounts))
        return allocator.build_claim(assignments)

    def _assign_chunks(
        self, candidate: Candidate, available: AvailableResources, ranker: NodeRanker
    ) -> list[ChunkAssignment] | None:
        """If a node filter rejects the nodes that `ranker` prefers, the fewest possible nodes are tried."""
        for node_ranker in (ranker, rank_by_task_capacity):
            assignments = candidate.allocator.assign_chunks(available.free, available.mask, node_ranker)
            if assignments is None or all(
                entry.accepts_assignments(candidate, assignments) for entry in self.node_filters
            ):
                return assignments
        return None

    @cached_property
    def _loads(self) -> Floats | None:
        return occupancy.get_node_loads(self.context.snapshot) if self.node_table.needs_node_metrics else None

    def _create_scorer(self, candidate: Candidate, free: Ints, start_time: int) -> NodeScorer:
        access = candidate.access
        affinity = access.get_affinity(start_time, start_time + candidate.walltime) if access else None
        return NodeScorer(self.node_table, free, self._loads, affinity)

    # Changes

    def reserve_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        """Set `claim` aside from `start_time` to `end_time` for a job that does not start in this plan."""
        if start_time <= self.now and self._idle_amounts is self.profile.free:
            self._idle_amounts = self._idle_amounts.copy()
        self._add_claim(claim, start_time, end_time)

    def release_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        """Make `claim` free from `start_time` to `end_time`."""
        self.profile.remove_claim(claim, start_time, end_time)
        for node_filter in self.node_filters:
            node_filter.record_release()

    def occupy_claim(self, claim: ResourceClaim, end_time: int) -> None:
        """Take `claim` from now to `end_time` for a job that starts or resumes."""
        if self._idle_amounts is not self.profile.free:
            self._idle_amounts[:, claim.nodes] -= claim.amounts
        self._add_claim(claim, self.now, end_time)
        self.started_claims.append((claim, end_time))

    def record_start(self, candidate: Candidate, placement: Placement) -> None:
        """Take the resources of `placement` for `candidate`, which starts now."""
        self.occupy_claim(placement.claim, placement.end_time)
        for node_filter in self.node_filters:
            node_filter.record_start(candidate, placement)

    def record_preemption(self, candidate: Candidate, placement: Placement) -> None:
        """Set `placement` aside for `candidate`, which starts once its victims have stopped."""
        self.reserve_claim(placement.claim, placement.start_time, placement.end_time)
        for node_filter in self.node_filters:
            node_filter.record_preemption(candidate, placement)

    def _add_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        self.profile.add_claim(claim, start_time, end_time)
        for node_filter in self.node_filters:
            node_filter.record_claim(claim, start_time, end_time)


def _build_placement(candidate: Candidate, start_time: int, assignments: list[ChunkAssignment]) -> Placement:
    allocator = candidate.allocator
    allocation = allocator.build_allocation(assignments, candidate.job.request)
    return Placement(start_time, start_time + candidate.walltime, allocator.build_claim(assignments), allocation)


def _exclude_reserved_intervals(profile: AvailabilityProfile, access: ReservationAccess) -> StepFunction | None:
    """Return `profile` with no job slots in the intervals that `access` excludes; None if there are none."""
    nodes, start_times, end_times, _ = access.list_closed_intervals(profile.now)
    if not len(nodes):
        return None
    job_slots = np.zeros((len(profile.free), 1), np.int64)
    job_slots[JOB_SLOTS_INDEX] = 2 * ALL_JOB_SLOTS
    # An interval that is shorter than the allowed overlap starts after it ends, and then excludes nothing.
    return profile.build_reduced_step_function(nodes, np.minimum(start_times, end_times), end_times, job_slots)
