"""The extension point for node constraints. `schedd.planner.filters` lists the filters."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol

from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import Job
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.planner.placement.allocator import ChunkAssignment, NodeAllocator
from schedd.planner.placement.equivalence import count_passing_rows, get_equivalence_classes, group_rows
from schedd.planner.resources.node_table import NodeTable
from schedd.planner.resources.profile import AvailabilityProfile, ResourceClaim
from schedd.planner.resources.reservation_index import ReservationIndex
from schedd.planner.resources.values import AvailableResources, Candidate, Placement
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.limit_usage import LimitUsage
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder

MAX_TESTED_GROUP_COUNT = 400
"""How many groups of similar jobs one filter tests when it assigns pending reasons."""


class NodeRejection(StrEnum):
    """Why a node takes no task of a job. The first that applies is reported."""

    UNSUITABLE = "unsuitable"
    """It lacks a property, or is outside the job's hosts, queue or partition."""
    TOO_SMALL = "too_small"
    DOWN = "down"
    OFFLINE = "offline"
    AVOIDED = "avoided"
    INSUFFICIENT = "short"
    """subject: the resource of which too little is free."""
    UNSHARED = "unshared"
    """Its resources are free, but its load or a sharing rule excludes the job."""
    RESERVED = "reserved"
    """subject: the reservation."""
    OUTSIDE = "outside"
    """The job must run in a reservation, which does not cover this node for long enough."""
    JOB_RESERVATION = "booked"
    """subject: the job for which it is reserved."""
    NONE = "none"


class NodeGroup(NamedTuple):
    rejection: NodeRejection
    subject: str
    nodes: Mask


class DepartingJob(NamedTuple):
    """An active job that is being stopped, or that could be."""

    job: Job
    policy_id: int
    claim: ResourceClaim
    """What stopping it frees."""
    end_time: int
    """When it would end otherwise."""
    ignored_stop_request: bool


class ResourceView(Protocol):
    """The read-only part of `ResourceState`, where each member is documented."""

    context: SchedulingContext
    now: int
    node_table: NodeTable
    reservation_index: ReservationIndex
    usable_nodes: Mask | None
    started_claims: list[tuple[ResourceClaim, int]]
    node_filters: list[NodeFilter]

    @property
    def idle(self) -> AvailableResources: ...
    @property
    def unreserved_amounts(self) -> Ints: ...
    def create_allocator(self, row: int, task_memory: int | None = None) -> NodeAllocator: ...
    def create_candidate(self, row: int, modified_job: Job | None = None) -> Candidate: ...
    def get_required_reservation_name(self, candidate: Candidate) -> str: ...
    def get_usable_nodes(self, row: int) -> Mask | None: ...
    def apply_node_filters(self, candidate: Candidate, available: AvailableResources) -> AvailableResources: ...
    def find_earliest_placement(self, candidate: Candidate) -> tuple[Placement, Ints] | None: ...


class FilterInputs(NamedTuple):
    context: SchedulingContext
    node_table: NodeTable
    reservation_index: ReservationIndex
    profile: AvailabilityProfile
    limit_usage: LimitUsage
    """`profile` and `limit_usage` follow the starts of the pass."""


