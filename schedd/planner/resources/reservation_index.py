"""Admin, standing and server reservations by node: which nodes are closed to which jobs, and when.

A reservation is identified by its index in `ReservationIndex.reservations`. Only the nodes that it takes exclusively
are closed; `schedd.planner.filters.partial_reservations` handles those of which it takes a part.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.table import Ints, Mask
from schedd.model.requests import CORES, get_amount
from schedd.model.reservations import CredentialType, Interval, Reservation
from schedd.model.units import FOREVER
from schedd.planner.resources.node_table import NodeTable
from schedd.policy.effective import EffectivePolicy
from schedd.policy.reservations import get_admission, matches_name, matches_rule, merge_intervals

NO_RESERVATION = -1
"""The reservation index of an interval that is closed to a job because none of its required reservations is active."""


class ReservedIntervals(NamedTuple):
    """Intervals in which a node is closed, as parallel arrays."""

    node: Ints
    start_time: Ints
    end_time: Ints
    reservation: Ints


class ReservedNodes(NamedTuple):
    """The nodes of one reservation."""

    exclusive: Ints
    partial: dict[int, list[int]]
    """By node of which it takes only a part, the reserved amount of each resource."""

    @property
    def nodes(self) -> list[int]:
        return [*self.exclusive.tolist(), *self.partial]


class ReservationAccess:
    """Which reservations admit a job, and which it must run in."""

    def __init__(
        self,
        reservation_index: ReservationIndex,
        credentials: Mapping[CredentialType, str],
        requested_name: str | None,
        cores: int,
        walltime: int,
    ) -> None:
        """`requested_name` is the reservation that the job requires: "" for any, and None if it requires none."""
        self._index, self._requested_name = reservation_index, requested_name
        reservations = reservation_index.reservations
        self.allowed_overlap_seconds = np.zeros(len(reservations), np.int64)
        """By reservation, how much of each interval the job may use; FOREVER if it is fully admitted."""
        self.affinities: dict[int, int] = {}
        """By reservation that fully admits the job."""
        self.required_reservations: list[int] | None = None if requested_name is None else []
        """The job must run in one of these; None if it may also run outside reservations."""
        for index in reservation_index.find_admitting_indexes(credentials):
            reservation = reservations[index]
            if (admission := get_admission(reservation, credentials, requested_name, cores)) is None:
                continue
            confines = reservation.confines and any(matches_rule(rule, credentials) for rule in reservation.access)
            if confines and self.required_reservations is None:
                self.required_reservations = []
            max_overlap = FOREVER if admission.max_overlap_seconds is None else admission.max_overlap_seconds
            if walltime > max_overlap:
                self.allowed_overlap_seconds[index] = max_overlap
                continue
            self.allowed_overlap_seconds[index], self.affinities[index] = FOREVER, admission.affinity
            is_required = confines if requested_name is None else matches_name(reservation, requested_name)
            if is_required and self.required_reservations is not None:
                self.required_reservations.append(index)
        required, overlaps = self.required_reservations or (), self.allowed_overlap_seconds
        self.denied_partial = tuple(index for index in reservation_index.partial_indexes if overlaps[index] < FOREVER)
        self.required_partial = [index for index in required if reservation_index.reserved_nodes[index].partial]
        self.required_server = [index for index in required if reservations[index].origin == "server"]
        self._cached_closings: tuple[int, int, Ints, Ints] | None = None
        """The interval of `now` for which `_find_first_closings` has this result, and the result."""

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for objects that behave alike."""
        required = None if self.required_reservations is None else tuple(self.required_reservations)
        return self._requested_name, self.allowed_overlap_seconds.tobytes(), tuple(self.affinities.items()), required

    def list_closed_intervals(self, min_time: int) -> ReservedIntervals:
        """Return the intervals that end after `min_time`, each shortened at both ends by the allowed overlap.

        The job may not both start before an interval's `end_time` and end after its `start_time`.
        """
        nodes, start_times, end_times, indexes = self._index.intervals
        overlaps = self.allowed_overlap_seconds[indexes]
        rows = ((end_times - overlaps > min_time) & (end_times - start_times > overlaps)).nonzero()[0]
        overlaps = overlaps[rows]
        closed = ReservedIntervals(nodes[rows], start_times[rows] + overlaps, end_times[rows] - overlaps, indexes[rows])
        if self.required_reservations is None:
            return closed
        gaps = self._required_reservation_gaps
        return ReservedIntervals(*np.concatenate((closed, gaps[:, gaps[2] > min_time]), axis=1))

    @cached_property
    def _required_reservation_gaps(self) -> Ints:
        """The fields of `ReservedIntervals`, for the times at which no required reservation covers a node."""
        intervals_by_node: defaultdict[int, list[Interval]] = defaultdict(list)
        for index in self.required_reservations or ():
            for node in self._index.reserved_nodes[index].nodes:
                intervals_by_node[node] += self._index.reservations[index].intervals
        rows = []
        for node in range(self._index.node_count):
            intervals = merge_intervals(intervals_by_node.get(node, ()))
            edges = [0, *(edge for interval in intervals for edge in interval), FOREVER]
            gaps = zip(edges[::2], edges[1::2], strict=True)
            rows += [(node, start, end, NO_RESERVATION) for start, end in gaps if start < end]
        return np.array(rows, np.int64).reshape(-1, 4).T

    def get_closing_times(self, now: int) -> Ints:
        """Return, by node, the time by which the job must end if it starts at `now`."""
        return self._find_first_closings(now)[0]

    def get_closing_reservations(self, now: int) -> Ints:
        """Return, by node, the index of the reservation that determines `get_closing_times(now)`."""
        return self._find_first_closings(now)[1]

    def _find_first_closings(self, now: int) -> tuple[Ints, Ints]:
        cached = self._cached_closings
        if cached is None or not cached[0] <= now < cached[1]:
            closed = self.list_closed_intervals(now)
            times, indexes = np.full(self._index.node_count, FOREVER), np.full(self._index.node_count, NO_RESERVATION)
            np.minimum.at(times, closed.node, closed.start_time)
            is_first = closed.start_time == times[closed.node]
            np.maximum.at(indexes, closed.node[is_first], closed.reservation[is_first])
            cached = self._cached_closings = now, int(closed.end_time.min(initial=FOREVER)), times, indexes
        return cached[2:]

    def get_open_nodes(self, start_time: int, end_time: int) -> Mask:
        """Return the nodes on which reservations let the job run from `start_time` to `end_time`."""
        closed, mask = self.list_closed_intervals(start_time), np.ones(self._index.node_count, np.bool_)
        mask[closed.node[closed.start_time < end_time]] = False
        return mask

    def limit_end_time(self, start_time: int, end_time: int) -> int:
        """Return `end_time`, or the earlier end of the job's server reservation, at which the server ends the job."""
        intervals = (entry for index in self.required_server for entry in self._index.reservations[index].intervals)
        return min([end_time, *(end for start, end in intervals if start <= start_time < end)])

    def get_affinity(self, start_time: int, end_time: int) -> Ints | None:
        """Return the job's affinity for each node from `start_time` to `end_time`; None if it has none."""
        affinity = None
        for index, value in self.affinities.items():
            intervals = self._index.reservations[index].intervals
            if value and any(start < end_time and start_time < end for start, end in intervals):
                affinity = np.zeros(self._index.node_count, np.int64) if affinity is None else affinity
                affinity[self._index.reserved_nodes[index].nodes] = value
        return affinity


