"""The values that the scheduling pass, the resource state and the node filters exchange."""

from typing import NamedTuple

from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import Job
from schedd.model.requests import Allocation
from schedd.planner.placement.allocator import NodeAllocator
from schedd.planner.resources.profile import ResourceClaim
from schedd.planner.resources.reservation_index import ReservationAccess


class AvailableResources(NamedTuple):
    """What a job may use for its whole walltime."""

    free: Ints
    """Amounts by resource and node. Read-only."""
    mask: Mask | None
    """The nodes that may be used; None means all."""
    min_equivalent_walltime: int = 0
    """A job with at least this walltime would get no more."""

    def restrict_nodes(self, mask: Mask | None) -> AvailableResources:
        """Return these resources on only the nodes in `mask`."""
        return AvailableResources(self.free, intersect_masks(self.mask, mask), self.min_equivalent_walltime)


class Candidate(NamedTuple):
    """A pending job with its compiled request."""

    row: int
    job: Job
    policy_id: int
    walltime: int
    allocator: NodeAllocator
    access: ReservationAccess | None
    """None if the plan involves no reservations."""

    @property
    def is_reservation_only(self) -> bool:
        return self.access is not None and self.access.required_reservations is not None

    def can_fit(self, available: AvailableResources) -> bool:
        """Return whether the job's tasks fit in `available`."""
        return self.allocator.can_fit(available.free, available.mask)

    def find_rejected_nodes(self, available: AvailableResources) -> Mask:
        """Return the nodes on which no task of the job fits in `available`."""
        return ~self.allocator.find_feasible_nodes(available.free, available.mask)


class Placement(NamedTuple):
    """Where and when a job runs."""

    start_time: int
    end_time: int
    claim: ResourceClaim
    allocation: Allocation


def intersect_masks(first: Mask | None, second: Mask | None) -> Mask | None:
    """Return the intersection of `first` and `second`, where None means all nodes."""
    return second if first is None else first if second is None else first & second
