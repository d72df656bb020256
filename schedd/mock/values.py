"""Parsing and formatting of attribute values.

The mock has its own parsers, so that it does not share a parsing bug with the scheduler under test.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from protocol import Failure

MAX_SUBJOBS = 1_000_000
MAX_CORES = 65_536

_AMOUNT_PATTERN = re.compile(r"(\d{1,20})(?:([kmgtp]?)([bw]?))", re.IGNORECASE | re.ASCII)
_DURATION_PATTERN = re.compile(r"(\d{1,12}:){0,3}\d{1,12}", re.ASCII)
_INDEX_RANGE_PATTERN = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)

AttributeValue = str | int | bool


class MockRequestError(ValueError):
    """The server refuses a request with `failure`, and replies after `delay_seconds`."""

    def __init__(self, failure: Failure, detail: str = "", delay_seconds: float = 0) -> None:
        super().__init__(f"{failure.wording} MSG={detail}" if detail else failure.wording)
        self.failure = failure
        self.detail = detail
        self.delay_seconds = delay_seconds


@lru_cache(maxsize=4096)
def try_parse_amount(text: str) -> int | None:
    """Return `text` as a count or a size in bytes, or None if it is neither."""
    match = _AMOUNT_PATTERN.fullmatch(text.lower())
    if match is None:
        return None
    number, scale, unit = match.groups()
    return (int(number) << 10 * " kmgtp".index(scale or " ")) * (4 if unit == "w" else 1)


def parse_amount(text: str) -> int:
    amount = try_parse_amount(text)
    if amount is None:
        raise MockRequestError(Failure.BAD_VALUE, f"{text!r} is not a count or a size")
    return amount


def parse_duration(text: str) -> int:
    if not _DURATION_PATTERN.fullmatch(text):
        raise MockRequestError(Failure.BAD_VALUE, f"{text!r} is not a duration")
    parts = map(int, reversed(text.split(":")))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def format_duration(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def is_true(text: str) -> bool:
    return text.lower() in ("true", "t", "y", "yes", "1")


def parse_indices(text: str) -> list[int]:
    """Return the sorted array indices of `text`, such as `1,3-5` or `1-9:2`."""
    indices: set[int] = set()
    for part in text.split(","):
        match = _INDEX_RANGE_PATTERN.fullmatch(part)
        if match is None or not (
            index_range := range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        ):
            raise MockRequestError(Failure.BAD_VALUE, f"{text!r} is not a range of indices")
        if len(indices) + len(index_range) > MAX_SUBJOBS:
            raise MockRequestError(Failure.BAD_VALUE, f"an array has at most {MAX_SUBJOBS} subjobs")
        indices.update(index_range)
    return sorted(indices)


def format_ranges(sorted_numbers: Iterable[int]) -> str:
    ranges: list[list[int]] = []
    for number in sorted_numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
