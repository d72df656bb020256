"""Conversion of an OpenPBS job's status to a `Job`."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial

from protocol import StatusObject
from schedd.model.jobs import PENDING_STATES, Job, JobState, PendingSubjobs
from schedd.model.requests import Allocation, Chunk, ResourceRequest
from schedd.pbs.jobs import JobReader, ParsedRequest, pin_request
from schedd.pbs.openpbs import select
from schedd.pbs.values import ONE_CORE, parse_integer

_INDEX_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)


class OpenPbsJobReader(JobReader):
    START_TIME, END_TIME, START_COUNT, EXIT_STATUS = "stime", "obittime", "run_count", "Exit_status"
    ALLOCATION_KEYS = ("exec_vnode", "")
    PREEMPTED_SUBSTATE = "45"
    NON_REQUEST_KEYS = ("array_indices_remaining", "max_run_subjobs")

    def __init__(self, definitions: select.ResourceDefinitions) -> None:
        super().__init__()
        self.definitions = definitions
        self.read_exec_vnode = lru_cache(maxsize=4096)(partial(select.read_exec_vnode, definitions=definitions))

    def read_schedulable_job(self, status: StatusObject) -> Job | None:
        """Return None for another scheduler's job, a queued subjob, or an array without pending subjobs."""
        job = self.read_job(status)
        if job.credentials.queue in self.definitions.foreign_queues:
            return None
        if "[]" in job.id:
            return _add_pending_subjobs(job, status.attributes)
        if job.array_id:
            # A requeued subjob is among its array's remaining indexes again.
            return None if job.state is JobState.QUEUED else job
        if job.start_count and job.state in PENDING_STATES:
            return self._pin_to_previous_vnodes(job, status.attributes.get("exec_vnode", ""))
        return job

    def _pin_to_previous_vnodes(self, job: Job, exec_vnode: str) -> Job:
        """A pending job with a checkpoint or staged files keeps `exec_vnode`, and can restart only there."""
        try:
            tasks = [task for task in self.read_exec_vnode(exec_vnode) if task.amounts]
        except ValueError as error:
            return job._replace(error_message=f"exec_vnode: {error}")
        if not tasks:
            return job
        self.requested_resources.add("vnode")
        chunks = (Chunk(1, task.amounts, frozenset({f"vnode={task.node}"})) for task in tasks)
        return job._replace(request=pin_request(job.request, chunks)._replace(split_by_parser=True))

    def parse_request(self, attributes: Mapping[str, str], resources: Mapping[str, str]) -> ParsedRequest:
        try:
            request = self.parse_resources({**resources, "select": attributes.get("schedselect", "")})
        except ValueError as error:
            return ParsedRequest(ONE_CORE, error_message=str(error))
        if "min_walltime" in resources:
            # The scheduler is expected to set the walltime. Started unchanged, the job would have no limit.
            return ParsedRequest(request, error_message="min_walltime is not supported; request a walltime")
        return ParsedRequest(request, resources.get("qos", ""))

    def parse_resources(self, resources: Mapping[str, str]) -> ResourceRequest:
        """Parse `resources`, and record the features that the node reader must compute for the request."""
        request = select.parse_request(resources, self.definitions)
        for feature in {feature for chunk in request.chunks for feature in chunk.features}:
            name, _, value = feature.partition("=")
            resource = self.definitions.by_name[name]
            if name == "vnode":
                self.requested_resources.add(name)
            elif resource.is_numeric or (resource.kind, value) == ("boolean", "False"):
                self.requested_resources.add(feature)
        if request.group_by in ("host", "vnode"):
            self.requested_resources.add(request.group_by)
        return request

    def parse_allocation(self, hosts_text: str, gpus_text: str, request: ResourceRequest) -> Allocation:
        return self.read_exec_vnode(hosts_text)


def _add_pending_subjobs(array: Job, attributes: Mapping[str, str]) -> Job | None:
    indexes_text, max_running_text = attributes.get("array_indices_remaining", ""), attributes.get("max_run_subjobs")
    if array.state not in PENDING_STATES or indexes_text in ("", "-"):
        return None
    ranges = []
    for term in indexes_text.split(","):
        if (match := _INDEX_RANGE.fullmatch(term.strip())) is None:
            return array._replace(array_id="", error_message=f"{term!r} is not a range of array indexes")
        ranges.append((int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    max_running = parse_integer(max_running_text) if max_running_text else None
    return array._replace(array_id="", subjobs=PendingSubjobs(tuple(ranges), max_running))