class ReservationIndex:
    def __init__(self, node_table: NodeTable, reservations: tuple[Reservation, ...]) -> None:
        self.reservations, self.node_count = reservations, node_table.node_count
        self.reserved_nodes = [_resolve_nodes(node_table, reservation) for reservation in reservations]
        self.partial_indexes = [index for index, nodes in enumerate(self.reserved_nodes) if nodes.partial]
        blocks = [np.zeros((4, 0), np.int64)]
        for index, (reservation, (exclusive, _)) in enumerate(zip(reservations, self.reserved_nodes, strict=True)):
            times = np.array(reservation.intervals, np.int64).reshape(-1, 2).T.clip(0, FOREVER)
            nodes = np.tile(exclusive, len(reservation.intervals))
            blocks.append(np.array([nodes, *times.repeat(len(exclusive), axis=1), np.full(len(nodes), index)]))
        self.intervals = ReservedIntervals(*np.concatenate(blocks, axis=1))
        self.core_bounds = sorted({entry.max_cores.max_value for entry in reservations if entry.max_cores})
        self.time_bounds = sorted({entry.max_overlap.max_value for entry in reservations if entry.max_overlap})
        """A job's cores and walltime affect its access only by where they fall among these bounds."""

        self._indexes_by_credential: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._wildcard_indexes: list[int] = []
        """The reservations that can admit a job without naming one of its credentials."""
        for index, entry in enumerate(reservations):
            if entry.max_cores or entry.max_overlap or any(rule.name.endswith("*") for rule in entry.access):
                self._wildcard_indexes.append(index)
            for rule in entry.access:
                self._indexes_by_credential[rule.credential, rule.name].append(index)
        self._access_by_job_key: dict[tuple[object, ...], ReservationAccess] = {}
        self._access_by_key: dict[tuple[object, ...], ReservationAccess] = {}

    def find_admitting_indexes(self, credentials: Mapping[CredentialType, str]) -> list[int]:
        """Return a superset of the reservations that admit a job with `credentials`."""
        named_indexes = (self._indexes_by_credential.get(credential, ()) for credential in credentials.items())
        return sorted(set(self._wildcard_indexes).union(*named_indexes))

    def get_access(
        self, policy: EffectivePolicy, requested_name: str | None, cores: int, walltime: int
    ) -> ReservationAccess:
        """Return the access of a job with these properties. Jobs with equal access get the same object."""
        name = requested_name or policy.reservation or ("" if "" in (requested_name, policy.reservation) else None)
        key = (
            policy.job_credentials,
            name,
            bisect_left(self.core_bounds, cores),
            bisect_left(self.time_bounds, walltime),
        )
        if key not in self._access_by_job_key:
            access = ReservationAccess(self, policy.credentials, name, cores, walltime)
            self._access_by_job_key[key] = self._access_by_key.setdefault(access.key, access)
        return self._access_by_job_key[key]


def _resolve_nodes(node_table: NodeTable, reservation: Reservation) -> ReservedNodes:
    cluster, exclusive, partial = node_table.cluster, [], {}
    for name, amounts in reservation.nodes:
        if (node := cluster.node_indexes.get(name)) is None:
            continue
        if amounts and get_amount(amounts, CORES) < max(node_table.capacity.item(CORES_INDEX, node), 1):
            partial[node] = cluster.build_vector(amounts)
        else:
            exclusive.append(node)
    return ReservedNodes(np.array(exclusive, np.int64), partial)


@lru_cache(maxsize=4)
def get_reservation_index(node_table: NodeTable, reservations: tuple[Reservation, ...]) -> ReservationIndex:
    return ReservationIndex(node_table, reservations)
