"""The showres query."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from schedd.control.errors import NotFoundError
from schedd.control.queries.rows import serialize_time
from schedd.control.queries.visibility import find_visible_reservations
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.model.cluster import Cluster
from schedd.model.jobs import Job, JobState, shorten_job_id
from schedd.model.requests import CORES, Allocation, Amounts, get_amount, sum_by_node
from schedd.model.reservations import Reservation
from schedd.policy.reservations import matches_name


class ShowresParameters(Parameters):
    name: Name | None = None
    nodes: bool = False
    spans: Annotated[int, Field(ge=1, le=1000)] = 2
    """The number of occurrences to list of each standing reservation."""


def count_reserved_cores(cluster: Cluster, node_name: str, amounts: Amounts) -> int:
    """Return the cores that a reservation of `amounts` takes on `node_name`. Empty `amounts` take the whole node."""
    index = cluster.node_indexes.get(node_name)
    capacity = 0 if index is None else get_amount(cluster.nodes[index].capacity, CORES)
    return min(get_amount(amounts, CORES), capacity) if amounts else capacity


def _serialize_nodes(cache: QueryCache, cores_by_node: dict[str, int], is_one_task: bool) -> list[Json]:
    indexes = cache.snapshot.cluster.node_indexes
    return [
        {
            "node": name,
            "position": indexes.get(name, len(indexes)),
            "cores": cores,
            "tasks": 1 if is_one_task else cores,
        }
        for name, cores in cores_by_node.items()
    ]


def iterate_job_reservation_rows(cache: QueryCache, with_nodes: bool) -> Iterator[tuple[Job, Json]]:
    """Yield each running job with its showres row, then each pending job that has a job reservation."""

    def build_row(job: Job, state: str, start_time: int, allocation: Allocation) -> Json:
        cores_by_node = sum_by_node(allocation)
        row = {
            "id": shorten_job_id(job.id),
            "type": "Job",
            "state": state,
            "user": job.credentials.user,
            "start": serialize_time(start_time),
            "end": serialize_time(start_time + job.walltime),
            "node_count": len(cores_by_node),
            "cores": sum(cores_by_node.values()),
            "origin": None,
        }
        return row | {"nodes": _serialize_nodes(cache, cores_by_node, is_one_task=False)} if with_nodes else row

    for job in cache.snapshot.active.items:
        if job.state is not JobState.SUSPENDED:
            state = "Starting" if job.state is JobState.STARTING else "Running"
            yield job, build_row(job, state, job.start_time or cache.plan.now, job.allocation)
    for job, start_time, allocation, _ in cache.plan.job_reservations:
        yield job, build_row(job, "Idle", start_time, allocation)


def iterate_occurrence_rows(
    cache: QueryCache, reservation: Reservation, max_count: int, with_nodes: bool
) -> Iterator[Json]:
    """Yield a showres row for each of the next `max_count` occurrences of `reservation`."""
    cluster, now = cache.snapshot.cluster, cache.plan.now
    cores_by_node = {name: count_reserved_cores(cluster, name, amounts) for name, amounts in reservation.nodes}
    intervals = [interval for interval in reservation.intervals if interval[1] > now]
    is_standing = reservation.origin == "standing"
    name = shorten_job_id(reservation.name) if reservation.origin == "server" else reservation.name
    # Beyond the planning horizon a standing reservation is one unbounded interval, which is not a real occurrence.
    if is_standing and len(intervals) > 1 and serialize_time(intervals[-1][1]) is None:
        intervals.pop()
    for index, (start_time, end_time) in enumerate(intervals[:max_count]):
        row = {
            "id": f"{name}.{index}.0" if is_standing else name,
            "type": "User",
            "state": None,
            "user": reservation.created_by,
            "start": start_time or now,
            "end": serialize_time(end_time),
            "node_count": len(cores_by_node),
            "cores": sum(cores_by_node.values()),
            "origin": reservation.origin,
        }
        yield row | {"nodes": _serialize_nodes(cache, cores_by_node, is_one_task=True)} if with_nodes else row


@register_query("showres", Role.ANYONE)
def showres(context: QueryContext, parameters: ShowresParameters) -> Json:
    """List running jobs, job reservations, and the reservations that the caller may see."""
    cache, name = context.cache, parameters.name
    named_job = cache.find_job(name) if name else None
    job_rows = iterate_job_reservation_rows(cache, parameters.nodes)
    rows = [row for job, row in job_rows if name is None or (named_job and job.id == named_job.id)]
    for reservation in find_visible_reservations(context):
        if name is None or matches_name(reservation, name) or shorten_job_id(reservation.name) == name:
            rows += iterate_occurrence_rows(cache, reservation, parameters.spans, parameters.nodes)
    if name and not rows:
        raise NotFoundError(f"cannot locate reservation '{name}'")
    return {"reservations": rows}
