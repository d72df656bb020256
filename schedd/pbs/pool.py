"""A pool of authenticated connections, with detection of the server's dialect.

The pool never sleeps or backs off. It sends a request a second time only if the request is read-only or the first
attempt cannot have been executed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import structlog
import trio

from protocol import (
    NOTHING_VOLATILE,
    TORQUE_6_1,
    Dialect,
    Failure,
    ProtocolError,
    Reply,
    Request,
    StatusObject,
    Volatile,
    dialect_of_first_reply,
    encode_request,
    refine_dialect,
    wanted,
)
from protocol.replies import SelectReply, StatusReply
from protocol.requests import Manager, StatusServer
from schedd.pbs.auth import AuthMethod, get_user_name
from schedd.pbs.connection import (
    ConnectionClosedError,
    Connector,
    ServerConnection,
    ServerUnreachableError,
    classify_error_reply,
    format_rights_error,
)
from schedd.resource_manager import FailureSource, RequestFailedError, RequestFailure

log = structlog.get_logger()

_MAX_IDLE_SECONDS = 240
"""Firewalls drop an idle connection without notifying either end."""
_VERSION_REQUEST = StatusServer("", wanted("pbs_version"))
_OLD_RIGHTS_ERROR_CODES = (15008, 15009, 15019, 15020)
"""These mean missing rights in TORQUE before 2.5.3, which cannot be ruled out until the version is known."""
_LISTING_RESULTS = (None, Failure.NO_NODES, Failure.UNKNOWN_ATTRIBUTE)
"""The possible results of listing all objects. Any other reply may belong to a different request."""


class ServerIdentity(NamedTuple):
    dialect: Dialect
    version: str
    auth_method: AuthMethod

    @property
    def release(self) -> tuple[Dialect, str]:
        return self.dialect, self.version


class _StaleConnectionError(Exception):
    """The connection became unusable while idle, and the request can safely be sent on another."""


class ConnectionPool:
    def __init__(
        self, connect: Connector, auth_methods: Callable[[Dialect], Sequence[AuthMethod]], timeout: float, size: int
    ) -> None:
        self.timeout = timeout
        self.user = get_user_name()
        self.identity: ServerIdentity | None = None
        """The last detected identity. It is a new object whenever the server may have been restarted."""
        self.check_may_send: Callable[[], None] = lambda: None
        """Called immediately before each request that changes a job. It raises RequestFailedError to prevent it."""
        self._is_identity_current = False
        self._is_connection_logged = False
        self._connect = connect
        self._list_auth_methods = auth_methods
        self._semaphore = trio.Semaphore(size)
        self._identity_lock = trio.Lock()
        self._idle_connections: list[ServerConnection] = []
        self._last_unreachable_error: ServerUnreachableError | None = None

    @property
    def dialect(self) -> Dialect:
        """Available once `identify_server` has succeeded."""
        assert self.identity
        return self.identity.dialect

    @property
    def is_openpbs(self) -> bool:
        return self.identity is not None and self.identity.dialect.is_openpbs

    async def identify_server(self) -> ServerIdentity:
        """Return the server's identity, detecting it again if the server may have been restarted."""
        await self._close_stale_connections()
        if self.identity and self._is_identity_current:
            return self.identity
        previous_error = self._last_unreachable_error
        async with self._identity_lock:
            if self.identity and self._is_identity_current:
                return self.identity
            self._check_reachable(previous_error)
            await self.aclose()
            try:
                identity, connection = await self._detect_identity()
            except RequestFailedError as error:
                self._record_error(error, invalidate_identity=True)
                raise
            self._idle_connections.append(connection)
            if not self._is_connection_logged or not self.identity or identity.release != self.identity.release:
                dialect, version, auth_method = identity
                log.info("server_connected", dialect=dialect.name, version=version, authorised_by=auth_method.name)
            self.identity, self._is_identity_current, self._is_connection_logged = identity, True, True
            return identity

    async def send_request(
        self,
        request: Request,
        previous: Sequence[StatusObject] = (),
        volatile: Volatile = NOTHING_VOLATILE,
        max_wait_seconds: float | None = None,
    ) -> Reply:
        """Return the reply to `request`, which must have been built for `dialect`.

        Raise `trio.TooSlowError` `max_wait_seconds` after sending. Unlike `timeout`, that is not a server failure.
        """
        previous_error = self._last_unreachable_error
        try_request = partial(self._try_request, request, previous, volatile, max_wait_seconds, self.is_openpbs)
        # `async with` would add a pass through the event loop to each of an iteration's many requests.
        try:
            self._semaphore.acquire_nowait()
        except trio.WouldBlock:
            await self._semaphore.acquire()
        try:
            self._check_reachable(previous_error)
            try:
                return await try_request(can_retry=True)
            except _StaleConnectionError:
                return await try_request(can_retry=False)
        finally:
            self._semaphore.release()

    async def send_pipelined(self, *requests: Request) -> list[Reply]:
        """Send `requests` in one write, which only OpenPBS accepts, and return their replies."""
        async with self._semaphore:
            await self.identify_server()
            connection = self._idle_connections.pop() if self._idle_connections else await self.open_connection()
            try:
                return await connection.send_pipelined(requests, self.timeout)
            except RequestFailedError as error:
                self._record_error(error, invalidate_identity=isinstance(error, ConnectionClosedError))
                raise
            finally:
                await self._release_connection(connection)

    async def fetch_attributes(self, request: Request) -> Mapping[str, str]:
        """Return the attributes of the one object that the status `request` lists."""
        objects = self.check_listing(await self.send_request(request), "its attributes").objects
        return next((status.attributes for status in objects), {})

    def check_reply(self, reply: Reply, operation: str) -> None:
        """Raise RequestFailedError, with a message that names `operation`, if `reply` has an error code."""
        if reply.code:
            failure = classify_error_reply(self.dialect, reply, self.user)
            if failure.source is not FailureSource.CREDENTIALS:
                message = f"the server refused to {operation}: {failure.message}"
                failure = failure._replace(source=FailureSource.SERVER, message=message)
            raise RequestFailedError(failure)

    def check_listing(self, reply: Reply, subject: str) -> StatusReply:
        """Return `reply` to a status request for `subject`. Raise RequestFailedError if it is an error."""
        self.check_reply(reply, f"list {subject}")
        return reply if isinstance(reply, StatusReply) else StatusReply(())

    async def open_connection(self) -> ServerConnection:
        """Return a new authenticated connection, which the caller must close."""
        identity = await self.identify_server()
        try:
            return await self._open_authenticated(identity.dialect, identity.auth_method)
        except RequestFailedError as error:
            self._record_error(error, invalidate_identity=True)
            if error.failure.source is FailureSource.CREDENTIALS:
                message = format_rights_error(f"{identity.auth_method.name}: {error}", self.user)
                raise RequestFailedError(RequestFailure(FailureSource.CREDENTIALS, message)) from None
            raise

    async def aclose(self) -> None:
        while self._idle_connections:
            await self._idle_connections.pop().aclose()

    def _check_reachable(self, previous_error: ServerUnreachableError | None) -> None:
        """Fail if the server became unreachable after `previous_error`, so that queued requests do not all time out."""
        if self._last_unreachable_error is not previous_error:
            message = f"not sent, because {self._last_unreachable_error}"
            raise RequestFailedError(RequestFailure(FailureSource.SERVER, message))

    async def _try_request(
        self,
        request: Request,
        previous: Sequence[StatusObject],
        volatile: Volatile,
        max_wait_seconds: float | None,
        is_openpbs: bool,
        can_retry: bool,
    ) -> Reply:
        """Send `request` once. With `can_retry`, raise _StaleConnectionError if it is safe to send it again."""
        idle_connections = self._idle_connections
        if not self._is_identity_current or (idle_connections and _is_stale(idle_connections[-1])):
            await self.identify_server()
        is_reused = bool(idle_connections)
        connection = idle_connections.pop() if is_reused else await self.open_connection()
        is_read_only = request.reply_type in (StatusReply, SelectReply)
        # The lease itself is written with Manager requests.
        if not is_read_only and not isinstance(request, Manager):
            try:
                self.check_may_send()
            except RequestFailedError:
                idle_connections.append(connection)
                raise
        try:
            if connection.dialect.is_openpbs != is_openpbs:
                message = f"the server at this address has changed to {connection.dialect.name}"
                raise RequestFailedError(RequestFailure(FailureSource.SERVER, message))
            with trio.fail_after(max_wait_seconds) if max_wait_seconds else nullcontext():
                reply = await connection.send_request(request, self.timeout, previous, volatile)
        except RequestFailedError as error:
            await connection.aclose()
            is_closed = isinstance(error, ConnectionClosedError)
            if can_retry and is_closed and is_reused and (is_read_only or error.failure.source is FailureSource.SERVER):
                self._is_identity_current = False
                raise _StaleConnectionError from None
            self._record_error(error, invalidate_identity=is_closed or not is_reused)
            raise
        except BaseException:
            await connection.aclose()
            raise
        failure = connection.dialect.failure(reply.code) if reply.code else None
        if is_read_only and not getattr(request, "name", "") and failure not in _LISTING_RESULTS:
            connection.is_usable = False
        await self._release_connection(connection)
        if failure is Failure.EXPIRED_CREDENTIAL and can_retry:
            await self.aclose()
            raise _StaleConnectionError
        if failure in (Failure.BAD_CREDENTIAL, Failure.HOST_NOT_ALLOWED):
            self._is_identity_current = False
        return reply

    async def _release_connection(self, connection: ServerConnection) -> None:
        if connection.is_usable:
            self._idle_connections.append(connection)
        else:
            await connection.aclose()

    async def _close_stale_connections(self) -> None:
        while self._idle_connections and _is_stale(self._idle_connections[-1]):
            connection = self._idle_connections.pop()
            if connection.is_closed_by_server:
                self._is_identity_current = False
            await connection.aclose()

    def _record_error(self, error: RequestFailedError, invalidate_identity: bool) -> None:
        if isinstance(error, ServerUnreachableError):
            self._last_unreachable_error = error
        if self._is_connection_logged:
            log.warning("server_disconnected" if invalidate_identity else "connection_replaced", cause=str(error))
        if invalidate_identity:
            self._is_identity_current = self._is_connection_logged = False

    async def _detect_identity(self) -> tuple[ServerIdentity, ServerConnection]:
        """Return the identity and a connection, using the first authentication method that the server accepts."""
        dialect = await self._detect_dialect()
        causes = []
        code = None
        for auth_method in self._list_auth_methods(dialect):
            try:
                connection = await self._open_authenticated(dialect, auth_method)
                try:
                    version = await self._fetch_version(connection)
                except BaseException:
                    await connection.aclose()
                    raise
            except RequestFailedError as error:
                if error.failure.source is not FailureSource.CREDENTIALS:
                    raise
                causes.append(f"with {auth_method.name}: {error}")
                code = error.failure.code
            else:
                connection.dialect = refine_dialect(dialect, version)
                return ServerIdentity(connection.dialect, version, auth_method), connection
        message = format_rights_error("; ".join(causes), self.user)
        raise RequestFailedError(RequestFailure(FailureSource.CREDENTIALS, message, code))

    async def _fetch_version(self, connection: ServerConnection) -> str:
        try:
            reply = await connection.send_request(_VERSION_REQUEST, self.timeout)
        except RequestFailedError as error:
            raise type(error)(error.failure._replace(source=FailureSource.SERVER)) from None
        if isinstance(reply, StatusReply) and not reply.code:
            return "".join(server.attributes.get("pbs_version", "") for server in reply.objects)
        failure = classify_error_reply(connection.dialect, reply, self.user)
        if failure.source is FailureSource.CREDENTIALS or reply.code in _OLD_RIGHTS_ERROR_CODES:
            message = f"{getattr(reply, 'text', '') or 'refused'} ({reply.code})"
            raise RequestFailedError(RequestFailure(FailureSource.CREDENTIALS, message, reply.code))
        raise RequestFailedError(failure._replace(source=FailureSource.SERVER))

    async def _detect_dialect(self) -> Dialect:
        message = f"the server did not answer within {self.timeout:g} s"
        with trio.move_on_after(self.timeout):
            stream = await _open_stream(self._connect)
            try:
                await stream.send_all(encode_request(TORQUE_6_1, self.user, _VERSION_REQUEST))
                received = b""
                while chunk := await stream.receive_some():
                    received += chunk
                    if dialect := dialect_of_first_reply(received):
                        return dialect
                raise trio.BrokenResourceError
            except trio.BrokenResourceError:
                message = "the server closed the connection without replying"
            except ProtocolError as error:
                message = f"the peer is not a PBS server: {error.problem}"
            finally:
                await trio.aclose_forcefully(stream)
        raise ServerUnreachableError(RequestFailure(FailureSource.SERVER, message))

    async def _open_authenticated(self, dialect: Dialect, auth_method: AuthMethod) -> ServerConnection:
        with trio.move_on_after(self.timeout):
            connection = ServerConnection(await _open_stream(auth_method.connect), dialect, self.user)
            try:
                await auth_method.authenticate(connection, self.timeout)
            except BaseException as error:
                await connection.aclose()
                # The caller's own request has not been sent, so its outcome is not in doubt.
                if isinstance(error, RequestFailedError) and error.failure.source is FailureSource.NO_ANSWER:
                    raise type(error)(error.failure._replace(source=FailureSource.SERVER)) from None
                raise
            return connection
        message = f"connecting with {auth_method.name} took more than {self.timeout:g} s"
        raise ServerUnreachableError(RequestFailure(FailureSource.SERVER, message))


def _is_stale(connection: ServerConnection) -> bool:
    return connection.is_closed_by_server or trio.current_time() - connection.last_use_time > _MAX_IDLE_SECONDS


async def _open_stream(connect: Connector) -> trio.abc.Stream:
    try:
        return await connect()
    except PermissionError:
        message = "this process is not permitted to open the connection"
        raise RequestFailedError(RequestFailure(FailureSource.CREDENTIALS, message)) from None
    except OSError as error:
        message = f"the server cannot be reached: {error.strerror or error}"
        raise ServerUnreachableError(RequestFailure(FailureSource.SERVER, message)) from None
