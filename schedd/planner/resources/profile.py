"""The availability profile: how much of each resource is free on each node, from now on.

It knows amounts and intervals, not jobs. Amounts are matrices with a row for each resource (`CORES_INDEX`, ...) and a
column for each node. The profile stores the matrix for now, `free`, and the later changes as `ProfileEvents`. A claim
that begins now is subtracted from `free`, a later one adds a negative event, and each ends with a positive event.

It answers two queries, and builds only what each needs:

- `get_free_until`: what can a job use that starts now? If no claim begins before the job would end, that is `free`.
  Otherwise it is `free` lowered to the drops (see `step_function`) before that end. A claim that begins now adds no
  drop, so it updates the cached drops in place, and a pass can start many jobs without sorting the events again.
- `get_step_function`: what is free in any interval? This is rebuilt at the first query after each claim.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.units import FOREVER
from schedd.planner.resources.events import Events, ProfileEvents, create_events, merge_events
from schedd.planner.resources.step_function import AvailabilityDrops, StepFunction


class ResourceClaim(NamedTuple):
    nodes: Ints
    """Distinct node indexes."""
    amounts: Ints
    """A row for each resource, and a column for each of `nodes`."""

    def negate_amounts(self) -> ResourceClaim:
        return ResourceClaim(self.nodes, -self.amounts)


class AvailabilityProfile:
    def __init__(self, free: Ints, now: int, get_releases: Callable[[], Iterable[Events]]) -> None:
        """`get_releases` returns the ends of the active jobs. It is called only if a query needs the future."""
        self.free, self.now = free, now
        self._events = ProfileEvents(free.shape, now, get_releases)
        self._min_drop_time, self._max_drop_time = FOREVER, now
        """No free amount falls before the first or after the second."""
        self._step_function: StepFunction | None = None
        self._drops: AvailabilityDrops | None = None
        self._free_by_drop_count: dict[int, Ints] = {}

    def add_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        """Subtract `claim` from what is free from `start_time` to `end_time`."""
        nodes, amounts = claim
        self._events.add_change(nodes, amounts, end_time)
        self._step_function = None
        self._free_by_drop_count.clear()
        if start_time > self.now:
            self._events.add_change(nodes, -amounts, start_time)
            self._min_drop_time = min(self._min_drop_time, start_time)
            self._max_drop_time = max(self._max_drop_time, start_time)
            self._drops = None
            return
        # Most claims are on one node, and a slice is several times faster than an index array.
        self.free[:, slice(nodes.item(0), nodes.item(0) + 1) if len(nodes) == 1 else nodes] -= amounts
        if self._drops is None or self._drops.nodes.isdisjoint(nodes.tolist()):
            return
        if drop_count := bisect_left(self._drops.times, end_time):
            claimed = np.zeros_like(self.free)
            claimed[:, nodes] = amounts
            self._drops.free[:drop_count] -= claimed.take(self._drops.flat_indexes[:drop_count])

    def remove_claim(self, claim: ResourceClaim, start_time: int, end_time: int) -> None:
        """Add `claim` to what is free from `start_time` to `end_time`, which may create a drop at `end_time`."""
        self.add_claim(claim.negate_amounts(), start_time, end_time)
        self._min_drop_time, self._max_drop_time, self._drops = self.now, max(self._max_drop_time, end_time), None

    def copy(self) -> AvailabilityProfile:
        result = AvailabilityProfile(self.free.copy(), self.now, tuple)
        result._events = self._events.copy()
        result._min_drop_time, result._max_drop_time = self._min_drop_time, self._max_drop_time
        return result

    def get_free_until(self, end_time: int) -> tuple[Ints, int]:
        """Return what is free from now to `end_time` (read-only), and the earliest end time with the same result."""
        if end_time <= self._min_drop_time:
            return self.free, self.now
        if (drops := self._drops) is None:
            drops = self.get_step_function(self.now).drops
            drops = self._drops = drops._replace(free=drops.free.copy())  # `add_claim` modifies it.
        if not (drop_count := bisect_left(drops.times, end_time)):
            return self.free, self.now
        if (free := self._free_by_drop_count.get(drop_count)) is None:
            free = self._free_by_drop_count[drop_count] = self.free.copy()
            drops.apply_drops(free, 0, drop_count)
        return free, drops.times[drop_count - 1] + 1

    def get_step_function(self, min_horizon: int = FOREVER) -> StepFunction:
        """Return a step function that is valid for the intervals which begin by `min_horizon`."""
        if self._step_function is None or self._step_function.horizon < min_horizon:
            events = self._events.get_events(max(min_horizon, self._max_drop_time))
            self._step_function = StepFunction(self.free, self.now, events, self._events.horizon)
        return self._step_function

    def build_reduced_step_function(
        self, nodes: Ints, start_times: Ints, end_times: Ints, amounts: Ints
    ) -> StepFunction:
        """Return the step function if each of `nodes` also lost `amounts` from its start time to its end time.

        `nodes` may repeat. `amounts` has a column for each of them, or one for all. The profile is not changed.
        """
        amounts = np.broadcast_to(amounts, (len(amounts), len(nodes)))
        is_later = start_times > self.now
        free = self.free.copy()
        np.subtract.at(free.T, nodes[~is_later], amounts[:, ~is_later].T)
        claims = create_events(nodes[is_later], start_times[is_later], -amounts[:, is_later])
        events = self._events.get_events(FOREVER)
        return StepFunction(
            free, self.now, merge_events([events, claims, create_events(nodes, end_times, amounts)]), FOREVER
        )
