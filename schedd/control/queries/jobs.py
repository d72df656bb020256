"""The checkjob query."""

import numpy as np

from schedd.analysis import Explanation, explain_job
from schedd.analysis.what_if import get_pending_row
from schedd.control.errors import ForbiddenError
from schedd.control.history import format_delay
from schedd.control.queries.nodes import get_node_index
from schedd.control.queries.rows import build_started_job_row, get_pending_state_label, serialize_time
from schedd.control.queries.visibility import find_hidden_reservation_names, redact_reason
from schedd.control.query_cache import QueryCache
from schedd.control.recent_activity import RecentActivity
from schedd.control.registry import Caller, Json, Name, Parameters, QueryContext, Role, register_query
from schedd.control.scheduler_api import IterationResult
from schedd.formatting.explanation import (
    format_detailed_reason,
    format_estimate,
    format_headline,
    format_node_groups,
    format_node_rejection,
    format_queue_position,
    format_sentence,
)
from schedd.formatting.limits import format_limit_source
from schedd.formatting.reasons import REASON_LABELS, format_datetime
from schedd.formatting.requests import format_request, format_suggestion
from schedd.model.columnar.job_columns import summarize_request
from schedd.model.jobs import PENDING_STATES, Job, JobState, shorten_job_id
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.model.requests import ResourceRequest, sum_by_node
from schedd.model.snapshot import Snapshot
from schedd.model.state import JobOverride
from schedd.model.stored_names import to_stored_dict
from schedd.model.units import UNLIMITED_WALLTIME, format_duration
from schedd.planner.filters.base import NodeRejection
from schedd.policy.job_sizes import JobSizeColumns
from schedd.text import format_count

_HOLD_LABELS = {"u": "User", "o": "Operator", "s": "System"}


class CheckjobParameters(Parameters):
    job: Name
    nodes: bool = False
    """Return for each node why it rejects the job."""
    node: Name | None = None
    """Return that only for this node."""
    explain: bool = True


def resolve_job(cache: QueryCache, job_id: str) -> tuple[Job, str]:
    """Return the job `job_id` and its short id. A subjob that the server does not list yet resolves to its array."""
    subjob = cache.find_pending_subjob(job_id)
    job = cache.get_job(subjob.array_id if subjob else job_id)
    return job, shorten_job_id((subjob or job).id)


@register_query("checkjob", Role.ANYONE)
def checkjob(context: QueryContext, parameters: CheckjobParameters) -> Json:
    """Show a job, why it is pending, and which changes would start it. For its owner and for viewers."""
    job, short_id = resolve_job(context.cache, parameters.job)
    if not context.caller.can_view_details(job.credentials.user):
        raise ForbiddenError(context.caller.format_denial(f"check job {short_id}", Role.VIEWER, or_owner=True))
    node_index = get_node_index(context.cache, parameters.node) if parameters.node else None
    result: Json = {"job": _serialize_job(context, job) | {"id": short_id}}
    if not parameters.explain:
        return result
    if job.state not in PENDING_STATES:
        return result | {"explanation": _serialize_sections(context, job, _format_job_state(context, job), {})}
    explanation = _redact_explanation(explain_job(context.plan, job.id), find_hidden_reservation_names(context))
    if parameters.nodes or node_index is not None:
        names, rejections = context.plan.snapshot.cluster.node_names, {}
        for group in explanation.node_groups:
            text = "" if group.rejection is NodeRejection.NONE else format_node_rejection(group)
            rejections.update(dict.fromkeys(group.nodes.nonzero()[0].tolist(), text))
        result["nodes"] = {
            names[index]: rejections[index] for index in sorted(rejections) if node_index in (None, index)
        }
    return result | {"explanation": _serialize_explanation(context, job, short_id, explanation)}


def _redact_explanation(explanation: Explanation, hidden_names: set[str]) -> Explanation:
    """Return `explanation` without the names of the reservations in `hidden_names`."""
    reasons = [item._replace(reason=redact_reason(item.reason, hidden_names)) for item in explanation.detailed_reasons]
    groups = [
        group._replace(subject="")
        if group.rejection is NodeRejection.RESERVED and group.subject in hidden_names
        else group
        for group in explanation.node_groups
    ]
    return explanation._replace(detailed_reasons=reasons, node_groups=groups)


