"""Handlers for USERCFG, GROUPCFG, ACCOUNTCFG, CLASSCFG, QOSCFG and SYSCFG, and the legacy keys that they replaced."""

import re
from collections.abc import Callable

from schedd.config.builder import (
    ConfigBuilder,
    Directive,
    DirectiveHandler,
    KeyPath,
    make_setter,
    reject_if_enabled,
    reject_keys,
)
from schedd.config.credentials import DEFAULT, UNLIMITED
from schedd.config.diagnostics import IneffectiveError, UnneededError, UnsupportedError
from schedd.config.maui.ignored import NODE_LIMIT_MESSAGE
from schedd.config.maui.inheritance import resolve_inheritance
from schedd.config.maui.values import (
    SCRATCH,
    make_unknown_name_error,
    parse_boolean,
    parse_count,
    parse_duration,
    parse_float,
    parse_integer,
    parse_number,
    parse_word,
    split_names,
)

_MEASURES = {"JOB": "jobs", "PROC": "cores", "PE": "core_equivalents", "PS": "core_seconds", "WC": "walltime"}
_TARGET_KINDS = {"+": "floor", "-": "ceiling", "^": "usage_cap", "%": "percent_cap"}
_JOB_FLAGS = {
    "PREEMPTOR": "preemptor",
    "PREEMPTEE": "preemptee",
    "ADVRES": "reserved_only",
    "DEDICATEDNODE": "whole_nodes",
}
_UNSUPPORTED_JOB_FLAGS = (
    "BENCHMARK SPAN NOQUEUE HOSTLIST RESMAP SHAREDRESOURCES BYNAME BESTEFFORT NASINGLETASK IGNNODEPOLICIES"
)
_QOS_FLAGS = {
    "PREEMPTOR": "preemptor",
    "PREEMPTEE": "preemptee",
    "NOBF": "no_backfill",
    "RESERVEALWAYS": "always_book",
    "DEDICATED": "whole_nodes",
    "USERESERVED": "reserved_only",
}
# Despite their names, these flags remove a limit from all of a job's credentials. `job_*` are system job limits.
_EXEMPTION_FLAGS = {
    "IGNJOBPERUSER": {"jobs"},
    "IGNPROCPERUSER": {"cores"},
    "IGNNODEPERUSER": {"cores", "job_cores"},
    "IGNSYSMAXPROC": {"cores", "job_cores"},
    "IGNPSPERUSER": {"core_seconds", "job_core_seconds"},
    "IGNSYSMAXPS": {"core_seconds", "job_core_seconds"},
    "IGNJOBQUEUEDPERUSER": {"idle_jobs"},
    "IGNSYSTEM": {"cores", "job_cores", "core_seconds", "job_core_seconds"},
    "IGNUSER": {"jobs", "cores", "job_cores", "core_seconds", "job_core_seconds", "idle_jobs"},
    "IGNALL": {"jobs", "cores", "job_cores", "core_seconds", "job_core_seconds", "idle_jobs"},
}
_INEFFECTIVE_QOS_FLAGS = {
    "NORESERVATION": 'Maui never acted on NORESERVATION; use `flags = ["no_booking"]` in TOML',
    "IGNSYSMAXTIME": "Maui never acted on IGNSYSMAXTIME; write OMAXJWC=-1",
    **{name: f"Maui never acted on {name}" for name in ("IGNSRMAXTIME", "RESTARTPREEMPT", "NTR", "RUNNOW")},
}
_INEFFECTIVE_ATTRIBUTES = {
    NODE_LIMIT_MESSAGE: "MAXNODE MAXINODE OMAXNODE OMAXINODE OMAXJNODE MAXNODEPERUSER MAXNODEPERJOB",
    "Maui never checked it; use `limits.memory_mb` in TOML": "MAXMEM MAXIMEM OMAXMEM OMAXIMEM OMAXJMEM",
    "Maui never checked it": "MINPROC ALIST ID MAXPROCPERNODE MAXPROCPERNODEPERQUEUE OMAXJPE",
    "Maui checks it only on CLASSCFG": "MAXJOBPERUSER MAXPROCPERUSER MAXPROCPERJOB OVERRUN DEFAULT.WCLIMIT MAX.WCLIMIT",
    "Maui checks it only on QOSCFG": "OMAXJPROC OMAXJPS OMAXJWC",
    "Maui uses it only on USERCFG and GROUPCFG": "ADEF",
}


