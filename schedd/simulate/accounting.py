"""The reader of TORQUE and OpenPBS accounting logs: `date time;type;id;NAME=VALUE ...`, where type E ends a job."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate

from schedd.model.jobs import shorten_job_id
from schedd.model.requests import CORES, ResourceRequest
from schedd.pbs import values
from schedd.pbs.jobs import RESOURCE_PREFIX
from schedd.pbs.openpbs import select
from schedd.pbs.torque import request as torque_request
from schedd.pbs.torque.node_spec import NodeNames
from schedd.simulate.allocation import parse_exec_host, parse_exec_vnode, resize_openpbs_request, resize_torque_request
from schedd.simulate.records import JobLog, JobRecord

_LINE = re.compile(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d(?:\.\d+)?;([A-Za-z]);([^;]*);(.*)")
# TORQUE quotes nothing, and an account name may contain spaces.
_ATTRIBUTE = re.compile(
    r"""(?<!\S)([\w.-]+)=(?:"([^"]*)"(?!\S)|'([^']*)'(?!\S)|((?<=account=)\S*(?: +[^\s=]+(?!\S))*|\S*))"""
)
_DIGITS = re.compile(r"\d{1,18}", re.ASCII)
_QUEUED, _STARTED, _ENDED, _DELETED, _ABORTED = "QSEDA"


class AccountingReader:
    def __init__(self, log: JobLog, node_names: NodeNames) -> None:
        """Add records to `log`. `node_names` distinguishes hosts from properties in `nodes=`."""
        self._log, self._node_names = log, node_names
        self._unfinished_jobs: dict[str, tuple[str, str]] = {}
        """By job id, the skip cause to report if no end record follows, and the location of its last record."""
        self._ended_job_ids: set[str] = set()
        self._seen_runs: set[tuple[str, int]] = set()
        self._core_deltas: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """The change in allocated cores, by host and timestamp."""

    @staticmethod
    def can_parse(line: str) -> bool:
        return _LINE.fullmatch(line) is not None

    def read_line(self, line: str, location: str) -> None:
        if (match := _LINE.fullmatch(line)) is None:
            self._log.skip_record("not an accounting record", location)
            return
        record_type, job_id, text = match.groups()
        # Skip array parents, whose subjobs have their own records, and reservations, whose ids begin with a letter.
        if "[]" in job_id or not job_id[:1].isdigit():
            return
        if record_type == _ENDED:
            self._ended_job_ids.add(job_id)
            attributes = {name: "".join(value) for name, *value in _ATTRIBUTE.findall(text)}
            self._read_end_record(job_id, attributes, location)
        elif record_type in (_QUEUED, _STARTED):
            self._unfinished_jobs[job_id] = "had not ended when the log ends", location
        elif record_type in (_DELETED, _ABORTED):
            self._unfinished_jobs[job_id] = "deleted, with no record of a run", location

    def _read_end_record(self, job_id: str, attributes: Mapping[str, str], location: str) -> None:
        log = self._log
        try:
            queue_time, eligible_time, start_time, end_time = (
                int(attributes.get(name) or 0) for name in ("qtime", "etime", "start", "end")
            )
        except ValueError:
            return log.skip_record("a time that is not a number", location)
        if start_time <= 0:
            return log.skip_record("never started", location)
        if end_time <= 0:
            return log.skip_record("no end time", location)
        if not attributes.get("user"):
            return log.skip_record("no user", location)
        if (job_id, start_time) in self._seen_runs:
            return log.skip_record("a repeated record", location)
        self._seen_runs.add((job_id, start_time))
        resources = {
            name.removeprefix(RESOURCE_PREFIX): value
            for name, value in attributes.items()
            if name.startswith(RESOURCE_PREFIX)
        }
        try:
            walltime = values.parse_walltime(resources.pop("walltime", None))
            request, qos, cores_by_host = _resolve_request(resources, attributes, self._node_names)
        except ValueError:
            return log.skip_record("resources that schedd does not understand", location)
        user, group, account, queue, project = (
            attributes.get(name, "") for name in ("user", "group", "account", "queue", "project")
        )
        credentials = values.parse_credentials((user, "", group, account, queue or "batch", project), qos)
        # A job that was held, or depended on another, arrives when it became eligible.
        submit_time = max(queue_time, eligible_time) or -1
        runtime, core_count = end_time - start_time, request.get_total(CORES)
        record = JobRecord(shorten_job_id(job_id), submit_time, runtime, walltime, core_count, credentials, request)
        log.add_record(record, location)
        if end_time > start_time:
            for host, core_count in cores_by_host.items():
                self._core_deltas[host][start_time] += core_count
                self._core_deltas[host][end_time] -= core_count
        return None

    def finalize_log(self) -> None:
        log = self._log
        for job_id, (cause, location) in self._unfinished_jobs.items():
            if job_id not in self._ended_job_ids:
                log.skip_record(cause, location)
        log.records.sort(key=lambda record: (record.submit_time, *map(int, _DIGITS.findall(record.job_id))))
        peak_core_counts = (
            max(accumulate(deltas[timestamp] for timestamp in sorted(deltas))) for deltas in self._core_deltas.values()
        )
        log.core_count = max(sum(peak_core_counts), max((record.core_count for record in log.records), default=0))


def _resolve_request(
    resources: Mapping[str, str], attributes: Mapping[str, str], node_names: NodeNames
) -> tuple[ResourceRequest, str, Mapping[str, int]]:
    """Return a request with the cores and nodes that the run was allocated, its QoS, and its cores by host."""
    host_terms = parse_exec_host(attributes.get("exec_host", ""))
    try:
        request, qos = _parse_request(tuple(resources.items()), attributes.get("x", ""), node_names)
    except ValueError:
        if not host_terms:
            raise
        request, qos = values.ONE_CORE, resources.get("qos", "")
    cores_by_host: Counter[str] = Counter()
    for host, core_count in host_terms:
        cores_by_host[host] += core_count
    if attributes.get("exec_vnode"):
        # For a chunk that spans vnodes, exec_host may have too few cores: `n2/0*0`.
        tasks, cores_by_host = parse_exec_vnode(attributes["exec_vnode"])
        request = resize_openpbs_request(request, tasks)
    elif host_terms and "select" in resources:
        request = resize_openpbs_request(request, [(core_count, 0) for _, core_count in host_terms])
    elif host_terms:
        if cores_by_host.total() == request.task_count == 1 and "ncpus" in resources:
            # Maui and pbs_sched give an `ncpus` job one slot, and it uses all its cores nonetheless.
            cores_by_host[host_terms[0][0]] = request.get_total(CORES)
        request = resize_torque_request(request, cores_by_host)
    return _intern_request(request), qos, cores_by_host or {"": request.get_total(CORES)}


@lru_cache(maxsize=8192)
def _intern_request(request: ResourceRequest) -> ResourceRequest:
    """Return one shared object for equal requests, which bounds the memory of a long log."""
    return request


@lru_cache(maxsize=8192)
def _parse_request(
    resource_items: tuple[tuple[str, str], ...], extension: str, node_names: NodeNames
) -> tuple[ResourceRequest, str]:
    """Return the request and the requested QoS from `Resource_List` items and TORQUE's `x` attribute, `extension`."""
    resources = dict(resource_items)
    if "select" in resources:
        definitions = select.ResourceDefinitions.infer_from_select(resources["select"])
        return select.parse_request(resources, definitions), resources.get("qos", "")
    parsed = torque_request.parse_request(resources, extension, node_names, strict=False)
    return parsed.request, parsed.qos
