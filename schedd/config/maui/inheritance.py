"""Reproduce Maui's inheritance from DEFAULT, which covers fewer values than the inheritance in `Config`."""

from typing import Any

from schedd.config.builder import ConfigBuilder
from schedd.config.credentials import DEFAULT, UNLIMITED


def resolve_inheritance(builder: ConfigBuilder) -> None:
    for table in ("users", "groups", "accounts", "qos"):
        entries = builder.get_value(table, default={})
        default = entries.get(DEFAULT, {})
        named_entries = [entry for name, entry in entries.items() if name != DEFAULT]
        if table == "qos":
            for entry in named_entries:
                if "idle_limits" in default and "idle_limits" not in entry:
                    entry["idle_limits"] = {measure: {"hard": UNLIMITED} for measure in default["idle_limits"]}
            continue
        if default.get("qos_combine", "add") != "add":
            for field in ("qos", "default_qos", "qos_combine"):
                default.pop(field, None)
                builder.mark_not_applied((table, DEFAULT, field), "Maui ignored DEFAULT's list if it ended in & or ^")
        for entry in named_entries:
            if entry.get("priority") == 0:
                entry["priority"] = default.get("priority") or 0
            _resolve_qos(entry, default, table)
        _drop_default_partitions(builder, table, default)
        if table != "users":
            _resolve_idle_limits(builder, table, named_entries)


def _resolve_qos(entry: dict[str, Any], default: dict[str, Any], table: str) -> None:
    """Stop `entry` from inheriting the QoS list or default QoS of `default` where Maui did not inherit it."""
    if entry.get("default_qos"):
        entry.setdefault("qos", [])
    elif "qos" in entry and table != "users" and default.get("default_qos") not in (None, *entry["qos"]):
        entry["default_qos"] = ""


def _resolve_idle_limits(builder: ConfigBuilder, table: str, named_entries: list[dict[str, Any]]) -> None:
    """Copy DEFAULT's idle limits to the `named_entries` that have an idle limit; Maui applied them to no others."""
    entry_limits = [entry["idle_limits"] for entry in named_entries if "idle_limits" in entry]
    credential_type = table.removesuffix("s")
    for measure, limit in builder.get_value(table, DEFAULT, default={}).pop("idle_limits", {}).items():
        key_path = table, DEFAULT, "idle_limits", measure
        inheriting_limits = [limits for limits in entry_limits if limits.get(measure) is None]
        for limits in inheriting_limits:
            limits[measure] = limit
        if inheriting_limits:
            builder.origins[key_path].add_note(
                f"as in Maui, it applies only to a {credential_type} with its own idle limit"
            )
        else:
            builder.mark_not_applied(
                key_path, f"Maui ignored DEFAULT's idle limits; write it for each {credential_type}"
            )


def _drop_default_partitions(builder: ConfigBuilder, table: str, default: dict[str, Any]) -> None:
    for field in ("partitions", "default_partition", "partitions_combine"):
        default.pop(field, None)
        builder.mark_not_applied((table, DEFAULT, field), "Maui ignored DEFAULT's partitions; write it on SYSCFG")
