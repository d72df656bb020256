"""Handlers for NODECFG and the node allocation keys."""

import re

from schedd.config.builder import (
    ConfigBuilder,
    Directive,
    DirectiveHandler,
    make_setter,
    reject_if_enabled,
    reject_keys,
)
from schedd.config.credentials import DEFAULT
from schedd.config.diagnostics import DirectiveStatus, IneffectiveError, UnneededError, UnsupportedError
from schedd.config.maui.values import (
    SCRATCH,
    make_choice_parser,
    make_unknown_name_error,
    parse_boolean,
    parse_choice,
    parse_count,
    parse_duration,
    parse_float,
    parse_integer,
    parse_number,
    parse_word,
    split_names,
)

_DEFAULT_RESOURCE_COUNT = 9999
"""The amount that Maui assigns to a generic resource without a count."""

_FORMULA_TERMS = {
    "CPROCS": "cores", "APROCS": "free_cores", "CMEM": "memory_mb", "AMEM": "free_memory_mb", "CSWAP": "swap_mb",
    "ASWAP": "free_swap_mb", "CDISK": "disk_mb", "ADISK": "free_disk_mb", "LOAD": "load", "JOBCOUNT": "jobs",
    "SPEED": "speed", "PRIORITY": "priority", "USAGE": "percent_used", "RESAFFINITY": "affinity",
}  # fmt: skip
_FORMULA_TERM = re.compile(r"([-+ ]*+)((?:\d{1,18}(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,2})?)?[ *]*+([A-Za-z]++)? *+")
_ACCESS_POLICIES = {
    "SHARED": "shared",
    "SINGLEUSER": "single_user",
    "SINGLEJOB": "single_job",
    "SINGLETASK": "single_job",
}
_ALLOCATION_POLICIES = {
    "FIRSTAVAILABLE": "first",
    "LASTAVAILABLE": "last",
    "MINRESOURCE": "least_memory",
    "CPULOAD": "least_loaded",
    "FASTEST": "fastest",
    "CONTIGUOUS": "contiguous",
    "PRIORITY": "formula",
    "MAXBALANCE": "first",
    **dict.fromkeys(
        ("LOCAL", "MINLOCAL", "MINGLOBAL", "FIRSTSET"), UnsupportedError("write PRIORITY, with a PRIORITYF")
    ),
}


def parse_formula(directive: Directive) -> dict[str, float]:
    """Return the weights in a PRIORITYF sum such as `-1.5*AMEM + APROCS`. The text is parsed, never evaluated."""
    weights: dict[str, float] = {}
    offset = 0
    while offset < len(directive.value):
        match = _FORMULA_TERM.match(directive.value, offset)
        if not match or not (match[2] or match[3]):
            raise UnsupportedError(f"expected a term such as -2*LOAD, but found {directive.value[offset:]!r}")
        signs, factor, name = match.groups()
        offset = match.end()
        weight = float(factor or 1) * (-1) ** signs.count("-")
        if name == "PREF":
            directive.add_note("PREF counts as 0, because schedd does not support node preferences")
        elif name == "USAGE":
            directive.add_note("USAGE is the node's current core utilization, not its historical average")
            weights[_FORMULA_TERMS[name]] = weight / 100
        elif name in _FORMULA_TERMS:
            weights[_FORMULA_TERMS[name]] = weight
        elif name:
            directive.add_note(str(make_unknown_name_error("term", name, _FORMULA_TERMS)))
    if not weights:
        raise IneffectiveError("; ".join(directive.notes) or "it has no term")
    return weights


def _set_formula(builder: ConfigBuilder, directive: Directive) -> None:
    for term, weight in parse_formula(directive).items():
        builder.set_value(directive, ("nodes", directive.index, "formula", term), weight)


def _set_generic_resources(builder: ConfigBuilder, directive: Directive) -> None:
    if directive.index == "GLOBAL":
        raise UnsupportedError("schedd does not support global resources")
    for item in split_names(parse_word(directive), ",+"):
        name, _, amount = item.partition(":")
        count = parse_integer(directive, amount) if amount else _DEFAULT_RESOURCE_COUNT
        builder.set_value(directive, ("nodes", directive.index, "resources", name), count)


def _parse_allocation_policy(directive: Directive) -> object:
    if parse_word(directive) == "MAXBALANCE":
        directive.add_note("nodes are allocated in the server's order, as Maui did for nodes of equal speed")
    return parse_choice(parse_word(directive), _ALLOCATION_POLICIES)


def _set_node_match_policy(builder: ConfigBuilder, directive: Directive) -> None:
    exact_nodes, exact_cores = "EXACTNODE" in directive.value, "EXACTPROC" in directive.value
    if not (exact_nodes or exact_cores or "NONE" in directive.value):
        raise make_unknown_name_error("value", parse_word(directive), ("EXACTNODE", "EXACTPROC"))
    builder.set_value(directive, (SCRATCH, "node_match"), (exact_nodes, exact_cores))
    builder.values["placement"].update(pack_nodes=not exact_nodes, exact_cores=exact_cores)


def _parse_positive_float(directive: Directive) -> float | None:
    return max(parse_float(directive), 0) or None


_UNSUPPORTED_NODE_SET = UnsupportedError("schedd supports only ONEOF node sets with a NODESETLIST of features")

