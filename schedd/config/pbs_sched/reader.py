"""Read a sched_config and its auxiliary files into a `Config`, with a status for every line."""

import re
from pathlib import Path
from typing import Any

from schedd.config.builder import ConfigBuilder, Directive, DirectiveParser, record_status
from schedd.config.credentials import DEFAULT
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.load_result import LoadResult
from schedd.config.pbs_sched.auxiliary_files import (
    read_dedicated_time,
    read_directives,
    read_holidays,
    read_resource_group,
)
from schedd.config.pbs_sched.openpbs import (
    JOB_SORT_KEYS,
    OPENPBS_OPTIONS,
    check_prime_time_prefixes,
    parse_supported_choice,
)
from schedd.config.pbs_sched.options import SCRATCH, parse_boolean, parse_seconds
from schedd.config.validation import find_closest_name

type _SortKeyLines = list[tuple[Directive, object]]
"""Each `key` or `job_sort_key` directive of a period, with its parsed sort key."""

_ALL_PERIODS = ("prime", "non_prime")
_PERIODS = {"all": _ALL_PERIODS, "prime": ("prime",), "non_prime": ("non_prime",), "none": ()}
_SORT_KEYS = {
    "no_sort": None,
    "multi_sort": "multi_sort",
    "shortest_job_first": "shortest_cpu_time",
    "longest_job_first": "longest_cpu_time",
    "smallest_memory_first": "smallest_memory",
    "largest_memory_first": "largest_memory",
    "high_priority_first": "highest_priority",
    "low_priority_first": "lowest_priority",
    "short_walltime_first": "shortest_walltime",
    "large_walltime_first": "longest_walltime",
    "fair_share": "fairshare",
}
_UNNEEDED_OPTIONS = {
    "load_balancing": "it applies only to time-shared nodes",
    "load_balancing_rr": "it applies only to time-shared nodes",
    "sync_time": "schedd stores usage as it is charged",
    "log_filter": "schedd uses log levels instead",
}

# pbs_sched skips a job that does not fit, and makes no job reservation for it.
DEFAULTS = {
    "scheduling": {"order": "sorted", "backfill": "first_fit", "reservation_depth": 0},
    "placement": {"prefer": "first", "pack_nodes": False, "multi_part": True},
    "fairshare": {"measure": "off", "window": 86400, "depth": 14, "decay": 0.5, "relative": True, "unlisted_shares": 0},
}  # fmt: skip


def _parse_shares(directive: Directive) -> int:
    if not re.fullmatch("[0-9]{1,15}", directive.value):
        raise IneffectiveError(f"{directive.value!r} is not a number of shares")
    return int(directive.value)


def _parse_sort_key(directive: Directive) -> str | None:
    if directive.value not in _SORT_KEYS:
        suggestion = find_closest_name(directive.value, _SORT_KEYS, 0)
        raise IneffectiveError(f"pbs_sched has no sort order {directive.value}; the nearest is {suggestion}")
    return _SORT_KEYS[directive.value]


_PER_PERIOD_PARSERS: dict[str, DirectiveParser] = {
    **dict.fromkeys(
        ("round_robin", "by_queue", "strict_fifo", "fair_share", "help_starving_jobs", "sort_queues"), parse_boolean
    ),
    "sort_by": _parse_sort_key,
    "key": _parse_sort_key,
    "job_sort_key": lambda directive: parse_supported_choice(directive, JOB_SORT_KEYS),
}
_GLOBAL_PARSERS: dict[str, DirectiveParser] = {
    "max_starve": parse_seconds,
    "half_life": parse_seconds,
    "unknown_shares": _parse_shares,
    "dedicated_prefix": lambda directive: directive.value,
}
_OPTIONS = (*_PER_PERIOD_PARSERS, *_GLOBAL_PARSERS, *_UNNEEDED_OPTIONS, *OPENPBS_OPTIONS, "ignore_queue")


def read_sched_config(path: Path) -> LoadResult:
    builder = ConfigBuilder(path, DEFAULTS)
    sort_key_lines: dict[str, _SortKeyLines] = {period: [] for period in _ALL_PERIODS}
    directives = read_directives(builder, path)
    for directive in directives:
        with record_status(directive):
            _read_option(builder, directive, sort_key_lines)
    if any(directive.name in (*OPENPBS_OPTIONS, "job_sort_key") for directive in directives):
        for period in _ALL_PERIODS:
            # OpenPBS always sorts queues and always uses all its sort keys.
            for name, value in (("sort_queues", True), ("sort_by", "multi_sort")):
                if builder.get_value(SCRATCH, period, name, default=value) != value:
                    builder.mark_not_applied(
                        (SCRATCH, period, name), f"OpenPBS, whose options the file has, ignores {name}"
                    )
                builder.set_derived_value((SCRATCH, period, name), value)
    peak, off_peak = (_build_sorting(builder, period, sort_key_lines[period]) for period in _ALL_PERIODS)
    builder.set_derived_value(("sorting",), peak)
    calendar = read_holidays(builder, is_used=peak != off_peak)
    check_prime_time_prefixes(builder, has_non_prime_time=calendar is not None)
    if calendar is None:
        prime_directives = {builder.origins.get((SCRATCH, "prime", name)) for name in _PER_PERIOD_PARSERS}
        for name in _PER_PERIOD_PARSERS:
            if builder.origins.get((SCRATCH, "non_prime", name)) not in prime_directives and peak != off_peak:
                builder.mark_not_applied(
                    (SCRATCH, "non_prime", name), "it is always prime time without a YEAR in holidays"
                )
        for directive, key in sort_key_lines["non_prime"]:
            if (directive, key) not in sort_key_lines["prime"]:
                directive.set_status(DirectiveStatus.INEFFECTIVE, "it is always prime time without a YEAR in holidays")
        off_peak = peak
    elif peak != off_peak:
        builder.set_derived_value(("off_peak",), {"sorting": off_peak, **calendar})
    _resolve_fairshare(builder, is_used="fairshare" in peak["keys"] + off_peak["keys"])
    _resolve_dedicated_time(builder)
    return builder.build_result(SCRATCH)


