"""The diagnose query."""

from collections import defaultdict
from typing import Literal

import numpy as np

from schedd.control.errors import NotFoundError
from schedd.control.queries.credentials import build_credential_report, build_fairshare_report
from schedd.control.queries.nodes import build_node_details, get_node_index
from schedd.control.queries.queue import ShowqParameters, build_pending_rows, showq, split_pending_rows
from schedd.control.queries.reservations import iterate_job_reservation_rows, iterate_occurrence_rows
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.formatting.limits import format_limit_source
from schedd.model.columnar.table import Ints
from schedd.model.jobs import shorten_job_id
from schedd.model.reasons import ReasonCode
from schedd.model.requests import MEMORY
from schedd.model.reservations import CredentialType
from schedd.model.stored_names import to_stored_dict
from schedd.planner.diagnostics import get_diagnostics
from schedd.policy.priority.urgency import UrgencyPriority
from schedd.policy.priority.weighted import (
    COMPONENTS,
    CREDENTIAL_COMPONENTS,
    compute_component_points,
    compute_factors,
    compute_total_points,
)
from schedd.policy.reservations import matches_name

Topic = Literal["priority", "fairshare", "blocked", "nodes", "jobs", "reservations", "standing", "partitions"]


class DiagnoseParameters(Parameters):
    topic: Topic | CredentialType
    name: Name | None = None


@register_query("diagnose", Role.VIEWER)
def diagnose(context: QueryContext, parameters: DiagnoseParameters) -> Json:
    """Show the scheduler's internal data on one topic."""
    name = parameters.name
    match parameters.topic:
        case "priority":
            return _build_priority_report(context, context.cache.get_or_compute(split_pending_rows)["idle"])
        case "fairshare":
            return build_fairshare_report(context)
        case "blocked":
            return _build_blocked_report(context)
        case "nodes" | "partitions":
            cache = context.cache
            indexes = [get_node_index(cache, name)] if name else list(range(len(cache.snapshot.nodes)))
            return {"nodes": build_node_details(context, indexes)}
        case "jobs":
            return _build_job_report(context, name)
        case "reservations" | "standing":
            return _build_reservation_report(context, name, parameters.topic == "standing")
        case credential_type:
            return build_credential_report(context, credential_type, name)


def _build_priority_report(context: QueryContext, rows: Ints) -> Json:
    """Return the priority components and factors as columns, each with a value for each of `rows`."""
    scheduling_context, plan, weights = context.cache.scheduling_context, context.plan, context.config.priority
    order = context.config.scheduling.order
    component_names = {"priority": tuple(COMPONENTS), "urgency": CREDENTIAL_COMPONENTS}.get(order, ())
    components = {
        component: {
            "name": component,
            "weight": getattr(weights, component).weight,
            "points": points[rows].tolist(),
            "factors": [],
        }
        for component, points in compute_component_points(scheduling_context, component_names).items()
    }
    # A fairshare factor that has a target is listed even if all its values are 0.
    target_names = {
        name
        for policy in scheduling_context.policies.entries
        for name, target in zip(COMPONENTS["fairshare"], policy.targets, strict=True)
        if target
    }
    for factor in compute_factors(scheduling_context, component_names):
        indexes = scheduling_context.policy_ids[rows] if factor.component in CREDENTIAL_COMPONENTS else rows
        if factor.component not in CREDENTIAL_COMPONENTS or factor.values.any() or factor.name in target_names:
            components[factor.component]["factors"].append(
                {
                    "name": factor.name,
                    "weight": getattr(weights, factor.name).weight,
                    "values": factor.values[indexes].tolist(),
                    "points": factor.points[indexes].tolist(),
                }
            )
    overrides = scheduling_context.overrides.items()
    override_rows = [row for row, override in overrides if override.system_priority or override.priority_offset]
    result: Json = {
        "order": order,
        "jobs": [shorten_job_id(scheduling_context.jobs[row].id) for row in rows.tolist()],
        "priority": plan.priority[rows].tolist(),
        "total": (compute_total_points(scheduling_context) if order == "priority" else plan.priority)[rows].tolist(),
        "set_by_admin": np.isin(rows, override_rows).tolist(),
        "components": [component for component in components.values() if component["factors"]],
    }
    if isinstance(urgency := get_diagnostics(plan).queue.priority_policy, UrgencyPriority):
        ones = np.ones(len(scheduling_context.jobs))
        columns = {
            "waited": urgency.wait_seconds,
            "request": urgency.walltime,
            "urgency": urgency.urgency,
            "factor": ones if urgency.factor is None else urgency.factor,
            "crowding": ones if urgency.short_job_divisor is None else urgency.short_job_divisor,
        }
        result["urgency"] = {name: column[rows].tolist() for name, column in columns.items()}
    return result


