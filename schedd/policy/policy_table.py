"""The effective policies of all credentials in a snapshot, as a list and as arrays. Tables are cached across plans.

A policy id is the interned id of a `JobCredentials`, as in `JobColumn.CREDENTIALS`.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from math import inf

import numpy as np

from schedd.config.credentials import JobFlag
from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.columnar.job_columns import Interner, InternTables, JobColumn
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.model.reservations import CREDENTIAL_TYPES
from schedd.model.snapshot import Snapshot
from schedd.model.state import TOTAL
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.effective import EffectivePolicy, NodeConstraints
from schedd.policy.eligibility.limit_rules import CounterKey, LimitRule
from schedd.policy.policy_cache import PolicyCache

_SCORE_BOUNDS = {"target": (-inf, inf), "floor": (0, inf), "ceiling": (-inf, 0)}


class LimitTable:
    """Arrays with one element for each rule in the `limits` of each policy."""

    def __init__(self, policies: list[EffectivePolicy], measures: list[str]) -> None:
        rules = [rule for policy in policies for rule in policy.limits]
        self.policy_ids = np.arange(len(policies)).repeat([len(policy.limits) for policy in policies])
        self.measure_ids = np.array([measures.index(rule.measure) for rule in rules], np.int64)
        self.indexes_by_measure = {
            name: np.flatnonzero(self.measure_ids == index) for index, name in enumerate(measures)
        }
        self.soft, self.hard = np.array([(rule.soft, rule.hard) for rule in rules], np.float64).T
        self.counts_suspended = np.array([rule.counted_jobs == "active" for rule in rules], np.bool_)
        self.counts_exiting = np.array([rule.counted_jobs != "running" for rule in rules], np.bool_)
        counters = Interner[CounterKey]()
        self.counter_ids = np.array([counters.intern_value(rule.counter_key) for rule in rules], np.int64)
        self.counter_keys = counters.values
        self.reserved_amounts = np.zeros(len(self.counter_keys))
        """This and `counter_keys` are indexed by counter id."""
        self.reserved_amounts[self.counter_ids] = [rule.reserved_amount for rule in rules]


class TargetTable:
    """Arrays with one element for each fairshare target of each policy."""

    def __init__(self, policies: list[EffectivePolicy]) -> None:
        entries = [
            (type_index, policy_id, f"{credential}:{policy.credentials[credential]}", target)
            for policy_id, policy in enumerate(policies)
            for type_index, (credential, target) in enumerate(zip(CREDENTIAL_TYPES, policy.targets, strict=True))
            if target is not None and target.kind in _SCORE_BOUNDS
        ]
        self.score_indexes = tuple(np.array([entry[:2] for entry in entries], np.int64).reshape(-1, 2).T)
        """The indexes into CREDENTIAL_TYPES, and the policy ids."""
        self.usage_keys = [key for _, _, key, _ in entries]
        self.percents = np.array([target.value for *_, target in entries], np.float64)
        self.score_bounds = np.array([_SCORE_BOUNDS[target.kind] for *_, target in entries]).reshape(-1, 2).T


class ChargeTable:
    """Arrays with one element for each usage key to which each policy's jobs are charged."""

    def __init__(self, policies: list[EffectivePolicy]) -> None:
        keys_by_policy = [(TOTAL, *map(":".join, policy.credentials.items())) for policy in policies]
        interner = Interner[str]()
        self.key_ids = np.array([interner.intern_value(key) for keys in keys_by_policy for key in keys], np.int64)
        self.usage_keys = interner.values
        """By key id."""
        self.policy_ids = np.arange(len(policies)).repeat(list(map(len, keys_by_policy)))
        factors = [1.0 if policy.queue.charge_factor is None else policy.queue.charge_factor for policy in policies]
        self.factors = np.array(factors)[self.policy_ids]


