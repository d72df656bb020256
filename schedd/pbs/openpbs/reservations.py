"""The server reservations that users create with pbs_rsub."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dateutil.rrule import rrulestr

from protocol import StatusObject, requests
from schedd.model.plan import ReservationDecision
from schedd.model.requests import Amounts
from schedd.model.reservations import AccessRule, Interval, Reservation, ReservationRequest
from schedd.model.units import parse_duration
from schedd.pbs.jobs import RESOURCE_PREFIX, get_resource_list
from schedd.pbs.openpbs.jobs import OpenPbsJobReader
from schedd.pbs.openpbs.nodes import is_in_default_partition
from schedd.pbs.openpbs.select import write_exec_vnode
from schedd.pbs.values import ONE_CORE, parse_integer, replace_surrogates, sort_amounts

RESERVATION_KEYS = (
    *("reserve_state", "reserve_substate", "reserve_start", "reserve_end", "queue", "Reserve_Owner"),
    *("Resource_List", "schedselect", "resv_nodes", "reserve_rrule", "reserve_timezone", "reserve_count"),
    *("reserve_index", "reserve_execvnodes", "reserve_retry"),
)
OPTIONAL_RESERVATION_KEYS = ("partition", "reserve_standing_revert")

_UNCONFIRMED, _RUNNING, _DEGRADED, _BEING_ALTERED, _IN_CONFLICT = 1, 5, 10, 11, 12
_ENDED_STATES = (6, 8)
_ASAP_START_TIME = 1893488460
"""The server's value of `reserve_start` for "as soon as possible"."""
_MAX_OCCURRENCES = 4096
# Other parts can produce a rule without occurrences, for which the search would never end.
_RULE_PART = re.compile(
    r"(FREQ|BYDAY|BYHOUR|BYMINUTE|WKST)=[\w,+-]+|INTERVAL=[1-9]\d*|BYMONTHDAY=(-?([1-9]|[12]\d|3[01])\b,?)+", re.ASCII
)
_SEQUENCE_ITEM = re.compile(r"([^{}]+)\{([\d\s,-]+)\}")


