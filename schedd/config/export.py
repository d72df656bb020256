"""Write a configuration as TOML with every value stated, so that it does not depend on the defaults."""

from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from schedd.config.credentials import Limit
from schedd.config.fields import UNIT_SECONDS, Duration
from schedd.config.settings import Config
from schedd.model.units import UNLIMITED_WALLTIME

_ORDER_BY_SECTION = {"urgency": "urgency", "sorting": "sorted"}


def format_config(config: Config) -> str:
    return tomli_w.dumps(dump_config(config))


def dump_config(config: Config) -> dict[str, Any]:
    """Return `config` as TOML data, without unset or empty values and the sections of unused job orders."""
    unused_sections = {name for name, order in _ORDER_BY_SECTION.items() if order != config.scheduling.order}
    return {name: value for name, value in _dump_section(config).items() if name not in unused_sections}


def is_duration(field: FieldInfo) -> bool:
    """Return whether the type of `field` contains `Duration` at any depth."""
    duration_validator, type_parts = get_args(Duration)[1], [field.annotation, *field.metadata]
    for part in type_parts:
        type_parts += get_args(part)
    return any(part is duration_validator for part in type_parts)


def _dump_section(section: BaseModel) -> dict[str, Any]:
    table = {}
    for name, field in type(section).model_fields.items():
        if (value := getattr(section, name)) is None or field.exclude:
            continue
        dumped = dump_value(value, field)
        if dumped not in ([], {}) or value != field.default:
            table[name] = dumped
    return table


def dump_value(value: object, field: FieldInfo | None = None) -> object:
    """Return `value` as TOML data in its shortest form. `field` identifies integers that are durations."""
    match value:
        case Limit(soft=None):
            return value.hard
        case BaseModel():
            return _dump_section(value)
        case dict():
            return {key: dump_value(item, field) for key, item in value.items()}
        case tuple():
            return [dump_value(item, field) for item in value]
        case int() if value and field and is_duration(field):
            return _format_duration(value)
        case float() if value.is_integer() and abs(value) < 1e15:
            return int(value)
        case Path():
            return str(value)
    return value


def _format_duration(seconds: int) -> str:
    if seconds >= UNLIMITED_WALLTIME:
        return "unlimited"
    unit = next(unit for unit in "dhms" if seconds % UNIT_SECONDS[unit] == 0)
    return f"{seconds // UNIT_SECONDS[unit]}{unit}"
