"""The job list. Filtering and pagination use the plan's columns, so that only the visible rows are formatted."""

from typing import Literal, NamedTuple

import numpy as np

from schedd.control.history.waits import NO_REASON_INDEX, REASON_CODES, get_reason_indexes
from schedd.control.queries.queue import split_pending_rows
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Parameters, QueryContext, Role
from schedd.control.web.pages.labels import get_reason_color
from schedd.control.web.pages.layout import Page, PageNumber, Pagination, SearchText, register_page
from schedd.formatting.reasons import REASON_LABELS, format_reason
from schedd.model.columnar.job_columns import JobColumn, summarize_request
from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import PENDING_STATES, Job, JobState, shorten_job_id
from schedd.model.reasons import ELIGIBLE_CODES, ReasonCode
from schedd.model.requests import GPUS, sum_by_node

PAGE_SIZE = 50

_RUNNING_INDEX = NO_REASON_INDEX + 1
_ELIGIBLE_INDEXES = [NO_REASON_INDEX, *map(REASON_CODES.index, ELIGIBLE_CODES)]


class JobTableRow(NamedTuple):
    """The fields of a job that the caller may see."""

    id: str
    user: str
    group: str
    queue: str
    cores: int
    walltime: int
    submit_time: int
    state: str
    color: str
    start_time: int = 0
    reserved_start_time: int | None = None
    name: str = ""
    account: str = ""
    reason: str = ""
    gpus: int = 0
    subjob_count: int = 0
    """Set for an array that the server lists as one job."""


def build_table_row(job: Job, context: QueryContext) -> JobTableRow:
    cores = sum(sum_by_node(job.allocation).values()) or summarize_request(job.request).cores
    user, group, account, queue, *_ = job.credentials
    color = "ok" if job.state in (JobState.RUNNING, JobState.STARTING) else "blocked"
    row = JobTableRow(job.id, user, group, queue, cores, job.walltime, job.submit_time, job.state.capitalize(), color)
    if show_details := context.caller.can_view_details(user):
        row = row._replace(name=job.name, account=account, gpus=job.request.get_total(GPUS))
    if job.state not in PENDING_STATES:
        return row._replace(start_time=job.start_time)
    if (pending_row := context.plan.snapshot.find_pending_row(job.id)) is not None:
        row = row._replace(walltime=context.cache.scheduling_context.walltime.item(pending_row))
    row = row._replace(subjob_count=job.subjobs.subjob_count if job.subjobs else 0)
    if (reason := context.plan.get_pending_reason(job.id)) is None:
        return row._replace(state="Could start now", color="pending")
    job_reservation = context.cache.job_reservations.get(job.id)
    return row._replace(
        state=REASON_LABELS[reason.code],
        color=get_reason_color(reason.code),
        reserved_start_time=job_reservation.start_time if job_reservation else None,
        reason=format_reason(reason, context.config.time_zone, context.now) if show_details else "",
    )


class JobListing(NamedTuple):
    """Active jobs by end time, then eligible and blocked jobs by rank."""

    jobs: list[Job]
    reason_indexes: Ints
    """As from `get_reason_indexes`, with `_RUNNING_INDEX` for an active job."""

    def build_state_mask(self, state: str) -> Mask:
        running, eligible = self.reason_indexes == _RUNNING_INDEX, np.isin(self.reason_indexes, _ELIGIBLE_INDEXES)
        masks: dict[str, Mask] = {"running": running, "eligible": eligible, "blocked": ~running & ~eligible}
        return masks.get(state, np.ones_like(running))


def build_job_listing(cache: QueryCache) -> JobListing:
    active, pending = cache.snapshot.active, cache.plan.snapshot.pending
    active_rows = np.argsort(active.columns[JobColumn.START_TIME] + active.columns[JobColumn.WALLTIME], kind="stable")
    pending_rows = np.concatenate(list(cache.get_or_compute(split_pending_rows).values()))
    jobs = [active.items[row] for row in active_rows.tolist()] + [pending.items[row] for row in pending_rows.tolist()]
    reason_indexes = get_reason_indexes(cache.plan)[pending_rows]
    return JobListing(jobs, np.concatenate([np.full(len(active), _RUNNING_INDEX), reason_indexes]))


def _build_public_search_texts(cache: QueryCache) -> list[str]:
    return [
        f"{shorten_job_id(job.id)} {job.credentials.user} {job.credentials.group} {job.credentials.queue}".lower()
        for job in cache.get_or_compute(build_job_listing).jobs
    ]


def _build_full_search_texts(cache: QueryCache) -> list[str]:
    jobs, public_texts = cache.get_or_compute(build_job_listing).jobs, cache.get_or_compute(_build_public_search_texts)
    return [
        f"{text} {job.credentials.account} {job.name}".lower() for job, text in zip(jobs, public_texts, strict=True)
    ]


class QueuePageParameters(Parameters):
    q: SearchText = ""
    state: Literal["", "running", "eligible", "blocked"] = ""
    why: ReasonCode | None = None
    user: SearchText = ""
    page: PageNumber = 1


@register_page("/jobs")
def build_queue_page(context: QueryContext, parameters: QueuePageParameters) -> Page:
    listing, show_details = context.cache.get_or_compute(build_job_listing), context.caller.role >= Role.VIEWER
    indexes = np.arange(len(listing.jobs))
    if parameters.why:
        indexes = indexes[listing.reason_indexes == REASON_CODES.index(parameters.why)]
    if parameters.user:
        indexes = indexes[[listing.jobs[index].credentials.user == parameters.user for index in indexes.tolist()]]
    server_suffix = f".{context.plan.snapshot.server.name.lower()}"
    for word in {word.removesuffix(server_suffix) for word in parameters.q.lower().split()}:
        # Searching fields that the caller may not see would disclose them.
        texts = context.cache.get_or_compute(_build_full_search_texts if show_details else _build_public_search_texts)
        indexes = indexes[[word in texts[index] for index in indexes.tolist()]]
    masks = {state: listing.build_state_mask(state)[indexes] for state in ("", "running", "eligible", "blocked")}
    indexes = indexes[masks[parameters.state]]
    pagination = Pagination.from_total(len(indexes), parameters.page, PAGE_SIZE)
    values = {
        "rows": [build_table_row(listing.jobs[index], context) for index in indexes[pagination.rows].tolist()],
        "reason_label": parameters.why and REASON_LABELS[parameters.why],
        "counts": {state: int(mask.sum()) for state, mask in masks.items()},
        "pagination": pagination,
        "parameters": parameters,
        "show_details": show_details,
        "now": context.now,
    }
    return Page("queue.html", values)
