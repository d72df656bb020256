"""Nodes, queues and the server's settings, as the server reports them."""

from enum import StrEnum
from typing import Literal, NamedTuple

from schedd.model.requests import Amounts, Sharing
from schedd.model.stored_names import store_as


class NodeState(StrEnum):
    UP = "up"
    """Operational, whether idle or fully allocated."""
    BUSY = "busy"
    """Temporarily unavailable to new jobs because of load or exclusive use. It can still be reserved."""
    OFFLINE = "offline"
    DOWN = "down"


@store_as("name capacity features host queue sharing priority state used note problem")
class Node(NamedTuple):
    name: str
    capacity: Amounts
    features: frozenset[str] = frozenset()
    """Properties, and `name=value` for a resource that must match instead of being consumed."""
    host: str = ""
    """Empty if the node is the whole host."""
    queue: str = ""
    """If set, the node runs only jobs of this queue, and the queue uses only such nodes."""
    sharing: Sharing | None = None
    """The sharing mode that the node enforces on every job. SHARED makes it ignore requests for exclusive use."""
    priority: int = 0
    state: NodeState = NodeState.UP
    used: Amounts = ()
    """The resources allocated to jobs, according to the node status."""
    note: str = ""
    error_message: str = ""
    """Why the node is treated as down: its status cannot be parsed, or its health check fails."""


@store_as("load free_memory free_swap")
class NodeMetrics(NamedTuple):
    """A node's own measurements. They are separate from `Node` because they change at every poll."""

    load: float = 0.0
    free_memory: int | None = None
    free_swap: int | None = None


type CountedJobs = Literal["active", "unsuspended", "running", "none"]
"""The jobs whose requests count against a limit: all that have started, those not suspended, those neither
suspended nor exiting, or none, so that the limit applies to each job separately."""


@store_as("measure most per name counted_jobs reserved_amount")
class RunLimit(NamedTuple):
    """A limit that the server stores and leaves to the scheduler to enforce."""

    measure: str
    """`jobs`, `nodes`, REQUESTED_WALLTIME or a resource name."""
    max_amount: int | float
    per: Literal["all", "user", "group", "project"] = "all"
    name: str = ""
    """If set, the user, group or project for which this limit overrides the generic one."""
    counted_jobs: CountedJobs = "active"
    reserved_amount: int | float | None = None
    """If set, the part of `max_amount` held by running reservations, whose jobs are then exempt."""


@store_as("name started routing priority limits features hosts in_running_reservation")
class Queue(NamedTuple):
    name: str
    started: bool = True
    routing: bool = False
    priority: int = 0
    limits: tuple[RunLimit, ...] = ()
    features: frozenset[str] = frozenset()
    """Features that its jobs' nodes must have."""
    hosts: frozenset[str] = frozenset()
    """If any, the only hosts that its jobs may use."""
    in_running_reservation: bool = False
    """The queue belongs to a server reservation that has begun."""


@store_as("name version scheduling limits")
class Server(NamedTuple):
    name: str = ""
    version: str = ""
    scheduling: bool = True
    limits: tuple[RunLimit, ...] = ()
