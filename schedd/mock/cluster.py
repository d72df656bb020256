"""The mock server's state, and its accounting of allocated resources."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable

from protocol import TORQUE_6_1, Dialect, Failure, Trigger
from schedd.mock.records import PENDING_STATES, MockAllocation, MockJob, MockNode, MockReservation, MockViolation
from schedd.mock.timers import TimerQueue
from schedd.mock.values import MockRequestError, is_true, try_parse_amount

MAX_HISTORY_LENGTH = 100_000

_VERSIONS = {
    "torque-2.1": "2.1.8",
    "torque-2.5.0": "2.5.0",
    "torque-2.5": "2.5.13",
    "torque-6.1": "6.1.3",
    "openpbs": "23.06.06",
}

# OpenPBS's resource definitions: (type, flags in qmgr's syntax).
_BUILT_IN_RESOURCES = {
    **dict.fromkeys(["ncpus", "ngpus"], ("long", "hnq")),
    **dict.fromkeys(["mem", "vmem"], ("size", "hnq")),
    **dict.fromkeys(["host", "vnode", "arch"], ("string", "h")),
    **dict.fromkeys(["walltime", "soft_walltime", "cput"], ("long", "")),
    **dict.fromkeys(["pmem", "pvmem"], ("size", "")),
    **dict.fromkeys(["select", "place", "nodes"], ("string", "")),
    "mpiprocs": ("long", "hq"),
    "ompthreads": ("long", "h"),
    "nodect": ("long", "q"),
}


class MockCluster:
    def __init__(self, dialect: Dialect, name: str, timers: TimerQueue) -> None:
        self.dialect = dialect
        self.is_openpbs = dialect.framed
        self.is_torque_6 = dialect is TORQUE_6_1
        self.name = name
        self.timers = timers
        self.settings = {
            "scheduling": "True",
            "scheduler_iteration": "600",
            "default_queue": "batch",
            "query_other_jobs": "True",
            "pbs_version": _VERSIONS[dialect.name],
            **({"default_chunk.ncpus": "1"} if self.is_openpbs else {"keep_completed": "300"}),
        }
        self.scheduler_settings = {"preempt_order": "SCR", "partition": "pbs-default", "job_run_wait": "runjob_hook"}
        self.resources = dict(_BUILT_IN_RESOURCES)
        self.queues: dict[str, dict[str, str]] = {}
        self.nodes: dict[str, MockNode] = {}
        self.jobs: dict[str, MockJob] = {}
        self.purged_jobs: OrderedDict[str, MockJob] = OrderedDict()
        self.ids_by_name: dict[str, str] = {}
        self.dependent_jobs: dict[str, list[tuple[str, MockJob]]] = {}
        self.reservations: dict[str, MockReservation] = {}
        self.next_sequence_number = 1
        self.start_delay_seconds = 0.0
        self.violations: deque[MockViolation] = deque(maxlen=MAX_HISTORY_LENGTH)
        self.jobs_by_queue_and_state: Counter[tuple[str, str]] = Counter()
        # By (queue, user), and by (queue, "") for all users.
        self.unfinished_jobs: Counter[tuple[str, str]] = Counter()
        # By (queue, resource), and by ("", resource) for the whole server.
        self.assigned: Counter[tuple[str, str]] = Counter()
        self.notify_scheduler: Callable[[Trigger], None] = lambda trigger: None

    @property
    def is_scheduling(self) -> bool:
        return is_true(self.settings.get("scheduling", ""))

    def allocate_sequence_number(self, requested_number: int | None = None) -> int:
        number = self.next_sequence_number if requested_number is None else requested_number
        self.next_sequence_number = max(self.next_sequence_number, number + 1)
        return number

    def resolve_job_id(self, reference: str) -> str:
        """Return the job id for `reference`: a job name, a sequence number, or an id with any server suffix."""
        return self.ids_by_name.get(reference) or f"{reference.partition('.')[0]}.{self.name}"

    def get_listed_job(self, job_id: str) -> MockJob:
        """Return the job that `job_id` in a request refers to. Only OpenPBS accepts an id without a server suffix."""
        job = self.jobs.get(job_id)
        if job is None and (self.is_openpbs or "." in job_id):
            job = self.jobs.get(f"{job_id.partition('.')[0]}.{self.name}")
        if job is None:
            raise MockRequestError(Failure.UNKNOWN_JOB)
        if job.state == "F":
            raise MockRequestError(Failure.JOB_FINISHED)
        return job

    def get_node(self, name: str) -> MockNode:
        if name not in self.nodes:
            raise MockRequestError(Failure.UNKNOWN_VNODE if self.is_openpbs else Failure.UNKNOWN_NODE, name)
        return self.nodes[name]

    def get_queue(self, name: str) -> dict[str, str]:
        if name not in self.queues:
            raise MockRequestError(Failure.UNKNOWN_QUEUE, name)
        return self.queues[name]

    def is_routing_queue(self, queue: str) -> bool:
        return self.queues[queue].get("queue_type", "").lower().startswith("r")

    def mark_modified(self, job: MockJob) -> None:
        job.cached_status = None
        job.modify_time = int(self.timers.get_time())
        if job.array:
            job.array.parent.cached_status = None

    def set_state(self, job: MockJob, state: str, substate: int, queue: str | None = None) -> None:
        self._update_job_counts(job, -1)
        job.state, job.substate, job.queue = state, substate, queue or job.queue
        self._update_job_counts(job, 1)
        self.mark_modified(job)

    def _update_job_counts(self, job: MockJob, delta: int) -> None:
        # TORQUE counts an array's subjobs, and OpenPBS its parent.
        if job.state == "T" or (job.array and job.is_array != self.is_openpbs):
            return
        self.jobs_by_queue_and_state[job.queue, job.state] += delta
        if job.state not in "CFX":
            self.unfinished_jobs[job.queue, job.user] += delta
            self.unfinished_jobs[job.queue, ""] += delta

    def update_pending_state(self, job: MockJob) -> None:
        """Set the state of `job`, if it is pending, to Q, H or W according to its holds and `Execution_Time`."""
        if job.state not in PENDING_STATES and job.state != "T":
            self.mark_modified(job)
            return
        now = self.timers.get_time()
        delay_seconds = int(job.attributes.get("Execution_Time", 0)) - now
        if job.holds:
            job.eligible_time = None
            self.set_state(job, "H", 22 if "d" in job.holds else 20)
        elif delay_seconds > 1e-3:
            job.eligible_time = None
            self.set_state(job, "W", 30)
            self.timers.call_at(
                now + delay_seconds, lambda: self.update_pending_state(job) if job.state == "W" else None
            )
        elif job.state != "Q":
            job.eligible_time = job.eligible_time or int(now)
            self.set_state(job, "Q", 10)
            self.notify_scheduler(Trigger.JOB_QUEUED)

    def remove_job(self, job: MockJob) -> None:
        if self.jobs.pop(job.id, None) is None:
            return
        self._update_job_counts(job, -1)
        self.dependent_jobs.pop(job.id, None)
        job.cached_status = None
        self.purged_jobs[job.id] = job
        if len(self.purged_jobs) > MAX_HISTORY_LENGTH:
            _, oldest = self.purged_jobs.popitem(last=False)
            if self.ids_by_name.get(oldest.name) == oldest.id:
                del self.ids_by_name[oldest.name]

    def allocate_resources(self, job: MockJob) -> list[str]:
        """Assign `job.allocations`, free or not, and return a message for each oversubscription."""
        job.has_resources = True
        _assign_slots(job, job.allocations)
        oversubscriptions = self._charge_job(job, 1)
        if job.is_exclusive:
            oversubscriptions += [f"{node.name} is not empty" for node, _ in job.allocations if len(node.jobs) > 1]
        return oversubscriptions

    def leak_allocations(self, job: MockJob, allocations: tuple[MockAllocation, ...]) -> None:
        """Assign `allocations` to the pending `job`, until `release_leaked_allocations`."""
        # The server leaks only its own slots. The job has no process that could use memory.
        allocations = tuple(
            MockAllocation(node, {name: amounts[name] for name in ("ncpus", "ngpus") if name in amounts})
            for node, amounts in allocations
        )
        job.leaked_allocations += allocations
        _assign_slots(job, allocations)
        self.charge_nodes(allocations, 1)

    def release_leaked_allocations(self, job: MockJob) -> None:
        self.charge_nodes(job.leaked_allocations, -1)
        for node, _ in job.leaked_allocations:
            node.jobs.pop(job, None)
        job.leaked_allocations = ()

    def release_resources(self, job: MockJob) -> None:
        if job.has_resources:
            job.has_resources = False
            self._charge_job(job, -1)
            self.release_leaked_allocations(job)
            for node, _ in job.allocations:
                node.jobs.pop(job, None)

    def charge_nodes(self, allocations: tuple[MockAllocation, ...], sign: int) -> list[str]:
        """Add (`sign` 1) or subtract (-1) `allocations` on their nodes. Return a message for each oversubscription."""
        oversubscriptions = []
        for node, amounts in allocations:
            node.cached_status = None
            for resource, amount in amounts.items():
                node.assigned[resource] += sign * amount
                if amount and resource in node.capacity and node.get_free_amount(resource) < 0:
                    oversubscriptions.append(
                        f"{node.name} has {node.assigned[resource]} of {node.capacity[resource]} {resource}"
                    )
        return oversubscriptions

    def _charge_job(self, job: MockJob, sign: int) -> list[str]:
        reservation = self.reservations.get(f"{job.queue}.{self.name}")
        if reservation:
            return _charge_reservation(reservation, job.allocations, sign)
        oversubscriptions = self.charge_nodes(job.allocations, sign)
        for key, text in job.attributes.items():
            resource = key.removeprefix("Resource_List.")
            if "q" in self.resources.get(resource, "  ")[1] and (amount := try_parse_amount(text)):
                for scope, settings in (("", self.settings), (job.queue, self.queues.get(job.queue, {}))):
                    self.assigned[scope, resource] += sign * amount
                    limit = try_parse_amount(settings.get(f"resources_available.{resource}", ""))
                    if limit is not None and self.assigned[scope, resource] > limit:
                        oversubscriptions.append(f"{scope or 'the server'} has more than {limit} {resource}")
        return oversubscriptions


def _assign_slots(job: MockJob, allocations: tuple[MockAllocation, ...]) -> None:
    for node, amounts in allocations:
        job_slots = node.jobs.setdefault(job, ([], []))
        for resource_index, resource in enumerate(("ncpus", "ngpus")):
            if count := amounts.get(resource, 0):
                used_slots = {slot for slots in node.jobs.values() for slot in slots[resource_index]}
                free_slots = (slot for slot in range(len(used_slots) + count) if slot not in used_slots)
                job_slots[resource_index].extend(next(free_slots) for _ in range(count))


def _charge_reservation(reservation: MockReservation, allocations: tuple[MockAllocation, ...], sign: int) -> list[str]:
    """Charge `allocations` to `reservation` only, because its nodes are already charged for all of it."""
    oversubscriptions = []
    for node, amounts in allocations:
        node.cached_status = None
        for resource, amount in amounts.items():
            reservation.used[node.name, resource] += sign * amount
            reserved_amounts = [
                allocation.amounts.get(resource, 0) for allocation in reservation.allocations if allocation.node is node
            ]
            is_limited = resource == "ncpus" or any(reserved_amounts)
            if is_limited and reservation.used[node.name, resource] > sum(reserved_amounts):
                oversubscriptions.append(f"{reservation.id} has too little {resource} on {node.name}")
    return oversubscriptions
