"""OpenPBS reservations, which users request, the scheduler confirms and the server runs."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from protocol import Failure, Trigger
from schedd.mock import job_lifecycle
from schedd.mock.admission import normalize_attributes
from schedd.mock.cluster import MockCluster
from schedd.mock.placement import derive_select, parse_exec_vnode
from schedd.mock.records import MockReservation, MockViolation
from schedd.mock.values import MockRequestError, format_duration, parse_amount, parse_duration, parse_indices

UNCONFIRMED, CONFIRMED, RUNNING, DELETED = 1, 2, 5, 7

_PERIOD_SECONDS = {"MINUTELY": 60, "HOURLY": 3600, "DAILY": 86400, "WEEKLY": 7 * 86400}
_RRULE_PATTERN = re.compile(
    rf"FREQ=({'|'.join(_PERIOD_SECONDS)})(?:;INTERVAL=([1-9]\d?))?;COUNT=([1-9]\d{{0,3}})", re.ASCII
)


def _expand_recurrence(start_time: int, rule: str, time_zone: str) -> list[int]:
    match = _RRULE_PATTERN.fullmatch(rule)
    if match is None:
        raise MockRequestError(Failure.BAD_VALUE, f"rrule {rule!r} is not FREQ=...[;INTERVAL=n];COUNT=n")
    try:
        first_start = datetime.fromtimestamp(start_time, ZoneInfo(time_zone))
        period = timedelta(seconds=_PERIOD_SECONDS[match[1]] * int(match[2] or 1))
        return [int((first_start + period * index).timestamp()) for index in range(int(match[3]))]
    except (ZoneInfoNotFoundError, ValueError, OverflowError, OSError) as error:
        raise MockRequestError(Failure.BAD_VALUE, str(error)) from None


def submit_reservation(cluster: MockCluster, user: str, attributes: Mapping[str, str]) -> MockReservation:
    if not cluster.is_openpbs:
        raise MockRequestError(Failure.UNSUPPORTED, "reservations need the openpbs dialect")
    values = normalize_attributes(attributes)
    start_time = parse_amount(values.pop("reserve_start", ""))
    duration_text = values.pop("reserve_duration", None) or values.get("Resource_List.walltime")
    end_text = values.pop("reserve_end", "")
    duration = parse_duration(duration_text) if duration_text else parse_amount(end_text) - start_time
    if duration <= 0:
        raise MockRequestError(Failure.BAD_VALUE, f"reservation duration {duration} is not positive")
    values["Resource_List.walltime"] = format_duration(duration)
    derive_select(cluster, values, {})
    rule = values.get("reserve_rrule")
    start_times = (
        _expand_recurrence(start_time, rule, values.setdefault("reserve_timezone", "UTC")) if rule else [start_time]
    )
    queue = f"{'S' if rule else 'R'}{cluster.allocate_sequence_number()}"
    values["ctime"] = str(int(cluster.timers.get_time()))
    reservation = MockReservation(f"{queue}.{cluster.name}", queue, user, values, start_times, duration)
    cluster.reservations[reservation.id] = reservation
    cluster.queues[queue] = {
        "queue_type": "Execution",
        "acl_user_enable": "True",
        "acl_users": f"{user}@{cluster.name}",
        "resources_max.ncpus": values.get("Resource_List.ncpus", "0"),
        "resources_available.ncpus": values.get("Resource_List.ncpus", "0"),
        "enabled": "False",
        "started": "False",
    }
    cluster.notify_scheduler(Trigger.JOB_QUEUED)
    return reservation


def get_reservation(cluster: MockCluster, name: str) -> MockReservation:
    reservation = cluster.reservations.get(f"{name.partition('.')[0]}.{cluster.name}")
    if reservation is None:
        raise MockRequestError(Failure.UNKNOWN_RESERVATION)
    return reservation


def _expand_exec_vnodes(text: str, count: int) -> list[str]:
    """Expand `text`, such as `3#(n1:ncpus=2){0-1}(n2:ncpus=2){2}`, to the exec_vnodes of `count` occurrences."""
    declared_count, is_standing, occurrences_text = text.partition("#")
    if not is_standing:
        exec_vnodes = {0: text}
    else:
        pairs = re.findall(r"([^{}]+)\{([^{}]+)\}", occurrences_text) if declared_count == str(count) else []
        exec_vnodes = {index: nodes for nodes, indices in pairs for index in parse_indices(indices.rstrip(","))}
    if sorted(exec_vnodes) != list(range(count)):
        raise MockRequestError(Failure.BAD_EXEC_VNODE, f"{count} occurrences need nodes")
    return [exec_vnodes[index] for index in range(count)]


def confirm_reservation(cluster: MockCluster, reservation: MockReservation, hosts: str, start_time: int = 0) -> None:
    if reservation.state != UNCONFIRMED:
        raise MockRequestError(Failure.WRONG_STATE)
    exec_vnodes = _expand_exec_vnodes(hosts, len(reservation.start_times))
    for text in set(exec_vnodes):
        parse_exec_vnode(cluster, text)
    reservation.exec_vnodes = exec_vnodes
    reservation.start_times[0] = start_time or reservation.start_times[0]
    reservation.attributes["partition"] = "pbs-default"
    if "reserve_rrule" in reservation.attributes:
        reservation.attributes["reserve_execvnodes"] = hosts
    cluster.queues[reservation.queue] |= {"enabled": "True", "partition": "pbs-default"}
    _schedule_occurrence(cluster, reservation)


def _schedule_occurrence(cluster: MockCluster, reservation: MockReservation) -> None:
    reservation.state = CONFIRMED
    reservation.allocations = parse_exec_vnode(cluster, reservation.exec_vnodes[reservation.occurrence_index])
    for node in {node for node, _ in reservation.allocations}:
        node.reservations.append(reservation)
        node.cached_status = None
    start_time = reservation.start_times[reservation.occurrence_index]
    cluster.timers.call_at(start_time, lambda: _begin_occurrence(cluster, reservation))


def _begin_occurrence(cluster: MockCluster, reservation: MockReservation) -> None:
    if reservation.state == DELETED:
        return
    now = cluster.timers.get_time()
    reservation.state = RUNNING
    for message in cluster.charge_nodes(reservation.allocations, 1):
        cluster.violations.append(MockViolation("oversubscribed", reservation.id, message, now))
    cluster.queues[reservation.queue]["started"] = "True"
    cluster.notify_scheduler(Trigger.JOB_QUEUED)
    end_time = reservation.start_times[reservation.occurrence_index] + reservation.duration
    cluster.timers.call_at(end_time, lambda: _end_occurrence(cluster, reservation))


def _end_occurrence(cluster: MockCluster, reservation: MockReservation) -> None:
    if reservation.state == DELETED:
        return
    if reservation.occurrence_index + 1 == len(reservation.start_times):
        delete_reservation(cluster, reservation)
        return
    _release_nodes(cluster, reservation, states="RS")
    reservation.occurrence_index += 1
    _schedule_occurrence(cluster, reservation)


def _release_nodes(cluster: MockCluster, reservation: MockReservation, states: str) -> None:
    for job in [job for job in cluster.jobs.values() if job.queue == reservation.queue and not job.is_array]:
        if job.state in states:
            job_lifecycle.finish_job(cluster, job, job_lifecycle.KILLED_BY_SIGTERM if job.has_resources else None)
    if reservation.state == RUNNING:
        cluster.charge_nodes(reservation.allocations, -1)
    for node in {node for node, _ in reservation.allocations}:
        node.reservations.remove(reservation)
        node.cached_status = None
    cluster.queues[reservation.queue]["started"] = "False"
    cluster.notify_scheduler(Trigger.JOB_ENDED)


def delete_reservation(cluster: MockCluster, reservation: MockReservation) -> None:
    _release_nodes(cluster, reservation, states="RSQHW")
    reservation.state = DELETED
    del cluster.reservations[reservation.id], cluster.queues[reservation.queue]
