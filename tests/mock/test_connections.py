import pytest
import trio
import trio.testing

import protocol
from protocol import Failure, replies, requests
from tests.support.protocol_client import ALL_DIALECTS, EPOCH, connect_client, serve_mock


async def is_silent(client):
    with trio.move_on_after(100):
        await client.stream.receive_some()
        return False
    return True


@pytest.mark.parametrize(
    ("dialect", "expected_prefix"),
    [
        ("torque-2.1", b"+2+15+15056"),
        ("torque-2.5", b"+2+15+15058"),
        ("torque-6.1", b"+2+2+0+0+6"),
        ("openpbs", b"PKTV1\0\0\0\0\0\x11+2+25+15056+0+1+0"),
    ],
)
async def test_the_version_probe_gets_each_dialects_reply(autojump_clock, dialect, expected_prefix):
    async with serve_mock(dialect) as (_, client):
        await client.stream.send_all(b"+2+22+21+4root+0+0+0")
        assert (await client.stream.receive_some()).startswith(expected_prefix)
        assert await is_silent(client) == (dialect == "torque-6.1")


async def test_torque_6_does_not_reply_to_an_old_header(autojump_clock):
    async with serve_mock("torque-6.1") as (_, client):
        await client.stream.send_all(b"+2+12+21+4root+0+0+0")
        assert await is_silent(client)


@pytest.mark.parametrize(("dialect", "expected_count"), [("torque-2.5", 1), ("openpbs", 3)])
async def test_only_openpbs_answers_pipelined_requests(autojump_clock, dialect, expected_count):
    async with serve_mock(dialect) as (server, client):
        await client.stream.send_all(protocol.encode_request(server.dialect, "root", requests.StatusQueue()) * 3)
        await trio.sleep(1)
        assert len(server.list_requests(requests.StatusQueue)) == expected_count


async def test_an_idle_connection_is_closed(autojump_clock):
    async with serve_mock() as (server, client):
        assert await client.receive_reply() is None
        assert server.get_time() == EPOCH + 900


@pytest.mark.parametrize(("dialect", "expected_triggers"), [("torque-2.5", [10, 3]), ("torque-6.1", [10, 1, 3])])
async def test_torque_2_drops_wakeups_while_a_wakeup_connection_is_open(autojump_clock, dialect, expected_triggers):
    streams = []

    async def connect_scheduler():
        scheduler_stream, server_stream = trio.testing.memory_stream_pair()
        streams.append(scheduler_stream)
        return server_stream

    async with serve_mock(dialect, connect_scheduler=connect_scheduler) as (server, _):
        await trio.sleep(1)
        server.submit_jobs(50)
        await trio.sleep(1)
        first_wakeup = await streams[0].receive_some()
        await streams[0].aclose()
        await trio.sleep(600)
        later_wakeups = [await stream.receive_some() for stream in streams[1:]]
        assert list(map(protocol.decode_wakeup, [first_wakeup, *later_wakeups])) == expected_triggers


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
async def test_each_fault_effect_alters_the_reply(autojump_clock, dialect):
    async with serve_mock(dialect) as (server, client):
        server.inject_fault("wrong_kind", "status_node", times=1)
        assert await client.get_reply(requests.StatusNode()) == replies.EmptyReply()
        server.inject_fault("error", "status_node", failure="unknown_job", times=1)
        assert await client.get_failure(requests.StatusNode()) is Failure.UNKNOWN_JOB
        server.inject_fault("delay", seconds=7, times=1)
        assert (len(await client.get_status(requests.StatusNode())), server.get_time()) == (2, EPOCH + 7)
        server.inject_fault("silence", times=1)
        await client.send_request(requests.StatusNode())
        assert await is_silent(client)
        server.inject_fault("garble", times=1)
        with pytest.raises(protocol.ProtocolError):
            await client.get_reply(requests.StatusNode())
        for effect in ("cut", "drop"):
            server.inject_fault(effect, times=1)
            assert await (await connect_client(server)).get_reply(requests.StatusNode()) is None


async def test_a_fault_can_match_one_node_and_expires(autojump_clock):
    async with serve_mock() as (server, client):
        server.inject_fault("error", "run", failure="not_permitted", node="n1", duration=60)
        first, second = server.submit_jobs(2)
        assert await client.run_job(first, n1=1) is Failure.NOT_PERMITTED
        assert await client.run_job(second, n2=1) is None
        await trio.sleep(61)
        assert await client.run_job(first, n1=1) is None
        assert [entry.code for entry in server.log] == [15007, 0, 0]


async def test_a_request_with_a_dropped_reply_takes_effect_only_if_carried_out(autojump_clock):
    async with serve_mock() as (server, _):
        for carried_out, state in ((True, "R"), (False, "Q")):
            job = server.submit()
            server.inject_fault("drop", "run", times=1, carried_out=carried_out)
            assert await (await connect_client(server)).get_reply(requests.AsyncRunJob(job.id, "n1")) is None
            assert job.state == state


async def test_a_restart_closes_connections_and_keeps_jobs(autojump_clock):
    async with serve_mock() as (server, client):
        job = server.submit(hosts="n1")
        await client.get_reply(requests.StatusServer())
        server.simulate_restart(downtime=30)
        assert await client.receive_reply() is None
        with pytest.raises(ConnectionRefusedError):
            await server.connect()
        await trio.sleep(31)
        assert list(await (await connect_client(server)).get_status(requests.StatusJob())) == [job.id]
