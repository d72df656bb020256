"""Parsers for the option values in sched_config."""

import re

from schedd.config.builder import Directive
from schedd.config.diagnostics import IneffectiveError
from schedd.model.units import parse_duration

SCRATCH = "pbs_sched"
"""The key of the builder's table of intermediate values, which are combined into settings after all lines are read."""


def parse_boolean(directive: Directive) -> bool:
    if (digits := re.match("[0-9]+", directive.value)) and digits[0] != directive.value:
        directive.reject_partial_read(directive.value, digits[0], "true or false")
    if directive.value in ("false", "False", "FALSE") or re.match("0+(?![0-9])", directive.value):
        return False
    if not re.match("true$|True$|TRUE|[0-9]", directive.value):
        directive.add_note(f"{directive.value!r} is read as true, like any word except false in pbs_sched")
    return True


def parse_seconds(directive: Directive) -> int:
    try:
        return parse_duration(directive.value)
    except ValueError as error:
        raise IneffectiveError(str(error)) from None
