"""Parsers for Maui's numbers, durations, booleans and choices. A value that Maui ignored raises IneffectiveError."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from schedd.config.builder import Directive
from schedd.config.diagnostics import IneffectiveError, NotAppliedError
from schedd.config.validation import find_closest_name
from schedd.model.units import UNLIMITED_WALLTIME

SCRATCH = "maui"
"""The key of the builder's table of intermediate values, which are combined into settings after all lines are read."""

TRUE_VALUES = ("TRUE", "True", "true", "ON", "YES", "Yes", "yes", "1")
FALSE_VALUES = ("FALSE", "False", "false", "OFF", "Off", "off", "NO", "No", "no", "0")

_MAX_NUMBER = 1e15
_C_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,15}|0[0-7]{0,20}|\d{1,18})")
_DECIMAL = re.compile(r"[-+]?(?:\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})(?:[eE][-+]?\d{1,2})?")
_SUGGESTED_NAMES = {
    "PSDEDICATED": "DEDICATEDPS",
    "PESDEDICATED": "DEDICATEDPES",
    "PSUTILIZED": "UTILIZEDPS",
    "DEDICATED": "SINGLEJOB",
    "FLAGS": "QFLAGS",
    "QFLAGS": "JOBFLAGS",
    "TARGWEIGHT": "TARGETWEIGHT",
    "SERVWEIGHT": "SERVICEWEIGHT",
    "SERVICECAP": "SERVICEWCAP",
    "SERVCAP": "SERVICEWCAP",
    "ENFORCERESOURCELIMITS": "RESOURCELIMITPOLICY",
    "RESOURCEAVAILABILITYPOLICY": "NODEAVAILABILITYPOLICY",
    "MAXJOBQUEUED": "MAXIJOB",
    "MAXNODES": "MAXPROC",
}


def make_unknown_name_error(kind: str, name: str, valid_names: Collection[str]) -> NotAppliedError:
    """Return the error for `name`, which is not in `valid_names`, with a suggested replacement if one is close."""
    suggestion = _SUGGESTED_NAMES.get(name.upper())
    if suggestion not in valid_names or name.upper() in valid_names:
        suggestion = find_closest_name(name, valid_names, cutoff=0.7)
    if suggestion:
        return IneffectiveError(f"Maui has no {kind} {name}; write {suggestion}")
    valid_values = f"; it has {', '.join(valid_names)}" if kind == "value" else ""
    return IneffectiveError(f"Maui has no {kind} {name}{valid_values}")


def parse_word(directive: Directive) -> str:
    first, _, rest = directive.value.partition(" ")
    if not first:
        raise IneffectiveError("it has no value")
    if rest:
        directive.reject_partial_read(directive.value, first, "one word, with # before any comment")
    return first


def split_names(text: str, separators: str = " ,:") -> list[str]:
    return re.findall(f"[^{re.escape(separators)}]+", text)


def _parse_c_integer(text: str) -> int | None:
    """Parse the prefix of `text` like C's `strtol` with base 0, as Maui does."""
    if (match := _C_INTEGER.match(text)) is None:
        return None
    digits = match[0].lstrip("+-").lower()
    return int(match[0], 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10)


def parse_number(directive: Directive, text: str | None = None, default: int = 0) -> float:
    """Parse `text` or the directive's value. A decimal that Maui misread is used as written, unless Maui read `default`."""
    text = parse_word(directive) if text is None else text
    maui_value = _parse_c_integer(text)
    if maui_value is None:
        raise IneffectiveError(f"{text!r} is not an integer")
    if _DECIMAL.fullmatch(text) and float(text) != maui_value:
        if maui_value == default:
            raise IneffectiveError(f"Maui reads only integers, and read {text} as {maui_value}")
        directive.add_note(f"Maui misread this as {maui_value}; schedd uses it as written")
        return min(max(float(text), -_MAX_NUMBER), _MAX_NUMBER)
    if not _C_INTEGER.fullmatch(text) and not _DECIMAL.fullmatch(text):
        directive.reject_partial_read(text, maui_value, "an integer with no separator or unit")
    return maui_value


def parse_integer(directive: Directive, text: str | None = None) -> int:
    value = parse_number(directive, text)
    if value != int(value):
        directive.reject_partial_read(text or directive.value, int(value), "an integer with no separator or unit")
    return int(value)


def parse_count(directive: Directive) -> int | None:
    """Return a positive integer, or None for a value of 0 or less, which means no limit."""
    return max(parse_integer(directive), 0) or None


def parse_float(directive: Directive, text: str | None = None) -> float:
    text = parse_word(directive) if text is None else text
    if (match := _DECIMAL.match(text)) is None:
        raise IneffectiveError(f"{text!r} is not a number")
    if match[0] != text:
        directive.reject_partial_read(text, match[0], "a number such as 0.8, with a decimal point and no unit")
    return float(match[0])


def parse_duration(directive: Directive, text: str | None = None) -> int:
    text = parse_word(directive) if text is None else text
    if text == "INFINITY":
        return UNLIMITED_WALLTIME
    if ":" not in text:
        return min(parse_integer(directive, text), UNLIMITED_WALLTIME)
    fields = [re.match(r"-?\d{1,12}", field) for field in split_names(text, ":")[:4]]
    if not any(fields):
        raise IneffectiveError(f"{text!r} is not a duration; write seconds or HH:MM:SS")
    if len(fields) == 2:
        directive.add_note(f"{text} means hours and minutes, as it did in Maui")
    units = (86400, 3600, 60, 1) if len(fields) == 4 else (3600, 60, 1)
    seconds = sum(int(field[0]) * unit for field, unit in zip(fields, units, strict=False) if field)
    if ":".join(field[0] for field in fields if field) != text:
        directive.reject_partial_read(text, f"{seconds} seconds", "seconds, HH:MM:SS or DD:HH:MM:SS")
    return min(seconds, UNLIMITED_WALLTIME)


def parse_boolean(directive: Directive) -> bool:
    text = parse_word(directive)
    if text not in TRUE_VALUES + FALSE_VALUES:
        raise IneffectiveError(f"Maui does not accept {text!r} as a boolean; write TRUE or FALSE")
    return text in TRUE_VALUES


def parse_choice[T](text: str, choices: Mapping[str, T | NotAppliedError]) -> T:
    """Return `choices[text]`, or raise it if it is an error."""
    if text not in choices:
        raise make_unknown_name_error("value", text, choices)
    choice = choices[text]
    if isinstance(choice, NotAppliedError):
        raise type(choice)(str(choice))
    return choice


def make_choice_parser(choices: Mapping[str, Any]) -> Callable[[Directive], Any]:
    return lambda directive: parse_choice(parse_word(directive), choices)
