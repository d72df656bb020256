"""Write simulation results as a CSV file of jobs or as an HTML report."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from typing import TextIO
from zoneinfo import ZoneInfo

import numpy as np
from markupsafe import Markup

from schedd.control.web.charts import ChartSeries, render_bar_chart, render_time_chart
from schedd.control.web.markup import format_number, render_card, render_columns, render_standalone_page, render_table
from schedd.model.columnar.table import Ints, Mask
from schedd.simulate.engine import NO_TIME
from schedd.simulate.metrics import SimulationResult, build_comparison_rows

_MAX_USER_COUNT = 20
_TIME_STEP_COUNT = 120
_WALLTIME_BOUNDS = {"10 min": 600, "1 h": 3600, "4 h": 4 * 3600, "12 h": 12 * 3600, "1 day": 86400, "4 days": 4 * 86400}


def write_jobs_csv(file: TextIO, results: Sequence[SimulationResult]) -> None:
    """Write one row per job and result to `file`. A job that never started has empty start and end columns."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["job", "submit", "start", "end", "procs", "policy"])
    for result in results:
        schedule = result.schedule
        for record, *times in zip(result.log.records, schedule.start_times, schedule.end_times, strict=True):
            time_cells = ("" if timestamp == NO_TIME else timestamp for timestamp in times)
            writer.writerow([record.job_id, record.submit_time, *time_cells, record.core_count, result.label])


def render_report(title: str, subtitle: str, results: list[SimulationResult]) -> str:
    log, labels = results[0].log, [result.label for result in results]
    core_counts, walltimes = np.array([(record.core_count, record.walltime) for record in log.records]).T
    size_bounds = {f"{4**power:,}": 4**power for power in range(13)}
    users = np.array([record.credentials.user for record in log.records])
    top_users = Counter(users.tolist()).most_common(_MAX_USER_COUNT)
    ratio_note = f"in brackets, the ratio to {labels[0]}" if len(labels) > 1 else ""
    user_masks = {f"user {user}" if user.isdigit() else user: users == user for user, _ in top_users}
    user_note = f"the {_MAX_USER_COUNT} with the most jobs" if len(top_users) == _MAX_USER_COUNT else ""
    size_chart = _render_wait_chart(results, _group_by_bounds(core_counts, size_bounds))
    length_chart = _render_wait_chart(results, _group_by_bounds(walltimes, _WALLTIME_BOUNDS))
    blocks = [
        render_card("Measures", render_table(["", *labels], build_comparison_rows(results)), note=ratio_note),
        render_columns(
            render_card("Mean wait by job size", size_chart, note="processors"),
            render_card("Mean wait by job length", length_chart, note="as requested"),
        ),
        render_card("Use over time", _render_utilization_chart(results)),
        render_card("Mean wait by user", _render_wait_chart(results, user_masks), note=user_note),
    ]
    blocks += [
        _render_counts(f"Never started under {result.label}", reason_counts)
        for result in results
        if (reason_counts := result.count_never_started_reasons())
    ]
    blocks += [
        _render_counts(f"QoS that {result.label} does not name, replaced by the default", qos_counts)
        for result in results
        if (qos_counts := result.schedule.unknown_qos_counts)
    ]
    if log.skip_counts:
        blocks.append(_render_counts("Skipped records", log.skip_counts))
    return render_standalone_page(title, *blocks, subtitle=subtitle)


def _render_counts(title: str, counts: Counter[str]) -> Markup:
    return render_card(
        title, render_table(["Cause", "Count"], [(cause, f"{count:,}") for cause, count in counts.most_common()])
    )


def _group_by_bounds(values: Ints, bounds: dict[str, int]) -> dict[str, Mask]:
    """Bucket `values` by the labelled upper `bounds`, and return the mask of each non-empty bucket by label."""
    bucket_indexes = np.searchsorted(list(bounds.values()), values)
    names = [*(name if name == "1" else f"up to {name}" for name in bounds), f"over {list(bounds)[-1]}"]
    return {names[index]: bucket_indexes == index for index in np.unique(bucket_indexes).tolist()}


def _render_wait_chart(results: list[SimulationResult], groups: dict[str, Mask]) -> Markup:
    names = [f"{name} ({_format_job_count(np.count_nonzero(job_mask))})" for name, job_mask in groups.items()]
    series = []
    for result in results:
        means = map(result.compute_mean_wait, groups.values())
        series.append(ChartSeries(result.label, [math.nan if mean is None else mean for mean in means]))
    return render_bar_chart(names, series, format_value=_format_seconds)


def _format_job_count(count: int | np.integer) -> str:
    return f"{count:,} job{'s' * int(count != 1)}"


def _format_seconds(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{seconds:.0f} s"


def _render_utilization_chart(results: list[SimulationResult]) -> Markup:
    log, end = results[0].log, max(result.end_time for result in results)
    boundaries = np.unique(np.linspace(results[0].start_time, end, _TIME_STEP_COUNT + 1).astype(np.int64))
    series = [ChartSeries(result.label, (100 * result.compute_utilization(boundaries)).tolist()) for result in results]
    timestamps = (boundaries + log.epoch).tolist()
    time_zone = ZoneInfo(log.time_zone_name or "UTC")
    return render_time_chart(
        "Share of processors in use", timestamps, series, time_zone, y_max=100, format_value="{:.0f}%".format
    )
