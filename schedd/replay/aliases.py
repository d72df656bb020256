"""Aliases for site-specific names that preserve the names' equality, sort order and wildcard matches."""

import re
from collections import defaultdict

from schedd.config.credentials import DEFAULT
from schedd.model.cluster import Cluster
from schedd.model.requests import CORES, GPUS, REQUESTED_WALLTIME, SIZE_RESOURCES, Amounts
from schedd.model.state import TOTAL
from schedd.policy.context import PlanInputs
from schedd.policy.reservations import choose_nodes

SERVER_ALIAS = "head"

_JOB_NUMBER = re.compile(r"\d+(\[\d*\]|-\d+)?", re.ASCII)
_DEPENDENCY_TYPE = re.compile(r"(after|before)(start|ok|notok|any)?(array)?|on|runone|sync(with|count)")
_MEASURES = {CORES, GPUS, *SIZE_RESOURCES, REQUESTED_WALLTIME, "jobs", "nodes"}


class AliasTable:
    """Used in two passes, so that aliases sort like the names: replace all names, call `assign_aliases`, repeat."""

    def __init__(self, inputs: PlanInputs) -> None:
        self._cluster: Cluster = inputs.snapshot.cluster
        self._config = inputs.config
        self._features = frozenset().union(
            *(node.features for node in self._cluster.nodes),
            *(settings.features or () for settings in inputs.config.nodes.values()),
        )
        self._aliases: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._prefixes: defaultdict[str, set[str]] = defaultdict(set)
        self._servers: dict[str, str] = {}
        for job_id in inputs.snapshot.jobs:
            self._servers.setdefault(job_id.partition(".")[2], f"{SERVER_ALIAS}{len(self._servers) or ''}")

    def assign_aliases(self) -> None:
        for category, names in self._aliases.items():
            width = len(str(len(names)))
            for number, name in enumerate(sorted(names), 1):
                names[name] = f"{self._get_alias_prefix(category, name)}{number:0{width}}"

    def _get_alias_prefix(self, category: str, name: str) -> str:
        """Return the alias prefix of `name`, which encodes every wildcard prefix that `name` matches."""
        prefixes = enumerate(sorted(self._prefixes[category]), 1)
        return category + "".join(f"{number}x" for number, prefix in prefixes if name.startswith(prefix))

    def replace_name(self, category: str, name: str) -> str:
        return name if name in ("", DEFAULT) else self._aliases[category].setdefault(name, name)

    def replace_wildcard(self, category: str, pattern: str) -> str:
        if pattern == "*":
            return pattern
        if not pattern.endswith("*"):
            return self.replace_name(category, pattern)
        self._prefixes[category].add(pattern[:-1])
        return self._get_alias_prefix(category, pattern[:-1]) + "*"

    def replace_node(self, name: str) -> str:
        """Return the alias of `name`, spelled exactly as the server reports it."""
        return self.replace_name("node", name)

    def replace_host(self, name: str) -> str:
        """Return the alias of the host `name`, which may include or omit the domain."""
        cluster = self._cluster
        if name not in cluster.hosts and name not in cluster.node_indexes and (nodes := cluster.find_nodes(name)):
            name = cluster.nodes[nodes[0]].host or cluster.node_names[nodes[0]]
        return self.replace_node(name)

    def replace_host_pattern(self, pattern: str) -> str:
        matching_nodes = choose_nodes(self._cluster, self._config, hosts=[pattern])
        return "|".join(self.replace_node(name) for name, _ in matching_nodes) or "none"

    def replace_feature(self, feature: str) -> str:
        if feature not in self._features and self._cluster.find_nodes(feature):
            return self.replace_host(feature)
        name, separator, value = feature.partition("=")
        value = value if value in ("True", "False") else self.replace_name("value", value)
        return self.replace_feature_name(name) + separator + value

    def replace_feature_name(self, name: str) -> str:
        return self.replace_name("property", name)

    def replace_resource(self, name: str) -> str:
        return name if name in _MEASURES else self.replace_name("resource", name)

    def replace_amounts(self, amounts: Amounts) -> Amounts:
        return tuple(sorted((self.replace_resource(name), amount) for name, amount in amounts))

    def replace_reservation(self, name: str) -> str:
        """Return the alias of `name`, replacing each dotted component so that `repair` still matches `repair.0`."""
        base_name, *suffixes = name.split(".")
        parts = (self.replace_name("" if part.isdecimal() else "part", part) for part in suffixes)
        return ".".join([self.replace_name("reservation", base_name), *parts])

    def replace_job_id(self, job_id: str) -> str:
        """Return the alias of `job_id`. The job number is kept so that a bug report can refer to it."""
        number, _, server = job_id.partition(".")
        if not _JOB_NUMBER.fullmatch(number):
            number = self.replace_name("job", number)
        return job_id and f"{number}.{self._servers.get(server, SERVER_ALIAS)}"

    def replace_dependency(self, dependency: str) -> str:
        clauses = []
        for dependency_type, *job_ids in (clause.split(":") for clause in dependency.split(",")):
            if not _DEPENDENCY_TYPE.fullmatch(dependency_type):
                dependency_type = self.replace_name("text", dependency_type)
            clauses.append(":".join([dependency_type, *map(self.replace_job_id, job_ids)]))
        return ",".join(clauses)

    def replace_violation_key(self, key: str) -> str:
        job_id, _, measure = key.rpartition(" ")
        return f"{self.replace_job_id(job_id)} {measure if measure == 'walltime' else self.replace_resource(measure)}"

    def replace_usage_key(self, key: str) -> str:
        category, _, name = key.partition(":")
        return key if key == TOTAL else f"{category}:{self.replace_name(category, name)}"
