"""The slot limits of TORQUE job arrays, which the server enforces but does not list.

The server counts the running subjobs of each array and refuses a start at the limit. Only the reply to a
synchronous RunJob reports the limit and the count. This module works around two server defects:

- The count stays too high after a failed start. TORQUE 2.5 never corrects it. Later releases recount
  when a hold is released.
- TORQUE 2.5 assigns nodes before it checks the limit. A refused subjob keeps them until it has run or is
  purged, so subjobs start one at a time there, and a known limit is never exceeded.
"""

import re
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import structlog
import trio

from protocol import StatusObject, assignments, requests
from schedd.model.jobs import ACTIVE_STATES, PENDING_STATES, Job, JobState
from schedd.pbs.driver import SendRequest
from schedd.pbs.jobs import get_array_id
from schedd.pbs.listings import ListingCache, StatusQuery
from schedd.pbs.values import parse_integer
from schedd.resource_manager import FailureSource, RequestFailure

log = structlog.get_logger()

_ARRAY_QUERY = StatusQuery(
    "arrays", partial(requests.StatusJob, "", extension="summarize_arrays"), ("ctime", "mtime"), ("submit_args",)
)
_LIMIT_IN_REFUSAL = re.compile(r"slot limit is (\d{1,9}) and there are already (\d{1,9}) jobs running")
_LIMIT_IN_ARGUMENTS = re.compile(r"(?:^| )-t ?[\d,-]+%(\d{1,9})(?: |$)")
_CREATION_SECONDS = 1
"""The server modifies an array this soon after `ctime`, when it creates the subjobs."""
_REPLY_TIMEOUT_SECONDS = 5
"""The server checks the limit before it contacts the node, so a later reply is not a slot limit refusal."""
_NOT_SENT = RequestFailure(FailureSource.STALE_VIEW, "not sent, because the array may have reached its slot limit")


@dataclass(eq=False, slots=True)
class _ArrayState:
    id: str
    limit: int | None = None
    """None if the array has no limit, or none is known."""
    leaked_slot_count: int = 0
    """Subjobs that the server counts as running although they are not."""
    modified_time: int | None = None
    """The array's `mtime` for which `limit` is valid. `qalter -t %N` changes both."""
    is_unaltered: bool = False
    """The array still has the limit that it was submitted with."""
    queued_jobs: dict[str, Job] = field(default_factory=dict)
    active_states: dict[str, JobState] = field(default_factory=dict)
    server_held_ids: set[str] = field(default_factory=set)
    ended_start_counts: dict[str, int] = field(default_factory=dict)
    """For each listed subjob, how many of its starts are known to have failed or completed."""
    blocked_ids: Set[str] = frozenset()
    """The queued subjobs that are reported as held."""
    error_message: str = ""
    reported_leaked_slot_count: int = 0
    sent_count: int = 0
    """Starts since the last poll that the server may have counted."""
    awaits_poll: bool = False
    """The counts are uncertain, so no subjob starts before the next poll."""
    lock: trio.Lock = field(default_factory=trio.Lock)

    @property
    def occupied_slot_count(self) -> int:
        return len(self.active_states) + self.sent_count


