"""Submission and modification of pending jobs: defaults, arrays, routing, holds and dependencies."""

import dataclasses
import time
from collections.abc import Iterable, Mapping

from protocol import Failure
from schedd.mock.cluster import MockCluster
from schedd.mock.placement import derive_select, parse_nodes
from schedd.mock.records import ACTIVE_STATES, PENDING_STATES, MockArray, MockJob
from schedd.mock.values import (
    MockRequestError,
    format_duration,
    is_true,
    parse_amount,
    parse_duration,
    parse_indices,
    try_parse_amount,
)

ROUTE_RETRY_SECONDS = 10

_DURATION_KEYS = {f"Resource_List.{name}" for name in ("walltime", "soft_walltime", "cput", "pcput")}
_AMOUNT_KEYS = {f"Resource_List.{name}" for name in ("mem", "pmem", "vmem", "pvmem", "procs", "ncpus")}
_DEPENDENCY_TYPES = {"after", "afterstart", "afterok", "afternotok", "afterany"}
_READ_ONLY_KEYS = {"job_state", "substate", "queue", "Job_Owner", "exec_host", "exec_vnode", "schedselect"}
_MUTABLE_WHILE_RUNNING_KEYS = {"Resource_List.neednodes", *_DURATION_KEYS}


def normalize_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Validate `attributes`, and return them in the server's canonical format."""
    result = dict(attributes)
    for key, value in attributes.items():
        if not value:
            continue
        if key in _DURATION_KEYS:
            result[key] = format_duration(parse_duration(value))
        elif key in _AMOUNT_KEYS:
            parse_amount(value)
            result[key] = value.lower()
        elif key == "Resource_List.nodes":
            parse_nodes(value)
        elif key in ("Rerunable", "node_exclusive", "fault_tolerant"):
            result[key] = str(is_true(value))
        elif key == "Execution_Time":
            result[key] = str(parse_amount(value))
    return result


def _apply_queue_defaults(cluster: MockCluster, attributes: dict[str, str], queue: str) -> None:
    settings = cluster.queues[queue]
    if not cluster.is_openpbs and (nodes := attributes.get("Resource_List.nodes")):
        # A queue's default `neednodes` does not replace the job's own node request.
        attributes.setdefault("Resource_List.neednodes", nodes)
    if not cluster.is_routing_queue(queue):
        for source in (settings, cluster.settings):
            for key, value in source.items():
                if key.startswith("resources_default."):
                    default = normalize_attributes({key.replace("resources_default", "Resource_List"): value})
                    attributes |= {key: value for key, value in default.items() if key not in attributes}
    if cluster.is_openpbs:
        derive_select(cluster, attributes, settings)
    elif "Resource_List.select" in attributes:
        raise MockRequestError(Failure.UNKNOWN_RESOURCE, "select needs the openpbs dialect")
    elif nodes := attributes.get("Resource_List.nodes"):
        attributes.setdefault("Resource_List.neednodes", nodes)
        attributes["Resource_List.nodect"] = str(sum(node_request.node_count for node_request in parse_nodes(nodes)))


def check_queue_accepts(cluster: MockCluster, job: MockJob, queue: str) -> None:
    settings = cluster.get_queue(queue)
    if not is_true(settings.get("enabled", "")):
        raise MockRequestError(Failure.QUEUE_DISABLED, queue)
    for key, user in (("max_queuable", ""), ("max_user_queuable", job.user)):
        limit = try_parse_amount(settings.get(key, ""))
        if limit is not None and cluster.unfinished_jobs[queue, user] >= limit:
            raise MockRequestError(Failure.OVER_QUEUE_LIMITS, f"{key} of {queue}")
    for key, value in job.attributes.items():
        if key in _DURATION_KEYS or key in _AMOUNT_KEYS or key == "Resource_List.nodect":
            parse_value = parse_duration if key in _DURATION_KEYS else parse_amount
            for bound, sign in (("resources_max", 1), ("resources_min", -1)):
                limit_text = settings.get(key.replace("Resource_List", bound))
                if limit_text and sign * parse_value(value) > sign * parse_value(limit_text):
                    raise MockRequestError(Failure.OVER_QUEUE_LIMITS, f"{key} in {queue}")


