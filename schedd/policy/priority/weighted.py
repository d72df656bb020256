"""Maui's weighted priority: a sum of components, each a sum of factors. Every term is `weight * min(cap, value)`."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple, override

import numpy as np

from schedd.config.priority import FactorWeight
from schedd.config.settings import Config
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Floats, Ints
from schedd.model.requests import CORES, DISK, MEMORY, SWAP
from schedd.model.reservations import CREDENTIAL_TYPES
from schedd.model.units import MEBIBYTE
from schedd.policy.context import SchedulingContext
from schedd.policy.job_sizes import JobSizeColumns
from schedd.policy.priority.base import PriorityPolicy, RankExplanation, add_priority_offsets

MAX_PRIORITY = 1e9
"""The maximum of a computed priority. A system priority is added to it."""
MAX_COUNTED_WALLTIME = 100 * 86400 - 1
"""Priorities use this walltime for a job that has a longer one, or none."""

COMPONENTS = {
    "credential": CREDENTIAL_TYPES,
    "fairshare": tuple(f"fairshare_{credential}" for credential in CREDENTIAL_TYPES),
    "service": ("queue_time", "expansion", "bypass", "over_soft_limit"),
    "target": ("target_expansion", "target_queue_time"),
    "resources": (
        "nodes",
        CORES,
        MEMORY,
        SWAP,
        DISK,
        "walltime",
        "core_seconds",
        "core_equivalents",
        "user_cores",
        "user_jobs",
    ),
}
"""The factors of each component. All these names are keys of the `[priority]` settings."""
CREDENTIAL_COMPONENTS = ("credential", "fairshare")
"""The components that depend only on a job's credentials."""


class PriorityFactor(NamedTuple):
    """The arrays are by policy id for a factor of CREDENTIAL_COMPONENTS, and otherwise by row."""

    component: str
    name: str
    values: Floats | Ints
    points: Floats
    """`values` after the factor's cap and weight."""


class WeightedPriority(PriorityPolicy):
    @override
    def compute_priorities(self) -> Floats:
        priorities: Floats = np.minimum(np.trunc(compute_total_points(self.context)), MAX_PRIORITY)
        return np.maximum(priorities, 1) if self.context.config.priority.negative == "raise_to_one" else priorities

    @override
    def explain_rank(self, row: int) -> RankExplanation:
        points = compute_component_points(self.context)
        return RankExplanation(points={name: column.item(row) for name, column in points.items()})


def compute_factors(context: SchedulingContext, components: Collection[str] = COMPONENTS) -> Iterator[PriorityFactor]:
    """Yield the factors of `components` that can contribute to a priority in `context`."""
    policies = context.policies
    credential_values = {
        "credential": policies.priorities if policies.has_priorities else None,
        "fairshare": context.fairshare_usage.compute_scores(policies),
    }
    for component, name, settings, has_qos_weight in _list_enabled_factors(context.config):
        if component not in components:
            continue
        if component in credential_values:
            if (values_by_type := credential_values[component]) is None:
                continue
            values = values_by_type[COMPONENTS[component].index(name)]
        else:
            values = _FACTOR_FUNCTIONS[name](context) if name in _FACTOR_FUNCTIONS else _get_job_sizes(context, name)
        weight = settings.weight + _get_qos_setting(context, f"{name}_weight") if has_qos_weight else settings.weight
        yield PriorityFactor(component, name, values, _apply_cap(values, settings) * weight)


def compute_component_points(context: SchedulingContext, components: Collection[str] = COMPONENTS) -> dict[str, Floats]:
    """Return each row's points for each of `components`, after the component's cap and weight."""
    sums: dict[str, Floats] = {}
    for component, _, _, points in compute_factors(context, components):
        sums[component] = sums[component] + points if component in sums else points
    for component, points in sums.items():
        settings = getattr(context.config.priority, component)
        points = _apply_cap(points, settings) * settings.weight
        sums[component] = points[context.policy_ids] if component in CREDENTIAL_COMPONENTS else points
    return sums


def compute_total_points(context: SchedulingContext, components: Collection[str] = COMPONENTS) -> Floats:
    """Return each row's sum of `components` and of the offset that an admin has set."""
    total = sum(compute_component_points(context, components).values(), np.zeros(len(context.jobs)))
    return add_priority_offsets(context, total)


