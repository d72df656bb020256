"""The base class of all configuration sections, and the field types that they share."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from schedd.model.units import UNLIMITED_WALLTIME, parse_duration

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


def _parse_seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('write a duration as seconds, "HH:MM:SS", or a number and s, m, h, d or w')
    if not isinstance(value, str):
        return value
    if value == "unlimited":
        return UNLIMITED_WALLTIME
    if match := re.fullmatch(r"(\d{1,12}) ?([smhdw])", value):
        return int(match[1]) * UNIT_SECONDS[match[2]]
    if value.count(":") == 1:
        raise ValueError(f"{value!r} could be hours or minutes: write HH:MM:SS")
    return parse_duration(value)


Duration = Annotated[int, BeforeValidator(_parse_seconds), Field(ge=0, le=UNLIMITED_WALLTIME)]
"""Seconds, "HH:MM:SS", "DD:HH:MM:SS", "90s", "15m", "2h", "7d", "1w" or "unlimited"."""

PositiveDuration = Annotated[Duration, Field(gt=0)]
Count = Annotated[int, Field(ge=0, le=1 << 60)]
Number = Annotated[float, Field(ge=-1e15, le=1e15)]
