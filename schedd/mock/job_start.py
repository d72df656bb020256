"""Job starts. Like the real servers, the mock validates little, but it records invalid starts as violations."""

import time

from protocol import Failure
from schedd.mock import admission
from schedd.mock.cluster import MockCluster
from schedd.mock.job_lifecycle import finish_job, requeue_job, schedule_end, set_job_timer
from schedd.mock.placement import count_requested_cores, format_exec_vnode, parse_exec_vnode, parse_host_list
from schedd.mock.records import (
    ACTIVE_STATES,
    PENDING_STATES,
    MockAllocation,
    MockJob,
    MockNode,
    MockViolation,
    ViolationKind,
)
from schedd.mock.values import MockRequestError, format_ranges, is_true

FAILED_START_SECONDS = 2
ABORT_SECONDS = 0.1
_PROLOGUE_ABORTED = -2
_MAX_RUN_COUNT = 20


class MockStartAttempt:
    """One attempt to start `job`. `records_violations` is true for a client's request, and false for an admin's."""

    def __init__(self, cluster: MockCluster, job: MockJob, records_violations: bool) -> None:
        self.cluster = cluster
        self.job = job
        self.records_violations = records_violations

    def _record_violation(self, kind: ViolationKind, detail: str, failure: Failure | None = None) -> None:
        if self.records_violations:
            violation = MockViolation(kind, self.job.id, detail, self.cluster.timers.get_time(), bool(failure))
            self.cluster.violations.append(violation)
        if failure:
            raise MockRequestError(failure, detail)

    def start_job(self, hosts: str, *, wait: bool, fail_silently: bool = False) -> None:
        """Start the job on `hosts`. A node failure requeues the job, and also raises an error if `wait` is true."""
        cluster, job = self.cluster, self.job
        self._check_job()
        parse_hosts = self._parse_checkpoint_hosts if job.checkpoint_allocations else self._parse_hosts
        allocations, exec_vnode = parse_hosts(hosts)
        self._check_nodes(allocations)
        if allocations[0].node.behaviour == "unresolvable":
            raise MockRequestError(Failure.HOST_NOT_ALLOWED)
        if error := self._check_slot_limit(allocations):
            if wait:
                raise error
            return
        node_failure = self._get_node_failure(allocations)
        self._allocate_nodes(allocations, exec_vnode)
        if node_failure or fail_silently:
            delay_seconds = node_failure.delay_seconds if node_failure else FAILED_START_SECONDS
            set_job_timer(cluster, job, delay_seconds, self._requeue_failed_start)
            if node_failure and wait:
                raise node_failure
        elif allocations[0].node.behaviour == "abort":
            set_job_timer(cluster, job, ABORT_SECONDS, lambda: finish_job(cluster, job, _PROLOGUE_ABORTED))
        elif cluster.start_delay_seconds and not wait:
            set_job_timer(cluster, job, cluster.start_delay_seconds, self._confirm_start)
        else:
            self._confirm_start()

    def adopt_running_job(self, hosts: str, start_time: float | None) -> None:
        """Mark the job as running on `hosts` since `start_time`, regardless of the state of its nodes and queue."""
        if self.job.is_array:
            raise MockRequestError(Failure.INVALID_REQUEST, "an array cannot have hosts; start its subjobs with qrun")
        self._allocate_nodes(*self._parse_hosts(hosts))
        if self.job.array:
            self.job.array.running_count += 1
        self.job.start_time = start_time or self.job.start_time
        self._confirm_start()

    def _parse_hosts(self, hosts: str) -> tuple[tuple[MockAllocation, ...], str]:
        """Return the allocations and exec_vnode of `hosts`. On OpenPBS, only an admin may use a TORQUE host list."""
        if self.cluster.is_openpbs and (self.records_violations or hosts.startswith("(")):
            return parse_exec_vnode(self.cluster, hosts), hosts
        return parse_host_list(self.cluster, self.job, hosts), ""

    def _parse_checkpoint_hosts(self, hosts: str) -> tuple[tuple[MockAllocation, ...], str]:
        """Return the checkpoint's allocations and exec_vnode. OpenPBS ignores `hosts`, and TORQUE rejects any."""
        cluster, job = self.cluster, self.job
        if cluster.is_openpbs:
            return job.checkpoint_allocations, job.attributes["exec_vnode"]
        if hosts:
            raise MockRequestError(Failure.TIED_TO_HOSTS, "allocated nodes must match checkpoint location")
        allocations = parse_host_list(cluster, job, job.attributes["exec_host"])
        if len({node for node, _ in allocations}) < len(allocations):
            raise MockRequestError(Failure.TIED_TO_HOSTS)
        return allocations, ""

    def _check_slot_limit(self, allocations: tuple[MockAllocation, ...]) -> MockRequestError | None:
        """Count the start against the slot limit of the job's TORQUE array. Return an error if it is over the limit."""
        cluster, array = self.cluster, self.job.array
        if array is None or cluster.is_openpbs:
            return None
        if array.slot_limit is None or array.running_count < array.slot_limit:
            array.running_count += 1
            return None
        if not cluster.is_torque_6:
            cluster.leak_allocations(self.job, allocations)
        return MockRequestError(
            Failure.INVALID_REQUEST,
            f"Cannot run job. Array slot limit is {array.slot_limit}"
            f" and there are already {array.running_count} jobs running",
        )

    def _check_job(self) -> None:
        cluster, job = self.cluster, self.job
        if job.is_array:
            raise MockRequestError(Failure.INVALID_REQUEST, "cannot run a job array")
        if job.state in ACTIVE_STATES:
            can_restart = cluster.is_openpbs and job.state == "S"
            self._record_violation("double_start", "job already running", None if can_restart else Failure.WRONG_STATE)
        elif job.state not in PENDING_STATES:
            raise MockRequestError(Failure.WRONG_STATE)
        if cluster.is_routing_queue(job.queue):
            raise MockRequestError(Failure.INVALID_REQUEST, "job not in execution queue")
        if job.state in "HW":
            failure = Failure.WRONG_STATE if cluster.is_torque_6 and job.state == "W" else None
            self._record_violation("started_held", f"job is in state {job.state}", failure)
        if not is_true(cluster.queues[job.queue].get("started", "")):
            failure = Failure.INVALID_REQUEST if cluster.is_torque_6 else None
            self._record_violation("started_held", "queue is stopped", failure)

    def _check_nodes(self, allocations: tuple[MockAllocation, ...]) -> None:
        cluster = self.cluster
        if not cluster.is_openpbs and len({node for node, _ in allocations}) < len(allocations):
            failure = None if cluster.is_torque_6 else Failure.UNKNOWN_NODE
            self._record_violation("duplicate_host", "a host is named twice", failure)
        for node, amounts in allocations:
            host = "the node" if cluster.is_torque_6 else f"REJHOST={node.name}"
            if node.flags:
                failure = None if cluster.is_openpbs else Failure.RESOURCES_BUSY
                self._record_violation("unavailable_node", f"{host} is {','.join(sorted(node.flags))}", failure)
            is_full = not cluster.is_openpbs and any(
                amounts[name] > node.get_free_amount(name) for name in ("ncpus", "ngpus")
            )
            if is_full or node.is_exclusive:
                self._record_violation("oversubscribed", f"{host} is busy", Failure.RESOURCES_BUSY)
        allocated_cores = sum(amounts.get("ncpus", 0) for _, amounts in allocations)
        requested_cores = count_requested_cores(self.job)
        if allocated_cores < requested_cores:
            self._record_violation("too_few_cores", f"{allocated_cores} cores of {requested_cores}")

    def _get_node_failure(self, allocations: tuple[MockAllocation, ...]) -> MockRequestError | None:
        cluster = self.cluster
        nodes = [node for node, _ in allocations]
        error = MockRequestError(Failure.NODE_REFUSED, "cannot send job to mom", FAILED_START_SECONDS)
        if any(node.behaviour == "hang" for node in nodes):
            error.delay_seconds = 300 if cluster.is_torque_6 else 6
            return error
        if _is_dead(nodes[0]):
            if cluster.is_torque_6:
                nodes[0].flags.add("down")
            return error
        if self.job.refused or any(node.behaviour == "refuse" for node in nodes):
            return error
        if cluster.dialect.header_version > 1 and any(map(_is_dead, nodes)):
            sister_error = MockRequestError(Failure.SISTERS_UNREACHABLE, delay_seconds=FAILED_START_SECONDS)
            return sister_error if cluster.is_torque_6 else error
        return None

    def _allocate_nodes(self, allocations: tuple[MockAllocation, ...], exec_vnode: str) -> None:
        cluster, job = self.cluster, self.job
        attributes = job.attributes
        job.allocations = allocations
        job.start_count += 1
        job.start_time, job.suspend_time, job.suspended_seconds = cluster.timers.get_time(), None, 0
        job.is_exclusive = attributes.get("node_exclusive") == "True" or any(
            _is_exclusive(node, attributes.get("Resource_List.place", "")) for node, _ in allocations
        )
        for message in cluster.allocate_resources(job):
            self._record_violation("oversubscribed", message)
        if cluster.is_openpbs:
            attributes["exec_vnode"] = exec_vnode or format_exec_vnode(cluster, allocations)
            start_time = time.strftime("%a %b %d at %H:%M", time.gmtime(job.start_time))
            attributes["comment"] = f"Job run at {start_time} on {attributes['exec_vnode']}"
        attributes["exec_host"] = "+".join(_format_exec_host(cluster, job, *allocation) for allocation in allocations)
        if gpus := [f"{node.name}-gpu/{gpu}" for node, _ in allocations for gpu in reversed(node.jobs[job][1])]:
            attributes |= {} if cluster.is_openpbs else {"exec_gpus": "+".join(gpus)}
        cluster.set_state(job, "R", 41 if cluster.is_openpbs else 40)
        if job.array and cluster.is_openpbs:
            cluster.set_state(job.array.parent, "B", 70)

    def _confirm_start(self) -> None:
        cluster, job = self.cluster, self.job
        cluster.set_state(job, "R", 42)
        schedule_end(cluster, job)
        for target in (job, job.array.parent) if job.array else (job,):
            admission.update_dependent_jobs(cluster, target)

    def _requeue_failed_start(self) -> None:
        if self.cluster.is_openpbs and self.job.start_count > _MAX_RUN_COUNT:
            self.job.holds += "s"
        # A job that a prologue requeues has reached its node, unlike one that was sent to a dead node.
        first_node = self.job.allocations[0].node
        requeue_job(self.cluster, self.job, is_reported=not (_is_dead(first_node) or first_node.behaviour == "hang"))


def _is_dead(node: MockNode) -> bool:
    return node.behaviour == "dead" or "down" in node.flags


def _is_exclusive(node: MockNode, place_spec: str) -> bool:
    sharing = node.attributes.get("sharing", "")
    if sharing.startswith("force") or sharing == "ignore_excl":
        return sharing.startswith("force_excl")
    return "excl" in place_spec or (sharing.startswith("default_excl") and "shared" not in place_spec)


def _format_exec_host(cluster: MockCluster, job: MockJob, node: MockNode, amounts: dict[str, int]) -> str:
    if cluster.is_openpbs:
        cores = amounts.get("ncpus", 0)
        return f"{node.host}/0" + ("" if cores == 1 else f"*{cores}")
    if cluster.is_torque_6:
        return f"{node.name}/{format_ranges(sorted(node.jobs[job][0]))}"
    return "+".join(f"{node.name}/{slot}" for slot in reversed(node.jobs[job][0]))
