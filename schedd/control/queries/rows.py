"""The fields of jobs that several queries return."""

from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json
from schedd.model.jobs import Job, JobState, shorten_job_id
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import CORES, sum_by_node
from schedd.model.units import UNLIMITED_WALLTIME

_ACTIVE_STATE_LABELS = {
    JobState.STARTING: "Starting",
    JobState.RUNNING: "Running",
    JobState.SUSPENDED: "Suspended",
    JobState.EXITING: "Exiting",
    JobState.DONE: "Completed",
}
_PENDING_STATE_LABELS = {
    ReasonCode.HELD: "Hold",
    ReasonCode.DEPENDENCY: "Hold",
    ReasonCode.DEPENDENCY_NEVER_SATISFIED: "Hold",
    ReasonCode.START_TIME: "NotQueued",
    ReasonCode.ROUTING: "NotQueued",
    ReasonCode.BATCH_HOLD: "BatchHold",
    ReasonCode.DEFERRED: "Deferred",
}


def serialize_time(seconds: int) -> int | None:
    """Return `seconds`, a timestamp or a duration, or None if it is unlimited."""
    return seconds if seconds < UNLIMITED_WALLTIME else None


def get_pending_state_label(reason: PendingReason | None) -> str:
    return _PENDING_STATE_LABELS.get(reason.code, "Idle") if reason else "Idle"


def build_started_job_row(cache: QueryCache, job: Job) -> Json:
    """Return the fields of an active or finished `job` that every caller may see."""
    cores_by_node, credentials, used = sum_by_node(job.allocation), job.credentials, job.resources_used
    core_count, host = sum(cores_by_node.values()) or job.request.get_total(CORES), next(iter(cores_by_node), "")
    start_time = job.start_time or cache.plan.now
    return {
        "id": shorten_job_id(job.id),
        "user": credentials.user,
        "group": credentials.group,
        "queue": credentials.queue,
        "qos": cache.get_policy(credentials).credentials["qos"],
        "state": _ACTIVE_STATE_LABELS[job.state],
        "cores": core_count,
        "nodes": len(cores_by_node),
        "walltime": serialize_time(job.walltime),
        "submitted": job.submit_time,
        "started": start_time,
        "end": serialize_time(start_time + job.walltime),
        "host": host,
        "partition": cache.get_partition(host),
        "efficiency": used.cpu_time / used.walltime / core_count if used and used.walltime and core_count else None,
    }