def compute_credential_priorities(context: SchedulingContext) -> list[float]:
    """Return the credential component by policy id. Unlike the other components, it is constant over time."""
    total = np.zeros(len(context.policies.entries))
    for factor in compute_factors(context, ("credential",)):
        total += factor.points
    priorities: list[float] = (total * context.config.priority.credential.weight).tolist()
    return priorities


def compute_expansion(context: SchedulingContext) -> Floats:
    """Return each row's expansion factor: (wait + walltime) / walltime."""
    walltime = _get_counted_walltime(context)
    return (context.wait_seconds + walltime) / walltime.clip(context.config.priority.shortest_walltime)


@lru_cache(maxsize=4)
def _list_enabled_factors(config: Config) -> list[tuple[str, str, FactorWeight, bool]]:
    """Return the component, name and settings of each factor with a weight, and whether a QoS adds to that."""
    factors = []
    for component, names in COMPONENTS.items():
        for name in names:
            settings: FactorWeight = getattr(config.priority, name)
            has_qos_weight = any(getattr(qos, f"{name}_weight", 0) for qos in config.qos.values())
            if getattr(config.priority, component).weight and (settings.weight or has_qos_weight):
                factors.append((component, name, settings, has_qos_weight))
    return factors


def _apply_cap(values: Floats | Ints, settings: FactorWeight) -> Floats | Ints:
    return np.minimum(values, settings.cap) if settings.cap else values


def _get_qos_setting(context: SchedulingContext, field: str) -> Floats:
    return context.policies.build_column(lambda policy: getattr(policy.qos, field) or 0)[context.policy_ids]


def _get_job_sizes(context: SchedulingContext, measure: str) -> Floats:
    return context.sizes[measure] / MEBIBYTE if measure in (MEMORY, SWAP, DISK) else context.sizes[measure]


def _get_counted_walltime(context: SchedulingContext) -> Ints:
    return np.minimum(context.walltime, MAX_COUNTED_WALLTIME)


def _get_node_counts(context: SchedulingContext) -> Floats:
    """As in Maui, a request for single cores that may be packed counts as 0 nodes."""
    counts = context.sizes["nodes"]
    return np.where(counts == context.cores, 0, counts) if context.config.placement.pack_nodes else counts


def _get_bypass_counts(context: SchedulingContext) -> Ints:
    counts = context.wait_times.bypass_counts
    return np.zeros_like(context.policy_ids) if counts is None else counts


def _compute_target_factor(targets: Floats, values: Floats) -> Floats:
    """Return the inverse square of the distance of `values` below `targets`, and 0 where there is no target."""
    return np.where(targets, np.maximum(targets - values, 0.0001) ** -2.0, 0.0)


def _sum_user_active_jobs(context: SchedulingContext, measure: str) -> Floats:
    """Return, by row, the total `measure` of the active jobs of the row's user."""
    user_ids, active_policy_ids = (
        context.policies.get_credential_ids("user"),
        context.snapshot.active.columns[JobColumn.CREDENTIALS],
    )
    sizes = JobSizeColumns.measure_active_jobs(context.snapshot, context.policies, context.now)[measure]
    totals = np.bincount(user_ids[active_policy_ids], sizes, len(user_ids))
    return totals[user_ids[context.policy_ids]].astype(np.float64)


_FACTOR_FUNCTIONS: dict[str, Callable[[SchedulingContext], Floats | Ints]] = {
    "queue_time": lambda context: context.wait_seconds / 60,
    "expansion": compute_expansion,
    "bypass": _get_bypass_counts,
    "over_soft_limit": lambda context: context.limit_usage.get_blocked_mask(soft=True).astype(np.int64),
    "target_expansion": lambda context: _compute_target_factor(
        _get_qos_setting(context, "expansion_target"), compute_expansion(context)
    ),
    "target_queue_time": lambda context: _compute_target_factor(
        _get_qos_setting(context, "queue_time_target") / 60, context.wait_seconds / 60
    ),
    "nodes": _get_node_counts,
    "walltime": _get_counted_walltime,
    "core_seconds": lambda context: context.sizes[CORES] * _get_counted_walltime(context),
    "user_cores": lambda context: _sum_user_active_jobs(context, CORES),
    "user_jobs": lambda context: _sum_user_active_jobs(context, "jobs"),
}
