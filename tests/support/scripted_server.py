"""A stub server that replies with exactly what a test specifies, valid or not, and a client connected to it."""

from collections import defaultdict
from contextlib import asynccontextmanager

import trio
import trio.testing

import protocol
from protocol import StatusObject, replies, requests
from schedd.pbs import PbsClient
from schedd.pbs.auth import create_null_auth_method

VERSIONS = {"torque-2.1": "2.1.8", "torque-2.5.0": "2.5.1", "torque-2.5": "2.5.13", "torque-6.1": "6.1.3"}
# Types and flags as OpenPBS 23.06 lists them; those from ngpus on are site-defined.
RESOURCES = {
    "ncpus": ("1", "181311"),
    "mem": ("5", "181311"),
    "walltime": ("1", "3135"),
    "nodect": ("1", "16437"),
    "mpiprocs": ("1", "147519"),
    "host": ("3", "132159"),
    "vnode": ("3", "132159"),
    "ngpus": ("1", "180287"),
    "licences": ("1", "16447"),
    "generation": ("1", "131135"),
    "rack": ("3", "131135"),
    "apps": ("4", "131135"),
    "fast": ("11", "131135"),
}
DISCONNECT, NO_REPLY = "disconnect", "no reply"


class ScriptedServer:
    """Each listing is a dict of attributes by name. `script[request type]` overrides the next replies."""

    def __init__(self, dialect, nursery, has_user_rights_only):
        self.dialect = protocol.DIALECTS[dialect]
        self.server = {"pbs_version": VERSIONS.get(dialect, "23.06.06"), "scheduling": "True"}
        self.queues = {"batch": {"queue_type": "Execution", "started": "True"}}
        self.scheduler, self.nodes, self.jobs, self.reservations = {}, {}, {}, {}
        self.script = defaultdict(list)
        self.unknown_attributes = set()
        self.received_requests = []
        self._nursery = nursery
        auth_method = create_null_auth_method(self._open_stream)._replace(has_user_rights_only=has_user_rights_only)
        self.client = PbsClient(self._open_stream, auth_methods=lambda _: [auth_method])

    def add_job(self, job_id, state="Q", resources=None, **attributes):
        resource_list = {f"Resource_List.{name}": value for name, value in (resources or {}).items()}
        defaults = {"job_state": state, "Job_Owner": "ann@login", "egroup": "staff", "queue": "batch"}
        self.jobs[job_id] = defaults | resource_list | attributes

    def queue_error(self, request_type, code, text="refused"):
        self.script[request_type].append(replies.TextReply(text, code=code))

    def list_requests(self, request_type):
        return [request for request in self.received_requests if isinstance(request, request_type)]

    async def poll_job(self, job_id):
        return (await self.client.poll_status()).jobs.get(job_id)

    async def poll_node(self, name):
        return next(node for node in (await self.client.poll_status()).nodes if node.name == name)

    async def _open_stream(self):
        server_stream, client_stream = trio.testing.memory_stream_pair()
        self._nursery.start_soon(self._serve_connection, server_stream)
        return client_stream

    async def _serve_connection(self, stream):
        decoder = protocol.RequestDecoder(self.dialect)
        async with stream:
            async for data in stream:
                decoder.feed(data)
                try:
                    request = decoder.next_request().request
                except protocol.ProtocolError:
                    error_reply = replies.EmptyReply(code=self.dialect.code(protocol.Failure.UNDECODABLE))
                    await stream.send_all(protocol.encode_reply(self.dialect, error_reply))
                    return
                self.received_requests.append(request)
                reply = (self.script[type(request)] or [self._build_default_reply(request)]).pop(0)
                if reply is DISCONNECT:
                    return
                if reply is not NO_REPLY:
                    await stream.send_all(protocol.encode_reply(self.dialect, reply))

    def _build_default_reply(self, request):
        if isinstance(request, requests.SelectJobs):
            return replies.SelectReply(())
        if request.reply_type is not replies.StatusReply:
            return replies.EmptyReply()
        keys = {attribute.key for attribute in request.attributes}
        if keys & self.unknown_attributes:
            return replies.EmptyReply(code=15002)
        resources = {name: {"type": type_code, "flag": flags} for name, (type_code, flags) in RESOURCES.items()}
        listing = {
            requests.StatusServer: {"head": self.server},
            requests.StatusScheduler: {"default": self.scheduler},
            requests.StatusQueue: self.queues,
            requests.StatusNode: self.nodes,
            requests.StatusReservation: self.reservations,
            requests.StatusResource: resources,
        }.get(type(request), self.jobs)
        kind = request.listed_kinds[0]

        def filter_attributes(attributes):
            return {key: value for key, value in attributes.items() if not keys or key.partition(".")[0] in keys}

        names = [name for name in listing if getattr(request, "name", "") in ("", name)]
        return replies.StatusReply([StatusObject.of(kind, name, filter_attributes(listing[name])) for name in names])


@asynccontextmanager
async def open_scripted_server(dialect, has_user_rights_only=False):
    async with trio.open_nursery() as nursery:
        yield ScriptedServer(dialect, nursery, has_user_rights_only)
        nursery.cancel_scope.cancel()
