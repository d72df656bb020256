"""The node filter for per-user rules on a node: single-user nodes, and a user's jobs and cores per node."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import override

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import AllocationColumn, JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.requests import Sharing
from schedd.planner.filters.base import DepartingJob, FilterInputs, NodeFilter
from schedd.planner.resources.profile import ResourceClaim
from schedd.planner.resources.values import AvailableResources, Candidate, Placement


class UserSharingFilter(NodeFilter):
    def __init__(self, inputs: FilterInputs) -> None:
        super().__init__(inputs)
        allocations, policies = self.context.snapshot.allocations, self.context.policies
        nodes, policy_ids = allocations.columns[[AllocationColumn.NODE, AllocationColumn.CREDENTIALS]]
        amounts = allocations.columns[AllocationColumn.AMOUNTS :]
        self._user_ids = policies.get_credential_ids("user")
        self._allocations = np.array([self._user_ids[policy_ids], nodes, amounts[CORES_INDEX]])[
            :, amounts[JOB_SLOTS_INDEX] > 0
        ]
        """The user id, the node and the core count of each allocation that is not suspended."""
        self._job_counts = np.bincount(self._allocations[1], minlength=self.node_table.node_count)
        self._single_user_mask = self.node_table.single_user.copy()
        for job, node, policy_id in zip(allocations.items, nodes.tolist(), policy_ids.tolist(), strict=True):
            if job.request.sharing is Sharing.SAME_USER or policies.entries[policy_id].constraints.same_user:
                self._single_user_mask[node] = True
        self._usage_by_user: dict[int, Ints] = {}

    @classmethod
    @override
    def is_needed(cls, inputs: FilterInputs) -> bool:
        context = inputs.context
        return (
            inputs.node_table.has_user_rules
            or context.policies.has_same_user_entries
            or context.snapshot.interners.has_same_user_shape
        )

    @override
    def filter_resources(self, candidate: Candidate, available: AvailableResources) -> AvailableResources:
        job_counts, cores = self._get_user_usage(candidate.policy_id)
        mask = (job_counts == self._job_counts) | ~self._get_single_user_mask(candidate)
        available = _limit_cores(available, self.node_table.max_user_cores - cores)
        return available.restrict_nodes(mask & (job_counts < self.node_table.max_user_jobs))

    @override
    def filter_interval(
        self, candidate: Candidate, available: AvailableResources, start_time: int
    ) -> AvailableResources:
        """It is unknown whose jobs a node will run at `start_time`, so a single-user node must be empty."""
        mask = (available.free[JOB_SLOTS_INDEX] == ALL_JOB_SLOTS) | ~self._get_single_user_mask(candidate)
        return _limit_cores(available, self.node_table.max_user_cores).restrict_nodes(mask)

    @override
    def filter_after_preemption(
        self, candidate: Candidate, available: AvailableResources, departing: Sequence[DepartingJob]
    ) -> AvailableResources:
        vacated = copy(self)
        vacated._job_counts = self._job_counts.copy()
        vacated._usage_by_user = {user_id: usage.copy() for user_id, usage in self._usage_by_user.items()}
        for job in departing:
            vacated._count_job(job.policy_id, job.claim, -1)
        return vacated.filter_resources(candidate, available)

    @override
    def extend_future_placement(self, candidate: Candidate, placement: Placement) -> Placement:
        """All job slots of single-user nodes are reserved, so that no other user's job is left on them."""
        nodes, amounts = placement.claim.nodes, placement.claim.amounts.copy()
        amounts[JOB_SLOTS_INDEX, self._get_single_user_mask(candidate)[nodes]] = ALL_JOB_SLOTS
        return placement._replace(claim=ResourceClaim(nodes, amounts))

    @cached_property
    @override
    def equivalence_keys(self) -> Ints:
        shapes = self.context.snapshot.interners.shapes.values[:]
        is_same_user = np.array([shape.sharing is Sharing.SAME_USER for shape in shapes], np.int64)
        return self.context.policy_ids * 2 + is_same_user[self.context.columns[JobColumn.SHAPE]]

    @override
    def record_start(self, candidate: Candidate, placement: Placement) -> None:
        self._count_job(candidate.policy_id, placement.claim, 1)
        self._single_user_mask[placement.claim.nodes] |= candidate.allocator.request.same_user

    def _get_single_user_mask(self, candidate: Candidate) -> Mask:
        """Return the nodes that `candidate` may not share with another user."""
        return self._single_user_mask | candidate.allocator.request.same_user

    def _get_user_usage(self, policy_id: int) -> Ints:
        """Return the job counts and the core counts, by node, of the user of `policy_id`."""
        user_id = self._user_ids.item(policy_id)
        if user_id not in self._usage_by_user:
            _, nodes, cores = self._allocations[:, self._allocations[0] == user_id]
            counts = [np.bincount(nodes, weights, self.node_table.node_count) for weights in (None, cores)]
            self._usage_by_user[user_id] = np.array(counts, np.int64)
        return self._usage_by_user[user_id]

    def _count_job(self, policy_id: int, claim: ResourceClaim, sign: int) -> None:
        job_counts, cores = self._get_user_usage(policy_id)
        job_counts[claim.nodes] += sign
        cores[claim.nodes] += sign * claim.amounts[CORES_INDEX]
        self._job_counts[claim.nodes] += sign


def _limit_cores(available: AvailableResources, max_cores: Ints) -> AvailableResources:
    free = available.free.copy()
    np.minimum(free[CORES_INDEX], max_cores, out=free[CORES_INDEX])
    return available._replace(free=free)
