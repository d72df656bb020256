import pytest
import trio

import protocol
from protocol import Failure, SchedulerCommand, requests, wanted
from tests.support.protocol_client import EPOCH, connect_client, serve_mock


async def register_scheduler(server, primary):
    secondary = await connect_client(server)
    assert await primary.get_failure(requests.RegisterScheduler()) is None
    await secondary.send_request(requests.RegisterScheduler())
    await trio.sleep(1)
    commands = protocol.CommandDecoder()
    commands.feed(await secondary.stream.receive_some())
    commands.next_frame()

    async def receive_command():
        await secondary.stream.send_all(protocol.END_OF_CYCLE)
        commands.feed(await secondary.stream.receive_some())
        return commands.next_command()

    assert commands.next_command() == SchedulerCommand(6)
    return receive_command


@pytest.mark.parametrize(
    ("options", "expected_select", "expected_place"),
    [
        (
            {"nodes": "2:ppn=4:fast+n1", "mem": "3gb"},
            "2:ncpus=4:fast=True:mem=1048576kb:mpiprocs=4+1:ncpus=1:host=n1:mem=1048576kb",
            "scatter",
        ),
        ({"ncpus": 4, "mem": "1gb"}, "1:ncpus=4:mem=1gb", "pack"),
        ({"select": "2:mem=1gb"}, "2:mem=1gb:ncpus=1", "free"),
        ({}, "1:ncpus=1", "pack"),
    ],
)
async def test_every_request_becomes_a_select(autojump_clock, options, expected_select, expected_place):
    async with serve_mock("openpbs") as (server, client):
        server.add_node("big", properties=["fast"])
        job = server.submit(**options)
        attributes = (await client.get_status(requests.SelectStatus(extension="S")))[job.id]
        assert (attributes["schedselect"], attributes["Resource_List.place"]) == (expected_select, expected_place)


async def test_a_registered_scheduler_gets_commands_and_qrun_waits_for_its_reply(autojump_clock):
    async with serve_mock("openpbs") as (server, primary):
        job = server.submit()
        user_client = await connect_client(server)
        assert await user_client.get_failure(requests.RunJob(job.id)) is Failure.NO_SCHEDULER
        receive_command = await register_scheduler(server, primary)
        assert await user_client.get_failure(requests.RegisterScheduler()) is Failure.SCHEDULER_CONNECTED
        assert await receive_command() == SchedulerCommand(9)
        await user_client.send_request(requests.RunJob(job.id))
        assert await receive_command() == SchedulerCommand(11, job.id)
        await primary.get_reply(requests.DeferredReply(job.id, 15044, "no free nodes"))
        server.submit()
        assert await receive_command() == SchedulerCommand(1)
        assert (await user_client.receive_reply()).text == "no free nodes"
        await primary.stream.aclose()
        await trio.sleep(1)
        assert not server.is_scheduler_registered


async def test_only_the_registered_scheduler_may_preempt(autojump_clock):
    async with serve_mock("openpbs") as (server, client):
        first, second = server.submit_jobs(2, hosts="n1")
        assert await client.get_failure(requests.PreemptJobs((first.id,))) is Failure.INTERNAL
        await register_scheduler(server, client)
        assert (await client.get_reply(requests.PreemptJobs((first.id,)))).outcomes == ((first.id, "S"),)
        server.set_scheduler(preempt_order="R")
        assert (await client.get_reply(requests.PreemptJobs((second.id,)))).outcomes == ((second.id, "Q"),)
        assert (first.substate, second.state, server.get_node("n1").get_free_amount()) == (45, "Q", 4)


async def test_munge_is_accepted(autojump_clock):
    async with serve_mock("openpbs") as (_, client):
        await client.get_reply(requests.Authenticate("munge"))
        await client.stream.send_all(protocol.encode_frame(b"MUNGE:x:\0", protocol.FrameKind.CREDENTIAL))
        client.decoder.feed(await client.stream.receive_some())
        assert client.decoder.next_frame().kind == protocol.FrameKind.ACCEPTED


async def test_the_default_status_lists_an_array_parent_without_its_subjobs(autojump_clock):
    async with serve_mock("openpbs") as (server, client):
        array = server.submit(array="1-600%2", runtime=10)
        await client.run_job(array.subjobs[1], n1=1)
        default_status = await client.get_status(requests.StatusJob())
        parent = default_status.pop("1[].head")
        assert (parent["job_state"], parent["array_indices_remaining"], default_status) == ("B", "1,3-600", {})
        assert list(await client.get_status(requests.SelectStatus(extension="S"))) == ["1[].head", "1[2].head"]
        assert len(await client.get_status(requests.SelectStatus((), wanted("job_state"), extension="t"))) == 600
        assert await client.get_failure(requests.ModifyJob("1[3].head")) is Failure.INVALID_REQUEST
        await client.get_reply(requests.DeleteJobList((array.id,)))
        await trio.sleep(2)
        assert server.cluster.jobs == {}


async def test_custom_resources_are_charged_according_to_the_exec_vnode(autojump_clock):
    async with serve_mock("openpbs") as (server, client):
        server.add_node("h[0]", host="h", resources={"fpga": 1, "rack": "r1"})
        server.define_resource("licence", flags="q")
        server.set_server({"resources_available.licence": 1})
        job = server.submit(select="1:fpga=1", place="excl", resources={"licence": 2})
        await client.get_reply(requests.AsyncRunJob(job.id, "(h[0]:ncpus=1:fpga=1)"))
        node = (await client.get_status(requests.StatusNode()))["h[0]"]
        assert (node["resources_assigned.fpga"], node["resources_available.host"]) == ("1", "h")
        assert (node["state"], node["resources_available.rack"]) == ("job-exclusive", "r1")
        assert [violation.detail for violation in server.violations] == ["the server has more than 1 licence"]


async def test_a_standing_reservation_moves_from_occurrence_to_occurrence(autojump_clock):
    async with serve_mock("openpbs") as (server, client):
        reservation = server.submit_reservation(start=100, duration=60, select="1:ncpus=2", rrule="FREQ=HOURLY;COUNT=2")
        hosts = "2#(n1:ncpus=2){0}(n2:ncpus=2){1}"
        await client.get_reply(requests.ConfirmReservation(reservation.id, hosts, extension=requests.CONFIRM_SUCCESS))
        job = server.submit(queue=reservation.queue)
        await trio.sleep(101)
        await client.run_job(job, n1=1)
        assert (reservation.state, server.get_node("n1").get_free_amount(), server.violations) == (5, 2, [])
        await trio.sleep(60)
        attributes = (await client.get_status(requests.StatusReservation()))["S1.head"]
        assert (attributes["reserve_start"], attributes["resv_nodes"]) == (str(EPOCH + 3700), "(n2:ncpus=2)")
        assert (job.exit_status, server.get_node("n1").get_free_amount()) == (271, 4)
        await trio.sleep(3600)
        assert (server.cluster.reservations, list(server.cluster.queues)) == ({}, ["batch"])


async def test_a_denied_reservation_is_deleted(autojump_clock):
    async with serve_mock("openpbs") as (server, client):
        reservation = server.submit_reservation(start=100, duration=60)
        await client.get_reply(requests.ConfirmReservation(reservation.id, "null", extension=requests.CONFIRM_FAIL))
        assert await client.get_status(requests.StatusReservation()) == {}