class ServerReservations:
    """The reservations of one poll."""

    def __init__(self, statuses: Iterable[StatusObject], reader: OpenPbsJobReader, clock: Callable[[], float]) -> None:
        self.confirmed: list[Reservation] = []
        self.requests: list[ReservationRequest] = []
        self.reserved_amounts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By vnode, the amounts of the running reservations."""
        self.running_resources: dict[str, Mapping[str, str]] = {}
        """The resource list of each running reservation, by the name of its queue."""
        self._standing_ids: set[str] = set()
        self._first_start_times: dict[str, int] = {}
        self._job_reader = reader
        for status in statuses:
            name, attributes = status.name, status.attributes
            state = parse_integer(attributes.get("reserve_state"))
            if not is_in_default_partition(attributes) or state in _ENDED_STATES:
                continue
            if attributes.get("reserve_rrule"):
                self._standing_ids.add(name)
            if state == _RUNNING:
                self.running_resources[_get_queue_name(name, attributes)] = get_resource_list(attributes)
            if state != _UNCONFIRMED:
                self._add_confirmed(name, attributes, state)
            # pbs_rsub itself confirms a maintenance reservation.
            if _needs_confirmation(attributes, state, clock) and not name.startswith("M"):
                self.requests.append(self._read_request(name, attributes, state))

    def build_reply(self, decision: ReservationDecision) -> requests.ConfirmReservation:
        name, definitions = decision.reservation, self._job_reader.definitions
        if not decision.allocations:
            return requests.ConfirmReservation(name, "null", extension=requests.CONFIRM_FAIL)
        exec_vnodes = [write_exec_vnode(allocation, definitions) for allocation in decision.allocations]
        hosts = _format_sequence(exec_vnodes) if name in self._standing_ids else exec_vnodes[0]
        start_time = self._first_start_times.get(name, 0)
        return requests.ConfirmReservation(name, hosts, start_time, extension=requests.CONFIRM_SUCCESS)

    def _read_request(self, name: str, attributes: Mapping[str, str], state: int) -> ReservationRequest:
        texts = get_resource_list(attributes) | {"select": attributes.get("schedselect", "")}
        next_interval = _get_next_interval(attributes)
        try:
            if next_interval[0] == _ASAP_START_TIME:
                raise ValueError("a reservation needs a start time; as soon as possible is not supported")
            request = self._job_reader.parse_resources({key: replace_surrogates(text) for key, text in texts.items()})
            # pbs_ralter changes only the next occurrence.
            intervals = (next_interval,) if state == _BEING_ALTERED else _list_intervals(attributes, state)
        except ValueError as error:
            return ReservationRequest(name, ONE_CORE, (next_interval,), error_message=str(error))
        if state == _UNCONFIRMED and intervals[0] != next_interval:
            self._first_start_times[name] = intervals[0][0]
        return ReservationRequest(name, request, intervals)

    def _add_confirmed(self, name: str, attributes: Mapping[str, str], state: int) -> None:
        """Add one `Reservation` for each distinct exec_vnode among the occurrences of `name`."""
        try:
            intervals = _list_intervals(attributes, state)
        except ValueError:
            intervals = (_get_next_interval(attributes),)
        current = attributes.get("resv_nodes", "")
        # After a reconfirmation, the sequence covers only the occurrences that remained at that time.
        sequence = _parse_sequence(attributes.get("reserve_execvnodes", ""))[-len(intervals) :]
        exec_vnodes = [current, *sequence[1:]] if len(sequence) == len(intervals) else [current] * len(intervals)
        intervals_by_exec_vnode: dict[str, list[Interval]] = {}
        for interval, exec_vnode in zip(intervals, exec_vnodes, strict=True):
            intervals_by_exec_vnode.setdefault(exec_vnode or current, []).append(interval)
        is_exclusive = "excl" in attributes.get(f"{RESOURCE_PREFIX}place", "")
        for exec_vnode, occurrences in intervals_by_exec_vnode.items():
            nodes = self._parse_nodes(exec_vnode)
            if has_begun := state == _RUNNING and exec_vnode == current:
                for node, amounts in nodes:
                    self.reserved_amounts[node].update(dict(amounts))
            self.confirmed.append(
                Reservation(
                    name,
                    tuple(occurrences),
                    tuple((node, () if is_exclusive else amounts) for node, amounts in nodes),
                    access=(AccessRule("queue", _get_queue_name(name, attributes)),),
                    confines=True,
                    origin="server",
                    has_begun=has_begun,
                    created_by=replace_surrogates(attributes.get("Reserve_Owner", "").partition("@")[0]),
                )
            )

    def _parse_nodes(self, exec_vnode: str) -> list[tuple[str, Amounts]]:
        try:
            allocation = self._job_reader.read_exec_vnode(exec_vnode)
        except ValueError:
            # If the amounts cannot be parsed, the vnodes are reserved entirely.
            allocation = self._job_reader.read_exec_vnode(re.sub(r":[^+)]*", "", exec_vnode))
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for task in allocation:
            totals[task.node].update(dict(task.amounts))
        return [(node, sort_amounts(amounts)) for node, amounts in totals.items()]


def _get_queue_name(reservation_id: str, attributes: Mapping[str, str]) -> str:
    return attributes.get("queue") or reservation_id.partition(".")[0]


def _needs_confirmation(attributes: Mapping[str, str], state: int, clock: Callable[[], float]) -> bool:
    if state in (_UNCONFIRMED, _BEING_ALTERED):
        return True
    is_degraded = parse_integer(attributes.get("reserve_substate")) in (_DEGRADED, _IN_CONFLICT)
    return is_degraded and 0 < parse_integer(attributes.get("reserve_retry")) <= clock()


def _get_next_interval(attributes: Mapping[str, str]) -> Interval:
    return parse_integer(attributes.get("reserve_start")), parse_integer(attributes.get("reserve_end"))


def _list_intervals(attributes: Mapping[str, str], state: int) -> tuple[Interval, ...]:
    """Return the remaining occurrences of a reservation. Raise ValueError if its rule is not supported."""
    start_time, end_time = next_interval = _get_next_interval(attributes)
    if not (rule := attributes.get("reserve_rrule")):
        return (next_interval,)
    past_count = max(parse_integer(attributes.get("reserve_index")), 1) - 1
    remaining_count = parse_integer(attributes.get("reserve_count")) - past_count
    if not 0 < remaining_count <= _MAX_OCCURRENCES:
        raise ValueError(f"a standing reservation has from 1 to {_MAX_OCCURRENCES} occurrences, not {remaining_count}")
    # `reserve_standing_revert` has the original times while one occurrence is altered.
    first_time = parse_integer(attributes.get("reserve_standing_revert.start_time")) or start_time
    original_walltime = attributes.get("reserve_standing_revert.walltime")
    duration_seconds = parse_duration(original_walltime) if original_walltime else end_time - start_time
    start_times = _list_start_times(rule, attributes.get("reserve_timezone", "UTC"), first_time, remaining_count)
    intervals = tuple((timestamp, timestamp + duration_seconds) for timestamp in start_times)
    return intervals if state == _UNCONFIRMED else (next_interval, *intervals[1:])


@lru_cache(maxsize=1024)
def _list_start_times(rule: str, time_zone: str, first_time: int, count: int) -> tuple[int, ...]:
    # COUNT and UNTIL are redundant: the server has counted the occurrences, and advances the start as they pass.
    parts = [part for part in rule.upper().split(";") if part and not part.startswith(("COUNT=", "UNTIL="))]
    for part in parts:
        if not _RULE_PART.fullmatch(part):
            raise ValueError(f"{part!r} in the rule {rule!r} is not supported")
    try:
        recurrence = rrulestr(";".join(parts), dtstart=datetime.fromtimestamp(first_time, ZoneInfo(time_zone)))
        start_times = tuple(int(occurrence.timestamp()) for occurrence in islice(recurrence, count))
    except (ValueError, TypeError, OSError, OverflowError, ZoneInfoNotFoundError) as error:
        raise ValueError(f"the rule {rule!r} in the time zone {time_zone!r} is invalid: {error}") from None
    if len(start_times) < count:
        raise ValueError(f"the rule {rule!r} does not have {count} occurrences")
    return start_times


def _parse_sequence(text: str) -> list[str]:
    """Expand a `text` such as `3#(n1:ncpus=2){0-1}(n2:ncpus=2){2}` into one exec_vnode for each occurrence."""
    count_text, _, items = text.partition("#")
    exec_vnodes = [""] * min(parse_integer(count_text), _MAX_OCCURRENCES)
    for exec_vnode, ranges in _SEQUENCE_ITEM.findall(items):
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
            for index in range(int(first), min(int(last or first) + 1, len(exec_vnodes))):
                exec_vnodes[index] = exec_vnode
    return exec_vnodes


def _format_sequence(exec_vnodes: Sequence[str]) -> str:
    indexes_by_exec_vnode: dict[str, list[str]] = {}
    for index, exec_vnode in enumerate(exec_vnodes):
        indexes_by_exec_vnode.setdefault(exec_vnode, []).append(str(index))
    items = (f"{exec_vnode}{{{','.join(indexes)}}}" for exec_vnode, indexes in indexes_by_exec_vnode.items())
    return f"{len(exec_vnodes)}#{''.join(items)}"
