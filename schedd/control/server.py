"""The control socket. A connection carries one line of JSON as its request, and one JSON object as its response.

{"name": "checkjob", "parameters": {"job": "102"}}
"""

import errno
import grp
import json
import pwd
import socket
import stat
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import structlog
import trio
from pydantic import BaseModel, ValidationError

from schedd.control.callers import Caller
from schedd.control.commands.registry import COMMANDS
from schedd.control.errors import BusyError, InternalError, RequestError
from schedd.control.listener import GuardedListener
from schedd.control.rate_limit import MAX_REQUESTS_PER_CLIENT, CallerSemaphores
from schedd.control.router import RequestRouter
from schedd.control.scheduler_api import Scheduler

MAX_REQUEST_BYTES = 256 << 10
REQUEST_TIMEOUT_SECONDS = 5
RESPONSE_TIMEOUT_SECONDS = 10
MAX_CONNECTION_COUNT = 384
"""Above this count only users without a connection are admitted, so that the daemon keeps file descriptors."""
NAME_CACHE_TTL_SECONDS = 60

_PEER_CREDENTIALS = struct.Struct("iII")

log = structlog.get_logger()


class SocketError(OSError):
    """The control socket cannot be opened. The message is shown to the admin."""


class _ControlRequest(BaseModel):
    name: str
    parameters: dict[str, Any] = {}


async def serve_control(
    scheduler: Scheduler,
    path: Path,
    *,
    router: RequestRouter | None = None,
    task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve the control socket at `path` until cancelled."""
    handler = _SocketHandler(router or RequestRouter(scheduler))
    with _open_listening_socket(path) as listening_socket:
        listener = GuardedListener(
            listening_socket,
            handler.admit_stream,
            lambda error: log.warning("control_accept_failed", problem=str(error)),
        )
        await trio.serve_listeners(handler.serve_stream, [listener], task_status=task_status)


@contextmanager
def _open_listening_socket(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listening_socket:
        try:
            _remove_stale_socket(path)
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
                path.parent.chmod(0o755)
            listening_socket.bind(str(path))
            # Every user may connect. Requests are authorized by the peer's uid.
            path.chmod(0o666)
            listening_socket.listen(128)
            inode = path.stat().st_ino
        except OSError as error:
            cause = error.strerror or error
            raise SocketError(f"cannot listen on {path}: {cause}; SCHEDD_SOCKET can name another path") from None
        try:
            yield listening_socket
        finally:
            with suppress(OSError):
                if path.stat().st_ino == inode:
                    path.unlink()


def _remove_stale_socket(path: Path) -> None:
    """Remove `path` if it is a socket without a listener. Raise OSError if anything else exists there."""
    if not path.exists():
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError("it exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError("another schedd is listening there")
    path.unlink()


class _SocketHandler:
    def __init__(self, router: RequestRouter) -> None:
        self._router = router
        self._connection_counts: Counter[int] = Counter()
        self._response_semaphores = CallerSemaphores(capacity=4)
        self._name_cache: dict[int, tuple[float, str, str]] = {}
        """By uid: the expiry time, the user name and the group name."""
        # A directory service can hang, so lookups must not use up trio's default limiter, which planning needs.
        self._lookup_limiter = trio.CapacityLimiter(8)

    async def admit_stream(self, stream: trio.SocketStream) -> bool:
        uid = _get_peer_uid(stream)
        count = self._connection_counts[uid]
        if count < MAX_REQUESTS_PER_CLIENT and (not count or self._connection_counts.total() < MAX_CONNECTION_COUNT):
            self._connection_counts[uid] += 1
            return True
        async with stream:
            await _send_error(stream, BusyError(f"you already have {count} requests in progress"))
        await self._router.throttle_request(None)
        return False

    async def serve_stream(self, stream: trio.SocketStream) -> None:
        uid = _get_peer_uid(stream)
        try:
            await self._handle_request(stream, uid)
        except RequestError as error:
            await _send_error(stream, error)
        except Exception:
            log.exception("control_request_failed", uid=uid)
            await _send_error(stream, InternalError())
        finally:
            self._connection_counts[uid] -= 1

    async def _handle_request(self, stream: trio.SocketStream, uid: int) -> None:
        try:
            request = await self._receive_request(stream, uid)
        except RequestError:
            await self._router.throttle_request(uid)
            raise
        caller = Caller.from_peer(uid, *await self._get_names(uid), self._router.scheduler.config)
        if request.name in COMMANDS:
            response = await self._router.handle_command(request.name, request.parameters, caller)
            await _send_response(stream, *response.parts)
            for callback in response.after_response:
                callback()
            return
        # The semaphore is held while sending, which bounds the memory used by a client that does not read.
        async with self._response_semaphores.acquire(uid):
            response = await self._router.handle_query(request.name, request.parameters, caller)
            await _send_response(stream, *response.parts)

    async def _receive_request(self, stream: trio.SocketStream, uid: int) -> _ControlRequest:
        line = bytearray()
        with trio.move_on_after(REQUEST_TIMEOUT_SECONDS) as timeout_scope, suppress(trio.BrokenResourceError):
            async for chunk in stream:
                line += chunk
                if len(line) > MAX_REQUEST_BYTES:
                    raise RequestError(f"the request is larger than {MAX_REQUEST_BYTES >> 10} kB")
                if b"\n" in chunk:
                    break
                await self._router.throttle_request(uid)
        if timeout_scope.cancelled_caught:
            raise RequestError(f"no complete request was received within {REQUEST_TIMEOUT_SECONDS} s")
        try:
            return _ControlRequest.model_validate_json(line)
        except ValidationError:
            raise RequestError('a request is one line of JSON: {"name": ..., "parameters": {...}}') from None

    async def _get_names(self, uid: int) -> tuple[str, str]:
        cached = self._name_cache.get(uid)
        if cached is None or cached[0] < trio.current_time():
            names = await trio.to_thread.run_sync(
                _look_up_names, uid, abandon_on_cancel=True, limiter=self._lookup_limiter
            )
            cached = self._name_cache[uid] = (trio.current_time() + NAME_CACHE_TTL_SECONDS, *names)
        return cached[1:]


def _get_peer_uid(stream: trio.SocketStream) -> int:
    credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, uid, _ = _PEER_CREDENTIALS.unpack(credentials)
    return int(uid)


def _look_up_names(uid: int) -> tuple[str, str]:
    """Return the user name and the primary group name of `uid`."""
    user, group = f"#{uid}", ""
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        user = account.pw_name
        group = grp.getgrgid(account.pw_gid).gr_name
    return user, group


async def _send_error(stream: trio.SocketStream, error: RequestError) -> None:
    await _send_response(stream, json.dumps({"error": str(error), "status": error.status}).encode())


async def _send_response(stream: trio.SocketStream, *parts: bytes | memoryview) -> None:
    with trio.move_on_after(RESPONSE_TIMEOUT_SECONDS), suppress(trio.BrokenResourceError):
        for part in parts:
            await stream.send_all(part)
