"""The showstats and usage queries."""

from collections import Counter
from typing import Literal

from schedd.control.errors import NotFoundError
from schedd.control.history import JobTotals, UtilizationSample
from schedd.control.queries.credentials import get_credential_settings
from schedd.control.queries.nodes import build_node_rows
from schedd.control.queries.queue import split_pending_rows, summarize_usage
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.model.requests import sum_by_node
from schedd.model.reservations import CredentialType
from schedd.model.stored_names import to_stored_dict
from schedd.model.units import UNLIMITED_WALLTIME

PERIOD_SECONDS = {"hour": 3600, "day": 86400, "week": 7 * 86400}


class UsageParameters(Parameters):
    period: Literal["hour", "day", "week"] = "hour"


class ShowstatsParameters(Parameters):
    by: CredentialType | Literal["node"] | None = None
    name: Name | None = None


@register_query("showstats", Role.VIEWER)
def showstats(context: QueryContext, parameters: ShowstatsParameters) -> Json:
    """Show usage and wait statistics: overall, by credential or by node."""
    history = context.history
    totals = (history.get_totals("all") if history else {}).get("", JobTotals())
    result: Json = {"since": (history and history.start_time) or context.now, "finished": to_stored_dict(totals)}
    if parameters.by == "node":
        return result | {"nodes": context.cache.get_or_compute(build_node_rows)}
    if parameters.by:
        return result | {"rows": _build_credential_rows(context, parameters.by, parameters.name)}
    return result | _build_summary(context, result["since"])


def _build_summary(context: QueryContext, start_time: int) -> Json:
    cache = context.cache
    rows, scheduling_context = cache.get_or_compute(split_pending_rows), cache.scheduling_context
    rows_with_walltime = rows["idle"][scheduling_context.walltime[rows["idle"]] < UNLIMITED_WALLTIME]
    samples = context.history.list_samples(start_time, context.now) if context.history else []
    return {
        **summarize_usage(cache),
        "active": len(cache.snapshot.active),
        "eligible": len(rows["idle"]),
        "waiting": len(rows["idle"]) + len(rows["blocked"]),
        "backlog": float(scheduling_context.sizes["core_seconds"][rows_with_walltime].sum()),
        "core_seconds": {
            "used": sum(sample.busy * sample.seconds for sample in samples),
            "total": sum(sample.cores * sample.seconds for sample in samples),
        },
    }


def _build_credential_rows(
    context: QueryContext, credential_type: CredentialType, selected_name: str | None
) -> list[Json]:
    totals_by_name = context.history.get_totals(credential_type) if context.history else {}
    active_by_name = {name: Counter[str]() for name in totals_by_name}
    for job in context.cache.snapshot.active.items:
        if name := context.cache.get_policy(job.credentials).credentials.get(credential_type):
            cores = sum(sum_by_node(job.allocation).values())
            seconds = max(job.start_time + job.walltime - context.now, 0) if job.walltime < UNLIMITED_WALLTIME else 0
            active_by_name.setdefault(name, Counter()).update(jobs=1, cores=cores, core_seconds=cores * seconds)
    if selected_name is not None and selected_name not in active_by_name:
        raise NotFoundError(f"no job of {credential_type} '{selected_name}' has run")

    def build_row(name: str) -> Json:
        target = get_credential_settings(context.config, credential_type, name).fairshare_target
        return {
            "name": name,
            **{key: active_by_name[name][key] for key in ("jobs", "cores", "core_seconds")},
            "target": target and target.value,
            "finished": to_stored_dict(totals_by_name.get(name, JobTotals())),
        }

    rows = map(build_row, active_by_name if selected_name is None else [selected_name])
    return sorted(rows, key=lambda row: (-row["finished"]["core_seconds"], -row["cores"], row["name"]))


def list_period_samples(context: QueryContext, period: str) -> list[UtilizationSample]:
    history, now = context.history, context.now
    return history.list_samples(now - PERIOD_SECONDS[period], now) if history else []


@register_query("usage", Role.ANYONE)
def report_usage(context: QueryContext, parameters: UsageParameters) -> Json:
    """List the mean busy cores, idle cores by cause and job counts over the last hour, day or week."""
    return {"samples": [to_stored_dict(sample) for sample in list_period_samples(context, parameters.period)]}
