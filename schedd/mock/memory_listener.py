"""An in-memory wake-up listener, for a daemon and a mock that share a fake clock."""

import math

import trio
import trio.testing


class MemoryListener(trio.abc.Listener[trio.abc.Stream]):
    def __init__(self) -> None:
        self._send_channel, self._receive_channel = trio.open_memory_channel[trio.abc.Stream](math.inf)

    async def connect(self) -> trio.abc.Stream:
        server_stream, client_stream = trio.testing.memory_stream_pair()
        await self._send_channel.send(server_stream)
        return client_stream

    async def accept(self) -> trio.abc.Stream:
        return await self._receive_channel.receive()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
