"""Formats settings without rounding them, and without showing the number that stands for "unlimited"."""

UNLIMITED_SECONDS = 1 << 39
"""A copy of `UNLIMITED_WALLTIME`. Commands do not import the model, so that they start quickly."""
UNLIMITED_TEXT = "unlimited"


def format_exact_number(value: float, decimal_count: int = 0) -> str:
    """Format `value` with `decimal_count` decimals, or in full if that would round it."""
    text = f"{value:.{decimal_count}f}"
    return text if float(text) == value else repr(value)


def format_limit(value: float) -> str:
    """Format a limit or a number of seconds, in which -1 and `UNLIMITED_SECONDS` both mean no limit."""
    return UNLIMITED_TEXT if value in (-1, UNLIMITED_SECONDS) else format_exact_number(value)
