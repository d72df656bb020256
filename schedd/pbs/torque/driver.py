"""The status queries and action requests of a TORQUE server, and its queues and limits."""

from collections.abc import Collection, Hashable, Mapping, Set
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Literal

import structlog

from protocol import Dialect, Failure, Operator, Request, StatusObject, Volatile, assignments, requests
from schedd.model.jobs import Job, JobState
from schedd.model.nodes import Queue, RunLimit
from schedd.model.plan import StartAction
from schedd.model.requests import CORES, GPUS, MEMORY, Allocation, sum_by_node
from schedd.model.units import parse_size
from schedd.pbs import values
from schedd.pbs.driver import ClusterStatus, SendRequest, ServerDriver, StatusReplies, read_queue, read_server
from schedd.pbs.jobs import COMMON_ATTRIBUTES
from schedd.pbs.listings import ListingCache, StatusQuery
from schedd.pbs.torque.jobs import TorqueJobReader
from schedd.pbs.torque.launch_failures import LaunchFailureVerifier
from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.torque.nodes import VOLATILE_NODE_ATTRIBUTES, TorqueNodeReader, parse_properties
from schedd.pbs.torque.pinned_jobs import PinnedJobs
from schedd.pbs.torque.request import WORD_BYTES
from schedd.pbs.torque.slot_limits import SlotLimits
from schedd.resource_manager import RequestFailure

log = structlog.get_logger()

_ENTITY_TYPE_BY_KEY: dict[str, Literal["all", "user", "group"]] = {
    "max_running": "all",
    "max_user_run": "user",
    "max_group_run": "group",
}
_LIMIT_KEYS = (*_ENTITY_TYPE_BY_KEY, "resources_available")
_SERVER_KEYS = ("pbs_version", "scheduling", *_LIMIT_KEYS)
_QUEUE_KEYS = ("queue_type", "started", "Priority", "resources_default", "acl_hosts", "acl_host_enable", *_LIMIT_KEYS)
_JOB_KEYS = (*COMMON_ATTRIBUTES, "exec_host", "session_id")
_JOB_KEYS_SINCE_2_5 = ("start_time", "start_count", "comp_time", "exit_status", "exec_gpus", "x")
_JOB_KEYS_SINCE_4 = ("node_exclusive", "request_version")


class TorqueDriver(ServerDriver):
    rights_check_request = requests.SelectJobs(assignments({"substate": "999"}, Operator.EQUAL))
    word_bytes = WORD_BYTES
    cluster_queries = (
        StatusQuery("server", partial(requests.StatusServer, ""), _SERVER_KEYS),
        StatusQuery("queues", partial(requests.StatusQueue, ""), _QUEUE_KEYS),
        # The server ignores the attribute list of a node status request.
        StatusQuery("nodes", partial(requests.StatusNode, ""), (), volatile=VOLATILE_NODE_ATTRIBUTES),
    )
    usage_query = StatusQuery(
        "usage",
        partial(requests.StatusJob, ""),
        ("resources_used",),
        volatile=Volatile({"Walltime.Remaining": ()}),
        build_object_request=requests.StatusJob,
    )

    def __init__(self, dialect: Dialect) -> None:
        is_release_4_or_later = dialect.header_version > 1
        optional_keys = _JOB_KEYS_SINCE_2_5 + (_JOB_KEYS_SINCE_4 if is_release_4_or_later else ())
        self.job_query = self.usage_query._replace(name="jobs", required_keys=_JOB_KEYS, optional_keys=optional_keys)
        self._job_reader = TorqueJobReader(NodeNames())
        self._node_reader = TorqueNodeReader()
        self._has_logged_hidden_groups = False
        self._launch_failures = LaunchFailureVerifier()
        self._pinned_jobs = PinnedJobs(dialect.code(Failure.TIED_TO_HOSTS))
        self._slot_limits = SlotLimits(can_recount=is_release_4_or_later)

    def read_definitions(self, replies: StatusReplies) -> Hashable:
        if self._node_reader.has_same_names(replies["nodes"]):
            return self._job_reader.names
        nodes = replies["nodes"].objects
        texts = {node.attributes.get("properties", "") for node in nodes}
        return NodeNames.from_names([node.name for node in nodes], frozenset().union(*map(parse_properties, texts)))

    def reset_readers(self, definitions: Hashable) -> None:
        assert isinstance(definitions, NodeNames)
        self._job_reader = TorqueJobReader(definitions)

    def read_job(self, status: StatusObject) -> Job | None:
        # A run request for the array itself leaks one of its slots. Its subjobs are listed as jobs.
        if "[]" in status.name:
            return None
        job = self._job_reader.read_job(status)
        if job.start_count:
            job = self._launch_failures.verify_job(job)
            self._pinned_jobs.record_hosts(job, status, self._job_reader)
        if not job.credentials.group and not self._has_logged_hidden_groups and job.state is JobState.RUNNING:
            self._has_logged_hidden_groups = True
            log.warning(
                "groups_hidden",
                consequence="policy by group has no effect, because the server shows groups only to managers",
                remedy="add schedd's user to the server's managers",
            )
        return job

    async def fetch_details(self, listings: ListingCache, changed: Collection[StatusObject]) -> None:
        await self._launch_failures.fetch_environments(listings, changed)
        await self._slot_limits.fetch_arrays(listings, changed)

    def adjust_jobs(self, jobs: dict[str, Job], removed_ids: Set[str], previous_jobs: Mapping[str, Job]) -> None:
        self._pinned_jobs.adjust_jobs(jobs, removed_ids)
        self._slot_limits.adjust_jobs(jobs, removed_ids, previous_jobs)

    def read_cluster_status(self, replies: StatusReplies, with_node_metrics: bool) -> ClusterStatus:
        server = read_server(replies["server"], _read_limits)
        queues = [_read_queue(status, self._job_reader.names) for status in replies["queues"].objects]
        nodes = self._node_reader.read_nodes(replies["nodes"], self._job_reader.requested_resources)
        node_metrics = self._node_reader.read_metrics(replies["nodes"]) if with_node_metrics else {}
        return ClusterStatus(server, queues, nodes, node_metrics)

    async def start_job(self, start: StartAction, send: SendRequest) -> RequestFailure | None:
        async def send_request(request: Request) -> RequestFailure | None:
            if start.job.array_id and isinstance(request, requests.RunJob):
                synchronous_request = requests.RunJob(request.job, request.hosts)
                return await self._slot_limits.start_subjob(start.job, synchronous_request, send)
            return await send(request)

        run_request = requests.AsyncRunJob(start.job.id, _format_host_list(start.allocation))
        return await self._pinned_jobs.start_job(run_request, send_request)

    async def release_leaked_nodes(self, send: SendRequest) -> None:
        await self._slot_limits.purge_deleted_subjobs(send)

    def build_delete_request(self, job_id: str, reason: str) -> Request:
        # The server searches this text for commands such as `delpurge=` and `array_range=`.
        return requests.DeleteJob(job_id, extension=f"schedd: {reason.replace('=', ' ')}" if reason else None)