def prepare_job(
    cluster: MockCluster, user: str, queue: str, attributes: Mapping[str, str], sequence_number: int | None = None
) -> MockJob:
    """Validate a submission and return its job, with an id. The job is not listed until `commit_job`."""
    queue = queue.partition("@")[0] or cluster.settings.get("default_queue", "")
    cluster.get_queue(queue)
    values = {"Job_Name": "STDIN", "Priority": "0", "Rerunable": "True"}
    values |= {key: value for key, value in normalize_attributes(attributes).items() if value}
    _apply_queue_defaults(cluster, values, queue)
    holds = "".join(letter for letter in "uos" if letter in values.get("Hold_Types", ""))
    values.pop("Hold_Types", None)
    dependencies = _parse_dependencies(cluster, values.pop("depend", ""))
    indices = values.pop("job_array_request", None) or values.pop("array_indices_submitted", None)
    job_id = f"{cluster.allocate_sequence_number(sequence_number)}{'[]' if indices else ''}.{cluster.name}"
    if job_id in cluster.jobs:
        raise MockRequestError(Failure.INVALID_REQUEST, f"job {job_id} exists")
    group = values.pop("group_list", "users")
    job = MockJob(
        job_id, user, group, queue, values, int(cluster.timers.get_time()), holds=holds, dependencies=dependencies
    )
    if indices:
        if not cluster.is_openpbs:
            values.setdefault("submit_args", f"-t {indices}")
        indices, _, limit = indices.partition("%")
        limit = limit or values.get("max_run_subjobs", "")
        parse_indices(indices)
        job.array = MockArray(job, parse_amount(limit) if limit else None)
        values["array_indices_submitted" if cluster.is_openpbs else "job_array_request"] = indices
    return job


def commit_job(cluster: MockCluster, job: MockJob) -> None:
    cluster.ids_by_name[job.name] = job.id
    subjobs = _create_subjobs(cluster, job, job.array) if job.array else []
    for new_job in (job, *subjobs):
        cluster.jobs[new_job.id] = new_job
        new_job.eligible_time = new_job.submit_time
        _register_dependencies(cluster, new_job)
        if cluster.is_routing_queue(new_job.queue):
            _route_job(cluster, new_job)


def _create_subjobs(cluster: MockCluster, parent: MockJob, array: MockArray) -> list[MockJob]:
    values = parent.attributes
    indices = parse_indices(values.get("job_array_request") or values["array_indices_submitted"])
    # TORQUE holds the subjobs beyond the slot limit; OpenPBS leaves the limit to its scheduler.
    holds_excess_subjobs = not cluster.is_openpbs and is_true(cluster.settings.get("moab_array_compatible", "True"))
    array.next_release_index = (holds_excess_subjobs and array.slot_limit) or len(indices)
    array.unfinished_count = len(indices)
    for position, index in enumerate(indices):
        name_attribute = {} if cluster.is_openpbs else {"Job_Name": f"{parent.name}-{index}"}
        subjob = dataclasses.replace(
            parent, id=parent.id.replace("[]", f"[{index}]"), index=index, attributes=values | name_attribute
        )
        subjob.holds += "l" if position >= array.next_release_index else ""
        array.subjobs.append(subjob)
    return array.subjobs


def _route_job(cluster: MockCluster, job: MockJob) -> None:
    if job.state not in PENDING_STATES or not cluster.is_routing_queue(job.queue):
        return
    settings = cluster.queues[job.queue]
    can_route = job.state == "Q" and is_true(settings.get("started", ""))
    for destination in settings.get("route_destinations", "").split(",") if can_route else ():
        try:
            check_queue_accepts(cluster, job, destination)
            _apply_queue_defaults(cluster, job.attributes, destination)
        except MockRequestError:
            continue
        cluster.set_state(job, "T", 0, destination)
        cluster.update_pending_state(job)
        break
    if cluster.is_routing_queue(job.queue):
        cluster.timers.call_later(ROUTE_RETRY_SECONDS, lambda: _route_job(cluster, job))


def _parse_dependencies(cluster: MockCluster, text: str) -> tuple[tuple[str, str], ...]:
    dependencies = []
    for clause in filter(None, text.split(",")):
        dependency_type, *targets = clause.split(":")
        if dependency_type.removesuffix("array") not in _DEPENDENCY_TYPES or not targets:
            raise MockRequestError(Failure.BAD_VALUE, f"the mock does not support the dependency {clause!r}")
        for target in map(cluster.resolve_job_id, targets):
            if target not in cluster.jobs and target not in cluster.purged_jobs:
                raise MockRequestError(Failure.UNKNOWN_JOB, target)
            dependencies.append((dependency_type, target))
    return tuple(dependencies)


def _is_dependency_satisfied(cluster: MockCluster, dependency_type: str, target_id: str) -> bool:
    target = cluster.jobs.get(target_id) or cluster.purged_jobs.get(target_id)
    if target is None:
        return False
    dependency_type = dependency_type.removesuffix("array")
    jobs = target.subjobs or [target]
    if dependency_type in ("after", "afterstart"):
        return any(job.start_time is not None for job in jobs)
    if target.end_time is None:
        return False
    return dependency_type == "afterany" or all(job.exit_status == 0 for job in jobs) == (dependency_type == "afterok")


