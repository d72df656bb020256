"""Conversion of TORQUE's job, node and queue status to a snapshot."""

import pytest
from structlog.testing import capture_logs

from protocol import ObjectKind, StatusObject, replies, requests
from schedd.model.jobs import Job, JobCredentials, JobState, ResourcesUsed
from schedd.model.nodes import NodeMetrics, NodeState, RunLimit
from schedd.model.plan import StartAction
from schedd.model.requests import Sharing, TaskAllocation, get_amount, make_amounts
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.pbs.values import ONE_CORE
from tests.support.scripted_server import open_scripted_server

GB = 1 << 30


def format_mom_status(gigabytes, load=0.5):
    memory, total = f"{gigabytes << 20}kb", f"{(gigabytes + 1) << 20}kb"
    return f"rectime=1,loadave={load},physmem={memory},availmem={memory},totmem={total},opsys=linux"


async def test_job_attributes_are_parsed(torque):
    torque.add_job(
        "7[2].head",
        "H",
        {"walltime": "01:00:00", "cput": "90"},
        euser="bob",
        Account_Name="lab",
        x="QOS:high",
        qtime="100",
        Priority="-5",
        Hold_Types="us",
        depend="afterok:3.head@head,beforeok:9.head@head",
        Rerunable="False",
    )
    assert await torque.poll_job("7[2].head") == Job(
        "7[2].head",
        JobCredentials("bob", "staff", "lab", "batch", "high"),
        ONE_CORE,
        JobState.HELD,
        walltime=3600,
        submit_time=100,
        holds="us",
        dependency="afterok:3.head",
        user_priority=-5,
        cpu_time=90,
        rerunnable=False,
        array_id="7[].head",
    )


@pytest.mark.parametrize(
    ("letter", "substate", "state"),
    [
        ("Q", "10", JobState.QUEUED),
        ("W", "30", JobState.WAITING),
        ("T", "1", JobState.WAITING),
        ("R", "15", JobState.STARTING),
        ("R", "17", JobState.STARTING),
        ("R", "40", JobState.STARTING),
        ("R", "42", JobState.RUNNING),
        ("S", "42", JobState.SUSPENDED),
        ("E", "50", JobState.EXITING),
        ("E", "61", JobState.EXITING),
        ("C", "59", JobState.DONE),
    ],
)
async def test_job_state_is_parsed_from_letter_and_substate(torque, letter, substate, state):
    torque.add_job("1.head", letter, substate=substate, session_id="77")
    assert (await torque.poll_job("1.head")).state is state


@pytest.mark.parametrize("session", [{}, {"session_id": "0"}])
@pytest.mark.parametrize(("letter", "substate"), [("R", "42"), ("E", "61")])
async def test_job_without_session_is_starting(torque, session, letter, substate):
    torque.add_job("1.head", letter, substate=substate, **session)
    assert (await torque.poll_job("1.head")).state is JobState.STARTING


@pytest.mark.parametrize("exec_host", ["n1/3+n1/2+n1/0+n2/0", "n1/0,2-3+n2/0"])
async def test_allocation_has_listed_slots_and_proportional_resources(torque, exec_host):
    resources = {"procs": "4", "mem": "8gb"}
    torque.add_job("1.head", "R", resources, exec_host=exec_host, exec_gpus="n2-gpu/1+n2-gpu/0")
    assert (await torque.poll_job("1.head")).allocation == (
        TaskAllocation("n1", make_amounts(cores=3, memory=6 * GB)),
        TaskAllocation("n2", make_amounts(cores=1, memory=2 * GB, gpus=2)),
    )


async def test_ncpus_job_with_one_slot_is_allocated_all_its_cores(torque):
    torque.add_job("1.head", "R", {"ncpus": "4"}, exec_host="n1/0")
    assert (await torque.poll_job("1.head")).allocation == (TaskAllocation("n1", make_amounts(cores=4)),)


@pytest.mark.parametrize("state", "QHC")
async def test_hosts_of_previous_run_are_not_allocated(torque, state):
    torque.add_job("1.head", state, exec_host="n1/0", start_time="100")
    job = await torque.poll_job("1.head")
    assert (job.allocation, job.start_time) == ((), 0)


