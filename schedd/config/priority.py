"""Settings that determine the order of pending jobs: urgency, priority weights, sort keys and fairshare."""

from datetime import date
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from schedd.config.fields import Count, Duration, Number, PositiveDuration, Section


class UrgencySettings(Section):
    width_weight: Annotated[float, Field(ge=0, le=1000)] = 3.0
    """The additional urgency of a job that needs the whole cluster."""
    patience: PositiveDuration = 30 * 3600
    """The wait time that triples a small job's urgency. Beyond it, urgency grows with the fourth power of the wait time."""
    crowd: Count = 20
    """The number of a user's short jobs that halves the urgency of all that user's jobs; twice as many divide it by 9. 0 disables this."""
    protect_after: Duration = 3 * 86400
    """Once the oldest job has waited this long, no other job may delay it."""
    max_factor: Annotated[float, Field(ge=1, le=1000)] = 4.0
    """The maximum factor by which fairshare and credential priority multiply or divide urgency."""
    factor_scale: Annotated[float, Field(gt=0)] = 50.0
    """The fairshare and credential priority, in points, that gives three quarters of the effect of `max_factor`."""


class FactorWeight(Section):
    weight: Number = 0
    """The multiplier of the value."""
    cap: Number = 0
    """The upper bound of the value, applied before the weight. 0: no cap."""


class EnabledFactorWeight(FactorWeight):
    weight: Number = 1
    """The multiplier of the value."""


class PrioritySettings(Section):
    credential: EnabledFactorWeight = EnabledFactorWeight()
    """Component: the sum of the next five factors."""
    user: EnabledFactorWeight = EnabledFactorWeight()
    """The user's `priority`."""
    group: EnabledFactorWeight = EnabledFactorWeight()
    """The group's `priority`."""
    account: EnabledFactorWeight = EnabledFactorWeight()
    """The account's `priority`."""
    queue: EnabledFactorWeight = EnabledFactorWeight()
    """The queue's `priority`, or else its Priority attribute on the server."""
    qos: EnabledFactorWeight = EnabledFactorWeight()
    """The QoS's `priority`."""

    fairshare: EnabledFactorWeight = EnabledFactorWeight()
    """Component: the sum of the next five factors."""
    fairshare_user: EnabledFactorWeight = EnabledFactorWeight()
    """How far the user is below its fairshare target."""
    fairshare_group: EnabledFactorWeight = EnabledFactorWeight()
    """How far the group is below its fairshare target."""
    fairshare_account: EnabledFactorWeight = EnabledFactorWeight()
    """How far the account is below its fairshare target."""
    fairshare_queue: EnabledFactorWeight = EnabledFactorWeight()
    """How far the queue is below its fairshare target."""
    fairshare_qos: EnabledFactorWeight = EnabledFactorWeight()
    """How far the QoS is below its fairshare target."""

    service: EnabledFactorWeight = EnabledFactorWeight()
    """Component: the sum of the next four factors."""
    queue_time: EnabledFactorWeight = EnabledFactorWeight()
    """The wait time in minutes."""
    expansion: FactorWeight = FactorWeight()
    """The expansion factor: (wait time + walltime) / walltime."""
    bypass: FactorWeight = FactorWeight()
    """The number of times that backfill has bypassed the job."""
    over_soft_limit: FactorWeight = FactorWeight()
    """1 if the job is over a soft limit."""

    target: EnabledFactorWeight = EnabledFactorWeight()
    """Component: the sum of the next two factors."""
    target_expansion: FactorWeight = FactorWeight()
    """Grows as the job nears its QoS's `expansion_target`."""
    target_queue_time: FactorWeight = FactorWeight()
    """Grows as the job nears its QoS's `queue_time_target`."""

    resources: EnabledFactorWeight = EnabledFactorWeight()
    """Component: the sum of the next ten factors."""
    nodes: FactorWeight = FactorWeight()
    """The requested node count. With `placement.pack_nodes`, 0 for a request of one core per node."""
    cores: FactorWeight = FactorWeight()
    """The requested core count."""
    memory: FactorWeight = FactorWeight()
    """The requested memory in MB."""
    swap: FactorWeight = FactorWeight()
    """The requested swap in MB."""
    disk: FactorWeight = FactorWeight()
    """The requested disk space in MB."""
    walltime: FactorWeight = FactorWeight()
    """The requested walltime in seconds."""
    core_seconds: FactorWeight = FactorWeight()
    """Cores times walltime in seconds."""
    core_equivalents: FactorWeight = FactorWeight()
    """The job's largest fraction of the cluster's cores, memory, swap or disk, times the cluster's core count."""
    user_cores: FactorWeight = FactorWeight()
    """The cores allocated to the user's running jobs."""
    user_jobs: FactorWeight = FactorWeight()
    """The number of the user's running jobs."""

    shortest_walltime: Duration = 120
    """The minimum walltime in the divisor of `expansion`."""
    negative: Literal["allow", "raise_to_one", "block"] = "allow"
    """`allow` keeps a priority below 1, `raise_to_one` raises it to 1, and `block` blocks a job whose priority is below 0."""


