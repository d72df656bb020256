"""Conversion of OpenPBS's vnodes to `Node` values."""

import sys
from collections.abc import Mapping, Set

from protocol import StatusObject
from protocol.replies import StatusReply
from schedd.model.nodes import Node, NodeState
from schedd.model.requests import CORES, MEMORY, SWAP, Sharing
from schedd.pbs import values
from schedd.pbs.node_defaults import DefaultSizes, compute_default_sizes
from schedd.pbs.openpbs.select import ResourceDefinitions

type ReservedAmounts = Mapping[str, Mapping[str, int]]
"""By vnode, the amounts that running reservations add to its `resources_assigned`."""

_AVAILABLE, _ASSIGNED = "resources_available.", "resources_assigned."
_SIZE_KEYS = (f"{_AVAILABLE}mem", f"{_AVAILABLE}vmem")
_STATES = {
    **dict.fromkeys(("free", "job-busy", "job-sharing", "resv-exclusive"), NodeState.UP),
    **dict.fromkeys(("busy", "job-exclusive", "provisioning", "wait-provisioning"), NodeState.BUSY),
    **dict.fromkeys(("offline", "offline_by_mom", "maintenance"), NodeState.OFFLINE),
    **dict.fromkeys(("down", "state-unknown", "stale", "unresolvable", "sleep", "initializing"), NodeState.DOWN),
}
_SHARING = {
    "force_excl": Sharing.WHOLE_NODE,
    "default_excl": Sharing.WHOLE_NODE,
    "force_exclhost": Sharing.WHOLE_HOST,
    "default_exclhost": Sharing.WHOLE_HOST,
    "ignore_excl": Sharing.SHARED,
}


def is_in_default_partition(attributes: Mapping[str, str]) -> bool:
    """An object of any other partition belongs to another scheduler."""
    return attributes.get("partition", "pbs-default") == "pbs-default"


def get_host_name(vnode: StatusObject) -> str:
    return vnode.attributes.get(f"{_AVAILABLE}host", vnode.name)


class OpenPbsNodeReader:
    def __init__(self, definitions: ResourceDefinitions) -> None:
        self._definitions = definitions
        self._nodes: dict[str, Node] = {}
        self._requested: frozenset[str] = frozenset()
        self._reserved_amounts: ReservedAmounts = {}
        self._default_sizes: DefaultSizes = {}
        self._size_texts: set[tuple[str | None, ...]] = set()

    def read_nodes(self, listing: StatusReply, requested: Set[str], reserved_amounts: ReservedAmounts) -> list[Node]:
        """Return the nodes of `listing`, reusing the unchanged ones. `requested` is the job reader's set."""
        vnodes = [vnode for vnode in listing.objects if is_in_default_partition(vnode.attributes)]
        size_texts = {tuple(map(vnode.attributes.get, _SIZE_KEYS)) for vnode in vnodes}
        if (requested, size_texts) != (self._requested, self._size_texts):
            self._requested, self._size_texts, self._nodes = frozenset(requested), size_texts, {}
            self._default_sizes = compute_default_sizes(requested, [self._parse_sizes(*texts) for texts in size_texts])
        for vnode in listing.changed:
            self._nodes.pop(vnode.name, None)
        for name in {*reserved_amounts, *self._reserved_amounts}:
            if reserved_amounts.get(name) != self._reserved_amounts.get(name):
                self._nodes.pop(name, None)
        self._reserved_amounts = reserved_amounts
        self._nodes = {vnode.name: self._nodes.get(vnode.name) or self._read_node(vnode) for vnode in vnodes}
        return list(self._nodes.values())

    def _parse_sizes(self, memory_text: str | None, swap_text: str | None) -> dict[str, int]:
        try:
            return self._parse_amounts({"mem": memory_text or "0", "vmem": swap_text or "0"}, round_up=False)
        except ValueError:
            return {}

    def _parse_amounts(self, texts: Mapping[str, str], round_up: bool) -> dict[str, int]:
        # `@name` refers to the pool of another vnode, where it is counted. A negative amount counts as 0.
        return {
            resource.model_name: 0 if text.startswith(("@", "-")) else resource.parse_amount(text, round_up)
            for name, text in texts.items()
            if (resource := self._definitions.by_name.get(name)) and resource.is_consumable
        }

    def _read_node(self, vnode: StatusObject) -> Node:
        attributes, host = vnode.attributes, get_host_name(vnode)
        available, assigned = (
            {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}
            for prefix in (_AVAILABLE, _ASSIGNED)
        )
        node = Node(
            sys.intern(vnode.name),
            (),
            host="" if host == vnode.name else host,
            queue=attributes.get("queue", ""),
            sharing=_SHARING.get(attributes.get("sharing", "")),
            priority=values.parse_integer(attributes.get("Priority")),
            note=values.replace_surrogates(attributes.get("comment", "")),
        )
        try:
            capacity = self._parse_amounts(available, round_up=False)
            used = self._parse_amounts(assigned, round_up=True)
            features = self._read_features(available)
            state = values.parse_node_state(attributes.get("state", ""), _STATES)
        except ValueError as error:
            return node._replace(state=NodeState.DOWN, error_message=values.replace_surrogates(str(error)))
        for resource in (MEMORY, SWAP):
            if resource in self._default_sizes and capacity.get(CORES):
                capacity.setdefault(resource, self._default_sizes[resource][state is NodeState.DOWN])
        for resource, amount in self._reserved_amounts.get(vnode.name, {}).items():
            used[resource] = used.get(resource, 0) - amount
        return node._replace(
            capacity=values.sort_amounts(capacity), features=features, state=state, used=values.sort_amounts(used)
        )

    def _read_features(self, available: Mapping[str, str]) -> frozenset[str]:
        """Return the resources in `available` that are not consumable, as `name=value` features."""
        features: set[str] = set()
        for name, text in available.items():
            resource = self._definitions.by_name.get(name)
            if not resource or resource.is_consumable or (name in ("host", "vnode") and name not in self._requested):
                continue
            if resource.kind != "boolean":
                items = text.split(",") if resource.kind == "list" else [text]
                features.update(f"{name}={values.replace_surrogates(item.strip())}" for item in items)
            elif values.is_true(text):
                # The bare name lets a site's policy treat it like a TORQUE property.
                features.update((name, f"{name}=True"))
        features.update(name for name in self._requested if "=" in name and self._has_feature(available, name))
        return frozenset(features)

    def _has_feature(self, available: Mapping[str, str], feature: str) -> bool:
        """`name=False` matches unless the boolean is true. `name=N` matches if `available` has at least N."""
        name, _, value = feature.partition("=")
        resource = self._definitions.by_name[name]
        if resource.kind == "boolean":
            return not values.is_true(available.get(name))
        try:
            parse_value = resource.parse_amount if resource.kind == "size" else float
            return parse_value(available.get(name, "0")) >= parse_value(value)
        except ValueError:
            return False
