"""Conversion between OpenPBS's `select`, `place` and `exec_vnode` strings and the model."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from schedd.model.requests import (
    CORES,
    GPUS,
    MEMORY,
    REQUESTED_WALLTIME,
    SWAP,
    Allocation,
    Amounts,
    Arrangement,
    Chunk,
    ResourceRequest,
    Sharing,
    TaskAllocation,
    get_amount,
)
from schedd.model.units import MAX_AMOUNT, format_size, parse_duration, parse_size
from schedd.pbs.values import check_request_bounds, is_true, parse_count, sort_amounts

type ResourceKind = Literal["number", "size", "text", "list", "boolean"]

_MODEL_NAMES = {"ncpus": CORES, "mem": MEMORY, "ngpus": GPUS, "vmem": SWAP, "walltime": REQUESTED_WALLTIME}
_RESERVED_NAMES = frozenset(
    {*_MODEL_NAMES.values(), "jobs", "nodes", "core_seconds", "core_equivalents", "usage", "usage_percent"}
)
"""The names that the model's limits use. A site's resource with such a name gets a prefix."""
_KIND_BY_TYPE: dict[str, ResourceKind] = {
    **dict.fromkeys(("1", "long", "14", "float"), "number"),
    **dict.fromkeys(("5", "size"), "size"),
    **dict.fromkeys(("4", "string_array"), "list"),
    **dict.fromkeys(("11", "boolean"), "boolean"),
}
_FLAG_BITS = {"q": 0x4000, "n": 0x8000, "f": 0x10000, "h": 0x20000}
_NON_NODE_RESOURCES = frozenset({"mpiprocs", "ompthreads", "nchunk"})
_ARRANGEMENTS = {member.value: member for member in Arrangement if member is not Arrangement.NODES}
_SHARING = {"shared": Sharing.SHARED, "excl": Sharing.WHOLE_NODE, "exclhost": Sharing.WHOLE_HOST}
_MAX_CORELESS_CHUNKS = 10_000
"""Millions of chunks without cores may fit on one vnode, and a run request lists each one."""
_PLUS_SEPARATED = re.compile(r"""(?:"[^"]*"|'[^']*'|[^+"'])+""")
_COLON_SEPARATED = re.compile(r"""(?:"[^"]*"|'[^']*'|[^:"'])+""")


class ResourceDefinition(NamedTuple):
    name: str
    kind: ResourceKind
    flags: str = ""
    """`h`: allowed in chunks. `n` or `f`: consumed on vnodes. `q`: counted by the server and its queues."""

    @classmethod
    def from_attributes(cls, name: str, attributes: Mapping[str, str]) -> ResourceDefinition:
        flags = attributes.get("flag", "")
        if flags.isdecimal():
            flags = "".join(letter for letter, bit in _FLAG_BITS.items() if int(flags) & bit)
        return cls(name, _KIND_BY_TYPE.get(attributes.get("type", ""), "text"), flags)

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "size")

    @property
    def is_consumable(self) -> bool:
        return self.is_numeric and ("n" in self.flags or "f" in self.flags)

    @property
    def is_job_wide(self) -> bool:
        return self.is_numeric and self.flags.strip("ir") == "q" and self.name != "nodect"

    @property
    def model_name(self) -> str:
        return f"custom_{self.name}" if self.name in _RESERVED_NAMES else _MODEL_NAMES.get(self.name, self.name)

    def parse_amount(self, text: str, round_up: bool = True) -> int:
        """Parse `text` as an integer. `round_up` is true for a request and false for a capacity."""
        try:
            if self.kind == "size":
                return parse_size(text)
            value = parse_duration(text) if ":" in text else float(text)
            if not 0 <= value <= MAX_AMOUNT >> 16:
                raise ValueError(f"{text!r} is out of range")
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return math.ceil(value) if round_up else math.floor(value)

    def parse_limit_amount(self, text: str) -> int | float:
        """Parse `text` without rounding. A negative amount is 0. Raise ValueError if it is malformed or too large."""
        if self.kind == "size" or ":" in text:
            return self.parse_amount(text)
        if not (value := max(float(text), 0.0)) <= MAX_AMOUNT:
            raise ValueError(f"{self.name}: {text!r} exceeds the maximum of {MAX_AMOUNT}")
        return int(value) if value.is_integer() else value


@dataclass(frozen=True)
class ResourceDefinitions:
    """The parts of the server's configuration that parsing a job depends on."""

    resources: tuple[ResourceDefinition, ...] = ()
    hosts: frozenset[str] = frozenset()
    foreign_queues: frozenset[str] = frozenset()
    """The queues of other schedulers' partitions."""
    limited_resources: frozenset[str] = frozenset()
    """The names of the resources that the server or a queue limits."""

    @classmethod
    def infer_from_select(cls, select: str) -> ResourceDefinitions:
        """Infer the definitions from the values in `select`, assuming that numbers and sizes are consumable."""
        kinds: dict[str, ResourceKind] = {"ncpus": "number", "mem": "size"}
        for name, value in re.findall(r"([\w-]+)=([^:+]*)", select):
            if name in ("host", "vnode") or name in kinds:
                kinds.setdefault(name, "text")
            elif re.fullmatch(r"\d+([kmgtp]?[bw])?", value, re.IGNORECASE):
                kinds[name] = "number" if value.isdigit() else "size"
            else:
                kinds[name] = "boolean" if value.lower() in ("true", "false") else "text"
        flags = {"number": "nh", "size": "nh"}
        return cls(tuple(ResourceDefinition(name, kind, flags.get(kind, "h")) for name, kind in kinds.items()))

    @cached_property
    def by_name(self) -> dict[str, ResourceDefinition]:
        return {resource.name: resource for resource in self.resources}

    @cached_property
    def by_model_name(self) -> dict[str, ResourceDefinition]:
        return {resource.model_name: resource for resource in self.resources}

    @cached_property
    def host_by_lowercase_name(self) -> dict[str, str]:
        return {host.lower(): host for host in self.hosts}


