"""StreamTransport on real sockets, with a fake clock."""

import pytest
import trio
import trio.testing

from schedd.pbs.transport import StreamTransport

DEADLINE = 60


@pytest.fixture
async def fast_connection():
    """A transport on its fast path, and the server's socket."""
    client_socket, server_socket = trio.socket.socketpair()
    with client_socket, server_socket:
        transport = StreamTransport(trio.SocketStream(client_socket))
        await server_socket.send(b"first")
        assert await transport.receive(100, DEADLINE) == b"first"
        yield transport, server_socket


async def test_slow_reply_after_fast_reply_is_received(fast_connection, mock_clock, nursery):
    transport, server_socket = fast_connection

    async def send_slow_reply():
        await trio.testing.wait_all_tasks_blocked()
        await server_socket.send(b"slow")

    nursery.start_soon(send_slow_reply)
    assert await transport.receive(100, DEADLINE) == b"slow"


async def test_receive_times_out_without_reply(fast_connection, mock_clock):
    transport, _ = fast_connection
    mock_clock.autojump_threshold = 0
    with pytest.raises(trio.TooSlowError):
        await transport.receive(100, DEADLINE)
    assert trio.current_time() == DEADLINE


async def test_receive_times_out_while_data_is_available(fast_connection, mock_clock):
    transport, server_socket = fast_connection
    await server_socket.send(b"more")
    assert await transport.receive(1, DEADLINE) == b"m"
    mock_clock.jump(DEADLINE)
    with pytest.raises(trio.TooSlowError):
        await transport.receive(1, DEADLINE)


async def test_send_times_out_if_server_does_not_read(fast_connection, mock_clock):
    transport, _ = fast_connection
    mock_clock.autojump_threshold = 0
    with pytest.raises(trio.TooSlowError):
        await transport.send(bytes(16 << 20), DEADLINE)


async def test_fast_path_is_cancellable(fast_connection, mock_clock):
    transport, server_socket = fast_connection
    await server_socket.send(b"more")
    with trio.CancelScope() as scope:
        scope.cancel()
        await transport.receive(100, DEADLINE)
    assert scope.cancelled_caught


async def test_receive_returns_empty_bytes_at_end_of_file(fast_connection, mock_clock):
    transport, server_socket = fast_connection
    server_socket.close()
    assert await transport.receive(100, DEADLINE) == b""
