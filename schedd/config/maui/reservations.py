"""Handlers for standing reservations: SRCFG and the legacy SR* keys."""

import re
import warnings
from typing import Any

from schedd.config.builder import (
    ConfigBuilder,
    Directive,
    DirectiveHandler,
    DirectiveParser,
    make_setter,
    reject_if_enabled,
    reject_keys,
)
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.maui.values import (
    SCRATCH,
    make_choice_parser,
    make_unknown_name_error,
    parse_choice,
    parse_count,
    parse_duration,
    parse_integer,
    parse_word,
    split_names,
)
from schedd.config.priority import WEEKDAYS
from schedd.model.reservations import CredentialType

ACL_CREDENTIAL_TYPES: dict[str, CredentialType] = {
    "USER": "user",
    "GROUP": "group",
    "ACCT": "account",
    "CLASS": "queue",
    "QOS": "qos",
}

_DAY_SECONDS = 86400
_AFFINITIES = {"+": "first", "=": "neutral", "-": "last"}
_POSIX_CLASSES = {"digit": "0-9", "alpha": "a-z", "alnum": "a-z0-9", "lower": "a-z", "upper": "a-z"}
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_SIZE_TERM = re.compile(r"(PROC|MEM|SWAP|DISK)S?[:=](-1|\[?ALL\]?|\d{1,15})([KMGT]?)B?")
_FLAGS = {
    "BYNAME": "by_name",
    "DEDICATEDRESOURCE": "avoid_others",
    "OWNERPREEMPT": "owner_preempts",
    "SPACEFLEX": "",
    "STANDINGRES": "",
    **{
        name: UnsupportedError(f"schedd does not support the flag {name}")
        for name in ("SINGLEUSE", "META", "PREEMPTEE", "TIMEFLEX", "DEDICATEDNODE", "ADVRES", "FORCE")
    },
}


def convert_host_expression(expression: str) -> str | None:
    """Convert Maui's substring `expression` to a pattern for whole names. Return None if it is invalid."""
    if expression == "ALL":
        return ".*"
    pattern = re.sub(r"\[:([a-z]+):\]", lambda match: _POSIX_CLASSES.get(match[1], match[0]), expression)
    if "(?" in pattern:
        return None
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern)
    except re.error, OverflowError, RecursionError, FutureWarning:
        return None
    if "|" in pattern:
        return f".*(?:{pattern}).*"
    start = pattern[1:] if pattern.startswith("^") else f".*{pattern}"
    return start[:-1] if pattern.endswith("$") else f"{start}.*"


def parse_task_size(text: str) -> dict[str, int]:
    """Parse `PROCS:2;MEM:512` into amounts by Maui resource name. Sizes are in MB, and -1 means the whole node."""
    terms = _SIZE_TERM.findall(text.upper())
    return {
        name: -1 if not amount.isdigit() else int(int(amount) * _MEGABYTES.get(unit, 1)) for name, amount, unit in terms
    }


def _build_key_path(directive: Directive, field: str) -> tuple[str, ...]:
    return "reservations", directive.index, field


def _parse_hosts(directive: Directive) -> list[str]:
    patterns = []
    for expression in split_names(directive.value, ", "):
        if (pattern := convert_host_expression(expression)) is None:
            directive.add_note(f"{expression} is not a regular expression, and matches no node")
            continue
        patterns.append(pattern)
        if expression != "ALL" and not (expression.startswith("^") and expression.endswith("$")):
            directive.add_note("as in Maui, an expression matches substrings: n1 also matches n10, ^n1$ does not")
    if not patterns:
        raise IneffectiveError("; ".join(directive.notes) or "it has no value")
    return patterns


def _parse_days(directive: Directive) -> list[str]:
    text = directive.value
    days: list[str] = [day for day in WEEKDAYS if "ALL" in text or day.upper() in text or day.title() in text]
    if "-" in text:
        directive.add_note("a dash does not form a range: only the listed days apply")
    return days


def _parse_access_entry(item: str) -> tuple[str, str, str]:
    """Return the text, effect and affinity of the access list entry `item`."""
    text = item.strip("!*^").rstrip("+-=")
    modifiers = item.replace(text, "", 1)
    if "^" in modifiers:
        raise UnsupportedError("schedd does not support exclusive-or (^) in access lists")
    effect = "deny" if "!" in modifiers else "require" if "*" in modifiers else "allow"
    return text, effect, _AFFINITIES.get(item[-1], "first")


def _make_access_list_handler(field: str) -> DirectiveHandler:
    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        entries = [_parse_access_entry(item) for item in split_names(directive.value, " ,:|")]
        access_entries = [
            {"name": name, "effect": effect, "affinity": affinity} for name, effect, affinity in entries if name
        ]
        if not access_entries:
            raise IneffectiveError("it lists no name")
        builder.extend_list(directive, _build_key_path(directive, field), access_entries)

    return handle_directive


