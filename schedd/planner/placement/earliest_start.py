"""Searches for the earliest time at which a request fits in an availability profile.

A request can begin to fit only when some node's free amounts change, but there are thousands of such times and a
placement is expensive. So the search has two stages:

1. A vectorised upper bound selects the candidate times. For each chunk, `StartIntervals` counts the tasks that could
   start at each time. A time is a candidate if, within some placement set, every chunk has enough. The bound ignores
   node filters and competition between chunks, so it may accept a time wrongly, but it never rejects one wrongly.
   Candidates are computed for a growing prefix of the times, because most jobs fit soon.
2. The caller's placement decides. It is tried at each of the first candidates, and usually the very first succeeds.
   After that the stride doubles with each failure, and a success is followed by bisection back to the last failure.
   That bounds the cost, although it can miss a short gap between two failures.
"""

from collections.abc import Callable, Iterator

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.table import Ints, Mask
from schedd.model.units import FOREVER, MAX_START_TIME
from schedd.planner.placement.allocator import ChunkAssignment, NodeAllocator
from schedd.planner.placement.request import CompiledChunk
from schedd.planner.resources.step_function import StartIntervals, StepFunction

_LINEAR_ATTEMPT_COUNT = 16
_MAX_BOUNDED_CHUNK_COUNT = 8
_FIRST_PREFIX_LENGTH = 200
_PREFIX_GROWTH_FACTOR = 6


def find_earliest_start(
    get_step_function: Callable[[int], StepFunction],
    allocator: NodeAllocator,
    mask: Mask | None,
    duration: int,
    assign_chunks_at: Callable[[int], list[ChunkAssignment] | None],
) -> tuple[int, list[ChunkAssignment]] | None:
    """Return the first time at which `assign_chunks_at` succeeds, and its result; None if it never does.

    `allocator`'s job runs for `duration` seconds on the nodes in `mask`. `get_step_function` takes a minimum horizon.
    """
    prefixes = _iterate_candidate_prefixes(get_step_function, allocator, mask, duration)
    times, failed_index, stride = next(prefixes), -1, 1
    while True:
        while failed_index + stride >= len(times) and (longer_prefix := next(prefixes, None)) is not None:
            times = longer_prefix
        if failed_index >= len(times) - 1:
            return None
        index = min(failed_index + stride, len(times) - 1)
        if (assignments := assign_chunks_at(times.item(index))) is not None:
            break
        failed_index = index
        if index >= _LINEAR_ATTEMPT_COUNT:
            stride *= 2
    while index - failed_index > 1:
        middle_index = (failed_index + index) // 2
        if (earlier_assignments := assign_chunks_at(times.item(middle_index))) is None:
            failed_index = middle_index
        else:
            index, assignments = middle_index, earlier_assignments
    return times.item(index), assignments


def _iterate_candidate_prefixes(
    get_step_function: Callable[[int], StepFunction], allocator: NodeAllocator, mask: Mask | None, duration: int
) -> Iterator[Ints]:
    """Yield prefixes of the ascending list of candidate times. The last is the whole list."""
    horizon = 0
    while horizon < MAX_START_TIME:
        steps = get_step_function(horizon + 1)
        horizon = steps.horizon
        yield from _iterate_prefixes_to_horizon(steps, allocator, mask, duration)


def _iterate_prefixes_to_horizon(
    steps: StepFunction, allocator: NodeAllocator, mask: Mask | None, duration: int
) -> Iterator[Ints]:
    free, open_steps = allocator.restrict_resources(steps.free, mask, steps.node)

    def build_bound(chunk: CompiledChunk, placement_set: Mask | None) -> tuple[StartIntervals, int]:
        """Return the start intervals of the tasks of `chunk` within `placement_set`, and how many must start."""
        step_mask = open_steps
        for node_mask in (placement_set, chunk.node_mask):
            if node_mask is not None:
                step_mask = step_mask & node_mask[steps.node]
        if allocator.units_are_hosts:
            # A task may span vnodes, so only single cores can be counted by node.
            core_count = chunk.count * dict(chunk.amounts).get(CORES_INDEX, 0)
            chunk = CompiledChunk(core_count, ((CORES_INDEX, 1),), None, loose=True)
        return steps.find_start_intervals(allocator.count_tasks(free, step_mask, chunk), duration), chunk.count

    chunks = allocator.request.chunks[:_MAX_BOUNDED_CHUNK_COUNT]
    bounds_by_set = [[build_bound(chunk, nodes) for chunk in chunks] for nodes in allocator.request.placement_sets]
    if len(bounds_by_set) == len(chunks) == 1:
        (start_times, end_times, _), task_count = bounds_by_set[0][0]
        if task_count == 1:  # The first candidate is then the start of the first interval that is not empty.
            first_time = start_times.min(where=start_times < end_times, initial=FOREVER)
            if first_time <= min(steps.horizon, MAX_START_TIME):
                yield np.array([first_time])
    length, all_times = _FIRST_PREFIX_LENGTH, steps.change_times
    times = all_times[:0]
    while len(times) < len(all_times):
        times = all_times[:length] if 2 * length < len(all_times) else all_times
        is_candidate = np.zeros(len(times), np.bool_)
        for bounds in bounds_by_set:
            has_enough = np.ones(len(times), np.bool_)
            for intervals, task_count in bounds:
                has_enough &= intervals.count_startable_tasks(times) >= task_count
            is_candidate |= has_enough
        yield times[is_candidate]
        length *= _PREFIX_GROWTH_FACTOR
