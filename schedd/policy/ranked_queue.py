"""Ranking the pending jobs, and the rules that depend on their rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.state import PackedWaitTimes
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.check import BlockReasons, WaitEffect
from schedd.policy.eligibility.limit_usage import LimitUsage, find_rows_over_idle_limits
from schedd.policy.priority import PRIORITY_POLICIES
from schedd.policy.priority.base import PriorityPolicy
from schedd.policy.priority.weighted import MAX_PRIORITY

_PACKED_SORT_THRESHOLD = 2000
_ROW_BITS = 28


class RankedQueue(NamedTuple):
    context: SchedulingContext
    """With the waits of blocked jobs restarted, as the priorities were computed."""
    block_reasons: BlockReasons
    priority_policy: PriorityPolicy
    priorities: Floats
    order: Ints
    """Every row, highest rank first."""
    eligible_rows: Ints
    """The rows that are not blocked, highest rank first."""

    def find_rows_over_soft_limits(self, limit_usage: LimitUsage) -> Mask:
        """Return the jobs that only backfill may start, given `limit_usage`."""
        context, mask = self.context, limit_usage.get_blocked_mask(soft=True)
        if any(rule.soft < rule.hard for policy in context.policies.entries for rule in policy.idle_limits):
            ranked_rows = self.eligible_rows[~mask[self.eligible_rows]]
            rows_by_rule = find_rows_over_idle_limits(
                ranked_rows, context.policy_ids, context.policies, context.sizes, True
            )
            for rows in rows_by_rule.values():
                mask[rows] = True
        return mask

    def pack_wait_times(self, limit_usage: LimitUsage, backfilled_rows: Sequence[int]) -> PackedWaitTimes:
        """Return the wait times to store after a pass that left `limit_usage` and started `backfilled_rows`."""
        context, paused_mask, bypass_counts = self.context, None, None
        mode, wait_times = context.config.scheduling.wait_counts, context.wait_times
        if mode != "always" and (context.policies.measures or len(self.eligible_rows) < len(self.order)):
            paused_mask = _find_paused_waits(self.block_reasons, mode) | limit_usage.get_blocked_mask(soft=False)
            if mode != "while_eligible":
                wait_times = wait_times.restart_waits(paused_mask)
        if backfilled_rows and context.config.priority.bypass.weight:
            bypass_counts = np.zeros(len(self.order), np.int64)
            bypass_counts[backfilled_rows] = 1
            bypass_counts[self.order[::-1]] = bypass_counts[self.order[::-1]].cumsum()
            bypass_counts *= self.block_reasons.unassigned_mask
        return wait_times.pack_state(paused_mask, bypass_counts)


def rank_jobs(context: SchedulingContext, block_reasons: BlockReasons) -> RankedQueue:
    """Rank the jobs of `context`. Those that their priority or rank blocks are added to `block_reasons`."""
    settings = context.config.scheduling
    if settings.wait_counts != "always" and np.count_nonzero(block_reasons.reason_ids):
        if settings.wait_counts == "while_eligible":
            restart_mask = block_reasons.get_wait_effects() == WaitEffect.RESTARTED
        else:
            restart_mask = _find_paused_waits(block_reasons, settings.wait_counts)
        context = context._replace(wait_times=context.wait_times.restart_waits(restart_mask))

    priority_policy = PRIORITY_POLICIES[settings.order](context, block_reasons.unassigned_mask)
    priorities = priority_policy.compute_priorities()
    for row, job_override in context.overrides.items():
        if job_override.system_priority:
            priorities[row] = MAX_PRIORITY + job_override.system_priority
    if context.config.priority.negative == "block":
        block_reasons.assign_reason(np.flatnonzero(priorities < 0), PendingReason(ReasonCode.NEGATIVE_PRIORITY))
        # The wait must continue to count, because it is what raises the priority above 0.
        block_reasons.record_wait_effect(WaitEffect.NONE)

    order = sort_by_priority(priorities)
    rows = order[block_reasons.reason_ids[order] == 0]
    if context.policies.has_idle_limits:
        soft = settings.backfill == "none"
        rows_by_rule = find_rows_over_idle_limits(rows, context.policy_ids, context.policies, context.sizes, soft)
        for rule, excess_rows in rows_by_rule.items():
            block_reasons.assign_reason(excess_rows, rule.get_reason(ReasonCode.LIMIT, soft))
        block_reasons.record_wait_effect(WaitEffect.LIMITED)
        rows = rows[block_reasons.reason_ids[rows] == 0]
    return RankedQueue(context, block_reasons, priority_policy, priorities, order, rows)


def sort_by_priority(priorities: Floats) -> Ints:
    """Return the rows in order of descending `priorities`; equal ones stay in row order."""
    if _PACKED_SORT_THRESHOLD < len(priorities) < 1 << _ROW_BITS and np.abs(priorities).max() < 1 << (62 - _ROW_BITS):
        integers = priorities.astype(np.int64)
        if np.array_equal(integers, priorities):
            # An unstable sort of integers with the row in their low bits is several times faster.
            return np.sort(np.arange(len(integers)) - (integers << _ROW_BITS)) & ((1 << _ROW_BITS) - 1)
    return (-priorities).argsort(kind="stable")


def _find_paused_waits(block_reasons: BlockReasons, mode: str) -> Mask:
    """Return the jobs whose wait does not count under `mode`, a value of `scheduling.wait_counts`."""
    effects = block_reasons.get_wait_effects()
    return effects == WaitEffect.LIMITED if mode == "since_limit" else effects != WaitEffect.NONE
