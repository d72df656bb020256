"""A job's page: the public fields of showq and showstart, and checkjob's explanation if the caller may see it."""

import re

from schedd.control.errors import ConflictError
from schedd.control.history import format_delay
from schedd.control.queries.jobs import resolve_job
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext
from schedd.control.web.pages.labels import get_reason_color
from schedd.control.web.pages.layout import Page, format_short_duration, register_page, run_query
from schedd.control.web.pages.queue import build_table_row
from schedd.formatting.explanation import format_sentence
from schedd.formatting.reasons import REASON_LABELS
from schedd.model.jobs import PENDING_STATES, Job
from schedd.model.requests import sum_by_node
from schedd.model.units import UNLIMITED_WALLTIME, format_duration
from schedd.text import format_count

_JOB_REFERENCE = re.compile(r"(?<=\bjob )(\d+(?:\[\d*\]|-\d+)?)")


class JobPageParameters(Parameters):
    job: Name


def _split_job_references(cache: QueryCache, text: str, job: Job) -> list[tuple[str, bool]]:
    """Split `text` into fragments, each with whether it is the id of an existing job other than `job`."""
    fragments = enumerate(_JOB_REFERENCE.split(text))
    return [(fragment, index % 2 == 1 and cache.find_job(fragment) not in (None, job)) for index, fragment in fragments]


def _build_detailed_values(context: QueryContext, job: Job) -> Json:
    explanation = run_query(context, "checkjob", job=job.id)["explanation"]
    delays = context.history.list_delays(job) if context.history else []
    wait_seconds = explanation["waited"].items()
    return {
        "headline": explanation["headline"],
        # The page shows the history as a chart and a list instead.
        "sections": [section for section in explanation["sections"] if section["title"] != "History"],
        "start_time": explanation.get("estimate", {}).get("start"),
        "waits": [(REASON_LABELS[code], get_reason_color(code), seconds) for code, seconds in wait_seconds if seconds],
        "delays": [format_delay(delay, context.config.time_zone) for delay in reversed(delays)],
    }


def _build_public_values(context: QueryContext, job: Job) -> Json:
    if job.state not in PENDING_STATES:
        return {}
    try:
        estimate = run_query(context, "showstart", job=job.id)
    except ConflictError as error:
        return {"headline": format_sentence(str(error))}
    lines = [estimate["basis"], f"It has {format_count(estimate['ahead'], 'job')} ahead of it."]
    return {"start_time": estimate["start"], "sections": [{"title": "Expected start", "lines": lines}]}


@register_page("/jobs/{job:path}")
def build_job_page(context: QueryContext, parameters: JobPageParameters) -> Page:
    job, _ = resolve_job(context.cache, parameters.job)
    row, show_details = build_table_row(job, context), context.caller.can_view_details(job.credentials.user)
    values: Json = {"headline": "", "sections": [], "start_time": None, "waits": [], "delays": []}
    values |= _build_detailed_values(context, job) if show_details else _build_public_values(context, job)
    job_reservation = context.cache.job_reservations.get(job.id)
    fields = [
        ("Group", row.group),
        ("Account", row.account),
        ("Queue", row.queue),
        ("Cores", row.cores),
        ("GPUs", row.gpus),
        ("Walltime", format_duration(row.walltime)),
        ("Waited", format_short_duration((row.start_time or job.end_time or context.now) - row.submit_time)),
    ]
    times = [
        ("Submitted", row.submit_time),
        ("Started", row.start_time),
        ("Ended", job.end_time)
        if job.end_time
        else ("Walltime ends", row.start_time and row.start_time + row.walltime),
        ("Expected start", values["start_time"]),
        ("Nodes reserved from", row.reserved_start_time),
    ]
    values |= {
        "row": row,
        "fields": fields,
        "times": [(label, timestamp) for label, timestamp in times if timestamp and timestamp < UNLIMITED_WALLTIME],
        "show_details": show_details,
        "split_job_references": lambda text: _split_job_references(context.cache, text, job),
        "nodes": sum_by_node(job_reservation.allocation if job_reservation else job.allocation),
    }
    return Page("job.html", values)
