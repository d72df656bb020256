"""The node filter for limits on the number of nodes."""

from typing import override

from schedd.model.columnar.table import Ints
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.planner.filters.base import FilterInputs, NodeFilter, ResourceView
from schedd.planner.placement.allocator import ChunkAssignment, rank_by_task_capacity
from schedd.planner.resources.values import Candidate
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


class NodeLimitFilter(NodeFilter):
    """A request for cores alone has no node count until it is placed, so such limits are applied here."""

    def __init__(self, inputs: FilterInputs) -> None:
        super().__init__(inputs)
        self._limit_usage = inputs.limit_usage

    @classmethod
    @override
    def is_needed(cls, inputs: FilterInputs) -> bool:
        return "nodes" in inputs.context.policies.measures

    @override
    def accepts_assignments(self, candidate: Candidate, assignments: list[ChunkAssignment]) -> bool:
        rule, job_override = self._limit_usage.get_node_rule(candidate.row), self.context.overrides.get(candidate.row)
        if rule is None or (job_override and job_override.force_run and job_override.force_run.ignore_limits):
            return True
        return len({assignment.node for assignment in assignments}) <= self._limit_usage.get_remaining(rule, soft=False)

    @override
    def is_rejected(self, resources: ResourceView, candidate: Candidate) -> bool:
        if self._limit_usage.get_node_rule(candidate.row) is None:
            return False
        free, mask, _ = resources.idle
        assignments = candidate.allocator.assign_chunks(free, mask, rank_by_task_capacity)
        return assignments is None or not self.accepts_assignments(candidate, assignments)

    @override
    def can_be_bypassed(self, resources: ResourceView, candidate: Candidate) -> bool:
        return self.is_rejected(resources, candidate)

    @override
    def get_pending_reason(self, row: int) -> PendingReason:
        rule = self._limit_usage.get_node_rule(row)
        assert rule is not None
        return rule.get_reason(ReasonCode.LIMIT)

    @override
    def assign_reasons(self, resources: ResourceView, reasons: PendingReasonBuilder, rows: Ints) -> None:
        super().assign_reasons(resources, reasons, rows[self.context.cores[rows] > 1])