NODE_KEYS: dict[str, DirectiveHandler] = {
    "NODEALLOCATIONPOLICY": make_setter("placement.prefer", _parse_allocation_policy),
    "JOBNODEMATCHPOLICY": _set_node_match_policy,
    "ENABLEMULTIREQJOBS": make_setter("placement.multi_part", parse_boolean),
    "NODEACCESSPOLICY": make_setter(f"nodes.{DEFAULT}.access", make_choice_parser(_ACCESS_POLICIES)),
    "NODEMAXLOAD": make_setter(f"nodes.{DEFAULT}.max_load", _parse_positive_float),
    "NODELOADPOLICY": make_setter(
        f"{SCRATCH}.load_reduces_cores", make_choice_parser({"ADJUSTSTATE": False, "ADJUSTPROCS": True})
    ),
    "NODESETPOLICY": make_setter(
        f"{SCRATCH}.sets.policy", make_choice_parser({"ONEOF": True, "FIRSTOF": True, "ANYOF": _UNSUPPORTED_NODE_SET})
    ),
    "NODESETATTRIBUTE": make_setter(
        f"{SCRATCH}.sets.attribute",
        make_choice_parser({"FEATURE": True, "MEMORY": _UNSUPPORTED_NODE_SET, "PROCSPEED": _UNSUPPORTED_NODE_SET}),
    ),
    "NODESETLIST": make_setter(f"{SCRATCH}.sets.list", lambda directive: split_names(directive.value)),
    "NODESETDELAY": make_setter(f"{SCRATCH}.sets.delay", parse_duration),
}

NODE_ATTRIBUTES: dict[str, DirectiveHandler] = {
    "PARTITION": make_setter("nodes.*.partition", parse_word),
    "FEATURES": lambda builder, directive: builder.extend_list(
        directive, ("nodes", directive.index, "features"), split_names(parse_word(directive))
    ),
    "GRES": _set_generic_resources,
    "RESOURCES": _set_generic_resources,
    "MAXJOB": make_setter("nodes.*.max_jobs", parse_count),
    "MAXPROC": make_setter("nodes.*.max_cores", parse_count),
    "MAXJOBPERUSER": make_setter("nodes.*.max_user_jobs", parse_count),
    "MAXPROCPERUSER": make_setter("nodes.*.max_user_cores", parse_count),
    "MAXLOAD": make_setter("nodes.*.max_load", _parse_positive_float),
    "SPEED": make_setter("nodes.*.speed", _parse_positive_float),
    "PROCSPEED": make_setter(f"{SCRATCH}.clock_speeds.*", parse_count),
    "PRIORITY": make_setter("nodes.*.priority", parse_number),
    "PRIORITYF": _set_formula,
    **{
        f"{stem}WEIGHT": make_setter(f"nodes.*.formula.{term}", parse_float)
        for stem, term in {
            "AVLMEM": "free_memory_mb", "AVLPROC": "free_cores", "CFGMEM": "memory_mb", "CFGPROC": "cores",
            "LOAD": "load", "PRIO": "priority", "SPEED": "speed",
        }.items()
    },
    "USAGEWEIGHT": make_setter("nodes.*.formula.percent_used", lambda directive: parse_float(directive) / 100),
    "MAXPEPERJOB": reject_if_enabled(parse_float, "schedd has no such node limit; write MAXPROCPERUSER"),
    **reject_keys(UnsupportedError("schedd reads node capacities from the server"), "CFGMEM CFGSWAP CFGDISK RADISK"),
    **reject_keys(UnneededError("no scheduling decision depends on it"), "FRAME SLOT SIZE NETWORK NODETYPE"),
    **reject_keys(IneffectiveError("Maui ignored it; write NODEACCESSPOLICY or TOML's `nodes.NAME.access`"), "ACCESS"),
    **reject_keys(
        IneffectiveError("Maui never read it from this file"),
        """ARCH AVLCLASS CFGCLASS EXTLOAD LOAD MAXPROCPERCLASS NODEID NODESTATE OS RAMEM RAPROC RASWAP RCDISK RCMEM
        RCPROC RCSWAP STATACTIVETIME STATTOTALTIME STATUPTIME TASKCOUNT""",
    ),
}  # fmt: skip


def resolve_nodes(builder: ConfigBuilder) -> None:
    placement = builder.values["placement"]
    if placement["pack_nodes"]:
        builder.add_file_note(
            "packing is on, as in Maui without JOBNODEMATCHPOLICY EXACTNODE: nodes=N may get fewer than N hosts"
        )
    if builder.get_value(SCRATCH, "load_reduces_cores") and ("placement", "free_cores") not in builder.origins:
        placement["free_cores"] = "both"
    for name, speed in builder.get_value(SCRATCH, "clock_speeds", default={}).items():
        if placement["prefer"] == "fastest":
            builder.set_derived_value(("nodes", name, "speed"), speed)
        else:
            builder.mark_not_applied((SCRATCH, "clock_speeds", name), "only FASTEST uses it", DirectiveStatus.UNNEEDED)
    if placement["prefer"] != "formula":
        for key_path in list(builder.origins):
            if key_path[0] == "nodes" and key_path[2] in ("formula", "priority"):
                builder.mark_not_applied(key_path, "only NODEALLOCATIONPOLICY PRIORITY uses it")
    node_set_values = builder.get_value(SCRATCH, "sets", default={})
    if not (node_set_values.get("policy") and node_set_values.get("attribute")):
        for part in node_set_values:
            builder.mark_not_applied(
                (SCRATCH, "sets", part), "node sets need NODESETPOLICY ONEOF and NODESETATTRIBUTE FEATURE"
            )
    elif not node_set_values.get("list"):
        builder.mark_not_applied((SCRATCH, "sets", "policy"), "list the features in NODESETLIST", DirectiveStatus.ERROR)
    else:
        placement.update(node_sets=node_set_values["list"], node_sets_required=node_set_values.get("delay", 0) > 0)
