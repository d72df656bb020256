"""The timeline: running jobs and job reservations for each node, and their sum over the cluster."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from markupsafe import Markup

from schedd.control.queries.reservations import count_reserved_cores
from schedd.control.queries.visibility import find_visible_reservations
from schedd.control.query_cache import QueryCache
from schedd.control.registry import Parameters, QueryContext
from schedd.control.web.charts import ChartSeries, TimeAxis, render_time_chart
from schedd.control.web.pages.layout import Page, PageNumber, Pagination, SearchText, register_page
from schedd.control.web.pages.nodes import NodeCell, list_next_occurrences, search_node_cells
from schedd.model.cluster import CORES_INDEX
from schedd.model.columnar.job_columns import AllocationColumn
from schedd.model.columnar.table import Floats, Ints
from schedd.model.jobs import Job
from schedd.model.requests import CORES, sum_by_node
from schedd.model.units import UNLIMITED_WALLTIME

MIN_ROW_COUNT, MAX_ROW_COUNT = 8, 64
CORES_PER_PAGE = 2048
"""Each core can run a separate job, so the size of a page grows with its core count."""
ROW_HEIGHT = 26
ROW_GAP = 4
SPAN_SECONDS = {"3m": 180, "15m": 900, "1h": 3600, "4h": 14400, "12h": 43200, "1d": 86400, "3d": 259200, "7d": 604800}
_PAST_FRACTION = 0.1
"""The fraction of the span that is shown before the current time."""
_STEP_COUNT = 240
_CORES_COLUMN = AllocationColumn.AMOUNTS + CORES_INDEX


class JobInterval(NamedTuple):
    """The time for which a running job or a job reservation occupies `cores` of one node."""

    start_time: int
    end_time: int
    cores: int
    job: Job
    is_reservation: bool


class TimelineBlock(NamedTuple):
    """`x` and `width` are percentages; `y` and `height` are pixels within the node's row."""

    x: float
    width: float
    y: float
    height: float
    interval: JobInterval


def assign_core_ranges(intervals: Sequence[JobInterval], core_count: int) -> Iterator[tuple[JobInterval, int, int]]:
    """Yield each of `intervals` with the first core and the length of each core range in which it is drawn."""
    ranges = [(0, core_count, 0)]  # The first core, the length, and the time at which the range becomes free.
    for interval in intervals:
        needed_count, assigned_ranges, other_ranges = interval.cores, [], []
        # Free cores come first. A job reservation that relies on preemption takes those that become free soonest.
        for first, length, free_time in sorted(ranges, key=lambda item: (max(item[2], interval.start_time), item[0])):
            assigned_count = min(needed_count, length)
            needed_count -= assigned_count
            if assigned_count:
                assigned_ranges.append((first, assigned_count))
            if assigned_count < length:
                other_ranges.append((first + assigned_count, length - assigned_count, free_time))
        merged_ranges: list[tuple[int, int]] = []
        for first, length in sorted(assigned_ranges):
            if merged_ranges and sum(merged_ranges[-1]) == first:
                first, length = merged_ranges[-1][0], merged_ranges.pop()[1] + length
            merged_ranges.append((first, length))
        ranges = other_ranges + [(first, length, interval.end_time) for first, length in merged_ranges]
        yield from ((interval, first, length) for first, length in merged_ranges)


def _group_job_reservations_by_node(cache: QueryCache) -> dict[str, list[JobInterval]]:
    intervals_by_node = defaultdict(list)
    for job, start_time, allocation, _ in sorted(cache.plan.job_reservations, key=lambda item: item.start_time):
        for name, cores in sum_by_node(allocation).items():
            intervals_by_node[name].append(JobInterval(start_time, start_time + job.walltime, cores, job, True))
    return intervals_by_node


def _build_blocks(cache: QueryCache, cell: NodeCell, axis: TimeAxis) -> list[TimelineBlock]:
    allocations, now = cache.snapshot.allocations, cache.plan.now
    intervals = []
    for row in reversed(cache.snapshot.get_allocation_rows(cell.node_index)):
        job = allocations.items[row]
        end_time, cores = allocations.columns[[AllocationColumn.END_TIME, _CORES_COLUMN], row].tolist()
        intervals.append(JobInterval(min(job.start_time or now, now), max(end_time, now), cores, job, False))
    job_reservations = cache.get_or_compute(_group_job_reservations_by_node).get(cell.name, ())
    intervals += [interval for interval in job_reservations if interval.start_time < axis.end_time]
    core_height, blocks = ROW_HEIGHT / max(cell.cores, 1), []
    for interval, first_core, core_count in assign_core_ranges(intervals, cell.cores):
        x, y = axis.to_percent(interval.start_time), round(first_core * core_height, 2)
        width = round(max(axis.to_percent(interval.end_time) - x, 0.1), 2)
        blocks.append(TimelineBlock(x, width, y, round(core_count * core_height, 2), interval))
    return blocks


