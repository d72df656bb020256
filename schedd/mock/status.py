"""Encoding of status replies. Each job and node caches its encoded attributes until it changes."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from protocol import Attribute, Failure, ObjectKind, Operator, encode_attribute, encode_object_head, encode_status
from protocol.dis import encode_integer
from schedd.mock.attribute_format import format_job_attributes, format_node_attributes
from schedd.mock.cluster import MockCluster
from schedd.mock.records import PENDING_STATES, MockJob, MockNode
from schedd.mock.values import MockRequestError, format_duration, try_parse_amount

JOBS_PER_PART = 500
HEALTH_CHECK_ERROR = "ERROR: health check failed"

_ENTITY_LIMIT_KEY = re.compile(r"(max_run|max_queued|queued_jobs_threshold)(_res)?(_soft)?(\..+)?")

# The requested attribute names, or None for all.
AttributeFilter = frozenset[str] | None

_SHARED_JOB_ATTRIBUTES = """
    Job_Name Job_Owner resources_used job_state queue server Account_Name Checkpoint ctime depend Error_Path
    exec_host Execution_Time group_list Hold_Types interactive Join_Path Keep_Files Mail_Points Mail_Users
    mtime Output_Path Priority qtime Rerunable Resource_List session_id Shell_Path_List stagein stageout
    substate User_List Variable_List euser egroup hashname hop_count queue_rank queue_type sched_hint
    comment etime umask alt_id
"""
_TORQUE_2_JOB_ATTRIBUTES = f"""
    {_SHARED_JOB_ATTRIBUTES} exec_gpus exit_status submit_args job_array_id x start_time job_array_request
    start_count fault_tolerant comp_time submit_host init_work_dir reported proxy_user jobtype gpu_flags
    total_runtime
"""
_TORQUE_6_JOB_ATTRIBUTES = f"""
    {_TORQUE_2_JOB_ATTRIBUTES} exec_port node_exclusive req_information job_radix request_version
"""
_OPENPBS_JOB_ATTRIBUTES = f"""
    {_SHARED_JOB_ATTRIBUTES} exec_vnode exec_host2 schedselect stime obittime run_count Exit_status
    estimated project array array_id array_index array_indices_remaining array_indices_submitted
    array_state_count max_run_subjobs eligible_time accrue_type topjob topjob_ineligible ptime node_set
    jobdir resources_released resource_released_list run_version Submit_Host Submit_arguments executable
    argument_list
