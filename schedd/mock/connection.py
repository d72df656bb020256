"""Client connections: request framing, dialect-specific behaviour and injected faults."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

import protocol
from protocol import Failure, FrameKind, ObjectKind, Reply, Request, replies, requests
from schedd.mock.cluster import MAX_HISTORY_LENGTH, MockCluster
from schedd.mock.faults import MockFaultTable
from schedd.mock.handlers import SUCCESS_REPLY, MockRequestHandler
from schedd.mock.records import LoggedRequest
from schedd.mock.scenario import FaultSpec
from schedd.mock.status import StatusEncoder
from schedd.mock.values import MockRequestError
from schedd.mock.wakeups import CONNECTION_ERRORS, PendingQrun, SchedulerNotifier


def _is_scheduler_state_change(request: Request) -> bool:
    return (
        isinstance(request, requests.Manager)
        and request.kind == ObjectKind.SCHEDULER
        and any(attribute.key == "state" for attribute in request.attributes)
    )


class MockFrontend:
    """The state that all connections share."""

    def __init__(self, cluster: MockCluster, seed: int) -> None:
        self.cluster = cluster
        self.notifier = SchedulerNotifier(cluster)
        self.faults = MockFaultTable(cluster, seed)
        self.status_encoder = StatusEncoder(cluster)
        self.log: deque[LoggedRequest] = deque(maxlen=MAX_HISTORY_LENGTH)
        self.watchers: list[Callable[[Request], object]] = []
        self.connections: dict[trio.CancelScope, None] = {}
        self.accepted_count = 0
        self.is_up = True
        self.are_clients_privileged = True
        self.busy_seconds = 0.0

    @contextmanager
    def measure_busy_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.busy_seconds += time.perf_counter() - start_time

    async def serve_connection(self, stream: trio.abc.Stream) -> None:
        self.accepted_count += 1
        scope = trio.CancelScope()
        self.connections[scope] = None
        try:
            with scope, suppress(*CONNECTION_ERRORS):
                if self.is_up:
                    await _MockConnection(self, stream, scope).serve_requests()
        finally:
            del self.connections[scope]
            self.notifier.handle_disconnect(scope)
            await trio.aclose_forcefully(stream)


class _MockConnection:
    def __init__(self, frontend: MockFrontend, stream: trio.abc.Stream, scope: trio.CancelScope) -> None:
        self._frontend = frontend
        self._cluster = frontend.cluster
        self._dialect = frontend.cluster.dialect
        self._stream = stream
        self._scope = scope
        self._decoder = protocol.RequestDecoder(self._dialect)
        self._handlers = MockRequestHandler(frontend.cluster, frontend.status_encoder, lambda: frontend.busy_seconds)

    async def serve_requests(self) -> None:
        while self._scope is not self._frontend.notifier.secondary:
            try:
                user, request = await self._receive_request()
                if isinstance(request, requests.Disconnect) or not await self._respond_to_request(user, request):
                    return
            except protocol.ProtocolError as error:
                if not self._cluster.is_torque_6:
                    await self._stream.send_all(
                        protocol.encode_reply(self._dialect, self._build_decode_error_reply(error))
                    )
                    return
                self._decoder = protocol.RequestDecoder(self._dialect)
        await self._frontend.notifier.send_commands(self._stream)

    def _build_decode_error_reply(self, error: protocol.ProtocolError) -> Reply:
        is_unknown_request = isinstance(error, protocol.UnknownRequestError)
        failure = Failure.UNKNOWN_REQUEST if is_unknown_request else Failure.UNDECODABLE
        if self._cluster.is_openpbs:
            return replies.EmptyReply(code=self._dialect.code(failure))
        return self._build_error_reply(MockRequestError(failure, "cannot decode message"))

    def _build_error_reply(self, error: MockRequestError) -> Reply:
        return replies.TextReply(str(error), code=self._dialect.code(error.failure))

    async def _receive_data(self) -> None:
        is_registered = self._scope is self._frontend.notifier.primary
        timeout_seconds = math.inf if is_registered else 600 if self._cluster.is_torque_6 else 900
        self._scope.deadline = trio.current_time() + timeout_seconds
        data = await self._stream.receive_some()
        self._scope.deadline = math.inf
        if not data:
            raise trio.BrokenResourceError
        self._decoder.feed(data)

    async def _receive_request(self) -> protocol.ReceivedRequest:
        while True:
            if self._decoder.pending:
                with self._frontend.measure_busy_time():
                    received = self._decoder.next_request()
                if received is not None:
                    break
            await self._receive_data()
        if self._decoder.pending and not self._cluster.is_openpbs:
            # TORQUE does not support pipelining: it discards the bytes that follow a request.
            self._decoder = protocol.RequestDecoder(self._dialect)
        return received

    async def _respond_to_request(self, user: str, request: Request) -> bool:
        """Execute `request` as `user` and send the reply. Return whether the connection stays open."""
        for watcher in self._frontend.watchers:
            watcher(request)
        fault = self._frontend.faults.select_fault(request)
        if isinstance(request, requests.Authenticate) and request.method == "munge" and fault is None:
            await self._accept_munge()
            return True
        delay_seconds = 0.0
        with self._frontend.measure_busy_time():
            try:
                reply = self._execute_request(user, request, fault)
            except MockRequestError as error:
                reply, delay_seconds = self._build_error_reply(error), error.delay_seconds
        if isinstance(reply, PendingQrun):
            reply = await self._wait_for_qrun_reply(reply)
        code = 0 if isinstance(reply, bytes) else reply.code
        self._frontend.log.append(LoggedRequest(self._cluster.timers.get_time(), user, request, code))
        data = reply if isinstance(reply, bytes) else protocol.encode_reply(self._dialect, reply)
        data *= self._count_replies(request, code)
        if fault:
            data = self._frontend.faults.corrupt_reply(fault.effect, self._dialect, request, data)
            delay_seconds += fault.seconds if fault.effect == "delay" else 0
        if delay_seconds:
            await trio.sleep(delay_seconds)
        if data:
            await self._stream.send_all(data)
        return fault is None or fault.effect not in ("cut", "drop")

    def _count_replies(self, request: Request, code: int) -> int:
        if isinstance(request, requests.AsyncModifyJob):
            return 0 if self._cluster.is_openpbs else 2
        is_silent_delete = isinstance(request, requests.DeleteJob) and self._cluster.is_openpbs and not code
        return 0 if is_silent_delete or isinstance(request, requests.UnansweredRunJob) else 1

    def _execute_request(self, user: str, request: Request, fault: FaultSpec | None) -> Reply | bytes | PendingQrun:
        notifier = self._frontend.notifier
        if fault and fault.effect == "error":
            raise MockRequestError(Failure[fault.failure.upper()], fault.text)
        if fault and not fault.carried_out:
            return SUCCESS_REPLY
        if isinstance(request, requests.RegisterScheduler):
            notifier.register_connection(self._scope, request.name)
        elif isinstance(request, requests.DeferredReply):
            notifier.record_qrun_reply(request)
        elif isinstance(request, requests.PreemptJobs) and self._scope is not notifier.primary:
            raise MockRequestError(Failure.INTERNAL)
        elif _is_scheduler_state_change(request) and not self._frontend.are_clients_privileged:
            raise MockRequestError(Failure.READ_ONLY)
        elif isinstance(request, requests.RunJob) and self._cluster.is_openpbs and not request.hosts:
            return notifier.request_job_run(self._cluster.get_listed_job(request.job).id)
        self._handlers.user = user
        self._handlers.fail_silently = fault is not None and fault.effect == "fail_start"
        return self._handlers.handle_request(request)

    async def _wait_for_qrun_reply(self, qrun: PendingQrun) -> Reply:
        await qrun.finished.wait()
        if qrun.reply is None:
            return self._build_error_reply(MockRequestError(Failure.INTERNAL))
        return replies.TextReply(qrun.reply.text or "", code=qrun.reply.code) if qrun.reply.code else SUCCESS_REPLY

    async def _accept_munge(self) -> None:
        await self._stream.send_all(protocol.encode_reply(self._dialect, SUCCESS_REPLY))
        while self._decoder.next_frame() is None:
            await self._receive_data()
        await self._stream.send_all(protocol.encode_frame(b"\0", FrameKind.ACCEPTED))
