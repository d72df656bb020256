"""The names that fields have in files and in JSON. They do not change when an attribute is renamed."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

_ATTRIBUTE_NAMES: dict[type, dict[str, str]] = {}


def store_as[Record: type](stored_names: str) -> Callable[[Record], Record]:
    """Return a decorator that assigns `stored_names`, in order, to the fields of a named tuple or dataclass.

    Pydantic then validates the class by those names.
    """

    def register_class(record_type: Any) -> Any:
        names = [field.name for field in fields(record_type)] if is_dataclass(record_type) else record_type._fields
        _ATTRIBUTE_NAMES[record_type] = dict(zip(stored_names.split(), names, strict=True))
        record_type.__get_pydantic_core_schema__ = _build_schema
        return record_type

    return register_class


def get_attribute_names(record_type: type) -> Mapping[str, str]:
    """Return the attribute names of `record_type` by stored name, in field order."""
    return _ATTRIBUTE_NAMES[record_type]


def to_stored_dict(record: object) -> dict[str, Any]:
    """Return the field values of `record` by stored name. Nested records are not converted."""
    return {name: getattr(record, attribute) for name, attribute in _ATTRIBUTE_NAMES[type(record)].items()}


def _build_schema(record_type: type, handler: Any) -> Any:
    schema = handler(record_type)
    definition = handler.resolve_ref_schema(schema)
    field_schemas = definition.get("schema", definition)["fields"]
    for field_schema, stored_name in zip(field_schemas, _ATTRIBUTE_NAMES[record_type], strict=True):
        field_schema["validation_alias"] = stored_name
    return schema