class SlotLimits:
    def __init__(self, *, can_recount: bool) -> None:
        """`can_recount` is false up to TORQUE 2.5, whose refusals also leave nodes assigned."""
        self._can_recount = can_recount
        self._arrays: dict[str, _ArrayState] = {}
        self._changed_arrays: set[_ArrayState] = set()
        self._node_holder_ids: set[str] = set()
        """Subjobs that were refused and have not run since, to which the server still assigns nodes."""
        self._purgeable_ids: set[str] = set()

    async def fetch_arrays(self, listings: ListingCache, changed: Collection[StatusObject]) -> None:
        """Read the arrays' own attributes, if one of them is new or its limit keeps subjobs waiting."""
        new_ids = {get_array_id(job.name) for job in changed if "[" in job.name} - self._arrays.keys()
        if not new_ids and not any(array.blocked_ids or array.awaits_poll for array in self._arrays.values()):
            return
        for status in (await listings.fetch_listing(_ARRAY_QUERY, full_refresh=True)).objects:
            if status.name in new_ids:
                self._add_array(status.name, status.attributes)
            elif array := self._arrays.get(status.name):
                modified_time = parse_integer(status.attributes.get("mtime"))
                if array.modified_time not in (None, modified_time):
                    array.limit, array.is_unaltered = None, False
                    self._changed_arrays.add(array)
                array.modified_time = modified_time

    def _add_array(self, array_id: str, attributes: Mapping[str, str]) -> None:
        modified_time = parse_integer(attributes.get("mtime"))
        array = self._arrays[array_id] = _ArrayState(array_id, modified_time=modified_time)
        # On later releases a refusal has no side effects, and is the more reliable source of the limit.
        if not self._can_recount and modified_time <= parse_integer(attributes.get("ctime")) + _CREATION_SECONDS:
            array.is_unaltered = True
            if match := _LIMIT_IN_ARGUMENTS.search(attributes.get("submit_args", "")):
                array.limit = int(match[1])

    def adjust_jobs(self, jobs: dict[str, Job], removed_ids: Set[str], previous_jobs: Mapping[str, Job]) -> None:
        """Report the queued subjobs beyond each limit as held, as the server does for those it holds."""
        for job_id in removed_ids:
            if (job := previous_jobs.get(job_id)) and job.array_id:
                self._remove_subjob(job)
        for job in jobs.values():
            if job.array_id:
                self._update_subjob(job)
        for array in self._changed_arrays:
            self._block_subjobs(array, jobs)
            if not array.ended_start_counts:
                del self._arrays[array.id]
        self._changed_arrays = set()

    def _get_changed_array(self, array_id: str) -> _ArrayState:
        array = self._arrays.get(array_id) or self._arrays.setdefault(array_id, _ArrayState(array_id))
        self._changed_arrays.add(array)
        return array

    def _remove_subjob(self, job: Job) -> None:
        array = self._get_changed_array(job.array_id)
        array.queued_jobs.pop(job.id, None)
        array.active_states.pop(job.id, None)
        array.ended_start_counts.pop(job.id, None)
        array.server_held_ids.discard(job.id)
        if job.id in self._node_holder_ids:
            self._node_holder_ids.remove(job.id)
            log.error("cores_leaked", job=job.id, remedy="restart pbs_server; running jobs are not affected")

    def _update_subjob(self, job: Job) -> None:
        array = self._get_changed_array(job.array_id)
        if job.state is JobState.QUEUED and not job.holds:
            array.queued_jobs[job.id] = job
        else:
            array.queued_jobs.pop(job.id, None)
        if job.state in ACTIVE_STATES:
            array.active_states[job.id] = job.state
            self._node_holder_ids.discard(job.id)
        else:
            array.active_states.pop(job.id, None)
        if job.state is JobState.HELD and not job.holds:
            array.server_held_ids.add(job.id)
        else:
            array.server_held_ids.discard(job.id)
        if job.state is JobState.DONE and job.id in self._node_holder_ids:
            self._purgeable_ids.add(job.id)

        recorded_count = array.ended_start_counts.get(job.id, 0)
        failed_count = job.start_count - (job.state not in PENDING_STATES)
        if not self._can_recount:
            array.leaked_slot_count += max(0, failed_count - recorded_count)
        ended_count = job.start_count if job.state is JobState.DONE else failed_count
        array.ended_start_counts[job.id] = max(recorded_count, ended_count)

    def _block_subjobs(self, array: _ArrayState, jobs: dict[str, Job]) -> None:
        array.sent_count, array.awaits_poll = 0, False
        if array.is_unaltered and array.server_held_ids:
            # The server leaves as many subjobs unheld as the limit allows.
            array.limit = max(array.limit or 0, _count_unheld_subjobs(array)) or None
        blocked_ids: Set[str] = frozenset()
        error_message = ""
        if array.limit is not None:
            leaked_count = 0 if self._is_recount_safe(array) else array.leaked_slot_count
            free_count = max(0, array.limit - leaked_count - len(array.active_states))
            if len(array.queued_jobs) > free_count:
                blocked_ids = set(islice(array.queued_jobs, free_count, None))
            if leaked_count:
                error_message = self._report_leaked_slots(array, array.limit)
        if error_message != array.error_message:
            job_ids = blocked_ids | array.blocked_ids
        else:
            job_ids = (blocked_ids ^ array.blocked_ids) | (jobs.keys() & blocked_ids)
        for job_id in job_ids:
            if job := array.queued_jobs.get(job_id):
                if job_id in blocked_ids:
                    job = job._replace(state=JobState.HELD, error_message=job.error_message or error_message)
                jobs[job_id] = job
        array.blocked_ids, array.error_message = blocked_ids, error_message

    def _report_leaked_slots(self, array: _ArrayState, limit: int) -> str:
        """Log a change of `array.leaked_slot_count`. Return an error message if no slot is left."""
        leaked_count = array.leaked_slot_count
        remedy = f"qalter -t %{max(limit, leaked_count) + 1} '{array.id}'"
        if leaked_count != array.reported_leaked_slot_count:
            array.reported_leaked_slot_count = leaked_count
            log.warning("array_slots_leaked", array=array.id, limit=limit, leaked=leaked_count, remedy=remedy)
        if leaked_count < limit:
            return ""
        return (
            f"the server counts {leaked_count} failed or requeued starts against the array's slot limit of"
            f" {limit}; raise the limit with: {remedy}"
        )

    def _is_recount_safe(self, array: _ArrayState) -> bool:
        """pbs_server can loop forever if a recount finds free slots while it holds subjobs of `array`."""
        return self._can_recount and (not array.server_held_ids or _count_unheld_subjobs(array) >= (array.limit or 0))

    async def start_subjob(self, job: Job, request: requests.RunJob, send: SendRequest) -> RequestFailure | None:
        """Send the synchronous `request` for `job`, unless its array is known to be at its limit."""
        array = self._get_changed_array(job.array_id)
        if self._can_recount and array.limit is None:
            return await self._send_run_request(array, request, send)
        async with array.lock:
            if array.leaked_slot_count and not array.awaits_poll and self._is_recount_safe(array):
                # This releases no hold. The server recounts, and then reports that nothing was released.
                await send(requests.ReleaseJob(job.id, assignments({"Hold_Types": "n"})))
                array.leaked_slot_count = 0
            return await self._send_run_request(array, request, send)

    async def _send_run_request(
        self, array: _ArrayState, request: requests.RunJob, send: SendRequest
    ) -> RequestFailure | None:
        used_count = array.occupied_slot_count + array.leaked_slot_count
        if array.awaits_poll or (array.limit is not None and used_count >= array.limit):
            return _NOT_SENT
        array.sent_count += 1
        try:
            failure = await send(request, max_wait_seconds=_REPLY_TIMEOUT_SECONDS)
        except trio.TooSlowError:
            # The node is slow. As after an asynchronous start, a later status shows the result.
            failure = None
            array.awaits_poll |= not self._can_recount
        if failure is None or failure.source is FailureSource.NODE:
            # The server frees all nodes of a subjob when its run or its failed start ends.
            self._node_holder_ids.discard(request.job)
        if failure is None or failure.source is FailureSource.NO_ANSWER:
            return failure
        # On 2.5 a start that its node refused keeps its slot, and the next poll counts that as leaked.
        if failure.source is not FailureSource.NODE or self._can_recount:
            array.sent_count -= 1
        if not (match := _LIMIT_IN_REFUSAL.search(failure.message)):
            return failure
        array.limit, array.modified_time, array.is_unaltered = int(match[1]), None, False
        array.leaked_slot_count = max(0, int(match[2]) - array.occupied_slot_count)
        array.awaits_poll = True
        if not self._can_recount:
            self._node_holder_ids.add(request.job)
        return failure._replace(source=FailureSource.STALE_VIEW)

    async def purge_deleted_subjobs(self, send: SendRequest) -> None:
        """Purge the deleted subjobs that still hold nodes, since only a purge frees them."""
        while self._purgeable_ids:
            job_id = self._purgeable_ids.pop()
            self._node_holder_ids.discard(job_id)
            if await send(requests.DeleteJob(job_id, extension="delpurge=1")):
                log.error("cores_leaked", job=job_id, remedy=f"qdel -p '{job_id}', or restart pbs_server")


def _count_unheld_subjobs(array: _ArrayState) -> int:
    """Count the queued and active subjobs, except exiting ones, whose successors are already released."""
    return len(array.queued_jobs) + sum(state is not JobState.EXITING for state in array.active_states.values())
