"""One request to the daemon, over its control socket or over HTTP."""

import json
import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
lazy from http.client import HTTPException
lazy from urllib.error import HTTPError
lazy from urllib.parse import urlencode
lazy from urllib.request import ProxyHandler, build_opener

from schedd.control.address import list_socket_paths

QUERY_TIMEOUT_SECONDS = 30
ACTION_TIMEOUT_SECONDS = 600
"""An action may send one pbs_server request per job, sequentially."""


class CommandError(Exception):
    """A failed command. The message is printed for the user."""


def send_request(name: str, parameters: Mapping[str, Any], *, is_action: bool) -> bytes:
    """Send the request `name` with `parameters`, and return the response body. An action needs the socket."""
    url = os.environ.get("SCHEDD_URL")
    if url and not is_action:
        return _send_http_request(url, name, parameters)
    if url and not os.environ.get("SCHEDD_SOCKET"):
        raise CommandError(f"SCHEDD_URL can only read: run {name} on the scheduler's host, without SCHEDD_URL")
    return _send_socket_request(name, parameters, ACTION_TIMEOUT_SECONDS if is_action else QUERY_TIMEOUT_SECONDS)


def require_local_host(host: str) -> None:
    """Raise CommandError unless `host`, Maui's `--host`, is this machine or SCHEDD_URL is set."""
    if os.environ.get("SCHEDD_URL") or host.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return
    try:
        family, socket_type, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket_type) as probe:
            probe.bind(address)
    except OSError, UnicodeError:
        raise CommandError(
            f"'{host}' is not this machine; to read from a schedd there, set SCHEDD_URL=http://{host}:PORT"
        ) from None


def _send_socket_request(name: str, parameters: Mapping[str, Any], timeout_seconds: int) -> bytes:
    request = json.dumps({"name": name, "parameters": parameters}).encode() + b"\n"
    failures = []
    for path in list_socket_paths():
        with socket.socket(socket.AF_UNIX) as connection:
            # Unlike `settimeout`, this makes `connect` block while the listen backlog is full.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", timeout_seconds, 0))
            try:
                connection.connect(str(path))
            except OSError as error:
                failures.append(f"{path} ({error.strerror or error})")
                continue
            connection.settimeout(timeout_seconds)
            try:
                return _send_and_receive(connection, request)
            except TimeoutError:
                raise CommandError(f"schedd at {path} did not answer within {timeout_seconds} s") from None
    raise CommandError(
        f"cannot reach schedd at {' or '.join(failures)}. Is the daemon running? "
        "SCHEDD_SOCKET names another socket, and SCHEDD_URL a daemon on another host"
    )


def _send_and_receive(connection: socket.socket, request: bytes) -> bytes:
    # The daemon may reject a request and close before reading all of it. Its response is still readable.
    chunks = []
    with suppress(ConnectionError):
        connection.sendall(request)
    with suppress(ConnectionError):
        while chunk := connection.recv(1 << 20):
            chunks.append(chunk)
    return b"".join(chunks)


def _send_http_request(url: str, name: str, parameters: Mapping[str, Any]) -> bytes:
    if not url.startswith(("http://", "https://")):
        raise CommandError(f"SCHEDD_URL is '{url}': write it as http://HOST:PORT")
    address = f"{url.rstrip('/')}/api/{name}?{urlencode(parameters, errors='replace')}"
    try:
        # Ignore proxy settings: a login node's internet proxy cannot reach the scheduler's host.
        with build_opener(ProxyHandler({})).open(address, timeout=QUERY_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except HTTPError as error:
        with error:
            if error.headers.get_content_type() == "application/json":
                return error.read()
            detail = error.read(200).decode(errors="replace").strip()
        raise CommandError(f"{url} (SCHEDD_URL) answered {error.code}: {detail}") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise CommandError(f"cannot reach schedd at {url} (SCHEDD_URL): {cause}") from None
