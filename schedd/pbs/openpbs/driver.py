"""The status queries and action requests of an OpenPBS server."""

import re
import time
from collections.abc import Hashable
from functools import partial

from protocol import Attribute, Operator, Request, StatusObject, assignments, requests
from schedd.model.jobs import Job
from schedd.model.plan import ReservationDecision, StartAction
from schedd.pbs.driver import ClusterStatus, SendRequest, ServerDriver, StatusReplies, read_queue, read_server
from schedd.pbs.jobs import COMMON_ATTRIBUTES
from schedd.pbs.listings import StatusQuery
from schedd.pbs.openpbs import limits
from schedd.pbs.openpbs.jobs import OpenPbsJobReader
from schedd.pbs.openpbs.nodes import OpenPbsNodeReader, get_host_name, is_in_default_partition
from schedd.pbs.openpbs.reservations import OPTIONAL_RESERVATION_KEYS, RESERVATION_KEYS, ServerReservations
from schedd.pbs.openpbs.select import ResourceDefinition, ResourceDefinitions, write_exec_vnode
from schedd.resource_manager import RequestFailure

_SERVER_KEYS = ("pbs_version", "scheduling", limits.RELEASED_ON_SUSPEND, *limits.ATTRIBUTES)
_QUEUE_KEYS = ("queue_type", "started", "Priority", "partition", *limits.ATTRIBUTES)
_NODE_KEYS = (
    *("state", "sharing", "resources_available", "resources_assigned"),
    *("queue", "Priority", "comment", "partition"),
)
_JOB_KEYS = (
    *COMMON_ATTRIBUTES,
    *("project", "schedselect", "exec_vnode", "stime", "run_count", "Exit_status", "array_indices_remaining"),
)
_OPTIONAL_JOB_KEYS = ("max_run_subjobs", "obittime")
_PREEMPTION_LETTERS = {"suspend": "S", "requeue": "R"}


def _build_job_status_request(attributes: tuple[Attribute, ...]) -> Request:
    # Only this request lists the subjobs that have started and omits those that have not.
    return requests.SelectStatus((), attributes, extension="S")


class OpenPbsDriver(ServerDriver):
    rights_check_request = requests.SelectJobs(assignments({"schedselect": "none"}, Operator.EQUAL))
    word_bytes = 8
    supports_start_estimates = True
    cluster_queries = (
        StatusQuery("server", partial(requests.StatusServer, ""), _SERVER_KEYS),
        StatusQuery("schedulers", partial(requests.StatusScheduler, ""), ("preempt_order",)),
        StatusQuery("resources", partial(requests.StatusResource, ""), ()),
        StatusQuery(
            "reservations", partial(requests.StatusReservation, ""), RESERVATION_KEYS, OPTIONAL_RESERVATION_KEYS
        ),
        StatusQuery("queues", partial(requests.StatusQueue, ""), _QUEUE_KEYS),
        StatusQuery("nodes", partial(requests.StatusNode, ""), _NODE_KEYS),
    )
    job_query = StatusQuery(
        "jobs", _build_job_status_request, _JOB_KEYS, _OPTIONAL_JOB_KEYS, build_object_request=requests.StatusJob
    )
    usage_query = job_query._replace(name="usage", required_keys=("resources_used",), optional_keys=())

    def __init__(self) -> None:
        self.reset_readers(ResourceDefinitions())
        self._reservations = ServerReservations((), self._job_reader, time.time)
        self._preempt_order = ""

    def read_definitions(self, replies: StatusReplies) -> Hashable:
        resources = tuple(
            ResourceDefinition.from_attributes(status.name, status.attributes)
            for status in replies["resources"].objects
        )
        queues = replies["queues"].objects
        return ResourceDefinitions(
            resources,
            hosts=frozenset(map(get_host_name, replies["nodes"].objects)),
            foreign_queues=frozenset(queue.name for queue in queues if not is_in_default_partition(queue.attributes)),
            limited_resources=limits.find_limited_resources([*replies["server"].objects, *queues], resources),
        )

    def reset_readers(self, definitions: Hashable) -> None:
        assert isinstance(definitions, ResourceDefinitions)
        self._job_reader, self._node_reader = OpenPbsJobReader(definitions), OpenPbsNodeReader(definitions)

    def read_job(self, status: StatusObject) -> Job | None:
        return self._job_reader.read_schedulable_job(status)

    def read_cluster_status(self, replies: StatusReplies, with_node_metrics: bool) -> ClusterStatus:
        job_reader = self._job_reader
        reservations = self._reservations = ServerReservations(replies["reservations"].objects, job_reader, time.time)
        reserved = reservations.running_resources
        server_attributes = replies["server"].objects[-1].attributes if replies["server"].objects else {}
        read_limits = partial(
            limits.read_limits, definitions=job_reader.definitions, server_attributes=server_attributes
        )
        server = read_server(replies["server"], partial(read_limits, reserved_resources=reserved.values()))
        for scheduler in replies["schedulers"].objects:
            if scheduler.name == "default":
                self._preempt_order = scheduler.attributes.get("preempt_order", "")
        queues = [
            read_queue(status, read_limits(status.attributes))._replace(in_running_reservation=status.name in reserved)
            for status in replies["queues"].objects
            if is_in_default_partition(status.attributes)
        ]
        requested = job_reader.requested_resources
        nodes = self._node_reader.read_nodes(replies["nodes"], requested, reservations.reserved_amounts)
        return ClusterStatus(server, queues, nodes, {}, tuple(reservations.confirmed), tuple(reservations.requests))

    async def start_job(self, start: StartAction, send: SendRequest) -> RequestFailure | None:
        exec_vnode = write_exec_vnode(start.allocation, self._job_reader.definitions)
        return await send(requests.AsyncRunJob(start.job.id, exec_vnode))

    def build_delete_request(self, job_id: str, reason: str) -> Request:
        return requests.DeleteJobList((job_id,))

    def build_reservation_reply(self, decision: ReservationDecision) -> Request:
        return self._reservations.build_reply(decision)

    def can_modify_job(self, job_id: str) -> bool:
        return "[" not in job_id or "[]" in job_id

    def can_preempt_by(self, method: str) -> bool:
        # An order such as "SCR 50 R" depends on the job's remaining time. D deletes the job.
        first_letters = {order[0] for order in re.findall(r"[A-Z]+", self._preempt_order)}
        return first_letters == {_PREEMPTION_LETTERS[method]} and "D" not in self._preempt_order