def _build_blocked_report(context: QueryContext) -> Json:
    cache = context.cache
    rows, scheduling_context = cache.get_or_compute(split_pending_rows)["blocked"], cache.scheduling_context
    reasons, reason_ids = context.plan.pending_reasons
    entries = build_pending_rows(context, rows)
    used = defaultdict(float, scheduling_context.limit_usage.used)
    # The plan's own starts count against the limits too.
    for start in cache.plan.starts:
        if (row := cache.plan.snapshot.find_pending_row(start.listed_id)) is not None:
            for rule in scheduling_context.get_policy(row).limits:
                used[rule.counter_key] += scheduling_context.sizes[rule.measure].item(row)
    for entry, row in zip(entries, rows.tolist(), strict=True):
        reason = reasons[reason_ids.item(row)]
        if reason and reason.code in (ReasonCode.LIMIT, ReasonCode.TOO_LARGE):
            policy = scheduling_context.get_policy(row)
            entry["reason"] += format_limit_source(reason, policy, context.config, context.config_syntax)
            rules = [rule for rule in policy.limits if (str(rule.scope), rule.measure) == (reason.subject, reason.unit)]
            if rules and not reason.unit.startswith("usage"):
                entry["limit"] = {
                    "scope": reason.subject,
                    "measure": reason.unit,
                    "most": reason.value,
                    "soft": reason.value < rules[0].hard,
                    "requested": scheduling_context.sizes[reason.unit].item(row),
                    "used": used.get(rules[0].counter_key, 0),
                }
    return {"jobs": entries}


def _build_job_report(context: QueryContext, name: str | None) -> Json:
    cache = context.cache
    named_job = cache.get_job(name) if name else None
    queue = showq(context, ShowqParameters(user=named_job.credentials.user if named_job else None))
    rows = {row["id"]: row for section in ("active", "idle", "blocked") for row in queue[section]}
    entries = []
    for job in [named_job] if named_job else [*cache.snapshot.active.items, *cache.snapshot.pending.items]:
        if row := rows.get(shorten_job_id(job.id)):
            chunks = job.request.chunks
            row["features"] = sorted({feature for chunk in chunks for feature in chunk.features})
            row["memory"] = job.request.get_total(MEMORY)
            entries.append(row)
    return {"jobs": entries}


def _build_reservation_report(context: QueryContext, name: str | None, standing_only: bool) -> Json:
    cache, rows = context.cache, []
    for reservation in context.plan.reservations:
        is_standing = reservation.origin == "standing"
        if (name is None or matches_name(reservation, name)) and (is_standing or not standing_only):
            settings = context.config.reservations.get(reservation.name) if is_standing else None
            details = {
                "name": reservation.name,
                "access": [to_stored_dict(rule) for rule in reservation.access],
                "max_time": reservation.max_overlap and to_stored_dict(reservation.max_overlap),
                "max_cores": reservation.max_cores and to_stored_dict(reservation.max_cores),
                "by_name": reservation.by_name,
                "task": dict(reservation.nodes[0][1]) if reservation.nodes else {},
                "hosts": [node for node, _ in reservation.nodes],
                "standing": settings and settings.model_dump(mode="json", include={"period", "days", "start", "end"}),
            }
            rows += [row | details for row in iterate_occurrence_rows(cache, reservation, 2, with_nodes=False)]
    for job, row in () if standing_only else iterate_job_reservation_rows(cache, with_nodes=False):
        if name in (None, row["id"], job.id):
            rows.append(row | {"credentials": dict(cache.get_policy(job.credentials).credentials)})
    if name and not rows:
        raise NotFoundError(f"cannot locate reservation '{name}'")
    return {"reservations": rows}
