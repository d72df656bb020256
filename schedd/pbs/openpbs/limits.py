"""The hard run limits of an OpenPBS server and its queues, which only the scheduler enforces."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal

from protocol import StatusObject
from schedd.model.nodes import CountedJobs, RunLimit
from schedd.model.units import MAX_AMOUNT
from schedd.pbs.openpbs.select import ResourceDefinition, ResourceDefinitions
from schedd.pbs.values import replace_surrogates

type _EntityType = Literal["all", "user", "group", "project"]

_ENTITY_TYPE_BY_LETTER: dict[str, _EntityType] = {"o": "all", "u": "user", "g": "group", "p": "project"}
_ENTITY_TYPE_BY_ATTRIBUTE: dict[str, _EntityType] = {
    "max_running": "all",
    "max_user_run": "user",
    "max_group_run": "group",
    "max_user_res": "user",
    "max_group_res": "group",
    "resources_available": "all",
}
"""The attributes whose value is a single amount."""
_ENTRY_PATTERN = re.compile(r"""\[\s*([ougp])\s*:\s*["']?(.*?)["']?\s*=\s*([^\]\s]+)\s*\]""")
_JOB_COUNT = ResourceDefinition("jobs", "number")

ATTRIBUTES = (*_ENTITY_TYPE_BY_ATTRIBUTE, "max_run", "max_run_res")
RELEASED_ON_SUSPEND = "restrict_res_to_release_on_suspend"


def find_limited_resources(objects: Iterable[StatusObject], resources: Iterable[ResourceDefinition]) -> frozenset[str]:
    """Return the names of the numeric `resources` that a server or queue in `objects` limits."""
    keys = (key.partition(".") for status in objects for key in status.attributes)
    names = {name for attribute, _, name in keys if attribute in ATTRIBUTES}
    return frozenset(resource.name for resource in resources if resource.name in names and resource.is_numeric)


def read_limits(
    attributes: Mapping[str, str],
    definitions: ResourceDefinitions,
    server_attributes: Mapping[str, str],
    reserved_resources: Collection[Mapping[str, str]] | None = None,
) -> tuple[RunLimit, ...]:
    """Return the limits in `attributes`, those of the server or of a queue. A limit of 0 allows no jobs.

    `reserved_resources` has the resource list of each running reservation for the server; None for a queue.
    """
    limits = []
    for key, value in attributes.items():
        attribute, _, resource_name = key.partition(".")
        resource = definitions.by_name.get(resource_name) if resource_name else _JOB_COUNT
        if attribute not in ATTRIBUTES or resource is None or not resource.is_numeric:
            continue
        measure = resource.model_name if resource_name else "jobs"
        is_pool = attribute == "resources_available"
        counted_jobs = _get_pool_counted_jobs(resource, server_attributes) if is_pool else "running"
        reserved_amount = None
        if is_pool and reserved_resources is not None:
            texts = (resources.get(resource_name, "0") for resources in reserved_resources if counted_jobs != "none")
            reserved_amount = sum(_parse_amount(resource, text) for text in texts)
        for entity_type, name, text in _parse_entries(attribute, value):
            max_amount = _parse_amount(resource, text)
            limits.append(RunLimit(measure, max_amount, entity_type, name, counted_jobs, reserved_amount))
    return tuple(limits)


def _parse_amount(resource: ResourceDefinition, text: str) -> int | float:
    try:
        return resource.parse_limit_amount(text)
    except ValueError:
        # The server has validated `text`, so it is too large. Such a limit still overrides PBS_GENERIC.
        return MAX_AMOUNT


def _parse_entries(attribute: str, value: str) -> Iterator[tuple[_EntityType, str, str]]:
    """Yield the entity type, the entity name (empty for a generic limit) and the amount of each entry."""
    if attribute in _ENTITY_TYPE_BY_ATTRIBUTE:
        yield _ENTITY_TYPE_BY_ATTRIBUTE[attribute], "", value
        return
    for letter, name, text in _ENTRY_PATTERN.findall(value):
        is_generic = letter == "o" or name == "PBS_GENERIC"
        yield _ENTITY_TYPE_BY_LETTER[letter], "" if is_generic else replace_surrogates(name), text


def _get_pool_counted_jobs(resource: ResourceDefinition, server_attributes: Mapping[str, str]) -> CountedJobs:
    """Return which jobs count against `resources_available` of `resource`."""
    if "q" not in resource.flags and not resource.is_consumable:
        # The server keeps no `resources_assigned` for it, so pbs_sched treats all of it as free in every cycle.
        return "none"
    released = server_attributes.get(RELEASED_ON_SUSPEND)
    return "active" if released and resource.name not in released.split(",") else "unsuspended"
