"""Registration as the scheduler of an OpenPBS server: a primary connection for requests, a secondary for commands."""

from collections.abc import Callable
from contextlib import suppress

import structlog
import trio

from protocol import (
    END_OF_CYCLE,
    OPENPBS,
    CommandDecoder,
    Failure,
    ProtocolError,
    Reply,
    Request,
    SchedulerCommand,
    Trigger,
    encode_frame,
)
from protocol.requests import PreemptJobs, RegisterScheduler, SignalJob
from schedd.pbs.connection import ServerConnection
from schedd.pbs.pool import ConnectionPool
from schedd.resource_manager import FailureSource, RequestFailedError, RequestFailure

log = structlog.get_logger()

OTHER_SCHEDULER_REGISTERED = RequestFailure(
    FailureSource.SERVER,
    "another scheduler is registered with the server, and two would allocate the same cores. Stop pbs_sched;"
    " schedd then takes over",
    OPENPBS.code(Failure.SCHEDULER_CONNECTED),
)
_REJECTION_MESSAGES = {
    Failure.NOT_PERMITTED: "only root may register, or the PBS_DAEMON_SERVICE_USER of pbs.conf",
    Failure.HOST_NOT_ALLOWED: "only the scheduler's sched_host may register: run schedd there, with --server"
    " naming that host",
}


class SchedulerLink:
    """The two connections of a registered scheduler. The server closes both as soon as either is closed."""

    def __init__(self, primary: ServerConnection, secondary: ServerConnection) -> None:
        self.primary = primary
        self.secondary = secondary
        self.lock = trio.Lock()
        """Serialises the requests on `primary`."""
        self._commands: list[SchedulerCommand] = []

    def take_commands(self) -> list[SchedulerCommand]:
        commands, self._commands = self._commands, []
        return commands

    async def read_commands(self, notify: Callable[[], None]) -> None:
        """Queue each command and call `notify`, until the server quits or disconnects."""
        # The connection's decoder may already hold the first command, received with the registration's reply.
        frame_decoder, command_decoder = self.secondary.decoder, CommandDecoder()
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError, ProtocolError):
            while True:
                while frame := frame_decoder.next_frame():
                    command_decoder.feed(encode_frame(frame.payload))
                    command = command_decoder.next_command()
                    if command is None or command.trigger == Trigger.QUIT:
                        return
                    self._commands.append(command)
                    notify()
                if not (chunk := await self.secondary.stream.receive_some()):
                    return
                frame_decoder.feed(chunk)

    async def end_cycle(self, timeout: float) -> None:
        """Tell the server that the cycle has ended. Close the link if that takes more than `timeout` seconds."""
        with trio.move_on_after(timeout, shield=True):
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self.secondary.stream.send_all(END_OF_CYCLE)
            return
        await self.aclose()

    async def aclose(self) -> None:
        await self.primary.aclose()
        await self.secondary.aclose()


class SchedulerRegistration:
    def __init__(self, pool: ConnectionPool) -> None:
        self.link: SchedulerLink | None = None
        self._pool = pool
        self._service: tuple[trio.Nursery, Callable[[], None]] | None = None
        """The nursery and the callback of `serve_commands`, while it runs."""
        self._logged_cause: str | None = None
        self._slow_request_count = 0

    @property
    def is_responsive(self) -> bool:
        """Whether schedd is registered, and no request on the link is waiting for a node."""
        return self.link is not None and not self._slow_request_count

    async def serve_commands(
        self, notify: Callable[[], None], *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Enable `register_scheduler`, and call `notify` for each of the server's commands, until cancelled."""
        async with trio.open_nursery() as nursery:
            self._service = nursery, notify
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._service = None

    async def register_scheduler(self) -> None:
        """Register if enabled and not yet registered. If the server refuses, schedd continues as a manager."""
        if self.link or not self._service:
            return
        connections: list[ServerConnection] = []
        try:
            for _ in ("primary", "secondary"):
                connections.append(await self._pool.open_connection())
                reply = await connections[-1].send_request(RegisterScheduler(), self._pool.timeout)
                if reply.code:
                    failure = connections[-1].dialect.failure(reply.code)
                    if failure is Failure.SCHEDULER_CONNECTED:
                        raise RequestFailedError(OTHER_SCHEDULER_REGISTERED)
                    self._log_rejection(f"{_REJECTION_MESSAGES.get(failure, failure.wording)} ({reply.code})")
                    return
            if self._service:
                nursery, notify = self._service
                self.link, self._logged_cause = SchedulerLink(*connections), None
                nursery.start_soon(self._serve_link, self.link, notify)
                connections = []
                log.info("scheduler_registered")
        finally:
            for connection in connections:
                await connection.aclose()

    async def unregister_scheduler(self) -> None:
        """Close the link, if any, so that another scheduler can register."""
        if link := self.link:
            self.link = None
            await link.aclose()

    async def send_request(self, request: Request) -> Reply:
        """Send `request` on the primary connection. The server accepts or handles some requests only there."""
        is_slow = isinstance(request, PreemptJobs | SignalJob)
        self._slow_request_count += is_slow
        try:
            if link := self.link:
                async with link.lock:
                    if link.primary.is_usable:
                        self._pool.check_may_send()
                        try:
                            return await link.primary.send_request(request, self._pool.timeout)
                        finally:
                            if not link.primary.is_usable:
                                await link.aclose()
        finally:
            self._slow_request_count -= is_slow
        message = "schedd is no longer registered as the server's scheduler"
        raise RequestFailedError(RequestFailure(FailureSource.SERVER, message))

    async def _serve_link(self, link: SchedulerLink, notify: Callable[[], None]) -> None:
        try:
            await link.read_commands(notify)
            if self.link is link:
                log.warning("scheduler_unregistered")
                notify()
        finally:
            if self.link is link:
                self.link = None
            await link.aclose()

    def _log_rejection(self, cause: str) -> None:
        if cause != self._logged_cause:
            log.warning(
                "scheduler_not_registered",
                cause=cause,
                consequence="schedd works as a manager: it notices changes only when it polls, cannot serve"
                " qrun without hosts, and can suspend and resume jobs only from a privileged port",
            )
        self._logged_cause = cause
