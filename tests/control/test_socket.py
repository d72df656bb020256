"""The control socket: an invalid request affects only its client."""

import errno
import json
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import trio
import trio.testing
from structlog.testing import capture_logs

from schedd.control import server
from schedd.control.rate_limit import MAX_REQUESTS_PER_CLIENT
from schedd.control.router import RequestRouter
from schedd.control.server import SocketError, serve_control
from tests.support.cli_harness import run_without_checkpoint
from tests.support.fake_scheduler import FakeScheduler

SHOWQ_REQUEST = b'{"name": "showq"}\n'


@pytest.fixture
def path():
    # pytest's temporary paths can exceed the maximum length of a socket path.
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "control.sock")


@pytest.fixture
def scheduler():
    scheduler = FakeScheduler()
    scheduler.submit_job()
    scheduler.run_iteration()
    return scheduler


@pytest.fixture
async def control_server(scheduler, path, nursery):
    await nursery.start(
        lambda task_status: serve_control(
            scheduler, path, router=RequestRouter(scheduler, executor=run_without_checkpoint), task_status=task_status
        )
    )


async def read_response(stream):
    data = b""
    with suppress(trio.BrokenResourceError):
        async for chunk in stream:
            data += chunk
    await stream.aclose()
    return json.loads(data)


async def send_request(path, request=SHOWQ_REQUEST):
    stream = await trio.open_unix_socket(path)
    with suppress(trio.BrokenResourceError):
        await stream.send_all(request)
    return await read_response(stream)


@pytest.mark.parametrize(
    ("request_bytes", "status", "expected_message"),
    [
        (b"showq\n", 400, "one line of JSON"),
        (b"\xff\xfe\x00\n", 400, "one line of JSON"),
        (b"[" * 100_000 + b"\n", 400, "one line of JSON"),
        (b'{"name": 7}\n', 400, "one line of JSON"),
        (b"x" * (1 << 20), 400, "larger than"),
        (b'{"name": "nothing"}\n', 404, "no query 'nothing'"),
        (b'{"name": "showq", "parameters": {"usr": "bob"}}\n', 400, "usr"),
        (b'{"name": "showres", "parameters": {"spans": 1e400}}\n', 400, "spans"),
        (b'{"name": "checkjob"}\n', 400, "job"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_invalid_request_gets_an_error_and_the_next_is_served(
    control_server, path, request_bytes, status, expected_message
):
    response = await send_request(path, request_bytes)
    assert (response["status"], expected_message in response["error"]) == (status, True)
    assert len((await send_request(path))["active"]) == 1


async def test_incomplete_request_times_out_without_blocking_others(control_server, path, mock_clock):
    stream = await trio.open_unix_socket(path)
    await stream.send_all(b'{"name": ')
    assert "active" in await send_request(path)
    mock_clock.jump(server.REQUEST_TIMEOUT_SECONDS)
    assert "no complete request" in (await read_response(stream))["error"]


async def test_connections_per_user_are_limited_and_released(control_server, path, mock_clock):
    streams = [await trio.open_unix_socket(path) for _ in range(MAX_REQUESTS_PER_CLIENT)]
    assert (await send_request(path))["status"] == 429
    mock_clock.jump(server.REQUEST_TIMEOUT_SECONDS)
    for stream in streams:
        await read_response(stream)
    assert "active" in await send_request(path)


async def test_client_that_does_not_read_is_disconnected(scheduler, control_server, path, mock_clock):
    for _ in range(3000):
        scheduler.submit_job()
    scheduler.run_iteration()
    stream = await trio.open_unix_socket(path)
    await stream.send_all(SHOWQ_REQUEST)
    await trio.lowlevel.wait_readable(stream.socket)
    assert len((await send_request(path))["idle"]) == 2997
    mock_clock.jump(server.RESPONSE_TIMEOUT_SECONDS)
    await trio.testing.wait_all_tasks_blocked()
    with pytest.raises(json.JSONDecodeError):
        await read_response(stream)


async def test_exception_in_a_query_affects_only_that_request(scheduler, control_server, path):
    result, scheduler.last_result = scheduler.last_result, object()
    assert (await send_request(path))["status"] == 500
    scheduler.last_result = result
    assert "active" in await send_request(path)


async def test_only_showconfig_works_before_the_first_status(scheduler, control_server, path):
    scheduler.last_result = None
    assert (await send_request(path))["status"] == 503
    assert (await send_request(path, b'{"name": "showconfig"}\n'))["age"] is None


async def test_stale_socket_is_replaced_and_removed_at_exit(scheduler, path):
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(path))
    async with trio.open_nursery() as nursery:
        await nursery.start(serve_control, scheduler, path)
        assert "active" in await send_request(path)
        nursery.cancel_scope.cancel()
    assert not path.exists()


async def test_socket_of_a_running_daemon_is_not_replaced(scheduler, control_server, path):
    with pytest.raises(SocketError, match="another schedd"):
        await serve_control(scheduler, path)
    assert "active" in await send_request(path)


async def test_regular_file_at_the_socket_path_is_not_removed(scheduler, path):
    path.write_text("notes")
    with pytest.raises(SocketError, match="not a socket"):
        await serve_control(scheduler, path)
    assert path.read_text() == "notes"


async def test_accept_error_is_logged_and_retried(scheduler, path, nursery, monkeypatch):
    accept, errors = trio.SocketListener.accept, [OSError(errno.EMFILE, "Too many open files")]

    async def accept_after_error(listener):
        if errors:
            raise errors.pop()
        return await accept(listener)

    monkeypatch.setattr(trio.SocketListener, "accept", accept_after_error)
    monkeypatch.setattr("schedd.control.listener.ACCEPT_RETRY_SECONDS", 0)
    with capture_logs() as log:
        await nursery.start(serve_control, scheduler, path)
        assert "active" in await send_request(path)
    assert [line["event"] for line in log] == ["control_accept_failed"]