"""


@lru_cache
def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def check_job_attributes(cluster: MockCluster, names: Iterable[str]) -> None:
    torque_names = _TORQUE_6_JOB_ATTRIBUTES if cluster.is_torque_6 else _TORQUE_2_JOB_ATTRIBUTES
    if unknown_names := set(names) - _split_names(_OPENPBS_JOB_ATTRIBUTES if cluster.is_openpbs else torque_names):
        raise MockRequestError(Failure.UNKNOWN_ATTRIBUTE, min(unknown_names))


@lru_cache(maxsize=64)
def build_attribute_filter(attributes: tuple[Attribute, ...]) -> AttributeFilter:
    """Return the names of `attributes`, without resource suffixes. It is cached, so filters compare by identity."""
    return frozenset(attribute.key.partition(".")[0] for attribute in attributes) or None


def _filter_attributes(attributes: Mapping[str, str], attribute_filter: AttributeFilter) -> Mapping[str, str]:
    if attribute_filter is None:
        return attributes
    return {key: value for key, value in attributes.items() if key.partition(".")[0] in attribute_filter}


def _encode_entries(attributes: Mapping[str, str]) -> Iterator[bytes]:
    """Encode `attributes`. As on OpenPBS, each entry of an entity limit is an attribute of its own."""
    for key, value in attributes.items():
        entries = re.findall(r"\[[^\]]*\]", value) if _ENTITY_LIMIT_KEY.fullmatch(key) else [value]
        for index, entry in enumerate(entries):
            yield encode_attribute(key, entry, Operator.INCREASE if index else Operator.SET)


def _encode_static_part(kind: int, name: str, attributes: Mapping[str, str], volatile_count: int) -> bytes:
    header = encode_object_head(kind, name, len(attributes) + volatile_count)
    return header + b"".join(map(encode_attribute, attributes, attributes.values(), strict=True))


def _mark_array_kind(job: MockJob, encoded: bytes) -> bytes:
    if job.array is None:
        return encoded
    kind = ObjectKind.ARRAY_PARENT if job.is_array else ObjectKind.SUBJOB
    return encode_integer(kind) + encoded.removeprefix(encode_integer(ObjectKind.JOB))


class StatusEncoder:
    """Encodes status replies. Node metrics and job usage differ at every poll, as on a real server."""

    def __init__(self, cluster: MockCluster) -> None:
        self._cluster = cluster
        self._poll_count = 0

    def encode_objects(
        self, kind: ObjectKind, objects: Mapping[str, Mapping[str, str]], attribute_filter: AttributeFilter
    ) -> bytes:
        encoded = []
        for name, attributes in objects.items():
            entries = list(_encode_entries(_filter_attributes(attributes, attribute_filter)))
            encoded.append(encode_object_head(kind, name, len(entries)) + b"".join(entries))
        return encode_status(self._cluster.dialect, encoded)

    def encode_nodes(self, nodes: Iterable[MockNode], attribute_filter: AttributeFilter) -> bytes:
        cluster = self._cluster
        self._poll_count += 1
        now = int(cluster.timers.get_time())
        attribute_filter = attribute_filter if cluster.is_openpbs else None
        encoded = []
        for node in nodes:
            has_mom_status = not cluster.is_openpbs and "status" not in node.attributes
            if node.cached_status is None or node.cached_status[0] is not attribute_filter:
                attributes = _filter_attributes(format_node_attributes(cluster, node), attribute_filter)
                static_part = _encode_static_part(ObjectKind.NODE, node.name, attributes, has_mom_status)
                node.cached_status = attribute_filter, static_part
            encoded.append(node.cached_status[1] + (self._encode_mom_status(node, now) if has_mom_status else b""))
        return encode_status(cluster.dialect, encoded)

    def _encode_mom_status(self, node: MockNode, now: int) -> bytes:
        jobs = () if node.behaviour == "lie" else node.jobs
        memory = node.capacity["mem"] // 1024
        available = max(0, memory - node.assigned["mem"] // 1024) if jobs else memory
        load = f"{node.assigned['ncpus'] if jobs else 0}.{self._poll_count % 5:02}"
        message = f"message={HEALTH_CHECK_ERROR}," if node.behaviour == "unhealthy" else ""
        return encode_attribute(
            "status",
            f"rectime={now},varattr=,jobs={' '.join([job.id for job in jobs])},state=free,"
            f"netload={self._poll_count * 7919},gres=,{message}loadave={load},ncpus={node.capacity['ncpus']},"
            f"physmem={memory}kb,availmem={available}kb,totmem={memory}kb,idletime={self._poll_count},"
            f"nusers={len(jobs)},nsessions={len(jobs)},uname=Linux {node.name} 6.1.0 x86_64,opsys=linux",
        )

    def encode_jobs(
        self, jobs: Sequence[MockJob], attribute_filter: AttributeFilter, *, mark_arrays: bool = False
    ) -> bytes:
        """Encode `jobs`. `mark_arrays` tags array parents and subjobs, which OpenPBS's `qstat -t` then expands."""
        cluster = self._cluster
        if attribute_filter and jobs:
            check_job_attributes(cluster, attribute_filter)
        self._poll_count += 1
        now = cluster.timers.get_time()
        with_usage = attribute_filter is None or "resources_used" in attribute_filter
        with_remaining = cluster.is_torque_6 or (attribute_filter is None and not cluster.is_openpbs)
        has_volatile = with_usage or with_remaining
        encoded = []
        for job in jobs:
            cached = job.cached_status
            is_volatile = has_volatile and job.allocations
            volatile = self._encode_volatile_attributes(job, now, with_usage, with_remaining) if is_volatile else ()
            if cached is None or cached[0] is not attribute_filter:
                attributes = _filter_attributes(format_job_attributes(cluster, job), attribute_filter)
                static_part = _encode_static_part(ObjectKind.JOB, job.id, attributes, len(volatile))
                cached = job.cached_status = attribute_filter, static_part
            encoded.append(cached[1] + b"".join(volatile) if volatile else cached[1])
        if mark_arrays:
            # Use a single part, because clients expect a subjob and its parent in the same part.
            return encode_status(cluster.dialect, list(map(_mark_array_kind, jobs, encoded, strict=True)))
        return encode_status(cluster.dialect, encoded, JOBS_PER_PART)

    def _encode_volatile_attributes(
        self, job: MockJob, now: float, with_usage: bool, with_remaining: bool
    ) -> Sequence[bytes]:
        """Encode the usage and remaining walltime of `job`. Their count may change only with `job.cached_status`."""
        elapsed_seconds = int(job.get_elapsed_seconds(now))
        encoded = []
        if with_usage and job.substate not in (40, 41):
            cores = sum([amounts.get("ncpus", 0) for _, amounts in job.allocations])
            memory = f"{4096 + (self._poll_count % 1000 if job.state == 'R' else 0)}kb"
            encoded += [
                encode_attribute("resources_used.cput", format_duration(elapsed_seconds * cores)),
                encode_attribute("resources_used.mem", memory),
                encode_attribute("resources_used.vmem", memory),
                encode_attribute("resources_used.walltime", format_duration(elapsed_seconds)),
            ]
        if with_remaining and job.state == "R" and (walltime := job.walltime) is not None:
            encoded.append(encode_attribute("Walltime.Remaining", str(walltime - elapsed_seconds)))
        return encoded


