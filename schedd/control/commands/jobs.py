"""Commands that hold, release, start, cancel and reprioritize jobs."""

import re
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from schedd.control.commands.registry import CommandContext, register_command
from schedd.control.errors import ConflictError, ForbiddenError, NotFoundError
from schedd.control.patterns import Pattern, compile_full_match, find_matching_nodes
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Caller, Json, Name, Parameters, QueryContext, Role
from schedd.control.scheduler_api import CommandRejectedError
from schedd.model.jobs import PENDING_STATES, Job, JobState, shorten_job_id
from schedd.model.requests import sum_by_node
from schedd.model.state import ForceRunOptions

_JOB_ID = re.compile(r"\d+(\[\d*\]|-\d+)?(\.[\w-]+)*", re.ASCII)


class JobSelectionParameters(Parameters):
    jobs: Annotated[tuple[Pattern, ...], Field(min_length=1, max_length=20_000)]


class SetspriParameters(Parameters):
    job: Name
    priority: Annotated[int, Field(ge=-(10**9), le=10**9)]
    relative: bool = False

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if not self.relative and not 0 <= self.priority <= 1000:
            raise ValueError(
                f"priority {self.priority} is out of range: a system priority is from 1 to 1000, or 0 to clear it; "
                "-r takes any number"
            )
        return self


class SetqosParameters(Parameters):
    job: Name
    qos: Name


class RunjobParameters(Parameters):
    job: Name
    ignore_limits: bool = False
    ignore_reservations: bool = False
    nodes: Pattern | None = None
    partition: Name | None = None
    clear: bool = False


def _get_job_or_subjobs(cache: QueryCache, job_id: str) -> list[Job]:
    job = cache.find_job(job_id)
    return [job] if job else cache.list_subjobs(job_id) or [cache.get_job(job_id)]


def _select_jobs(cache: QueryCache, selectors: Iterable[str]) -> list[Job]:
    """Return the jobs that match `selectors`. Each is a job id, ALL, or else a regular expression for whole ids."""
    jobs_by_id: dict[str, Job] = {}
    for selector in selectors:
        if _JOB_ID.fullmatch(selector):
            jobs = _get_job_or_subjobs(cache, selector)
        else:
            matches = compile_full_match(".*" if selector == "ALL" else selector)
            jobs = [job for job in cache.snapshot.jobs.values() if matches(shorten_job_id(job.id))]
            if not jobs and selector != "ALL":
                raise NotFoundError(f"no job's whole id matches '{selector}'")
        jobs_by_id.update((job.id, job) for job in jobs)
    return list(jobs_by_id.values())


def _require_pending(jobs: list[Job]) -> list[Job]:
    """Return those of `jobs` that are pending, or raise ConflictError if none is."""
    if pending_jobs := [job for job in jobs if job.state in PENDING_STATES]:
        return pending_jobs
    if len(jobs) == 1:
        raise ConflictError(f"job {shorten_job_id(jobs[0].id)} is {jobs[0].state}, not waiting")
    raise ConflictError("none of those jobs is waiting")


def _require_ownership(caller: Caller, jobs: list[Job], operation: str) -> list[Job]:
    """Return `jobs`, or raise ForbiddenError if `caller` is neither their owner nor an operator."""
    if caller.role < Role.OPERATOR and not all(caller.is_user(job.credentials.user) for job in jobs):
        operation = f"{operation} job {shorten_job_id(jobs[0].id)}"
        raise ForbiddenError(caller.format_denial(operation, Role.OPERATOR, or_owner=True))
    return jobs


def _list_short_ids(jobs: Iterable[Job]) -> list[str]:
    return [shorten_job_id(job.id) for job in jobs]


@register_command("sethold", Role.OPERATOR)
async def sethold(context: CommandContext, parameters: JobSelectionParameters) -> Json:
    """Place a batch hold, which is stored by the scheduler and not by the server."""
    jobs = await context.run_query(lambda query: _require_pending(_select_jobs(query.cache, parameters.jobs)))
    await context.update_overrides(jobs, held_by=context.caller.user)
    return {"jobs": _list_short_ids(jobs)}


