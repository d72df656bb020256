"""Handlers for priority weights and caps, and for the fairshare keys."""

from functools import partial

from schedd.config.builder import ConfigBuilder, Directive, DirectiveHandler, make_setter
from schedd.config.diagnostics import IneffectiveError
from schedd.config.maui.values import (
    FALSE_VALUES,
    SCRATCH,
    TRUE_VALUES,
    parse_boolean,
    parse_choice,
    parse_duration,
    parse_float,
    parse_integer,
    parse_number,
    parse_word,
)

MAX_WINDOW_COUNT = 24
_FAIRSHARE_OFF_MESSAGE = "fairshare is off; write FSPOLICY DEDICATEDPS"

# The Maui key prefix and the `PrioritySettings` field of each component, and of each factor in it.
_COMPONENTS = {
    ("CRED", "credential"): {"USER": "user", "GROUP": "group", "ACCOUNT": "account", "CLASS": "queue", "QOS": "qos"},
    ("FS", "fairshare"): {
        "FSUSER": "fairshare_user", "FSGROUP": "fairshare_group", "FSACCOUNT": "fairshare_account",
        "FSCLASS": "fairshare_queue", "FSQOS": "fairshare_qos",
    },
    ("SERVICE", "service"): {
        "QUEUETIME": "queue_time", "XFACTOR": "expansion", "BYPASS": "bypass", "SPVIOLATION": "over_soft_limit",
    },
    ("TARGET", "target"): {"TARGETXFACTOR": "target_expansion", "TARGETQUEUETIME": "target_queue_time"},
    ("RES", "resources"): {
        "NODE": "nodes", "PROC": "cores", "MEM": "memory", "SWAP": "swap", "DISK": "disk", "WALLTIME": "walltime",
        "PS": "core_seconds", "PE": "core_equivalents",
    },
}  # fmt: skip
_FACTOR_PREFIXES = {factor: prefix for factors in _COMPONENTS.values() for prefix, factor in factors.items()}

DEFAULT_PRIORITY = {
    **{component: {"weight": 1} for _, component in _COMPONENTS},
    **{factor: {"weight": int(factor == "queue_time")} for factor in _FACTOR_PREFIXES},
    "shortest_walltime": 120,
}


def _parse_factor_number(directive: Directive, default: int = 0) -> float:
    value = parse_number(directive, default=default)
    if value == -1:
        raise IneffectiveError("Maui rejects -1 here; any other negative number works")
    return value


def _parse_component_weight(directive: Directive) -> float:
    if parse_word(directive).endswith("%"):
        directive.add_note("a percentage counts as a weight of 10, as it did in Maui")
        return 10
    return parse_number(directive, default=1)


def _set_fairshare_policy(builder: ConfigBuilder, directive: Directive) -> None:
    name, percent, suffix = parse_word(directive).partition("%")
    if suffix:
        directive.reject_partial_read(directive.value, name + percent, "nothing after the %")
    measures = {"DEDICATEDPS": "cores", "DEDICATEDPES": "core_equivalents", "UTILIZEDPS": "cpu_time"}
    if name in TRUE_VALUES:
        measure = "cores"
    elif name in (*FALSE_VALUES, "NONE", "[NONE]"):
        measure = "off"
    else:
        measure = parse_choice(name, measures)
    builder.set_value(directive, ("fairshare", "measure"), measure)
    builder.set_derived_value(("fairshare", "relative"), bool(percent))


def _parse_fairshare_depth(directive: Directive) -> int:
    depth = parse_integer(directive)
    if depth > MAX_WINDOW_COUNT:
        directive.add_note(f"the depth is limited to Maui's maximum of {MAX_WINDOW_COUNT}; TOML allows more")
    return min(depth, MAX_WINDOW_COUNT)


PRIORITY_KEYS: dict[str, DirectiveHandler] = {
    "XFMINWCLIMIT": make_setter("priority.shortest_walltime", parse_duration),
    "ENABLENEGJOBPRIORITY": make_setter(f"{SCRATCH}.allow_negative", parse_boolean),
    "REJECTNEGPRIOJOBS": make_setter(f"{SCRATCH}.block_negative", parse_boolean),
    "FSPOLICY": _set_fairshare_policy,
    "FSDEPTH": make_setter("fairshare.depth", _parse_fairshare_depth),
    "FSINTERVAL": make_setter("fairshare.window", parse_duration),
    "FSDECAY": make_setter("fairshare.decay", parse_float),
}
for _prefix, _name in _COMPONENTS:
    PRIORITY_KEYS[f"{_prefix}WEIGHT"] = make_setter(f"priority.{_name}.weight", _parse_component_weight)
    PRIORITY_KEYS["SERVICEWCAP" if _prefix == "SERVICE" else f"{_prefix}CAP"] = make_setter(
        f"priority.{_name}.cap", _parse_factor_number
    )
