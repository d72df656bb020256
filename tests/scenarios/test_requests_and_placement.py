"""Resource requests in qsub syntax, and their placement."""

from protocol import requests
from schedd.model.reasons import ReasonCode
from schedd.model.requests import MEMORY, sum_by_node

GIGABYTE = 1 << 30


async def test_a_request_in_two_parts_gets_each_host_once(harness):
    harness.server.add_nodes(20, properties=["ib"])
    job = harness.server.submit(nodes="18:ib:ppn=4+1:ib:ppn=2", walltime=600)
    await harness.start_daemon(policy="easy")
    assert sorted(job.placement.values()) == [2] + [4] * 18
    assert harness.find_log_events("job_started")[0]["tasks"] == job.placement


async def test_a_count_of_nodes_means_that_many_hosts(harness):
    harness.server.add_nodes(2, cores=8)
    job = harness.server.submit(nodes="2:ppn=4", walltime=600)
    await harness.start_daemon(policy="easy")
    assert job.placement == {"n1": 4, "n2": 4}


async def test_with_too_few_hosts_a_job_waits_unless_packing_is_on(harness):
    harness.server.add_nodes(2, cores=8)
    harness.server.set_node("n2", state="offline")
    job = harness.server.submit(nodes="2:ppn=4", walltime=600)
    await harness.start_daemon(policy="easy")
    assert harness.get_pending_reason(job).code is ReasonCode.NODES_DOWN
    await harness.stop_daemon()
    await harness.start_daemon(policy="easy", placement={"pack_nodes": True})
    # OpenPBS itself turns `nodes=` into `place=scatter`.
    assert job.placement == ({} if harness.server.dialect.framed else {"n1": 8})


async def test_procs_are_allocated_from_free_cores_on_any_nodes(harness):
    for busy_cores, node in enumerate(harness.server.add_nodes(3), 1):
        harness.server.submit(nodes=f"1:ppn={busy_cores}", hosts=f"{node.name}:ppn={busy_cores}", walltime=3600)
    too_large = harness.server.submit(procs=7, walltime=600)
    job = harness.server.submit(procs=6, walltime=600)
    await harness.start_daemon(policy="easy")
    assert (too_large.state, job.placement) == ("Q", {"n1": 3, "n2": 2, "n3": 1})
    [request] = harness.server.list_requests(requests.RunJob)
    assert all(node in request.hosts for node in job.placement)


async def test_ncpus_allocates_that_many_cores_on_one_host(harness):
    harness.server.add_nodes(1, cores=8)
    jobs = harness.server.submit_jobs(3, ncpus=4, walltime=600)
    await harness.start_daemon(policy="easy")
    assert [job.placement for job in jobs] == [{"n1": 4}, {"n1": 4}, {}]


async def allocate_job_memory(harness, **request):
    harness.server.add_nodes(2, cores=8, memory="16gb")
    job = harness.server.submit(walltime=600, **request)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(5)
    return job, sum_by_node(harness.daemon.last_result.plan.snapshot.jobs[job.id].allocation, MEMORY)


async def test_mem_is_divided_among_the_tasks(harness):
    _, memory = await allocate_job_memory(harness, nodes="2:ppn=4", mem="24gb")
    assert memory == {"n1": 12 * GIGABYTE, "n2": 12 * GIGABYTE}


async def test_pmem_is_allocated_for_each_core(torque_harness):
    _, memory = await allocate_job_memory(torque_harness, nodes="1:ppn=4", pmem="3gb")
    assert list(memory.values()) == [12 * GIGABYTE]


async def test_more_memory_than_any_host_has_is_reported_as_unsatisfiable(harness):
    memory = {"mem": "24gb"} if harness.server.dialect.framed else {"pmem": "3gb"}
    job, _ = await allocate_job_memory(harness, nodes="1:ppn=8", **memory)
    assert harness.get_pending_reason(job).code is ReasonCode.UNSATISFIABLE
    assert "memory" in job.comment


async def test_single_gpu_jobs_share_a_host_and_leave_the_other_idle(harness):
    def submit_gpu_job(gpus):
        if harness.server.dialect.framed:
            return harness.server.submit(select=f"1:ncpus=1:ngpus={gpus}", walltime=3600)
        return harness.server.submit(nodes=f"1:ppn=1:gpus={gpus}", walltime=3600)

    harness.server.add_nodes(2, "g", cores=8, gpus=4)
    await harness.start_daemon(policy="easy")
    jobs = []
    for gpus in (1, 1, 4):
        jobs.append(submit_gpu_job(gpus))
        await harness.advance_time()
    assert [job.state for job in jobs] == ["R"] * 3
    assert jobs[0].placement == jobs[1].placement != jobs[2].placement
