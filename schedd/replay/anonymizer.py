"""Anonymization of plan inputs: names are replaced with aliases and free text is removed.

Text in a field without a rule is also replaced, so a new field may change the plan but cannot leak a name.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any

from pydantic import BaseModel

from schedd.config.reservations import ReservationOwner, StandingReservationSettings
from schedd.config.settings import Config
from schedd.model.codec import get_field_types, get_type_arguments
from schedd.model.jobs import Job
from schedd.model.nodes import Node, Queue, RunLimit, Server
from schedd.model.reservations import CREDENTIAL_TYPES, AccessRule, Reservation, ReservationRequest
from schedd.model.state import PackedWaitTimes
from schedd.model.stored_names import to_stored_dict
from schedd.policy.context import PlanInputs
from schedd.recording.deltas import dump_policy_settings
from schedd.replay.aliases import SERVER_ALIAS, AliasTable
from schedd.replay.state import SerializedSnapshot, pack_wait_times, unpack_wait_times

type ReplacementRule = Callable[[Any, Any], Any]
"""Maps a record and the value of one of its fields to the replacement value."""

_ACCESS_LIST_CREDENTIALS = dict(zip(("users", "groups", "accounts", "queues", "qos"), CREDENTIAL_TYPES, strict=True))


def anonymize_inputs(inputs: PlanInputs) -> PlanInputs:
    aliases = AliasTable(inputs)
    config = Config.model_validate(dump_policy_settings(inputs.config))
    parts = (
        SerializedSnapshot.from_snapshot(inputs.snapshot),
        config,
        replace(inputs.state, wait_times=PackedWaitTimes()),
    )
    Anonymizer(aliases).anonymize_value(parts)  # The first pass only collects the names.
    aliases.assign_aliases()
    serialized_snapshot, config, state = Anonymizer(aliases).anonymize_value(parts)
    snapshot = serialized_snapshot.build_snapshot()
    wait_times = unpack_wait_times(inputs.snapshot, inputs.state.wait_times)
    wait_times = {aliases.replace_job_id(job_id): wait_time for job_id, wait_time in wait_times.items()}
    return PlanInputs(snapshot, config, replace(state, wait_times=pack_wait_times(snapshot, wait_times)), inputs.now)


@cache
def list_text_fields(record_type: Any) -> frozenset[str]:
    """Return the stored names of the fields of `record_type` that hold arbitrary text outside nested records."""
    model_fields = getattr(record_type, "model_fields", {})
    hints = {name: field.annotation for name, field in model_fields.items()} or get_field_types(record_type)
    return frozenset(name for name, hint in hints.items() if _has_text(hint))


def _has_text(hint: Any) -> bool:
    return hint is str or any(map(_has_text, get_type_arguments(hint)))


class Anonymizer:
    def __init__(self, aliases: AliasTable) -> None:
        self._aliases = aliases
        self._record_cache: dict[int, Any] = {}
        self._general_rules = {
            name: rule for names, rule in self._build_general_rules().items() for name in names.split()
        }
        self._class_rules = self._build_class_rules()

    def anonymize_value(self, value: Any, replace_text: Callable[[str], str] | None = None) -> Any:
        """Return `value` anonymized. `replace_text` applies to strings outside records, such as mapping keys."""
        if type(value) is str:
            return replace_text(value) if replace_text else value
        if value is None or isinstance(value, int | float):
            return value
        if type(value) in (tuple, frozenset):
            return type(value)(self.anonymize_value(item, replace_text) for item in value)
        if isinstance(value, Mapping):
            return {
                self.anonymize_value(key, replace_text): self.anonymize_value(item, replace_text)
                for key, item in value.items()
            }
        if id(value) not in self._record_cache:
            self._record_cache[id(value)] = self._anonymize_record(value)
        return self._record_cache[id(value)]

    def _anonymize_record(self, record: Any) -> Any:
        record_type = type(record)
        if isinstance(record, BaseModel):
            return record.model_copy(
                update={name: self._anonymize_field(record, name, value) for name, value in record}
            )
        if isinstance(record, tuple) or is_dataclass(record_type):
            return record_type(*(self._anonymize_field(record, *item) for item in to_stored_dict(record).items()))
        return record

    def find_rule(self, record_type: Any, name: str) -> ReplacementRule | None:
        general_rule = self._general_rules.get(name) if name in list_text_fields(record_type) else None
        return self._class_rules.get((record_type, name), general_rule)

    def _anonymize_field(self, record: Any, name: str, value: Any) -> Any:
        record_type = record.__class__
        if not value:
            return value
        if rule := self.find_rule(record_type, name):
            return rule(record, value)
        is_text = name in list_text_fields(record_type)
        return self.anonymize_value(value, partial(self._aliases.replace_name, "text") if is_text else None)

    def _make_rule(self, replace_text: Callable[[str], str]) -> ReplacementRule:
        return lambda _, value: self.anonymize_value(value, replace_text)

    def _build_general_rules(self) -> dict[str, ReplacementRule]:
        """Return the rules for text fields of any class, by space-separated stored names."""
        aliases, make_rule = self._aliases, self._make_rule

        def make_name_rule(category: str) -> ReplacementRule:
            return make_rule(partial(aliases.replace_name, category))

        return {
            "user users held_by created_by tree parent tallies": make_name_rule("user"),
            "group groups": make_name_rule("group"),
            "account accounts default_account": make_name_rule("account"),
            "queue queues": make_name_rule("queue"),
            "qos default_qos": make_name_rule("qos"),
            "project": make_name_rule("project"),
            "partition partitions default_partition": make_name_rule("partition"),
            "node refused_by avoided readings": make_rule(aliases.replace_node),
            "host hosts excluded_hosts": make_rule(aliases.replace_host),
            "features node_sets": make_rule(aliases.replace_feature),
            "group_by": make_rule(aliases.replace_feature_name),
            "amounts capacity used job_wide": lambda _, amounts: aliases.replace_amounts(amounts),
            "measure resources": make_rule(aliases.replace_resource),
            "job array victims marks starts deferrals promises evictions start_times": make_rule(
                aliases.replace_job_id
            ),
            "dependency": make_rule(aliases.replace_dependency),
            "violations": make_rule(aliases.replace_violation_key),
            "usage": make_rule(aliases.replace_usage_key),
            "reservation reservations": make_rule(aliases.replace_reservation),
            "comment note": lambda _, text: "",
            "problem why": lambda _, text: "withheld",
            "holds": lambda _, letters: re.sub("[^uos]", "p", letters),
            "timezone": lambda _, time_zone: time_zone,
        }

    def _build_class_rules(self) -> dict[tuple[type, str], ReplacementRule]:
        """Return the rules that take precedence over the general ones, by class and stored name."""
        aliases, make_rule = self._aliases, self._make_rule

        def make_access_list_rule(category: str) -> ReplacementRule:
            return lambda _, entries: tuple(
                entry.model_copy(update={"name": aliases.replace_wildcard(category, entry.name)}) for entry in entries
            )

        def replace_node_settings(_: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
            # If two keys name the same host, the one with the server's spelling takes precedence.
            names = sorted(entries, key=lambda name: aliases.replace_host(name) == aliases.replace_node(name))
            return {aliases.replace_host(name): self.anonymize_value(entries[name]) for name in names}

        def replace_wildcard(rule: AccessRule | ReservationOwner, name: str) -> str:
            return aliases.replace_wildcard(rule.credential, name)

        def replace_limit_name(limit: RunLimit, name: str) -> str:
            return aliases.replace_name(limit.per, name)

        return {
            (Node, "name"): make_rule(aliases.replace_node),
            (Node, "host"): make_rule(aliases.replace_node),
            (StandingReservationSettings, "hosts"): make_rule(aliases.replace_host_pattern),
            (Config, "nodes"): replace_node_settings,
            (Job, "id"): make_rule(aliases.replace_job_id),
            (Job, "name"): lambda _, name: "",
            (Reservation, "name"): make_rule(aliases.replace_reservation),
            (ReservationRequest, "id"): make_rule(aliases.replace_reservation),
            (Reservation, "nodes"): lambda _, nodes: tuple(
                (aliases.replace_node(node), aliases.replace_amounts(amounts)) for node, amounts in nodes
            ),
            (Queue, "name"): make_rule(partial(aliases.replace_name, "queue")),
            (RunLimit, "name"): replace_limit_name,
            (AccessRule, "name"): replace_wildcard,
            (ReservationOwner, "name"): replace_wildcard,
            (Server, "name"): lambda _, name: SERVER_ALIAS,
            (Server, "version"): lambda _, version: "",
            **{
                (StandingReservationSettings, name): make_access_list_rule(category)
                for name, category in _ACCESS_LIST_CREDENTIALS.items()
            },
        }
