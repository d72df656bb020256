"""Handlers for the daemon, backfill, preemption and enforcement keys, and for RMCFG, SCHEDCFG and AMCFG."""

import os
from pathlib import Path
from typing import Any

from schedd.config.builder import ConfigBuilder, Directive, DirectiveHandler, make_setter, record_status, reject_keys
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.load_result import MauiFiles
from schedd.config.maui.ignored import ALLOCATION_MANAGER_HANDLER, IGNORED_KEYS
from schedd.config.maui.values import (
    FALSE_VALUES,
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

_MIN_DEBUG_LOG_LEVEL = 7
_BACKFILL_METRICS = {
    "PROCS": "cores",
    "SECONDS": "seconds",
    "PROCSECONDS": "core_seconds",
    "NODES": UnsupportedError("schedd supports only PROCS, SECONDS and PROCSECONDS"),
}
_UNSUPPORTED_BACKFILL = UnsupportedError("schedd supports only FIRSTFIT and BESTFIT backfill")


def _parse_admins(directive: Directive) -> list[str]:
    users = []
    for entry in directive.value.split():
        # Maui kept only the last name of a comma-separated list. Granting the others would widen access.
        *dropped_names, name = split_names(entry, ",") or [""]
        if dropped_names:
            directive.add_note(
                f"Maui dropped {', '.join(dropped_names)}, and so does schedd: separate names with spaces"
            )
        if name == "all" or (name == "ALL" and directive.name != "ADMIN3"):
            directive.add_note(f"{name} is not a user: only ADMIN3 ALL means everyone")
        elif name:
            users.append(name)
    if not users:
        raise IneffectiveError("; ".join(directive.notes) or "it lists no user")
    return users


def _parse_server_mode(directive: Directive) -> bool:
    single_step_error = UnsupportedError("run `schedd run --once` for a single iteration")
    modes = {"NORMAL": False, "TEST": True, "SIMULATION": True, "PROFILE": True, "SINGLESTEP": single_step_error}
    read_only = bool(parse_choice(parse_word(directive), modes))
    if read_only:
        directive.add_note("schedd plans, but starts no job")
    return read_only


def _parse_backfill_policy(directive: Directive) -> str:
    if parse_word(directive) in (*FALSE_VALUES, "[NONE]"):
        return "none"
    preempt_error = UnsupportedError("schedd preempts by flag: give the jobs PREEMPTEE and PREEMPTOR")
    unsupported_policies = dict.fromkeys(("GREEDY", "BESTTIMEFIT", "LAZY"), _UNSUPPORTED_BACKFILL)
    policies = {"FIRSTFIT": "first_fit", "BESTFIT": "best_fit", "NONE": "none"}
    if parse_word(directive) == "ON":
        raise IneffectiveError("Maui has no value ON, and kept its default; write FIRSTFIT")
    return str(parse_choice(parse_word(directive), {**policies, **unsupported_policies, "PREEMPT": preempt_error}))


def _set_reservation_pool(builder: ConfigBuilder, directive: Directive) -> None:
    pool = str(int(directive.index[:9])) if directive.index.isdecimal() else "0"
    if directive.name == "RESERVATIONDEPTH":
        if (depth := parse_integer(directive)) < 0:
            raise IneffectiveError("Maui rejects a negative depth")
        builder.set_value(directive, (SCRATCH, "pools", pool, "depth"), depth)
    else:
        builder.set_value(directive, (SCRATCH, "pools", pool, "qos"), directive.value.split())


def _parse_optional_duration(directive: Directive) -> int | None:
    return None if (seconds := parse_duration(directive)) < 0 or parse_word(directive) == "INFINITY" else seconds


def _set_resource_limit(builder: ConfigBuilder, directive: Directive) -> None:
    disk_error = UnsupportedError("the server does not measure a job's use of disk")
    blocked_error = UnsupportedError("schedd supports only ALWAYS and EXTENDEDVIOLATION")
    for term in directive.value.split():
        resource, *rest = term.split(":", 3)
        policy, action, duration_text = rest + ["ALWAYS", "REQUEUE", "0"][len(rest) :]
        field = parse_choice(resource, {"PROC": "cores", "MEM": "memory", "SWAP": "swap", "DISK": disk_error})
        is_extended = parse_choice(
            policy, {"ALWAYS": False, "EXTENDEDVIOLATION": True, "BLOCKEDWORKLOADONLY": blocked_error}
        )
        if action not in ("CANCEL", "REQUEUE", "SUSPEND"):
            directive.add_note(f"Maui has no action {action}, and used REQUEUE")
            action = "REQUEUE"
        overuse = {"action": action.lower(), "after": parse_duration(directive, duration_text) if is_extended else 0}
        builder.set_value(directive, ("enforcement", str(field)), overuse)


def _make_per_term_handler(handler: DirectiveHandler) -> DirectiveHandler:
    """Return a handler that applies `handler` to each word of the value. Like Maui, it skips invalid words."""

    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        terms, statuses, notes = directive.value.split() or [""], set(), []
        for term in terms:
            directive.value, directive.status, directive.notes = term, DirectiveStatus.APPLIED, []
            with record_status(directive):
                parse_word(directive)
                handler(builder, directive)
            statuses.add(directive.status)
            notes += directive.notes
        precedence = DirectiveStatus.ERROR, DirectiveStatus.APPLIED, DirectiveStatus.INEFFECTIVE
        directive.status = next(status for status in precedence if status in statuses)
        directive.notes = notes

    return handle_directive


def _set_availability_policy(builder: ConfigBuilder, directive: Directive) -> None:
    name, _, resource = directive.value.partition(":")
    policy = parse_choice(name, {"DEDICATED": "requested", "UTILIZED": "both", "COMBINED": "both"})
    if name == "UTILIZED":
        directive.add_note("schedd also counts requested resources, and never overcommits them")
    if resource not in ("PROC", "PROCS", "MEM", "SWAP", "DISK", ""):
        raise make_unknown_name_error("value", resource, ("PROCS", "MEM", "SWAP", "DISK"))
    for field, resources in {"free_cores": "PROCS", "free_memory": "MEM", "free_swap": "SWAP"}.items():
        if resources.startswith(resource):
            # COMBINED is Maui's default, under which neither load nor measured memory kept jobs off a node.
            is_measured = name != "COMBINED" or resource in ("MEM", "SWAP")
            builder.set_value(directive, ("placement", field), policy if is_measured else "requested")


def _make_resource_manager_handler(field: str) -> DirectiveHandler:
    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        value: object = parse_integer(directive) if field == "port" else parse_word(directive)
        if field == "type":
            manager_type = parse_word(directive).partition(":")[0]
            if manager_type in ("LL", "OTHER", "SGE", "SSS", "WIKI", "RMS", "LSF", "NATIVE"):
                raise UnsupportedError("schedd works with TORQUE and OpenPBS only")
            if manager_type != "PBS":
                raise make_unknown_name_error("value", manager_type, ("PBS",))
        builder.set_value(directive, (SCRATCH, "managers", directive.index or "0", field), value)

    return handle_directive


def _check_suspend_signal(_: ConfigBuilder, directive: Directive) -> None:
    if parse_word(directive) != "suspend":
        raise UnsupportedError("schedd suspends with the server's own `suspend` signal")


PARAMETER_KEYS: dict[str, DirectiveHandler] = {
    "ADMINS": make_setter("access.admins", _parse_admins),
    "ADMIN1": make_setter("access.admins", _parse_admins),
    "ADMIN2": make_setter("access.operators", _parse_admins),
    "ADMIN3": make_setter("access.viewers", _parse_admins),
    "SERVERMODE": make_setter("server.read_only", _parse_server_mode),
    "RMPOLLINTERVAL": make_setter("server.poll_interval", lambda directive: max(parse_duration(directive), 1)),
    "JOBAGGREGATIONTIME": make_setter("server.gather_time", parse_duration),
    "RMTYPE": _make_resource_manager_handler("type"),
    "RMHOST": _make_resource_manager_handler("host"),
    "RMSERVER": _make_resource_manager_handler("host"),
    "RMPORT": _make_resource_manager_handler("port"),
    "RMEPORT": make_setter("server.wakeup_port", parse_integer),
    "RMTIMEOUT": make_setter("server.timeout", lambda directive: max(parse_duration(directive), 1)),
    "LOGLEVEL": make_setter(
        "log.level", lambda directive: "debug" if parse_integer(directive) >= _MIN_DEBUG_LOG_LEVEL else "info"
    ),
    "LOGDIR": make_setter(f"{SCRATCH}.log_directory", parse_word),
    "LOGFILE": make_setter(f"{SCRATCH}.log_file", parse_word),
    "STATDIR": make_setter(f"{SCRATCH}.statistics", parse_word),
    "CHECKPOINTFILE": make_setter(f"{SCRATCH}.checkpoint", parse_word),
    "DEFERTIME": make_setter("deferral.longest", parse_duration),
    "DEFERCOUNT": make_setter("deferral.count", parse_integer),
    "BACKFILLPOLICY": make_setter("scheduling.backfill", _parse_backfill_policy),
    "BACKFILLTYPE": make_setter("scheduling.backfill", _parse_backfill_policy),
    "BACKFILLDEPTH": make_setter("scheduling.backfill_depth", lambda directive: parse_count(directive) or 0),
    "BACKFILLMETRIC": make_setter("scheduling.best_fit_measure", make_choice_parser(_BACKFILL_METRICS)),
    "RESERVATIONDEPTH": _set_reservation_pool,
    "RESERVATIONQOSLIST": _set_reservation_pool,
    "RESERVATIONPOLICY": make_setter(
        f"{SCRATCH}.reservation_policy",
        make_choice_parser({"CURRENTHIGHEST": "transient", "HIGHEST": "persistent", "NEVER": "none"}),
    ),
    "JOBPRIOACCRUALPOLICY": make_setter(
        "scheduling.wait_counts",
        make_choice_parser({"QUEUEPOLICY": "since_limit", "FULLPOLICY": "since_blocked", "ALWAYS": "always"}),
    ),
    "SYSTEMMAXPROCPERJOB": make_setter("system.job_limits.cores", parse_count),
    "SYSTEMMAXPROCSECONDPERJOB": make_setter("system.job_limits.core_seconds", parse_count),
    "SYSTEMMAXJOBWALLTIME": make_setter(
        "system.job_limits.walltime", lambda directive: _parse_optional_duration(directive) or None
    ),
    "PREEMPTPOLICY": make_setter(
        "preemption.by",
        make_choice_parser(
            {"REQUEUE": "requeue", "SUSPEND": "suspend"}
            | dict.fromkeys(("CHECKPOINT", "OVERCOMMIT"), UnsupportedError("schedd preempts by REQUEUE or SUSPEND"))
        ),
    ),
    "JOBMAXOVERRUN": make_setter("enforcement.overrun", _parse_optional_duration),
    "RESOURCELIMITPOLICY": _make_per_term_handler(_set_resource_limit),
    "NODEAVAILABILITYPOLICY": _make_per_term_handler(_set_availability_policy),
}

RESOURCE_MANAGER_ATTRIBUTES: dict[str, DirectiveHandler] = {
    **{name: PARAMETER_KEYS[f"RM{name}"] for name in ("TYPE", "HOST", "PORT", "EPORT", "TIMEOUT")},
    "SUSPENDSIG": _check_suspend_signal,
    **reject_keys(UnneededError("schedd always starts jobs without waiting for their nodes"), "ASYNCJOBSTART"),
    **dict.fromkeys(
        split_names(
            "AUTHTYPE CONFIGFILE CSALGO CSKEY LOCALDISKFS MINETIME NAME NMPORT NMSERVER SOCKETPROTOCOL VERSION"
        ),
        IGNORED_KEYS["RMAUTHTYPE"],
    ),
    "WIREPROTOCOL": IGNORED_KEYS["RMAUTHTYPE"],
}
SCHEDULER_ATTRIBUTES: dict[str, DirectiveHandler] = {
    "MODE": PARAMETER_KEYS["SERVERMODE"],
    **dict.fromkeys(("SERVER", "FBSERVER", "NAME", "HOMEDIR", "CPVERSION"), IGNORED_KEYS["SERVERHOST"]),
}
ALLOCATION_MANAGER_ATTRIBUTES: dict[str, DirectiveHandler] = {
    "TYPE": ALLOCATION_MANAGER_HANDLER,
    **reject_keys(UnsupportedError("schedd does not support allocation managers"), "SERVER"),
    **dict.fromkeys(
        split_names(
            "APPENDMACHINENAME CHARGEPOLICY CONFIGFILE CSALGO CSKEY DEFERJOBONFAILURE FALLBACKACCOUNT FLUSHINTERVAL "
            "HOST JFACTION PORT SOCKETPROTOCOL TIMEOUT WIREPROTOCOL"
        ),
        IGNORED_KEYS["BANKHOST"],
    ),
}


def resolve_parameters(builder: ConfigBuilder) -> MauiFiles:
    home_directory = builder.path.absolute().parent
    _resolve_server_address(builder)
    _resolve_log_file(builder, home_directory)
    _resolve_reservation_pools(builder)
    return MauiFiles(
        home_directory / builder.get_value(SCRATCH, "statistics", default="stats"),
        home_directory / builder.get_value(SCRATCH, "checkpoint", default="maui.ck"),
    )


def _resolve_server_address(builder: ConfigBuilder) -> None:
    server: dict[str, Any] = {}
    for name, manager in builder.get_value(SCRATCH, "managers", default={}).items():
        for field in manager.keys() & {"host", "port"}:
            if server.setdefault(field, manager[field]) != manager[field]:
                message = "one schedd serves one pbs_server; run another for this one"
                builder.mark_not_applied((SCRATCH, "managers", name, field), message, DirectiveStatus.ERROR)
    host, port = server.get("host"), server.get("port")
    if host or port:
        builder.set_derived_value(
            ("server", "address"), f"{host or 'localhost'}:{port}" if port and ":" not in (host or "") else host
        )


def _resolve_log_file(builder: ConfigBuilder, home_directory: Path) -> None:
    if (directive := builder.origins.get((SCRATCH, "log_file"))) is None:
        builder.mark_not_applied(
            (SCRATCH, "log_directory"), "without LOGFILE, schedd logs to standard output", DirectiveStatus.UNNEEDED
        )
        return
    file = (
        home_directory
        / builder.get_value(SCRATCH, "log_directory", default="log")
        / builder.get_value(SCRATCH, "log_file")
    )
    with record_status(directive):
        if not os.access(file if os.access(file, os.F_OK) else file.parent, os.W_OK):
            raise UnneededError(f"{file} cannot be written, so schedd logs to standard output")
        builder.set_derived_value(("log", "file"), file)
        directive.add_note(f"`schedd run` logs to {file} without rotation; the service logs to the journal")


def _resolve_reservation_pools(builder: ConfigBuilder) -> None:
    """Set the reservation depths. A job uses the first pool with a depth that lists its QoS or has no QoS list."""
    pools = builder.get_value(SCRATCH, "pools", default={})
    pools.setdefault("0", {}).setdefault("depth", 1)
    policy = builder.get_value(SCRATCH, "reservation_policy")
    disabled_reason = "RESERVATIONPOLICY NEVER disables job reservations" if policy == "none" else ""
    if builder.get_value("scheduling", "backfill") == "none":
        disabled_reason = "BACKFILLPOLICY NONE disables job reservations"
    default_depth, qos_pools = 0, []
    for pool_index in sorted(pools, key=int):
        depth, qos = pools[pool_index].get("depth", 0), pools[pool_index].get("qos", ["[ALL]"])
        if disabled_reason:
            for part in ("depth", "qos"):
                builder.mark_not_applied((SCRATCH, "pools", pool_index, part), disabled_reason)
        elif not depth:
            builder.mark_not_applied(
                (SCRATCH, "pools", pool_index, "qos"), f"write RESERVATIONDEPTH[{pool_index}] as well"
            )
        elif "[ALL]" in qos:
            default_depth, disabled_reason = (
                depth,
                f"pool {pool_index} already matches every job; write RESERVATIONQOSLIST[{pool_index}]",
            )
        else:
            qos_pools.append({"qos": qos, "depth": depth})
    builder.values["scheduling"].update(
        reservation_depth=default_depth, reservation_pools=qos_pools, keep_reservations=policy == "persistent"
    )
    if builder.get_value("scheduling", "backfill") != "best_fit":
        builder.mark_not_applied(("scheduling", "best_fit_measure"), "only BACKFILLPOLICY BESTFIT uses it")
