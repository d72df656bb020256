"""A job as the server reports it."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from schedd.model.requests import Allocation, ResourceRequest
from schedd.model.stored_names import store_as
from schedd.model.units import UNLIMITED_WALLTIME


class JobState(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    WAITING = "waiting"
    """Waiting for its start time, or for the server to stage or move it."""
    STARTING = "starting"
    """The server has allocated nodes, which have not accepted the job yet."""
    RUNNING = "running"
    SUSPENDED = "suspended"
    EXITING = "exiting"
    DONE = "done"


PENDING_STATES = frozenset({JobState.QUEUED, JobState.HELD, JobState.WAITING})
ACTIVE_STATES = frozenset({JobState.STARTING, JobState.RUNNING, JobState.SUSPENDED, JobState.EXITING})


@store_as("user group account queue qos project")
class JobCredentials(NamedTuple):
    """The job attributes that select policy. Jobs with equal credentials have the same effective policy."""

    user: str
    group: str = ""
    account: str = ""
    queue: str = "batch"
    qos: str = ""
    """The requested quality of service, if any."""
    project: str = ""


@store_as("walltime cpu_time memory swap")
class ResourcesUsed(NamedTuple):
    """The resource usage of a running job, as measured by the server."""

    walltime: int = 0
    cpu_time: int = 0
    memory: int = 0
    swap: int = 0


@store_as("spans most_running")
class PendingSubjobs(NamedTuple):
    """The subjobs that have not started, of an array that the server lists as one job."""

    ranges: tuple[tuple[int, int, int], ...]
    """The subjob indexes, as (start, stop, step) arguments of `range`."""
    max_running: int | None = None

    def iterate_indexes(self) -> Iterator[int]:
        return chain.from_iterable(range(*bounds) for bounds in self.ranges)

    @property
    def subjob_count(self) -> int:
        return sum(len(range(*bounds)) for bounds in self.ranges)

    def has_index(self, index: int) -> bool:
        return any(index in range(*bounds) for bounds in self.ranges)

    def remove_index(self, index: int) -> PendingSubjobs:
        ranges = []
        for start, stop, step in self.ranges:
            if index in range(start, stop, step):
                ranges += [(start, index, step), (index + step, stop, step)]
            else:
                ranges.append((start, stop, step))
        return self._replace(ranges=tuple(bounds for bounds in ranges if bounds[0] < bounds[1]))


@store_as(
    "id owner request state walltime submitted eligible name comment allocation started ended "
    "start_count not_before holds dependency exit_status user_priority cpu_time rerunnable "
    "interactive now_or_never preempted used members array problem launch_failed"
)
class Job(NamedTuple):
    id: str
    """With the server's suffix: `12.head`, `12[3].head`, or `12[].head` for an array listed as one job."""
    credentials: JobCredentials
    request: ResourceRequest
    state: JobState = JobState.QUEUED
    walltime: int = UNLIMITED_WALLTIME
    submit_time: int = 0
    eligible_time: int = 0
    """When the server last made the job eligible; 0 if not reported."""
    name: str = ""
    comment: str = ""
    allocation: Allocation = ()
    """The allocation of an active or finished job. Empty for a pending job."""
    start_time: int = 0
    end_time: int = 0
    start_count: int = 0
    not_before: int = 0
    holds: str = ""
    """The server's hold letters, such as `u`, `o` and `s`."""
    dependency: str = ""
    """In the server's syntax, such as `afterok:7.head`. Only the dependencies that this job waits for."""
    exit_status: int | None = None
    user_priority: int = 0
    cpu_time: int = 0
    """The requested CPU time."""
    rerunnable: bool = True
    interactive: bool = False
    immediate: bool = False
    """The owner requested cancellation unless the job starts immediately."""
    preempted: bool = False
    """The server reports that the job was suspended by the scheduler, which must resume it."""
    resources_used: ResourcesUsed | None = None
    subjobs: PendingSubjobs | None = None
    array_id: str = ""
    """For a subjob, the id of its array."""
    error_message: str = ""
    """Why the job is unparsable or unsupported. It never starts, and any allocation it has stays in use."""
    launch_failed: bool = False
    """The first node of `allocation` aborted the run before the script, for a cause unrelated to the request."""

    def create_subjob(self, index: int) -> Job:
        return self._replace(id=self.id.replace("[]", f"[{index}]", 1), subjobs=None, array_id=self.id)


def shorten_job_id(job_id: str) -> str:
    return job_id.partition(".")[0]
