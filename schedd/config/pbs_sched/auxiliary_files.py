"""Readers for the files in sched_config's directory: holidays, dedicated_time and resource_group."""

import re
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from os.path import lexists
from pathlib import Path
from typing import Any

from schedd.config.builder import ConfigBuilder, Directive, record_status
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.files import read_text
from schedd.config.priority import WEEKDAYS

_DAY_SECONDS = 86400
_WEEKDAYS_BY_KEYWORD = {"weekday": WEEKDAYS[:5], "saturday": ("sat",), "sunday": ("sun",)}
_DATE_TIME = r"(\d{1,2})/(\d{1,2})/(\d{1,4}) (\d{1,2}):(\d{1,2})"


def read_directives(builder: ConfigBuilder, path: Path) -> list[Directive]:
    """Add a directive to `builder` for each line of `path` that is not blank or a comment, and return them."""
    directives = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        text = " ".join(line.partition("#")[0].split())
        if text and not text.startswith("*"):
            name, _, value = text.partition(" ")
            directives.append(Directive(path, line_number, text, name, value))
    builder.add_directives(directives)
    return directives


def _read_auxiliary_file(builder: ConfigBuilder, name: str) -> list[Directive]:
    path = builder.path.with_name(name)
    return read_directives(builder, path) if lexists(path) else []


def _mark_all_not_applied(directives: list[Directive], status: DirectiveStatus, message: str) -> None:
    for directive in directives:
        if directive.status is DirectiveStatus.APPLIED:
            directive.set_status(status, message)


def read_holidays(builder: ConfigBuilder, is_used: bool) -> dict[str, Any] | None:
    """Return the `peak_hours` and `holidays` of `[off_peak]`, or None if it is always prime time."""
    directives = _read_auxiliary_file(builder, "holidays")
    year, holiday_days = 0, []
    peak_hours: dict[str, tuple[int, int]] = {}
    for directive in directives:
        with record_status(directive):
            if directive.name == "HOLIDAYFILE_VERSION1":
                raise UnneededError("it only identifies the file format")
            if directive.name == "YEAR":
                if not re.match(r"[1-8][0-9]{3}\b", directive.value):
                    raise IneffectiveError("write the year with four digits")
                year = int(directive.value[:4])
                if directive.value != str(year):
                    directive.reject_partial_read(directive.value, year, "one year")
            elif directive.name in _WEEKDAYS_BY_KEYWORD or re.fullmatch("[0-9]{4}", directive.name):
                words = directive.value.split()
                weekdays = _WEEKDAYS_BY_KEYWORD.get(directive.name, _WEEKDAYS_BY_KEYWORD["weekday"])
                peak_hours |= dict.fromkeys(weekdays, _parse_peak_hours(words))
                if len(words) > 2:
                    directive.reject_partial_read(directive.value, " ".join(words[:2]), "two times as HHMM")
            elif re.fullmatch("[0-9]{1,3}", directive.name) and 1 <= int(directive.name) <= 366:
                holiday_days.append(int(directive.name))
            else:
                raise IneffectiveError("write YEAR, weekday, saturday, sunday, or a holiday's day of the year")
    if not year:
        _mark_all_not_applied(directives, DirectiveStatus.INEFFECTIVE, "without a YEAR line it is always prime time")
        return None
    if not is_used:
        _mark_all_not_applied(
            directives, DirectiveStatus.UNNEEDED, "sched_config is the same in prime and non-prime time"
        )
    return {
        "peak_hours": {day: interval for day, interval in peak_hours.items() if interval[0] != interval[1]},
        "holidays": [date(year, 1, 1) + timedelta(day - 1) for day in holiday_days],
    }


def _parse_peak_hours(words: list[str]) -> tuple[int, int]:
    prime, non_prime = [*map(str.lower, words), "", ""][:2]
    if not all(re.fullmatch(r"all|none|(?:[01]?[0-9]|2[0-3])?[0-5]?[0-9]|2400", word) for word in (prime, non_prime)):
        raise IneffectiveError("write the starts of prime and non-prime time as HHMM, all or none")
    if prime == "all" or (non_prime == "none" and prime != "none"):
        return 0, _DAY_SECONDS
    if prime == "none" or non_prime == "all":
        return 0, 0
    start, end = (min(int(word) // 100 * 3600 + int(word) % 100 * 60, _DAY_SECONDS) for word in (prime, non_prime))
    return start, end


def read_dedicated_time(builder: ConfigBuilder) -> Iterator[tuple[datetime, datetime]]:
    for directive in _read_auxiliary_file(builder, "dedicated_time"):
        with record_status(directive):
            if (match := re.match(f"{_DATE_TIME} {_DATE_TIME}", directive.text, re.ASCII)) is None:
                raise IneffectiveError("write MM/DD/YYYY HH:MM MM/DD/YYYY HH:MM")
            if match[0] != directive.text:
                directive.reject_partial_read(directive.text, match[0], "MM/DD/YYYY HH:MM MM/DD/YYYY HH:MM")
            numbers = list(map(int, match.groups()))
            start, end = _build_datetime(*numbers[:5]), _build_datetime(*numbers[5:])
            if end <= start:
                raise IneffectiveError("it ends before it starts")
            yield start, end


def _build_datetime(month: int, day: int, year: int, hour: int, minute: int) -> datetime:
    year += 2000 if year < 90 else 1900 if year < 1900 else 0
    try:
        return datetime(min(year, 9000), month, day) + timedelta(hours=hour, minutes=minute)
    except ValueError:
        raise UnsupportedError(f"{month}/{day}/{year} is not a valid date; write MM/DD/YYYY") from None


def read_resource_group(builder: ConfigBuilder, is_used: bool) -> None:
    directives = _read_auxiliary_file(builder, "resource_group")
    for directive in directives:
        with record_status(directive):
            if (match := re.match(r"-?[0-9]+ (\S+) ([0-9]{1,15})(?: |$)", directive.value)) is None:
                raise IneffectiveError("write a name, a number, the parent's name and the shares")
            parent, shares = match[1], int(match[2])
            if match.end() < len(directive.value):
                directive.reject_partial_read(directive.value, f"{shares} shares", "nothing after the shares")
            if not is_used:
                raise IneffectiveError("fair share is off; write `fair_share: true` in sched_config")
            if parent != "root" and not builder.get_value("fairshare", "tree", parent):
                # pbs_sched assigns an undefined parent to its group of unknown users.
                directive.add_note(f"{parent} is not defined above, and gets one share")
                builder.set_derived_value(("fairshare", "tree", parent), {"parent": None, "shares": 1})
            tree_node = {"parent": None if parent == "root" else parent, "shares": shares}
            if builder.get_value("fairshare", "tree", directive.name):
                raise IneffectiveError(f"{directive.name} is already in the tree")
            builder.set_value(directive, ("fairshare", "tree", directive.name), tree_node)
