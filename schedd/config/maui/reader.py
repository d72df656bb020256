"""Read a maui.cfg into a `Config`, with Maui's defaults and a status for every directive."""

import contextlib
import tomllib
from pathlib import Path

from schedd.config.builder import ConfigBuilder, Directive, DirectiveHandler, record_status
from schedd.config.diagnostics import ConfigError, IneffectiveError, UnsupportedError
from schedd.config.files import read_text
from schedd.config.load_result import LoadResult
from schedd.config.maui.credentials import (
    CREDENTIAL_ATTRIBUTES,
    LEGACY_LIMIT_KEYS,
    LEGACY_QOS_KEYS,
    resolve_credentials,
)
from schedd.config.maui.ignored import IGNORED_KEYS
from schedd.config.maui.lines import ConfigLine, LineAttribute, parse_attributes, read_lines
from schedd.config.maui.nodes import NODE_ATTRIBUTES, NODE_KEYS, resolve_nodes
from schedd.config.maui.parameters import (
    ALLOCATION_MANAGER_ATTRIBUTES,
    PARAMETER_KEYS,
    RESOURCE_MANAGER_ATTRIBUTES,
    SCHEDULER_ATTRIBUTES,
    resolve_parameters,
)
from schedd.config.maui.priority import DEFAULT_PRIORITY, PRIORITY_KEYS, resolve_priority
from schedd.config.maui.reservations import LEGACY_RESERVATION_KEYS, RESERVATION_ATTRIBUTES, resolve_reservations
from schedd.config.maui.values import SCRATCH, make_unknown_name_error
from schedd.config.settings import Config

DEFAULTS = {
    "server": {"poll_interval": 60, "obey_scheduling": False},
    "deferral": {"longest": 3600, "count": 24},
    "scheduling": {
        "order": "priority", "backfill": "first_fit", "best_fit_measure": "cores", "wait_counts": "since_limit",
    },
    "priority": {**DEFAULT_PRIORITY, "negative": "raise_to_one"},
    "fairshare": {"measure": "off", "window": 12 * 3600, "depth": 8, "decay": 1.0, "unlisted_shares": 0},
    "placement": {"prefer": "last", "pack_nodes": True, "multi_part": False},
    "preemption": {"by": "requeue"},
    "enforcement": {"overrun": 600, "overrun_action": "cancel"},
}  # fmt: skip

KEY_HANDLERS: dict[str, DirectiveHandler] = (
    IGNORED_KEYS
    | PARAMETER_KEYS
    | PRIORITY_KEYS
    | NODE_KEYS
    | LEGACY_QOS_KEYS
    | LEGACY_LIMIT_KEYS
    | LEGACY_RESERVATION_KEYS
)
ATTRIBUTE_HANDLERS: dict[str, dict[str, DirectiveHandler]] = {
    **CREDENTIAL_ATTRIBUTES,
    "NODECFG": NODE_ATTRIBUTES,
    "SRCFG": RESERVATION_ATTRIBUTES,
    "RMCFG": RESOURCE_MANAGER_ATTRIBUTES,
    "SCHEDCFG": SCHEDULER_ATTRIBUTES,
    "AMCFG": ALLOCATION_MANAGER_ATTRIBUTES,
}
_ALL_KEYS = (*KEY_HANDLERS, *ATTRIBUTE_HANDLERS)
_OPTIONAL_INDEX_KEYS = ("SYSCFG", "RMCFG", "SCHEDCFG", "AMCFG")
_NON_PARTITION_INDEX_PREFIXES = (
    "RM",
    "BANK",
    "RESERVATIONDEPTH",
    "RESERVATIONQOSLIST",
    *LEGACY_QOS_KEYS,
    *LEGACY_RESERVATION_KEYS,
)
_PER_PARTITION_KEYS = ("NODEALLOCATIONPOLICY", "RESERVATIONPOLICY", "JOBNODEMATCHPOLICY", "BACKFILLPOLICY")


