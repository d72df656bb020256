"""Attribute lists, which make up nearly all the bytes that a scheduler reads.

An attribute is a header (total size, name, optional resource, value length), the value, and an operator. The name and
the resource are joined into one key, as PBS prints them: `Resource_List.mem`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from protocol.dis import (
    MAX_ATTRIBUTES,
    MAX_STRING_BYTES,
    DisField,
    IncompleteError,
    encode_integer,
    encode_string,
    encode_text,
    read_count,
    read_flag,
    read_integer,
    read_string,
)

type AttributeSpan = tuple[int, int, str]
"""An attribute's start position, the end position of its value, and its key."""

SMALL_INTEGER_PATTERN = rb"(?:\+\d|2\+\d\d|3\+\d{3}|4\+\d{4})"
_MIN_ATTRIBUTE_BYTES = 10
_MAX_CACHE_ENTRIES = 20_000
_MAX_INTERNED_VALUE_BYTES = 24

# The pattern is a heuristic. A match is used only after `_read_header` has parsed and cached the same bytes.
_match_header = re.compile(
    rb"[\d+]{2,9}[A-Za-z_]{1,64}\+(?:0|1[\d+]{2,4}[A-Za-z_]{1,64})" + SMALL_INTEGER_PATTERN
).match
_header_cache: dict[bytes, tuple[str, int]] = {}
_value_cache: dict[bytes, str] = {}


class Operator(IntEnum):
    SET = 0
    UNSET = 1
    INCREASE = 2
    DECREASE = 3
    EQUAL = 4
    NOT_EQUAL = 5
    AT_LEAST = 6
    ABOVE = 7
    AT_MOST = 8
    BELOW = 9
    APPEND = 12


class Attribute(NamedTuple):
    key: str
    value: str = ""
    operator: int = Operator.SET


def wanted(*keys: str) -> tuple[Attribute, ...]:
    """Return the attribute list that limits a status reply to `keys`."""
    return tuple(Attribute(key) for key in keys)


def assignments(values: Mapping[str, str], operator: int = Operator.SET) -> tuple[Attribute, ...]:
    return tuple(Attribute(key, value, operator) for key, value in values.items())


@lru_cache(maxsize=4096)
def encode_key(key: str) -> tuple[int, bytes]:
    """Return what `key` adds to an attribute's total size, and its encoded name and resource."""
    name, dot, resource = key.partition(".")
    encoded = encode_string(name) + (b"+1" + encode_string(resource) if dot else b"+0")
    return len(encode_text(key)) + 2, encoded


def encode_attribute(key: str, value: str, operator: int = 0) -> bytes:
    key_size, encoded_key = encode_key(key)
    data = encode_text(value)
    length = len(data)
    return b"".join(
        (encode_integer(key_size + length), encoded_key, encode_integer(length), data, encode_integer(operator))
    )


def _read_header(data: bytes, start: int) -> tuple[str, int, int]:
    """Return the key, the value length and the value position of the attribute at `start`."""
    # Real clients miscount the total size, so it is ignored.
    _, position = read_integer(data, start)
    key, position = read_string(data, position)
    has_resource, position = read_flag(data, position)
    if has_resource:
        resource, position = read_string(data, position)
        key = f"{key}.{resource}"
    length, position = read_count(data, position, MAX_STRING_BYTES, "a string length")
    match = _match_header(data, start)
    if match and match.end() == position:
        _header_cache[match[0]] = key, length
    return key, length, position


def read_attributes(
    data: bytes, position: int, span_keys: Collection[str] = ()
) -> tuple[list[str], list[str], dict[int, int], list[AttributeSpan], int]:
    """Return a list's keys, values, non-zero operators by index and spans of `span_keys`, and the next position."""
    attribute_count, position = read_count(data, position, MAX_ATTRIBUTES, "an attribute count")
    for cache in (_header_cache, _value_cache):
        if len(cache) > _MAX_CACHE_ENTRIES:
            cache.clear()
    keys: list[str] = []
    values: list[str] = []
    operators: dict[int, int] = {}
    spans: list[AttributeSpan] = []
    try:
        for index in range(attribute_count):
            match = _match_header(data, position)
            if match and (header := _header_cache.get(match[0])):
                key, length = header
                start = match.end()
            else:
                key, length, start = _read_header(data, position)
            end = start + length
            if key in span_keys:
                spans.append((position, end, key))
            position = end + 2
            if data[end:position] != b"+0":
                operators[index], position = read_integer(data, end)
            value_bytes = data[start:end]
            if length > _MAX_INTERNED_VALUE_BYTES:
                value = value_bytes.decode("utf-8", "surrogateescape")
            elif not (value := _value_cache.get(value_bytes, "")):
                value = _value_cache[value_bytes] = value_bytes.decode("utf-8", "surrogateescape")
            keys.append(key)
            values.append(value)
    except IncompleteError as error:
        error.required_byte_count += (attribute_count - len(keys) - 1) * _MIN_ATTRIBUTE_BYTES
        raise
    return keys, values, operators, spans, position


@lru_cache(maxsize=256)
def compile_header_pattern(key: str) -> re.Pattern[bytes]:
    """Return a pattern for the header of an attribute with `key`. Its last matched group is the value length."""
    length_pattern = rb"(?:\+(\d)|2\+(\d\d)|3\+(\d{3})|4\+(\d{4}))"
    return re.compile(SMALL_INTEGER_PATTERN + re.escape(encode_key(key)[1]) + length_pattern)


class _AttributeList(DisField):
    def read_value(self, data: bytes, position: int) -> tuple[tuple[Attribute, ...], int]:
        keys, values, operators, _, position = read_attributes(data, position)
        pairs = enumerate(zip(keys, values, strict=True))
        return tuple(Attribute(*pair, operators.get(index, 0)) for index, pair in pairs), position

    def encode_value(self, value: Iterable[Attribute]) -> bytes:
        return _encode_list(tuple(value))


@lru_cache(maxsize=256)  # Polls repeat their lists, and many jobs get the same comment.
def _encode_list(attributes: tuple[Attribute, ...]) -> bytes:
    return encode_integer(len(attributes)) + b"".join(encode_attribute(*attribute) for attribute in attributes)


AttributeList = _AttributeList()
