"""Converts a snapshot to the mock server's scenario tables, as far as qsub and qmgr syntax can express it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from schedd.model.jobs import ACTIVE_STATES, Job, JobState, shorten_job_id
from schedd.model.nodes import Node, NodeState, Queue, RunLimit
from schedd.model.requests import (
    CORES,
    GPUS,
    MEMORY,
    SWAP,
    Allocation,
    Amounts,
    Arrangement,
    Chunk,
    ResourceRequest,
    Sharing,
    get_amount,
)
from schedd.model.snapshot import Snapshot
from schedd.model.units import UNLIMITED_WALLTIME, format_size

type TomlTable = dict[str, Any]

_JOB_LIMITS = {"all": "max_running", "user": "max_user_run", "group": "max_group_run"}
_OPENPBS_NAMES = {CORES: "ncpus", MEMORY: "mem", GPUS: "ngpus"}
_PLACE_SHARING = {Sharing.WHOLE_NODE: "excl", Sharing.WHOLE_HOST: "exclhost"}
_NODE_ACCESS = {Sharing.WHOLE_NODE: "singlejob", Sharing.SAME_USER: "singleuser"}


def build_mock_tables(snapshot: Snapshot, now: int, is_openpbs: bool) -> TomlTable:
    return {
        "server": _export_limits(snapshot.server.limits),
        "queues": {name: _export_queue(queue) for name, queue in snapshot.queues.items()},
        "nodes": [_export_node(node, is_openpbs) for node in snapshot.nodes],
        "jobs": _merge_identical_jobs(_export_jobs(snapshot, now, is_openpbs)),
    }


def drop_empty(**values: Any) -> TomlTable:
    return {key: value for key, value in values.items() if value}


def _export_limits(limits: Iterable[RunLimit]) -> TomlTable:
    generic_limits = (limit for limit in limits if limit.measure == "jobs" and not limit.name)
    return {_JOB_LIMITS[limit.per]: limit.max_amount for limit in generic_limits if limit.per in _JOB_LIMITS}


def _export_queue(queue: Queue) -> TomlTable:
    return {
        "started": queue.started,
        **drop_empty(Priority=queue.priority, queue_type=queue.routing and "Route"),
        **drop_empty(**{"resources_default.neednodes": ":".join(sorted(queue.features))}),
        **drop_empty(acl_hosts=",".join(sorted(queue.hosts))),
        **_export_limits(queue.limits),
    }


def _export_node(node: Node, is_openpbs: bool) -> TomlTable:
    capacity = dict(node.capacity)
    cores, memory, gpus = (capacity.pop(name, 0) for name in (CORES, MEMORY, GPUS))
    pairs = (feature.partition("=") for feature in sorted(node.features))
    values = {name: value for name, _, value in pairs if value not in ("", "True", "False")}
    capacity.pop(SWAP, None)
    state = NodeState.DOWN if node.error_message else node.state
    return {"name": node.name, "cores": cores} | drop_empty(
        memory=memory and format_size(memory),
        gpus=gpus,
        properties=tuple(sorted(feature for feature in node.features if "=" not in feature)),
        host=node.host,
        resources=is_openpbs and capacity | values,
        state=state is not NodeState.UP and state.value,
        attributes=drop_empty(queue=node.queue, Priority=node.priority),
    )


def _export_jobs(snapshot: Snapshot, now: int, is_openpbs: bool) -> Iterator[TomlTable]:
    """Yield a table per job. The mock cannot define single subjobs, so they become jobs with unused numbers."""
    jobs = sorted((*snapshot.active.items, *snapshot.pending.items), key=lambda job: job.submit_time)
    numbers = {job.id: shorten_job_id(job.id).removesuffix("[]") for job in jobs}
    unused_numbers = count(max((int(number) for number in numbers.values() if number.isdecimal()), default=0) + 1)
    exported_ids: set[str] = set()
    for job in jobs:
        number = numbers[job.id]
        yield {
            "id": int(number) if number.isdecimal() else next(unused_numbers),
            **_export_credentials(job),
            **(_export_openpbs_request(job.request) if is_openpbs else _export_torque_request(job)),
            **drop_empty(walltime=job.walltime < UNLIMITED_WALLTIME and job.walltime, at=min(job.submit_time - now, 0)),
            **(
                _export_active_fields(job, now, is_openpbs)
                if job.state in ACTIVE_STATES
                else _export_pending_fields(job, now, exported_ids)
            ),
            **({} if job.rerunnable else {"rerunnable": False}),
        }
        if number.isdecimal():
            exported_ids.add(job.id)


def _merge_identical_jobs(jobs: Iterable[TomlTable]) -> list[TomlTable]:
    merged: list[TomlTable] = []
    for job in jobs:
        previous = merged[-1] if merged else {}
        job_count = previous.get("count", 1)
        if job | {"id": job["id"] - job_count, "count": job_count} == previous | {"count": job_count}:
            previous["count"] = job_count + 1
        else:
            merged.append(job)
    return merged


def _export_credentials(job: Job) -> TomlTable:
    user, group, account, queue, *_ = job.credentials
    return drop_empty(user=user, group=group, account=account, queue=queue, priority=job.user_priority)


def _export_torque_request(job: Job) -> TomlTable:
    request = job.request
    node_chunks = [chunk for chunk in request.chunks if not chunk.loose]
    procs = sum(chunk.count for chunk in request.chunks if chunk.loose)
    table: TomlTable = drop_empty(nodes="+".join(map(_format_node_spec, node_chunks)), procs=procs)
    if request.arrangement is Arrangement.FREE:
        table = {"procs" if request.task_count > 1 else "ncpus": request.get_total(CORES)}
    cores = [get_amount(chunk.amounts, CORES) for chunk in node_chunks]
    has_remainder = request.split_by_parser and len(set(cores)) > 1 and not any(chunk.host for chunk in node_chunks)
    if has_remainder:
        # Listing the remainder of `tpn` as a part of `nodes` would make the request multi-part.
        table = {
            "nodes": _format_node_spec(node_chunks[0]._replace(count=1, amounts=((CORES, request.get_total(CORES)),)))
        }
    resources = drop_empty(
        tpn=has_remainder and cores[0],
        nmatchpolicy=request.arrangement is Arrangement.SCATTER and "exactnode",
        qos=job.credentials.qos,
        naccesspolicy=_NODE_ACCESS.get(request.sharing),
        hostlist="+".join(sorted(request.hosts)),
        excludenodes=":".join(sorted(request.excluded_hosts)),
        partition=":".join(sorted(request.partitions)),
        advres=request.reservation,
    )
    memory = request.get_total(MEMORY)
    return table | drop_empty(mem=memory and format_size(memory), resources=resources)


def _format_node_spec(chunk: Chunk) -> str:
    properties = sorted(feature for feature in chunk.features if "=" not in feature)
    return ":".join([chunk.host or str(chunk.count), _format_slots(chunk.amounts), *properties])


def _format_slots(amounts: Amounts, task_count: int = 1) -> str:
    cores, gpus = get_amount(amounts, CORES) * task_count, get_amount(amounts, GPUS) * task_count
    return f"ppn={cores}:gpus={gpus}" if gpus else f"ppn={cores}"


def _export_openpbs_request(request: ResourceRequest) -> TomlTable:
    chunks = (
        ":".join([str(chunk.count), _format_resources(chunk.amounts), *sorted(chunk.features)])
        + (f":host={chunk.host}" if chunk.host else "")
        for chunk in request.chunks
    )
    arrangement = Arrangement.SCATTER if request.arrangement is Arrangement.NODES else request.arrangement
    group = request.group_by and f"group={request.group_by}"
    place_terms = arrangement.value, _PLACE_SHARING.get(request.sharing), group
    return {"select": "+".join(chunks), "place": ":".join(filter(None, place_terms))}


def _format_resources(amounts: Amounts) -> str:
    values: Mapping[str, int] = {CORES: 0} | dict(amounts)
    return ":".join(
        f"{_OPENPBS_NAMES.get(name, name)}={format_size(amount) if name == MEMORY else amount}"
        for name, amount in values.items()
        if name != SWAP
    )


def _format_allocation(allocation: Allocation, is_openpbs: bool) -> str:
    if is_openpbs:
        return "+".join(
            f"({task.node}:{_format_resources(task.amounts)})" for task in allocation for _ in range(task.count)
        )
    return "+".join(f"{task.node}:{_format_slots(task.amounts, task.count)}" for task in allocation)


def _export_active_fields(job: Job, now: int, is_openpbs: bool) -> TomlTable:
    return {
        "hosts": _format_allocation(job.allocation, is_openpbs),
        **drop_empty(
            started=job.start_time and min(job.start_time - now, 0), suspended=job.state is JobState.SUSPENDED
        ),
    }


def _export_pending_fields(job: Job, now: int, exported_ids: set[str]) -> TomlTable:
    parent_ids = [parent_id for clause in job.dependency.split(",") for parent_id in clause.split(":")[1:]]
    has_dependency = bool(parent_ids) and job.dependency.startswith("after") and exported_ids.issuperset(parent_ids)
    is_held = job.state is JobState.HELD or job.error_message
    letters = "".join(letter for letter in job.holds if letter in ("uo" if has_dependency else "uos"))
    array = ""
    if job.subjobs:
        array = ",".join(f"{start}-{stop - 1}:{step}" for start, stop, step in job.subjobs.ranges)
        array += f"%{job.subjobs.max_running}" if job.subjobs.max_running else ""
    return drop_empty(
        hold=letters or (is_held and not has_dependency and "s"),
        depend=has_dependency and job.dependency,
        not_before=max(job.not_before - now, 0),
        array=array,
    )
