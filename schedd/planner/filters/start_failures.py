"""The node filter that retries a failed start on other nodes."""

from collections import defaultdict
from functools import cached_property
from typing import override

import numpy as np

from schedd.model.columnar.table import Ints, Mask
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES
from schedd.planner.filters.base import FilterInputs, NodeFilter, NodeRejection, ResourceView
from schedd.planner.resources.values import Candidate, intersect_masks
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder
from schedd.policy.start_failures import find_excluded_nodes


class StartFailureFilter(NodeFilter):
    """Keeps a job that a node has refused off the nodes that `find_excluded_nodes` names."""

    rejection = NodeRejection.AVOIDED

    def __init__(self, inputs: FilterInputs) -> None:
        super().__init__(inputs)
        context, indexes = self.context, self.node_table.cluster.node_indexes
        self._rows_by_exclusion: defaultdict[frozenset[str], list[int]] = defaultdict(list)
        for row, nodes in find_excluded_nodes(context.snapshot, context.state, context.now):
            self._rows_by_exclusion[nodes].append(row)
        self._masks: dict[int, Mask] = {}
        for nodes, rows in self._rows_by_exclusion.items():
            mask = ~self.node_table.build_mask(indexes[node] for node in nodes if node in indexes)
            self._masks |= dict.fromkeys(rows, mask)
        self.restricted_rows = self._masks.keys()

    @classmethod
    @override
    def is_needed(cls, inputs: FilterInputs) -> bool:
        snapshot, _, state, now, *_ = inputs.context
        return bool(state.deferrals) and any(find_excluded_nodes(snapshot, state, now))

    @override
    def filter_nodes(self, row: int, mask: Mask | None) -> Mask | None:
        return intersect_masks(mask, self._masks.get(row))

    @cached_property
    @override
    def equivalence_keys(self) -> Ints:
        keys = np.zeros(len(self.context.jobs), np.int64)
        for key, rows in enumerate(self._rows_by_exclusion.values(), 1):
            keys[rows] = key
        return keys

    @override
    def can_be_bypassed(self, resources: ResourceView, candidate: Candidate) -> bool:
        return candidate.row in self._masks

    @override
    def get_pending_reason(self, row: int) -> PendingReason:
        return PendingReason(ReasonCode.RESOURCES, CORES)

    @override
    def assign_reasons(self, resources: ResourceView, reasons: PendingReasonBuilder, rows: Ints) -> None:
        super().assign_reasons(resources, reasons, rows[self.equivalence_keys[rows] > 0])
