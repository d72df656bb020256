"""The interface of a server family: its status queries, how their replies are read, and its requests for actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from protocol import Request, StatusObject
from protocol.replies import StatusReply
from schedd.model.jobs import Job
from schedd.model.nodes import Node, NodeMetrics, Queue, RunLimit, Server
from schedd.model.plan import ReservationDecision, StartAction
from schedd.model.reservations import Reservation, ReservationRequest
from schedd.pbs import values
from schedd.pbs.listings import ListingCache, StatusQuery
from schedd.resource_manager import RequestFailure

type StatusReplies = Mapping[str, StatusReply]
"""By `StatusQuery.name`."""


class SendRequest(Protocol):
    async def __call__(self, request: Request, *, max_wait_seconds: float | None = None) -> RequestFailure | None:
        """Raise `trio.TooSlowError` if `request` was sent and has no reply after `max_wait_seconds`."""


class ClusterStatus(NamedTuple):
    """The result of a poll, except for the jobs."""

    server: Server
    queues: Sequence[Queue]
    nodes: Sequence[Node]
    node_metrics: Mapping[str, NodeMetrics]
    reservations: tuple[Reservation, ...] = ()
    reservation_requests: tuple[ReservationRequest, ...] = ()


class ServerDriver(ABC):
    cluster_queries: Sequence[StatusQuery]
    job_query: StatusQuery
    usage_query: StatusQuery
    rights_check_request: Request
    """Selects no job, by an attribute that can be read only with a scheduler's rights."""
    word_bytes: int
    """The size of the unit `w`, as in `mem=2kw`."""
    supports_start_estimates = False

    @abstractmethod
    def read_definitions(self, replies: StatusReplies) -> Hashable:
        """Return the names and types that parsing a job depends on. If they change, every job is read again."""

    @abstractmethod
    def reset_readers(self, definitions: Hashable) -> None:
        """Discard cached parse results, and use `definitions` from now on."""

    @abstractmethod
    def read_job(self, status: StatusObject) -> Job | None:
        """Return the job for `status`, or None if schedd does not schedule it."""

    async def fetch_details(self, listings: ListingCache, changed: Collection[StatusObject]) -> None:
        """Fetch what `read_job` and `adjust_jobs` need beyond the `changed` entries of the job listing."""
        return

    def adjust_jobs(self, jobs: dict[str, Job], removed_ids: Set[str], previous_jobs: Mapping[str, Job]) -> None:
        """Update `jobs`, the jobs just read, with the constraints that the server enforces but does not list."""
        return

    @abstractmethod
    def read_cluster_status(self, replies: StatusReplies, with_node_metrics: bool) -> ClusterStatus:
        """Must be called after the jobs of the same poll have been read."""

    @abstractmethod
    async def start_job(self, start: StartAction, send: SendRequest) -> RequestFailure | None:
        """Send the requests for `start` through `send`, and return the failure if there is one."""

    async def release_leaked_nodes(self, send: SendRequest) -> None:
        """Free the nodes that the server still assigns to deleted jobs after refusing their starts."""
        return

    @abstractmethod
    def build_delete_request(self, job_id: str, reason: str) -> Request: ...

    def build_reservation_reply(self, decision: ReservationDecision) -> Request | None:
        """Return the request that confirms or denies a reservation, or None if the server has no reservations."""
        return None

    def can_modify_job(self, job_id: str) -> bool:
        return True

    def can_preempt_by(self, method: str) -> bool:
        """Return whether the server's own preemption tries `method` (`suspend` or `requeue`) first."""
        return False


def read_server(listing: StatusReply, read_limits: Callable[[Mapping[str, str]], tuple[RunLimit, ...]]) -> Server:
    if not listing.objects:
        return Server()
    name, attributes = listing.objects[-1].name, listing.objects[-1].attributes
    # The attribute is absent if it has never been set.
    is_scheduling = values.is_true(attributes.get("scheduling"))
    return Server(name, attributes.get("pbs_version", ""), is_scheduling, read_limits(attributes))


def read_queue(status: StatusObject, limits: tuple[RunLimit, ...]) -> Queue:
    attributes = status.attributes
    return Queue(
        status.name,
        started=values.is_true(attributes.get("started")),
        routing=attributes.get("queue_type", "").lower().startswith("r"),
        priority=values.parse_integer(attributes.get("Priority")),
        limits=limits,
    )