def _parse_limit(directive: Directive) -> dict[str, int] | None:
    first, comma, second = parse_word(directive).partition(",")
    if comma and not second:
        directive.reject_partial_read(directive.value, first, "HARD or SOFT,HARD with no space")
    soft = parse_integer(directive, first)
    hard = parse_integer(directive, second) if second else soft
    if hard == 0:
        directive.add_note("0 sets no limit, so DEFAULT's limit applies")
        return None
    if soft > hard > 0:
        directive.add_note(f"the soft limit comes first; the hard limit is {hard}")
    return {"hard": max(hard, UNLIMITED)} | ({"soft": soft} if soft > 0 and (soft < hard or hard < 0) else {})


def _parse_fairshare_target(directive: Directive) -> dict[str, object] | None:
    text = parse_word(directive)
    value = parse_float(directive, text[:-1] if text[-1] in _TARGET_KINDS else text)
    return {"value": value, "kind": _TARGET_KINDS.get(text[-1], "target")} if value > 0 else None


def _parse_positive_duration(directive: Directive) -> int | None:
    return max(parse_duration(directive), 0) or None


def _make_access_handler(
    get_entry_path: Callable[[Directive], KeyPath], list_field: str, field: str
) -> DirectiveHandler:
    """Return a handler for QLIST, QDEF, PLIST or PDEF. A `&` or `^` in the value sets the combine mode."""

    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        key_path, names = get_entry_path(directive), split_names(directive.value, ",:&^")
        if not names and key_path != ("system",):
            raise IneffectiveError("it has no value")
        if field == list_field:
            builder.set_value(directive, (*key_path, field), [name for item in names for name in _expand_range(item)])
        else:
            if len(names) > 1:
                directive.reject_partial_read(directive.value, names[0], "one name")
            builder.set_value(directive, (*key_path, field), "".join(names[:1]) or None)
        combine = "intersect" if "&" in directive.value else "only" if "^" in directive.value else "add"
        builder.set_derived_value((*key_path, f"{list_field}_combine"), combine)

    return handle_directive


def _expand_range(item: str) -> list[str]:
    match = re.fullmatch(r"(\d{1,2})-(\d{1,2})", item)
    return [str(number) for number in range(int(match[1]), int(match[2]) + 1)] if match else [item]


def _parse_flags(directive: Directive, valid_flags: list[str]) -> list[str]:
    """Return the `valid_flags` in the value. Maui matches them as substrings, so any separator works."""
    flags = [name for name in valid_flags if name in directive.value]
    unknown_words = [
        word for word in re.findall(r"[A-Za-z]+", directive.value) if not any(name in word for name in flags)
    ]
    if not flags:
        raise (
            make_unknown_name_error("flag", unknown_words[0], valid_flags)
            if unknown_words
            else IneffectiveError("it has no value")
        )
    for word in unknown_words:
        directive.add_note(str(make_unknown_name_error("flag", word, valid_flags)))
    return flags


