"""The settings and usage of users, groups, accounts, queues and QoS, for diagnose."""

from collections.abc import Mapping

from schedd.config.credentials import (
    AccountSettings,
    BaseCredentialSettings,
    CredentialSettings,
    QosSettings,
    QueueSettings,
)
from schedd.config.settings import Config
from schedd.control.errors import NotFoundError
from schedd.control.registry import Json, QueryContext
from schedd.model.reservations import CREDENTIAL_TYPES, CredentialType
from schedd.model.state import TOTAL, FairshareCharge
from schedd.model.units import MEBIBYTE
from schedd.policy.effective import merge_defaults
from schedd.policy.eligibility.limit_rules import LimitScope
from schedd.policy.fairshare import list_window_starts

_EMPTY_SETTINGS_BY_TYPE: dict[CredentialType, BaseCredentialSettings] = {
    "user": CredentialSettings(),
    "group": CredentialSettings(),
    "account": AccountSettings(),
    "queue": QueueSettings(),
    "qos": QosSettings(),
}


def _get_configured_entries(config: Config, credential_type: CredentialType) -> Mapping[str, BaseCredentialSettings]:
    table_name = "qos" if credential_type == "qos" else f"{credential_type}s"
    entries: Mapping[str, BaseCredentialSettings] = getattr(config, table_name)
    return entries


def get_credential_settings(config: Config, credential_type: CredentialType, name: str) -> BaseCredentialSettings:
    """Return the settings of the credential `name`, merged with those of DEFAULT."""
    entries = _get_configured_entries(config, credential_type)
    return merge_defaults(entries, name, _EMPTY_SETTINGS_BY_TYPE[credential_type])


def build_credential_report(context: QueryContext, credential_type: CredentialType, selected_name: str | None) -> Json:
    cache = context.cache
    names = set(_get_configured_entries(context.config, credential_type))
    for credentials in {job.credentials for job in cache.snapshot.jobs.values()}:
        names.add(cache.get_policy(credentials).credentials.get(credential_type, ""))
    if credential_type == "queue":
        names.update(cache.snapshot.queues)
    if selected_name is not None and selected_name not in names:
        raise NotFoundError(f"cannot locate {credential_type} '{selected_name}'")
    used_amounts = cache.scheduling_context.limit_usage.used
    rows = []
    for name in [selected_name] if selected_name else sorted(names - {""}):
        settings = get_credential_settings(context.config, credential_type, name)
        scope = LimitScope("active", credential_type, name)
        in_use = {
            key: used_amounts.get((scope, key.removesuffix("_mb")), 0) / (MEBIBYTE if key == "memory_mb" else 1)
            for key, limit in settings.limits
            if limit
        }
        rows.append({"name": name, **settings.model_dump(mode="json"), "in_use": in_use})
    return {"credentials": rows}


def build_fairshare_report(context: QueryContext) -> Json:
    """Return the fairshare usage, with the newest window first. `raw` is usage before the queues' charge factors."""
    config, usage = context.config, context.cache.scheduling_context.fairshare_usage
    settings = config.fairshare
    windows: list[dict[str, FairshareCharge]] = [{} for _ in list_window_starts(settings, context.now)]
    for start_time, charges in context.state.usage.items():
        if (age := max(context.now // settings.window - start_time // settings.window, 0)) < settings.depth:
            for key, (raw, charged) in charges.items():
                previous = windows[age].get(key, FairshareCharge())
                windows[age][key] = FairshareCharge(previous.raw + raw, previous.charged + charged)
    while len(windows) > 1 and not windows[-1]:
        windows.pop()
    weights = [settings.decay**age for age in range(len(windows))]

    def build_row(credential_type: CredentialType, name: str) -> Json:
        key, target = (
            f"{credential_type}:{name}",
            get_credential_settings(config, credential_type, name).fairshare_target,
        )
        return {
            "name": name,
            "percent": usage.get_percent(key),
            "target": target and target.model_dump(),
            "raw": sum(
                weight * window[key].raw for weight, window in zip(weights, windows, strict=True) if key in window
            ),
            "charged": usage.get_usage(key),
            "windows": [window[key].charged if key in window else None for window in windows],
        }

    rows_by_type = {}
    for credential_type in CREDENTIAL_TYPES:
        names = {key.partition(":")[2] for key in usage.decayed if key.startswith(f"{credential_type}:")}
        entries = _get_configured_entries(config, credential_type)
        names.update(name for name, entry in entries.items() if entry.fairshare_target)
        rows_by_type[credential_type] = [build_row(credential_type, name) for name in sorted(names)]
    return {
        "settings": settings.model_dump(mode="json", exclude={"tree"}),
        "weights": weights,
        "totals": [window.get(TOTAL, FairshareCharge()).charged for window in windows],
        "credentials": rows_by_type,
    }
