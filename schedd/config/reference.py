"""Generate docs/settings.md, the Markdown reference of all settings, from the `Config` model."""

import json
from collections.abc import Iterator
from datetime import date, datetime
from inspect import cleandoc
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from schedd.config.credentials import BaseCredentialSettings, CredentialSettings
from schedd.config.export import dump_value, is_duration
from schedd.config.priority import EnabledFactorWeight, FactorWeight, SortingSettings
from schedd.config.settings import Config
from schedd.config.validation import find_section_class

_INTRODUCTION = """\
# Settings

This page lists every key of a TOML configuration. `schedd config reference` generates it from the model that
validates the file. [Configuration](configuration.md) has examples. The defaults apply to TOML files; a maui.cfg or
a sched_config uses the defaults of Maui or pbs_sched.

A **duration** is a number of seconds, or a string such as `"90s"`, `"15m"`, `"2h"`, `"7d"`, `"1w"`,
`"HH:MM:SS"`, `"DD:HH:MM:SS"` or `"unlimited"`.
"""
_TYPE_NAMES: dict[object, str] = {
    str: "string", int: "integer", float: "number", bool: "true or false", Path: "path", date: "date",
    datetime: "date and time",
}  # fmt: skip


def format_reference() -> str:
    titles: dict[type[BaseModel], list[str]] = {Config: ["Top level"]}
    for name, field in Config.model_fields.items():
        if section := find_section_class(field.annotation):
            is_keyed_by_name = get_origin(field.annotation) is dict
            titles.setdefault(section, []).append(f"`[{name}.NAME]`" if is_keyed_by_name else f"`[{name}]`")
    sections = list(titles)
    for section in sections:
        for field in section.model_fields.values():
            nested_section = find_section_class(field.annotation)
            if nested_section and nested_section not in sections and nested_section is not EnabledFactorWeight:
                sections.append(nested_section)
    lines = [_INTRODUCTION]
    for section in sections:
        lines += _format_section(section, ", ".join(titles.get(section, [section.__name__])))
    return "\n".join(lines)


def _format_section(section: type[BaseModel], title: str) -> Iterator[str]:
    yield from (f"## {title}", "")
    if section.__doc__:
        yield from (cleandoc(section.__doc__), "")
    inherited: set[str] = set()
    if section is CredentialSettings:
        yield from ("The entry named DEFAULT supplies the values that other entries leave unset.", "")
    elif issubclass(section, BaseCredentialSettings):
        inherited = set(CredentialSettings.model_fields)
        missing_keys = ", ".join(f"`{name}`" for name in sorted(inherited - set(section.model_fields)))
        sentence = "All the keys of `[users.NAME]`" + (f" except {missing_keys}" if missing_keys else "")
        if inherited >= set(section.model_fields):
            yield from (f"{sentence}.", "")
            return
        yield from (f"{sentence}, plus the following.", "")
    yield from ("| Key | Value | Default | Meaning |", "|---|---|---|---|")
    for name, field in section.model_fields.items():
        if name not in inherited and not (section is Config and find_section_class(field.annotation)):
            type_name = _format_type(field.annotation, field)
            yield f"| `{name}` | {type_name} | {_format_default(field)} | {field.description} |"
    yield ""


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, FactorWeight):
        return f"weight {dump_value(field.default.weight)}"
    if field.default in (None, (), {}) or isinstance(field.default, BaseModel):
        return ""
    # JSON and TOML spell scalars and flat lists alike, and `json` keeps a list on one line.
    return f"`{json.dumps(dump_value(field.default, field))}`"


def _format_type(annotation: Any, field: FieldInfo) -> str:
    if isinstance(annotation, TypeAliasType):
        return _format_type(annotation.__value__, field)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, UnionType):
        return _format_type(next(argument for argument in arguments if argument is not NoneType), field)
    if origin is Literal:
        return ", ".join(f"`{argument}`" for argument in arguments)
    if origin is tuple:
        return f"{'list' if arguments[-1] is ... else 'pair'} of {_format_type(arguments[0], field)}"
    if origin is dict:
        keys = "name" if arguments[0] is str else _format_type(arguments[0], field)
        return f"table of {_format_type(arguments[1], field)} by {keys}"
    if section := find_section_class(annotation):
        name = (FactorWeight if section is EnabledFactorWeight else section).__name__
        return "the keys of `[sorting]`" if section is SortingSettings else f"[{name}](#{name.lower()})"
    return "duration" if annotation is int and is_duration(field) else _TYPE_NAMES[annotation]