def build_checkjob_response(result: IterationResult, job: str) -> Json:
    """Return checkjob's response for the id `job` as of `result`, without a running daemon."""
    context = QueryContext(Caller("", Role.VIEWER), result.config, None, RecentActivity(), QueryCache(result))
    header = {"now": result.plan.now, "age": None, "timezone": result.config.timezone}
    return header | checkjob(context, CheckjobParameters(job=job))


def _serialize_chunks(request: ResourceRequest) -> list[Json]:
    return [
        {"count": chunk.count, "amounts": dict(chunk.amounts), "features": sorted(chunk.features), "host": chunk.host}
        for chunk in request.chunks
    ]


def _compute_core_equivalents(snapshot: Snapshot, job: Job) -> float:
    queued_job = job._replace(state=JobState.QUEUED, allocation=())
    snapshot = Snapshot.create_empty(snapshot.cluster).apply_updates(jobs=[queued_job])
    return float(JobSizeColumns(snapshot, snapshot.pending, np.ones(1, np.int64))["core_equivalents"][0])


def _serialize_job(context: QueryContext, job: Job) -> Json:
    cache, plan, credentials = context.cache, context.plan, job.credentials
    policy, request_summary = cache.get_policy(credentials), summarize_request(job.request)
    row, job_reservation = plan.snapshot.find_pending_row(job.id), cache.job_reservations.get(job.id)
    is_backfilled = job.id in context.recent_activity.backfilled_job_ids
    flags = {"restartable": job.rerunnable, "interactive": job.interactive, "backfill": is_backfilled}
    fields = {
        "full_id": job.id,
        "name": job.name,
        "user": credentials.user,
        "group": credentials.group,
        "account": policy.credentials.get("account", ""),
        "queue": credentials.queue,
        "qos": policy.credentials["qos"],
        "cores": request_summary.cores,
        "nodes": request_summary.nodes,
        "chunks": _serialize_chunks(job.request),
        "walltime": serialize_time(job.walltime),
        "core_equivalents": _compute_core_equivalents(plan.snapshot, job),
        "submitted": job.submit_time,
        "since": max(job.eligible_time, job.submit_time) if row is None else plan.wait_start_times.item(row),
        "priority": None if row is None else plan.priority.item(row),
        "started": None,
        "ended": job.end_time or None,
        "exit_status": job.exit_status,
        "start_count": job.start_count,
        "partition": "ALL",
        "allocation": [{"node": node, "cores": cores} for node, cores in sum_by_node(job.allocation).items()],
        "flags": [flag.upper() for flag in dict.fromkeys([*filter(flags.get, flags), *sorted(policy.flags)])],
        "holds": [],
        "why": None,
        "reservation": None,
    }
    if job_reservation:
        start_time = job_reservation.start_time
        fields["reservation"] = {"start": serialize_time(start_time), "end": serialize_time(start_time + job.walltime)}
    if job.state not in PENDING_STATES:
        started_row = build_started_job_row(cache, job)
        fields |= {key: started_row[key] for key in ("state", "cores", "nodes", "partition")}
        return fields | {"started": started_row["started"] if job.allocation or job.start_time else None}
    reason = plan.get_pending_reason(job.id)
    holds = [label for letter, label in _HOLD_LABELS.items() if letter in job.holds]
    if cache.state.job_overrides.get(job.id, JobOverride()).held_by:
        holds.append("Batch")
    if reason and reason.code is ReasonCode.DEFERRED:
        holds.append("Defer")
    return fields | {"state": get_pending_state_label(reason), "why": reason and reason.code.value, "holds": holds}


