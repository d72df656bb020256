"""Random valid configurations, generated from the types of the settings to cover new ones too."""

from datetime import date, datetime, timedelta
from functools import cache
from pathlib import Path
from random import Random
from types import NoneType, UnionType
from typing import Annotated, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError

from schedd.config.fields import Count, Duration
from schedd.config.settings import Config
from schedd.model.units import UNLIMITED_WALLTIME

NODE_NAMES = ["n1", "n2", "n3", "n4"]
RESERVATION_NAMES = ["resalpha", "resbeta", "resgamma"]
CREDENTIAL_NAMES = {
    "users": ["alice", "bob"],
    "groups": ["chem", "physics"],
    "accounts": ["grant"],
    "queues": ["batch", "express"],
    "qos": ["big", "low"],
}
STRINGS_BY_FIELD = {
    **{field_name: [*names, "DEFAULT"] for field_name, names in CREDENTIAL_NAMES.items()},
    "default_qos": CREDENTIAL_NAMES["qos"],
    "default_account": CREDENTIAL_NAMES["accounts"],
    "nodes": [*NODE_NAMES, "DEFAULT"],
    "hosts": NODE_NAMES,
    "reservation": RESERVATION_NAMES,
    "reservations": RESERVATION_NAMES,
    "timezone": ["UTC", "Pacific/Kiritimati", "America/St_Johns"],
    **dict.fromkeys(("partition", "partitions", "default_partition"), ("DEFAULT", "left")),
    **dict.fromkeys(("features", "node_sets"), ("fast", "gold")),
}
OTHER_STRINGS = ["alice", "bob", "chem", "batch", "big", "grant", "a*", ""]
TYPICAL_INTEGERS = [1, 2, 3, 4, 8, 64, 3600, 86400, 10 * 86400]
EXTREME_INTEGERS = [-1, 0, 1, 32, 1000, 65535, 7 * 86400, 400 * 86400, UNLIMITED_WALLTIME - 1, 1 << 60, -(1 << 60)]
TYPICAL_FLOATS = [0.005, 0.5, 0.995, 1.0, 2.5, 25.0, 99.9, 100.0, -3.25]
EXTREME_FLOATS = [0.0, 5e-324, 1e-9, 1000.0, 1e6, 1e9, 1e15, -1e15, 1e308]
DATETIMES = [datetime(1, 1, 3), datetime(1969, 1, 1), datetime(9999, 12, 29)]
DATETIMES += [datetime(2027, 1, 15, 8) + timedelta(hours=hour_count) for hour_count in (-9, 1, 5, 30)]
MAX_ATTEMPT_COUNT = 1000

build_adapter = cache(TypeAdapter)


class ConfigGenerator:
    """Generates one `Config` for a seed, which also decides how many settings are given and how extreme."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.field_probability = (0.1, 0.25, 0.5, 1.0)[seed % 4]
        self.extreme_probability = (0.1, 0.5, 0.9)[seed % 3]

    def generate_config(self):
        return self.generate_value(Config, "")

    def generate_value(self, annotation, field_name):
        origin, arguments, choose = get_origin(annotation), get_args(annotation), self.random.choice
        if field_name == "tree":
            return self.generate_share_tree()
        if isinstance(annotation, TypeAliasType):
            return self.generate_value(annotation.__value__, field_name)
        if origin is Annotated:
            return self.generate_valid(annotation, lambda: self.generate_annotated(arguments, field_name))
        if origin is Literal:
            return choose(arguments)
        if origin in (Union, UnionType):
            return self.generate_value(choose([arm for arm in arguments if arm is not NoneType]), field_name)
        if origin is tuple:
            item_types = arguments[:1] * self.random.choice((0, 1, 1, 1, 2, 2)) if ... in arguments else arguments
            return [self.generate_value(item_type, field_name) for item_type in item_types]
        if origin is dict:
            keys = [self.generate_value(arguments[0], field_name) for _ in range(self.random.randint(1, 3))]
            return {key: self.generate_value(arguments[1], field_name) for key in keys}
        if issubclass(annotation, BaseModel):
            return self.generate_valid(annotation, lambda: self.generate_section(annotation))
        is_extreme = self.random.random() < self.extreme_probability
        values_by_type = {
            bool: [False, True],
            int: EXTREME_INTEGERS if is_extreme else TYPICAL_INTEGERS,
            float: EXTREME_FLOATS if is_extreme else TYPICAL_FLOATS,
            str: STRINGS_BY_FIELD.get(field_name, OTHER_STRINGS),
            datetime: DATETIMES,
            date: [timestamp.date() for timestamp in DATETIMES],
            Path: ["schedd.log"],
        }
        return choose(values_by_type[annotation])

    def generate_share_tree(self):
        """Random parents would nearly always be missing or form a cycle."""
        parents = {"science": None, "alice": "science", "bob": self.random.choice((None, "science"))}
        return {
            name: {"parent": parent, "shares": self.generate_value(Count, "shares")} for name, parent in parents.items()
        }

    def generate_annotated(self, arguments, field_name):
        is_duration = get_args(Duration)[1] in arguments
        if is_duration and self.random.random() < self.extreme_probability / 4:
            return "unlimited"
        return self.generate_value(arguments[0], field_name)

    def generate_section(self, section_type):
        probability = max(self.field_probability, 0.8 if section_type is Config else 0)
        return {
            field_name: self.generate_value(field.rebuild_annotation(), field_name)
            for field_name, field in section_type.model_fields.items()
            if field.is_required() or self.random.random() < probability
        }

    def generate_valid(self, annotation, generate_candidate):
        adapter = build_adapter(annotation)
        for _ in range(MAX_ATTEMPT_COUNT):
            try:
                return adapter.validate_python(generate_candidate())
            except ValidationError:
                continue
        raise AssertionError(f"no valid value of {annotation} in {MAX_ATTEMPT_COUNT} attempts")


def collect_set_fields(value):
    """Return the pairs (section type, field name) that were given explicitly anywhere in `value`."""
    if isinstance(value, BaseModel):
        own_fields = {(type(value), field_name) for field_name in value.model_fields_set}
        return own_fields.union(*map(collect_set_fields, vars(value).values()))
    if isinstance(value, dict | tuple):
        return set().union(*map(collect_set_fields, value.values() if isinstance(value, dict) else value))
    return set()


def collect_declared_fields(annotation):
    """Return the pairs (section type, field name) that `annotation` declares at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        own_fields = {(annotation, field_name) for field_name in fields}
        return own_fields.union(*(collect_declared_fields(field.annotation) for field in fields.values()))
    return set().union(*map(collect_declared_fields, get_args(annotation)))
