"""The showstart, showbf and idle queries: which resources are available, now and later."""

import re
from collections import Counter
from operator import eq, ge, gt, le, lt
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from schedd.analysis import BackfillWindow, estimate_start, find_backfill_windows, plan_with_job
from schedd.control.errors import ConflictError, NotFoundError, RequestError
from schedd.control.history.utilization import measure_utilization
from schedd.control.queries.jobs import resolve_job
from schedd.control.queries.rows import serialize_time
from schedd.control.queries.visibility import find_hidden_reservation_names, redact_reason
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.control.times import parse_duration_parameter
from schedd.formatting.explanation import format_estimate_basis, format_missing_estimate
from schedd.formatting.reasons import IDLE_CAUSE_LABELS, REASON_LABELS, format_reason
from schedd.model.cluster import CORES_INDEX, MEMORY_INDEX
from schedd.model.columnar.job_columns import JobColumn, summarize_request
from schedd.model.columnar.table import Mask
from schedd.model.jobs import PENDING_STATES, Job, JobCredentials
from schedd.model.reasons import PendingReason
from schedd.model.requests import CORES, DISK, MEMORY, SWAP, Chunk, ResourceRequest, make_amounts
from schedd.model.units import MEBIBYTE
from schedd.pbs.resource_list import parse_resource_list

_HYPOTHETICAL_JOB_ID = "999999999999999999.new"
_DAY_SECONDS = 86400
_MAX_CHUNK_COUNT = 64
_SHOWBF_RESOURCES = (CORES, MEMORY, DISK, SWAP)
_COMPARISON = re.compile(r"\s*([<>=]=?)?\s*(\d{1,10})\s*", re.ASCII)
_OPERATORS = {None: ge, ">=": ge, ">": gt, "=": eq, "==": eq, "<=": le, "<": lt}

Amount = Annotated[int, Field(ge=0, le=1 << 32)]


class CredentialParameters(Parameters):
    """The credentials of a hypothetical job."""

    user: Name | None = None
    account: Name | None = None
    queue: Name | None = None


class ShowstartParameters(CredentialParameters):
    job: Name | None = None
    resources: Annotated[str, Field(min_length=1, max_length=4096)] | None = None

    @model_validator(mode="after")
    def _validate_job_or_resources(self) -> Self:
        if (self.job is None) == (self.resources is None):
            raise ValueError("give either job or resources")
        return self


class ShowbfParameters(CredentialParameters):
    group: Name | None = None
    qos: Name | None = None
    anyone: bool = False
    partition: Name | None = None
    feature: Name | None = None
    duration: Name | None = None
    nodes: Amount = 0
    cores: Amount = 0
    node_memory: Name | None = None
    core_memory: Amount = 0
    by_node: bool = False


def _count_jobs_by_credentials(cache: QueryCache) -> Counter[JobCredentials]:
    snapshot = cache.plan.snapshot
    ids = np.concatenate([table.columns[JobColumn.CREDENTIALS] for table in (snapshot.pending, snapshot.active)])
    return +Counter(dict(zip(snapshot.interners.credentials.values, np.bincount(ids).tolist(), strict=False)))


def _resolve_credentials(context: QueryContext, parameters: CredentialParameters) -> JobCredentials:
    """Return the credentials in `parameters`, completed from the caller or else from the user's other jobs."""
    caller = context.caller
    user = parameters.user or caller.user
    job_counts = context.cache.get_or_compute(_count_jobs_by_credentials)
    groups = (credentials.group for credentials, _ in job_counts.most_common() if credentials.user == user)
    group = caller.group if caller.is_user(user) else next(groups, "")
    if parameters.queue and parameters.queue not in context.plan.snapshot.queues:
        raise NotFoundError(f"there is no queue '{parameters.queue}'")
    return JobCredentials(user, group, parameters.account or "", parameters.queue or "")


