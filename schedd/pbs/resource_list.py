"""Parsing of the argument of `qsub -l`, with the same rules as for a listed job."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from schedd.model.nodes import Node
from schedd.model.requests import ResourceRequest
from schedd.pbs import values
from schedd.pbs.openpbs import select
from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.torque.request import parse_request
from schedd.pbs.torque.resource_table import HANDLING_BY_NAME, ResourceHandling, get_names

# A comma inside a value, as in a list of hosts, is not followed by a name and `=`.
_SEPARATOR = re.compile(r",(?=\s*[\w-]+=)")


class ParsedResourceList(NamedTuple):
    request: ResourceRequest
    walltime: int
    qos: str


def parse_resource_list(text: str, nodes: Iterable[Node] = ()) -> ParsedResourceList:
    """Parse `text`, or raise ValueError. `nodes` decide whether `fast` in `nodes=fast` is a host or a property."""
    resources = {}
    for item in _SEPARATOR.split(text.strip()) if text.strip() else ():
        name, equals, value = item.strip().partition("=")
        if not (name and equals and value):
            raise ValueError(f"{item!r} is not a resource: write NAME=VALUE, as in nodes=2:ppn=4,walltime=1:00:00")
        resources[name] = value
    walltime = values.parse_walltime(resources.get("walltime"))
    if "select" in resources:
        definitions = select.ResourceDefinitions.infer_from_select(resources["select"])
        return ParsedResourceList(select.parse_request(resources, definitions), walltime, resources.get("qos", ""))
    if unknown_names := resources.keys() - HANDLING_BY_NAME.keys():
        supported = ", ".join(sorted(get_names(ResourceHandling.RESOURCE, ResourceHandling.EXTENSION) | {"select"}))
        raise ValueError(f"{min(unknown_names)!r} is not a resource that schedd places by; those are {supported}")
    nodes = list(nodes)
    names = NodeNames.from_names((node.name for node in nodes), (name for node in nodes for name in node.features))
    parsed = parse_request(resources, "", names)
    return ParsedResourceList(parsed.request, walltime, parsed.qos)