@register_command("releasehold", Role.OPERATOR)
async def releasehold(context: CommandContext, parameters: JobSelectionParameters) -> Json:
    """Release batch holds and deferrals."""
    jobs = await context.run_query(lambda query: _select_jobs(query.cache, parameters.jobs))
    state = context.scheduler.state
    released = {job.id: job for job in jobs if (override := state.job_overrides.get(job.id)) and override.held_by}
    if released:
        await context.update_overrides(released.values(), held_by="")
    error_messages = []
    for job in jobs:
        held_by_schedd = False
        if deferral := state.deferrals.get(job.id):
            try:
                await context.scheduler.release_job(job.id)
            except CommandRejectedError as error:
                error_messages.append(f"job {shorten_job_id(job.id)}: {error}")
                continue
            held_by_schedd, released[job.id] = deferral.held, job
            context.invalidate_cache({job.id: "released"} if held_by_schedd else {})
        if len(jobs) == 1 and job.state is JobState.HELD and not (held_by_schedd and job.holds == "o"):
            error_messages.append(f"job {shorten_job_id(job.id)} is held by the server, which only qrls can lift")
    return {"jobs": _list_short_ids(released.values()), "problems": error_messages}


@register_command("canceljob", Role.ANYONE)
async def canceljob(context: CommandContext, parameters: JobSelectionParameters) -> Json:
    """Delete jobs on the server. Only job ids are accepted, not patterns."""
    error_messages = []

    def select_jobs(query: QueryContext) -> Iterable[Job]:
        jobs_by_id: dict[str, Job] = {}
        for job_id in parameters.jobs:
            try:
                subjob = query.cache.find_pending_subjob(job_id)
                jobs = [subjob] if subjob else _get_job_or_subjobs(query.cache, job_id)
                _require_ownership(query.caller, jobs, "cancel")
            except (NotFoundError, ForbiddenError) as error:
                error_messages.append(str(error))
                continue
            jobs_by_id.update(unfinished := {job.id: job for job in jobs if job.state is not JobState.DONE})
            if not unfinished:
                error_messages.append(f"job {job_id} has already ended")
        return jobs_by_id.values()

    cancelled_jobs = []
    for job in await context.run_query(select_jobs):
        try:
            await context.scheduler.cancel_job(job.id, context.caller.user)
        except CommandRejectedError as error:
            error_messages.append(f"cannot cancel job {shorten_job_id(job.id)}: {error}")
        else:
            context.invalidate_cache({job.id: "cancelled"})
            cancelled_jobs.append(job)
    return {"jobs": _list_short_ids(cancelled_jobs), "problems": error_messages}


@register_command("setspri", Role.OPERATOR)
async def setspri(context: CommandContext, parameters: SetspriParameters) -> Json:
    """Set a job's system priority, which outranks all other jobs, or an offset to its priority."""
    jobs = await context.run_query(lambda query: _require_pending(_get_job_or_subjobs(query.cache, parameters.job)))
    if parameters.relative:
        await context.update_overrides(jobs, system_priority=0, priority_offset=parameters.priority)
    else:
        await context.update_overrides(jobs, system_priority=parameters.priority, priority_offset=0)
    return {"jobs": _list_short_ids(jobs)}


@register_command("setqos", Role.ANYONE)
async def setqos(context: CommandContext, parameters: SetqosParameters) -> Json:
    """Change a pending job's QoS to one that its owner has access to."""

    def select_jobs(query: QueryContext) -> list[Job]:
        jobs = _get_job_or_subjobs(query.cache, parameters.job)
        jobs = _require_pending(_require_ownership(query.caller, jobs, "change the QoS of"))
        if any(parameters.qos not in query.cache.get_policy(job.credentials).allowed_qos for job in jobs):
            raise ForbiddenError(f"job {parameters.job} has no access to the QoS '{parameters.qos}'")
        return jobs

    jobs = await context.run_query(select_jobs)
    await context.update_overrides(jobs, qos=parameters.qos)
    return {"jobs": _list_short_ids(jobs), "qos": parameters.qos}


@register_command("runjob", Role.OPERATOR)
async def runjob(context: CommandContext, parameters: RunjobParameters) -> Json:
    """Start a job now, ahead of all others."""

    def select_job_and_hosts(query: QueryContext) -> tuple[Job, frozenset[str]]:
        cache = query.cache
        (job,) = _require_pending([cache.find_pending_subjob(parameters.job) or cache.get_job(parameters.job)])
        nodes = find_matching_nodes(cache.snapshot, parameters.nodes) if parameters.nodes else []
        return job, frozenset(node.host or node.name for node in nodes)

    job, hosts = await context.run_query(select_job_and_hosts)
    if parameters.clear:
        return await releasehold(context, JobSelectionParameters(jobs=(job.id,))) | {"jobs": _list_short_ids([job])}
    ignore_limits = parameters.ignore_limits or parameters.ignore_reservations
    options = ForceRunOptions(ignore_limits, parameters.ignore_reservations, hosts, parameters.partition or "")
    start = await context.scheduler.run_job(job.id, options)
    context.invalidate_cache({})
    cores_by_node = sum_by_node(start.allocation)
    return {"jobs": _list_short_ids([start.job]), "cores": sum(cores_by_node.values()), "nodes": cores_by_node}