def _infer_default_queue(cache: QueryCache, user: str) -> str:
    """Return the execution queue with the most jobs of `user`, then of other users.

    The server's default queue is not in the snapshot, and is often a routing queue.
    """
    job_counts = {name: [0, 0] for name, queue in cache.plan.snapshot.queues.items() if not queue.routing}
    for credentials, count in cache.get_or_compute(_count_jobs_by_credentials).items():
        if credentials.queue in job_counts:
            job_counts[credentials.queue][0 if credentials.user == user else 1] += count
    return max(job_counts, key=job_counts.__getitem__, default="batch")


def _create_hypothetical_job(context: QueryContext, parameters: ShowstartParameters) -> Job:
    snapshot, credentials = context.plan.snapshot, _resolve_credentials(context, parameters)
    try:
        request, walltime, qos = parse_resource_list(parameters.resources or "", snapshot.nodes)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if len(request.chunks) > _MAX_CHUNK_COUNT:
        raise RequestError(
            f"resources has {len(request.chunks)} parts; an estimate allows at most {_MAX_CHUNK_COUNT} parts"
        )
    configured_resources = {name for settings in context.config.nodes.values() for name in settings.resources or ()}
    if (
        missing := summarize_request(request).resources
        - snapshot.cluster.resource_indexes.keys()
        - configured_resources
    ):
        raise ConflictError(f"such a job can never start on this cluster: no node has {min(missing)}")
    queue = credentials.queue or _infer_default_queue(context.cache, credentials.user)
    credentials = credentials._replace(queue=queue, qos=qos)
    return Job(_HYPOTHETICAL_JOB_ID, credentials, request, walltime=walltime, submit_time=context.now)


def _format_visible_reason(context: QueryContext, reason: PendingReason, user: str, is_hypothetical: bool) -> str:
    """Format `reason` for a job of `user`. A caller who may not see its details gets only the label, as in showq."""
    if context.caller.can_view_details(user) or (is_hypothetical and "account" not in reason.subject):
        reason = redact_reason(reason, find_hidden_reservation_names(context))
        return format_reason(reason, context.config.time_zone, context.now)
    return REASON_LABELS[reason.code].lower()


@register_query("showstart", Role.ANYONE, is_caller_specific=True)
def showstart(context: QueryContext, parameters: ShowstartParameters) -> Json:
    """Estimate when a job will start, or would if it were submitted now."""
    plan = context.plan
    if parameters.job is None:
        job, name = _create_hypothetical_job(context, parameters), None
        plan = plan_with_job(plan, job)
    else:
        job, name = resolve_job(context.cache, parameters.job)
    queue, ahead_count, allocation = job.credentials.queue, 0, job.allocation
    if job.state in PENDING_STATES:
        estimate, reason = estimate_start(plan, job.id), plan.get_pending_reason(job.id)
        if estimate.start_time is None:
            assert reason is not None
            reason_text = _format_visible_reason(context, reason, job.credentials.user, is_hypothetical=name is None)
            causes = "; ".join(filter(None, (reason_text, format_missing_estimate(reason))))
            subject = f"job {name}" if name else f"such a job in queue {queue}"
            raise ConflictError(f"no start can be estimated for {subject}: {causes}")
        start_time, ahead_count, allocation = estimate.start_time, estimate.jobs_ahead_count, estimate.allocation
        kind, basis = str(estimate.kind), format_estimate_basis(estimate, context.config)
        if name is None and kind == "reservation":
            kind, basis = "estimate", f"This is an estimate: nodes would be reserved for it in queue {queue}."
        elif name is None:
            basis += f" The job is taken to go to queue {queue}."
    elif job.allocation or job.start_time:
        start_time, kind, basis = job.start_time or context.now, "started", "It has started."
    else:
        raise ConflictError(f"job {name} ended without starting")
    return {
        "job": name,
        "queue": queue,
        "cores": job.request.get_total(CORES),
        "walltime": serialize_time(job.walltime),
        "start": start_time,
        "end": job.end_time or serialize_time(start_time + job.walltime),
        "partition": context.cache.get_partition(allocation[0].node if allocation else ""),
        "ahead": ahead_count,
        "kind": kind,
        "basis": basis,
    }


