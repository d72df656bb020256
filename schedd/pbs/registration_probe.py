"""Detect the registered scheduler of an OpenPBS server, for a schedd that is not registered itself.

The scheduler object's `state` is `down` while none is registered, except that a new server starts at `idle`
and a restarted one at the stored value. Any other value must therefore be verified once per server process.
"""

from protocol import ObjectKind, Operator, assignments, wanted
from protocol.requests import Manager, ManagerCommand, StatusScheduler, StatusServer
from schedd.pbs.pool import ConnectionPool, ServerIdentity
from schedd.pbs.registration import OTHER_SCHEDULER_REGISTERED
from schedd.resource_manager import RequestFailedError

_READ_SCHEDULER_STATE = StatusScheduler("default", wanted("state"))
_READ_SERVER_STATE = StatusServer("", wanted("server_state"))
# The server then sends a registered scheduler a command, which corrects the state.
_RESET_STATE = Manager(ManagerCommand.SET, ObjectKind.SCHEDULER, "default", assignments({"state": "down"}))
# A logical OR with false leaves the value unchanged, and starts a cycle if it is true.
_TRIGGER_CYCLE = Manager(
    ManagerCommand.SET, ObjectKind.SERVER, "", assignments({"scheduling": "False"}, Operator.INCREASE)
)


class RegistrationProbe:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        # The pool creates a new identity whenever the server may have been restarted.
        self._verified_identity: ServerIdentity | None = None
        self._reset_identity: ServerIdentity | None = None

    async def check_none_registered(self) -> None:
        """Raise RequestFailedError if a scheduler is registered."""
        if await self._is_any_registered():
            raise RequestFailedError(OTHER_SCHEDULER_REGISTERED)

    async def _is_any_registered(self) -> bool:
        identity = await self._pool.identify_server()
        may_be_registered = await self._is_state_active()
        if not may_be_registered or self._verified_identity is identity:
            self._verified_identity = identity
            return may_be_registered
        if self._reset_identity is not identity:
            reply = await self._pool.send_request(_RESET_STATE)
            self._reset_identity = identity
            if not reply.code:
                self._verified_identity = identity
                return await self._is_state_active()
        # Only a connection from a privileged port may write the state.
        if is_registered := await self._can_trigger_cycle():
            self._verified_identity = identity
        return is_registered

    async def _is_state_active(self) -> bool:
        # A state that was reset during a cycle is not corrected until that cycle ends.
        if (await self._pool.fetch_attributes(_READ_SERVER_STATE)).get("server_state") == "Scheduling":
            return True
        return (await self._pool.fetch_attributes(_READ_SCHEDULER_STATE)).get("state", "down") != "down"

    async def _can_trigger_cycle(self) -> bool:
        # With pipelining, the server handles the read before the scheduler can finish its cycle.
        acknowledgement, status = await self._pool.send_pipelined(_TRIGGER_CYCLE, _READ_SERVER_STATE)
        self._pool.check_reply(acknowledgement, "start a scheduling cycle")
        servers = self._pool.check_listing(status, "its attributes").objects
        return any(server.attributes.get("server_state") == "Scheduling" for server in servers)
