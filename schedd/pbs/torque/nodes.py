"""Conversion of TORQUE's node list to `Node` values."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache

from protocol import StatusObject, Volatile
from protocol.replies import StatusReply
from schedd.model.nodes import Node, NodeMetrics, NodeState
from schedd.model.requests import CORES, DISK, GPUS, MEMORY, SWAP
from schedd.model.units import MAX_AMOUNT
from schedd.pbs import values
from schedd.pbs.node_defaults import DefaultSizes, compute_default_sizes
from schedd.pbs.torque.jobs import count_slots
from schedd.pbs.torque.request import PLATFORM_RESOURCES

_STATES = {
    **dict.fromkeys(("free", "job-exclusive", "job-sharing"), NodeState.UP),
    **dict.fromkeys(("busy", "reserve"), NodeState.BUSY),
    "offline": NodeState.OFFLINE,
    **dict.fromkeys(("down", "state-unknown", "mom-list-not-sent", "unknown"), NodeState.DOWN),
}
# A MOM's `totmem` is memory plus swap, which is what vmem is counted against.
_PHYSMEM, _TOTMEM, _AVAILMEM = (re.compile(rf"{key}=(\d{{1,15}})kb") for key in ("physmem", "totmem", "availmem"))
_DISK_SIZE = re.compile(r",size=\d+kb:(\d{1,15})kb")
_LOAD_AVERAGE = re.compile(r"loadave=(\d{1,9}(?:\.\d+)?)")
# A message may contain commas, so it ends at the next status key. The key order depends on the version.
_ERROR_MESSAGE = re.compile(
    r"(?:^|,)message=((?i:error).*?)(?:,(?:loadave|ncpus|physmem|gres|netload|size|state|rectime)=|$)", re.DOTALL
)
_SCRIPT_FAILURE_PREFIX = "ERROR: prolog/epilog failed"
"""Not a health check result: a single job can cause this message, and it persists until it is cleared."""
_JOB_ID_SUFFIX = re.compile(r"/[^,]*")
_GIBIBYTE = 1 << 30
_PLACEHOLDER_NODE = Node("", ())

_STABLE_STATUS_PATTERNS = (
    *(r"physmem=\d+kb", r"totmem=\d+kb", r"size=\d+(kb:\d+kb)", "message="),
    *(f"{key}=[^,]*,?" for key in PLATFORM_RESOURCES),
)
VOLATILE_NODE_ATTRIBUTES = Volatile(
    {"status": [re.compile(text.encode()) for text in _STABLE_STATUS_PATTERNS], "gpu_status": (), "mic_status": ()},
    triggers=(b"message=",),
)
"""A MOM's status differs at every poll. Only its sizes, its platform or a message make the node count as changed."""


class TorqueNodeReader:
    def __init__(self) -> None:
        self._statuses: dict[str, StatusObject] = {}
        self._sizes: dict[str, Mapping[str, int]] = {}
        self._nodes: list[Node] = []
        self._indexes: dict[str, int] = {}
        self._requested: frozenset[str] = frozenset()
        self._default_sizes: DefaultSizes = {}

    def has_same_names(self, listing: StatusReply) -> bool:
        """Return whether `listing` has the same hosts and properties as the last one that was read."""
        return not listing.rearranged and all(
            status.attributes.get("properties") == self._statuses[status.name].attributes.get("properties")
            for status in listing.changed
        )

    def read_nodes(self, listing: StatusReply, requested: Set[str]) -> list[Node]:
        """Return the nodes of `listing`, reusing the unchanged ones. `requested` is the job reader's set."""
        changed, has_new_sizes = listing.changed, listing.rearranged
        for status in changed:
            previous_sizes = self._sizes.get(status.name)
            self._statuses[status.name] = status
            self._sizes[status.name] = sizes = _parse_sizes(status.attributes.get("status", ""), previous_sizes or {})
            has_new_sizes |= sizes != previous_sizes
        if listing.rearranged:
            self._reindex_nodes(listing.objects)
        if has_new_sizes or requested != self._requested:
            default_sizes = compute_default_sizes(requested, self._sizes.values())
            if default_sizes != self._default_sizes or requested != self._requested:
                changed = listing.objects
            self._default_sizes, self._requested = default_sizes, frozenset(requested)
        for status in changed:
            node, index = self._read_node(status), self._indexes[status.name]
            if node != self._nodes[index]:
                self._nodes[index] = node
        return self._nodes.copy()

    def _reindex_nodes(self, statuses: Iterable[StatusObject]) -> None:
        previous_nodes = {node.name: node for node in self._nodes}
        self._statuses = {status.name: status for status in statuses}
        self._sizes = {name: self._sizes[name] for name in self._statuses}
        self._indexes = {name: index for index, name in enumerate(self._statuses)}
        self._nodes = [previous_nodes.get(name, _PLACEHOLDER_NODE) for name in self._statuses]

    def read_metrics(self, listing: StatusReply) -> dict[str, NodeMetrics]:
        return {
            status.name: _parse_metrics(mom_status, self._sizes[status.name])
            for status in listing.objects
            if (mom_status := status.attributes.get("status"))
        }

    def _read_node(self, status: StatusObject) -> Node:
        name, attributes = sys.intern(status.name), status.attributes
        mom_status = attributes.get("status", "")
        features = parse_properties(attributes.get("properties", ""))
        for key in PLATFORM_RESOURCES:
            if key in self._requested and (match := re.search(rf"\b{key}=[^,]+", mom_status)):
                features |= {values.replace_surrogates(match[0])}
        note = values.replace_surrogates(attributes.get("note", ""))
        capacity = dict(self._sizes[name])
        try:
            capacity[CORES] = values.parse_count("np", attributes.get("np", "1"))
            capacity[GPUS] = values.parse_count("gpus", attributes.get("gpus", "0"))
            used_slot_count = _count_used_slots(attributes.get("jobs", ""))
            power_state, is_full = attributes.get("power_state", "Running"), used_slot_count >= capacity[CORES]
            state = _parse_state(attributes.get("state", ""), attributes.get("ntype"), power_state, is_full)
        except ValueError as error:
            amounts = values.sort_amounts(capacity)
            return Node(name, amounts, features, state=NodeState.DOWN, note=note, error_message=str(error))
        if error_message := _parse_health_error(mom_status):
            state = NodeState.DOWN
        for resource, (size_in_service, size_when_down) in self._default_sizes.items():
            capacity.setdefault(resource, size_when_down if state is NodeState.DOWN else size_in_service)
        amounts, used = values.sort_amounts(capacity), ((CORES, used_slot_count),) if used_slot_count else ()
        return Node(name, amounts, features, state=state, used=used, note=note, error_message=error_message)


