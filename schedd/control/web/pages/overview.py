"""The overview page."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from schedd.control.history import UtilizationSample
from schedd.control.history.utilization import measure_utilization
from schedd.control.history.waits import count_jobs_by_reason
from schedd.control.queries.statistics import PERIOD_SECONDS, list_period_samples
from schedd.control.registry import Parameters, QueryContext
from schedd.control.web.charts import ChartSeries, render_time_chart
from schedd.control.web.pages.labels import IDLE_CAUSE_STYLES, get_reason_color
from schedd.control.web.pages.layout import Page, register_page
from schedd.control.web.pages.nodes import PAGE_SIZE, build_node_cells, count_conditions
from schedd.formatting.reasons import REASON_LABELS


class OverviewParameters(Parameters):
    period: Literal["", "hour", "day", "week"] = ""


def _insert_gaps(samples: Sequence[UtilizationSample], now: int) -> tuple[list[int], list[UtilizationSample | None]]:
    """Return the time edges of `samples`, and `samples` with None for each interval that was not observed."""
    edges = [sample.start_time for sample in samples[:1]]
    buckets: list[UtilizationSample | None] = []
    for sample in samples:
        if sample.start_time > edges[-1]:
            edges.append(sample.start_time)
            buckets.append(None)
        edges.append(min(sample.start_time + sample.step, now))
        buckets.append(sample)
    return edges, buckets


@register_page("/")
def build_overview_page(context: QueryContext, parameters: OverviewParameters) -> Page:
    history_seconds = context.now - context.history.start_time if context.history else 0
    period = parameters.period or ("hour" if history_seconds < 2 * PERIOD_SECONDS["hour"] else "day")
    samples, time_zone = list_period_samples(context, period), context.config.time_zone
    edges, buckets = _insert_gaps(samples, context.now)

    def build_series(name: str, color: str, get_value: Callable[[UtilizationSample], float]) -> ChartSeries:
        return ChartSeries(name, [get_value(sample) if sample else math.nan for sample in buckets], color)

    def build_idle_series(cause: str) -> ChartSeries:
        return build_series(*IDLE_CAUSE_STYLES[cause], lambda sample: sample.idle.get(cause, 0))

    causes = {cause for sample in samples for cause in sample.idle}
    idle_series = [build_idle_series(cause) for cause in IDLE_CAUSE_STYLES if cause in causes]
    core_series = [build_series("In use", "busy", lambda sample: sample.busy), *idle_series]
    job_series = [
        build_series("Running", "ok", lambda sample: sample.running),
        build_series("Eligible", "pending", lambda sample: sample.eligible),
        build_series("Blocked", "blocked", lambda sample: sample.blocked),
    ]
    utilization = measure_utilization(context.cache.iteration_result)
    cells = context.cache.get_or_compute(build_node_cells)
    y_max = max((sample.cores for sample in samples), default=0)
    job_counts = sorted(count_jobs_by_reason(context.plan).items(), key=lambda item: -item[1])
    idle_cores = sorted(utilization.idle.items(), key=lambda item: -item[1])
    values = {
        "utilization": utilization,
        "cores_chart": render_time_chart(
            "Cores in use and idle", edges, core_series, time_zone, stacked=True, y_max=y_max
        ),
        # On a busy cluster the idle series are too thin to read in the chart above.
        "idle_chart": render_time_chart("Idle cores by cause", edges, idle_series, time_zone, stacked=True),
        "never_idle": bool(samples) and not idle_series,
        "gpus": sum(cell.gpus for cell in cells),
        "used_gpus": sum(cell.used_gpus for cell in cells),
        "jobs_chart": render_time_chart("Jobs over time", edges, job_series, time_zone),
        "reasons": [(code, REASON_LABELS[code], get_reason_color(code), count) for code, count in job_counts if count],
        "idle": [(*IDLE_CAUSE_STYLES[cause], cores) for cause, cores in idle_cores if cores],
        "cells": cells[:PAGE_SIZE],
        "node_count": len(cells),
        "conditions": count_conditions(cells),
        "periods": PERIOD_SECONDS,
        "period": period,
        "refresh_seconds": min(max(context.config.server.poll_interval, 10), 60),
    }
    return Page("overview.html", values)
