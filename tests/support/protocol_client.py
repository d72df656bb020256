"""A minimal protocol client, and a running mock for it to connect to."""

from contextlib import asynccontextmanager

import trio

import protocol
from protocol import requests
from schedd.mock import MockServer

EPOCH = 1_800_000_000
TORQUE_DIALECTS = ["torque-2.1", "torque-2.5", "torque-6.1"]
ALL_DIALECTS = [*TORQUE_DIALECTS, "openpbs"]


class ProtocolTestClient:
    def __init__(self, server, stream):
        self.dialect = server.dialect
        self.stream = stream
        self.decoder = protocol.ReplyDecoder(server.dialect)

    async def send_request(self, request):
        await self.stream.send_all(protocol.encode_request(self.dialect, "root", request))

    async def receive_reply(self):
        """Return the next reply, or None if the server has closed the connection."""
        while (reply := self.decoder.next_reply()) is None:
            if not (data := await self.stream.receive_some()):
                return None
            self.decoder.feed(data)
        return reply

    async def get_reply(self, request):
        await self.send_request(request)
        return await self.receive_reply()

    async def get_failure(self, request):
        code = (await self.get_reply(request)).code
        return self.dialect.failure(code) if code else None

    async def get_status(self, request):
        return {entry.name: entry.attributes for entry in (await self.get_reply(request)).objects}

    async def run_job(self, job, request_type=requests.AsyncRunJob, **cores):
        template = "({}:ncpus={})" if self.dialect.framed else "{}:ppn={}"
        return await self.get_failure(
            request_type(job.id, "+".join(template.format(*node_cores) for node_cores in cores.items()))
        )


async def connect_client(server):
    return ProtocolTestClient(server, await server.connect())


@asynccontextmanager
async def serve_mock(dialect="torque-2.5", node_count=2, **options):
    server = MockServer(dialect, epoch=EPOCH, **options)
    server.add_nodes(node_count, cores=4)
    async with trio.open_nursery() as nursery:
        await nursery.start(server.run)
        yield server, await connect_client(server)
        nursery.cancel_scope.cancel()
