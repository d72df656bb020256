"""The value of `nodes=`: parts joined by `+`, each a count or a host name followed by options and properties."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from schedd.pbs.values import MAX_COUNT, parse_count

_GPU_MODES = frozenset(
    {"default", "exclusive", "exclusive_process", "exclusive_thread", "prohibited", "reseterr", "shared"}
)


class NodeNames(NamedTuple):
    """The cluster's host names and properties, which have the same syntax in `nodes=`."""

    hosts: frozenset[str] = frozenset()
    properties: frozenset[str] = frozenset()

    @classmethod
    def from_names(cls, hosts: Iterable[str], properties: Iterable[str]) -> NodeNames:
        hosts = frozenset(hosts)
        return cls(hosts, frozenset(properties) - hosts)


class NodeSpecPart(NamedTuple):
    count: int = 1  # type: ignore[assignment]
    cores: int = 1
    gpus: int = 0
    features: frozenset[str] = frozenset()
    host: str | None = None


class NodeSpec(NamedTuple):
    parts: tuple[NodeSpecPart, ...]
    exclusive: bool = False

    @property
    def is_multi_part(self) -> bool:
        """Whether the parts that name no host differ in more than their count."""
        return len({(part.cores, part.gpus, part.features) for part in self.parts if part.host is None}) > 1


@lru_cache(maxsize=1024)
def parse_node_spec(text: str, names: NodeNames) -> NodeSpec:
    """Parse `text`, merging the parts that name the same host. A `#` suffix applies to every part."""
    body, *suffixes = text.strip().split("#")
    suffix_items = [item for suffix in suffixes for item in suffix.split(":")]
    common_items = [item for item in suffix_items if item not in ("excl", "shared")]
    parts: list[NodeSpecPart] = []
    index_by_host: dict[str, int] = {}
    for term in body.split("+"):
        part = _parse_part([*term.split(":"), *common_items], names)
        if part.host is None:
            parts.append(part)
        elif (index := index_by_host.get(part.host)) is not None:
            parts[index] = _merge_parts(parts[index], part)
        else:
            index_by_host[part.host] = len(parts)
            parts.append(_merge_parts(NodeSpecPart(0, 0, host=part.host), part))
    return NodeSpec(tuple(parts), "excl" in suffix_items)


def _merge_parts(first: NodeSpecPart, second: NodeSpecPart) -> NodeSpecPart:
    cores, gpus = first.cores + second.count * second.cores, first.gpus + second.count * second.gpus
    if max(cores, gpus) > MAX_COUNT:
        raise ValueError(f"nodes= requests more than {MAX_COUNT} cores or GPUs of {first.host}")
    return NodeSpecPart(1, cores, gpus, first.features | second.features, first.host)


def _parse_part(items: list[str], names: NodeNames) -> NodeSpecPart:
    part = NodeSpecPart()
    features = set()
    for index, item in enumerate(items):
        option, equals, value = item.partition("=")
        if not item:
            raise ValueError(f"{':'.join(items)!r} in nodes= has an empty part")
        if equals and option == "ppn":
            part = part._replace(cores=parse_count("ppn", value, minimum=1))
        elif equals and option == "gpus":
            part = part._replace(gpus=parse_count("gpus", value))
        elif equals:
            raise ValueError(f"{item!r} in nodes= is not supported: only ppn and gpus are")
        elif index == 0 and item.lstrip("-").isdigit():
            part = part._replace(count=parse_count("the number of nodes", item, minimum=1))
        elif item.lower() in _GPU_MODES and any(earlier.startswith("gpus=") for earlier in items[:index]):
            continue  # The server copies the mode from the job into the run request.
        elif item in names.hosts or (index == 0 and item not in names.properties):
            if part.host not in (None, item):
                raise ValueError(f"one part of nodes= names two hosts, {part.host} and {item}")
            part = part._replace(host=item)
        else:
            features.add(item)
    return part._replace(features=frozenset(features))