def list_visible_jobs(cluster: MockCluster, extension: str, *, is_select: bool = False) -> list[MockJob]:
    """Return the jobs of a status reply. The request's `extension` selects how arrays and finished jobs appear."""
    jobs = cluster.jobs.values()
    if not cluster.is_openpbs:
        if "summarize_arrays" in extension:
            return [job for job in jobs if job.index is None]
        visible_jobs = [job for job in jobs if job.array is None or job.index is not None]
        if "exec_queue_only" in extension:
            routing_queues = set(filter(cluster.is_routing_queue, cluster.queues))
            return [job for job in visible_jobs if job.queue not in routing_queues] if routing_queues else visible_jobs
        return visible_jobs
    visible_jobs = list(jobs) if "x" in extension else [job for job in jobs if job.state != "F"]
    if "t" in extension and is_select:
        return [job for job in visible_jobs if not job.is_array]
    if "t" in extension:
        return [job for job in visible_jobs if job.index is None or job.state not in PENDING_STATES]
    if "S" in extension:
        return [job for job in visible_jobs if job.index is None or job.state in "RSE"]
    return [job for job in visible_jobs if job.index is None]


_COMPARISONS: dict[int, Callable[[Any, Any], Any]] = {
    Operator.NOT_EQUAL: operator.ne,
    Operator.AT_LEAST: operator.ge,
    Operator.ABOVE: operator.gt,
    Operator.AT_MOST: operator.le,
    Operator.BELOW: operator.lt,
}


def matches_criterion(cluster: MockCluster, job: MockJob, criterion: Attribute) -> bool:
    key, expected, comparison = criterion
    is_positive = comparison != Operator.NOT_EQUAL
    if key in ("destination", "queue"):
        return (job.queue == expected.partition("@")[0]) == is_positive
    if key == "job_state":
        return (job.state in expected or (job.state == "B" and "Q" in expected)) == is_positive
    if key == "User_List":
        return (job.user in [user.partition("@")[0] for user in expected.split(",")]) == is_positive
    actual = format_job_attributes(cluster, job).get(key)
    if actual is None:
        return not is_positive
    compare: Callable[[Any, Any], bool] = _COMPARISONS.get(comparison, operator.eq)
    actual_amount, expected_amount = try_parse_amount(actual), try_parse_amount(expected)
    if actual_amount is None or expected_amount is None:
        return compare(actual, expected)
    return compare(actual_amount, expected_amount)
