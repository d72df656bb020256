"""The ways in which a job's request can be reduced."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from schedd.model.jobs import Job
from schedd.model.requests import SIZE_RESOURCES, Chunk, get_amount, make_amounts
from schedd.model.units import MEBIBYTE

MIN_WALLTIME = 60
MAX_WALLTIME = 366 * 86400
_MAX_CHUNK_COUNT = 16
"""A request with more chunks, such as a long host list, is too expensive to try in many variants."""


class RequestParameter(NamedTuple):
    """One amount of a request that can be reduced."""

    values: range
    """Ascending; `values.stop` is the requested amount."""
    create_variant: Callable[[int], Job]
    round_value: Callable[[int], int] = int


def find_largest_variant(parameter: RequestParameter, predicate: Callable[[Job], bool]) -> Job | None:
    """Return the job with the largest value of `parameter` that satisfies `predicate`, if that is a reduction."""
    values, create_variant, round_value = parameter
    if not values or not predicate(create_variant(values[0])) or predicate(create_variant(values.stop)):
        return None
    index = bisect_left(values, True, 1, key=lambda value: not predicate(create_variant(value)))
    return create_variant(round_value(values[index - 1]))


def round_walltime(seconds: int) -> int:
    """Round `seconds` down to a minute, or from half an hour on to five minutes."""
    return seconds // 300 * 300 if seconds >= 1800 else seconds // 60 * 60


def get_walltime_parameter(job: Job) -> RequestParameter:
    values = range(MIN_WALLTIME, min(job.walltime, MAX_WALLTIME), 60)
    return RequestParameter(values, lambda seconds: job if seconds == values.stop else job._replace(walltime=seconds))


def list_size_parameters(job: Job) -> Iterator[RequestParameter]:
    """Yield a parameter for each resource of a task of `job`, and one for its task count."""
    chunks = job.request.chunks
    if len(chunks) > _MAX_CHUNK_COUNT:
        return
    for name in sorted({name for chunk in chunks for name, _ in chunk.amounts}, reverse=True):
        requested, create_variant = (
            max(get_amount(chunk.amounts, name) for chunk in chunks),
            partial(_cap_resource, job, name),
        )
        if name in SIZE_RESOURCES:
            yield RequestParameter(range(64 * MEBIBYTE, requested, 64 * MEBIBYTE), create_variant, _round_size)
        else:
            yield RequestParameter(range(1, requested), create_variant)
    if len(chunks) == 1:
        yield RequestParameter(
            range(1, chunks[0].count), lambda count: _map_chunks(job, lambda chunk: chunk._replace(count=count))
        )


def remove_node_constraints(job: Job) -> Job:
    """Return `job` without the properties and hosts that it requests."""
    job = _map_chunks(job, lambda chunk: chunk._replace(features=frozenset(), host=None))
    return job._replace(request=job.request._replace(hosts=frozenset()))


def _round_size(size: int) -> int:
    step = 256 * MEBIBYTE
    return size // step * step if size >= 8 * step else size


def _cap_resource(job: Job, name: str, max_amount: int) -> Job:
    def cap_chunk(chunk: Chunk) -> Chunk:
        amount = min(get_amount(chunk.amounts, name), max_amount)
        return chunk._replace(amounts=make_amounts(**dict(chunk.amounts) | {name: amount}))

    return _map_chunks(job, cap_chunk)


def _map_chunks(job: Job, change_chunk: Callable[[Chunk], Chunk]) -> Job:
    return job._replace(request=job.request._replace(chunks=tuple(map(change_chunk, job.request.chunks))))