def _read_option(builder: ConfigBuilder, directive: Directive, sort_key_lines: dict[str, _SortKeyLines]) -> None:
    name, _, rest = re.sub(r"^([^: ]*)[: ]*", r"\1 ", directive.text).partition(" ")
    words = [quoted or unquoted for quoted, unquoted in re.findall(r'"([^"]*)"|(\S+)', rest)]
    directive.name, directive.value, period_name = [name, *words, "", ""][:3]
    if name not in _OPTIONS:
        suggestion = find_closest_name(name, _OPTIONS)
        raise IneffectiveError(f"pbs_sched has no option {name}" + (f"; write {suggestion}" if suggestion else ""))
    if not directive.value:
        raise IneffectiveError("it has no value")
    if name in _UNNEEDED_OPTIONS:
        raise UnneededError(_UNNEEDED_OPTIONS[name])
    word_count = 2 if name in _PER_PERIOD_PARSERS or period_name.lower() in _PERIODS else 1
    if len(words) > word_count:
        directive.reject_partial_read(
            rest, " ".join(words[:word_count]), "one value, then optionally prime, non_prime or all"
        )
    if name in (*_GLOBAL_PARSERS, "ignore_queue") and period_name.lower() in _PERIODS.keys() - {"all"}:
        directive.add_note(f"{name} applies at all times, so {period_name!r} is ignored")
    if name == "ignore_queue":
        if directive.value == DEFAULT:
            raise UnsupportedError(f"a queue named {DEFAULT} cannot be ignored; stop it with qmgr")
        builder.set_value(directive, ("queues", directive.value, "ignored"), True)
    elif name in OPENPBS_OPTIONS:
        OPENPBS_OPTIONS[name](builder, directive)
        if period_name.lower() in _PERIODS.keys() - {"all"}:
            raise UnsupportedError(f"schedd has one {name} for prime and non-prime time; write ALL")
    elif name in _GLOBAL_PARSERS:
        builder.set_value(directive, (SCRATCH, name), _GLOBAL_PARSERS[name](directive))
    else:
        if period_name and period_name.lower() not in _PERIODS:
            directive.add_note(f"{period_name!r} is not prime, non_prime or all, so the line applies at all times")
        if not (periods := _PERIODS.get(period_name.lower(), _ALL_PERIODS)):
            raise IneffectiveError("it applies at no time; write prime, non_prime or all")
        value = _PER_PERIOD_PARSERS[name](directive)
        for period in periods:
            if name in ("key", "job_sort_key"):
                sort_key_lines[period].append((directive, value))
            else:
                builder.set_value(directive, (SCRATCH, period, name), value)


def _build_sorting(builder: ConfigBuilder, period: str, sort_key_lines: _SortKeyLines) -> dict[str, Any]:
    options = builder.get_value(SCRATCH, period, default={})
    keys = [options.get("sort_by")]
    if keys == ["multi_sort"]:
        keys = [key for _, key in sort_key_lines]
    elif all(builder.get_value(SCRATCH, other_period, "sort_by") != "multi_sort" for other_period in _ALL_PERIODS):
        for directive, _ in sort_key_lines:
            directive.set_status(DirectiveStatus.INEFFECTIVE, "keys apply only with `sort_by: multi_sort`")
    queues = "round_robin" if options.get("round_robin") else "one_by_one" if options.get("by_queue") else "merged"
    max_starve_seconds = builder.get_value(SCRATCH, "max_starve", default=0)
    return {
        "keys": ["fairshare"] * options.get("fair_share", 0) + [key for key in keys if key not in (None, "multi_sort")],
        "queues": queues,
        "by_queue_priority": options.get("sort_queues", False),
        "strict_within_queue": options.get("strict_fifo", False),
        "starving_after": max_starve_seconds if options.get("help_starving_jobs") else None,
    }


def _resolve_fairshare(builder: ConfigBuilder, is_used: bool) -> None:
    read_resource_group(builder, is_used)
    if not is_used:
        for name in ("half_life", "unknown_shares", "measure", "entity", "decay"):
            builder.mark_not_applied((SCRATCH, name), "fair share is off; write `fair_share: true`")
        return
    builder.values["fairshare"].update(
        measure=builder.get_value(SCRATCH, "measure", default="cpu_time"),
        decay=builder.get_value(SCRATCH, "decay", default=0.5),
        window=builder.get_value(SCRATCH, "half_life") or 86400,
        unlisted_shares=builder.get_value(SCRATCH, "unknown_shares", default=0),
    )
    builder.add_file_note("pbs_sched's binary `usage` file is not read, so fair share starts with no history")


def _resolve_dedicated_time(builder: ConfigBuilder) -> None:
    dates, prefix = list(read_dedicated_time(builder)), builder.get_value(SCRATCH, "dedicated_prefix")
    if dates or prefix:
        # Without dates the reservation is never active, so jobs in the dedicated queues stay pending.
        timing = {"period": "dates", "dates": dates} if dates else {"period": "day", "days": []}
        builder.set_derived_value(
            ("reservations", "dedicated"), {**timing, "queues": [f"{prefix}*"] if prefix else [], "confines": True}
        )