SortKey = Literal[
    "shortest_cpu_time",
    "longest_cpu_time",
    "smallest_memory",
    "largest_memory",
    "highest_priority",
    "lowest_priority",
    "shortest_walltime",
    "longest_walltime",
    "fairshare",
]


class SortingSettings(Section):
    keys: tuple[SortKey, ...] = ()
    """Sort by these keys in order, then by submit time. The priority keys use the job's own priority, from `qsub -p`."""
    queues: Literal["merged", "one_by_one", "round_robin"] = "merged"
    """Rank the jobs of all queues together, one queue after another, or one job from each queue in turn."""
    by_queue_priority: bool = True
    """Order queues by their priority instead of the server's order."""
    strict_within_queue: bool = False
    """If a job cannot start, no later job of its queue starts."""
    starving_after: Duration | None = None
    """Jobs that have waited this long rank first, oldest first. The first of them that cannot start gets a job reservation."""


Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
TimeOfDay = Annotated[Duration, Field(le=86400)]


class OffPeakSettings(Section):
    sorting: SortingSettings
    """Replaces `[sorting]` outside peak hours."""
    peak_hours: dict[Weekday, tuple[TimeOfDay, TimeOfDay]] = {}
    """The local start and end of each day's peak hours. An end before the start wraps around midnight. An omitted day has no peak hours."""
    holidays: tuple[date, ...] = ()
    """Dates without peak hours."""


class ShareTreeNode(Section):
    parent: str | None = None
    """The name of the parent entry. Unset: the root."""
    shares: Count = 1
    """The entry's weight relative to the other children of its parent."""


class FairshareSettings(Section):
    measure: Literal["off", "cores", "core_equivalents", "cpu_time"] = "off"
    """The usage to charge: allocated cores, allocated core equivalents, or CPU time used."""
    window: PositiveDuration = 86400
    """The length of a window. Windows start at multiples of it since the Unix epoch."""
    depth: Annotated[int, Field(ge=1, le=1000)] = 14
    """The number of windows that count, including the current one."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.8
    """The weight of each window relative to the next newer one."""
    relative: bool = False
    """Compute the score as 1 - usage / target instead of target - usage in percent."""
    tree: dict[str, ShareTreeNode] = {}
    """A share tree for users without a `fairshare_target`. Its leaves are users."""
    unlisted_shares: Count = 1
    """Root-level shares that are split equally among users who are not in the tree. 0: those users score 0."""

    @model_validator(mode="after")
    def _validate_tree(self) -> Self:
        for name, node in self.tree.items():
            visited_names = {name}
            while node.parent is not None:
                if node.parent not in self.tree:
                    raise ValueError(f"the parent {node.parent!r} is not in the tree")
                if node.parent in visited_names:
                    raise ValueError(f"{node.parent!r} is its own ancestor in the tree")
                visited_names.add(node.parent)
                node = self.tree[node.parent]
        return self