class PolicyTable:
    """`entries` and the arrays are indexed by policy id. The summary attributes let a plan skip unused features."""

    def __init__(self, entries: list[EffectivePolicy], config: Config) -> None:
        self.entries, self.config = entries, config
        self.flags = frozenset().union(*(policy.flags for policy in entries))
        self.measures = sorted({rule.measure for policy in entries for rule in policy.limits})
        self.has_blocked_entries = any(policy.block_reason for policy in entries)
        self.has_required_reservations = any(policy.reservation is not None for policy in entries)
        self.has_same_user_entries = any(policy.constraints.same_user for policy in entries)
        self.has_default_walltimes = any(policy.default_walltime for policy in entries)
        self.has_idle_limits = any(policy.idle_limits for policy in entries)
        self.has_soft_limits = any(
            rule.soft < rule.hard for policy in entries for rule in (*policy.limits, *policy.idle_limits)
        )
        interner = Interner[NodeConstraints]()
        self.constraint_ids = np.array([interner.intern_value(policy.constraints) for policy in entries], np.int64)
        self.constraints = interner.values
        """By constraint id."""
        self._flag_masks: dict[JobFlag, Mask] = {}
        self._credential_ids: dict[str, Ints] = {}

    def build_column(self, get_value: Callable[[EffectivePolicy], float]) -> Floats:
        return np.array([get_value(policy) for policy in self.entries], np.float64)

    def get_flag_mask(self, flag: JobFlag) -> Mask:
        if flag not in self._flag_masks:
            self._flag_masks[flag] = np.array([flag in policy.flags for policy in self.entries], np.bool_)
        return self._flag_masks[flag]

    def get_credential_ids(self, field: str) -> Ints:
        """Return ids that are equal for policies whose `JobCredentials` are equal in `field`, such as "user"."""
        if field not in self._credential_ids:
            interner, names = Interner[str](), (getattr(policy.job_credentials, field) for policy in self.entries)
            self._credential_ids[field] = np.fromiter(map(interner.intern_value, names), np.int64)
        return self._credential_ids[field]

    def get_walltimes(self, columns: Ints) -> Ints:
        """Return `EffectivePolicy.get_walltime` for every row of the job table that has `columns`."""
        walltimes: Ints = columns[JobColumn.WALLTIME]
        if not self.has_default_walltimes:
            return walltimes
        return np.where(
            walltimes < UNLIMITED_WALLTIME, walltimes, self._default_walltimes[columns[JobColumn.CREDENTIALS]]
        )

    @cached_property
    def _default_walltimes(self) -> Ints:
        return np.array([policy.default_walltime or UNLIMITED_WALLTIME for policy in self.entries], np.int64)

    @cached_property
    def limits(self) -> LimitTable:
        return LimitTable(self.entries, self.measures)

    @cached_property
    def targets(self) -> TargetTable:
        return TargetTable(self.entries)

    @cached_property
    def charges(self) -> ChargeTable:
        return ChargeTable(self.entries)

    @cached_property
    def priorities(self) -> Floats:
        """By credential type and policy id."""
        return np.array([policy.priorities for policy in self.entries], np.float64).reshape(-1, len(CREDENTIAL_TYPES)).T

    @cached_property
    def has_priorities(self) -> bool:
        return bool(self.priorities.any())

    @cached_property
    def job_size_limits(self) -> dict[str, tuple[Floats, dict[int, LimitRule]]]:
        """By measure and then by policy id, the maximum size of one job, and the rule that sets it."""
        limits: dict[str, tuple[Floats, dict[int, LimitRule]]] = {}
        for policy_id, policy in enumerate(self.entries):
            for rule in (rule for rule in policy.size_limits if rule.hard < inf):
                if rule.measure not in limits:
                    limits[rule.measure] = np.full(len(self.entries), inf), {}
                max_sizes, rules = limits[rule.measure]
                if rule.hard < max_sizes[policy_id]:
                    max_sizes[policy_id], rules[policy_id] = rule.hard, rule
        # A job's reason is the first measure that it exceeds, which must not depend on the order of the policies.
        return dict(sorted(limits.items()))


def get_policy_table(snapshot: Snapshot, config: Config) -> PolicyTable:
    """Return the policies under `config` of all credentials that `snapshot` has interned so far."""
    return _build_table(config, snapshot.cluster, snapshot.interners, len(snapshot.interners.credentials.values))


@lru_cache(maxsize=4)
def _build_table(config: Config, cluster: Cluster, interners: InternTables, policy_count: int) -> PolicyTable:
    cache = _get_policy_cache(config, cluster)
    return PolicyTable([cache[credentials] for credentials in interners.credentials.values[:policy_count]], config)


_get_policy_cache = lru_cache(maxsize=4)(PolicyCache)
