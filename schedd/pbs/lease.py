"""The lease that lets only one schedd send to a server.

The lease is a list of entries in a string attribute that the server stores and never evaluates. The servers have no
compare-and-set, but one request can atomically remove substrings and append one. No other text in the attribute is
changed.

- The first `active` entry is the holder's. A schedd that finds none appends one and reads the list again.
- Any other schedd appends a `standby` entry, which is a challenge.
- The holder reads the list regularly. It writes only to answer a challenge, by replacing all entries with a new one of
  its own, so a takeover that was based on its previous entry cannot remove it.
- A schedd whose challenge has been unanswered for `TAKEOVER_SECONDS` replaces all entries in the same way.
- The holder sends only within `VALID_SECONDS` of its last read, so it has stopped before any takeover.

Each interval is measured on one host's clock.
"""

import math
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from protocol import Attribute, ObjectKind, Operator, wanted
from protocol.requests import Manager, ManagerCommand, StatusServer
from schedd.pbs.pool import ConnectionPool
from schedd.pbs.registration import SchedulerRegistration
from schedd.pbs.registration_probe import RegistrationProbe
from schedd.resource_manager import FailureSource, RequestFailedError, RequestFailure

CHECK_INTERVAL_SECONDS = 15
VALID_SECONDS = 45
TAKEOVER_SECONDS = 60
_RELEASE_TIMEOUT_SECONDS = 2

# An operator may write these. TORQUE's `sched_version` would need a manager.
_TORQUE_KEY = "resources_available.tid"
_OPENPBS_KEY = "resources_available.exec_vnode"
_READ_REQUEST = StatusServer("", wanted("resources_available"))
_ENTRY_PATTERN = re.compile(r"schedd:(active|standby|released):([\w.-]*):(\w+):(\d{1,12}):(\w+)/", re.ASCII)


class _LeaseEntry(NamedTuple):
    role: str
    host: str
    owner_id: str
    timestamp: str
    nonce: str

    def __str__(self) -> str:
        return f"schedd:{':'.join(self)}/"


