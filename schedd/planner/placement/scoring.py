"""The node allocation policy: which nodes a job gets when more than enough are feasible."""

import numpy as np

from schedd.model.cluster import ALL_JOB_SLOTS, CORES_INDEX, JOB_SLOTS_INDEX, MEMORY_INDEX
from schedd.model.columnar.table import Floats, Ints
from schedd.model.requests import DISK, MEMORY, SWAP
from schedd.model.units import MEBIBYTE
from schedd.planner.resources.node_table import NodeTable

_RESOURCES_BY_TERM = {"memory_mb": MEMORY, "swap_mb": SWAP, "disk_mb": DISK}


class NodeScorer:
    """A `NodeRanker` that sorts by reservation affinity, then by fewest idle GPUs, then by `placement.prefer`."""

    def __init__(self, node_table: NodeTable, free: Ints, loads: Floats | None, affinity: Ints | None) -> None:
        self._node_table, self._free, self._loads, self._affinity = node_table, free, loads, affinity

    def __call__(self, nodes: Ints, task_capacities: Ints, task_count: int) -> Ints:
        table = self._node_table
        preference = table.config.placement.prefer
        if preference in ("last", "least_memory", "least_loaded"):
            nodes = nodes[::-1]
        elif preference == "contiguous":
            nodes = np.roll(nodes, -_find_shortest_run(nodes, task_capacities[nodes], task_count))
        keys = [] if (key := self._compute_sort_key(preference, nodes)) is None else [key]  # Least significant first.
        if table.gpu_index is not None:
            # GPU jobs then fill one node before they use another, and other jobs avoid nodes with idle GPUs.
            keys.append(self._free[table.gpu_index][nodes])
        if self._affinity is not None:
            keys.append(-self._affinity[nodes])
        if not keys:
            return nodes
        if len(keys) == 1 and task_count == 1 and not table.has_multi_vnode_hosts:
            # One task needs only the best node, which is cheaper to find than the whole order.
            if best := int(keys[0].argmin()):
                nodes = nodes.copy()
                nodes[0], nodes[best] = nodes[best], nodes[0]
            return nodes
        return nodes[np.lexsort(keys)]

    def _compute_sort_key(self, preference: str, nodes: Ints) -> Floats | Ints | None:
        """Return a key for each of `nodes`, lowest best; None if `preference` only sets their initial order."""
        table = self._node_table
        if preference == "tightest":
            return self._free[CORES_INDEX][nodes]
        if preference == "least_memory":
            return table.capacity[MEMORY_INDEX][nodes]
        if preference == "least_loaded":
            unloaded_cores = table.capacity[CORES_INDEX, nodes] - self._evaluate_term("load", nodes)
            return -unloaded_cores.clip(max=self._free[CORES_INDEX, nodes])
        if preference == "fastest":
            return -table.speed[nodes]
        if preference == "formula":
            products = (weights[nodes] * self._evaluate_term(term, nodes) for term, weights in table.formula.items())
            return -sum(products, np.zeros(len(nodes)))
        return None

    def _evaluate_term(self, term: str, nodes: Ints) -> Floats | Ints:
        """Return the value of `term`, a key of the `formula` setting, on each of `nodes`."""
        table, free = self._node_table, self._free
        amounts, name = free if term.startswith("free_") else table.capacity, term.removeprefix("free_")
        if name == "cores":
            return amounts[CORES_INDEX, nodes]
        if (resource := _RESOURCES_BY_TERM.get(name)) and resource in table.cluster.resource_indexes:
            return amounts[table.cluster.resource_indexes[resource], nodes] / MEBIBYTE
        if term == "jobs":
            return ALL_JOB_SLOTS - free[JOB_SLOTS_INDEX, nodes]
        if term == "percent_used":
            return 100 - 100 * free[CORES_INDEX, nodes] / table.capacity[CORES_INDEX, nodes].clip(1)
        columns = {"load": self._loads, "affinity": self._affinity, "speed": table.speed, "priority": table.priority}
        return np.zeros(len(nodes)) if (column := columns.get(term)) is None else column[nodes]


def _find_shortest_run(nodes: Ints, task_capacities: Ints, task_count: int) -> int:
    """Return the index of the first of the consecutive `nodes` that fit `task_count` tasks in the least index range."""
    totals = task_capacities.cumsum()
    last_indexes = totals.searchsorted(totals - task_capacities + task_count)
    first_indexes = np.flatnonzero(last_indexes < len(nodes))
    if not len(first_indexes):
        return 0
    return int(first_indexes[(nodes[last_indexes[first_indexes]] - nodes[first_indexes]).argmin()])