@lru_cache(maxsize=1024)
def parse_properties(text: str) -> frozenset[str]:
    return frozenset(values.replace_surrogates(text).replace(",", " ").split())


@lru_cache(maxsize=256)
def _parse_state(text: str, node_type: str | None, power_state: str, is_full: bool) -> NodeState:
    state = values.parse_node_state(text, _STATES)
    if node_type == "time-shared":
        raise ValueError("time-shared nodes are not supported; set its ntype to cluster")
    if power_state != "Running":
        return NodeState.DOWN
    return NodeState.BUSY if state is NodeState.UP and "job-exclusive" in text and not is_full else state


def _parse_health_error(mom_status: str) -> str:
    """Return the health check error in `mom_status` as a node's `error_message`, or an empty string."""
    match = _ERROR_MESSAGE.search(mom_status) if "message=" in mom_status else None
    if match is None or match[1].startswith(_SCRIPT_FAILURE_PREFIX):
        return ""
    return f"its health check reports {values.replace_surrogates(match[1].strip())}"


def _count_used_slots(jobs_text: str) -> int:
    """Count the slots in `jobs_text`, where commas separate both jobs and ranges: `1/1.head,0,2-3/4.head`."""
    return _count_slot_list(_JOB_ID_SUFFIX.sub("", jobs_text)) if jobs_text else 0


@lru_cache(maxsize=1024)
def _count_slot_list(text: str) -> int:
    return sum(count_slots(term.strip()) for term in text.split(","))


def _parse_kilobytes(match: re.Match[str]) -> int:
    return min(int(match[1]) << 10, MAX_AMOUNT)


def _parse_sizes(mom_status: str, previous_sizes: Mapping[str, int]) -> Mapping[str, int]:
    """Return `previous_sizes` updated with the sizes that `mom_status` reports."""
    sizes = dict(previous_sizes)
    for resource, pattern in ((MEMORY, _PHYSMEM), (SWAP, _TOTMEM), (DISK, _DISK_SIZE)):
        if (match := pattern.search(f",{mom_status}")) and (size := _parse_kilobytes(match)):
            # The total of a pooled file system fluctuates, and each new capacity causes a rebuild of the snapshot.
            sizes[resource] = size - size % _GIBIBYTE if resource == DISK and size > _GIBIBYTE else size
    return sizes


def _parse_metrics(mom_status: str, sizes: Mapping[str, int]) -> NodeMetrics:
    load = float(match[1]) if (match := _LOAD_AVERAGE.search(mom_status)) else 0.0
    if not (match := _AVAILMEM.search(mom_status)):
        return NodeMetrics(load)
    # `availmem` includes free swap. Like Maui, assume that all swap is free.
    available_bytes = _parse_kilobytes(match)
    swap_bytes = max(sizes.get(SWAP, 0) - sizes.get(MEMORY, math.inf), 0)
    return NodeMetrics(load, max(available_bytes - int(swap_bytes), 0), available_bytes)
