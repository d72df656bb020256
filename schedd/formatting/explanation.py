"""Formats a job's `Explanation`. About other jobs, it shows only what showq and showres show to every user."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from schedd.analysis import Explanation, StartEstimate
from schedd.analysis.queue_position import QueuePosition
from schedd.config.settings import Config
from schedd.formatting.reasons import format_datetime, format_quantity, format_reason, get_unit_label
from schedd.formatting.requests import format_list
from schedd.model.jobs import shorten_job_id
from schedd.model.reasons import ELIGIBLE_CODES, PERMANENT_CODES, DetailedReason, PendingReason, ReasonCode
from schedd.model.requests import MEMORY
from schedd.model.units import UNLIMITED_WALLTIME, format_duration
from schedd.planner.filters.base import NodeGroup, NodeRejection
from schedd.text import format_count

_NODE_REJECTION_TEXTS = {
    NodeRejection.UNSUITABLE: "lacking its properties, or not among its hosts",
    NodeRejection.TOO_SMALL: "too small for a task",
    NodeRejection.DOWN: "down",
    NodeRejection.OFFLINE: "offline",
    NodeRejection.AVOIDED: "avoided after failed starts",
    NodeRejection.UNSHARED: "closed by load or by a rule on sharing",
    NodeRejection.OUTSIDE: "outside the reservation that it must run in",
    NodeRejection.NONE: "able to take a task now",
}
_ESTIMATE_BASIS_TEXTS = {
    "now": "It fits now.",
    "reservation": "This is a reservation: nodes are reserved for it.",
    "estimate": "This is an estimate, from planning ahead with the jobs that wait now.",
    "rough": "This is a rough estimate, from the amount of work ahead of it. Backfill may start it sooner.",
}
_COMPONENT_LABELS = {"credential": "credentials", "service": "waiting", "target": "QoS targets"}


def format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _format_reservation(name: str) -> str:
    """Format the reservation `name`, which is empty if the caller may not see it."""
    return f"reservation {name}" if name else "a reservation"


def format_node_rejection(group: NodeGroup) -> str:
    match group.rejection:
        case NodeRejection.INSUFFICIENT:
            return f"short of free {get_unit_label(group.subject)}"
        case NodeRejection.RESERVED:
            return f"kept for {_format_reservation(group.subject)}"
        case NodeRejection.JOB_RESERVATION:
            return f"reserved for job {shorten_job_id(group.subject)}" if group.subject else "reserved for other jobs"
    return _NODE_REJECTION_TEXTS[group.rejection]


def format_detailed_reason(detailed_reason: DetailedReason, time_zone: ZoneInfo, now: int) -> str:
    reason, requested, used, soft, interval, free = detailed_reason
    text = format_reason(reason, time_zone, now)
    if reason.code is ReasonCode.TOO_LARGE and requested is not None:
        return f"{text}; it asks for {_format_amount(requested, reason.unit)}"
    if reason.code is ReasonCode.LIMIT and used is not None:
        if soft:
            text = text.replace("blocked by the", "left to backfill by the soft", 1)
        addition = "" if requested is None else f", and it would add {_format_amount(requested, reason.unit)}"
        return f"{text}: {_format_amount(used, reason.unit)} in use{addition}"
    if reason.code is ReasonCode.RESERVATION and interval:
        start_time, end_time = interval
        period = f"until {format_datetime(end_time, time_zone)}" if end_time < UNLIMITED_WALLTIME else "with no end"
        if start_time > now:
            period = f"from {format_datetime(start_time, time_zone)} (in {format_duration(start_time - now)}) {period}"
        return f"{_format_reservation(reason.subject)} closes nodes to it {period}"
    if reason.code is ReasonCode.PRIORITY and interval:
        when = f" from {format_datetime(interval[0], time_zone)}" if now < interval[0] < UNLIMITED_WALLTIME else ""
        return f"it would delay job {shorten_job_id(reason.subject)}, for which free nodes are reserved{when}"
    if free is not None and requested:
        fragmentation = ", but not in the pieces that it needs" if free >= requested else ""
        amounts = (_format_amount(amount, reason.subject) if amount else "none" for amount in (requested, free))
        return "it needs {}, and the nodes that it may use have {} free".format(*amounts) + fragmentation
    if reason.code is ReasonCode.RESOURCES and reason.subject == "nodes":
        return "the nodes that have free resources for it are closed by load or by a rule on sharing"
    return text


def _format_amount(amount: float, measure: str) -> str:
    if measure in ("walltime", "requested_walltime", "core_seconds", "usage") and amount >= UNLIMITED_WALLTIME / 2:
        return "unlimited time"
    if measure in ("usage_percent", "core_equivalents") and amount != int(amount):
        return f"{_format_number(amount)} {get_unit_label(measure)}"
    if measure == MEMORY:
        return format_quantity(round(amount) >> 20 << 20, measure)
    # Six decimals keep the value of a float resource, without the error of summing it.
    amount = round(amount, 0 if measure == "usage" else 6)
    return format_quantity(int(amount) if amount.is_integer() else amount, measure)


def format_headline(job_id: str, explanation: Explanation, time_zone: ZoneInfo, now: int, sending: bool) -> str:
    if explanation.reason is None:
        when = "at the next iteration" if sending else "now, but scheduling is paused or off"
        return f"Job {job_id} {'starts' if sending else 'would start'} {when}."
    if explanation.is_permanent:
        permanent_reason = next(item for item in explanation.detailed_reasons if item.reason.code in PERMANENT_CODES)
        text = format_detailed_reason(permanent_reason, time_zone, now).removeprefix("can never start")
        cause = text.partition(": ")[2] if text[0] in ": " else f"it is {text}"
        return f"Job {job_id} will never start as it is: {cause}."
    first_reason = format_detailed_reason(explanation.detailed_reasons[0], time_zone, now)
    other_count = len(explanation.detailed_reasons) - 1
    suffix = f" (and {other_count} more {'cause' if other_count == 1 else 'causes'} below)" if other_count else ""
    return f"Job {job_id} cannot start now: {first_reason}{suffix}."


def format_estimate_basis(estimate: StartEstimate, config: Config) -> str:
    text = _ESTIMATE_BASIS_TEXTS[estimate.kind]
    if estimate.kind == "reservation" and not config.scheduling.keep_reservations:
        return f"{text} A more urgent job can still move that."
    return text


def format_missing_estimate(reason: PendingReason | None) -> str:
    """Return why a job with `reason` has no estimate, or "" if `reason` itself explains that."""
    if reason is not None and reason.code in (ELIGIBLE_CODES | {ReasonCode.LIMIT}) - {ReasonCode.NODES_DOWN}:
        return "nothing that has a known end frees resources for it"
    return ""


def format_estimate(explanation: Explanation, config: Config, now: int, reserved_time: int | None) -> Iterator[str]:
    estimate = explanation.estimate
    if estimate.start_time is None:
        yield f"No estimate: {format_missing_estimate(explanation.reason) or 'waiting alone will not start it'}."
    elif estimate.kind != "now":
        delay = format_duration(max(estimate.start_time - now, 0))
        yield f"{format_datetime(estimate.start_time, config.time_zone)}, in {delay}."
        yield format_estimate_basis(estimate, config)
        if reserved_time is not None and reserved_time < estimate.start_time:
            yield "Nodes are reserved for it sooner, but jobs that wait now are expected to delay that."


def format_queue_position(
    position: QueuePosition, is_eligible: bool, config: Config, system_priority: int
) -> Iterator[str]:
    own_jobs = f" ({position.own_ahead_count} of them its owner's)" if position.own_ahead_count else ""
    names = [shorten_job_id(job.id) for job in position.first_jobs]
    if position.ahead_count > len(names):
        names.append(f"{position.ahead_count - len(names)} more")
    ahead = "no job ahead of it"
    if names:
        ahead = f"{format_count(position.ahead_count, 'job')} ahead of it{own_jobs}: {format_list(names)}"
    if is_eligible:
        eligible_jobs = format_count(max(position.eligible_count, position.ahead_count + 1), "eligible job")
        yield f"Number {position.ahead_count + 1} of {eligible_jobs}, with {ahead}."
    else:
        yield f"It is not eligible. By its present rank it has {ahead}."
    wait = format_duration(position.wait_seconds)
    if system_priority:
        yield f"An operator has given it system priority {system_priority}, which outranks everything else."
    elif position.urgency:
        yield from _format_urgency(position, config)
    elif config.scheduling.order == "priority":
        parts = [f"{points:.0f} for {_COMPONENT_LABELS.get(name, name)}" for name, points in position.points.items()]
        yield f"Jobs go by priority. It has {position.priority:.0f}{f': {format_list(parts)}' if parts else ''}."
    elif config.scheduling.order == "sorted":
        keys = [key.replace("_", " ") for key in position.sort_keys]
        yield f"Jobs go by {', then '.join([*keys, 'arrival'])}."
        if position.starving:
            yield f"Having waited {wait} it counts as starving, which puts it before those that do not."
    else:
        yield "Jobs go in order of arrival."


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _format_urgency(position: QueuePosition, config: Config) -> Iterator[str]:
    breakdown = position.urgency
    assert breakdown is not None
    yield (
        "Jobs go by urgency per day of walltime, so short requests go first and a long wait makes up for a "
        "long request."
    )
    yield (
        f"Its urgency is {_format_number(breakdown.urgency)} after {format_duration(position.wait_seconds)} of "
        f"eligible waiting; over {format_duration(breakdown.walltime)} of walltime that gives it priority "
        f"{_format_number(position.priority)}."
    )
    if abs(breakdown.factor - 1) >= 0.005:
        yield f"Fairshare and priorities multiply its urgency by {breakdown.factor:.2f}."
    if breakdown.short_job_divisor >= 1.05:
        yield (
            "Its owner has many short jobs waiting or started in the last few days, which divides its "
            f"urgency by {_format_number(breakdown.short_job_divisor)}."
        )
    if config.urgency.protect_after >= UNLIMITED_WALLTIME:
        return
    threshold = format_duration(config.urgency.protect_after)
    if breakdown.overdue:
        yield f"It has waited more than {threshold}: while it is the oldest eligible job, nothing may delay it."
    else:
        yield f"Once it has waited {threshold} and is the oldest eligible job, nothing may delay it."


def format_node_groups(groups: list[NodeGroup], names: list[str]) -> Iterator[str]:
    for group in groups:
        nodes = group.nodes.nonzero()[0].tolist()
        examples = [names[node] for node in nodes[:3]] + ["..."] * (len(nodes) > 3)
        yield f"{format_count(len(nodes), 'node')} {format_node_rejection(group)} ({', '.join(examples)})"
