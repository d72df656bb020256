"""Creation of nodes, jobs and reservations from scenario tables or from the options of `MockServer` methods."""

import itertools
from collections.abc import Mapping

from protocol import Failure
from schedd.mock import admission, job_lifecycle, reservations
from schedd.mock.cluster import MockCluster
from schedd.mock.job_start import MockStartAttempt
from schedd.mock.records import MockJob, MockNode, MockReservation
from schedd.mock.scenario import JobSpec, MockNodeSpec, ReservationSpec
from schedd.mock.values import AttributeValue, MockRequestError, parse_amount, try_parse_amount

_DEFAULT_MEMORY_PER_CORE = 4 * 2**30


def stringify_values(values: Mapping[str, AttributeValue | None]) -> dict[str, str]:
    return {key: "" if value is None else str(value) for key, value in values.items()}


def parse_node_flags(state: str) -> set[str]:
    return set(state.split(",")) - {"free"}


def add_nodes(cluster: MockCluster, spec: MockNodeSpec) -> list[MockNode]:
    if spec.count is None and spec.name in cluster.nodes:
        raise MockRequestError(Failure.INVALID_REQUEST, f"node {spec.name} exists")
    memory = parse_amount(spec.memory) if spec.memory else spec.cores * _DEFAULT_MEMORY_PER_CORE
    capacity = {"ncpus": spec.cores, "mem": memory, "ngpus": spec.gpus}
    attributes = stringify_values(spec.attributes)
    for name in spec.properties:
        cluster.resources.setdefault(name, ("boolean", "h"))
    for name, value in spec.resources.items():
        amount = try_parse_amount(str(value))
        resource_type = "boolean" if isinstance(value, bool) else "long" if isinstance(value, int) else "string"
        _, flags = cluster.resources.setdefault(name, (resource_type, "hn" if resource_type == "long" else "h"))
        if amount is not None and set(flags) & set("nf"):
            capacity[name] = amount
        elif cluster.is_openpbs:
            attributes[f"resources_available.{name}"] = str(value)
    unused_names = (name for number in itertools.count(1) if (name := f"{spec.name}{number}") not in cluster.nodes)
    names = [spec.name] if spec.count is None else list(itertools.islice(unused_names, spec.count))
    for name in names:
        cluster.nodes[name] = MockNode(
            name,
            spec.host or name,
            dict(capacity),
            list(spec.properties),
            dict(attributes),
            parse_node_flags(spec.state),
            spec.behaviour,
        )
    return [cluster.nodes[name] for name in names]


def build_job_attributes(spec: JobSpec, base_time: float) -> dict[str, str]:
    """Return the attributes that qsub would send for the options that are set in `spec`."""
    resources = {
        "nodes": spec.nodes,
        "procs": spec.procs,
        "ncpus": spec.ncpus,
        "mem": spec.mem,
        "pmem": spec.pmem,
        "select": spec.select,
        "place": spec.place,
        "walltime": None if spec.walltime is None else int(spec.walltime),
        **spec.resources,
    }
    set_fields = spec.model_fields_set
    attributes = {
        "Job_Name": spec.name if "name" in set_fields else None,
        "group_list": spec.group if "group" in set_fields else None,
        "Rerunable": spec.rerunnable if "rerunnable" in set_fields else None,
        "Account_Name": spec.account,
        "Priority": spec.priority,
        "Hold_Types": spec.hold or None,
        "depend": spec.depend,
        "job_array_request": spec.array,
        "Execution_Time": None if spec.not_before is None else int(base_time + spec.not_before),
        **{f"Resource_List.{name}": value for name, value in resources.items()},
        **spec.attributes,
    }
    return {key: str(value) for key, value in attributes.items() if value is not None}


def add_jobs(cluster: MockCluster, spec: JobSpec, base_time: float) -> list[MockJob]:
    """Submit the jobs of `spec` now, ignoring queue limits. Time offsets are relative to `base_time`."""
    attributes = build_job_attributes(spec, base_time)
    jobs = []
    for index in range(spec.count):
        sequence_number = None if spec.id is None else spec.id + index
        job = admission.prepare_job(cluster, spec.user, spec.queue, attributes, sequence_number)
        job.runtime, job.planned_exit_status = spec.runtime, spec.exit_status
        job.overruns, job.refused, job.epilogue = spec.overruns, spec.refused, spec.epilogue
        if (submit_offset := min(spec.at, spec.started or 0)) < 0:
            job.submit_time = int(base_time + submit_offset)
        admission.commit_job(cluster, job)
        if spec.hosts is not None:
            start_time = spec.started and base_time + spec.started
            MockStartAttempt(cluster, job, records_violations=False).adopt_running_job(spec.hosts, start_time)
        if spec.suspended:
            job_lifecycle.suspend_job(cluster, job, by_scheduler=True)
        jobs.append(job)
    return jobs


def add_reservation(cluster: MockCluster, spec: ReservationSpec, base_time: float) -> MockReservation:
    attributes = {
        "Reserve_Name": spec.name,
        "reserve_start": str(int(base_time + spec.start)),
        "reserve_duration": str(int(spec.duration)),
        "Resource_List.select": spec.select,
        "Resource_List.place": spec.place,
    }
    if spec.rrule:
        attributes |= {"reserve_rrule": spec.rrule, "reserve_timezone": spec.timezone}
    reservation = reservations.submit_reservation(cluster, spec.user, attributes)
    if spec.hosts:
        reservations.confirm_reservation(cluster, reservation, spec.hosts)
    return reservation
