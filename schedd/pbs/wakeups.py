"""The server's requests for an iteration: TORQUE's wake-up connections, and OpenPBS's scheduler commands."""

import errno
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from protocol import OPENPBS, WAKEUP_BYTES, Failure, SchedulerCommand, Trigger
from protocol.requests import DeferredReply
from schedd.pbs.registration import SchedulerRegistration
from schedd.resource_manager import RequestFailedError

_READ_TIMEOUT_SECONDS = 2
_MAX_CONNECTIONS = 32
_END_CYCLE_TIMEOUT_SECONDS = 2
_FIRST_UNPRIVILEGED_PORT = 1024
# A leaky bucket limits the iterations that unverified wake-ups cause and that find no change.
_MIN_COST_SECONDS = 1
_COST_PER_ITERATION_SECOND = 5
_BURST_SECONDS = 10


class WakeupPortError(Exception):
    pass


async def open_wakeup_port(port: int, host: str = "0.0.0.0") -> list[trio.SocketListener]:
    """Listen on all addresses by default: TORQUE connects to its host's name, and a wake-up only causes a poll."""
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except OSError as error:
        cause = (
            "is taken, so another scheduler is probably running. Stop it"
            if error.errno == errno.EADDRINUSE
            else f"cannot be opened: {error.strerror}. Correct that"
        )
        message = f"the wake-up port {port} {cause}, or set server.wakeup_port to another port or to 0 for none"
        raise WakeupPortError(message) from None


class SchedulingCycle:
    """Implements `ServerCycle`."""

    def __init__(self, registration: SchedulerRegistration, commands: Sequence[SchedulerCommand]) -> None:
        self.qrun_job_ids = tuple(command.job for command in commands if command.job is not None)
        self.has_found_change = False
        self._registration = registration
        self._unanswered_job_ids = list(self.qrun_job_ids)

    async def reply_to_qrun(self, job_id: str, error_message: str | None = None) -> None:
        if job_id not in self._unanswered_job_ids:
            return
        self._unanswered_job_ids.remove(job_id)
        code = 0 if error_message is None else OPENPBS.code(Failure.RESOURCES_BUSY)
        # If this fails, the server itself replies to `qrun` when the cycle or the connection ends.
        with suppress(RequestFailedError):
            await self._registration.send_request(DeferredReply(job_id, code, error_message))

    async def reject_remaining_qruns(self) -> None:
        for job_id in list(self._unanswered_job_ids):
            await self.reply_to_qrun(job_id, "schedd could not consider the job in this iteration")


class WakeupListener:
    """Implements `WakeupSource`. A wake-up that may not come from the server is *unverified*, and rate-limited."""

    def __init__(self, registration: SchedulerRegistration) -> None:
        self._registration = registration
        self._wakeup_event = trio.Event()
        self._connection_count = 0
        self._has_unverified_wakeup = False
        self._bucket_empty_time = -math.inf
        self._wait_scope = trio.CancelScope()

    def request_iteration(self) -> None:
        self._wakeup_event.set()

    async def wait_for_wakeup(self) -> None:
        with trio.CancelScope() as self._wait_scope:
            self._update_wait_deadline()
            await self._wakeup_event.wait()

    def _update_wait_deadline(self) -> None:
        if self._has_unverified_wakeup:
            self._wait_scope.deadline = self._bucket_empty_time - _BURST_SECONDS

    async def serve_wakeups(
        self,
        listeners: Sequence[trio.abc.Listener[Any]] = (),
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Receive OpenPBS's commands, and TORQUE's wake-ups on `listeners`, until cancelled."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._registration.serve_commands, self.request_iteration)
            if listeners:
                await nursery.start(trio.serve_listeners, self._handle_connection, list(listeners))
            task_status.started()

    @asynccontextmanager
    async def open_cycle(self) -> AsyncIterator[SchedulingCycle]:
        if self._wakeup_event.is_set():
            self._wakeup_event = trio.Event()
        link = self._registration.link
        commands = link.take_commands() if link else []
        cycle = SchedulingCycle(self._registration, commands)
        is_rate_limited, self._has_unverified_wakeup = self._has_unverified_wakeup, False
        start_time = trio.current_time()
        try:
            yield cycle
        finally:
            if is_rate_limited and not cycle.has_found_change:
                self._charge_iteration(start_time)
            if link and commands:
                with trio.move_on_after(_END_CYCLE_TIMEOUT_SECONDS, shield=True):
                    await cycle.reject_remaining_qruns()
                if any(command.trigger != Trigger.RESTART_CYCLE for command in commands):
                    await link.end_cycle(_END_CYCLE_TIMEOUT_SECONDS)

    def _charge_iteration(self, start_time: float) -> None:
        now = trio.current_time()
        cost_seconds = max(_MIN_COST_SECONDS, _COST_PER_ITERATION_SECOND * (now - start_time))
        # The bucket never holds more than one iteration beyond the burst, whatever caused the iterations.
        level_seconds = min(max(self._bucket_empty_time - now, 0), _BURST_SECONDS)
        self._bucket_empty_time = now + level_seconds + cost_seconds

    async def _handle_connection(self, stream: trio.abc.Stream) -> None:
        # TORQUE 2.5 sends no further wake-up until `stream` is closed, which happens on return.
        remaining_byte_count = WAKEUP_BYTES
        self._connection_count += 1
        try:
            with trio.move_on_after(_READ_TIMEOUT_SECONDS), suppress(trio.BrokenResourceError):
                while remaining_byte_count and self._connection_count <= _MAX_CONNECTIONS:
                    if not (chunk := await stream.receive_some(remaining_byte_count)):
                        return
                    remaining_byte_count -= len(chunk)
                if _is_from_local_privileged_port(stream):
                    self.request_iteration()
                else:
                    self._has_unverified_wakeup = True
                    self._update_wait_deadline()
        finally:
            self._connection_count -= 1


def _is_from_local_privileged_port(stream: trio.abc.Stream) -> bool:
    """Return whether `stream` has the kind of source address that pbs_server uses and an ordinary user cannot."""
    if not isinstance(stream, trio.SocketStream):
        return False
    try:
        peer_address, peer_port = stream.socket.getpeername()[:2]
        local_address = stream.socket.getsockname()[0]
    except OSError:
        return False
    is_local = peer_address == local_address or peer_address.startswith("127.")
    return bool(is_local and peer_port < _FIRST_UNPRIVILEGED_PORT)
