"""Formatting of values as in the output of Maui's commands."""

from collections.abc import Iterable, Mapping
from typing import Any

from schedd.formatting.settings import UNLIMITED_SECONDS
from schedd.text import escape_unprintable

NONE = "[NONE]"
INFINITY_THRESHOLD_SECONDS = 100 * 86400

_RESOURCE_LABELS = {"cores": "PROCS", "memory": "MEM", "swap": "SWAP", "disk": "DISK", "gpus": "GPUS"}


def escape_strings(value: Any) -> Any:
    """Return the JSON `value` with the unprintable characters of all its strings escaped."""
    if isinstance(value, str):
        return escape_unprintable(value)
    if isinstance(value, list):
        return [escape_strings(item) for item in value]
    if isinstance(value, dict):
        return {escape_unprintable(key): escape_strings(item) for key, item in value.items()}
    return value


def format_field(text: str | None, empty: str = "-") -> str:
    """Return `text` without spaces, or `empty`, so that scripts can split a row even at a group `domain users`."""
    return text.replace(" ", "_") if text else empty


def format_duration(seconds: float | None, unlimited_text: str = "INFINITY") -> str:
    if seconds is None or seconds >= INFINITY_THRESHOLD_SECONDS:
        return unlimited_text
    return format_setting_duration(seconds)


def format_setting_duration(seconds: float) -> str:
    """Format `seconds` as `format_duration` does, but with INFINITY only for "unlimited", not from 100 days."""
    if seconds >= UNLIMITED_SECONDS:
        return "INFINITY"
    minutes, second = divmod(abs(int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    prefix = f"{days}:{hour:02}" if days else hour or "00"
    return f"{'-' if seconds <= -1 else ''}{prefix}:{minute:02}:{second:02}"


def format_interval(start_time: int | None, end_time: int | None, unlimited_text: str = "INFINITY") -> str:
    return format_duration(None if start_time is None or end_time is None else end_time - start_time, unlimited_text)


def compute_percent(part: float, total: float) -> float:
    return 100 * part / total if total else 0.0


def format_priority(priority: float) -> str:
    """Format `priority` as an integer, as Maui does, unless it is so small that rounding would hide the order."""
    return f"{priority:.0f}" if abs(priority) >= 100 or priority == int(priority) else f"{priority:.3g}"


def format_bracketed(names: Iterable[str]) -> str:
    return "".join(f"[{format_field(name)}]" for name in names) or NONE


def convert_to_megabytes(byte_count: int) -> int:
    return byte_count >> 20


def format_resources(amounts: Mapping[str, int]) -> str:
    """Format `amounts` as in `PROCS: 4  MEM: 8G`."""
    parts = []
    for name in {**_RESOURCE_LABELS, **amounts}:
        if amount := amounts.get(name):
            text = str(amount)
            if name in ("memory", "swap", "disk"):
                text = f"{amount >> 30}G" if amount >= 10 << 30 else f"{convert_to_megabytes(amount)}M"
            parts.append(f"{_RESOURCE_LABELS.get(name, name)}: {text}")
    return "  ".join(parts) or NONE