def _format_host_list(allocation: Allocation) -> str:
    # A host that is named twice is refused by 2.5, and hangs the job on 6.1.
    gpus = sum_by_node(allocation, GPUS)
    return "+".join(
        f"{host}:ppn={core_count}:gpus={gpus[host]}" if gpus[host] else f"{host}:ppn={core_count}"
        for host, core_count in sum_by_node(allocation).items()
    )


def _read_limits(attributes: Mapping[str, str]) -> tuple[RunLimit, ...]:
    """Return the limits in a server's or queue's `attributes`. As in Maui and TORQUE, 0 means no limit."""
    limits = [
        RunLimit("jobs", values.parse_integer(attributes.get(key)), entity_type)
        for key, entity_type in _ENTITY_TYPE_BY_KEY.items()
    ]
    limits.append(RunLimit(CORES, values.parse_integer(attributes.get("resources_available.ncpus"))))
    # The server has validated the syntax, so a value that fails to parse is too large to limit anything.
    with suppress(ValueError):
        limits.append(RunLimit(MEMORY, parse_size(attributes.get("resources_available.mem", "0"), WORD_BYTES)))
    return tuple(limit for limit in limits if limit.max_amount > 0)


def _read_queue(status: StatusObject, names: NodeNames) -> Queue:
    attributes = status.attributes
    items = attributes.get("resources_default.neednodes", "").replace("+", ":").replace("#", ":").split(":")
    required_names = {item for item in items if item and not item.isdigit() and "=" not in item} - {"shared", "excl"}
    hosts = names.hosts & required_names
    # The server ignores a disabled ACL, and sites use it to list the queue's nodes.
    if attributes.get("acl_hosts") and not values.is_true(attributes.get("acl_host_enable")):
        hosts = _match_hosts(attributes["acl_hosts"], names.hosts)
    features = frozenset(required_names - names.hosts)
    return read_queue(status, _read_limits(attributes))._replace(features=features, hosts=hosts)


@lru_cache(maxsize=256)
def _match_hosts(acl_text: str, hosts: frozenset[str]) -> frozenset[str]:
    """Return the `hosts` that `acl_text` lists, with or without their domain."""
    hosts_by_short_name: dict[str, list[str]] = {}
    for host in hosts:
        hosts_by_short_name.setdefault(host.lower().partition(".")[0], []).append(host)
    result: set[str] = set()
    for entry in acl_text.replace(",", " ").replace("+", " ").split():
        if "*" in entry:
            matches = [host for host in hosts if fnmatchcase(host.lower(), entry.lower())]
        else:
            matches = [entry] if entry in hosts else hosts_by_short_name.get(entry.lower().partition(".")[0], [])
        # An entry without a match is kept, because an empty set would allow every host.
        result.update(matches or [entry])
    return frozenset(result)