for _name, _prefix in _FACTOR_PREFIXES.items():
    _parse_weight = partial(_parse_factor_number, default=int(_name == "queue_time"))
    PRIORITY_KEYS[f"{_prefix}WEIGHT"] = make_setter(f"priority.{_name}.weight", _parse_weight)
    PRIORITY_KEYS[f"{_prefix}CAP"] = make_setter(f"priority.{_name}.cap", _parse_factor_number)
for _legacy_prefix, _prefix in {
    "UFS": "FSUSER", "GFS": "FSGROUP", "AFS": "FSACCOUNT", "DIRECTSPEC": "CRED", "SERVICETARGET": "SERVICE",
}.items():  # fmt: skip
    PRIORITY_KEYS[f"{_legacy_prefix}WEIGHT"] = PRIORITY_KEYS[f"{_prefix}WEIGHT"]


def resolve_priority(builder: ConfigBuilder) -> None:
    """Set `priority.negative`, and mark the directives that a zero weight or disabled fairshare makes ineffective."""
    if builder.get_value(SCRATCH, "block_negative"):
        builder.set_derived_value(("priority", "negative"), "block")
    elif builder.get_value(SCRATCH, "allow_negative"):
        builder.set_derived_value(("priority", "negative"), "allow")
    for name in ("depth", "window", "decay"):
        if builder.get_value("fairshare", "measure") == "off":
            builder.mark_not_applied(("fairshare", name), _FAIRSHARE_OFF_MESSAGE)
    for (_, component), factors in _COMPONENTS.items():
        disabled_reasons = {factor: _explain_disabled_factor(builder, factor) for factor in factors.values()}
        for factor, message in disabled_reasons.items():
            if message and not _has_qos_weights(builder, factor):
                for part in ("weight", "cap"):
                    _mark_ineffective_if_set(builder, ("priority", factor, part), message)
        if all(disabled_reasons.values()) and not any(_has_qos_weights(builder, factor) for factor in disabled_reasons):
            for part in ("weight", "cap"):
                _mark_ineffective_if_set(builder, ("priority", component, part), next(iter(disabled_reasons.values())))
    _check_credential_priorities(builder)
    if builder.get_value("priority", "target_queue_time", "weight"):
        directive = builder.origins["priority", "target_queue_time", "weight"]
        directive.add_note("Maui gave every job with a QTTARGET the largest score; schedd's grows towards the target")


def _has_qos_weights(builder: ConfigBuilder, factor: str) -> bool:
    return any(qos.get(f"{factor}_weight") for qos in builder.get_value("qos", default={}).values())


def _mark_ineffective_if_set(builder: ConfigBuilder, key_path: tuple[str, ...], message: str) -> None:
    if builder.get_value(*key_path):
        builder.mark_not_applied(key_path, message)


def _explain_disabled_factor(builder: ConfigBuilder, factor: str) -> str:
    """Return why `factor` does not contribute to priority, or "" if it does."""
    prefix, component = next(names for names, factors in _COMPONENTS.items() if factor in factors.values())
    if component == "fairshare" and builder.get_value("fairshare", "measure") == "off":
        return _FAIRSHARE_OFF_MESSAGE
    if not builder.get_value("priority", component, "weight"):
        return f"it has no effect while {prefix}WEIGHT is 0"
    if not builder.get_value("priority", factor, "weight"):
        return f"it has no effect while {_FACTOR_PREFIXES[factor]}WEIGHT is 0"
    return ""


def _check_credential_priorities(builder: ConfigBuilder) -> None:
    tables = {"user": "users", "group": "groups", "account": "accounts", "queue": "queues", "qos": "qos"}
    for factor, table in tables.items():
        priority_reason = _explain_disabled_factor(builder, factor)
        target_reason = _explain_disabled_factor(builder, f"fairshare_{factor}")
        for name, entry in builder.get_value(table, default={}).items():
            if (factor, name) == ("qos", "DEFAULT") and not priority_reason and entry.get("priority"):
                builder.origins[table, name, "priority"].add_note(
                    "it applies to jobs without a QoS; no other QoS inherits it"
                )
            if priority_reason:
                _mark_ineffective_if_set(builder, (table, name, "priority"), priority_reason)
            is_cap = (entry.get("fairshare_target") or {}).get("kind", "").endswith("_cap")
            if target_reason and (target_reason == _FAIRSHARE_OFF_MESSAGE or not is_cap):
                _mark_ineffective_if_set(builder, (table, name, "fairshare_target"), target_reason)
