"""Handlers for the sched_config options that only OpenPBS has. Some map to the equivalent TORQUE option."""

import re
from collections.abc import Mapping

from schedd.config.builder import (
    ConfigBuilder,
    Directive,
    DirectiveHandler,
    make_setter,
    reject_if_enabled,
    reject_keys,
)
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.pbs_sched.options import SCRATCH, parse_boolean, parse_seconds

_EXPRESS_PRIORITY = 150
"""The default of the scheduler's `preempt_queue_prio`."""

JOB_SORT_KEYS = {
    "cput low": "shortest_cpu_time",
    "cput high": "longest_cpu_time",
    "mem low": "smallest_memory",
    "mem high": "largest_memory",
    "job_priority high": "highest_priority",
    "job_priority low": "lowest_priority",
    "walltime low": "shortest_walltime",
    "walltime high": "longest_walltime",
}
_NODE_TERMS = {
    ("sort_priority", "total"): "priority",
    ("ncpus", "total"): "cores",
    ("ncpus", "unused"): "free_cores",
    ("mem", "total"): "memory_mb",
    ("mem", "unused"): "free_memory_mb",
}
_FAIRSHARE_MEASURES = {"cput": "cpu_time", "ncpus*walltime": "cores", "walltime*ncpus": "cores"}


def parse_supported_choice[T](directive: Directive, choices: Mapping[str, T]) -> T:
    if (value := directive.value.lower()) not in choices:
        raise UnsupportedError(f"{directive.value!r} is not supported; schedd supports {', '.join(choices)}")
    return choices[value]


def _set_node_sort_key(builder: ConfigBuilder, directive: Directive) -> None:
    name, direction, amount = [*directive.value.lower().split(), "total", "total"][:3]
    if (name, amount) not in _NODE_TERMS or direction not in ("high", "low"):
        raise UnsupportedError("schedd sorts nodes by sort_priority, ncpus or mem, total or unused")
    if len(directive.value.split()) > 3:
        directive.reject_partial_read(directive.value, f"{name} {direction} {amount}", "one key on each line")
    if ("nodes", "DEFAULT", "formula") in builder.origins:
        raise UnsupportedError("schedd sorts nodes by one key; to weight several, use `formula` in TOML")
    builder.set_derived_value(("placement", "prefer"), "formula")
    weights = {_NODE_TERMS[name, amount]: 1 if direction == "high" else -1}
    builder.set_value(directive, ("nodes", "DEFAULT", "formula"), weights)


def _set_strict_ordering(builder: ConfigBuilder, directive: Directive) -> None:
    builder.set_value(directive, ("scheduling", "reservation_depth"), int(parse_boolean(directive)))
    if parse_boolean(directive):
        directive.add_note(
            "one job gets a job reservation; for the server's backfill_depth, set `reservation_depth` in TOML"
        )


def _set_preemption(builder: ConfigBuilder, directive: Directive) -> None:
    if parse_boolean(directive):
        builder.set_value(directive, ("preemption",), {"by": "suspend", "queue_priority": _EXPRESS_PRIORITY})
        directive.add_note(
            f"queues of priority {_EXPRESS_PRIORITY} or more suspend other jobs; qmgr's preempt_* are not read"
        )


def _parse_decay(directive: Directive) -> float:
    if not re.fullmatch(r"0?\.[0-9]{1,15}", directive.value):
        raise IneffectiveError("write a number between 0 and 1")
    return float(directive.value)


def _make_choice_setter(scratch_key: str, choices: Mapping[str, object]) -> DirectiveHandler:
    return make_setter(f"{SCRATCH}.{scratch_key}", lambda directive: parse_supported_choice(directive, choices))


OPENPBS_OPTIONS: dict[str, DirectiveHandler] = {
    "strict_ordering": _set_strict_ordering,
    "node_sort_key": _set_node_sort_key,
    "preemptive_sched": _set_preemption,
    "update_comments": make_setter("server.write_comments", parse_boolean),
    "smp_cluster_dist": _make_choice_setter("distribution", {"pack": True}),
    "fairshare_usage_res": _make_choice_setter("measure", _FAIRSHARE_MEASURES),
    "fairshare_entity": _make_choice_setter("entity", {"euser": True}),
    "fairshare_decay_time": make_setter(f"{SCRATCH}.half_life", parse_seconds),
    "fairshare_decay_factor": make_setter(f"{SCRATCH}.decay", _parse_decay),
    "primetime_prefix": make_setter(f"{SCRATCH}.primetime_prefix", lambda directive: directive.value),
    "nonprimetime_prefix": make_setter(f"{SCRATCH}.nonprimetime_prefix", lambda directive: directive.value),
    "backfill_prime": reject_if_enabled(parse_boolean, "schedd lets jobs run across prime time boundaries"),
    "fairshare_enforce_no_shares": reject_if_enabled(parse_boolean, "schedd runs jobs of users without shares last"),
    **reject_keys(UnneededError("it only tunes backfill_prime"), "prime_exempt_anytime_queues prime_spill"),
    **reject_keys(UnneededError("schedd counts every resource that the nodes offer"), "resources"),
    **reject_keys(UnneededError("schedd provisions no nodes"), "provision_policy allow_aoe_calendar"),
    **reject_keys(UnneededError("schedd limits its own planning work"), "max_job_check preempt_attempts"),
    **reject_keys(UnsupportedError("schedd runs no programs to measure resources"), "server_dyn_res mom_resources"),
    **reject_keys(UnsupportedError("one schedd serves one pbs_server"), "peer_queue"),
    **reject_keys(
        UnsupportedError("it is not supported; remove it, convert the file, and see the TOML settings"),
        """backfill preempt_queue_prio preempt_prio preempt_order preempt_sort resource_unset_infinite
        resv_confirm_ignore node_group_key""",
    ),
}


def check_prime_time_prefixes(builder: ConfigBuilder, has_non_prime_time: bool) -> None:
    for name in ("primetime_prefix", "nonprimetime_prefix"):
        if has_non_prime_time:
            message = "schedd does not restrict queues to prime time; remove the line if no queue has this prefix"
            builder.mark_not_applied((SCRATCH, name), message, DirectiveStatus.ERROR)
        else:
            builder.mark_not_applied((SCRATCH, name), "schedd runs these queues at all times", DirectiveStatus.UNNEEDED)
