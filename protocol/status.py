"""The objects of a status reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from protocol.attributes import encode_attribute
from protocol.dis import encode_integer, encode_string

ENTITY_LIMIT_ATTRIBUTES = frozenset(
    name + suffix for name in ("max_run", "max_queued", "queued_jobs_threshold") for suffix in ("", "_res")
) | {"max_run_soft", "max_run_res_soft"}
"""OpenPBS sends one attribute for each entry, such as `[u:ann=2]`, of these server and queue attributes."""


class ObjectKind(IntEnum):
    SERVER = 0
    QUEUE = 1
    JOB = 2
    NODE = 3
    RESERVATION = 4
    RESOURCE = 5
    SCHEDULER = 6
    ARRAY_PARENT = 10
    SUBJOB = 11


@dataclass(slots=True)
class StatusObject:
    kind: int
    name: str
    keys: tuple[str, ...]
    values: tuple[str, ...]
    """As first decoded: only `attributes` gets new volatile values. `compare_with` does not need them."""
    _attributes: dict[str, str] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, kind: int, name: str, attributes: Mapping[str, str]) -> StatusObject:
        return cls(kind, name, tuple(attributes), tuple(attributes.values()))

    @property
    def attributes(self) -> dict[str, str]:
        """Values by key. A repeated key has its last value, except that an entity limit has all, comma-separated."""
        if self._attributes is None:
            attributes = dict(zip(self.keys, self.values, strict=True))
            if len(attributes) < len(self.keys):
                for key in attributes:
                    if key.partition(".")[0] in ENTITY_LIMIT_ATTRIBUTES:
                        attributes[key] = ",".join(self.get_values(key))
            self._attributes = attributes
        return self._attributes

    def get_values(self, key: str) -> list[str]:
        """Return every value that the server sent for `key`, in order."""
        return [value for name, value in zip(self.keys, self.values, strict=True) if name == key]


def encode_object(kind: int, name: str, attributes: Mapping[str, str]) -> bytes:
    encoded = b"".join(map(encode_attribute, attributes, attributes.values(), strict=True))
    return encode_object_head(kind, name, len(attributes)) + encoded


def encode_object_head(kind: int, name: str, attribute_count: int) -> bytes:
    """Return the bytes that precede an object's encoded attributes."""
    return encode_integer(kind) + encode_string(name) + encode_integer(attribute_count)
