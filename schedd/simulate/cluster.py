"""The nodes of a simulation, and the resource request of each logged job on them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from schedd.model.nodes import Node
from schedd.model.requests import CORES, Chunk, ResourceRequest, get_amount, make_amounts
from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.values import parse_count
from schedd.simulate.log_files import read_lines
from schedd.simulate.records import MAX_CORE_COUNT, JobLog, JobRecord, SimulationInputError

MAX_NODE_COUNT = 100_000
_HOST = re.compile(r"(\w[\w.-]*)(?:\[(\d{1,9})-(\d{1,9})\]([\w.-]*))?(?::ts)?", re.ASCII)


class SimulatedCluster:
    def __init__(self, nodes: list[Node], is_pool: bool = False) -> None:
        self.nodes, self.is_pool = nodes, is_pool
        self._node_counts_by_size = Counter(get_amount(node.capacity, CORES) for node in nodes)
        self.core_count = sum(size * count for size, count in self._node_counts_by_size.items())
        if self.core_count > MAX_CORE_COUNT:
            raise SimulationInputError(f"the processor count exceeds the limit of {MAX_CORE_COUNT:,}")
        self.names = NodeNames.from_names(
            (node.name for node in nodes), (feature for node in nodes for feature in node.features)
        )
        self._resource_names = {name for node in nodes for name, _ in node.capacity}
        self._get_core_request = cache(self._build_core_request)
        self._get_restricted_request = cache(self._restrict_request)

    @classmethod
    def create_pool(cls, core_count: int) -> SimulatedCluster:
        return cls([Node("pool", make_amounts(cores=core_count))], is_pool=True)

    @classmethod
    def create_uniform(cls, core_count: int, cores_per_node: int) -> SimulatedCluster:
        """Return a cluster of `core_count` cores in nodes of `cores_per_node`. The last node has the remainder."""
        core_offsets = range(0, core_count, cores_per_node)
        if len(core_offsets) > MAX_NODE_COUNT:
            raise SimulationInputError(f"the node count {len(core_offsets):,} exceeds the limit of {MAX_NODE_COUNT:,}")
        sizes = (min(cores_per_node, core_count - offset) for offset in core_offsets)
        return cls([Node(f"node{number}", make_amounts(cores=size)) for number, size in enumerate(sizes, 1)])

    @classmethod
    def from_file(cls, path: Path) -> SimulatedCluster:
        """Read the pbs_server `nodes` file at `path`. Each line has a host name, `np=`, `gpus=` and properties."""
        nodes: dict[str, Node] = {}
        for line, location in read_lines(path):
            try:
                for node in _parse_node_line(line.partition("#")[0]):
                    if nodes.setdefault(node.name, node) is not node:
                        raise ValueError(f"the node {node.name} is listed twice")
                    if len(nodes) > MAX_NODE_COUNT:
                        raise ValueError(f"the file exceeds the limit of {MAX_NODE_COUNT:,} nodes")
            except ValueError as error:
                raise SimulationInputError(f"{location}: {error}") from None
        if not nodes:
            raise SimulationInputError(f"{path} lists no nodes")
        return cls(list(nodes.values()))

    def __str__(self) -> str:
        if self.is_pool:
            return f"one pool of {self.core_count:,} processors"
        return f"{len(self.nodes):,} node{'s' * (len(self.nodes) > 1)} with {self.core_count:,} processors"

    def skip_oversized_jobs(self, log: JobLog) -> None:
        for record in log.records:
            if record.core_count > self.core_count:
                log.skip_record("wider than the machine", f"job {record.job_id}")
        log.records = [record for record in log.records if record.core_count <= self.core_count]

    def build_request(self, record: JobRecord) -> ResourceRequest:
        if self.is_pool or record.request is None:
            return self._get_core_request(record.core_count)
        return self._get_restricted_request(record.request)

    def _build_core_request(self, core_count: int) -> ResourceRequest:
        """Request whole nodes of the most common size plus the remainder, or single cores if that can never fit."""
        node_counts = self._node_counts_by_size
        chunk_size = max(node_counts, key=lambda size: (node_counts[size], size))
        chunk_count, remainder = divmod(core_count, chunk_size)
        slack = sum(size // chunk_size * count for size, count in node_counts.items()) - chunk_count
        if slack < 0 or (slack == 0 and remainder > max(size % chunk_size for size in node_counts)):
            return ResourceRequest((Chunk(core_count, make_amounts(cores=1)),))
        chunks = (
            Chunk(chunk_count, make_amounts(cores=chunk_size)),
            Chunk(1, make_amounts(cores=remainder), loose=bool(chunk_count)),
        )
        return ResourceRequest(tuple(chunk for chunk in chunks if chunk.count and chunk.amounts))

    def _restrict_request(self, request: ResourceRequest) -> ResourceRequest:
        """Return `request` without the resources, hosts, features and other constraints that the cluster lacks."""
        hosts, properties = self.names
        chunks = (
            chunk._replace(
                amounts=tuple(item for item in chunk.amounts if item[0] in self._resource_names),
                features=chunk.features & (properties | hosts),
                host=chunk.host if chunk.host in hosts else None,
            )
            for chunk in request.chunks
        )
        return request._replace(
            chunks=tuple(chunk for chunk in chunks if chunk.amounts),
            group_by=None,
            node_sets=tuple(name for name in request.node_sets if name in properties),
            hosts=request.hosts & hosts,
            partitions=frozenset(),
            reservation=None,
        )


def _parse_node_line(line: str) -> Iterator[Node]:
    if not (words := re.sub(r"\s*=\s*", "=", line).split()):
        return
    if (host := _HOST.fullmatch(words[0])) is None:
        raise ValueError(f"{words[0][:60]!r} is not a host name: write lines such as `node1 np=16 gpus=2 fast`")
    attributes = dict(word.split("=", 1) for word in words[1:] if "=" in word)
    capacity = make_amounts(
        cores=parse_count("np", attributes.get("np", "1"), minimum=1),
        gpus=parse_count("gpus", attributes.get("gpus", "0")),
    )
    features = frozenset(word for word in words[1:] if "=" not in word)
    name, first, last, suffix = host.groups()
    if first is None:
        yield Node(name, capacity, features)
        return
    if int(last) < int(first):
        raise ValueError(f"the range in {words[0]} is descending")
    for number in range(int(first), int(last) + 1):
        yield Node(f"{name}{number:0{len(first)}}{suffix}", capacity, features)
