"""The setres and releaseres commands."""

import re
from collections.abc import Iterator
from itertools import compress, count
from typing import Annotated

from pydantic import Field

from schedd.control.commands.registry import CommandContext, register_command
from schedd.control.errors import ConflictError, NotFoundError, RequestError
from schedd.control.patterns import Pattern, find_matching_nodes
from schedd.control.queries.reservations import count_reserved_cores
from schedd.control.queries.rows import serialize_time
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role
from schedd.control.times import parse_duration_parameter, parse_time_parameter
from schedd.model.jobs import shorten_job_id
from schedd.model.requests import CORES, DISK, MEMORY, SWAP, Amounts, make_amounts
from schedd.model.reservations import CREDENTIAL_TYPES, AccessRule, Interval, Reservation
from schedd.model.snapshot import CLOSED
from schedd.model.state import RESERVATIONS, SchedulerState, StateChange
from schedd.model.units import FOREVER, MAX_AMOUNT, MEBIBYTE, parse_size
from schedd.policy.reservations import choose_nodes, get_admission, matches_name, strip_id_numbers

_TASK_COUNT = re.compile(r"TASKS(?:==|>=|=)(\d{1,9})", re.ASCII | re.IGNORECASE)
_RESOURCE_BY_MAUI_NAME = {"PROCS": CORES, "MEM": MEMORY, "SWAP": SWAP, "DISK": DISK}
_AFFINITY_BY_SUFFIX = {"+": 1, "=": 0, "-": -1}

NameList = Annotated[str, Field(min_length=1, max_length=10_000)]


class SetresParameters(Parameters):
    nodes: Pattern
    name: Annotated[str, Field(pattern=r"^[\w.+-]{1,64}$")] | None = None
    start: Name | None = None
    end: Name | None = None
    duration: Name | None = None
    users: NameList | None = None
    groups: NameList | None = None
    accounts: NameList | None = None
    queues: NameList | None = None
    qos: NameList | None = None
    features: NameList | None = None
    partition: Name | None = None
    task: Name | None = None
    flags: Name | None = None


class ReleaseresParameters(Parameters):
    names: Annotated[tuple[Name, ...], Field(min_length=1, max_length=1000)]


def _split_list(text: str | None) -> list[str]:
    return [item for item in re.split(r"[:,;]", text or "") if item]


def _parse_interval(parameters: SetresParameters, context: QueryContext, now: int) -> Interval:
    time_zone = context.config.time_zone
    start_time = parse_time_parameter(parameters.start, now, time_zone) if parameters.start else now
    end_time = FOREVER
    if parameters.end:
        end_time = parse_time_parameter(parameters.end, now, time_zone)
    elif parameters.duration:
        end_time = start_time + parse_duration_parameter(parameters.duration)
    argument = f"end '{parameters.end}'" if parameters.end else f"duration '{parameters.duration}'"
    if end_time <= start_time:
        raise RequestError(f"{argument}: the reservation would end before it starts")
    if end_time <= now:
        raise RequestError(f"{argument}: the reservation would be over already; a time without a date means today")
    return max(start_time, now), end_time


def _parse_access_rules(parameters: SetresParameters) -> Iterator[AccessRule]:
    name_lists = (parameters.users, parameters.groups, parameters.accounts, parameters.queues, parameters.qos)
    for credential_type, name_list in zip(CREDENTIAL_TYPES, name_lists, strict=True):
        for item in _split_list(name_list):
            name = item[:-1] if item[-1] in _AFFINITY_BY_SUFFIX else item
            affinity = _AFFINITY_BY_SUFFIX.get(item[-1], 1)
            yield AccessRule(credential_type, name.removeprefix("!"), "deny" if name[:1] == "!" else "allow", affinity)


def _parse_task(text: str | None) -> Amounts:
    amounts = {}
    for item in _split_list(text):
        name, _, value = item.strip().partition("=")
        try:
            resource = _RESOURCE_BY_MAUI_NAME[name.upper()]
            amount = int(value) if resource == CORES else parse_size(value) * (MEBIBYTE if value.isdigit() else 1)
        except KeyError, ValueError:
            amount = 0
        if not 0 < amount < MAX_AMOUNT:
            raise RequestError(f"'{item}' is not a task's resource: write PROCS=2;MEM=1024, sizes in MB")
        amounts[resource] = amount
    return make_amounts(**amounts)


def _has_byname_flag(flags: str | None) -> bool:
    for flag in _split_list(flags):
        if flag.upper() != "BYNAME":
            raise RequestError(f"the flag '{flag}' is not supported; BYNAME is")
    return bool(_split_list(flags))


def _find_unavailable_nodes(context: QueryContext, start_time: int, end_time: int) -> set[str]:
    """Return the nodes that are out of service, or in a reservation between `start_time` and `end_time`."""
    snapshot = context.cache.snapshot
    names = set(compress(snapshot.cluster.node_names, snapshot.node_columns.availability == CLOSED))
    for reservation in context.plan.reservations:
        if any(start < end_time and start_time < end for start, end in reservation.intervals):
            names.update(name for name, _ in reservation.nodes)
    return names


