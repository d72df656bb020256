"""Formatting of each object's attributes in each dialect, except the volatile ones, which `status` adds."""

from collections import Counter

from schedd.mock.cluster import MockCluster
from schedd.mock.placement import format_amount
from schedd.mock.records import PENDING_STATES, MockJob, MockNode, MockReservation
from schedd.mock.reservations import RUNNING
from schedd.mock.values import format_ranges

_STATE_NAMES = {"T": "Transit", "Q": "Queued", "H": "Held", "W": "Waiting", "R": "Running", "E": "Exiting"}
_RESOURCE_TYPES = {"long": 1, "string": 3, "string_array": 4, "size": 5, "boolean": 11, "float": 14}
_RESOURCE_FLAGS = {"q": 0x4000, "n": 0x8000, "f": 0x10000, "h": 0x20000}
_READ_WRITE = 0x3F


def format_job_attributes(cluster: MockCluster, job: MockJob) -> dict[str, str]:
    sequence_number = job.id.partition(".")[0].partition("[")[0]
    output_prefix = f"{cluster.name}:/home/{job.user}/{job.name}"
    attributes = {
        "Job_Name": job.name,
        "Job_Owner": f"{job.user}@{cluster.name}",
        "job_state": job.state,
        "queue": job.queue,
        "server": cluster.name,
        "Checkpoint": "u",
        "ctime": str(job.submit_time),
        "Error_Path": f"{output_prefix}.e{sequence_number}",
        "Hold_Types": _format_hold_types(cluster, job),
        "Join_Path": "n",
        "Keep_Files": "n",
        "Mail_Points": "a",
        "mtime": str(job.modify_time),
        "Output_Path": f"{output_prefix}.o{sequence_number}",
        "qtime": str(job.submit_time),
        "Variable_List": f"PBS_O_QUEUE={job.queue},PBS_O_HOST={cluster.name},PBS_O_WORKDIR=/home/{job.user}",
        **job.attributes,
        "substate": str(job.substate),
        "euser": job.user,
        "egroup": job.group,
        "queue_rank": sequence_number,
        "queue_type": "R" if job.queue in cluster.queues and cluster.is_routing_queue(job.queue) else "E",
    }
    start_time = None if job.start_time is None else int(job.start_time)
    optional: dict[str, object] = {"etime": job.eligible_time, "depend": _format_dependencies(cluster, job) or None}
    if cluster.is_openpbs:
        attributes.setdefault("project", "_pbs_project_default")
        optional |= {"stime": start_time, "run_count": job.start_count or None, "Exit_status": job.exit_status}
        optional |= _format_openpbs_array(job, attributes)
    else:
        optional |= {"start_time": start_time, "start_count": job.start_count or None, "job_array_id": job.index}
        optional |= {"exit_status": job.exit_status, "comp_time": job.end_time and int(job.end_time)}
    if job.substate in (42, 43, 45):
        optional["session_id"] = 1000 + int(sequence_number) % 30_000
    return attributes | {key: str(value) for key, value in optional.items() if value is not None}


def _format_hold_types(cluster: MockCluster, job: MockJob) -> str:
    holds = job.holds.replace("d", "" if "s" in job.holds else "s")
    if holds == "l" and not cluster.is_torque_6:
        return ""
    return (holds if cluster.is_torque_6 else holds.replace("l", "")) or "n"


def _format_dependencies(cluster: MockCluster, job: MockJob) -> str:
    dependencies = list(job.dependencies)
    dependencies += [
        (dependency_type.replace("after", "before"), dependent_job.id)
        for dependency_type, dependent_job in cluster.dependent_jobs.get(job.id, ())
    ]
    suffix = "" if cluster.is_torque_6 else f"@{cluster.name}"
    clauses: dict[str, list[str]] = {}
    for dependency_type, job_id in dependencies:
        clauses.setdefault(dependency_type, [dependency_type]).append(job_id + suffix)
    return ",".join(map(":".join, clauses.values()))


def _format_openpbs_array(job: MockJob, attributes: dict[str, str]) -> dict[str, object]:
    if job.array is None:
        return {}
    if job.index is not None:
        attributes.pop("array_indices_submitted", None)
        return {"array_id": job.array.parent.id, "array_index": job.index}
    pending_indices = [subjob.index or 0 for subjob in job.subjobs if subjob.state in PENDING_STATES]
    ended_count = len(job.subjobs) - job.array.unfinished_count
    active_count = job.array.unfinished_count - len(pending_indices)
    return {
        "array": True,
        "array_indices_remaining": format_ranges(pending_indices) or "-",
        "array_state_count": f"Queued:{len(pending_indices)} Running:{active_count} Exiting:0 Expired:{ended_count} ",
        "max_run_subjobs": job.array.slot_limit,
    }


