"""Reconcile unconfirmed starts, deferrals and node back-offs with a new snapshot. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from schedd.model.jobs import PENDING_STATES, Job, JobState
from schedd.model.nodes import NodeState
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    DEFERRALS,
    NODE_BACKOFFS,
    UNCONFIRMED_STARTS,
    SchedulerState,
    StateChange,
    UnconfirmedStart,
)

NODE_BACKOFF_RETENTION_SECONDS = 86400


class StartOutcome(Enum):
    UNCONFIRMED = auto()
    CONFIRMED = auto()
    REQUEUED = auto()
    """The server attempted the start and requeued the job."""
    ABORTED = auto()
    """The first node ended the job before its script began."""
    IGNORED = auto()
    """The server acknowledged the request but attempted no start."""
    DISCARDED = auto()
    """The request never arrived, or the job no longer exists."""


@dataclass(slots=True)
class Reconciliation:
    changes: list[StateChange] = field(default_factory=list)
    confirmed: list[tuple[Job, UnconfirmedStart]] = field(default_factory=list)
    requeued: list[tuple[Job, UnconfirmedStart]] = field(default_factory=list)
    aborted: list[tuple[Job, UnconfirmedStart]] = field(default_factory=list)
    ignored: list[tuple[Job, UnconfirmedStart]] = field(default_factory=list)
    faulty_nodes: list[str] = field(default_factory=list)
    """Nodes that refused a job which has now run on other nodes."""
    recovered_nodes: list[str] = field(default_factory=list)
    """Nodes that had refused a job and have now send_time_by_node one."""
    released_job_ids: list[str] = field(default_factory=list)
    """Jobs from which an admin has released schedd's hold."""


def list_vanished_job_ids(snapshot: Snapshot, state: SchedulerState) -> list[str]:
    """Return the jobs whose start the server acknowledged, and that `snapshot` does not list."""
    return [
        job_id
        for job_id, start in state.unconfirmed_starts.items()
        if start.acknowledged and job_id not in snapshot.jobs
    ]


def reconcile_state(
    snapshot: Snapshot, finished_jobs: Mapping[str, Job], state: SchedulerState, now: int, timeout_seconds: int
) -> Reconciliation:
    """`finished_jobs` come from the server's job history. A start without effect expires after `timeout_seconds`."""
    result = Reconciliation()
    starts_by_outcome = {
        StartOutcome.CONFIRMED: result.confirmed,
        StartOutcome.REQUEUED: result.requeued,
        StartOutcome.ABORTED: result.aborted,
        StartOutcome.IGNORED: result.ignored,
    }
    for job_id, start in state.unconfirmed_starts.items():
        job = snapshot.jobs.get(job_id) or finished_jobs.get(job_id)
        # The absolute value keeps a backward clock step from extending the timeout.
        is_expired = abs(now - start.send_time) >= timeout_seconds
        if job is None:
            job = snapshot.jobs.get(start.array_id)
            outcome = _classify_unlisted_start(job, start, is_expired)
        else:
            outcome = _classify_start(job, start, is_expired)
        if outcome is not StartOutcome.UNCONFIRMED:
            result.changes.append(UNCONFIRMED_STARTS.delete_entry(job_id))
        if job is not None and outcome in starts_by_outcome:
            starts_by_outcome[outcome].append((job, start))
    _reconcile_deferrals(snapshot, state, result)
    _reconcile_node_backoffs(snapshot, state, now, result)
    return result


def _classify_start(job: Job, start: UnconfirmedStart, is_expired: bool) -> StartOutcome:
    if job.state is JobState.STARTING:
        return StartOutcome.UNCONFIRMED
    if job.state is JobState.DONE and not job.allocation:
        return StartOutcome.DISCARDED
    if job.state not in PENDING_STATES:
        return StartOutcome.ABORTED if job.launch_failed else StartOutcome.CONFIRMED
    if job.start_count > start.start_count:
        return StartOutcome.REQUEUED
    if not is_expired:
        return StartOutcome.UNCONFIRMED
    return StartOutcome.IGNORED if start.acknowledged and job.state is JobState.QUEUED else StartOutcome.DISCARDED


def _classify_unlisted_start(array: Job | None, start: UnconfirmedStart, is_expired: bool) -> StartOutcome:
    """Classify the `start` of an unlisted job, which has ended unless it is still a pending subjob of `array`."""
    if not array or not array.subjobs or not array.subjobs.has_index(start.subjob_index):
        return StartOutcome.DISCARDED
    if start.acknowledged:
        return StartOutcome.REQUEUED
    return StartOutcome.DISCARDED if is_expired else StartOutcome.UNCONFIRMED


def _reconcile_deferrals(snapshot: Snapshot, state: SchedulerState, result: Reconciliation) -> None:
    if not state.deferrals:
        return
    started_array_ids = {start.array_id for _, start in result.confirmed}
    for started_job, start in result.confirmed:
        deferral = state.deferrals.get(start.array_id or started_job.id)
        # A job that was deferred was itself faulty, so its refusals are no evidence against the nodes.
        if deferral is not None and not deferral.deferral_count:
            used_nodes = {task.node for task in started_job.allocation}
            result.faulty_nodes += [node for node in deferral.refused_by if node not in used_nodes]
    for job_id, deferral in state.deferrals.items():
        job = snapshot.jobs.get(job_id)
        if job is None or (job.state not in PENDING_STATES and job.state is not JobState.STARTING):
            is_obsolete = True
        elif deferral.held:
            if is_obsolete := "o" not in job.holds:
                result.released_job_ids.append(job_id)
        else:
            is_obsolete = job_id in started_array_ids and not deferral.deferral_count
        if is_obsolete:
            result.changes.append(DEFERRALS.delete_entry(job_id))


def _reconcile_node_backoffs(snapshot: Snapshot, state: SchedulerState, now: int, result: Reconciliation) -> None:
    if not state.node_backoffs:
        return
    send_time_by_node = {task.node: start.send_time for job, start in result.confirmed for task in job.allocation}
    for node, node_backoff in state.node_backoffs.items():
        index, end_time = snapshot.cluster.node_indexes.get(node), max(node_backoff.end_time, node_backoff.failure_time)
        has_recovered = send_time_by_node.get(node, -1) >= end_time
        if has_recovered and node_backoff.backoff_count:
            result.recovered_nodes.append(node)
        # Taking a node offline ends its back-off, so that the admin decides when it is used again.
        is_withdrawn = index is None or snapshot.nodes[index].state is NodeState.OFFLINE
        if has_recovered or is_withdrawn or now - end_time >= NODE_BACKOFF_RETENTION_SECONDS:
            result.changes.append(NODE_BACKOFFS.delete_entry(node))
