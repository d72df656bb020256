"""Node filters: the rules that keep a job off nodes whose resources are free."""

from schedd.planner.filters.base import NodeFilter
from schedd.planner.filters.node_limit import NodeLimitFilter
from schedd.planner.filters.reservations import ReservationFilter
from schedd.planner.filters.start_failures import StartFailureFilter
from schedd.planner.filters.user_sharing import UserSharingFilter

NODE_FILTERS: list[type[NodeFilter]] = [
    StartFailureFilter,
    ReservationFilter,
    NodeLimitFilter,
    UserSharingFilter,
]
"""A job's pending reason comes from the first filter that rejects it."""
