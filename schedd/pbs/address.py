"""The server's address, and TCP connections to it."""

import errno
import os
import re
import socket
from contextlib import suppress
from typing import NamedTuple

import trio

DEFAULT_PORT = 15001
PRIVILEGED_PORTS = range(1023, 511, -1)

_ANY_ADDRESS = "0.0.0.0"
_ADDRESS_PATTERN = re.compile(r"(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)(?::(?P<port>\d{1,5}))?", re.ASCII)


class ServerAddress(NamedTuple):
    host: str
    port: int = DEFAULT_PORT

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_address(text: str | None) -> ServerAddress:
    """Parse `HOST[:PORT]`. If `text` is None, use the first server in PBS_DEFAULT, or else localhost."""
    source = "the server's address"
    if text is None:
        source = "PBS_DEFAULT"
        text = os.environ.get(source, "").partition(",")[0].strip() or "localhost"
    match = _ADDRESS_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{source} is {text!r}: write HOST or HOST:PORT, with a name or an IPv4 address")
    port = int(match["port"] or DEFAULT_PORT)
    if not 0 < port < 65536:
        raise ValueError(f"{source} is {text!r}: a port is a number from 1 to 65535")
    return ServerAddress(match["host"], port)


async def connect_unprivileged(address: ServerAddress) -> trio.SocketStream:
    source_ip = await _get_source_address(address)
    return await _connect_socket((source_ip, 0), (await _resolve_host(address.host), address.port))


class PrivilegedConnector:
    """Connects from a privileged port. It resolves names only once, so replace it if the server may have moved."""

    def __init__(self, address: ServerAddress) -> None:
        self._address = address
        self._ip_addresses: tuple[str, str] | None = None

    async def __call__(self) -> trio.SocketStream:
        """Raise PermissionError if this process may not bind a privileged port."""
        if self._ip_addresses is None:
            self._ip_addresses = await _get_source_address(self._address), await _resolve_host(self._address.host)
        source_ip, server_ip = self._ip_addresses
        for port in PRIVILEGED_PORTS:
            try:
                return await _connect_socket((source_ip, port), (server_ip, self._address.port))
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                    raise
        raise OSError(errno.EADDRINUSE, "every privileged port of this host is in use")


async def get_external_address(address: ServerAddress) -> ServerAddress:
    """Return `address` for an authentication helper, whose connection must have the same source address as schedd's."""
    source_ip = await _get_source_address(address)
    return address if source_ip == _ANY_ADDRESS else address._replace(host=source_ip)


async def _get_source_address(address: ServerAddress) -> str:
    # The server grants rights by host name, and does not recognise `localhost` as its own host.
    if address.host == "localhost":
        with suppress(OSError), socket.socket() as test_socket:
            host_ip = await _resolve_host(socket.gethostname())
            test_socket.bind((host_ip, 0))
            if not host_ip.startswith("127."):
                return host_ip
    return _ANY_ADDRESS


async def _resolve_host(host: str) -> str:
    # PBS servers listen only on IPv4.
    try:
        results = await trio.socket.getaddrinfo(host, None, trio.socket.AF_INET, trio.socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise socket.gaierror(error.errno, f"{host}: {error.strerror}") from None
    return str(results[0][4][0])


async def _connect_socket(source: tuple[str, int], target: tuple[str, int]) -> trio.SocketStream:
    client_socket = trio.socket.socket()
    try:
        if source[1]:
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await client_socket.bind(source)
        await client_socket.connect(target)
    except BaseException:
        client_socket.close()
        raise
    return trio.SocketStream(client_socket)