def _make_job_flags_handler(get_entry_path: Callable[[Directive], KeyPath]) -> DirectiveHandler:
    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        flags = _parse_flags(directive, [*_JOB_FLAGS, "RESTARTABLE", *_UNSUPPORTED_JOB_FLAGS.split()])
        if "RESTARTABLE" in flags:
            flags.remove("RESTARTABLE")
            directive.add_note("RESTARTABLE is ignored: `qsub -r` determines whether a job may be requeued")
            if not flags:
                raise UnneededError("; ".join(directive.notes))
        if unsupported_flags := [name for name in flags if name not in _JOB_FLAGS]:
            raise UnsupportedError(f"schedd does not support the flag {unsupported_flags[0]}")
        builder.extend_list(directive, (*get_entry_path(directive), "flags"), [_JOB_FLAGS[name] for name in flags])

    return handle_directive


def _set_qos_flags(builder: ConfigBuilder, directive: Directive) -> None:
    reservation_match = re.search(r"USERESERVED:([^ ,:]+)", directive.value)
    if reservation_match and reservation_match[1] not in _QOS_FLAGS | _EXEMPTION_FLAGS | _INEFFECTIVE_QOS_FLAGS:
        builder.set_value(directive, ("qos", directive.index, "reservation"), reservation_match[1])
        directive.value = directive.value.replace(reservation_match[0], "USERESERVED")
    flags = _parse_flags(
        directive, [*_QOS_FLAGS, *_EXEMPTION_FLAGS, *_INEFFECTIVE_QOS_FLAGS, "PREEMPTSPV", "IGNHOSTLIST"]
    )
    for name in flags:
        if name in ("PREEMPTSPV", "IGNHOSTLIST"):
            raise UnsupportedError(f"schedd does not support the flag {name}")
        if name in _INEFFECTIVE_QOS_FLAGS:
            directive.add_note(_INEFFECTIVE_QOS_FLAGS[name])
    if _INEFFECTIVE_QOS_FLAGS.keys() >= set(flags):
        raise IneffectiveError("; ".join(directive.notes))
    builder.set_value(directive, (SCRATCH, "qos_flags", directive.index), flags)


def _make_exemption_handler(name: str) -> DirectiveHandler:
    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        if parse_integer(directive) >= 0:
            raise UnsupportedError("a QoS can remove a system job limit with -1, but cannot replace it")
        builder.extend_list(directive, ("qos", directive.index, "exempt_from"), [name])

    return handle_directive


def _build_access_handlers(get_entry_path: Callable[[Directive], KeyPath]) -> dict[str, DirectiveHandler]:
    return {
        "QLIST": _make_access_handler(get_entry_path, "qos", "qos"),
        "QDEF": _make_access_handler(get_entry_path, "qos", "default_qos"),
        "PLIST": _make_access_handler(get_entry_path, "partitions", "partitions"),
        "PDEF": _make_access_handler(get_entry_path, "partitions", "default_partition"),
        "JOBFLAGS": _make_job_flags_handler(get_entry_path),
    }


def _build_common_handlers(table: str) -> dict[str, DirectiveHandler]:
    handlers = {
        "PRIORITY": make_setter(f"{table}.*.priority", parse_number),
        "FSTARGET": make_setter(f"{table}.*.fairshare_target", _parse_fairshare_target),
        **_build_access_handlers(lambda directive: (table, directive.index)),
    }
    for message, keys in _INEFFECTIVE_ATTRIBUTES.items():
        handlers |= reject_keys(IneffectiveError(message), keys)
    for stem, measure in _MEASURES.items():
        for prefix, field in (("MAX", "limits"), ("MAXI", "idle_limits")):
            handlers[prefix + stem] = make_setter(f"{table}.*.{field}.{measure}", _parse_limit)
            if table == "qos":
                handlers[f"O{prefix}{stem}"] = make_setter(f"qos.*.override_{field}.{measure}", _parse_limit)
            else:
                handlers |= reject_keys(IneffectiveError("Maui checks it only on QOSCFG"), f"O{prefix}{stem}")
    return handlers


def _build_user_or_group_handlers(table: str) -> dict[str, DirectiveHandler]:
    return {
        **_build_common_handlers(table),
        "ADEF": make_setter(f"{table}.*.default_account", parse_word),
        "MAX.WCLIMIT": _make_max_walltime_handler(table),
    }


