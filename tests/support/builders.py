"""Builders of planner inputs, and accessors for plans. Times are in seconds relative to `NOW`."""

from schedd.config.settings import Config
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.nodes import Node, Queue, Server
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, TaskAllocation, make_amounts, sum_by_node
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.planner import create_plan
from schedd.planner.validation.plan_validator import validate_plan

NOW = 1_800_000_000
HOUR = 3600
GB = 1 << 30


def make_node(name, cores=4, features=(), memory=0, gpus=0, **fields):
    return Node(name, make_amounts(cores=cores, memory=memory, gpus=gpus), frozenset(features), **fields)


def make_nodes(count, cores=4, **fields):
    return [make_node(f"n{index + 1}", cores, **fields) for index in range(count)]


def make_chunk(count=1, cores=1, features=(), host=None, **resources):
    return Chunk(count, make_amounts(cores=cores, **resources), frozenset(features), host)


def make_job(
    job_id, cores=1, node_count=1, walltime=HOUR, wait_seconds=0, user="alice", request=None, memory=0, gpus=0, **fields
):
    """Return a queued job that requests `nodes=node_count:ppn=cores`, unless `request` is passed."""
    credentials = {name: fields.pop(name) for name in ("group", "account", "queue", "qos", "project") if name in fields}
    request = request or ResourceRequest((make_chunk(node_count, cores, memory=memory, gpus=gpus),), Arrangement.NODES)
    return Job(
        str(job_id),
        JobCredentials(user, **credentials),
        request,
        walltime=walltime or UNLIMITED_WALLTIME,
        submit_time=NOW - wait_seconds,
        **fields,
    )


def make_running_job(
    job_id,
    hosts,
    cores=4,
    remaining_seconds=HOUR,
    elapsed_seconds=HOUR,
    memory=0,
    gpus=0,
    state=JobState.RUNNING,
    **fields,
):
    """Return a job with `cores` on each of the space-separated `hosts`. `remaining_seconds=None` is unlimited."""
    node_names = hosts.split()
    walltime = remaining_seconds and elapsed_seconds + remaining_seconds
    job = make_job(job_id, cores, len(node_names), walltime, elapsed_seconds, memory=memory, gpus=gpus, **fields)
    allocation = tuple(TaskAllocation(name, job.request.chunks[0].amounts) for name in node_names)
    return job._replace(state=state, allocation=allocation, start_time=NOW - elapsed_seconds)


def make_snapshot(nodes, jobs, queues=(), server=None, **updates):
    queues_by_name = {job.credentials.queue: Queue(job.credentials.queue) for job in jobs}
    queues_by_name |= {queue.name: queue for queue in queues}
    return Snapshot.create_empty().apply_updates(
        nodes=nodes, jobs=jobs, queues=queues_by_name.values(), server=server or Server(), **updates
    )


def make_config(**settings):
    return Config.model_validate({"policy": "easy", "timezone": "UTC", **settings})


def create_validated_plan(snapshot, config, state=None, now=NOW):
    """Return a plan, after asserting that it is valid and that every pending job is started or has a reason."""
    state = state or SchedulerState()
    plan = create_plan(snapshot, config, state, now)
    assert validate_plan(plan, config, state)[1] == []
    decided_ids = {job.id for job, _ in plan.iterate_pending_jobs()}
    decided_ids |= {job_id for start in plan.starts for job_id in (start.job.id, start.job.array_id)}
    assert decided_ids >= {job.id for job in plan.snapshot.pending.items}
    return plan


def plan_jobs(nodes, jobs, /, state=None, now=NOW, snapshot_options=None, **settings):
    """Plan `jobs` on `nodes`. `snapshot_options` go to `make_snapshot`, and `settings` to `make_config`."""
    return create_validated_plan(
        make_snapshot(nodes, jobs, **(snapshot_options or {})), make_config(**settings), state, now
    )


def get_started_jobs(plan):
    """Return the cores by node of each job that `plan` starts, in start order."""
    return {start.job.id: sum_by_node(start.allocation) for start in plan.starts}


def get_job_reservation_times(plan):
    return {reservation.job.id: reservation.start_time - NOW for reservation in plan.job_reservations}