def _parse_access_bound(directive: Directive) -> dict[str, object]:
    text, effect, affinity = _parse_access_entry(parse_word(directive).removeprefix("<").removeprefix("=") or "?")
    if effect == "deny" or text.startswith((">", "=")) or "," in text:
        raise UnsupportedError("schedd supports only a single upper bound")
    return {
        "most": parse_integer(directive, text) if directive.name == "PROCLIMIT" else parse_duration(directive, text),
        "required": effect == "require" or directive.name == "SRMAXTIME",
        "affinity": affinity if directive.name.endswith("LIMIT") else "first",
    }


def _set_task_resources(builder: ConfigBuilder, directive: Directive) -> None:
    size = parse_task_size(directive.value)
    if _SIZE_TERM.sub("", directive.value.upper()).strip(" +,:;"):
        parsed = ";".join(f"{name}:{amount}" for name, amount in size.items())
        directive.reject_partial_read(directive.value, parsed, "integer amounts, as in PROCS:2;MEM:512")
    if size.get("SWAP") or size.get("DISK"):
        raise UnsupportedError("schedd reserves only cores and memory")
    is_whole_node = size.get("PROC") == -1
    builder.set_derived_value((SCRATCH, "reservations", directive.index, "has_no_cores"), not size.get("PROC"))
    builder.set_value(directive, _build_key_path(directive, "task_cores"), 0 if is_whole_node else size.get("PROC", 0))
    builder.set_value(
        directive, _build_key_path(directive, "task_memory_mb"), 0 if is_whole_node else max(size.get("MEM", 0), 0)
    )


def _set_flags(builder: ConfigBuilder, directive: Directive) -> None:
    flags = split_names(directive.value, ",[] ")
    unknown_flag_notes = [str(make_unknown_name_error("flag", name, _FLAGS)) for name in flags if name not in _FLAGS]
    if len(unknown_flag_notes) == len(flags):
        raise IneffectiveError("; ".join(unknown_flag_notes) or "it has no value")
    directive.notes += unknown_flag_notes
    for field in filter(None, (str(parse_choice(name, _FLAGS)) for name in flags if name in _FLAGS)):
        key_path = _build_key_path(directive, field)
        builder.set_value(directive, (SCRATCH, *key_path) if field == "owner_preempts" else key_path, True)


def _parse_owner(directive: Directive) -> dict[str, str]:
    credential_type, _, name = parse_word(directive).partition(":")
    return {"credential": parse_choice(credential_type, ACL_CREDENTIAL_TYPES), "name": name}


def _make_scratch_setter(field: str, parse_value: DirectiveParser) -> DirectiveHandler:
    return make_setter(f"{SCRATCH}.reservations.*.{field}", parse_value)


RESERVATION_ATTRIBUTES: dict[str, DirectiveHandler] = {
    "PERIOD": make_setter(
        "reservations.*.period", make_choice_parser({"DAY": "day", "WEEK": "week", "INFINITY": "always"})
    ),
    "DAYS": _make_scratch_setter("days", _parse_days),
    "STARTTIME": _make_scratch_setter("day_start", parse_duration),
    "ENDTIME": _make_scratch_setter("day_end", parse_duration),
    "WSTARTTIME": _make_scratch_setter("week_start", parse_duration),
    "WENDTIME": _make_scratch_setter("week_end", parse_duration),
    "DEPTH": _make_scratch_setter("depth", parse_integer),
    "OWNER": _make_scratch_setter("owner", _parse_owner),
    "HOSTLIST": make_setter("reservations.*.hosts", _parse_hosts),
    "NODEFEATURES": lambda builder, directive: builder.extend_list(
        directive,
        _build_key_path(directive, "features"),
        [name for name in split_names(directive.value, "[] ,:") if name != "NONE"],
    ),
    "PARTITION": make_setter(
        "reservations.*.partition", lambda directive: None if parse_word(directive) == "ALL" else parse_word(directive)
    ),
    "TASKCOUNT": make_setter("reservations.*.tasks", parse_count),
    "RESOURCES": _set_task_resources,
    "ACCESS": make_setter("reservations.*.avoid_others", make_choice_parser({"DEDICATED": True, "SHARED": False})),
    "FLAGS": _set_flags,
    "USERLIST": _make_access_list_handler("users"),
    "GROUPLIST": _make_access_list_handler("groups"),
    "ACCOUNTLIST": _make_access_list_handler("accounts"),
    "CLASSLIST": _make_access_list_handler("queues"),
    "QOSLIST": _make_access_list_handler("qos"),
    "MAXTIME": make_setter("reservations.*.max_time", _parse_access_bound),
    "TIMELIMIT": make_setter("reservations.*.max_time", _parse_access_bound),
    "PROCLIMIT": make_setter("reservations.*.max_cores", _parse_access_bound),
    "TPN": reject_if_enabled(parse_count, "schedd does not support TPN; set the task size with RESOURCES"),
    **reject_keys(
        UnsupportedError("schedd admits jobs by credential, time and PROCLIMIT only"), "JOBATTRLIST TASKLIMIT"
    ),
    **reject_keys(UnneededError("schedd neither ranks reservations nor charges for them"), "PRIORITY CHARGEACCOUNT"),
    **reject_keys(IneffectiveError("Maui never used it"), "IDLETIME NAME STIDLETIME STTOTALTIME"),
}

