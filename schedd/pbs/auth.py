"""The methods of authenticating a connection to a server."""

import grp
import os
import pwd
import shutil
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from protocol import Dialect, FrameKind, Request, encode_frame, requests
from schedd.pbs.address import PrivilegedConnector, ServerAddress, connect_unprivileged, get_external_address
from schedd.pbs.connection import Connector, ServerConnection
from schedd.resource_manager import FailureSource, RequestFailedError, RequestFailure

PRIVILEGED_PORT_METHOD = "privileged port"
TRQAUTHD_SOCKET = Path("/tmp/trqauthd-unix")

# These are rarely on the PATH of a user other than root.
_PROGRAM_DIRECTORIES = ("/usr/local/sbin", "/usr/sbin", "/opt/pbs/sbin")


class AuthMethod(NamedTuple):
    name: str
    connect: Connector
    authenticate: Callable[[ServerConnection, float], Awaitable[None]]
    """Takes the new connection and a timeout in seconds, and raises RequestFailedError."""
    has_user_rights_only: bool = False
    """The connection has only the rights that the server has granted to schedd's user."""


def get_user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def create_null_auth_method(connect: Connector) -> AuthMethod:
    return AuthMethod("nothing", connect, _send_connect)


def list_auth_methods(address: ServerAddress, dialect: Dialect) -> Sequence[AuthMethod]:
    """Return the methods that this host has for a `dialect` server at `address`, in order of preference."""
    connect = partial(connect_unprivileged, address)
    create_user_method = partial(AuthMethod, connect=connect, has_user_rights_only=True)
    methods = [AuthMethod(PRIVILEGED_PORT_METHOD, PrivilegedConnector(address), _authenticate_by_port)]
    if dialect.is_openpbs or dialect.header_version == 1:
        if program := _find_program("pbs_iff"):
            authenticate = partial(_authenticate_by_pbs_iff, program, address)
            methods.append(create_user_method("pbs_iff", authenticate=authenticate))
    elif TRQAUTHD_SOCKET.exists():
        methods.append(create_user_method("trqauthd", authenticate=partial(_authenticate_by_trqauthd, address)))
    if dialect.is_openpbs and (program := _find_program("munge")):
        methods.append(create_user_method("munge", authenticate=partial(_authenticate_by_munge, program)))
    return [*methods, create_null_auth_method(connect)]


def _find_program(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *_PROGRAM_DIRECTORIES]))


def _create_auth_error(message: str) -> RequestFailedError:
    return RequestFailedError(RequestFailure(FailureSource.CREDENTIALS, message))


def _get_socket(connection: ServerConnection) -> trio.socket.SocketType:
    assert isinstance(connection.stream, trio.SocketStream)
    return connection.stream.socket


async def _send_checked(connection: ServerConnection, request: Request, timeout: float) -> None:
    reply = await connection.send_request(request, timeout)
    if reply.code:
        raise _create_auth_error(f"{connection.dialect.failure(reply.code).wording} ({reply.code})")


async def _send_connect(connection: ServerConnection, timeout: float) -> None:
    if connection.dialect.is_openpbs:
        await _send_checked(connection, requests.Connect(), timeout)


async def _authenticate_by_port(connection: ServerConnection, timeout: float) -> None:
    if connection.dialect.is_openpbs:
        port = _get_socket(connection).getsockname()[1]
        await _send_checked(connection, requests.Authenticate("resvport", port), timeout)


async def _run_program(command: list[str], pass_fds: tuple[int, ...] = ()) -> bytes:
    try:
        process = await trio.run_process(
            command, stdin=subprocess.DEVNULL, capture_stdout=True, capture_stderr=True, check=False, pass_fds=pass_fds
        )
    except OSError as error:
        raise _create_auth_error(f"{command[0]} cannot be run: {error.strerror}") from None
    if process.returncode:
        error_output = process.stderr.decode(errors="replace").strip()
        raise _create_auth_error(error_output or f"{command[0]} exited with status {process.returncode}")
    return process.stdout


async def _authenticate_by_pbs_iff(
    program: str, address: ServerAddress, connection: ServerConnection, timeout: float
) -> None:
    await _send_connect(connection, timeout)
    address, descriptor = await get_external_address(address), _get_socket(connection).fileno()
    result_code = await _run_program([program, address.host, str(address.port), str(descriptor)], (descriptor,))
    if result_code != bytes(4):
        raise _create_auth_error(f"the server rejected the authentication request of {program}")


async def _authenticate_by_trqauthd(address: ServerAddress, connection: ServerConnection, timeout: float) -> None:
    address = await get_external_address(address)
    host, user, port = address.host, connection.user, _get_socket(connection).getsockname()[1]
    request = f"1|{len(host)}|{host}|{address.port}|1|{len(user)}|{user}|{os.getpid()}|{port}|"
    reply = b""
    try:
        async with await trio.open_unix_socket(TRQAUTHD_SOCKET) as stream:
            await stream.send_all(request.encode())
            while reply.count(b"|") < 3 and (chunk := await stream.receive_some()):
                reply += chunk
    except (OSError, trio.BrokenResourceError) as error:
        raise _create_auth_error(f"{TRQAUTHD_SOCKET} does not answer: {error}") from None
    if not reply.startswith(b"0|"):
        error_message = reply.decode(errors="replace").strip("|").rpartition("|")[2]
        raise _create_auth_error(error_message or f"{TRQAUTHD_SOCKET} sent no result")


async def _authenticate_by_munge(program: str, connection: ServerConnection, timeout: float) -> None:
    try:
        group = grp.getgrgid(os.getgid()).gr_name
    except KeyError:
        raise _create_auth_error(f"group {os.getgid()} has no name") from None
    credential = await _run_program([program, "--string", f"{connection.user}:{group}"])
    await _send_connect(connection, timeout)
    await _send_checked(connection, requests.Authenticate("munge"), timeout)
    frame = encode_frame(credential.strip() + b"\0", FrameKind.CREDENTIAL)
    reply = await connection.exchange_bytes("the munge credential", frame, connection.decoder.next_frame, timeout)
    if reply.kind != FrameKind.ACCEPTED:
        raise _create_auth_error(reply.payload.decode(errors="replace").strip("\0"))
