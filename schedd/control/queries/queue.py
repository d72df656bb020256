"""The showq query."""

from typing import Literal

import numpy as np

from schedd.control.queries.rows import build_started_job_row, get_pending_state_label, serialize_time
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.formatting.reasons import format_reason
from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints
from schedd.model.jobs import Job, shorten_job_id
from schedd.model.reasons import ELIGIBLE_CODES
from schedd.model.snapshot import CLOSED


class ShowqParameters(Parameters):
    user: Name | None = None
    section: Literal["active", "idle", "blocked"] | None = None
    brief: bool = False
    """Return only the fields of showq's default table."""


def summarize_usage(cache: QueryCache) -> Json:
    """Return the used and total cores and nodes. A node out of service counts only for the jobs still on it."""
    snapshot = cache.snapshot
    allocated, capacity = snapshot.allocated[CORES_INDEX], snapshot.cluster.capacity[CORES_INDEX]
    up_mask = snapshot.node_columns.availability != CLOSED
    return {
        "cores": {"used": int(allocated.sum()), "total": int(np.where(up_mask, capacity, allocated).sum())},
        "nodes": {"used": int((allocated > 0).sum()), "total": int((up_mask | (allocated > 0)).sum())},
    }


def split_pending_rows(cache: QueryCache) -> dict[str, Ints]:
    """Return the rows of the pending jobs that were not started, in rank order: `idle` (eligible) and `blocked`."""
    plan = cache.plan
    reasons, reason_ids = plan.pending_reasons
    started_rows = [row for job_id in cache.starts if (row := plan.snapshot.find_pending_row(job_id)) is not None]
    eligible_mask = np.array([reason is None or reason.code in ELIGIBLE_CODES for reason in reasons])[reason_ids]
    rows = plan.order[~np.isin(plan.order, started_rows)]
    return {"idle": rows[eligible_mask[rows]], "blocked": rows[~eligible_mask[rows]]}


@register_query("showq", Role.ANYONE)
def showq(context: QueryContext, parameters: ShowqParameters) -> Json:
    """List active jobs by remaining time, and eligible and blocked jobs by rank."""
    cache, user, snapshot = context.cache, parameters.user, context.plan.snapshot
    result = {"active": [], "idle": [], "blocked": [], **summarize_usage(cache)}
    if parameters.section in (None, "active"):
        jobs = [job for job in cache.snapshot.active.items if user in (None, job.credentials.user)]
        jobs.sort(key=lambda job: (job.start_time or context.now) + job.walltime)
        result["active"] = [_build_active_row(context, job, parameters.brief) for job in jobs]
    for section, rows in cache.get_or_compute(split_pending_rows).items():
        if parameters.section in (None, section):
            if user is not None:
                # The interner is copied, because the planner's thread may append to it.
                is_user = [credentials.user == user for credentials in list(snapshot.interners.credentials.values)]
                rows = rows[np.array(is_user, np.bool_)[snapshot.pending.columns[JobColumn.CREDENTIALS][rows]]]
            result[section] = build_pending_rows(context, rows, parameters.brief)
    return result


def _build_active_row(context: QueryContext, job: Job, brief: bool) -> Json:
    row = build_started_job_row(context.cache, job)
    if brief:
        return {key: row[key] for key in ("id", "user", "state", "cores", "started", "end")}
    start = context.cache.starts.get(job.id)
    row["backfilled"] = start.backfilled if start else job.id in context.recent_activity.backfilled_job_ids
    if context.caller.can_view_details(job.credentials.user):
        row.update(name=job.name, account=job.credentials.account)
    return row


def build_pending_rows(context: QueryContext, rows: Ints, brief: bool = False) -> list[Json]:
    """Return showq's entries for `rows` of the plan's table of pending jobs."""
    cache, plan = context.cache, context.plan
    table, reasons = plan.snapshot.pending, plan.pending_reasons.reasons
    jobs, reason_ids = [table.items[row] for row in rows.tolist()], plan.pending_reasons.reason_ids[rows].tolist()
    state_labels = [get_pending_state_label(reason) for reason in reasons]
    core_counts = table.columns[JobColumn.CORES][rows].tolist()
    walltimes = cache.scheduling_context.walltime[rows].tolist()
    entries: list[Json] = [
        {
            "id": shorten_job_id(job.id),
            "user": job.credentials.user,
            "state": state_labels[reason_id],
            "cores": core_count,
            "walltime": serialize_time(walltime),
            "submitted": job.submit_time,
        }
        for job, reason_id, core_count, walltime in zip(jobs, reason_ids, core_counts, walltimes, strict=True)
    ]
    if brief:
        return entries

    time_zone = context.config.time_zone
    reason_texts = {
        reason_id: format_reason(reason, time_zone, plan.now) if (reason := reasons[reason_id]) else "would start now"
        for reason_id in set(reason_ids)
    }
    columns = (table.columns[JobColumn.NODES], plan.wait_start_times, plan.priority)
    for entry, job, reason_id, node_count, wait_start_time, priority in zip(
        entries, jobs, reason_ids, *(column[rows].tolist() for column in columns), strict=True
    ):
        credentials, reason, job_reservation = job.credentials, reasons[reason_id], cache.job_reservations.get(job.id)
        entry.update(
            group=credentials.group,
            queue=credentials.queue,
            qos=cache.get_policy(credentials).credentials["qos"],
            nodes=node_count,
            since=wait_start_time,
            priority=priority,
            why=reason.code.value if reason else None,
            booked=job_reservation is not None,
        )
        if job_reservation:
            entry["start"] = serialize_time(job_reservation.start_time)
        if job.subjobs:
            entry["members"] = job.subjobs.subjob_count
        if context.caller.can_view_details(credentials.user):
            entry.update(name=job.name, account=credentials.account, reason=reason_texts[reason_id])
    return entries