def _find_busy_nodes(context: QueryContext, start_time: int, end_time: int) -> set[str]:
    """Return the nodes that an active job or a job reservation occupies between `start_time` and `end_time`."""
    jobs = context.cache.snapshot.active.items
    allocations = [job.allocation for job in jobs if job.start_time + job.walltime > start_time]
    for job, reserved_time, allocation, _ in context.plan.job_reservations:
        if reserved_time < end_time and start_time < reserved_time + job.walltime:
            allocations.append(allocation)
    return {task.node for allocation in allocations for task in allocation}


def _select_nodes(
    parameters: SetresParameters, context: QueryContext, interval: Interval, task: Amounts
) -> tuple[tuple[str, Amounts], ...]:
    """Return the nodes to reserve, each with its reserved amounts. Empty amounts mean the whole node."""
    snapshot, config, partition = context.cache.snapshot, context.config, parameters.partition
    cluster, features = snapshot.cluster, _split_list(parameters.features)
    if (match := _TASK_COUNT.fullmatch(parameters.nodes)) is None:
        excluded = set(cluster.node_names) - {node.name for node in find_matching_nodes(snapshot, parameters.nodes)}
        if nodes := choose_nodes(cluster, config, features=features, partition=partition, task=task, avoid=excluded):
            return nodes
        raise ConflictError(f"none of the nodes '{parameters.nodes[:80]}' has the requested features and partition")
    task_count = int(match[1])
    nodes = choose_nodes(
        cluster, config, features=features, partition=partition, task=task, tasks=task_count,
        avoid=_find_unavailable_nodes(context, *interval), last_resort=_find_busy_nodes(context, *interval),
    )  # fmt: skip
    placed_count = sum(_count_tasks(amounts, task) for _, amounts in nodes)
    if not nodes or placed_count < task_count:
        raise ConflictError(
            f"only {placed_count} of {task_count} tasks fit on nodes that are up and not otherwise reserved"
        )
    return nodes


def _count_tasks(amounts: Amounts, task: Amounts) -> int:
    return amounts[0][1] // task[0][1] if task else 1


@register_command("setres", Role.OPERATOR)
async def setres(context: CommandContext, parameters: SetresParameters) -> Json:
    """Create an admin reservation."""
    now, access = int(context.scheduler.get_time()), tuple(_parse_access_rules(parameters))
    prefix = parameters.name or next((re.sub(r"[^\w.+-]", "_", rule.name) for rule in access), "SYSTEM")

    def build_reservation(query: QueryContext) -> tuple[Reservation, Json]:
        cache, interval, task = query.cache, _parse_interval(parameters, query, now), _parse_task(parameters.task)
        nodes, by_name = _select_nodes(parameters, query, interval, task), _has_byname_flag(parameters.flags)
        reservation = Reservation(prefix, (interval,), nodes, access, by_name=by_name, created_by=context.caller.user)
        task_counts = {name: _count_tasks(amounts, task) for name, amounts in nodes}
        overlapping_ids = [
            shorten_job_id(job.id)
            for job in cache.snapshot.active.items
            if job.start_time + job.walltime > interval[0]
            and any(job_task.node in task_counts for job_task in job.allocation)
            and not get_admission(reservation, cache.get_policy(job.credentials).credentials, None, 0)
        ]
        return reservation, {
            "start": interval[0],
            "end": serialize_time(interval[1]),
            "nodes": task_counts,
            "cores": sum(count_reserved_cores(cache.snapshot.cluster, name, amounts) for name, amounts in nodes),
            "overlapping": overlapping_ids,
        }

    reservation, details = await context.run_query(build_reservation)

    def compute_changes(state: SchedulerState) -> list[StateChange]:
        name = next(name for number in count() if (name := f"{prefix}.{number}") not in state.reservations)
        return [RESERVATIONS.set_entry(name, reservation._replace(name=name))]

    (change,) = await context.update_state(compute_changes)
    return {"reservation": change.key, **details}


@register_command("releaseres", Role.OPERATOR)
async def releaseres(context: CommandContext, parameters: ReleaseresParameters) -> Json:
    """Remove admin reservations. If any name is invalid, none is removed."""

    def resolve_name(name: str, state: SchedulerState) -> str:
        if name in state.reservations:
            return name
        matching_ids = [key for key, reservation in state.reservations.items() if matches_name(reservation, name)]
        if len(matching_ids) == 1:
            return matching_ids[0]
        if matching_ids:
            raise ConflictError(f"'{name}' could be {' or '.join(matching_ids)}: give the whole id")
        if strip_id_numbers(name) in context.scheduler.config.reservations:
            raise ConflictError(f"'{name}' is a standing reservation: remove it from the configuration")
        raise NotFoundError(f"cannot locate a reservation '{name}' that setres made")

    def compute_changes(state: SchedulerState) -> list[StateChange]:
        keys = dict.fromkeys(resolve_name(name, state) for name in parameters.names)
        return [RESERVATIONS.delete_entry(key) for key in keys]

    return {"reservations": [change.key for change in await context.update_state(compute_changes)]}
