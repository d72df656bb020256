"""How much of each limit is in use, and which pending jobs would exceed one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import compress, repeat
from math import inf

import numpy as np

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.snapshot import Snapshot
from schedd.policy.eligibility.limit_rules import USAGE_CAPS, CounterKey, LimitRule
from schedd.policy.fairshare import FairshareUsage
from schedd.policy.job_sizes import JobSizeColumns
from schedd.policy.policy_table import PolicyTable


class LimitUsage:
    """A `row` indexes the pending jobs. `soft` selects the soft bounds of the limits instead of the hard ones."""

    def __init__(
        self,
        snapshot: Snapshot,
        policies: PolicyTable,
        pending_sizes: JobSizeColumns,
        fairshare_usage: FairshareUsage,
        now: int,
    ) -> None:
        """Count the active jobs of `snapshot`."""
        self._policies, self._sizes = policies, pending_sizes
        self._policy_ids = snapshot.pending.columns[JobColumn.CREDENTIALS]
        self._active_policy_ids = snapshot.active.columns[JobColumn.CREDENTIALS]
        self.used: defaultdict[CounterKey, float] = defaultdict(float)
        self._blocked_masks: dict[bool, dict[str, Mask]] = {}
        """A cache, by `soft` and by measure."""
        if policies.measures:
            self._active_sizes = JobSizeColumns.measure_active_jobs(snapshot, policies, now)
            self._count_active_jobs(snapshot.active.columns[JobColumn.SPECIAL])
            if "usage" in policies.measures or "usage_percent" in policies.measures:
                self._load_fairshare_usage(fairshare_usage)

    def _count_active_jobs(self, special_states: Ints) -> None:
        policies, table = self._policies, self._policies.limits

        def sum_by_rule(rows: Mask | slice) -> Floats:
            policy_ids, sizes = self._active_policy_ids[rows], self._active_sizes
            totals = [
                np.bincount(policy_ids, sizes[measure][rows], len(policies.entries)) for measure in policies.measures
            ]
            return np.array(totals, np.float64)[table.measure_ids, table.policy_ids]

        if table.counts_suspended.all() or not special_states.any():
            usage = sum_by_rule(slice(None))
        else:
            is_suspended, is_exiting = special_states == JobColumn.SUSPENDED, special_states == JobColumn.EXITING
            usage = sum_by_rule(~(is_suspended | is_exiting))
            usage += sum_by_rule(is_suspended) * table.counts_suspended + sum_by_rule(is_exiting) * table.counts_exiting
        used = (np.bincount(table.counter_ids, usage) + table.reserved_amounts).tolist()
        self.used.update(compress(zip(table.counter_keys, used, strict=True), used))

    def _load_fairshare_usage(self, fairshare_usage: FairshareUsage) -> None:
        for policy_id in np.flatnonzero(np.bincount(self._policy_ids)).tolist():
            for rule in self._policies.entries[policy_id].limits:
                if rule.measure in USAGE_CAPS.values():
                    usage = fairshare_usage.get_usage(rule.usage_key)
                    if rule.measure == "usage_percent":
                        # `get_remaining` must return the core-seconds that would raise the percentage to the cap.
                        fraction, total = rule.hard / 100, fairshare_usage.total
                        usage = rule.hard - (
                            (fraction * total - usage) / (1 - fraction) if total and fraction < 1 else inf
                        )
                    self.used[rule.counter_key] = usage

    def copy_usage(self) -> LimitUsage:
        """Return a copy to which jobs can be added without affecting this object."""
        result = copy(self)
        result.used, result._blocked_masks = self.used.copy(), self._blocked_masks.copy()
        return result

    def get_used(self, rule: LimitRule) -> float:
        return self.used.get(rule.counter_key, 0.0)

    def get_remaining(self, rule: LimitRule, soft: bool) -> float:
        return (rule.soft if soft else rule.hard) - self.used.get(rule.counter_key, 0.0)

    def _get_rules(self, row: int) -> tuple[LimitRule, ...]:
        return self._policies.entries[self._policy_ids.item(row)].limits

    def list_blocking_rules(self, row: int, soft: bool) -> list[LimitRule]:
        """Return the rules that starting the job at `row` would exceed."""
        rules, sizes = self._get_rules(row), self._sizes
        return [
            rule for rule in rules if (size := sizes[rule.measure].item(row)) and size > self.get_remaining(rule, soft)
        ]

    def is_within_limits(self, row: int, soft: bool) -> bool:
        return not self._policies.measures or not self.list_blocking_rules(row, soft)

    def get_node_rule(self, row: int) -> LimitRule | None:
        """Return the hard limit that leaves the job at `row` the fewest nodes; None if its nodes are unlimited."""
        rules = (rule for rule in self._get_rules(row) if rule.measure == "nodes" and rule.hard < inf)
        return min(rules, key=lambda rule: self.get_remaining(rule, soft=False), default=None)

    def add_job(self, row: int, node_count: int | None = None) -> None:
        """Count the job at `row` as running, on `node_count` nodes if that is known."""
        self._blocked_masks.clear()
        for rule in self._get_rules(row):
            size = self._sizes[rule.measure].item(row)
            self.used[rule.counter_key] += node_count if node_count and rule.measure == "nodes" else size

    def can_resume(self, active_row: int) -> bool:
        """Return whether the suspended job at `active_row` is within the limits that do not count suspended jobs."""
        return all(size <= self.get_remaining(rule, soft=False) for rule, size in self._list_resume_sizes(active_row))

    def add_resumed(self, active_row: int) -> None:
        """Count the suspended job at `active_row` as running."""
        for rule, size in self._list_resume_sizes(active_row):
            self._blocked_masks.clear()
            self.used[rule.counter_key] += size

    def _list_resume_sizes(self, active_row: int) -> list[tuple[LimitRule, float]]:
        return [
            (rule, size)
            for rule in self._policies.entries[self._active_policy_ids.item(active_row)].limits
            if rule.counted_jobs != "active" and (size := self._active_sizes[rule.measure].item(active_row))
        ]

    def list_blocked_rows(self, soft: bool) -> list[tuple[Mask, Callable[[int], LimitRule]]]:
        """Return, for each measure, the rows that exceed a limit and a function from policy id to that limit."""
        if (masks := self._blocked_masks.get(soft)) is None:
            masks = self._blocked_masks[soft] = dict(self._compute_blocked_masks(soft))
        return [(mask, partial(self._get_tightest_rule, measure, soft)) for measure, mask in masks.items()]

    def get_blocked_mask(self, soft: bool) -> Mask:
        """Return a new mask of the rows that exceed any limit."""
        result = np.zeros(len(self._policy_ids), np.bool_)
        for mask, _ in self.list_blocked_rows(soft):
            result |= mask
        return result

    def _compute_blocked_masks(self, soft: bool) -> Iterator[tuple[str, Mask]]:
        if not self._policies.measures:
            return
        table = self._policies.limits
        used = np.fromiter(map(self.used.get, table.counter_keys, repeat(0.0)), np.float64)
        remaining = (table.soft if soft else table.hard) - used[table.counter_ids]
        for measure, indexes in table.indexes_by_measure.items():
            min_remaining = np.full(len(self._policies.entries), inf)
            np.minimum.at(min_remaining, table.policy_ids[indexes], remaining[indexes])
            yield measure, self._sizes[measure] > np.maximum(min_remaining, 0)[self._policy_ids]

    def _get_tightest_rule(self, measure: str, soft: bool, policy_id: int) -> LimitRule:
        rules = [rule for rule in self._policies.entries[policy_id].limits if rule.measure == measure]
        return rules[0] if len(rules) == 1 else min(rules, key=lambda rule: self.get_remaining(rule, soft))


def find_rows_over_idle_limits(
    ranked_rows: Ints, policy_ids: Ints, policies: PolicyTable, sizes: JobSizeColumns, soft: bool
) -> dict[LimitRule, list[int]]:
    """Return, by idle limit, those of `ranked_rows` that exceed it together with the admitted rows before them."""
    used: defaultdict[CounterKey, float] = defaultdict(float)
    rows_by_rule: defaultdict[LimitRule, list[int]] = defaultdict(list)
    rows_by_full_policy: dict[int, list[int]] = {}  # A policy that has reached a job count admits no later row.
    for row, policy_id in zip(ranked_rows.tolist(), policy_ids[ranked_rows].tolist(), strict=True):
        if policy_id in rows_by_full_policy:
            rows_by_full_policy[policy_id].append(row)
            continue
        rules = policies.entries[policy_id].idle_limits
        for rule in rules:
            if used[rule.counter_key] + sizes[rule.measure].item(row) > (rule.soft if soft else rule.hard):
                rows_by_rule[rule].append(row)
                if rule.measure == "jobs":
                    rows_by_full_policy[policy_id] = rows_by_rule[rule]
                break
        else:
            for rule in rules:
                used[rule.counter_key] += sizes[rule.measure].item(row)
    return rows_by_rule