def _register_dependencies(cluster: MockCluster, job: MockJob) -> None:
    for dependency_type, target in job.dependencies:
        if target in cluster.jobs:
            cluster.dependent_jobs.setdefault(target, []).append((dependency_type, job))
            cluster.mark_modified(cluster.jobs[target])
    _update_dependency_hold(cluster, job)


def _update_dependency_hold(cluster: MockCluster, job: MockJob) -> None:
    """Hold `job` while it has unsatisfied dependencies, even unsatisfiable ones, as sites report of real servers."""
    job.dependencies = tuple(
        dependency for dependency in job.dependencies if not _is_dependency_satisfied(cluster, *dependency)
    )
    job.holds = job.holds.replace("d", "") + ("d" if job.dependencies else "")
    cluster.update_pending_state(job)


def update_dependent_jobs(cluster: MockCluster, target: MockJob) -> None:
    for _, job in cluster.dependent_jobs.get(target.id, ()):
        _update_dependency_hold(cluster, job)


def change_holds(cluster: MockCluster, job: MockJob, add: Iterable[str] = "", remove: Iterable[str] = "") -> None:
    if job.end_time is not None:
        raise MockRequestError(Failure.WRONG_STATE)
    # A dependency is reported as a system hold, so releasing the system hold removes it.
    removed = {*remove, *("d" if "s" in remove else "")}
    for target in (job, *job.subjobs):
        holds = {*target.holds, *add} - removed
        target.holds = "".join(letter for letter in "uosdl" if letter in holds)
        cluster.update_pending_state(target)
    if job.array and not add and cluster.is_torque_6:
        job.array.running_count = sum(subjob.state in "RS" for subjob in job.array.subjobs)
    if cluster.is_openpbs and remove and not job.holds and (job.comment or "").startswith("Job held by"):
        del job.attributes["comment"]


def hold_job(cluster: MockCluster, job: MockJob, holds: Iterable[str], user: str) -> None:
    """Add `holds` as `qhold` does, which on OpenPBS also replaces the comment."""
    change_holds(cluster, job, add=holds)
    if cluster.is_openpbs:
        job.attributes["comment"] = f"Job held by {user} on {time.asctime(time.gmtime(cluster.timers.get_time()))}"


def set_slot_limit(cluster: MockCluster, job: MockJob, text: str) -> None:
    """Apply TORQUE's `qalter -t %N`, with N after the last `%` in `text`. No subjob is held or released."""
    if job.array is None or not job.is_array:
        raise MockRequestError(Failure.INVALID_REQUEST, "Cannot find array")
    job.array.slot_limit = parse_amount(text.rpartition("%")[2])
    cluster.mark_modified(job)


def alter_job_attributes(cluster: MockCluster, job: MockJob, changes: Mapping[str, str]) -> None:
    """Apply `changes` to the attributes of `job` and its pending subjobs. An empty value removes an attribute."""
    changes = normalize_attributes(changes)
    if "%" in changes.get("job_array_request", ""):
        set_slot_limit(cluster, job, changes.pop("job_array_request"))
    if read_only_keys := (_READ_ONLY_KEYS if cluster.is_openpbs else _READ_ONLY_KEYS - {"exec_host"}) & changes.keys():
        raise MockRequestError(Failure.READ_ONLY, min(read_only_keys))
    resource_keys = {key for key in changes if key.startswith("Resource_List.")}
    if job.state in ACTIVE_STATES and resource_keys - _MUTABLE_WHILE_RUNNING_KEYS:
        raise MockRequestError(Failure.JOB_RUNNING, min(resource_keys - _MUTABLE_WHILE_RUNNING_KEYS))
    holds, depend = changes.pop("Hold_Types", None), changes.pop("depend", None)
    dependencies = _parse_dependencies(cluster, depend or "")
    is_annotation = cluster.is_openpbs and all(key.startswith(("comment", "estimated")) for key in changes)
    subjobs = [] if is_annotation else [subjob for subjob in job.subjobs if subjob.state in PENDING_STATES]
    for target in (job, *subjobs):
        values = {key: value for key, value in (target.attributes | changes).items() if value}
        if resource_keys - _MUTABLE_WHILE_RUNNING_KEYS:
            if "Resource_List.nodes" in changes and "Resource_List.neednodes" not in changes:
                values.pop("Resource_List.neednodes", None)
            if cluster.is_openpbs and resource_keys & {*_AMOUNT_KEYS, "Resource_List.nodes"}:
                values.pop("Resource_List.select", None)
            _apply_queue_defaults(cluster, values, target.queue)
        target.attributes = values
        cluster.mark_modified(target)
        if "Execution_Time" in changes:
            cluster.update_pending_state(target)
    if depend is not None:
        job.dependencies = dependencies
        _register_dependencies(cluster, job)
    if holds is not None:
        change_holds(cluster, job, set(holds) & set("uos"), set("uos") - set(holds))
