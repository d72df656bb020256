"""TORQUE jobs that must restart on their previous hosts, because of a checkpoint or staged files.

The status does not show this: `exec_host` also remains on pending jobs that may run anywhere. The server
refuses every host list for a pinned job, without side effects, and restarts it on `exec_host` when given
none. It reads that attribute as a host list, which fails for more than one slot on a host, so schedd first
rewrites it in that form.
"""

from collections.abc import Awaitable, Callable, Set
from dataclasses import replace

from protocol import Request, StatusObject, assignments, requests
from schedd.model.jobs import PENDING_STATES, Job
from schedd.model.requests import Chunk
from schedd.pbs.jobs import JobReader, pin_request
from schedd.resource_manager import FailureSource, RequestFailure


class PinnedJobs:
    def __init__(self, refusal_code: int) -> None:
        self._refusal_code = refusal_code
        self._pinned_variants: dict[str, Job] = {}
        """The pending jobs that have an `exec_host`, each with its request pinned to those hosts."""
        self._pinned_ids: set[str] = set()
        self._newly_pinned_ids: set[str] = set()

    def record_hosts(self, job: Job, status: StatusObject, reader: JobReader) -> None:
        """Record the previous hosts of `job`, which has been started before."""
        if job.state not in PENDING_STATES or not (exec_host := status.attributes.get("exec_host")):
            self._remove_job(job.id)
            return
        try:
            allocation = reader.parse_allocation(exec_host, status.attributes.get("exec_gpus", ""), job.request)
        except ValueError:
            self._remove_job(job.id)
            return
        chunks = (Chunk(1, task.amounts, host=task.node) for task in allocation)
        self._pinned_variants[job.id] = job._replace(request=pin_request(job.request, chunks))

    def _remove_job(self, job_id: str) -> None:
        if self._pinned_variants.pop(job_id, None):
            self._pinned_ids.discard(job_id)
            self._newly_pinned_ids.discard(job_id)

    def adjust_jobs(self, jobs: dict[str, Job], removed_ids: Set[str]) -> None:
        """Put the pinned variant of each pinned job that is new or changed into `jobs`."""
        for job_id in self._pinned_variants.keys() & removed_ids:
            self._remove_job(job_id)
        for job_id in self._newly_pinned_ids | (jobs.keys() & self._pinned_ids):
            jobs[job_id] = self._pinned_variants[job_id]
        self._pinned_ids |= self._newly_pinned_ids
        self._newly_pinned_ids = set()

    async def start_job(
        self, request: requests.RunJob, send: Callable[[Request], Awaitable[RequestFailure | None]]
    ) -> RequestFailure | None:
        """Send `request`. The first attempt always names hosts, because a job can become unpinned without notice."""
        failure = await send(request)
        if failure is None or failure.code != self._refusal_code or request.job not in self._pinned_variants:
            return failure
        if request.job in self._pinned_ids:
            rewrite = requests.ModifyJob(request.job, assignments({"exec_host": request.hosts}))
            return await send(rewrite) or await send(replace(request, hosts=""))
        self._newly_pinned_ids.add(request.job)
        return failure._replace(source=FailureSource.STALE_VIEW)