def _parse_assignments(items: list[str]) -> Iterator[tuple[str, str]]:
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"{item!r} is not NAME=VALUE")
        yield name.strip(), value.strip("\"' ")


def parse_request(resources: Mapping[str, str], definitions: ResourceDefinitions) -> ResourceRequest:
    """Parse `resources`, a job's resource list with `select` as the server completed it, or raise ValueError."""
    chunks = tuple(_parse_chunk(term, definitions) for term in _PLUS_SEPARATED.findall(resources.get("select", "")))
    if not chunks:
        raise ValueError("schedselect is empty, or schedd is not permitted to read it")
    if sum(chunk.count for chunk in chunks if not get_amount(chunk.amounts, CORES)) > _MAX_CORELESS_CHUNKS:
        raise ValueError(f"select has more than {_MAX_CORELESS_CHUNKS} chunks with no cores")
    job_wide = tuple(sorted(_read_job_wide_amounts(resources, chunks, definitions)))
    return check_request_bounds(ResourceRequest(chunks, job_wide=job_wide, **_parse_place(resources.get("place", ""))))


def _read_job_wide_amounts(
    resources: Mapping[str, str], chunks: tuple[Chunk, ...], definitions: ResourceDefinitions
) -> Iterator[tuple[str, int | float]]:
    """Yield the amounts in `resources` that limits count and that are not the sum over `chunks`.

    Other resources are omitted, because each distinct request has to be planned separately.
    """
    for name, text in resources.items():
        resource = definitions.by_name.get(name)
        if resource and (resource.is_job_wide or name in definitions.limited_resources) and name != "walltime":
            amount = resource.parse_limit_amount(text)
            if amount and amount != ResourceRequest(chunks).get_total(resource.model_name):
                yield resource.model_name, amount


def _parse_chunk(text: str, definitions: ResourceDefinitions) -> Chunk:
    items = _COLON_SEPARATED.findall(text)
    count_text = items.pop(0).strip() if items and "=" not in items[0] else "1"
    task_count = parse_count("the number of chunks", count_text, minimum=1)
    amounts, features, host = {CORES: 1}, set(), None
    for name, value in _parse_assignments(items):
        resource = definitions.by_name.get(name)
        if name in _NON_NODE_RESOURCES:
            continue
        if name in ("aoe", "eoe"):
            raise ValueError(f"provisioning ({name}) is not supported")
        if resource is None:
            raise ValueError(f"the server does not define the resource {name}")
        if name == "host":
            host = definitions.host_by_lowercase_name.get(value.lower(), value)
        elif resource.is_consumable:
            amounts[resource.model_name] = resource.parse_amount(value)
        else:
            features.add(f"{name}={is_true(value) if resource.kind == 'boolean' else value}")
    if not any(amounts.values()):
        raise ValueError(f"the chunk {text!r} requests no resources")
    return Chunk(task_count, sort_amounts(amounts), _intern_features(frozenset(features)), host)


@lru_cache(maxsize=1024)  # Even an empty set occupies 200 bytes.
def _intern_features(features: frozenset[str]) -> frozenset[str]:
    return features


def _parse_place(text: str) -> dict[str, Any]:
    """Return the fields of `ResourceRequest` that `text`, a value of `place`, sets."""
    fields: dict[str, Any] = {}
    for item in filter(None, text.split(":")):
        if item.lower() in _ARRANGEMENTS:
            fields["arrangement"] = _ARRANGEMENTS[item.lower()]
        elif item.lower() in _SHARING:
            fields["sharing"] = _SHARING[item.lower()]
        elif item.startswith("group=") and item != "group=":
            fields["group_by"] = item.removeprefix("group=")
        else:
            raise ValueError(f"{item!r} in place is not supported")
    return fields


def read_exec_vnode(text: str, definitions: ResourceDefinitions) -> Allocation:
    """Parse `text`, in which parentheses group the vnodes of one task. A manually started job may have none."""
    allocation = []
    is_inside_group = False
    for term in _PLUS_SEPARATED.findall(text):
        node, *items = _COLON_SEPARATED.findall(term.strip("()")) or [""]
        amounts = {
            resource.model_name: resource.parse_amount(value)
            for name, value in _parse_assignments(items)
            if (resource := definitions.by_name.get(name)) and resource.is_consumable
        }
        allocation.append(TaskAllocation(sys.intern(node), sort_amounts(amounts), continues_task=is_inside_group))
        is_inside_group = (is_inside_group or term.startswith("(")) and not term.endswith(")")
    return tuple(allocation)


def write_exec_vnode(allocation: Allocation, definitions: ResourceDefinitions) -> str:
    task_texts: list[str] = []
    for task in allocation:
        text = task.node + _format_amounts(task.amounts, definitions)
        if task.continues_task and task_texts:
            task_texts[-1] += f"+{text}"
        else:
            task_texts += [text] * task.count
    return "+".join(f"({text})" for text in task_texts)


def _format_amounts(amounts: Amounts, definitions: ResourceDefinitions) -> str:
    # Without `ncpus`, the server would assign one core.
    texts = {"ncpus": "0"}
    for name, amount in amounts:
        if resource := definitions.by_model_name.get(name):
            texts[resource.name] = format_size(amount) if resource.kind == "size" else str(amount)
    return "".join(f":{name}={text}" for name, text in texts.items())
