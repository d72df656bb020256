"""Regular expressions in commands. They match whole names, so `n1` does not match `n10`."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from schedd.control.errors import NotFoundError, RequestError
from schedd.model.nodes import Node
from schedd.model.snapshot import Snapshot

Pattern = Annotated[str, Field(min_length=1, max_length=100_000)]

_SEPARATOR = re.compile(r"[,\s]+(?![^{]*})")


def compile_full_match(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile(pattern, re.IGNORECASE).fullmatch
    except (re.error, OverflowError, RecursionError) as error:
        raise RequestError(f"'{pattern[:80]}' is not a regular expression: {error}") from None


def find_matching_nodes(snapshot: Snapshot, patterns: str) -> list[Node]:
    """Return the nodes that match `patterns`, a list of names and patterns. Each must match, to expose typos."""
    cluster = snapshot.cluster
    selected_indexes: set[int] = set()
    for pattern in filter(None, _SEPARATOR.split(patterns)):
        if pattern in cluster.hosts:
            indexes = cluster.hosts[pattern]
        elif pattern in cluster.node_indexes:
            indexes = [cluster.node_indexes[pattern]]
        else:
            matches = compile_full_match(".*" if pattern == "ALL" else pattern)
            nodes = enumerate(cluster.nodes)
            indexes = [index for index, node in nodes if matches(node.name) or matches(node.host or node.name)]
        if not indexes:
            raise NotFoundError(f"no node's whole name matches '{pattern[:80]}'")
        selected_indexes.update(indexes)
    if not selected_indexes:
        raise RequestError(f"no node is named in '{patterns[:80]}'")
    return [snapshot.nodes[index] for index in sorted(selected_indexes)]
