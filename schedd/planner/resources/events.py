"""The future changes of an availability profile, sorted only as far ahead as queries need.

An event says that the free amounts of one node change at one time. A set of events is a pair of arrays:

    keys    (event,)            node index << TIME_BITS | time, so that one sort orders by node and then by time
    deltas  (resource, event)   positive where resources are released, negative where they are claimed

Most queries concern the next hour, while most jobs end days later. So the events are split at a horizon: the near
ones, up to the horizon, are kept sorted, and the far ones are not. A query beyond the horizon moves it far enough to
pass a batch of further events, and each batch is larger than the last.
"""

import copy
from collections.abc import Callable, Iterable

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.units import FOREVER

TIME_BITS = 42
TIME_MASK = (1 << TIME_BITS) - 1
_FIRST_BATCH_SIZE = 300
_BATCH_GROWTH_FACTOR = 4

type Events = tuple[Ints, Ints]
"""The keys and the deltas."""
type _BufferedChange = tuple[Ints, Ints, int]
"""The arguments of one call of `add_change`."""


def create_events(nodes: Ints, times: Ints | int, deltas: Ints) -> Events:
    """Return one event for each of `nodes`, with the matching element of `times` and column of `deltas`."""
    return (nodes << TIME_BITS) + times, deltas


def merge_events(event_sets: list[Events]) -> Events:
    """Return the events of all `event_sets`, sorted by key."""
    events = _concatenate_events(event_sets)
    # The sets are mostly long sorted runs, which a stable sort merges in linear time.
    return _select_events(events, events[0].argsort(kind="stable"))


def _concatenate_events(event_sets: list[Events]) -> Events:
    keys, deltas = zip(*event_sets, strict=True)
    return event_sets[0] if len(event_sets) == 1 else (np.concatenate(keys), np.concatenate(deltas, axis=1))


def _select_events(events: Events, indexes: Ints) -> Events:
    keys, deltas = events
    return keys[indexes], deltas.take(indexes, axis=1)


def _convert_changes(changes: list[_BufferedChange]) -> list[Events]:
    """Return `changes` as a list of one event set, or as an empty list if there are none."""
    if not changes:
        return []
    nodes, deltas, times = zip(*changes, strict=True)
    event_times = np.array(times).repeat(list(map(len, nodes)))
    return [create_events(np.concatenate(nodes), event_times, np.concatenate(deltas, axis=1))]


class ProfileEvents:
    def __init__(self, shape: tuple[int, ...], now: int, get_releases: Callable[[], Iterable[Events]]) -> None:
        """`shape` is (resource count, node count). The first query calls `get_releases` for the initial events."""
        self.horizon = now - 1
        self._shape, self._now, self._get_releases = shape, now, get_releases
        self._near_events: list[Events] = []
        """Empty before the first query, and then one sorted set."""
        self._far_events: list[Events] = []
        self._near_changes: list[_BufferedChange] = []
        self._far_changes: list[_BufferedChange] = []
        self._batch_size = _FIRST_BATCH_SIZE

    def add_change(self, nodes: Ints, deltas: Ints, time: int) -> None:
        """Record that `nodes` gain `deltas` at `time`. The change is only buffered until a query needs it."""
        (self._near_changes if time <= self.horizon else self._far_changes).append((nodes, deltas, time))

    def copy(self) -> ProfileEvents:
        self.get_events(self._now)
        result = copy.copy(self)
        result._near_changes, result._far_changes = [], self._far_changes.copy()
        return result

    def get_events(self, min_horizon: int) -> Events:
        """Return the sorted events up to `horizon`, which is first moved to `min_horizon` or later.

        They include an event with zero deltas for each node at `now`, so that every node has a first step.
        """
        new_events = _convert_changes(self._near_changes)
        if not self._near_events:
            new_events.append(create_events(np.arange(self._shape[1]), self._now, np.zeros(self._shape, np.int64)))
            self._far_events = list(self._get_releases())
        if min_horizon > self.horizon:
            new_events += self._advance_horizon(min_horizon)
        if new_events:
            self._near_events, self._near_changes = [merge_events(self._near_events + new_events)], []
        return self._near_events[0]

    def _advance_horizon(self, min_horizon: int) -> list[Events]:
        """Move `horizon` to `min_horizon` or later, and return the far events that become near."""
        far_events = self._far_events + _convert_changes(self._far_changes)
        self.horizon, self._far_events, self._far_changes = FOREVER, [], []
        if min_horizon >= FOREVER or sum(len(keys) for keys, _ in far_events) < 2 * self._batch_size:
            return far_events
        events = _concatenate_events(far_events)
        times = events[0] & TIME_MASK
        self.horizon = max(min_horizon, np.partition(times, self._batch_size).item(self._batch_size))
        self._batch_size *= _BATCH_GROWTH_FACTOR
        is_near = times <= self.horizon
        self._far_events = [_select_events(events, (~is_near).nonzero()[0])]
        return [_select_events(events, is_near.nonzero()[0])]
