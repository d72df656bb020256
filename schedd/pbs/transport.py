"""Stream I/O with a deadline, and a fast path for a server that replies at once.

An iteration makes up to thousands of exchanges, and a trio cancel scope and wait cost more CPU time than the system
calls of one. A socket is therefore written and read directly while the server is fast. docs/performance.md has the
measured gain.
"""

import os
import select

import trio

_FAST_REPLY_MILLISECONDS = 1
"""If the last reply arrived within this time, the wait for the next may block the event loop for as long."""


class StreamTransport:
    """`send` and `receive` raise `trio.TooSlowError` after `deadline`, which is on trio's clock."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._socket = stream.socket if isinstance(stream, trio.SocketStream) else None
        self._was_reply_fast = False
        self._poller = select.poll()
        if self._socket:
            self._poller.register(self._socket, select.POLLIN)

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    async def send(self, data: bytes, deadline: float) -> None:
        try:
            data = data[os.write(self._socket.fileno(), data) :] if self._socket else data
        except BlockingIOError:
            pass
        except OSError as error:
            raise trio.BrokenResourceError from error
        if data:
            with trio.fail_at(deadline):
                await self._stream.send_all(data)

    async def receive(self, max_bytes: int, deadline: float) -> bytes:
        """Return up to `max_bytes`, or b"" at end of file."""
        start_time = trio.current_time()
        if self._socket and self._was_reply_fast and start_time < deadline:
            # The other connections send during this checkpoint, so one blocking poll covers all their replies.
            await trio.lowlevel.checkpoint()
            if self._poller.poll(_FAST_REPLY_MILLISECONDS):
                try:
                    return os.read(self._socket.fileno(), max_bytes)
                except BlockingIOError:
                    pass
                except OSError as error:
                    raise trio.BrokenResourceError from error
        with trio.fail_at(deadline):
            data = bytes(await self._stream.receive_some(max_bytes))
        self._was_reply_fast = trio.current_time() - start_time < _FAST_REPLY_MILLISECONDS / 1000
        return data
