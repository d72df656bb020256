"""Parses times and durations in the formats of Maui's commands."""

import re
from datetime import datetime, timedelta, tzinfo

from schedd.control.errors import RequestError
from schedd.model.units import parse_duration

_MAUI_TIME = re.compile(r"(?:(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)?(?:_(\d\d?)(?:/(\d\d?)(?:/(\d\d|\d{4}))?)?)?", re.ASCII)
_MAX_SECONDS = 100 * 365 * 86400


def parse_duration_parameter(text: str) -> int:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if seconds > _MAX_SECONDS:
        raise RequestError(f"'{text}' is more than a century")
    return seconds


def parse_time_parameter(text: str, now: int, time_zone: tzinfo) -> int:
    """Return the epoch time of `text`: a time in Maui's format, `+DURATION` after `now`, or ISO 8601."""
    if text.startswith("+"):
        return now + parse_duration_parameter(text[1:])
    try:
        match = _MAUI_TIME.fullmatch(text)
        parsed = (
            _build_datetime(match, datetime.fromtimestamp(now, time_zone)) if match else datetime.fromisoformat(text)
        )
        timestamp = int((parsed if parsed.tzinfo else parsed.replace(tzinfo=time_zone)).timestamp())
    except ValueError, OverflowError:
        formats = "HH[:MM[:SS]][_MO[/DD[/YY]]], +HH:MM:SS or YYYY-MM-DDTHH:MM"
        raise RequestError(f"'{text}' is not a time: write {formats}") from None
    if timestamp > now + _MAX_SECONDS:
        raise RequestError(f"'{text}' is more than a century away")
    return timestamp


def _build_datetime(match: re.Match[str], today: datetime) -> datetime:
    hour, minute, second = (int(group or 0) for group in match.groups()[:3])
    if minute > 59 or second > 59 or (hour, minute, second) > (24, 0, 0):
        raise ValueError(f"the time of day in {match[0]!r} is out of range")
    month, day = (int(match[4]), int(match[5] or 1)) if match[4] else (today.month, today.day)
    year = today.year
    if match[6]:
        year = int(match[6]) + 2000 * (len(match[6]) == 2)
    elif month < today.month - 1 or (month == today.month - 1 and day < today.day):
        # A date more than a month ago means next year. A more recent one is probably a typing error.
        year += 1
    return datetime(year, month, day) + timedelta(hours=hour, minutes=minute, seconds=second)
