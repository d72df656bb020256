"""The node map, and the page of a node."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from schedd.control.queries.nodes import build_node_rows, get_node_index
from schedd.control.queries.visibility import find_visible_reservations
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Json, Name, Parameters, QueryContext, Role
from schedd.control.web.pages.layout import Page, PageNumber, Pagination, SearchText, register_page
from schedd.control.web.pages.queue import build_table_row
from schedd.model.reservations import Reservation

PAGE_SIZE = 2500
_MAX_FILL_LEVEL = 8
_MAX_RESERVED_JOB_COUNT = 20
CONDITION_COLORS = {"up": "", "reserved": "reserved", "avoided": "color-6", "offline": "blocked", "down": "error"}
"""The CSS class of a node's unallocated cores."""


class NodeCell(NamedTuple):
    node_index: int
    name: str
    condition: str
    cores: int
    used_cores: int
    features: list[str]
    gpus: int
    used_gpus: int

    @property
    def color(self) -> str:
        return CONDITION_COLORS[self.condition]

    @property
    def fill_level(self) -> int:
        """0 only for an idle node, and `_MAX_FILL_LEVEL` only for a full node that is in service."""
        if self.used_cores >= self.cores > 0 and self.condition in ("up", "reserved"):
            return _MAX_FILL_LEVEL
        level = round(_MAX_FILL_LEVEL * self.used_cores / (self.cores or 1))
        return min(max(level, 1), _MAX_FILL_LEVEL - 1) if self.used_cores else 0


def build_node_cells(cache: QueryCache) -> list[NodeCell]:
    reserved_names = {
        name
        for reservation in cache.plan.reservations
        if any(start_time <= cache.plan.now < end_time for start_time, end_time in reservation.intervals)
        for name, _ in reservation.nodes
    }

    def get_condition(row: Json) -> str:
        condition = "avoided" if row["avoided"] else "reserved" if row["name"] in reserved_names else "up"
        return {"Down": "down", "Drained": "offline"}.get(row["state"], condition)

    get_resources = itemgetter("cores", "used_cores", "features", "gpus", "used_gpus")
    rows = cache.get_or_compute(build_node_rows)
    return [NodeCell(index, row["name"], get_condition(row), *get_resources(row)) for index, row in enumerate(rows)]


def search_node_cells(cache: QueryCache, search_text: str) -> list[NodeCell]:
    """Return the nodes that match each word of `search_text`: a part of the name, a feature, a condition or `gpus`."""
    cells = cache.get_or_compute(build_node_cells)
    for word in set(search_text.lower().split()):
        cells = [
            cell
            for cell in cells
            if word in cell.name.lower()
            or word in (cell.condition, "gpus" if cell.gpus else "", *map(str.lower, cell.features))
        ]
    return cells


def count_conditions(cells: list[NodeCell]) -> list[tuple[str, str, int]]:
    """Return the name, color and node count of each condition of `cells` other than `up`."""
    counts = Counter(cell.condition for cell in cells)
    return [(name, color, counts[name]) for name, color in CONDITION_COLORS.items() if color and counts[name]]


def list_next_occurrences(reservations: Iterable[Reservation], now: int) -> list[tuple[int, int, str, int, str]]:
    """Return the start, end, name, node count and origin of each reservation's current or next occurrence, sorted."""
    return sorted(
        (*interval, reservation.name, len(reservation.nodes), reservation.origin)
        for reservation in reservations
        if (interval := next(((start, end) for start, end in reservation.intervals if end > now), None))
    )


class NodeMapParameters(Parameters):
    q: SearchText = ""
    page: PageNumber = 1


@register_page("/nodes")
def build_node_map_page(context: QueryContext, parameters: NodeMapParameters) -> Page:
    cells = search_node_cells(context.cache, parameters.q)
    pagination = Pagination.from_total(len(cells), parameters.page, PAGE_SIZE)
    values = {"cells": cells[pagination.rows], "conditions": count_conditions(cells)}
    return Page("nodes.html", values | {"pagination": pagination, "parameters": parameters})


class NodePageParameters(Parameters):
    name: Name


@register_page("/nodes/{name:path}")
def build_node_page(context: QueryContext, parameters: NodePageParameters) -> Page:
    cache, snapshot = context.cache, context.cache.snapshot
    index = get_node_index(cache, parameters.name)
    node, cell = snapshot.nodes[index], cache.get_or_compute(build_node_cells)[index]
    active_jobs = [snapshot.allocations.items[row] for row in snapshot.get_allocation_rows(index)]
    reserved_jobs = [
        job_reservation.job
        for job_reservation in sorted(context.plan.job_reservations, key=lambda reservation: reservation.start_time)
        if any(task.node == node.name for task in job_reservation.allocation)
    ]
    show_details = context.caller.role >= Role.VIEWER
    backoff = context.state.node_backoffs[node.name] if cell.condition == "avoided" else None
    notes = filter(None, (node.error_message, node.note, backoff and backoff.message))
    reservations = (
        reservation for reservation in find_visible_reservations(context) if node.name in dict(reservation.nodes)
    )
    values = {
        "cell": cell,
        "node": cache.get_or_compute(build_node_rows)[index],
        "rows": [build_table_row(job, context) for job in active_jobs + reserved_jobs[:_MAX_RESERVED_JOB_COUNT]],
        "notes": list(notes) if show_details else [],
        "reservations": list_next_occurrences(reservations, context.now),
        "backoff_end_time": backoff and backoff.end_time,
        "show_details": show_details,
        "now": context.now,
    }
    return Page("node.html", values)
