"""Formats pending reasons for job comments and commands. The text changes only when the reason does."""

from zoneinfo import ZoneInfo

from schedd.analysis import IdleCause
from schedd.analysis.suggestions import round_walltime_to_gap
from schedd.model.jobs import shorten_job_id
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import REQUESTED_WALLTIME, SIZE_RESOURCES
from schedd.model.state import Deferral
from schedd.model.units import UNLIMITED_WALLTIME, format_duration, format_size, format_timestamp

_HOLD_SOURCES = {"u": "its owner", "o": "an operator", "s": "the system"}
REASON_LABELS = {
    ReasonCode.UNSUPPORTED: "Request not supported",
    ReasonCode.HELD: "Held",
    ReasonCode.DEPENDENCY: "Dependency",
    ReasonCode.DEPENDENCY_NEVER_SATISFIED: "Dependency failed",
    ReasonCode.START_TIME: "Start time not reached",
    ReasonCode.ROUTING: "In a routing queue",
    ReasonCode.QUEUE_STOPPED: "Queue stopped",
    ReasonCode.BATCH_HOLD: "Held by an admin",
    ReasonCode.DEFERRED: "Deferred",
    ReasonCode.QOS_DENIED: "QoS denied",
    ReasonCode.NEGATIVE_PRIORITY: "Negative priority",
    ReasonCode.UNSATISFIABLE: "Fits no nodes",
    ReasonCode.TOO_LARGE: "Larger than a limit",
    ReasonCode.LIMIT: "Limit reached",
    ReasonCode.NODES_DOWN: "Nodes down",
    ReasonCode.RESOURCES: "Too few resources free",
    ReasonCode.RESERVATION: "Reservation in the way",
    ReasonCode.AWAITS_RESERVATION: "Awaits its reservation",
    ReasonCode.JOB_RESERVATION: "Job reservation",
    ReasonCode.PRIORITY: "Behind other jobs",
    ReasonCode.PREEMPTING: "Preempting",
}
IDLE_CAUSE_LABELS = {
    IdleCause.NO_DEMAND: "no demand",
    IdleCause.DRAINING: "draining for a job",
    IdleCause.RESERVED: "reserved",
    IdleCause.MEMORY: "stranded by memory",
    IdleCause.LIMITS: "blocked by limits",
    IdleCause.SCATTERED: "too few together for a job",
    IdleCause.UNSHARED: "node not shared",
    IdleCause.DOWN: "node down or avoided",
    IdleCause.PAUSED: "scheduling paused",
}
_UNIT_LABELS = {
    "core_seconds": "core-seconds",
    "core_equivalents": "core equivalents",
    "gpus": "GPUs",
    "usage": "core-seconds of recent usage",
    "usage_percent": "percent of recent usage",
}


def format_datetime(timestamp: float, time_zone: ZoneInfo) -> str:
    return format_timestamp(int(timestamp), time_zone, "%a %Y-%m-%d %H:%M:%S")


def format_quantity(amount: float, measure: str) -> str:
    if measure in SIZE_RESOURCES:
        return f"{format_size(int(amount))} of {measure}"
    if measure in ("walltime", REQUESTED_WALLTIME, "cput", "pcput"):
        return f"{format_duration(int(amount))} of {measure.replace('_', ' ')}"
    unit = get_unit_label(measure)
    is_singular = amount == 1 and measure in ("jobs", "cores", "nodes", "gpus")
    number = int(amount) if amount == int(amount) else round(amount, 6)
    return f"{number} {unit.removesuffix('s') if is_singular else unit}"


def get_unit_label(measure: str) -> str:
    return _UNIT_LABELS.get(measure, measure)


def format_reason(reason: PendingReason, time_zone: ZoneInfo, now: int) -> str:
    reason_code, subject, limit, unit = reason
    value = int(limit)
    reservation = f"reservation {subject}" if subject else "a reservation"
    match reason_code:
        case ReasonCode.UNSUPPORTED:
            return f"can never start: {subject}"
        case ReasonCode.UNSATISFIABLE:
            return f"can never start on this cluster: {subject}"
        case ReasonCode.HELD:
            sources = " and ".join(source for letter, source in _HOLD_SOURCES.items() if letter in subject)
            return f"held by {sources or 'the server until its array has a free slot'}"
        case ReasonCode.DEPENDENCY:
            return f"held by the dependency {subject}"
        case ReasonCode.DEPENDENCY_NEVER_SATISFIED:
            return f"held by the dependency {subject}, which can no longer be met"
        case ReasonCode.START_TIME if value:
            return f"waiting for its start time, {format_datetime(value, time_zone)}"
        case ReasonCode.START_TIME:
            return "being staged or moved by the server"
        case ReasonCode.ROUTING:
            return f"awaiting routing from queue {subject}"
        case ReasonCode.QUEUE_STOPPED:
            return f"queue {subject} is stopped"
        case ReasonCode.BATCH_HOLD:
            return f"under a batch hold placed by {subject}"
        case ReasonCode.DEFERRED if value:
            return f"deferred until {format_datetime(value, time_zone)}: {subject}"
        case ReasonCode.DEFERRED:
            return f"held after too many failed starts: {subject}"
        case ReasonCode.QOS_DENIED:
            return f"can never start: it has no access to QoS {subject}"
        case ReasonCode.NEGATIVE_PRIORITY:
            return "blocked while its priority is negative"
        case ReasonCode.TOO_LARGE:
            return f"can never start: on its own it exceeds the limit of {format_quantity(limit, unit)} for {subject}"
        case ReasonCode.LIMIT:
            return f"blocked by the limit of {format_quantity(limit, unit)} for {subject}"
        case ReasonCode.NODES_DOWN:
            return "it needs nodes that are down, offline or avoided"
        case ReasonCode.RESOURCES:
            return f"not enough free {get_unit_label(subject)} on the nodes that it may use"
        case ReasonCode.RESERVATION if value and not round_walltime_to_gap(value - now):
            return f"the free nodes are closed to it from {format_datetime(value, time_zone)} by {reservation}"
        case ReasonCode.RESERVATION if value:
            max_walltime = format_duration(round_walltime_to_gap(value - now))
            return (
                f"it would not end by {format_datetime(value, time_zone)}, as {reservation} requires; "
                f"a walltime of {max_walltime} or less would"
            )
        case ReasonCode.RESERVATION:
            return f"the free nodes belong to {reservation}"
        case ReasonCode.AWAITS_RESERVATION if subject:
            return f"waiting for resources in reservation {subject}"
        case ReasonCode.AWAITS_RESERVATION:
            return "waiting for a reservation that admits it"
        case ReasonCode.JOB_RESERVATION if value >= UNLIMITED_WALLTIME:
            return "nodes are reserved for it, but held by jobs that have no walltime"
        case ReasonCode.JOB_RESERVATION:
            return f"nodes are reserved for it from {format_datetime(value, time_zone)}"
        case ReasonCode.PRIORITY if subject:
            return f"it may not pass job {shorten_job_id(subject)}"
        case ReasonCode.PRIORITY:
            return "the free nodes are reserved for jobs ahead of it"
        case ReasonCode.PREEMPTING:
            return "other jobs are being preempted to free resources for it"


def format_deferral(deferral: Deferral, time_zone: ZoneInfo, now: int) -> str:
    """Return the job comment that reports `deferral`."""
    if deferral.held:
        return f"Held after {deferral.deferral_count} failed starts, until an admin releases it: {deferral.message}"
    return format_reason(PendingReason(ReasonCode.DEFERRED, deferral.message, deferral.end_time), time_zone, now)
