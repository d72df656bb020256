"""Reasons for which a job is pending. A `PendingReason` holds only stable data; details are computed on request."""

from enum import StrEnum
from typing import NamedTuple

from schedd.model.stored_names import store_as


class ReasonCode(StrEnum):
    # The job is not eligible.
    UNSUPPORTED = "unsupported"
    """subject: the unparsable or unsupported part of the job."""
    HELD = "held"
    """subject: the server's hold letters; empty for an array's slot limit."""
    DEPENDENCY = "dependency"
    """subject: the dependency."""
    DEPENDENCY_NEVER_SATISFIED = "hopeless"
    """subject: the dependency that can no longer be met."""
    START_TIME = "start_time"
    """value: the earliest start time, or 0 if the server is staging or moving the job."""
    ROUTING = "routing"
    """subject: the routing queue."""
    QUEUE_STOPPED = "queue_stopped"
    """subject: the queue."""
    BATCH_HOLD = "batch_hold"
    """subject: the user who placed the hold."""
    DEFERRED = "deferred"
    """subject: the error message; value: the end time of the deferral."""
    QOS_DENIED = "qos_denied"
    """subject: the QoS."""
    NEGATIVE_PRIORITY = "negative_priority"
    UNSATISFIABLE = "impossible"
    """subject: what the cluster lacks, even with every node up and idle."""
    TOO_LARGE = "too_large"
    """subject: the limit that the job exceeds on its own; value: the limit; unit: its measure."""
    LIMIT = "limit"
    """Like TOO_LARGE, for a limit that the job exceeds only together with other jobs."""

    # The job is eligible.
    NODES_DOWN = "nodes_down"
    """The job fits only with nodes that are down, offline or in back-off."""
    RESOURCES = "resources"
    """subject: the resource that too few nodes have free."""
    RESERVATION = "reservation"
    """subject: the conflicting reservation; value: the time by which the job would have to end, or 0."""
    AWAITS_RESERVATION = "awaits_reservation"
    """subject: the reservation that it must run in, if it names one."""
    JOB_RESERVATION = "booked"
    """value: the reserved start time; UNLIMITED_WALLTIME if it depends on jobs without a walltime."""
    PRIORITY = "behind"
    """The job fits now but may not backfill. subject: the higher-ranked job that it would delay, if any."""
    PREEMPTING = "preempting"
    """Other jobs are being preempted for the job."""


ELIGIBLE_CODES = frozenset(
    {
        ReasonCode.NODES_DOWN,
        ReasonCode.RESOURCES,
        ReasonCode.RESERVATION,
        ReasonCode.AWAITS_RESERVATION,
        ReasonCode.JOB_RESERVATION,
        ReasonCode.PRIORITY,
        ReasonCode.PREEMPTING,
    }
)
PERMANENT_CODES = frozenset(
    {
        ReasonCode.UNSUPPORTED,
        ReasonCode.DEPENDENCY_NEVER_SATISFIED,
        ReasonCode.QOS_DENIED,
        ReasonCode.UNSATISFIABLE,
        ReasonCode.TOO_LARGE,
    }
)
"""Reasons that last until the job, the cluster or the policy changes."""


@store_as("why subject value unit")
class PendingReason(NamedTuple):
    code: ReasonCode
    subject: str = ""
    value: float = 0
    """An integer, except for a fractional limit."""
    unit: str = ""


@store_as("reason asked used soft span free")
class DetailedReason(NamedTuple):
    """One cause for which a job is pending, with the amounts behind it."""

    reason: PendingReason
    requested: float | None = None
    """The requested amount of the limit's measure or of the resource."""
    used: float | None = None
    soft: bool = False
    """The limit is a soft limit, so the job may still backfill."""
    interval: tuple[int, int] | None = None
    """The interval of the conflicting reservation or job reservation."""
    free: float | None = None
    """The free amount of the resource on all nodes that the job may use."""
