"""Notifications from the server to its scheduler: TORQUE's wake-ups and OpenPBS's commands."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from protocol import CommandDecoder, Failure, ProtocolError, SchedulerCommand, Trigger, encode_command, encode_wakeup
from protocol.requests import DeferredReply
from schedd.mock.cluster import MockCluster
from schedd.mock.values import MockRequestError

type SchedulerConnector = Callable[[], Awaitable[trio.abc.Stream]]
CONNECTION_ERRORS = (trio.BrokenResourceError, trio.ClosedResourceError, OSError)

_CONNECT_TIMEOUT_SECONDS = 5


class PendingQrun:
    """A `qrun` without hosts that is waiting for the scheduler's reply."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.reply: DeferredReply | None = None
        self.finished = trio.Event()


class SchedulerNotifier:
    """Sends triggers to the scheduler. Unsent triggers are coalesced into the latest."""

    def __init__(self, cluster: MockCluster) -> None:
        self.primary: trio.CancelScope | None = None
        self.secondary: trio.CancelScope | None = None
        self._cluster = cluster
        self._pending_trigger: Trigger | None = None
        self._is_first_trigger = True
        self._needs_reconfigure = False
        self._qruns: deque[PendingQrun] = deque()
        self._changed = trio.Event()

    def queue_trigger(self, trigger: Trigger) -> None:
        if trigger is Trigger.RECONFIGURE:
            self._needs_reconfigure = True
        elif self._cluster.is_scheduling:
            self._pending_trigger = trigger
        if self.secondary and (self._needs_reconfigure or self._pending_trigger):
            self._cluster.scheduler_settings["state"] = "scheduling"
        self._changed.set()

    def notify_server_started(self) -> None:
        self._is_first_trigger = True
        self.queue_trigger(Trigger.SCHEDULING_ON)

    def _pop_trigger(self) -> Trigger | None:
        trigger, self._pending_trigger = self._pending_trigger, None
        if trigger is not None and self._is_first_trigger:
            self._is_first_trigger = False
            return Trigger.OPENPBS_FIRST if self._cluster.is_openpbs else Trigger.TORQUE_FIRST
        return trigger

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed = trio.Event()

    async def send_wakeups(
        self, connect: SchedulerConnector, serve: Callable[[trio.abc.Stream], Awaitable[None]]
    ) -> None:
        while True:
            while (trigger := self._pop_trigger()) is None:
                await self._wait_for_change()
            stream = None
            with suppress(*CONNECTION_ERRORS), trio.move_on_after(_CONNECT_TIMEOUT_SECONDS):
                stream = await connect()
            if stream is None:
                continue
            with suppress(*CONNECTION_ERRORS):
                async with stream:
                    await stream.send_all(encode_wakeup(trigger))
                    if not self._cluster.is_torque_6:
                        # 2.x serves requests on this connection, and drops triggers while it is open.
                        await serve(stream)
                        self._pending_trigger = None

    def register_connection(self, connection: trio.CancelScope, name: str) -> None:
        if name != "default":
            raise MockRequestError(Failure.UNKNOWN_SCHEDULER)
        if self.secondary or connection is self.primary:
            raise MockRequestError(Failure.SCHEDULER_CONNECTED)
        if self.primary is None:
            self.primary = connection
        else:
            self.secondary, self._needs_reconfigure = connection, True
            self._cluster.scheduler_settings["state"] = "idle"

    def handle_disconnect(self, connection: trio.CancelScope) -> None:
        """If `connection` is one of the scheduler's two connections, close both."""
        if connection is self.primary or connection is self.secondary:
            for scope in filter(None, (self.primary, self.secondary)):
                scope.cancel()
            self.primary = self.secondary = None
            self._cluster.scheduler_settings["state"] = "down"
            while self._qruns:
                self._qruns.pop().finished.set()

    def request_job_run(self, job: str) -> PendingQrun:
        if self.secondary is None:
            raise MockRequestError(Failure.NO_SCHEDULER)
        self._qruns.append(PendingQrun(job))
        self._changed.set()
        return self._qruns[-1]

    def record_qrun_reply(self, reply: DeferredReply) -> None:
        if self._qruns and self._qruns[0].job_id == reply.job:
            self._qruns[0].reply = reply

    async def send_commands(self, stream: trio.abc.Stream) -> None:
        """Send commands on the secondary connection `stream`, each after the previous one's cycle has ended."""
        cycle_ended = trio.Semaphore(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write_commands, stream, cycle_ended)
            decoder = CommandDecoder()
            with suppress(ProtocolError, *CONNECTION_ERRORS):
                while data := await stream.receive_some():
                    decoder.feed(data)
                    while decoder.next_command() is not None:
                        cycle_ended.release()
            nursery.cancel_scope.cancel()

    async def _write_commands(self, stream: trio.abc.Stream, cycle_ended: trio.Semaphore) -> None:
        with suppress(*CONNECTION_ERRORS):
            while True:
                while (command := self._pop_command()) is None:
                    self._cluster.scheduler_settings["state"] = "idle"
                    await self._wait_for_change()
                await stream.send_all(encode_command(command))
                await cycle_ended.acquire()
                if command.job is not None and self._qruns:
                    self._qruns.popleft().finished.set()

    def _pop_command(self) -> SchedulerCommand | None:
        if self._needs_reconfigure:
            self._needs_reconfigure = False
            return SchedulerCommand(Trigger.RECONFIGURE)
        if self._qruns:
            return SchedulerCommand(Trigger.RUN_JOB, self._qruns[0].job_id)
        trigger = self._pop_trigger()
        return None if trigger is None else SchedulerCommand(trigger)
