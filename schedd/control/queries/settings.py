"""The showconfig query."""

import os
from collections.abc import Iterator
from typing import Any

from schedd import __version__
from schedd.config.settings import Config
from schedd.control.errors import NotFoundError
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role, register_query
from schedd.formatting.settings import format_exact_number
from schedd.model.units import format_duration

_MAUI_WEIGHT_NAMES = {
    "CRED": "credential", "USER": "user", "GROUP": "group", "ACCOUNT": "account", "CLASS": "queue",
    "QOS": "qos", "FS": "fairshare", "FSUSER": "fairshare_user", "FSGROUP": "fairshare_group",
    "FSACCOUNT": "fairshare_account", "FSCLASS": "fairshare_queue", "FSQOS": "fairshare_qos",
    "SERV": "service", "QUEUETIME": "queue_time", "XFACTOR": "expansion", "BYPASS": "bypass",
    "TARG": "target", "RES": "resources", "NODE": "nodes", "PROC": "cores", "MEM": "memory",
    "PS": "core_seconds", "PE": "core_equivalents", "WALLTIME": "walltime",
}  # fmt: skip
_MAUI_FAIRSHARE_POLICIES = {
    "off": "[NONE]",
    "cores": "DEDICATEDPS",
    "core_equivalents": "DEDICATEDPES",
    "cpu_time": "UTILIZEDPS",
}


class ShowconfigParameters(Parameters):
    name: Name | None = None
    defaults: bool = False


def _build_maui_settings(config: Config) -> dict[str, str]:
    scheduling, fairshare, access = config.scheduling, config.fairshare, config.access
    values = {
        "SERVERMODE": "TEST" if config.server.read_only else "NORMAL",
        "RMPOLLINTERVAL": format_duration(config.server.poll_interval).zfill(8),
        "ADMIN1": " ".join(access.admins) or "[NONE]",
        "ADMIN2": " ".join(access.operators) or "[NONE]",
        "ADMIN3": " ".join(access.viewers) or "[NONE]",
        "DEFERTIME": format_duration(config.deferral.longest),
        "DEFERCOUNT": config.deferral.count,
        "BACKFILLPOLICY[0]": scheduling.backfill.replace("_", "").upper(),
        "BACKFILLDEPTH[0]": scheduling.backfill_depth,
        "RESERVATIONPOLICY[0]": "HIGHEST" if scheduling.keep_reservations else "CURRENTHIGHEST",
        "RESERVATIONDEPTH[0]": scheduling.reservation_depth,
        "JOBNODEMATCHPOLICY[0]": "[NONE]" if config.placement.pack_nodes else "EXACTNODE",
        "FSPOLICY": _MAUI_FAIRSHARE_POLICIES[fairshare.measure],
        "FSINTERVAL": format_duration(fairshare.window),
        "FSDEPTH": fairshare.depth,
        "FSDECAY": format_exact_number(fairshare.decay, 2),
    }
    if scheduling.order == "priority":
        for prefix, name in _MAUI_WEIGHT_NAMES.items():
            values[f"{prefix}WEIGHT[0]"] = format_exact_number(getattr(config.priority, name).weight)
    return {key: str(value) for key, value in values.items()}


def _flatten_table(table: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@register_query("showconfig", Role.VIEWER)
def showconfig(context: QueryContext, parameters: ShowconfigParameters) -> Json:
    """List the settings that differ from their defaults, or those whose name contains `name`."""
    config, substring = context.config, (parameters.name or "").lower()
    tables = config.model_dump(mode="json", exclude_defaults=not (parameters.defaults or substring))
    settings = {"scheduling.order": config.scheduling.order} | dict(_flatten_table(tables))
    result = {
        "maui": {key: value for key, value in _build_maui_settings(config).items() if substring in key.lower()},
        "settings": {key: value for key, value in settings.items() if substring in key.lower()},
    }
    if not any(result.values()):
        raise NotFoundError(f"no setting's name contains '{parameters.name}'")
    return {"version": __version__, "pid": os.getpid(), **result}
