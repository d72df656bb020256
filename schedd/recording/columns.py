"""Columnar JSON encoding of named tuples of one class, keyed by stored field name."""

from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import ne
from types import GenericAlias
from typing import Any

from schedd.model.codec import get_field_types, get_stored_defaults, validate_value
from schedd.model.requests import Chunk, ResourceRequest
from schedd.model.stored_names import get_attribute_names

_REQUEST_DEFAULTS, _CHUNK_DEFAULTS = ResourceRequest(())[2:], Chunk(1, ())[2:]
_DEDUPLICATED_FIELDS = frozenset({"owner", "request", "capacity", "features"})
"""The stored names of fields with large values, of which few are distinct."""


def _strip_defaults(request: ResourceRequest) -> tuple[Any, ...]:
    """Return `request` without its trailing fields if they have their defaults, which decoding restores."""
    if len(request.chunks) != 1 or request[2:] != _REQUEST_DEFAULTS:
        return request
    chunk = request.chunks[0]
    return (chunk[:2] if chunk[2:] == _CHUNK_DEFAULTS else chunk,), request.arrangement


def encode_columns(rows: Sequence[Any]) -> dict[str, Any]:
    """Return `rows` as one column per field, which encodes faster and compresses better than rows."""
    record_type = type(rows[0])
    columns: dict[str, Any] = {}
    defaults = get_stored_defaults(record_type)
    for name, column in zip(get_attribute_names(record_type), zip(*rows, strict=True), strict=True):
        if name in _DEDUPLICATED_FIELDS:
            distinct = dict(zip(map(id, column), column, strict=True))
            indexes = dict(zip(distinct, range(len(distinct)), strict=True))
            values = map(_strip_defaults, distinct.values()) if name == "request" else distinct.values()
            columns[name] = {"values": [*values], "at": [*map(indexes.get, map(id, column))]}
        elif name not in defaults or column != (defaults[name],) * len(column):
            columns[name] = column
    return columns


def decode_columns(record_type: Any, columns: Mapping[str, Any], row_count: int) -> list[Any]:
    """Return the `row_count` records of `record_type` that `encode_columns` encoded as `columns`."""
    decoded = {}
    for name, column in columns.items():
        if name in _DEDUPLICATED_FIELDS:
            distinct = _validate_column(record_type, name, column["values"])
            decoded[name] = [distinct[index] for index in column["at"]]
        else:
            decoded[name] = _validate_column(record_type, name, column)
    defaults = get_stored_defaults(record_type)
    all_columns = (decoded.get(name) or [defaults[name]] * row_count for name in get_attribute_names(record_type))
    return list(map(record_type._make, zip(*all_columns, strict=True)))


def diff_records(old: Sequence[Any], new: Sequence[Any]) -> dict[str, Any]:
    """Return, for each field that differs, the indexes at which `new` differs from `old` and the new values."""
    edits, names = {}, get_attribute_names(type(new[0]))
    for name, old_column, new_column in zip(names, zip(*old, strict=True), zip(*new, strict=True), strict=True):
        if old_column != new_column:
            indexes = list(compress(count(), map(ne, old_column, new_column, strict=True)))
            edits[name] = indexes, [new_column[index] for index in indexes]
    return edits


def apply_edits(old: list[Any], edits: Mapping[str, Any]) -> list[Any]:
    record_type, rows = type(old[0]), list(map(list, old))
    for name, (indexes, values) in edits.items():
        field_index = list(get_attribute_names(record_type)).index(name)
        for index, value in zip(indexes, _validate_column(record_type, name, values), strict=True):
            rows[index][field_index] = value
    return list(map(record_type._make, rows))


def _validate_column(record_type: Any, stored_name: str, values: Any) -> Any:
    return validate_value(GenericAlias(list, get_field_types(record_type)[stored_name]), values)