async def test_absent_or_zero_walltime_is_unlimited_and_node_exclusive_is_parsed(torque):
    torque.add_job("1.head", node_exclusive="True")
    torque.add_job("2.head", resources={"walltime": "00:00:00"})
    first, second = (await torque.client.poll_status()).jobs.values()
    assert (first.walltime, second.walltime, first.request.sharing) == (
        UNLIMITED_WALLTIME,
        UNLIMITED_WALLTIME,
        Sharing.WHOLE_NODE,
    )


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"job_state": "Z"}, "state 'Z'"),
        ({"Resource_List.walltime": "soon"}, "walltime"),
        ({"Resource_List.nodes": "1:ppn=\udcff"}, "ppn"),
        ({"request_version": "2"}, "qsub -L"),
        ({"job_state": "R", "exec_host": "n1/3-1"}, "exec_host"),
    ],
)
async def test_invalid_job_does_not_affect_other_jobs(torque, attributes, cause):
    torque.add_job("1.head", **attributes)
    torque.add_job("2.head")
    invalid_job, valid_job = (await torque.client.poll_status()).jobs.values()
    assert cause.encode() in invalid_job.error_message.encode()
    assert not valid_job.error_message


async def test_req_information_of_cgroup_servers_is_accepted(torque):
    torque.add_job("1.head", request_version="1", **{"req_information.task_count.0": "4"})
    assert not (await torque.poll_job("1.head")).error_message


async def test_invalid_running_job_is_still_allocated_its_memory(torque):
    torque.add_job("1.head", "R", {"nodes": "1:mics=1", "mem": "2gb"}, exec_host="n1/0")
    assert (await torque.poll_job("1.head")).allocation == (TaskAllocation("n1", make_amounts(cores=1, memory=2 * GB)),)


async def test_array_parent_is_not_in_snapshot(torque):
    torque.add_job("1[].head")
    assert await torque.poll_job("1[].head") is None


async def test_request_is_parsed_again_when_name_becomes_property(torque):
    torque.add_job("1.head", resources={"nodes": "big"})
    assert (await torque.poll_job("1.head")).request.chunks[0].host == "big"
    torque.nodes["n1"] = {"state": "free", "properties": "big"}
    assert (await torque.poll_job("1.head")).request.chunks[0].features == {"big"}


async def test_hidden_groups_are_reported_once(torque):
    torque.add_job("1.head", "R", egroup="", exec_host="n1/0", session_id="7")
    torque.add_job("2.head", "R", egroup="", exec_host="n1/1", session_id="8")
    with capture_logs() as log_events:
        await torque.client.poll_status()
    assert [event["event"] for event in log_events].count("groups_hidden") == 1


@pytest.mark.parametrize(
    ("attributes", "state"),
    [
        ({"state": "free"}, NodeState.UP),
        ({"state": "job-exclusive", "jobs": "0-3/1.head"}, NodeState.UP),
        ({"state": "job-exclusive", "jobs": "0/1.head"}, NodeState.BUSY),
        ({"state": "busy"}, NodeState.BUSY),
        ({"state": "offline,job-exclusive"}, NodeState.OFFLINE),
        ({"state": "down,offline"}, NodeState.DOWN),
        ({"state": "state-unknown,down"}, NodeState.DOWN),
        ({"state": "offline,MOM-list-not-sent"}, NodeState.DOWN),
        ({"state": "free", "power_state": "Hibernate"}, NodeState.DOWN),
    ],
)
async def test_node_state_is_parsed(torque, attributes, state):
    torque.nodes["n1"] = {"np": "4", **attributes}
    node = await torque.poll_node("n1")
    assert (node.state, node.error_message) == (state, "")


@pytest.mark.parametrize("jobs", ["0/0.head, 1/0.head, 2/6.head, 5/7[1].head", "1/1.head,0,2-3/4.head"])
async def test_used_slots_are_counted_in_both_notations(torque, jobs):
    torque.nodes["n1"] = {"state": "free", "np": "8", "jobs": jobs}
    assert (await torque.poll_node("n1")).used == make_amounts(cores=4)


@pytest.mark.parametrize(
    "invalid_attributes", [{"state": "melting"}, {"np": "-1"}, {"jobs": "x/1.head"}, {"ntype": "time-shared"}]
)
async def test_invalid_node_is_down_and_does_not_affect_other_nodes(torque, invalid_attributes):
    torque.nodes.update(n1={"state": "free", **invalid_attributes}, n2={"state": "free"})
    first, second = (await torque.client.poll_status()).nodes
    assert (first.state, bool(first.error_message), second.state) == (NodeState.DOWN, True, NodeState.UP)


