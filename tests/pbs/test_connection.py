"""Timeouts, cancellation and disconnection of a `ServerConnection`, on real sockets and a mock clock."""

import os

import pytest
import trio
import trio.testing

from protocol import TORQUE_6_1, encode_reply, replies, requests
from schedd.pbs.connection import ConnectionClosedError, ServerConnection, ServerUnreachableError

TIMEOUT_SECONDS = 60
REQUEST = requests.LocateJob("1.head")


def encode_locate_reply(server_name):
    return encode_reply(TORQUE_6_1, replies.LocateReply(server_name))


@pytest.fixture
async def endpoints():
    """A connection that has completed one exchange, and the server's socket."""
    client_socket, server_socket = trio.socket.socketpair()
    with client_socket, server_socket:
        connection = ServerConnection(trio.SocketStream(client_socket), TORQUE_6_1, "root")
        await server_socket.send(encode_locate_reply("first"))
        assert (await connection.send_request(REQUEST, TIMEOUT_SECONDS)).server == "first"
        await server_socket.recv(1000)
        yield connection, server_socket


async def test_delayed_reply_is_awaited(endpoints, mock_clock, nursery):
    connection, server_socket = endpoints

    async def send_delayed_reply():
        await trio.testing.wait_all_tasks_blocked()
        await server_socket.send(encode_locate_reply("late"))

    nursery.start_soon(send_delayed_reply)
    assert (await connection.send_request(REQUEST, TIMEOUT_SECONDS)).server == "late"


async def test_request_times_out_without_reply(endpoints, mock_clock):
    mock_clock.autojump_threshold = 0
    with pytest.raises(ServerUnreachableError):
        await endpoints[0].send_request(REQUEST, TIMEOUT_SECONDS)
    assert trio.current_time() == TIMEOUT_SECONDS


async def test_request_times_out_although_data_keeps_arriving(endpoints, mock_clock):
    connection, server_socket = endpoints
    chunk_count = 0

    def send_more_data():
        nonlocal chunk_count
        chunk_count += 1
        mock_clock.jump(TIMEOUT_SECONDS)
        os.write(server_socket.fileno(), b"more")

    await server_socket.send(b"more")
    with pytest.raises(ServerUnreachableError):
        await connection.exchange_bytes("request", b"x", send_more_data, TIMEOUT_SECONDS)
    assert 1 <= chunk_count <= 2


async def test_request_times_out_if_server_stops_reading(endpoints, mock_clock):
    mock_clock.autojump_threshold = 0
    with pytest.raises(ServerUnreachableError):
        await endpoints[0].exchange_bytes("request", bytes(16 << 20), lambda: None, TIMEOUT_SECONDS)


async def test_available_reply_does_not_prevent_cancellation(endpoints, mock_clock):
    connection, server_socket = endpoints
    await server_socket.send(encode_locate_reply("more"))
    with trio.CancelScope() as scope:
        scope.cancel()
        await connection.send_request(REQUEST, TIMEOUT_SECONDS)
    assert scope.cancelled_caught


async def test_disconnection_is_detected_when_idle_and_during_request(endpoints, mock_clock):
    connection, server_socket = endpoints
    assert not connection.is_closed_by_server
    server_socket.shutdown(trio.socket.SHUT_WR)
    assert connection.is_closed_by_server
    with pytest.raises(ConnectionClosedError):
        await connection.send_request(REQUEST, TIMEOUT_SECONDS)