def format_node_attributes(cluster: MockCluster, node: MockNode) -> dict[str, str]:
    reports_jobs = node.behaviour != "lie"
    slots = [(slot_indexes[0], job.id) for job, slot_indexes in node.jobs.items() if reports_jobs]
    is_full = bool(slots) and sum(len(cores) for cores, _ in slots) >= node.capacity["ncpus"]
    states = sorted(node.flags)
    if reports_jobs and (node.is_exclusive or is_full):
        states.append("job-busy" if cluster.is_openpbs and not node.is_exclusive else "job-exclusive")
    if any(
        reservation.state == RUNNING and "excl" in reservation.attributes["Resource_List.place"]
        for reservation in node.reservations
    ):
        states.append("resv-exclusive")
    attributes = {"state": ",".join(states) or "free"}
    attributes |= (
        _format_vnode(cluster, node, slots) if cluster.is_openpbs else _format_torque_node(cluster, node, slots)
    )
    return {key: value for key, value in (attributes | node.attributes).items() if value}


def _format_torque_node(cluster: MockCluster, node: MockNode, slots: list[tuple[list[int], str]]) -> dict[str, str]:
    gpus = node.capacity.get("ngpus", 0)
    if cluster.is_torque_6:
        jobs = ",".join(f"{format_ranges(sorted(cores))}/{job}" for cores, job in slots)
    else:
        jobs = ", ".join(f"{core}/{job}" for core, job in sorted((core, job) for cores, job in slots for core in cores))
    return {
        "power_state": "Running" if cluster.is_torque_6 else "",
        "np": str(node.capacity["ncpus"]),
        "properties": ",".join(node.properties),
        "ntype": "cluster",
        "jobs": jobs,
        "gpus": str(gpus) if gpus or not cluster.is_torque_6 else "",
    }


def _format_vnode(cluster: MockCluster, node: MockNode, slots: list[tuple[list[int], str]]) -> dict[str, str]:
    attributes = {
        "Mom": node.host,
        "ntype": "PBS",
        "jobs": ", ".join(f"{job}/{core}" for cores, job in slots for core in cores),
        "resv": ", ".join(reservation.id for reservation in node.reservations),
        "resources_available.arch": "linux",
        "resources_available.host": node.host,
        "resources_available.vnode": node.name,
        "sharing": "default_shared",
        "resv_enable": "True",
        "in_multivnode_host": "1" if node.host != node.name else "",
    }
    attributes |= {f"resources_available.{name}": "True" for name in node.properties}
    for name, amount in node.capacity.items():
        assigned = 0 if node.behaviour == "lie" else node.assigned[name]
        attributes[f"resources_available.{name}"] = format_amount(cluster, name, amount)
        attributes[f"resources_assigned.{name}"] = format_amount(cluster, name, assigned)
    return attributes


def format_counters(cluster: MockCluster, queue: str) -> dict[str, str]:
    """Return the job and resource counters of `queue`, or of the server if `queue` is empty."""
    state_counts: Counter[str] = Counter()
    for (name, state), count in cluster.jobs_by_queue_and_state.items():
        if queue in ("", name):
            state_counts["R" if state == "S" else state] += count
    state_names = _STATE_NAMES | (
        {"B": "Begun"} if cluster.is_openpbs else {"C": "Complete"} if cluster.is_torque_6 else {}
    )
    attributes = {
        "total_jobs": str(state_counts.total()),
        "state_count": "".join(f"{name}:{state_counts[state]} " for state, name in state_names.items()),
    }
    for (scope, resource), amount in cluster.assigned.items():
        if scope == queue:
            attributes[f"resources_assigned.{resource}"] = format_amount(cluster, resource, amount)
    return attributes


def format_reservation_attributes(cluster: MockCluster, reservation: MockReservation) -> dict[str, str]:
    start = reservation.start_times[reservation.occurrence_index]
    owner = f"{reservation.user}@{cluster.name}"
    attributes = {
        "Reserve_Name": "NULL",
        "Reserve_Owner": owner,
        "reserve_state": str(reservation.state),
        "reserve_substate": str(reservation.state),
        "reserve_start": str(start),
        "reserve_end": str(start + reservation.duration),
        "reserve_duration": str(reservation.duration),
        "queue": reservation.queue,
        "Authorized_Users": owner,
        "server": cluster.name,
        "euser": reservation.user,
        "egroup": "users",
        "reserve_count": str(len(reservation.start_times)),
        **reservation.attributes,
    }
    if reservation.exec_vnodes:
        attributes["resv_nodes"] = reservation.exec_vnodes[reservation.occurrence_index]
    if "reserve_rrule" in attributes:
        attributes["reserve_index"] = str(reservation.occurrence_index + 1)
    return attributes


def format_resource_attributes(resource_type: str, flags: str) -> dict[str, str]:
    """Return `resource_type` and `flags` as the numbers that the protocol uses."""
    return {
        "type": str(_RESOURCE_TYPES[resource_type]),
        "flag": str(_READ_WRITE + sum(map(_RESOURCE_FLAGS.__getitem__, set(flags)))),
    }