def read_maui_config(path: Path) -> LoadResult:
    builder = ConfigBuilder(path, DEFAULTS)
    key_lines: list[ConfigLine] = []
    attributes: list[tuple[str, LineAttribute]] = []
    for line in read_lines(path):
        key = line.directive.name
        if key in ATTRIBUTE_HANDLERS and line.directive.value and not line.directive.value.startswith("["):
            line_attributes = list(parse_attributes(line.directive))
            attributes += [(key, attribute) for attribute in line_attributes]
            builder.add_directives([attribute.directive for attribute in line_attributes])
        else:
            builder.add_directives([line.directive])
            key_lines += [] if line.directive.text.startswith("#") else [line]
    if not attributes and not any(line.directive.name in KEY_HANDLERS for line in key_lines):
        _reject_toml(path)

    # Maui reads all plain keys first, so an attribute overrides the equivalent legacy key.
    for line in key_lines:
        with record_status(line.directive):
            _get_key_handler(line)(builder, line.directive)
    for key, attribute in attributes:
        with record_status(attribute.directive):
            _get_attribute_handler(key, attribute)(builder, attribute.directive)
    resolve_credentials(builder)
    resolve_priority(builder)
    resolve_nodes(builder)
    resolve_reservations(builder)
    return builder.build_result(SCRATCH, resolve_parameters(builder))


def _reject_toml(path: Path) -> None:
    with contextlib.suppress(ValueError, RecursionError):
        if tomllib.loads(read_text(path)).keys() & Config.model_fields.keys():
            raise ConfigError(f"{path}: the content is TOML, but only a file named *.toml is read as TOML")


def _get_key_handler(line: ConfigLine) -> DirectiveHandler:
    directive = line.directive
    key = directive.name
    if key not in _ALL_KEYS:
        raise make_unknown_name_error("key", key, _ALL_KEYS)
    if (
        directive.value.startswith("[")
        and not directive.index
        and directive.value.split()[0] not in ("[NONE]", "[ALL]")
    ):
        raise IneffectiveError(f"Maui ignores a line with a space before the bracket; write {key}{directive.value}")
    if key in ATTRIBUTE_HANDLERS:
        raise IneffectiveError("it sets nothing")
    if line.indented and not key.endswith("CFG"):
        raise IneffectiveError(f"Maui ignores an indented key; start the line with {key}")
    if not directive.index and key in LEGACY_QOS_KEYS | LEGACY_RESERVATION_KEYS:
        raise IneffectiveError(f"it needs a name, as in {key}[name]")
    if (
        directive.index not in ("", "0", "ALL")
        and key not in IGNORED_KEYS
        and not key.startswith(_NON_PARTITION_INDEX_PREFIXES)
    ):
        _check_partition_index(directive)
    return KEY_HANDLERS[key]


def _check_partition_index(directive: Directive) -> None:
    if directive.name in _PER_PARTITION_KEYS:
        raise UnsupportedError(f"schedd has one {directive.name} for all partitions; remove [{directive.index}]")
    if directive.name in PRIORITY_KEYS or directive.name.startswith(("BACKFILL", "NODESET", "ENABLE")):
        raise IneffectiveError(f"Maui ignores this key for a partition; remove [{directive.index}]")


def _get_attribute_handler(key: str, attribute: LineAttribute) -> DirectiveHandler:
    directive, qualifier, operator = attribute
    handlers, name = ATTRIBUTE_HANDLERS[key], directive.name
    if not directive.index and key not in _OPTIONAL_INDEX_KEYS:
        raise IneffectiveError(f"it needs a name, as in {key}[{'name' if key in ('CLASSCFG', 'SRCFG') else 'DEFAULT'}]")
    if name not in handlers:
        raise make_unknown_name_error(f"{key} attribute", name, handlers)
    if (key, directive.index) == ("CLASSCFG", "DEFAULT"):
        raise IneffectiveError("Maui treats DEFAULT here as a class name; write a line for each class")
    if not operator:
        raise IneffectiveError(f"write {name}=value, with no space around the =")
    if ">" in operator or "<" in operator:
        if not name.endswith("LIMIT") or key != "SRCFG":
            raise IneffectiveError(f"write {name}=value")
        directive.value = operator + directive.value
    if qualifier:
        if (key, name) == ("NODECFG", "MAXPROC") and qualifier.startswith("CLASS:"):
            raise UnsupportedError("schedd does not limit a class's cores on a node")
        if f"{name}[{qualifier}]" in handlers:
            return handlers[f"{name}[{qualifier}]"]
        if name in ("MAXJOB", "MAXPROC"):
            raise IneffectiveError(
                f"Maui never checked it; to limit each user of a class, write CLASSCFG[name] {name}PERUSER="
            )
        directive.add_note(f"[{qualifier}] is ignored, as in Maui")
    return handlers[name]