def _make_max_walltime_handler(table: str) -> DirectiveHandler:
    set_walltime = make_setter(f"{table}.*.job_limits.walltime", _parse_positive_duration)

    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        if directive.index == DEFAULT:
            raise IneffectiveError("Maui ignored it on DEFAULT; write SYSTEMMAXJOBWALLTIME")
        set_walltime(builder, directive)

    return handle_directive


CREDENTIAL_ATTRIBUTES: dict[str, dict[str, DirectiveHandler]] = {
    "SYSCFG": {
        **reject_keys(IneffectiveError("Maui never used it on SYSCFG"), " ".join(_build_common_handlers("system"))),
        **_build_access_handlers(lambda _: ("system",)),
    },
    "USERCFG": _build_user_or_group_handlers("users"),
    "GROUPCFG": _build_user_or_group_handlers("groups")
    | {"CLASSWEIGHT": reject_if_enabled(parse_count, "schedd has one CLASSWEIGHT for all groups")},
    "ACCOUNTCFG": _build_common_handlers("accounts"),
    "CLASSCFG": {
        **_build_common_handlers("queues"),
        "MAXJOBPERUSER": make_setter("queues.*.user_limits.jobs", _parse_limit),
        "MAXJOB[USER]": make_setter("queues.*.user_limits.jobs", _parse_limit),
        "MAXPROCPERUSER": make_setter("queues.*.user_limits.cores", _parse_limit),
        "MAXPROCPERJOB": make_setter("queues.*.job_limits.cores", parse_count),
        "MAX.WCLIMIT": make_setter("queues.*.job_limits.walltime", _parse_positive_duration),
        "DEFAULT.WCLIMIT": make_setter("queues.*.default_walltime", _parse_positive_duration),
        "OVERRUN": make_setter("queues.*.overrun", _parse_positive_duration),
        "WCOVERRUN": make_setter("queues.*.overrun", _parse_positive_duration),
        "DEFAULT.FEATURES": lambda builder, directive: builder.extend_list(
            directive, ("queues", directive.index, "features"), split_names(directive.value)
        ),
        **reject_keys(IneffectiveError("Maui never read it; set the queue's acl_hosts with qmgr"), "HOSTLIST"),
        **reject_keys(IneffectiveError("Maui never read it"), "NAME STATE OCDPROCFACTOR"),
        **reject_keys(UnsupportedError("schedd does not add extra nodes to a job"), "OCNODE"),
        **reject_keys(IneffectiveError("Maui discarded it; use `queues.NAME.node_access` in TOML"), "NODEACCESSPOLICY"),
    },
    "QOSCFG": {
        **_build_common_handlers("qos"),
        "DEFAULT.WCLIMIT": make_setter("qos.*.default_walltime", _parse_positive_duration),
        **reject_keys(IneffectiveError("Maui never used it on QOSCFG"), "QLIST QDEF"),
        "QFLAGS": _set_qos_flags,
        "QTWEIGHT": make_setter("qos.*.queue_time_weight", parse_number),
        "XFWEIGHT": make_setter("qos.*.expansion_weight", parse_number),
        "QTTARGET": make_setter("qos.*.queue_time_target", _parse_positive_duration),
        "XFTARGET": make_setter("qos.*.expansion_target", lambda directive: parse_float(directive) or None),
        "OMAXJPROC": _make_exemption_handler("job_cores"),
        "OMAXJPS": _make_exemption_handler("job_core_seconds"),
        "OMAXJWC": _make_exemption_handler("job_walltime"),
    },
}

LEGACY_QOS_KEYS: dict[str, DirectiveHandler] = {
    **{f"QOS{name}": CREDENTIAL_ATTRIBUTES["QOSCFG"][name] for name in ("PRIORITY", "QTWEIGHT", "XFWEIGHT")},
    "QOSFLAGS": _set_qos_flags,
    "QOSTARGETXF": CREDENTIAL_ATTRIBUTES["QOSCFG"]["XFTARGET"],
}

