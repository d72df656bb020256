"""The orders in which jobs are ranked: one `PriorityPolicy` for each value of `scheduling.order`."""

from schedd.policy.priority.base import PriorityPolicy
from schedd.policy.priority.fifo import FifoPriority
from schedd.policy.priority.sort_keys import SortKeyPriority
from schedd.policy.priority.urgency import UrgencyPriority
from schedd.policy.priority.weighted import WeightedPriority

PRIORITY_POLICIES: dict[str, type[PriorityPolicy]] = {
    "submitted": FifoPriority,
    "priority": WeightedPriority,
    "sorted": SortKeyPriority,
    "urgency": UrgencyPriority,
}
