"""The mock's records of jobs, nodes, reservations, violations and requests."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from protocol import Request
from schedd.mock.values import parse_duration

NodeBehaviour = Literal["ok", "refuse", "abort", "hang", "dead", "lie", "unhealthy", "unresolvable"]
ViolationKind = Literal[
    "oversubscribed", "double_start", "started_held", "unavailable_node", "too_few_cores", "duplicate_host"
]
type Amounts = dict[str, int]

ACTIVE_STATES = frozenset("RSE")
PENDING_STATES = frozenset("QHW")


class MockAllocation(NamedTuple):
    """The `amounts` of `node` that a job or reservation has, by resource name. `mem` is in bytes."""

    node: MockNode
    amounts: Amounts


@dataclass(eq=False, slots=True)
class MockNode:
    name: str
    host: str
    capacity: Amounts
    properties: list[str]
    attributes: dict[str, str]
    flags: set[str] = field(default_factory=set)
    behaviour: NodeBehaviour = "ok"
    assigned: Counter[str] = field(default_factory=Counter)
    # The core indexes and GPU indexes of each running job.
    jobs: dict[MockJob, tuple[list[int], list[int]]] = field(default_factory=dict, repr=False)
    reservations: list[MockReservation] = field(default_factory=list, repr=False)
    cached_status: tuple[object, bytes] | None = field(default=None, repr=False)

    @property
    def is_exclusive(self) -> bool:
        return any(job.is_exclusive for job in self.jobs)

    def get_free_amount(self, resource: str = "ncpus") -> int:
        return self.capacity.get(resource, 0) - self.assigned[resource]


@dataclass(eq=False, slots=True)
class MockJob:
    id: str
    user: str
    group: str
    queue: str
    # Attributes without a field of their own, such as `Resource_List.*`, in the server's format.
    attributes: dict[str, str]
    submit_time: int
    runtime: float | None = None
    planned_exit_status: int = 0
    overruns: bool = False
    refused: bool = False
    epilogue: float = 0
    state: str = "T"
    substate: int = 0
    # Hold letters: u, o and s, and the mock's internal d (dependency) and l (array slot limit).
    holds: str = ""
    modify_time: int = 0
    eligible_time: int | None = None
    start_time: float | None = None
    end_time: float | None = None
    suspend_time: float | None = None
    suspended_seconds: float = 0
    start_count: int = 0
    exit_status: int | None = None
    is_exclusive: bool = False
    allocations: tuple[MockAllocation, ...] = field(default=(), repr=False)
    has_resources: bool = False
    # The nodes of a checkpoint, on which the job must restart.
    checkpoint_allocations: tuple[MockAllocation, ...] = field(default=(), repr=False)
    # Resources that TORQUE 2.5 assigned to starts that it then refused at the array's slot limit.
    leaked_allocations: tuple[MockAllocation, ...] = field(default=(), repr=False)
    dependencies: tuple[tuple[str, str], ...] = ()
    array: MockArray | None = field(default=None, repr=False)
    index: int | None = None
    # Incremented to cancel the job's pending timer.
    timer_generation: int = field(default=0, repr=False)
    cached_status: tuple[object, bytes] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.attributes.get("Job_Name", "")

    @property
    def comment(self) -> str | None:
        return self.attributes.get("comment")

    @property
    def placement(self) -> dict[str, int]:
        """Core counts by node name, of the current or last run."""
        cores: Counter[str] = Counter()
        for node, amounts in self.allocations:
            cores[node.name] += amounts.get("ncpus", 0)
        return dict(cores)

    @property
    def walltime(self) -> int | None:
        text = self.attributes.get("Resource_List.walltime")
        return parse_duration(text) if text else None

    @property
    def is_array(self) -> bool:
        return self.array is not None and self.index is None

    @property
    def subjobs(self) -> list[MockJob]:
        return self.array.subjobs if self.array and self.index is None else []

    def get_elapsed_seconds(self, now: float) -> float:
        if self.start_time is None:
            return 0
        return max(0, (self.end_time or self.suspend_time or now) - self.start_time - self.suspended_seconds)


@dataclass(eq=False, slots=True)
class MockArray:
    parent: MockJob
    slot_limit: int | None
    subjobs: list[MockJob] = field(default_factory=list)
    unfinished_count: int = 0
    # TORQUE's count of running subjobs, which failed starts can leave too high.
    running_count: int = 0
    next_release_index: int = 0


@dataclass(eq=False, slots=True)
class MockReservation:
    """An OpenPBS reservation. `state`: 1 unconfirmed, 2 confirmed, 5 running, 7 denied, deleted or over."""

    id: str
    queue: str
    user: str
    attributes: dict[str, str]
    start_times: list[int]
    duration: int
    state: int = 1
    occurrence_index: int = 0
    exec_vnodes: list[str] = field(default_factory=list)
    allocations: tuple[MockAllocation, ...] = field(default=(), repr=False)
    used: Counter[tuple[str, str]] = field(default_factory=Counter, repr=False)


class MockViolation(NamedTuple):
    """An invalid action by a scheduler. `refused` is true if the server rejected it."""

    kind: ViolationKind
    job_id: str
    detail: str
    time: float
    refused: bool = False


class LoggedRequest(NamedTuple):
    time: float
    user: str
    request: Request
    code: int
