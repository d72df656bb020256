"""Distinguish a TORQUE job that its node aborted from one that named a missing directory with `qsub -d` or `-D`.

Both end with the same exit status. The directories are in the job's environment, which is too large to
request for every job.
"""

import re
from collections.abc import Collection
from functools import partial

from protocol import StatusObject, requests
from schedd.model.jobs import Job
from schedd.pbs.jobs import JOB_EXEC_FAIL2
from schedd.pbs.listings import ListingCache, StatusQuery

_ENVIRONMENT_QUERY = StatusQuery(
    "environments", partial(requests.StatusJob, ""), ("Variable_List",), build_object_request=requests.StatusJob
)
_DIRECTORY_VARIABLE = re.compile(r"(?:^|[,\n])PBS_O_(?:INIT|ROOT)DIR=")
_EXIT_STATUS = str(JOB_EXEC_FAIL2)
_MAX_QUERIES_PER_POLL = 100


class LaunchFailureVerifier:
    def __init__(self) -> None:
        self._verified_ids: set[str] = set()

    async def fetch_environments(self, listings: ListingCache, changed: Collection[StatusObject]) -> None:
        """Read the environment of the most recent jobs in `changed` that failed to launch."""
        job_ids = [
            job.name
            for job in changed
            if _EXIT_STATUS in job.values and job.attributes.get("exit_status") == _EXIT_STATUS
        ]
        self._verified_ids = {
            job.name
            for job_id in job_ids[-_MAX_QUERIES_PER_POLL:]
            for job in await listings.fetch_object(_ENVIRONMENT_QUERY, job_id)
            if not _DIRECTORY_VARIABLE.search(job.attributes.get("Variable_List", ""))
        }

    def verify_job(self, job: Job) -> Job:
        """Return `job`, with `launch_failed` cleared unless its environment names no directory."""
        if job.launch_failed and job.id not in self._verified_ids:
            return job._replace(launch_failed=False)
        return job
