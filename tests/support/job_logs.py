"""Synthetic job logs for the simulator's tests."""

import random

from schedd.config.settings import Config
from schedd.model.jobs import JobCredentials
from schedd.simulate.cluster import SimulatedCluster
from schedd.simulate.engine import simulate_log
from schedd.simulate.metrics import SimulationResult
from schedd.simulate.records import JobLog, JobRecord

HOUR, DAY = 3600, 86400
MONDAY = 1_798_416_000
"""2026-12-28 00:00 UTC."""


def make_record(job_id, submit_time, runtime, cores=1, walltime=None, user="1", queue="batch"):
    return JobRecord(str(job_id), submit_time, runtime, walltime or runtime, cores, JobCredentials(user, queue=queue))


def generate_workload(seed, job_count, cores=32, load=0.85):
    """Return `job_count` records of 12 users, with widely spread sizes and walltimes. Many jobs end early."""
    rng, job_parameters = random.Random(seed), []
    for _ in range(job_count):
        walltime = rng.choice([300, 900, 1800, HOUR, 2 * HOUR, 4 * HOUR, 8 * HOUR, 18 * HOUR])
        runtime = rng.randint(1, 60) if rng.random() < 0.1 else rng.randint(walltime // 10, walltime)
        job_parameters.append((runtime, max(int(cores ** (rng.random() ** 1.3) + 0.5), 1), walltime))
    duration_seconds = int(sum(runtime * core_count for runtime, core_count, _ in job_parameters) / cores / load)
    submit_times = sorted(rng.randrange(duration_seconds) for _ in job_parameters)
    return [
        make_record(job_id, submit_time, *parameters, user=str(rng.randint(1, 12)), queue=rng.choice(["batch", "fast"]))
        for job_id, (submit_time, parameters) in enumerate(zip(submit_times, job_parameters, strict=True), 1)
    ]


def run_simulation(records, cores=32, cores_per_node=None, plan_always=False, **settings):
    log = JobLog(
        sorted(records, key=lambda record: record.submit_time), core_count=cores, epoch=MONDAY, time_zone_name="UTC"
    )
    cluster = (
        SimulatedCluster.create_uniform(cores, cores_per_node)
        if cores_per_node
        else SimulatedCluster.create_pool(cores)
    )
    schedule = simulate_log(log, cluster, Config.model_validate(settings), plan_always=plan_always)
    return SimulationResult("test", log, cores, schedule)


def get_start_times(result):
    return {record.job_id: start for record, start in zip(result.log.records, result.schedule.start_times, strict=True)}


def format_swf_line(job_id, submit_time, runtime, cores, walltime, user=1, allocated_cores=None):
    allocated_cores = cores if allocated_cores is None else allocated_cores
    usage = f"{runtime} {allocated_cores} 2.50 -1"
    return f"{job_id} {submit_time} 5 {usage} {cores} {walltime} -1 1 {user} 3 -1 -1 -1 -1 -1\n"


def format_swf(records, cores=32):
    lines = (
        format_swf_line(*record[:3], record.core_count, record.walltime, record.credentials.user) for record in records
    )
    return f"; Version: 2.2\n; MaxProcs: {cores}\n;\n" + "".join(lines)


def format_end_record(
    job_id, queue_time, start, end, resources, host="n1/0", user="ann", eligible_time=None, extra_attributes=""
):
    """Return an E accounting record. Times are seconds from MONDAY, and `resources` has the `qsub -l` syntax."""
    resource_list = " ".join(f"Resource_List.{resource}" for resource in resources.split(","))
    return (
        f"12/28/2026 10:00:00;E;{job_id}.head.example.org;user={user} group=lab {extra_attributes}jobname=x "
        f"queue=batch ctime={MONDAY + queue_time} qtime={MONDAY + queue_time} "
        f"etime={MONDAY + (eligible_time or queue_time)} "
        f"start={MONDAY + start} exec_host={host} {resource_list} session=7 end={MONDAY + end} Exit_status=0 "
        "resources_used.cput=00:00:01 resources_used.walltime=00:00:01\n"
    )