class Lease:
    """Implements `SchedulerLease`. Until `set_owner` is called, it writes nothing and blocks no request."""

    def __init__(self, pool: ConnectionPool, registration: SchedulerRegistration) -> None:
        self.other_scheduler = ""
        self._pool = pool
        self._registration = registration
        self._probe = RegistrationProbe(pool)
        self._lock = trio.Lock()
        self._owner_id = ""
        self._clock: Callable[[], float] = lambda: 0
        self._is_monitoring = False
        self._held_entry: _LeaseEntry | None = None
        self._challenge: _LeaseEntry | None = None
        self._read_time = self._expiry_time = self._challenge_time = -math.inf

    def set_owner(self, owner_id: str, clock: Callable[[], float]) -> None:
        self._owner_id, self._clock = owner_id, clock
        self._pool.check_may_send = self._check_held

    async def acquire_or_renew(self) -> None:
        """Also register with OpenPBS. Raise RequestFailedError if another scheduler is active."""
        if self._owner_id:
            await self._refresh_lease()
            self._is_monitoring = True
            if self.other_scheduler:
                self._check_held()
        if self._pool.is_openpbs:
            await self._registration.register_scheduler()
            if self._owner_id and not self._registration.link:
                await self._probe.check_none_registered()

    @asynccontextmanager
    async def renew_in_background(self, notify: Callable[[], None]) -> AsyncIterator[None]:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._monitor_lease, notify)
                yield
                nursery.cancel_scope.cancel()
        finally:
            await self._release_lease()

    async def _monitor_lease(self, notify: Callable[[], None]) -> None:
        while True:
            remaining_seconds = self._read_time + CHECK_INTERVAL_SECONDS - trio.current_time()
            if remaining_seconds > 0 or not self._is_monitoring:
                await trio.sleep(remaining_seconds if self._is_monitoring else CHECK_INTERVAL_SECONDS)
                continue
            previous_scheduler = self.other_scheduler
            try:
                await self._refresh_lease()
            except RequestFailedError:
                # The polls report the failure and retry with a backoff.
                self._is_monitoring = False
            if not self._is_monitoring or self.other_scheduler != previous_scheduler:
                notify()

    async def _release_lease(self) -> None:
        """Let a standby take over without a timeout. If this fails or is cancelled, the takeover happens later."""
        self._is_monitoring = False
        with trio.move_on_after(_RELEASE_TIMEOUT_SECONDS), suppress(RequestFailedError):
            async with self._lock:
                self._expiry_time = -math.inf
                if self._held_entry:
                    await self._registration.unregister_scheduler()
                    # OpenPBS does not store an emptied value, so a restart would restore the removed entry.
                    markers = [self._create_entry("released")] if self._pool.is_openpbs else []
                    await self._write_entries([self._held_entry], *markers)

    @property
    def _key(self) -> str:
        return _OPENPBS_KEY if self._pool.is_openpbs else _TORQUE_KEY

    def _check_held(self) -> None:
        if self.other_scheduler:
            message = (
                f"another scheduler is active: {self.other_scheduler} holds the lease in the server's {self._key}."
                " This schedd sends nothing, and takes over when that one has stopped"
            )
        elif trio.current_time() > self._expiry_time:
            message = f"not sent, because the scheduler lease was not confirmed in the last {VALID_SECONDS} s"
        else:
            return
        raise RequestFailedError(RequestFailure(FailureSource.SERVER, message))

    async def _refresh_lease(self) -> None:
        async with self._lock:
            start_time = trio.current_time()
            entries = await self._read_entries()
            self._track_challenge(entries)
            self._read_time = start_time
            if self._should_replace_entries(entries):
                await self._write_entries(entries, self._create_entry("active"))
                entries = await self._read_entries()
            if (holder := _find_holder(entries)) is None:
                message = f"the server did not store the lease in {self._key}"
                raise RequestFailedError(RequestFailure(FailureSource.SERVER, message))
            if holder.owner_id == self._owner_id:
                self._held_entry, self.other_scheduler, self._expiry_time = holder, "", start_time + VALID_SECONDS
                return
            self._held_entry, self.other_scheduler = None, f"the schedd on {holder.host} (id {holder.owner_id})"
            await self._registration.unregister_scheduler()
            # The interval limits the writes, which the server logs, while two daemons are running.
            if self._challenge is None and start_time >= self._challenge_time + TAKEOVER_SECONDS:
                challenge = self._create_entry("standby")
                await self._write_entries([entry for entry in entries if entry.owner_id == self._owner_id], challenge)
                self._challenge, self._challenge_time = challenge, trio.current_time()

    def _track_challenge(self, entries: Sequence[_LeaseEntry]) -> None:
        """Update this daemon's unanswered challenge, and the time from which it counts, from `entries`."""
        own_entries = (entry for entry in entries if entry.owner_id == self._owner_id)
        challenge = next((entry for entry in own_entries if entry.role == "standby"), None)
        now = trio.current_time()
        if challenge and self._read_time == -math.inf:
            # A previous process wrote it. Without its age, `--once` could never replace a crashed holder.
            self._challenge_time = now - max(self._clock() - int(challenge.timestamp) - 1, 0)
        elif challenge and (challenge != self._challenge or now - self._read_time > 2 * CHECK_INTERVAL_SECONDS):
            # After a gap in the reads, the server may have been unavailable to the holder too.
            self._challenge_time = now
        self._challenge = challenge

    def _should_replace_entries(self, entries: Sequence[_LeaseEntry]) -> bool:
        """Return whether the lease is free, is this daemon's and has been challenged, or can be taken over."""
        if (holder := _find_holder(entries)) is None:
            return True
        if holder.owner_id == self._owner_id:
            return len(entries) > 1
        return self._challenge is not None and trio.current_time() >= self._challenge_time + TAKEOVER_SECONDS

    def _create_entry(self, role: str) -> _LeaseEntry:
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        return _LeaseEntry(role, host, self._owner_id, str(int(self._clock())), secrets.token_hex(3))

    async def _read_entries(self) -> list[_LeaseEntry]:
        text = (await self._pool.fetch_attributes(_READ_REQUEST)).get(self._key, "")
        return list(map(_LeaseEntry._make, _ENTRY_PATTERN.findall(text)))

    async def _write_entries(self, removed: Sequence[_LeaseEntry], *appended: _LeaseEntry) -> None:
        changes = [Attribute(self._key, str(entry), Operator.DECREASE) for entry in removed]
        changes += [Attribute(self._key, str(entry), Operator.INCREASE) for entry in appended]
        request = Manager(ManagerCommand.SET, ObjectKind.SERVER, "", tuple(changes))
        self._pool.check_reply(await self._pool.send_request(request), f"set its {self._key}")


def _find_holder(entries: Sequence[_LeaseEntry]) -> _LeaseEntry | None:
    return next((entry for entry in entries if entry.role == "active"), None)