LEGACY_RESERVATION_KEYS: dict[str, DirectiveHandler] = {
    "SRFEATURES": RESERVATION_ATTRIBUTES["NODEFEATURES"],
    **reject_keys(IneffectiveError("Maui never acted on it; write SRCFG[name] ACCESS=DEDICATED"), "SRACCESS"),
    **{
        f"SR{name}": RESERVATION_ATTRIBUTES[name]
        for name in split_names(
            "ACCOUNTLIST CHARGEACCOUNT CLASSLIST DAYS DEPTH ENDTIME GROUPLIST HOSTLIST IDLETIME MAXTIME PARTITION "
            "PERIOD PRIORITY QOSLIST RESOURCES STARTTIME TASKCOUNT TPN USERLIST WENDTIME WSTARTTIME"
        )
    },
}


def resolve_reservations(builder: ConfigBuilder) -> None:
    directives_by_name: dict[str, list[Directive]] = {}
    for directive in builder.directives:
        if directive.text.startswith("SR") and directive.status is DirectiveStatus.APPLIED:
            directives_by_name.setdefault(directive.index, []).append(directive)
    reservations = builder.values.setdefault("reservations", {})
    for name, directives in directives_by_name.items():
        reservation = reservations.setdefault(name, {})
        scratch_values = builder.get_value(SCRATCH, "reservations", name, default={})
        _resolve_times(builder, name, reservation, scratch_values)
        if message := _explain_invalid_reservation(reservation, scratch_values):
            del reservations[name]
            for directive in directives:
                directive.set_status(DirectiveStatus.INEFFECTIVE, f"Maui never created this reservation: {message}")
        elif scratch_values.get("owner_preempts") and "owner" in scratch_values:
            reservation["preempting_owner"] = scratch_values["owner"]
        else:
            builder.mark_not_applied(
                (SCRATCH, "reservations", name, "owner"), "only OWNERPREEMPT uses it", DirectiveStatus.UNNEEDED
            )
        message = "schedd computes every occurrence up to `scheduling.horizon`"
        builder.mark_not_applied((SCRATCH, "reservations", name, "depth"), message, DirectiveStatus.UNNEEDED)


def _resolve_times(
    builder: ConfigBuilder, name: str, reservation: dict[str, Any], scratch_values: dict[str, Any]
) -> None:
    period = reservation.setdefault("period", "day")
    fields = {"days": "days", "day_start": "start", "day_end": "end", "week_start": "start", "week_end": "end"}
    for scratch_key, field in fields.items():
        key_path = (SCRATCH, "reservations", name, scratch_key)
        if scratch_key not in scratch_values:
            continue
        if scratch_key.startswith(period):
            period_seconds = _DAY_SECONDS if period == "day" else 7 * _DAY_SECONDS
            value = (
                (min(scratch_values[scratch_key], period_seconds) or None)
                if field == "end"
                else scratch_values[scratch_key]
            )
            builder.set_value(builder.origins[key_path], ("reservations", name, field), value)
        elif (scratch_key, period) == ("week_end", "day") and scratch_values[scratch_key]:
            builder.mark_not_applied(key_path, "list the days in DAYS, or write PERIOD=WEEK", DirectiveStatus.ERROR)
        else:
            builder.mark_not_applied(
                key_path, f"only PERIOD={'DAY' if scratch_key.startswith('day') else 'WEEK'} uses it"
            )


def _explain_invalid_reservation(reservation: dict[str, Any], scratch_values: dict[str, Any]) -> str:
    if not (reservation.get("hosts") or reservation.get("tasks")):
        return "it needs a HOSTLIST or a TASKCOUNT"
    if scratch_values.get("has_no_cores"):
        return "its RESOURCES need PROCS, as in PROCS:1"
    if scratch_values.get("depth", 1) < 1:
        return "its DEPTH is 0"
    if reservation.get("days") == []:
        return "its DAYS list no valid day; write MON,TUE and so on"
    if reservation.get("end") and reservation["end"] <= reservation.get("start", 0):
        return "it ends before it starts; write one reservation on each side of midnight, or use TOML"
    return ""