async def test_capacity_and_metrics_follow_mom_status(torque):
    torque.nodes["n1"] = {"state": "free", "np": "4", "gpus": "2", "status": format_mom_status(8)}
    snapshot = await torque.client.poll_status(with_node_metrics=True)
    assert snapshot.nodes[0].capacity == make_amounts(cores=4, gpus=2, memory=8 * GB, swap=9 * GB)
    assert snapshot.node_metrics["n1"] == NodeMetrics(0.5, 7 * GB, 8 * GB)
    torque.nodes["n1"]["status"] = format_mom_status(4, load=3)
    snapshot = await torque.client.poll_status(with_node_metrics=True)
    assert (get_amount(snapshot.nodes[0].capacity, "memory"), snapshot.node_metrics["n1"].load) == (4 * GB, 3)


async def test_node_without_mom_status_gets_minimum_size_if_up_and_maximum_if_down(torque):
    torque.nodes.update(
        n1={"state": "free", "status": format_mom_status(8)}, n2={"state": "free", "status": format_mom_status(64)}
    )
    torque.nodes.update(n3={"state": "free"}, n4={"state": "down"})
    torque.add_job("1.head", resources={"mem": "1gb"})
    nodes = (await torque.client.poll_status()).nodes
    assert [get_amount(node.capacity, "memory") // GB for node in nodes] == [8, 64, 8, 64]


async def test_node_gets_opsys_feature_once_job_requests_it(torque):
    torque.nodes["n1"] = {"state": "free", "properties": "fast,ib", "status": format_mom_status(8)}
    assert (await torque.poll_node("n1")).features == {"fast", "ib"}
    torque.add_job("1.head", resources={"opsys": "linux"})
    assert (await torque.poll_node("n1")).features == {"fast", "ib", "opsys=linux"}


async def test_queue_limits_features_and_hosts_are_parsed(torque):
    torque.nodes.update({name: {"state": "free"} for name in ("n1.site", "n2.site", "gpu1")})
    torque.queues["batch"] |= {
        "max_running": "10",
        "max_user_run": "2",
        "max_group_run": "0",
        "Priority": "7",
        "resources_available.ncpus": "64",
        "resources_available.mem": "1gb",
        "resources_default.neednodes": "1:ib:ppn=2",
        "acl_hosts": "n1,gpu*",
    }
    torque.queues["route"] = {"queue_type": "Route", "acl_hosts": "login", "acl_host_enable": "True"}
    batch, route = (await torque.client.poll_status()).queues.values()
    assert batch.limits == (
        *(RunLimit("jobs", 10), RunLimit("jobs", 2, "user")),
        *(RunLimit("cores", 64), RunLimit("memory", GB)),
    )
    assert (batch.priority, batch.features, batch.hosts) == (7, {"ib"}, {"n1.site", "gpu1"})
    assert (route.routing, route.started, route.hosts) == (True, False, set())


async def test_absent_scheduling_attribute_is_false(torque):
    del torque.server["scheduling"]
    assert not (await torque.client.poll_status()).server.scheduling


async def test_unsupported_attributes_are_detected_once(autojump_clock):
    async with open_scripted_server("torque-2.1") as server:
        server.unknown_attributes = {"exec_gpus", "comp_time"}
        server.add_job("1.head", start_count="2")
        assert (await server.poll_job("1.head")).start_count == 2
        server.received_requests.clear()
        await server.client.poll_status()
        assert len(server.list_requests(requests.StatusJob)) == 1


async def test_usage_is_fetched_on_demand_and_cleared_at_next_poll(torque):
    used = {"resources_used.walltime": "00:01:00", "resources_used.cput": "00:00:30"}
    torque.add_job("1.head", "R", exec_host="n1/0", **used, **{"resources_used.mem": "1gb"})
    assert (await torque.client.poll_status(usage_job_ids=["1.head"])).jobs["1.head"].resources_used == ResourcesUsed(
        60, 30, GB
    )
    assert (await torque.poll_job("1.head")).resources_used is None


async def test_run_request_names_each_host_once_and_omits_gpu_mode(torque):
    torque.add_job("1.head", resources={"nodes": "1:gpus=1:exclusive_process"})
    tasks = (TaskAllocation("n2", make_amounts(cores=2, gpus=1), 2), TaskAllocation("n1", make_amounts(cores=1)))
    await torque.client.perform_action(
        StartAction(await torque.poll_job("1.head"), (*tasks, TaskAllocation("n2", make_amounts(cores=1))))
    )
    assert torque.received_requests[-1] == requests.AsyncRunJob("1.head", "n2:ppn=5:gpus=2+n1:ppn=1")


async def test_deletion_reason_cannot_contain_server_command(torque):
    await torque.client.cancel_job("1.head", "delpurge=1")
    assert torque.received_requests[-1].extension == "schedd: delpurge 1"


async def test_node_is_read_again_only_when_size_in_mom_status_changes(torque):
    torque.nodes["n1"] = {"state": "free", "status": "rectime=1"}
    assert (await torque.poll_node("n1")).capacity == make_amounts(cores=1)
    torque.nodes["n1"]["status"] = format_mom_status(8)
    first = await torque.poll_node("n1")
    assert first.capacity == make_amounts(cores=1, memory=8 * GB, swap=9 * GB)
    torque.nodes["n1"]["status"] = format_mom_status(8, load=12.25)
    assert await torque.poll_node("n1") is first
    assert (await torque.client.poll_status(with_node_metrics=True)).node_metrics["n1"].load == 12.25
    torque.nodes["n1"]["status"] = format_mom_status(8).replace(f"totmem={9 << 20}", f"totmem={8 << 20}")
    assert get_amount((await torque.poll_node("n1")).capacity, "swap") == 8 * GB


async def test_nodes_can_be_added_removed_and_reordered(torque):
    for names in ("abc", "cab", "ad", "", "da"):
        torque.nodes = {name: {"state": "free", "np": str(ord(name))} for name in names}
        nodes = (await torque.client.poll_status()).nodes
        assert [(node.name, node.capacity) for node in nodes] == [
            (name, make_amounts(cores=ord(name))) for name in names
        ]


async def test_duplicate_job_is_logged_once_and_stays_in_snapshot(torque):
    torque.add_job("1.head")
    entry = StatusObject.of(ObjectKind.JOB, "1.head", torque.jobs["1.head"])
    torque.script[requests.StatusJob] += [replies.StatusReply([entry, entry])] * 2
    with capture_logs() as log_events:
        for _ in range(3):
            assert list((await torque.client.poll_status()).jobs) == ["1.head"]
    assert [(event["jobs"], event["nodes"]) for event in log_events if event["event"] == "listed_twice"] == [
        (["1.head"], [])
    ]


async def test_changed_job_request_is_detected(torque):
    torque.add_job("1.head", resources={"nodes": "1:ppn=2", "mem": "1gb"})
    first = await torque.poll_job("1.head")
    torque.jobs["1.head"]["comment"] = "waiting"
    assert (await torque.poll_job("1.head")).request == first.request
    for name, size, memory in (("pmem", "1gb", 2 * GB), ("pmem", "2gb", 4 * GB), ("vmem", "2gb", 0)):
        torque.add_job("1.head", resources={"nodes": "1:ppn=2", name: size})
        assert (await torque.poll_job("1.head")).request.get_total("memory") == memory


async def test_node_is_read_again_after_duplicate_entries(torque):
    torque.nodes["n1"] = {"state": "down"}
    await torque.client.poll_status()
    duplicates = [StatusObject.of(ObjectKind.NODE, "n1", {"state": state}) for state in ("down", "free")]
    torque.script[requests.StatusNode].append(replies.StatusReply(duplicates))
    await torque.client.poll_status()
    assert (await torque.poll_node("n1")).state is NodeState.DOWN


async def test_changed_opsys_or_disk_size_is_detected(torque):
    def format_extended_status(opsys_suffix, gigabytes):
        return f"{format_mom_status(8)}{opsys_suffix},message=1kb:2kb,size=5kb:{gigabytes << 20}kb"

    torque.nodes["n1"] = {"state": "free", "status": format_extended_status("7", 10)}
    await torque.client.poll_status()
    torque.nodes["n1"]["status"] = format_extended_status("7.9", 10)
    torque.add_job("1.head", resources={"opsys": "linux7.9"})
    assert (await torque.poll_node("n1")).features == {"opsys=linux7.9"}
    torque.nodes["n1"]["status"] = format_extended_status("7.9", 20)
    assert get_amount((await torque.poll_node("n1")).capacity, "disk") == 20 * GB
