"""Durations and sizes in PBS syntax, and the sentinel values for unlimited times."""

import re
from datetime import datetime, tzinfo
from typing import Final

UNLIMITED_WALLTIME: Final = 1 << 39
"""The walltime of a job that requested none. Timestamps at or above it represent the ends of such jobs.

Those jobs are assumed to end in start order; otherwise new ones could backfill past a job reservation indefinitely.
"""

MAX_START_TIME: Final = 2 * UNLIMITED_WALLTIME - 1
"""The latest start of a job reservation, so that every job reservation ends before FOREVER."""

FOREVER: Final = 1 << 41
"""The end time of a reservation without an end. It is later than the end of any job."""

MAX_DATE_TIME: Final = 253_402_128_000
"""The latest timestamp that is formatted as a date. `datetime` ends at the year 9999; a walltime may not."""

MAX_AMOUNT: Final = 1 << 56
"""The maximum size, 64 PiB, so that sums of sizes fit in 64 bits."""

MEBIBYTE: Final = 1 << 20

_DURATION_PATTERN = re.compile(r"(?:(?:(?:(\d{1,12}+):)??(\d{1,12}+):)?(\d{1,12}+):)?(\d{1,15})(?:\.\d*)?", re.ASCII)
_SIZE_PATTERN = re.compile(r"(\d{1,20})([kmgtp]?)([bw]?)", re.ASCII | re.IGNORECASE)


def parse_duration(text: str) -> int:
    """Return the seconds in `text`, which has the format `[[[DD:]HH:]MM:]SS`."""
    match = _DURATION_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a duration: write seconds or HH:MM:SS")
    days, hours, minutes, seconds = match.groups(0)
    total = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
    return min(total, UNLIMITED_WALLTIME)


def format_duration(seconds: int) -> str:
    """Format `seconds` as `H:MM:SS`, which qsub accepts as a walltime."""
    if seconds >= UNLIMITED_WALLTIME:
        return "unlimited"
    minutes, remainder = divmod(abs(seconds), 60)
    return f"{'-' if seconds < 0 else ''}{minutes // 60}:{minutes % 60:02}:{remainder:02}"


def format_timestamp(timestamp: int, time_zone: tzinfo | None, time_format: str) -> str:
    if timestamp > MAX_DATE_TIME:
        return "a date beyond 9999"
    return datetime.fromtimestamp(max(timestamp, 0), time_zone).strftime(time_format)


def parse_size(text: str, word_bytes: int = 8) -> int:
    """Return the bytes in `text`, such as `512mb` or `2gw`. `word_bytes` is the server's word size."""
    match = _SIZE_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size: write a whole number and kb, mb, gb or tb")
    number, prefix, unit = match.groups()
    size = int(number) << 10 * " kmgtp".index(prefix.lower() or " ")
    if unit in ("w", "W"):
        size *= word_bytes
    if size > MAX_AMOUNT:
        raise ValueError(f"{text!r} is larger than the limit of 64pb")
    return size


def format_size(size: int) -> str:
    """Format `size` exactly, in the largest unit that divides it."""
    for power, unit in ((40, "tb"), (30, "gb"), (20, "mb"), (10, "kb")):
        if size and size % (1 << power) == 0:
            return f"{size >> power}{unit}"
    return f"{size}b"
