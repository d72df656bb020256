"""The nodes and intervals of standing reservations, and the access rules of all reservations."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from schedd.config.credentials import DEFAULT
from schedd.config.nodes import NodeSettings
from schedd.config.priority import WEEKDAYS
from schedd.config.reservations import AccessBound, StandingReservationSettings
from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.requests import Amounts, get_amount, make_amounts
from schedd.model.reservations import CREDENTIAL_TYPES, AccessLimit, AccessRule, CredentialType, Interval, Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.model.units import FOREVER, MAX_AMOUNT, MEBIBYTE
from schedd.policy.effective import merge_defaults

_DAY_SECONDS = 86400
_AFFINITY_VALUES = {"first": 1, "neutral": 0, "last": -1}


def list_reservations(snapshot: Snapshot, config: Config, state: SchedulerState, now: int) -> tuple[Reservation, ...]:
    """Return the standing reservations of `config`, the admin ones of `state` and the server's in `snapshot`."""
    standing = (
        _build_standing_reservations(config, snapshot.cluster, now // _DAY_SECONDS) if config.reservations else ()
    )
    return (
        *standing,
        *state.reservations.values(),
        *(_correct_start_time(entry, now) for entry in snapshot.reservations),
    )


def _correct_start_time(reservation: Reservation, now: int) -> Reservation:
    """If the server says that `reservation` has begun, it starts by `now`, even if the clocks disagree."""
    if not reservation.has_begun or reservation.intervals[0][0] <= now:
        return reservation
    return reservation._replace(intervals=((now, reservation.intervals[0][1]), *reservation.intervals[1:]))


@lru_cache(maxsize=4)
def get_node_settings(config: Config, cluster: Cluster) -> list[NodeSettings]:
    """Return the settings by node index. An entry for the node itself overrides one for its host."""
    empty = NodeSettings()
    entry_names = {index: name for name in config.nodes for index in cluster.find_nodes(name)}
    entry_names |= {cluster.node_indexes[name]: name for name in config.nodes if name in cluster.node_indexes}
    return [merge_defaults(config.nodes, entry_names.get(index, DEFAULT), empty) for index in range(len(cluster.nodes))]


def _find_matching_nodes(patterns: Sequence[str], cluster: Cluster) -> list[int]:
    indexes: set[int] = set()
    for pattern in patterns:
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        indexes.update(*(cluster.hosts[host] for host in filter(matches, cluster.hosts)))
        indexes.update(cluster.node_indexes[name] for name in filter(matches, cluster.node_indexes))
    return sorted(indexes)


def choose_nodes(
    cluster: Cluster,
    config: Config,
    *,
    hosts: Sequence[str] = (),
    features: Collection[str] = (),
    partition: str | None = None,
    tasks: int | None = None,
    task: Amounts = (),
    avoid: Collection[str] = (),
    last_resort: Collection[str] = (),
) -> tuple[tuple[str, Amounts], ...]:
    """Return the nodes and amounts for a reservation of `tasks` times `task`, or of as many as fit.

    `hosts` are patterns for whole names. An empty `task` is a whole node, and with `tasks` None each matching node gets
    one. Nodes in `avoid` are never chosen, and those in `last_resort` only after all others.
    """
    settings = get_node_settings(config, cluster)
    nodes = [
        node
        for index in (_find_matching_nodes(hosts, cluster) if hosts else range(len(settings)))
        if (node := cluster.nodes[index]).name not in avoid
        and (not features or node.features.union(settings[index].features or ()).issuperset(features))
        and partition in (None, settings[index].partition or DEFAULT)
    ]
    if tasks is None:
        return tuple((node.name, task) for node in nodes)
    chosen: list[tuple[str, Amounts]] = []
    nodes.reverse()  # Maui takes the last nodes first.
    for node in sorted(nodes, key=lambda node: node.name in last_resort):
        if count := min(tasks, min((get_amount(node.capacity, name) // amount for name, amount in task), default=1)):
            chosen.append((node.name, tuple((name, amount * count) for name, amount in task)))
            tasks -= count
    return tuple(reversed(chosen))


@lru_cache(maxsize=4)
def _choose_standing_nodes(config: Config, cluster: Cluster) -> dict[str, tuple[tuple[str, Amounts], ...]]:
    nodes_by_reservation = {}
    used_nodes: set[str] = set()
    # Reservations without a task count have no choice of nodes, so they go first and the others can avoid them.
    for name, settings in sorted(config.reservations.items(), key=lambda item: item[1].tasks is not None):
        nodes_by_reservation[name] = choose_nodes(
            cluster,
            config,
            hosts=settings.hosts,
            features=settings.features,
            partition=settings.partition,
            tasks=settings.tasks,
            task=make_amounts(cores=settings.task_cores, memory=min(settings.task_memory_mb * MEBIBYTE, MAX_AMOUNT)),
            avoid=used_nodes if settings.avoid_others and settings.tasks else (),
        )
        used_nodes.update(node for node, _ in nodes_by_reservation[name])
    return nodes_by_reservation


@lru_cache(maxsize=4)
def _build_standing_reservations(config: Config, cluster: Cluster, epoch_day: int) -> tuple[Reservation, ...]:
    nodes = _choose_standing_nodes(config, cluster)
    start_time, end_time = epoch_day * _DAY_SECONDS, (epoch_day + 1) * _DAY_SECONDS + config.scheduling.horizon
    return tuple(
        Reservation(
            name,
            merge_intervals(
                entry
                for entry in _list_intervals(settings, config.time_zone, start_time, end_time)
                if entry[1] > start_time
            ),
            nodes[name],
            tuple(_build_access_rules(settings)),
            _build_access_limit(settings.max_time),
            _build_access_limit(settings.max_cores),
            settings.by_name,
            settings.confines,
            "standing",
            AccessRule(owner.credential, owner.name) if (owner := settings.preempting_owner) else None,
        )
        for name, settings in config.reservations.items()
    )


def _build_access_rules(settings: StandingReservationSettings) -> Iterator[AccessRule]:
    lists = (settings.users, settings.groups, settings.accounts, settings.queues, settings.qos)
    for credential, entries in zip(CREDENTIAL_TYPES, lists, strict=True):
        for entry in entries:
            yield AccessRule(credential, entry.name, entry.effect, _AFFINITY_VALUES[entry.affinity])


def _build_access_limit(bound: AccessBound | None) -> AccessLimit | None:
    return None if bound is None else AccessLimit(bound.most, bound.required, _AFFINITY_VALUES[bound.affinity])


def _list_intervals(
    settings: StandingReservationSettings, time_zone: ZoneInfo, start_time: int, end_time: int
) -> list[Interval]:
    """Return at least those intervals of a standing reservation that overlap `start_time` to `end_time`."""

    def get_timestamp(moment: datetime) -> int:
        # A local time that occurs twice means the first; a skipped one falls that much after the clock change.
        return max(int((moment if moment.tzinfo else moment.replace(tzinfo=time_zone)).timestamp()), 0)

    if settings.period == "always":
        return [(0, FOREVER)]
    if settings.period == "dates":
        return [(get_timestamp(start), get_timestamp(end)) for start, end in settings.dates]
    period, days = (_DAY_SECONDS, settings.days) if settings.period == "day" else (7 * _DAY_SECONDS, ("sun",))
    end_seconds = period if settings.end is None else settings.end + period * (settings.end <= settings.start)
    first_midnight = datetime.combine(datetime.fromtimestamp(start_time, time_zone).date(), time())
    midnights = (
        first_midnight + timedelta(offset) for offset in range(-14, (end_time - start_time) // _DAY_SECONDS + 2)
    )
    start_offset, end_offset = timedelta(seconds=settings.start), timedelta(seconds=end_seconds)
    intervals = [
        (get_timestamp(midnight + start_offset), get_timestamp(midnight + end_offset))
        for midnight in midnights
        if WEEKDAYS[midnight.weekday()] in days
    ]
    # All time after `end_time` counts as reserved, so that no long job overlaps an occurrence that is not listed.
    return [*intervals, (end_time, FOREVER)] if days else []


def merge_intervals(intervals: Iterable[Interval]) -> tuple[Interval, ...]:
    """Return the union of `intervals` as sorted, disjoint, non-empty intervals."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        elif start < end:
            result.append((start, end))
    return tuple(result)


def matches_name(reservation: Reservation, name: str | None) -> bool:
    """Return whether `name` refers to `reservation`. "" matches all, and Maui's numbered ids (`name.0.1`) match too."""
    if name is None:
        return False
    if name in ("", reservation.name):
        return True
    if reservation.origin == "standing":
        return strip_id_numbers(name) == reservation.name
    return strip_id_numbers(reservation.name) == name


def strip_id_numbers(reservation_id: str) -> str:
    return re.sub(r"(\.\d+)+$", "", reservation_id)


def matches_rule(rule: AccessRule, credentials: Mapping[CredentialType, str]) -> bool:
    name = credentials.get(rule.credential)
    return name is not None and (name.startswith(rule.name[:-1]) if rule.name.endswith("*") else name == rule.name)


class Admission(NamedTuple):
    affinity: int
    max_overlap_seconds: int | None = None
    """If set, the job may use only this much of each interval."""


def get_admission(
    reservation: Reservation, credentials: Mapping[CredentialType, str], requested_name: str | None, cores: int
) -> Admission | None:
    """Return how `reservation` admits a job with `credentials`, `requested_name` and `cores`; None if it does not."""
    if reservation.by_name and not (requested_name and matches_name(reservation, requested_name)):
        return None
    affinity = None
    for rule in reservation.access:
        is_match = matches_rule(rule, credentials)
        if rule.effect == ("deny" if is_match else "require"):
            return None
        if is_match:
            affinity = rule.affinity
    if (core_limit := reservation.max_cores) is not None:
        if cores <= core_limit.max_value:
            affinity = core_limit.affinity if affinity is None else affinity
        elif core_limit.required:
            return None
    if (time_limit := reservation.max_overlap) is not None and (time_limit.required or affinity is None):
        return Admission(time_limit.affinity if affinity is None else affinity, time_limit.max_value)
    return None if affinity is None else Admission(affinity)