class NodeFilter(ABC):
    """One node constraint, for one plan.

    A subclass implements `is_needed`, and the one method that expresses its constraint:

    - `filter_resources`, if it depends on the job and on what else runs. This is the usual case.
    - `filter_nodes`, with `restricted_rows`, if nodes are closed to a few jobs for the whole plan. A job that
      cannot fit on the other nodes then gets no job reservation.
    - `accepts_assignments`, if it concerns the chosen nodes as a set.

    The defaults of the other methods apply it to job reservations and preemption, and explain it.
    """

    rejection = NodeRejection.UNSHARED
    restricted_rows: Collection[int] = ()
    """The rows for which `filter_nodes` removes nodes."""

    def __init__(self, inputs: FilterInputs) -> None:
        self.context, self.node_table = inputs.context, inputs.node_table

    @classmethod
    @abstractmethod
    def is_needed(cls, inputs: FilterInputs) -> bool:
        """Return whether the filter can affect a plan with `inputs`. If not, it is not created."""

    # Filtering

    def filter_nodes(self, row: int, mask: Mask | None) -> Mask | None:
        """Return `mask` without the nodes that the job at `row` may not use at any time."""
        return mask

    def filter_resources(self, candidate: Candidate, available: AvailableResources) -> AvailableResources:
        """Return the part of `available` that `candidate` may use if it starts now."""
        return available._replace(mask=self.filter_nodes(candidate.row, available.mask))

    def filter_interval(
        self, candidate: Candidate, available: AvailableResources, start_time: int
    ) -> AvailableResources:
        """Return the part of `available` that `candidate` may use if it starts at `start_time`."""
        return self.filter_resources(candidate, available)

    def filter_after_preemption(
        self, candidate: Candidate, available: AvailableResources, departing: Sequence[DepartingJob]
    ) -> AvailableResources:
        """Return the part of `available` that `candidate` may use once the `departing` jobs have stopped."""
        return self.filter_resources(candidate, available)

    def filter_profile(self, candidate: Candidate, profile: AvailabilityProfile) -> AvailabilityProfile:
        """Return `profile` without the amounts that `candidate` may not use, for searches over time."""
        return profile

    def accepts_assignments(self, candidate: Candidate, assignments: list[ChunkAssignment]) -> bool:
        """Return whether `candidate` may have the nodes of `assignments` together."""
        return True

    def extend_future_placement(self, candidate: Candidate, placement: Placement) -> Placement:
        """Return `placement` with all that a job reservation for `candidate` must keep free."""
        return placement

    @cached_property
    def equivalence_keys(self) -> Ints:
        """By row, a small number that is equal for jobs which this filter treats alike."""
        return self.context.policy_ids

    # Notifications, for a filter that has state

    def record_start(self, candidate: Candidate, placement: Placement) -> None:  # noqa: B027
        """Record that `candidate` starts on `placement`."""

    def record_preemption(self, candidate: Candidate, placement: Placement) -> None:
        """Record that `candidate` will start on `placement` once its victims have stopped."""
        self.record_start(candidate, placement)

    def record_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:  # noqa: B027
        """Record that the profile has lost `claim` from `start_time` to `end_time`."""

    def record_release(self) -> None:  # noqa: B027
        """Record that the profile has gained resources."""

    # Explanation

    def is_rejected(self, resources: ResourceView, candidate: Candidate) -> bool:
        """Return whether this filter alone stops `candidate`, which fits in the idle `resources`."""
        return not candidate.can_fit(self.filter_resources(candidate, resources.idle))

    def can_be_bypassed(self, resources: ResourceView, candidate: Candidate) -> bool:
        """Return whether a strict order continues past `candidate`, which fits in the idle `resources`."""
        return False

    def get_pending_reason(self, row: int) -> PendingReason:
        """Return the reason of the job at `row`, which this filter rejects."""
        return PendingReason(ReasonCode.RESOURCES, "nodes")

    def assign_reasons(self, resources: ResourceView, reasons: PendingReasonBuilder, rows: Ints) -> None:
        """Assign a reason to those of `rows` that this filter rejects. All fit in the idle `resources`."""
        own_keys, task_memory = self.equivalence_keys, self.context.columns[JobColumn.TASK_MEMORY]
        keys = get_equivalence_classes(self.context) * (own_keys.max(initial=0) + 1) + own_keys
        for group in islice(group_rows(keys, rows, task_memory), MAX_TESTED_GROUP_COUNT):
            count = count_passing_rows(
                group, lambda row: not self.is_rejected(resources, resources.create_candidate(row))
            )
            if count < len(group):
                reasons.assign_reason(group[count:], self.get_pending_reason(group.item(count)))

    def explain_rejection(self, resources: ResourceView, candidate: Candidate) -> Iterator[NodeGroup]:
        """Yield the nodes of the idle `resources` that this filter denies to `candidate`."""
        available = self.filter_resources(candidate, resources.idle)
        yield NodeGroup(self.rejection, "", candidate.find_rejected_nodes(available))