def _accumulate_cores(sample_times: Floats, event_times: Ints, cores: Ints) -> Floats:
    """Return for each of `sample_times` the sum of the `cores` whose entry in `event_times` is not later."""
    return np.bincount(np.searchsorted(sample_times, event_times), cores, len(sample_times) + 1).cumsum(dtype=float)[
        :-1
    ]


def _render_committed_chart(context: QueryContext, axis: TimeAxis) -> Markup:
    snapshot = context.cache.snapshot
    edges = np.linspace(axis.start_time, axis.end_time, _STEP_COUNT + 1)
    sample_times = (edges[:-1] + edges[1:]) / 2
    end_times, cores = snapshot.allocations.columns[[AllocationColumn.END_TIME, _CORES_COLUMN]]
    running = cores.sum() - _accumulate_cores(sample_times, end_times, cores)
    running[sample_times < context.now] = np.nan
    intervals_by_node = context.cache.get_or_compute(_group_job_reservations_by_node)
    rows = [interval[:3] for intervals in intervals_by_node.values() for interval in intervals]
    start_times, end_times, cores = np.array(rows, np.int64).reshape(-1, 3).T
    reserved = _accumulate_cores(sample_times, start_times, cores) - _accumulate_cores(sample_times, end_times, cores)
    series = [
        ChartSeries("Running jobs", running.tolist(), "busy"),
        ChartSeries("Job reservations", reserved.tolist(), "pending"),
    ]
    y_max = snapshot.cluster.totals[CORES]
    return render_time_chart("Cores committed", edges.tolist(), series, axis.time_zone, stacked=True, y_max=y_max)


def _choose_default_span(cache: QueryCache) -> str:
    """Return the shortest span in which 90% of the running jobs end and the first job reservation starts."""
    now, end_times = cache.plan.now, cache.snapshot.allocations.columns[AllocationColumn.END_TIME]
    end_times = end_times[end_times < UNLIMITED_WALLTIME]
    start_times = (start_time for _, start_time, *_ in cache.plan.job_reservations if start_time < UNLIMITED_WALLTIME)
    end_time = max(float(np.percentile(end_times, 90)) if len(end_times) else now + 86400, min(start_times, default=0))
    return next((name for name, seconds in SPAN_SECONDS.items() if now + seconds >= end_time), "7d")


class TimelineParameters(Parameters):
    q: SearchText = ""
    span: Literal["", "3m", "15m", "1h", "4h", "12h", "1d", "3d", "7d"] = ""
    page: PageNumber = 1


@register_page("/timeline")
def build_timeline_page(context: QueryContext, parameters: TimelineParameters) -> Page:
    cache, now = context.cache, context.now
    span = parameters.span or _choose_default_span(cache)
    axis = TimeAxis(now - _PAST_FRACTION * SPAN_SECONDS[span], now + SPAN_SECONDS[span], context.config.time_zone)
    cells = search_node_cells(cache, parameters.q)
    page_size = CORES_PER_PAGE * len(cells) // max(sum(cell.cores for cell in cells), 1)
    pagination = Pagination.from_total(len(cells), parameters.page, min(max(page_size, MIN_ROW_COUNT), MAX_ROW_COUNT))
    page_cells = {cell.name: cell for cell in cells[pagination.rows]}

    reservations = find_visible_reservations(context)
    reservation_blocks: dict[str, list[tuple[str, int, int, float]]] = defaultdict(list)
    for reservation in reservations:
        intervals = [
            (start, end) for start, end in reservation.intervals if start < axis.end_time and end > axis.start_time
        ]
        for name, amounts in reservation.nodes if intervals else ():
            if name in page_cells:
                fraction = count_reserved_cores(cache.snapshot.cluster, name, amounts) / max(page_cells[name].cores, 1)
                reservation_blocks[name] += [
                    (reservation.name, *interval, fraction * ROW_HEIGHT) for interval in intervals
                ]
    values = {
        "rows": [
            (cell, _build_blocks(cache, cell, axis), reservation_blocks[name]) for name, cell in page_cells.items()
        ],
        "committed_chart": _render_committed_chart(context, axis),
        "reservations": list_next_occurrences(reservations, now),
        "axis": axis,
        "now": now,
        "spans": SPAN_SECONDS,
        "selected_span": span,
        "row_height": ROW_HEIGHT,
        "row_pitch": ROW_HEIGHT + ROW_GAP,
        "pagination": pagination,
        "parameters": parameters,
    }
    return Page("timeline.html", values)
