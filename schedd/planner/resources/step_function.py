"""The free amounts of every node over time, as arrays, so that one query covers all nodes.

A step is an interval in which one node's free amounts are constant. The steps of all nodes share one set of arrays,
sorted by node and then by time. For example, with one resource and now = 100: node 0 has 2 cores free, and 8 once a
job ends at 160; node 1 has 8, of which 6 are reserved from 130 to 190.

    node        0    0        1    1    1
    start_time  100  160      100  130  190
    end_time    160  FOREVER  130  190  FOREVER
    free        2    8        8    2    8          one such row for each resource

`free` is the cumulative sum of the sorted events of `schedd.planner.resources.events`. Two views derive from it:

- The drops are the steps in which an amount falls, here node 1 at 130. The minimum over an interval is that of the
  step in which the interval begins and of the drops within it, so a query need not read the other steps.
- The start intervals of a job are the times at which its tasks could start on each node. They give the search for an
  earliest start a cheap upper bound.
"""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedd.model.columnar.table import Ints, Mask
from schedd.model.units import FOREVER, MAX_START_TIME
from schedd.planner.resources.events import TIME_BITS, TIME_MASK, Events

_MAX_KEY = np.int64(1 << 62)


class StepFunction:
    """Valid for intervals that begin by `horizon`: later releases may be missing, but no claim is."""

    def __init__(self, free: Ints, now: int, events: Events, horizon: int) -> None:
        """`free` has the amounts at `now`, by resource and node. `events` must be sorted."""
        (keys, deltas), self._now, self.horizon = events, now, horizon
        last_events = _find_run_ends(keys).nonzero()[0]  # Events with equal keys form one step.
        self._keys: Ints = keys[last_events]
        self.node: Ints = self._keys >> TIME_BITS
        self.start_time: Ints = self._keys & TIME_MASK
        self._first_steps = (self.start_time == now).nonzero()[0]
        """By node, the index of its first step. The index before it is another node's last step."""
        self.end_time = np.empty_like(self.start_time)
        self.end_time[:-1] = self.start_time[1:]
        self.end_time[self._first_steps - 1] = FOREVER
        # The sum runs across nodes, so each node's steps are then shifted to begin at its amounts in `free`.
        self.free: Ints = deltas.cumsum(axis=1).take(last_events, axis=1)
        self.free += (free - self.free.take(self._first_steps, axis=1)).take(self.node, axis=1)

    def get_min_free(self, start_time: int, end_time: int) -> Ints:
        """Return, by resource and node, the amounts that are free throughout `start_time` to `end_time`."""
        start_time, drops = max(start_time, self._now), self.drops
        keys = (np.arange(len(self._first_steps)) << TIME_BITS) + start_time
        min_free = self.free.take(self._keys.searchsorted(keys, "right") - 1, axis=1)
        drops.apply_drops(min_free, bisect_right(drops.times, start_time), bisect_left(drops.times, end_time))
        return min_free

    @cached_property
    def drops(self) -> AvailabilityDrops:
        is_before_drop: Mask = np.logical_or.reduce(self.free[:, 1:] < self.free[:, :-1])
        is_before_drop[self._first_steps[1:] - 1] = False
        steps = is_before_drop.nonzero()[0] + 1
        steps = steps[self.start_time[steps].argsort()]
        nodes = self.node[steps]
        flat_indexes = nodes[:, None] + np.arange(len(self.free)) * len(self._first_steps)
        return AvailabilityDrops(self.start_time[steps].tolist(), set(nodes.tolist()), flat_indexes, self.free.T[steps])

    @cached_property
    def change_times(self) -> Ints:
        """The distinct start times of the steps up to `horizon`, ascending."""
        times: Ints = np.sort(self.start_time)
        times = times[_find_run_ends(times)]  # Several times faster than `np.unique`.
        return times[: times.searchsorted(min(self.horizon, MAX_START_TIME), "right")]

    def find_start_intervals(self, task_counts: Ints, duration: int) -> StartIntervals:
        """Return when tasks that run for `duration` seconds can start, if `task_counts` of them fit in each step."""
        # A task must end before the next step in which none fits. If that step is a later node's, the node bits of
        # its key make it a time far beyond any end.
        next_full_keys = np.minimum.accumulate(np.where(task_counts, _MAX_KEY, self._keys)[::-1])[::-1]
        steps = (task_counts > 0).nonzero()[0]
        latest_start_times = next_full_keys[steps] - (self.node[steps] << TIME_BITS) - duration
        end_times = np.minimum(self.end_time[steps], latest_start_times + 1)
        return StartIntervals(self.start_time[steps], end_times, task_counts[steps])


class StartIntervals(NamedTuple):
    """In each interval, up to `task_count` tasks can start on one node. An interval may be empty."""

    start_time: Ints
    end_time: Ints
    task_count: Ints

    def count_startable_tasks(self, times: Ints) -> Ints:
        """Return an upper bound for each of the ascending `times`. It is exact if no node takes several tasks."""
        intervals = (self.start_time <= times[-1]).nonzero()[0]
        first = times.searchsorted(self.start_time[intervals])
        stop = np.maximum(times.searchsorted(self.end_time[intervals]), first)
        # Each interval adds its tasks at index `first` of `times`, and removes them at index `stop`.
        length, counts = len(times) + 1, self.task_count[intervals]
        return (np.bincount(first, counts, length) - np.bincount(stop, counts, length)).cumsum()[:-1]


class AvailabilityDrops(NamedTuple):
    """The steps in which a free amount falls, in order of time."""

    times: list[int]
    nodes: set[int]
    flat_indexes: Ints
    """By drop and resource, the index of the drop's node in a flattened matrix of resources by nodes."""
    free: Ints
    """By drop and resource, the amount that is free in the step."""

    def apply_drops(self, free: Ints, first: int, stop: int) -> None:
        """Lower the matrix `free`, in place, to the amounts of the drops with indexes `first` up to `stop`."""
        if first < stop:
            np.minimum.at(free.ravel(), self.flat_indexes[first:stop].ravel(), self.free[first:stop].ravel())


def _find_run_ends(sorted_values: Ints) -> Mask:
    """Return the mask of the last element of each run of equal `sorted_values`."""
    is_last = np.ones(len(sorted_values), np.bool_)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_last[:-1])
    return is_last
