"""Attribute failed starts to jobs or nodes. No I/O: the result is a list of state changes.

A refusal alone does not show which of the two is at fault, so both get a record:

- The job is retried on other nodes. If it runs there, the nodes that refused it are confirmed as faulty, and
  are excluded with an exponential back-off.
- If three nodes refuse it, the job is deferred, and the nodes that were excluded because of it are reopened.
- Until one of these happens, the node is excluded once, briefly, and only if few other unconfirmed nodes are.
"""

from typing import NamedTuple

from schedd.config.service import DeferralSettings
from schedd.model.jobs import Job
from schedd.model.requests import Allocation
from schedd.model.state import (
    DEFERRALS,
    JOB_RESERVATIONS,
    NODE_BACKOFFS,
    Deferral,
    NodeBackoff,
    SchedulerState,
    StateChange,
)
from schedd.policy.start_failures import RETRY_DELAY_SECONDS

MAX_NODE_BACKOFF_SECONDS = 1800
UNCONFIRMED_BACKOFF_SECONDS = 15
"""Half of the default poll interval. The other half is for trying the failing jobs that rank before a valid one."""
JOB_FAULT_NODE_COUNT = 3
"""A job that this many nodes refuse is deferred."""
MAX_UNCONFIRMED_NODE_FRACTION = 0.25
MAX_REPEATED_REFUSAL_COUNT = 8
"""A job that is refused this often is deferred, even if it can use only one or two nodes."""
MIN_ABORT_BACKOFF_SECONDS = 600
MAX_ABORT_BACKOFF_SECONDS = 6 * 3600
"""Each retry of a node that aborts jobs can destroy another job, so its back-off is longer."""


def compute_backoff(attempt: int, max_seconds: float, min_seconds: float = RETRY_DELAY_SECONDS) -> int:
    """Return the delay in seconds after failure number `attempt`, counted from 1. It doubles with each failure."""
    return int(min(min_seconds * 2 ** min(attempt - 1, 40), max(max_seconds, min_seconds)))


class BackoffChanges(NamedTuple):
    state_changes: list[StateChange]
    excluded_nodes: dict[str, NodeBackoff]
    """The nodes whose back-off has just begun."""
    reopened_nodes: list[str]
    deferred_jobs: dict[str, Deferral]


