"""JSON encoding of model values. Decoding validates every type and executes no code."""

import json
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeAliasType, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter

from schedd.model.state import STATE_FIELDS, MappingField, PackedWaitTimes, SchedulerState, StateChange
from schedd.model.stored_names import get_attribute_names

_USAGE_WINDOW_ADAPTER = TypeAdapter(dict[str, tuple[float, float]], config=ConfigDict(ser_json_inf_nan="constants"))


encode_json = json.JSONEncoder(default=sorted, separators=(",", ":"), check_circular=False).encode
"""Encodes a set as a sorted list. `PackedWaitTimes`, which holds bytes, needs `encode_state_value`."""


class EncodedJson(str):
    """Text that is already JSON and must not be encoded again."""


def encode_state_value(value: Any) -> str:
    """Return the JSON text of `value`, a scalar field or a mapping entry of `SchedulerState`."""
    if type(value) is dict:
        # A usage window changes in every iteration, and pydantic encodes floats several times faster than json.
        return _USAGE_WINDOW_ADAPTER.dump_json(value).decode()
    if type(value) is PackedWaitTimes:
        value = [urlsafe_b64encode(array).decode() for array in value]
    return encode_json(value)


@cache
def _get_adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(val_json_bytes="base64"))


def validate_value(hint: Any, parsed: Any) -> Any:
    """Convert `parsed`, a result of `json.loads`, to the type `hint`. Raise ValueError if it does not conform."""
    return _get_adapter(hint).validate_python(parsed)


@cache
def get_field_types(record_type: type) -> dict[str, Any]:
    """Return the field types of `record_type` by stored name."""
    hints = get_type_hints(record_type)
    return {name: hints[attribute] for name, attribute in get_attribute_names(record_type).items()}


def get_stored_defaults(record_type: Any) -> dict[str, Any]:
    """Return the field defaults of the named tuple class `record_type` by stored name."""
    defaults, attribute_names = record_type._field_defaults, get_attribute_names(record_type)
    return {name: defaults[attribute] for name, attribute in attribute_names.items() if attribute in defaults}


def get_type_arguments(hint: Any) -> tuple[Any, ...]:
    """Return the type arguments of `hint`, and also its value if it is an alias from a `type` statement."""
    return (hint.__value__, *get_args(hint)) if isinstance(get_origin(hint) or hint, TypeAliasType) else get_args(hint)


def diff_states(old: SchedulerState, new: SchedulerState) -> Iterator[StateChange]:
    """Yield the changes that transform `old` into `new`. Mapping entries are compared by identity."""
    for field in STATE_FIELDS.values():
        old_value, new_value = field.get_value(old), field.get_value(new)
        if old_value is new_value:
            continue
        if isinstance(new_value, Mapping):
            yield from (StateChange(field, key, None) for key in old_value.keys() - new_value.keys())
            for key, value in new_value.items():
                if old_value.get(key) is not value:
                    yield StateChange(field, key, value)
        elif old_value != new_value:
            yield StateChange(field, None, new_value)


def decode_change(stored_name: str, key: Any, value: Any) -> StateChange:
    field, hint = STATE_FIELDS[stored_name], get_field_types(SchedulerState)[stored_name]
    if not isinstance(field, MappingField):
        return StateChange(field, None, validate_value(hint, value))
    key_type, value_type = get_args(hint)
    return StateChange(
        field, validate_value(key_type, key), None if value is None else validate_value(value_type, value)
    )
