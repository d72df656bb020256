"""Names a limit as the site configured it: a line of maui.cfg, a TOML key or a qmgr attribute."""

from functools import reduce
from typing import Any, Literal

from schedd.config.credentials import DEFAULT, FairshareTarget, Limit
from schedd.config.settings import Config
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.units import format_duration
from schedd.policy.effective import EffectivePolicy
from schedd.policy.eligibility.limit_rules import USAGE_CAPS, LimitRule

type ConfigSyntax = Literal["maui", "toml"]

_TOML_TABLES = {"user": "users", "group": "groups", "account": "accounts", "queue": "queues", "qos": "qos"}
_TOML_LIMIT_TABLES = {"active": "limits", "idle": "idle_limits", "job": "job_limits", "queue_user": "user_limits"}
_MAUI_TABLES = {
    "users": "USERCFG",
    "groups": "GROUPCFG",
    "accounts": "ACCOUNTCFG",
    "queues": "CLASSCFG",
    "qos": "QOSCFG",
}
_MAUI_MEASURES = {"jobs": "JOB", "cores": "PROC", "core_equivalents": "PE", "core_seconds": "PS", "walltime": "WC"}
_MAUI_TEMPLATES = {
    "limits": "MAX{}", "idle_limits": "MAXI{}", "override_limits": "OMAX{}", "override_idle_limits": "OMAXI{}",
    "user_limits": "MAX{}PERUSER", "job_limits": "MAX{}PERJOB",
}  # fmt: skip
_MAUI_SYSTEM_LIMITS = {"cores": "PROCPERJOB", "core_seconds": "PROCSECONDPERJOB", "walltime": "JOBWALLTIME"}
_PBS_RESOURCES = {
    "cores": "ncpus",
    "memory": "mem",
    "gpus": "ngpus",
    "nodes": "nodect",
    "requested_walltime": "walltime",
}


def format_limit_source(
    reason: PendingReason, policy: EffectivePolicy, config: Config, syntax: ConfigSyntax | None
) -> str:
    """Return ` (SETTING)` for the limit of `policy` that caused `reason`; "" if there is none or no `syntax`."""
    if syntax is None or reason.code not in (ReasonCode.LIMIT, ReasonCode.TOO_LARGE):
        return ""
    for rule in (*policy.limits, *policy.idle_limits, *policy.job_limits):
        if (str(rule.scope), rule.measure) == (reason.subject, reason.unit):
            if rule.scope.kind in ("server", "server_queue"):
                return f" ({_format_server_attribute(rule)})"
            for key_path in _list_key_paths(rule, policy):
                if (value := reduce(_get_child, key_path, config)) is not None:
                    return f" ({(_format_maui_line if syntax == 'maui' else _format_toml_line)(key_path, value)})"
    return ""


def _get_child(table: Any, key: str) -> Any:
    return table.get(key) if isinstance(table, dict) else getattr(table, key, None)


def _list_key_paths(rule: LimitRule, policy: EffectivePolicy) -> list[tuple[str, ...]]:
    """Return the paths of the settings that can define `rule`, in order of precedence."""
    scope, key = rule.scope, "memory_mb" if rule.measure == "memory" else rule.measure
    if scope.entity_type not in _TOML_TABLES:
        return [("system", "job_limits", key)]
    table, name = (
        ("queues", scope.queue) if scope.kind == "queue_user" else (_TOML_TABLES[scope.entity_type], scope.name)
    )
    if rule.measure in USAGE_CAPS.values():
        return [(table, entry, "fairshare_target") for entry in (name, DEFAULT)]
    key_paths: list[tuple[str, ...]] = [
        (table, entry, _TOML_LIMIT_TABLES[scope.kind], key) for entry in (name, DEFAULT)
    ]
    if scope.kind == "job" or table == "qos":
        return key_paths
    override_table = "override_idle_limits" if scope.kind == "idle" else "override_limits"
    return [*(("qos", entry, override_table, key) for entry in (policy.credentials["qos"], DEFAULT)), *key_paths]


def _format_toml_line(key_path: tuple[str, ...], value: Any) -> str:
    if isinstance(value, Limit):
        value = value.hard if value.soft is None else f"{{soft = {value.soft}, hard = {value.hard}}}"
    elif isinstance(value, FairshareTarget):
        value = f'{{value = {value.value:.15g}, kind = "{value.kind}"}}'
    elif key_path[-1] == "walltime":
        value = f'"{format_duration(value)}"'
    return f"{'.'.join(key_path)} = {value}"


def _format_maui_line(key_path: tuple[str, ...], value: Any) -> str:
    table, name, *_, key = key_path
    if isinstance(value, FairshareTarget):
        return f"{_MAUI_TABLES[table]}[{name}] FSTARGET={value.value:.15g}{'^' if value.kind == 'usage_cap' else '%'}"
    if isinstance(value, Limit):
        value = value.hard if value.soft in (None, value.hard) else f"{value.soft},{value.hard}"
    elif key == "walltime":
        value = format_duration(value)
    if table == "system":
        return f"SYSTEMMAX{_MAUI_SYSTEM_LIMITS[key]} {value}"
    is_job_walltime = key_path[2:] == ("job_limits", "walltime")
    attribute = "MAX.WCLIMIT" if is_job_walltime else _MAUI_TEMPLATES[key_path[2]].format(_MAUI_MEASURES[key])
    return f"{_MAUI_TABLES[table]}[{name}] {attribute}={value}"


def _format_server_attribute(rule: LimitRule) -> str:
    entity_type, is_job_count = rule.scope.entity_type, rule.measure == "jobs"
    suffix = "" if is_job_count else "." + _PBS_RESOURCES.get(rule.measure, rule.measure.removeprefix("custom_"))
    # Only OpenPBS's run limits count just the running jobs. Most have two spellings, which the snapshot does not keep.
    names = ["max_run" if is_job_count else "max_run_res"] if rule.counted_jobs == "running" else []
    if entity_type in ("user", "group"):
        names.append(f"max_{entity_type}_{'run' if is_job_count else 'res'}")
    elif is_job_count and entity_type != "project":
        names.append("max_running")
    attributes = " or ".join(name + suffix for name in names or ["resources_available"])
    return f"{'queue' if rule.scope.kind == 'server_queue' else 'server'} attribute {attributes}"