class StartFailureHandler:
    """Accumulates in `changes` the deferrals and node back-offs for one batch of failures, in order."""

    def __init__(self, state: SchedulerState, settings: DeferralSettings, now: int, node_count: int) -> None:
        """`node_count` is the number of nodes that are neither down nor offline."""
        self._node_backoffs = dict(state.node_backoffs)
        self._deferrals = dict(state.deferrals)
        self._settings = settings
        self._now = now
        self._node_count = node_count
        self._unconfirmed_nodes = {
            node for node, record in state.node_backoffs.items() if record.end_time > now and not record.confirmed
        }
        self.changes = BackoffChanges([], {}, [], {})

    def record_refusal(self, job: Job, allocation: Allocation, named_node: str | None, message: str) -> None:
        """Record that a node of `allocation` refused `job`; `named_node` is the one that the server names."""
        record = self._deferrals.get(job.id, Deferral(0, message))
        retry_times = record.retry_time_by_node
        nodes = [task.node for task in allocation]
        # By default, attribute the refusal to the first node, which runs the script, and later ones to the others.
        node = named_node if named_node in nodes else min(nodes, key=lambda name: retry_times.get(name, 0))
        assert node is not None
        if retry_times.get(node, 0) > self._now:
            return  # Subjobs of one array that fail together count once.
        is_repeat = node in retry_times
        # Only a start that succeeds deletes a node's record.
        is_first_failure = node not in self._node_backoffs
        self._record_node_failure(node, job, message)
        # A refusal by a node that is not confirmed as faulty makes the job the more likely cause of the next one.
        is_job_suspect = not all(map(self._is_confirmed, record.refused_by))
        is_node_suspect = self._is_confirmed(node) or (is_first_failure and not is_job_suspect)
        if is_node_suspect and not is_repeat and not record.deferral_count:
            min_seconds = RETRY_DELAY_SECONDS if self._is_confirmed(node) else UNCONFIRMED_BACKOFF_SECONDS
            self._exclude_node(node, MAX_NODE_BACKOFF_SECONDS, min_seconds)

        failure_count = record.failure_count + 1
        retry_times[node] = self._now + compute_backoff(failure_count if is_repeat else 1, MAX_NODE_BACKOFF_SECONDS)
        self._set_deferral(
            job.id,
            record._replace(
                refused_by=tuple(retry_times),
                retry_times=tuple(retry_times.values()),
                failure_time=self._now,
                failure_count=failure_count,
            ),
        )
        # A repeat without a node record means that the node has since run another job, so this job is at fault.
        if (is_repeat and is_first_failure) or self._is_job_at_fault(job.id, node, is_repeat):
            self._defer_refused_job(job.id, message)

    def record_abort(self, job: Job, node: str, message: str) -> None:
        """Record that `node` ended `job` before its script began."""
        self._record_node_failure(node, job, message)
        self._exclude_node(node, MAX_ABORT_BACKOFF_SECONDS, MIN_ABORT_BACKOFF_SECONDS)

    def confirm_node_fault(self, node: str) -> None:
        """Record that a job which `node` refused has since run on another node."""
        record = self._node_backoffs.get(node)
        if record is not None and not record.confirmed:
            if record.end_time > self._now:
                record = record._replace(end_time=max(record.end_time, record.failure_time + RETRY_DELAY_SECONDS))
            self._set_node_backoff(node, record._replace(confirmed=True))
            self._unconfirmed_nodes.discard(node)
            self._exclude_node(node, MAX_NODE_BACKOFF_SECONDS)

    def defer_job(self, job_id: str, message: str, *, can_hold: bool) -> None:
        """Defer `job_id`. With `can_hold`, mark it for a hold once it exceeds `deferral.count` deferrals."""
        if job_id in self.changes.deferred_jobs:
            return  # Subjobs of one array that fail together count once.
        settings, record = self._settings, self._deferrals.get(job_id, Deferral(0, message))
        count = record.deferral_count + 1
        held = can_hold and settings.longest > 0 and count > settings.count
        end_time = self._now + compute_backoff(count, settings.longest)
        deferral = record._replace(end_time=end_time, message=message, deferral_count=count, held=held)
        self._set_deferral(job_id, deferral)
        self.changes.deferred_jobs[job_id] = deferral
        self.changes.state_changes.append(JOB_RESERVATIONS.delete_entry(job_id))

    def _is_confirmed(self, node: str) -> bool:
        return node in self._node_backoffs and self._node_backoffs[node].confirmed

    def _is_job_at_fault(self, job_id: str, node: str, is_repeat: bool) -> bool:
        """Return whether the refusals of `job_id`, the last by `node`, are enough to defer it."""
        record = self._deferrals[job_id]
        if self._is_confirmed(node) or record.failure_count < JOB_FAULT_NODE_COUNT:
            return False
        node_count = sum(not self._is_confirmed(name) for name in record.refused_by)
        if not is_repeat:
            return node_count % JOB_FAULT_NODE_COUNT == 0
        return (
            node_count >= min(JOB_FAULT_NODE_COUNT, self._node_count)
            or record.failure_count >= MAX_REPEATED_REFUSAL_COUNT
        )

    def _defer_refused_job(self, job_id: str, message: str) -> None:
        self.defer_job(job_id, message, can_hold=True)
        record = self._deferrals[job_id]
        # After the deferral, the nodes that have not refused the job are tried first.
        has_untried_nodes = len(record.refused_by) < self._node_count
        retry_time = record.end_time + RETRY_DELAY_SECONDS * has_untried_nodes
        record = record._replace(retry_times=(retry_time,) * len(record.refused_by))
        self._set_deferral(job_id, record)
        self.changes.deferred_jobs[job_id] = record
        for node in record.refused_by:
            node_record = self._node_backoffs.get(node)
            if node_record is not None and node_record.job_id == job_id and node_record.end_time > self._now:
                self._set_node_backoff(node, node_record._replace(end_time=self._now, backoff_count=0))
                self._unconfirmed_nodes.discard(node)
                if self.changes.excluded_nodes.pop(node, None) is None:
                    self.changes.reopened_nodes.append(node)

    def _record_node_failure(self, node: str, job: Job, message: str) -> None:
        record = self._node_backoffs.get(node, NodeBackoff(self._now, message, backoff_count=0))
        self._set_node_backoff(
            node, record._replace(message=message, job_id=job.id, user=job.credentials.user, failure_time=self._now)
        )

    def _exclude_node(self, node: str, max_seconds: int, min_seconds: int = RETRY_DELAY_SECONDS) -> None:
        """Begin a back-off of `node`, unless its fault is unconfirmed and too many such nodes are excluded already."""
        record = self._node_backoffs[node]
        if record.end_time > self._now:
            return  # Starts that were sent together count as one failure of the node.
        if not record.confirmed:
            if len(self._unconfirmed_nodes) >= max(int(self._node_count * MAX_UNCONFIRMED_NODE_FRACTION), 1):
                return
            self._unconfirmed_nodes.add(node)
        backoff_count = record.backoff_count + 1
        end_time = self._now + compute_backoff(backoff_count, max_seconds, min_seconds)
        record = record._replace(end_time=end_time, backoff_count=backoff_count, failure_time=self._now)
        self._set_node_backoff(node, record)
        self.changes.excluded_nodes[node] = record

    def _set_node_backoff(self, node: str, node_backoff: NodeBackoff) -> None:
        self._node_backoffs[node] = node_backoff
        self.changes.state_changes.append(NODE_BACKOFFS.set_entry(node, node_backoff))

    def _set_deferral(self, job_id: str, deferral: Deferral) -> None:
        self._deferrals[job_id] = deferral
        self.changes.state_changes.append(DEFERRALS.set_entry(job_id, deferral))