_LEGACY_LIMITS: dict[str, KeyPath] = {
    "MAXPROCPERUSER": ("users", DEFAULT, "limits", "cores"),
    **{
        f"MAX{stem}PER{kind}": (f"{kind.lower()}s", DEFAULT, *field)
        for kind in ("USER", "GROUP", "ACCOUNT")
        for stem, field in {
            "JOB": ("limits", "jobs"),
            "PROCSECOND": ("limits", "core_seconds"),
            "JOBQUEUED": ("idle_limits", "jobs"),
        }.items()
    },
}
LEGACY_LIMIT_KEYS: dict[str, DirectiveHandler] = {}
for _stem in _LEGACY_LIMITS:
    LEGACY_LIMIT_KEYS[f"{_stem}COUNT"] = make_setter(f"{SCRATCH}.{_stem}.hard", parse_count)
    LEGACY_LIMIT_KEYS[f"S{_stem}COUNT"] = make_setter(f"{SCRATCH}.{_stem}.soft", parse_count)
    LEGACY_LIMIT_KEYS[f"{_stem}POLICY"] = make_setter(f"{SCRATCH}.{_stem}.on", parse_boolean)


def resolve_credentials(builder: ConfigBuilder) -> None:
    for stem, key_path in _LEGACY_LIMITS.items():
        _resolve_legacy_limit(builder, stem, key_path)
    for name, flags in builder.get_value(SCRATCH, "qos_flags", default={}).items():
        _resolve_qos_flags(builder, name, flags)
    for name in builder.get_value("qos", default={}):
        _resolve_overrides(builder, name)
    resolve_inheritance(builder)


def _resolve_overrides(builder: ConfigBuilder, name: str) -> None:
    """Copy the override limits of QoS `name` to its own `limits`, because Maui applied them there too."""
    for measure, limit in builder.get_value("qos", name, "override_limits", default={}).items():
        if limit is not None:
            builder.mark_not_applied(
                ("qos", name, "limits", measure), "an OMAX limit or IGN flag of this QoS replaces it"
            )
            builder.set_derived_value(("qos", name, "limits", measure), limit)


def _resolve_legacy_limit(builder: ConfigBuilder, stem: str, key_path: KeyPath) -> None:
    legacy_values = builder.get_value(SCRATCH, stem, default={})
    hard, soft = legacy_values.get("hard"), legacy_values.get("soft")
    if not legacy_values.get("on", True):
        message = f"{stem}POLICY turns it off"
    elif key_path in builder.origins:
        message = f"line {builder.origins[key_path].line} replaces it"
    elif hard is None:
        message = f"it needs a {stem}COUNT"
    else:
        limit = {"hard": hard} | ({"soft": soft} if soft and soft < hard else {})
        builder.set_value(builder.origins[SCRATCH, stem, "hard"], key_path, limit)
        return
    for part, value in legacy_values.items():
        if value:
            builder.mark_not_applied((SCRATCH, stem, part), message)


def _resolve_qos_flags(builder: ConfigBuilder, name: str, flags: list[str]) -> None:
    directive = builder.origins[SCRATCH, "qos_flags", name]
    builder.extend_list(directive, ("qos", name, "flags"), [_QOS_FLAGS[flag] for flag in flags if flag in _QOS_FLAGS])
    for limit_name in sorted({limit_name for flag in flags for limit_name in _EXEMPTION_FLAGS.get(flag, ())}):
        if limit_name.startswith("job_"):
            builder.extend_list(directive, ("qos", name, "exempt_from"), [limit_name])
        else:
            field = "override_idle_limits" if limit_name == "idle_jobs" else "override_limits"
            builder.set_derived_value(("qos", name, field, limit_name.removeprefix("idle_")), {"hard": UNLIMITED})
