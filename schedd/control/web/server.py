"""The HTTP server, which passes one request per connection to the ASGI application.

It uses h11 directly, because Hypercorn's public interface limits neither the number nor the duration of connections.
"""

import socket
from collections import Counter
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from urllib.parse import unquote

import h11
import structlog
import trio
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Scope

from schedd.control.listener import GuardedListener
from schedd.control.metrics import Metrics
from schedd.control.router import RequestRouter
from schedd.control.scheduler_api import Scheduler
from schedd.control.web.app import WebApp

MAX_REQUEST_BYTES = 32 << 10
REQUEST_TIMEOUT_SECONDS = 5
CONNECTION_TIMEOUT_SECONDS = 30
MAX_CONNECTION_COUNT = 128

log = structlog.get_logger()


async def serve_http(
    scheduler: Scheduler,
    router: RequestRouter,
    metrics: Metrics,
    *,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled, and report the dashboard's URL to `task_status`. Raise OSError if binding fails."""
    bind, port = scheduler.config.http.bind, scheduler.config.http.port or 0
    try:
        server_socket = socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot serve HTTP on {bind} port {port}: {error.strerror}") from None
    host, port = server_socket.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    handler = _HttpConnectionHandler(router, WebApp(router, metrics))
    async with GuardedListener(
        server_socket, handler.admit_stream, lambda error: log.warning("http_accept_failed", problem=str(error))
    ) as listener:
        task_status.started(f"http://{host}:{port}/")
        await trio.serve_listeners(handler.serve_stream, [listener])


class _HttpConnectionHandler:
    def __init__(self, router: RequestRouter, app: ASGIApp) -> None:
        self._router, self._app = router, app
        self._client_addresses: dict[trio.CancelScope, str] = {}  # One entry per open connection, oldest first.

    async def admit_stream(self, stream: trio.SocketStream) -> bool:
        await self._router.throttle_request("new HTTP connections")
        return True

    async def serve_stream(self, stream: trio.SocketStream) -> None:
        with trio.move_on_after(CONNECTION_TIMEOUT_SECONDS) as cancel_scope:
            try:
                self._register_connection(cancel_scope, stream.socket.getpeername()[0])
                await self._serve_request(stream)
            except Exception as error:  # A failure must not affect other connections.
                log.debug("http_connection_failed", problem=repr(error))
            finally:
                self._client_addresses.pop(cancel_scope, None)

    def _register_connection(self, cancel_scope: trio.CancelScope, client_address: str) -> None:
        self._client_addresses[cancel_scope] = client_address
        # An old connection is closed instead of the new one, or one local user could lock out all the others.
        if len(self._client_addresses) > MAX_CONNECTION_COUNT:
            [(busiest_address, _)] = Counter(self._client_addresses.values()).most_common(1)
            oldest = next(scope for scope, address in self._client_addresses.items() if address == busiest_address)
            del self._client_addresses[oldest]
            oldest.cancel()

    async def _serve_request(self, stream: trio.SocketStream) -> None:
        connection = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
        try:
            request = await self._receive_request(connection, stream)
        except h11.RemoteProtocolError as error:
            send = partial(_send_message, connection, stream, False)
            await PlainTextResponse(f"{error}\n", error.error_status_hint)({"type": "http"}, _receive_empty_body, send)
            raise
        if request:
            send = partial(_send_message, connection, stream, request.method == b"HEAD")
            await self._app(_build_scope(request, stream), _receive_empty_body, send)

    async def _receive_request(self, connection: h11.Connection, stream: trio.SocketStream) -> h11.Request | None:
        with trio.fail_after(REQUEST_TIMEOUT_SECONDS):
            while (event := connection.next_event()) is h11.NEED_DATA:
                if received_count := len(connection.trailing_data[0]):
                    await self._router.throttle_request(stream)  # A request in many fragments costs more CPU time.
                connection.receive_data(await stream.receive_some(MAX_REQUEST_BYTES + 1 - received_count))
        if isinstance(event, h11.Request) and (b"upgrade", b"websocket") in event.headers:
            raise h11.RemoteProtocolError("the header 'Upgrade: websocket' is not supported")
        return event if isinstance(event, h11.Request) else None


def _build_scope(request: h11.Request, stream: trio.SocketStream) -> Scope:
    raw_path, _, query_string = request.target.partition(b"?")
    return {
        "type": "http", "method": request.method.decode(), "headers": list(request.headers),
        "path": unquote(raw_path), "raw_path": raw_path, "query_string": query_string,
        "client": stream.socket.getpeername()[:2], "server": stream.socket.getsockname()[:2],
    }  # fmt: skip


async def _receive_empty_body() -> Message:
    return {"type": "http.request"}


async def _send_message(
    connection: h11.Connection, stream: trio.SocketStream, omit_body: bool, message: Message
) -> None:
    if message["type"] == "http.response.start":
        headers = [*message["headers"], ("date", formatdate(usegmt=True)), ("connection", "close")]
        data = connection.send(h11.Response(status_code=message["status"], headers=headers))
    else:
        data = b"" if omit_body else connection.send(h11.Data(message.get("body", b"")))
    with suppress(trio.BrokenResourceError):
        await stream.send_all(data)
