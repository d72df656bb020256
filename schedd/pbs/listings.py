"""Status queries, whose replies the decoder compares with those of the last complete poll."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from protocol import (
    NOTHING_VOLATILE,
    Attribute,
    Blame,
    Failure,
    Reply,
    Request,
    StatusObject,
    Volatile,
    wanted,
)
from protocol.replies import StatusReply
from schedd.pbs.pool import ConnectionPool

_UNKNOWN_ATTRIBUTE_FAILURES = (Failure.UNKNOWN_ATTRIBUTE, Failure.UNKNOWN_NODE_ATTRIBUTE)


class StatusQuery(NamedTuple):
    name: str
    build_request: Callable[[tuple[Attribute, ...]], Request]
    required_keys: tuple[str, ...]
    optional_keys: tuple[str, ...] = ()
    """Attributes that some releases lack."""
    volatile: Volatile = NOTHING_VOLATILE
    build_object_request: Callable[[str, tuple[Attribute, ...]], Request] | None = None
    """Builds the request for one named object."""


class ListingCache:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._previous_objects: dict[str, Sequence[StatusObject]] = {}
        self._supported_attributes: dict[str, tuple[Attribute, ...]] = {}

    async def fetch_listing(
        self, query: StatusQuery, full_refresh: bool = False, update_volatile: bool = False
    ) -> StatusReply:
        """With `full_refresh`, every object counts as changed. With `update_volatile`, volatile values are current."""
        volatile = query.volatile._replace(followed=update_volatile)
        previous = () if full_refresh else self._previous_objects.get(query.name, ())
        if (attributes := self._supported_attributes.get(query.name)) is None:
            attributes = wanted(*query.required_keys, *query.optional_keys)
        reply = await self._pool.send_request(query.build_request(attributes), previous, volatile)
        if self._get_failure(reply) in _UNKNOWN_ATTRIBUTE_FAILURES and query.optional_keys:
            attributes = await self._find_supported_attributes(query)
            reply = await self._pool.send_request(query.build_request(attributes), previous, volatile)
        self._supported_attributes[query.name] = attributes
        if self._get_failure(reply) is Failure.NO_NODES and query.name == "nodes":
            return StatusReply((), removed=previous)
        return self._pool.check_listing(reply, f"its {query.name}")

    async def fetch_object(self, query: StatusQuery, name: str) -> Sequence[StatusObject]:
        """Return the status of the object `name`, or an empty sequence if it no longer exists."""
        assert query.build_object_request
        reply = await self._pool.send_request(query.build_object_request(name, wanted(*query.required_keys)))
        if (failure := self._get_failure(reply)) and failure.blame is Blame.STALE_VIEW:
            return ()
        return self._pool.check_listing(reply, f"its {query.name}").objects

    def store_listings(self, replies: dict[str, StatusReply]) -> None:
        """Make `replies`, by query name, the baseline that later listings are compared with."""
        self._previous_objects = {name: reply.objects for name, reply in replies.items()}

    async def _find_supported_attributes(self, query: StatusQuery) -> tuple[Attribute, ...]:
        """Test each optional key of `query` separately, because one unknown key fails a whole request."""
        reply = await self._pool.send_request(query.build_request(wanted(query.required_keys[0])))
        objects = self._pool.check_listing(reply, f"its {query.name}").objects
        supported_keys = list(query.required_keys)
        for key in query.optional_keys:
            if query.build_object_request and objects:
                request = query.build_object_request(objects[0].name, wanted(key))
            else:
                request = query.build_request(wanted(key))
            if self._get_failure(await self._pool.send_request(request)) not in _UNKNOWN_ATTRIBUTE_FAILURES:
                supported_keys.append(key)
        return wanted(*supported_keys)

    def _get_failure(self, reply: Reply) -> Failure | None:
        return self._pool.dialect.failure(reply.code) if reply.code else None
