"""Resource requests and allocations."""

from collections.abc import Iterable
from enum import StrEnum
from math import ceil
from typing import Final, NamedTuple

from schedd.model.stored_names import store_as

CORES: Final = "cores"
MEMORY: Final = "memory"
GPUS: Final = "gpus"
SWAP: Final = "swap"
DISK: Final = "disk"
REQUESTED_WALLTIME: Final = "requested_walltime"
"""A limit measure: the full requested walltime of a job, or 0 if it has none."""
SIZE_RESOURCES: Final = frozenset({MEMORY, SWAP, DISK})

type Amounts = tuple[tuple[str, int], ...]
"""Positive amounts by resource name, sorted by name. Names not defined above are site-defined resources."""


def make_amounts(**amounts: int) -> Amounts:
    return tuple(sorted(item for item in amounts.items() if item[1] > 0))


def get_amount(amounts: Amounts, resource: str) -> int:
    for name, amount in amounts:
        if name == resource:
            return amount
    return 0


@store_as("count amounts features host loose")
class Chunk(NamedTuple):
    """`count` identical tasks. Each is placed on one host, and may span that host's nodes."""

    count: int  # type: ignore[assignment]
    amounts: Amounts
    features: frozenset[str] = frozenset()
    host: str | None = None
    loose: bool = False
    """Exempt from the arrangement, as `procs` is beside `nodes`."""


class Arrangement(StrEnum):
    FREE = "free"
    PACK = "pack"
    """Every task on one host."""
    SCATTER = "scatter"
    """One task per host."""
    VSCATTER = "vscatter"
    """One task per node."""
    NODES = "nodes"
    """TORQUE's `nodes=`: one task per host, unless `placement.pack_nodes` is set."""


class Sharing(StrEnum):
    SHARED = "shared"
    SAME_USER = "same_user"
    WHOLE_NODE = "whole_node"
    WHOLE_HOST = "whole_host"


@store_as(
    "chunks arrangement sharing group_by node_sets hosts partitions reservation job_wide excluded_hosts split_by_parser"
)
class ResourceRequest(NamedTuple):
    chunks: tuple[Chunk, ...]
    arrangement: Arrangement = Arrangement.FREE
    sharing: Sharing = Sharing.SHARED
    group_by: str | None = None
    """All nodes share one feature `NAME=value` of this name."""
    node_sets: tuple[str, ...] = ()
    """All nodes share one of these features."""
    hosts: frozenset[str] = frozenset()
    """If any, only these hosts may be used."""
    partitions: frozenset[str] = frozenset()
    reservation: str | None = None
    """The job runs only in the reservation with this name, or in any reservation if the name is empty."""
    job_wide: tuple[tuple[str, int | float], ...] = ()
    """Amounts that belong to no node, such as licences. Only limits count them."""
    excluded_hosts: frozenset[str] = frozenset()
    """Host or node names that the job may not use. A name that matches no node is ignored."""
    split_by_parser: bool = False
    """The chunks differ only because the parser split off a task: for GPUs, licences or a `tpn` remainder."""

    def get_total(self, resource: str) -> int:
        chunk_total = 0
        for chunk in self.chunks:
            chunk_total += chunk.count * get_amount(chunk.amounts, resource)
        if chunk_total or not self.job_wide:
            return chunk_total
        return ceil(dict(self.job_wide).get(resource, 0))

    def get_limit_amount(self, resource: str) -> float:
        """Return the amount of `resource` that limits count. Unlike `get_total`, it is not rounded up."""
        return dict(self.job_wide).get(resource) or self.get_total(resource)

    @property
    def task_count(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    @property
    def is_multi_part(self) -> bool:
        """Whether the user requested heterogeneous chunks, not counting named hosts and `procs`."""
        shapes = {(chunk.amounts, chunk.features) for chunk in self.chunks if chunk.host is None and not chunk.loose}
        return len(shapes) > 1 and not self.split_by_parser

    @property
    def is_packable(self) -> bool:
        """Whether the request has a single part, so that `placement.pack_nodes` applies."""
        return len(self.chunks) == 1 or (
            self.split_by_parser and not any(chunk.host or chunk.loose for chunk in self.chunks)
        )


@store_as("node amounts count continues")
class TaskAllocation(NamedTuple):
    """`count` tasks of `amounts` each on one node."""

    node: str
    amounts: Amounts
    count: int = 1  # type: ignore[assignment]
    continues_task: bool = False
    """This entry is the remainder of the previous entry's task, on another node of the same host."""


type Allocation = tuple[TaskAllocation, ...]
"""A task list, in the order of the request's chunks. A node appears once for each chunk that it serves."""


def sum_by_node(allocation: Iterable[TaskAllocation], resource: str = CORES) -> dict[str, int]:
    """Return the amount of `resource` on each node of `allocation`, in order of first appearance."""
    totals: dict[str, int] = {}
    for node, amounts, count, _ in allocation:
        totals[node] = totals.get(node, 0) + count * get_amount(amounts, resource)
    return totals