def _build_memory_mask(context: QueryContext, comparison: str | None) -> Mask | None:
    """Return which nodes' configured memory satisfies `comparison`, such as `>=1024` (in MB)."""
    if comparison is None:
        return None
    if (match := _COMPARISON.fullmatch(comparison)) is None:
        raise RequestError(f"'{comparison}' is not a size of memory: write MB, '>=MB' or '==MB'")
    megabytes = context.plan.snapshot.cluster.capacity[MEMORY_INDEX] // MEBIBYTE
    mask: Mask = _OPERATORS[match[1]](megabytes, int(match[2]))
    return mask


@register_query("showbf", Role.ANYONE, is_caller_specific=True)
def showbf(context: QueryContext, parameters: ShowbfParameters) -> Json:
    """Show how many cores a job could get immediately, and for how long."""
    credentials = _resolve_credentials(context, parameters)
    credentials = credentials._replace(group=parameters.group or credentials.group, qos=parameters.qos or "")
    if parameters.anyone:
        credentials = JobCredentials("", queue="")
    amounts = make_amounts(cores=1, memory=parameters.core_memory * MEBIBYTE)
    chunk = Chunk(1, amounts, frozenset(filter(None, [parameters.feature])))
    request = ResourceRequest((chunk,), partitions=frozenset(filter(None, [parameters.partition])))
    min_seconds = parse_duration_parameter(parameters.duration) if parameters.duration else 0
    job = Job(_HYPOTHETICAL_JOB_ID, credentials, request, submit_time=context.now)
    windows, reason = find_backfill_windows(context.plan, job, _build_memory_mask(context, parameters.node_memory))
    windows = [window for window in windows if window.seconds >= min_seconds]
    rows = [
        {"seconds": serialize_time(window.seconds), "cores": window.cores, "nodes": node_count}
        for window in windows
        if (node_count := int(np.count_nonzero(window.free[CORES_INDEX]))) >= parameters.nodes
        and window.cores >= parameters.cores
    ]
    restriction = reason and _format_visible_reason(context, reason, credentials.user, is_hypothetical=True)
    result = {"user": credentials.user, "group": credentials.group, "windows": rows, "restriction": restriction}
    return result | {"nodes": _build_node_windows(context, windows)} if parameters.by_node else result


def _build_node_windows(context: QueryContext, windows: list[BackfillWindow]) -> list[Json]:
    """Return each node's free resources in the first (largest) of `windows`, and how long its cores stay free."""
    if not windows:
        return []
    cluster, free = context.plan.snapshot.cluster, windows[0].free
    seconds = np.max([window.seconds * (window.free[CORES_INDEX] == free[CORES_INDEX]) for window in windows], axis=0)
    resource_indexes = {name: index for name, index in cluster.resource_indexes.items() if name in _SHOWBF_RESOURCES}
    return [
        {
            "name": cluster.node_names[node_index],
            **dict.fromkeys((DISK, SWAP), 0),
            **{name: free.item(index, node_index) for name, index in resource_indexes.items()},
            "seconds": serialize_time(seconds.item(node_index)),
        }
        for node_index in free[CORES_INDEX].nonzero()[0].tolist()
    ]


@register_query("idle", Role.ANYONE)
def report_idle_cores(context: QueryContext, parameters: Parameters) -> Json:
    """Count idle cores by cause, now and over the last day."""
    utilization, history = measure_utilization(context.cache.iteration_result), context.history
    seconds, means = history.get_mean_idle_cores(context.now - _DAY_SECONDS, context.now) if history else (0, {})
    core_seconds = {cause: mean * seconds for cause, mean in means.items()}
    last_day = {"seconds": seconds, "core_seconds": core_seconds} if seconds else None
    return {"cores": utilization.cores, "idle": utilization.idle, "causes": IDLE_CAUSE_LABELS, "last_day": last_day}
