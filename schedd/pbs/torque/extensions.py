"""Maui's resource manager extensions: `-W x=KEY:value;...`, and the same keys under `-l`."""

import re
from collections.abc import Mapping
from typing import Any

from schedd.model.requests import Sharing
from schedd.pbs.torque.host_list import parse_host_list
from schedd.pbs.torque.resource_table import HANDLING_BY_NAME, ResourceHandling
from schedd.pbs.values import is_true, parse_count

_SHARING = {
    "shared": Sharing.SHARED,
    "singleuser": Sharing.SAME_USER,
    "singlejob": Sharing.WHOLE_NODE,
    "singletask": Sharing.WHOLE_NODE,
    "dedicated": Sharing.WHOLE_NODE,
}
_WHOLE_NODE_FLAGS = frozenset({"dedicated", "dedicatednode", "nasinglejob", "nasingletask"})
_IGNORED_FLAGS = frozenset(
    {"backfill", "benchmark", "besteffort", "byname", "fsviolation", "globalqueue", "hostlist"}
    | {"ignidlejobrsv", "ignnodepolicies", "interactive", "preemptee", "preemptor", "prestart", "remote"}
    | {"resmap", "restartable", "sharedresources", "span", "spviolation", "suspendable"}
)
"""Job flags that do not restrict where or when the job may run."""
_SUPPORTED_FLAGS = _WHOLE_NODE_FLAGS | _IGNORED_FLAGS | {"noqueue"}
_LIST_KEYS = frozenset({"excludenodes", "feature", "flags", "gres", "jobflags"})
"""Keys whose values accumulate if the key is repeated."""
_PADDING = " \t\"'"
_CLAUSE = re.compile(r"(\w*)[\s:=]*(.*)", re.DOTALL)
_RESERVATION_FLAG = re.compile(r"(?:^|[:,])advres(?:[:=]([^:,]*))?(?:$|[:,])", re.IGNORECASE)
# Maui numbers each period of a standing reservation: `name.0.0`.
_PERIOD_SUFFIX = re.compile(r"\.\d+\.\d+$")
_GENERIC_RESOURCE = re.compile(r"([A-Za-z_][\w.-]*)(?:[:+@=](\d+))?(?:[,%+]|$)", re.ASCII)


def split_extensions(text: str) -> dict[str, str]:
    """Return the values by lower-case key. A clause that starts with no key is its own key."""
    values: dict[str, str] = {}
    for clause in re.split(r"[;\n]", text):
        if (clause := clause.strip(_PADDING)) and (match := _CLAUSE.fullmatch(clause)):
            key, value = match[1].lower() or clause, match[2].strip(_PADDING)
            values[key] = f"{values[key]},{value}" if key in _LIST_KEYS and key in values else value
    return values


def merge_extensions(resources: Mapping[str, str], extensions: Mapping[str, str]) -> Mapping[str, str]:
    """`resources` override `extensions`, except that the hosts that either excludes are excluded."""
    merged = {
        key: value for key, value in extensions.items() if HANDLING_BY_NAME.get(key) is ResourceHandling.EXTENSION
    }
    if "excludenodes" in merged and "excludenodes" in resources:
        return {**merged, **resources, "excludenodes": f"{merged['excludenodes']}:{resources['excludenodes']}"}
    return {**merged, **resources}


def split_list(text: str) -> list[str]:
    return re.findall(r"[^\s,:+&|]+", text)


def parse_generic_resources(text: str) -> dict[str, int]:
    """Parse `text`, a list of items such as `matlab`, `matlab:2` or `matlab+2`, into amounts by name."""
    amounts: dict[str, int] = {}
    position = 0
    while position < len(text):
        match = _GENERIC_RESOURCE.match(text, position)
        if match is None:
            raise ValueError(f"{text!r} is not a list of generic resources: write NAME or NAME:COUNT")
        amounts[match[1]] = parse_count(match[1], match[2] or "1")
        position = match.end()
    return amounts


def _parse_flags(resources: Mapping[str, str]) -> set[str]:
    """Return the job flags in lower case, without `advres` and its reservation name."""
    texts = (resources.get("flags", ""), resources.get("jobflags", ""))
    return {flag for text in texts for flag in split_list(_RESERVATION_FLAG.sub(",", text).lower())}


def check_policies(resources: Mapping[str, str]) -> None:
    """Raise ValueError for a job flag or an `nmatchpolicy` that is not supported."""
    if unsupported := _parse_flags(resources) - _SUPPORTED_FLAGS:
        raise ValueError(f"the job flag {min(unsupported)!r} is not supported")
    if resources.get("nmatchpolicy") and not requires_exact_nodes(resources):
        raise ValueError(f"nmatchpolicy {resources['nmatchpolicy']!r} is not supported: only exactnode is")


def requires_exact_nodes(resources: Mapping[str, str]) -> bool:
    return resources.get("nmatchpolicy", "").lower() == "exactnode"


def requires_immediate_start(resources: Mapping[str, str]) -> bool:
    return not is_true(resources.get("queuejob"), default=True) or "noqueue" in _parse_flags(resources)


def _parse_allowed_hosts(resources: Mapping[str, str]) -> frozenset[str]:
    host_list = parse_host_list("hostlist", resources.get("hostlist", "").rstrip("^*"))
    hosts = parse_host_list("host", resources.get("host", ""))
    if host_list and hosts and host_list.isdisjoint(hosts):
        raise ValueError(f"host={resources['host']} is not in hostlist={resources['hostlist']}")
    return host_list & hosts or host_list or hosts


def parse_constraints(resources: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of `ResourceRequest` that `resources` set for all tasks."""
    fields: dict[str, Any] = {}
    if policy := resources.get("naccesspolicy"):
        if policy.lower() not in _SHARING:
            raise ValueError(f"naccesspolicy {policy!r} is not one of {', '.join(_SHARING)}")
        fields["sharing"] = _SHARING[policy.lower()]
    if _parse_flags(resources) & _WHOLE_NODE_FLAGS:
        fields["sharing"] = Sharing.WHOLE_NODE
    if hosts := _parse_allowed_hosts(resources):
        fields["hosts"] = hosts
    if excluded_hosts := resources.get("excludenodes"):
        fields["excluded_hosts"] = parse_host_list("excludenodes", excluded_hosts)
    if partitions := resources.get("partition"):
        fields["partitions"] = frozenset(split_list(partitions))
    if "|" in resources.get("feature", ""):
        if "nodeset" in resources or re.search("[,:&]", resources["feature"]):
            raise ValueError("alternative features cannot be combined with other features or a nodeset")
        fields["node_sets"] = tuple(split_list(resources["feature"]))
    if node_set := resources.get("nodeset"):
        fields["node_sets"] = _parse_node_sets(node_set)
    reservation = resources.get("advres")
    for flags in filter(None, (resources.get("flags"), resources.get("jobflags"))):
        if reservation is None and (flag := _RESERVATION_FLAG.search(flags)):
            reservation = flag[1] or ""
    if reservation is not None:
        fields["reservation"] = _PERIOD_SUFFIX.sub("", reservation)
    return fields


def _parse_node_sets(text: str) -> tuple[str, ...]:
    tokens = [*split_list(text), "", "", ""]
    policy, attribute, *features = tokens
    if policy.upper() not in ("ONEOF", "FIRSTOF", "ANYOF") or attribute.upper() != "FEATURE" or not features[0]:
        raise ValueError(f"nodeset {text!r} is not supported: write ONEOF:FEATURE:NAME:NAME...")
    return tuple(filter(None, features))