def _format_job_state(context: QueryContext, job: Job) -> str:
    short_id = shorten_job_id(job.id)
    if job.state is JobState.DONE:
        status = "" if job.exit_status is None else f" with exit status {job.exit_status}"
        return f"Job {short_id} has ended{status}."
    text = f"Job {short_id} is {job.state} on {format_count(len(sum_by_node(job.allocation)), 'node')}."
    if job.state is JobState.SUSPENDED or job.walltime >= UNLIMITED_WALLTIME:
        return text
    end_time = (job.start_time or context.now) + job.walltime
    verb = "ends" if end_time >= context.now else "ended"
    return f"{text} Its walltime {verb} at {format_datetime(end_time, context.config.time_zone)}."


def _serialize_sections(context: QueryContext, job: Job, headline: str, sections: dict[str, list[str]]) -> Json:
    """Return `headline` and the non-empty `sections`, followed by the request and the history of `job`."""
    history, config = context.history, context.config
    if job.error_message:
        request_lines = [f"It could not be read: {job.error_message}."]
    else:
        request_lines = list(
            format_request(job, context.cache.get_policy(job.credentials), config.placement.pack_nodes)
        )
    waits, delays = (history.get_wait_seconds(job, context.now), history.list_delays(job)) if history else ({}, [])
    history_lines = [
        *(
            f"{format_duration(seconds)} waited: {REASON_LABELS[code].lower()}"
            for code, seconds in waits.items()
            if seconds
        ),
        *(format_delay(delay, config.time_zone) for delay in delays),
    ]
    sections = sections | {"Request": request_lines, "History": history_lines}
    return {
        "headline": headline,
        "sections": [{"title": title, "lines": lines} for title, lines in sections.items() if lines],
        "waited": waits,
        "slips": [to_stored_dict(delay) for delay in delays],
    }


def _serialize_explanation(context: QueryContext, job: Job, short_id: str, explanation: Explanation) -> Json:
    config, now, cache = context.config, context.now, context.cache
    policy = cache.scheduling_context.get_policy(get_pending_row(context.plan, job.id))
    reason_texts = [
        format_detailed_reason(item, config.time_zone, now)
        + format_limit_source(item.reason, policy, config, context.config_syntax)
        for item in explanation.detailed_reasons
    ]
    suggestion_texts = [format_suggestion(job, suggestion, config.time_zone) for suggestion in explanation.suggestions]
    sections = {"What blocks it": list(map(format_sentence, reason_texts)), "What would start it": suggestion_texts}
    if reason_texts and not suggestion_texts:
        sections["What would start it"] = ["The planner found no change to the job that would start it now."]
    if not explanation.is_permanent:
        reserved_time = cache.job_reservations[job.id].start_time if job.id in cache.job_reservations else None
        is_eligible = explanation.reason is None or explanation.reason.code in ELIGIBLE_CODES
        system_priority = cache.state.job_overrides.get(job.id, JobOverride()).system_priority
        position_lines = format_queue_position(explanation.queue_position, is_eligible, config, system_priority)
        sections["Expected start"] = list(format_estimate(explanation, config, now, reserved_time))
        sections["Place in the queue"] = list(position_lines)
    sections["Nodes"] = list(format_node_groups(explanation.node_groups, context.plan.snapshot.cluster.node_names))
    headline = format_headline(short_id, explanation, config.time_zone, now, cache.iteration_result.sending)
    return _serialize_sections(context, job, headline, sections) | {
        "never": explanation.is_permanent,
        "blockers": [
            to_stored_dict(item) | {"reason": to_stored_dict(item.reason), "text": text}
            for item, text in zip(explanation.detailed_reasons, reason_texts, strict=True)
        ],
        "remedies": [
            {
                "outcome": suggestion.outcome,
                "start": suggestion.start_time,
                "walltime": serialize_time(suggestion.job.walltime),
                "chunks": _serialize_chunks(suggestion.job.request),
                "lifted": suggestion.lifted_codes,
                "qos": suggestion.qos or None,
                "text": text,
            }
            for suggestion, text in zip(explanation.suggestions, suggestion_texts, strict=True)
        ],
        "estimate": {"start": explanation.estimate.start_time, "kind": explanation.estimate.kind},
        "ahead": explanation.queue_position.ahead_count,
        "nodes": [
            {"obstacle": group.rejection, "subject": group.subject, "count": int(group.nodes.sum())}
            for group in explanation.node_groups
        ],
    }
