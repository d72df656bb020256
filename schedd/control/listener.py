"""The listener that the control socket and the HTTP server pass to `trio.serve_listeners`."""

import socket
from collections.abc import Awaitable, Callable

import trio

ACCEPT_RETRY_SECONDS = 1


class GuardedListener(trio.abc.Listener[trio.SocketStream]):
    """Returns only the connections for which `admit_stream` is true, and retries after any error of accept().

    `admit_stream` closes a connection that it rejects. No other connection is accepted while it runs.
    """

    def __init__(
        self,
        listening_socket: socket.socket,
        admit_stream: Callable[[trio.SocketStream], Awaitable[bool]],
        log_error: Callable[[OSError], object],
    ) -> None:
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening_socket))
        self._admit_stream, self._log_error = admit_stream, log_error

    async def accept(self) -> trio.SocketStream:
        while True:
            try:
                stream = await self._listener.accept()
            except OSError as error:
                self._log_error(error)
                await trio.sleep(ACCEPT_RETRY_SECONDS)
            else:
                if await self._admit_stream(stream):
                    return stream

    async def aclose(self) -> None:
        await self._listener.aclose()
