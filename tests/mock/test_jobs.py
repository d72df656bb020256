import pytest
import trio

from protocol import Attribute, Failure, Operator, assignments, replies, requests, wanted
from tests.support.protocol_client import ALL_DIALECTS, EPOCH, TORQUE_DIALECTS, serve_mock


def list_violation_kinds(server):
    return [(violation.kind, violation.refused) for violation in server.violations]


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_a_started_job_keeps_its_nodes_until_its_run_time_elapses(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        job = server.submit(nodes="2:ppn=4", walltime="1h", runtime=100)
        assert await client.run_job(job, n1=4, n2=4) is None
        await trio.sleep(99)
        assert (job.state, job.substate, job.placement) == ("R", 42, {"n1": 4, "n2": 4})
        attributes = (await client.get_status(requests.StatusJob()))[job.id]
        assert (attributes["resources_used.walltime"], attributes["resources_used.cput"]) == ("00:01:39", "00:13:12")
        await trio.sleep(2)
        assert (job.end_time, job.exit_status, server.get_node("n1").get_free_amount()) == (EPOCH + 100, 0, 4)
        assert list(await client.get_status(requests.StatusJob())) == ([] if dialect == "openpbs" else [job.id])
        assert server.violations == []


@pytest.mark.parametrize(
    ("dialect", "exec_host", "jobs"),
    [
        ("torque-2.5", "n1/1+n1/0+n2/0", "0/1.head, 1/1.head"),
        ("torque-6.1", "n1/0-1+n2/0", "0-1/1.head"),
        ("openpbs", "n1/0*2+n2/0", "1.head/0, 1.head/1"),
    ],
)
async def test_each_dialect_formats_allocations_differently(autojump_clock, dialect, exec_host, jobs):
    async with serve_mock(dialect) as (server, client):
        job = server.submit(procs=3)
        await client.get_status(requests.StatusJob())
        await client.get_status(requests.StatusNode())
        await client.run_job(job, n1=2, n2=1)
        assert (await client.get_status(requests.StatusJob()))[job.id]["exec_host"] == exec_host
        assert (await client.get_status(requests.StatusNode()))["n1"]["jobs"] == jobs


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_violations_are_recorded_for_accepted_and_refused_starts(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        first, second = server.submit(nodes="1:ppn=3", hold="u"), server.submit(nodes="1:ppn=3")
        assert await client.run_job(first, n1=3) is None
        assert await client.run_job(first, n2=3) is Failure.WRONG_STATE
        is_openpbs = dialect == "openpbs"
        assert await client.run_job(second, n1=2) is (None if is_openpbs else Failure.RESOURCES_BUSY)
        last_violations = (
            [("too_few_cores", False), ("oversubscribed", False)] if is_openpbs else [("oversubscribed", True)]
        )
        assert list_violation_kinds(server) == [("started_held", False), ("double_start", True), *last_violations]


async def test_excess_memory_and_a_resume_on_busy_cores_count_as_oversubscription(autojump_clock):
    async with serve_mock() as (server, client):
        await client.run_job(server.submit(pmem="17gb"), n2=1)
        victim = server.submit(nodes="1:ppn=4", hosts="n1:ppn=4", runtime=50)
        await client.get_reply(requests.SignalJob(victim.id, "suspend"))
        await trio.sleep(100)
        assert await client.run_job(server.submit(), n1=1) is None
        await client.get_reply(requests.SignalJob(victim.id, "resume"))
        assert list_violation_kinds(server) == [("oversubscribed", False)] * 2
        await trio.sleep(60)
        assert victim.end_time == EPOCH + 150


@pytest.mark.parametrize("hosts", ["zz", "n1:ppn=5", "n1:gpus=1", "n1:ppn=x", "n1+n1", "n1:ppn=0"])
async def test_an_impossible_host_list_is_an_unknown_node(autojump_clock, hosts):
    async with serve_mock() as (server, client):
        assert (await client.get_reply(requests.RunJob(server.submit().id, hosts))).code == 15064


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_an_asynchronous_start_on_a_refusing_node_fails_without_an_error_reply(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        server.set_node("n2", behaviour="refuse")
        job = server.submit(nodes=2)
        assert await client.run_job(job, n1=1, n2=1) is None
        assert (job.state, job.substate < 42) == ("R", True)
        await trio.sleep(3)
        assert (job.state, job.start_count, job.comment, server.get_node("n1").get_free_amount()) == ("Q", 1, None, 4)
        assert await client.run_job(job, requests.RunJob, n1=1, n2=1) is Failure.NODE_REFUSED


@pytest.mark.parametrize(("dialect", "seconds"), [("torque-2.5", 6), ("torque-6.1", 300)])
async def test_a_hung_node_blocks_a_synchronous_run_request(autojump_clock, dialect, seconds):
    async with serve_mock(dialect) as (server, client):
        server.set_node("n1", behaviour="hang")
        assert await client.run_job(server.submit(), requests.RunJob, n1=1) is Failure.NODE_REFUSED
        assert server.get_time() == EPOCH + seconds


async def test_a_dead_node_reports_free_until_detected_and_a_misreporting_node_always(autojump_clock):
    async with serve_mock() as (server, client):
        server.submit(hosts="n2:ppn=4")
        server.set_node("n1", behaviour="dead")
        server.set_node("n2", behaviour="lie")
        for expected in (["free", "free"], ["down", "free"]):
            assert [node["state"] for node in (await client.get_status(requests.StatusNode())).values()] == expected
            await trio.sleep(200)


@pytest.mark.parametrize("dialect", TORQUE_DIALECTS)
async def test_subjobs_beyond_the_slot_limit_are_held_until_a_slot_is_free(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        array = server.submit(array="0-2%2", runtime=10)
        assert [member.state for member in array.subjobs] == ["Q", "Q", "H"]
        assert list(await client.get_status(requests.StatusJob(extension="summarize_arrays"))) == ["1[].head"]
        assert await client.run_job(array, n1=1) is Failure.INVALID_REQUEST
        await client.run_job(array.subjobs[0], n1=1)
        await trio.sleep(11)
        assert [member.state for member in array.subjobs] == ["C", "Q", "Q"]


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_a_dependency_holds_its_job_until_satisfied_and_indefinitely_if_unsatisfiable(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        server.submit(name="A", hosts="n1", runtime=10)
        satisfiable, unsatisfiable = server.submit(depend="afterok:A"), server.submit(depend="afternotok:A")
        attributes = (await client.get_status(requests.StatusJob()))[satisfiable.id]
        assert (attributes["job_state"], attributes["substate"], attributes["Hold_Types"]) == ("H", "22", "s")
        await trio.sleep(11)
        assert (satisfiable.state, satisfiable.eligible_time, unsatisfiable.state) == ("Q", EPOCH + 10, "H")


async def test_a_routing_queue_moves_jobs_when_the_destination_is_below_its_limit(autojump_clock):
    async with serve_mock() as (server, client):
        server.set_queue("route", queue_type="Route", route_destinations="batch")
        server.set_queue("batch", {"resources_default.walltime": "60"}, max_user_queuable=2)
        jobs = server.submit_jobs(3, queue="route")
        assert [job.queue for job in jobs] == ["batch", "batch", "route"]
        assert await client.run_job(jobs[2], n1=1) is Failure.INVALID_REQUEST
        server.qdel(jobs[0])
        await trio.sleep(11)
        assert (jobs[2].queue, jobs[2].walltime) == ("batch", 60)


async def test_holds_and_start_times_determine_the_pending_state(autojump_clock):
    async with serve_mock() as (server, client):
        job = server.submit(not_before=100)
        hold = assignments({"Hold_Types": "o"})
        states = [job.state]
        for request in (requests.HoldJob(job.id, hold), requests.ReleaseJob(job.id, hold)):
            await client.get_reply(request)
            states.append(job.state)
        await trio.sleep(101)
        assert [*states, job.state] == ["W", "H", "W", "Q"]


async def test_rerun_and_delete_complete_after_their_replies(autojump_clock):
    async with serve_mock() as (server, client):
        rerun, deleted, not_rerunnable = (server.submit(hosts="n1", rerunnable=flag) for flag in (True, True, False))
        await client.get_reply(requests.RerunJob(rerun.id))
        await client.get_reply(requests.DeleteJob(deleted.id))
        assert await client.get_failure(requests.RerunJob(not_rerunnable.id)) is Failure.NOT_RERUNNABLE
        assert (rerun.state, deleted.state) == ("R", "R")
        await trio.sleep(2)
        assert (rerun.state, deleted.state, deleted.exit_status) == ("Q", "C", 271)


async def test_a_job_is_killed_at_its_walltime_unless_it_overruns(autojump_clock):
    async with serve_mock(speed=10) as (server, _):
        jobs = [server.submit(hosts="n1", walltime=100, runtime=200, overruns=flag) for flag in (False, True)]
        await trio.sleep(30)
        assert [(job.end_time - EPOCH, job.exit_status) for job in jobs] == [(10, -11), (20, 0)]


async def test_modify_sets_and_clears_and_refuses_what_the_real_server_does(autojump_clock):
    async with serve_mock() as (server, client):
        job = server.submit(hosts="n1")

        async def modify_job(key, value):
            return await client.get_failure(requests.ModifyJob(job.id, (Attribute(key, value),)))

        assert (await modify_job("comment", "é\n"), job.comment) == (None, "é\n")
        assert (await modify_job("comment", ""), job.comment) == (None, None)
        assert await modify_job("zz", "1") is Failure.UNKNOWN_ATTRIBUTE
        assert await modify_job("job_state", "R") is Failure.READ_ONLY
        assert await modify_job("Resource_List.nodes", "2") is Failure.JOB_RUNNING
        assert await modify_job("Resource_List.walltime", "soon") is Failure.BAD_VALUE


@pytest.mark.parametrize(
    ("dialect", "implicit_attributes"), [("torque-2.5", {}), ("torque-6.1", {"Walltime.Remaining": "50"})]
)
async def test_an_attribute_list_filters_job_attributes_but_not_node_attributes(
    autojump_clock, dialect, implicit_attributes
):
    async with serve_mock(dialect) as (server, client):
        job = server.submit(hosts="n1", walltime=60, started=-10)
        assert (await client.get_status(requests.StatusJob("", wanted("job_state"))))[job.id] == {
            "job_state": "R",
            **implicit_attributes,
        }
        assert await client.get_failure(requests.StatusJob("", wanted("Walltime"))) is Failure.UNKNOWN_ATTRIBUTE
        polls = [(await client.get_status(requests.StatusNode("n1", wanted("np"))))["n1"]["status"] for _ in range(2)]
        assert polls[0] != polls[1]
        assert "physmem=16777216kb" in polls[0]


async def test_select_and_resource_queries_return_matching_jobs_and_node_counts(autojump_clock):
    async with serve_mock() as (server, client):
        server.submit(hosts="n1")
        queued = server.submit(priority=5)
        for criterion in (Attribute("job_state", "QH", Operator.EQUAL), Attribute("Priority", "1", Operator.ABOVE)):
            assert (await client.get_reply(requests.SelectJobs((criterion,)))).jobs == (queued.id,)
        reply = await client.get_reply(requests.ResourceQuery(("nodes=1:ppn=4", "nodes=2:ppn=4", "nodes=3")))
        assert reply.available == (1, 0, replies.NEVER_AVAILABLE)


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_an_exiting_job_holds_its_nodes_through_its_epilogue(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        job = server.submit(nodes="1:ppn=4", walltime=100, epilogue=20, hosts="n1:ppn=4")
        await trio.sleep(119)
        assert (await client.get_status(requests.StatusJob()))[job.id]["job_state"] == "E"
        assert server.get_node("n1").get_free_amount() == 0
        await trio.sleep(2)
        assert (job.end_time, server.get_node("n1").get_free_amount()) == (EPOCH + 120, 4)


@pytest.mark.parametrize(
    ("dialect", "dead_state", "recovered_state"), [("torque-2.5", "R", "C"), ("openpbs", "Q", "Q")]
)
async def test_a_job_on_a_dead_node_does_not_exit(autojump_clock, dialect, dead_state, recovered_state):
    async with serve_mock(dialect) as (server, _):
        job = server.submit(nodes="1:ppn=4", walltime=100, hosts="n1:ppn=4")
        server.set_node("n1", behaviour="dead")
        await trio.sleep(500)
        assert job.state == dead_state
        server.set_node("n1", behaviour="ok")
        await trio.sleep(11)
        assert job.state == recovered_state


async def test_a_queues_neednodes_applies_only_to_jobs_without_a_node_request():
    async with serve_mock() as (server, _):
        server.set_queue("batch", {"resources_default.neednodes": "red"})
        jobs = server.submit(nodes="2:ppn=2"), server.submit()
        assert [job.attributes["Resource_List.neednodes"] for job in jobs] == ["2:ppn=2", "red"]


async def test_a_resume_is_no_violation_if_an_admin_oversubscribed_the_memory():
    async with serve_mock() as (server, client):
        job = server.submit(mem="10gb", hosts="n1", suspended=True)
        server.qrun(server.submit(mem="10gb"), "n1")
        assert await client.get_failure(requests.SignalJob(job.id, "resume")) is None
        assert (job.state, server.violations) == ("R", [])
