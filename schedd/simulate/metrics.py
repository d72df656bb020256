"""Wait time, slowdown and utilization metrics of a simulated schedule."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from schedd.formatting.reasons import format_reason
from schedd.model.columnar.table import Floats, Ints, Mask
from schedd.simulate.engine import NO_TIME, SimulatedSchedule
from schedd.simulate.records import JobLog

MIN_SLOWDOWN_RUNTIME_SECONDS = 10
"""Slowdown counts a job as running for at least this many seconds."""


class MetricFormat(NamedTuple):
    title: str
    format_value: Callable[[float], str] = "{:,.0f}".format
    shows_ratio: bool = True


METRIC_FORMATS = {
    "jobs": MetricFormat("Jobs", shows_ratio=False),
    "slowdown": MetricFormat("Slowdown", "{:,.1f}".format),
    "mean_wait": MetricFormat("Mean wait (s)"),
    "p99_wait": MetricFormat("p99 wait (s)"),
    "longest_wait": MetricFormat("Longest wait (s)"),
    "wide_wait": MetricFormat("Wide jobs' wait (s)"),
    "use": MetricFormat("Use", "{:.1%}".format, shows_ratio=False),
    "never_started": MetricFormat("Never started", shows_ratio=False),
    "preemptions": MetricFormat("Preemptions", shows_ratio=False),
}
_HIDDEN_IF_ZERO = ("never_started", "preemptions")


class SimulationResult:
    """The schedule of a log under one policy, with its metrics. Arrays are indexed like `log.records`."""

    def __init__(self, label: str, log: JobLog, core_count: int, schedule: SimulatedSchedule) -> None:
        self.label, self.log, self.core_count, self.schedule = label, log, core_count, schedule
        rows = [(record.submit_time, record.runtime, record.core_count) for record in log.records]
        submit_times, runtimes, job_sizes = np.array(rows).T
        start_times = np.array(schedule.start_times)
        self.started_mask: Mask = start_times != NO_TIME
        self.wait_seconds: Ints = start_times - submit_times
        self.runs: Ints = np.array(schedule.runs, np.int64).reshape(-1, 3).T
        self.start_time = int(submit_times[0])
        self.end_time = max(int(self.runs[1].max(initial=0)), int(submit_times[-1]) + 1)

        waits = self.wait_seconds[self.started_mask]
        slowdown = np.maximum((self.wait_seconds + runtimes) / np.maximum(runtimes, MIN_SLOWDOWN_RUNTIME_SECONDS), 1)
        self.metrics: dict[str, float | None] = {
            "jobs": len(waits),
            "slowdown": float(slowdown[self.started_mask].mean()) if len(waits) else None,
            "mean_wait": self.compute_mean_wait(self.started_mask),
            "p99_wait": float(np.percentile(waits, 99)) if len(waits) else None,
            "longest_wait": int(waits.max()) if len(waits) else None,
            "wide_wait": self.compute_mean_wait(4 * job_sizes > core_count),
            "use": float(self.compute_utilization(np.array([self.start_time, self.end_time]))[0]),
            "never_started": len(start_times) - len(waits),
            "preemptions": schedule.preemption_count,
        }
        """The value of each key of METRIC_FORMATS, or None if no job contributes to it."""

    def compute_mean_wait(self, job_mask: Mask) -> float | None:
        waits = self.wait_seconds[job_mask & self.started_mask]
        return float(waits.mean()) if len(waits) else None

    def compute_utilization(self, boundaries: Ints) -> Floats:
        """Return the fraction of core time in use between each pair of consecutive times in `boundaries`."""
        start_times, end_times, core_counts = self.runs
        core_seconds = [
            np.clip(boundary - start_times, 0, end_times - start_times) @ core_counts.astype(np.float64)
            for boundary in boundaries
        ]
        utilization: Floats = np.diff(core_seconds) / np.diff(boundaries) / self.core_count
        return utilization

    def count_never_started_reasons(self) -> Counter[str]:
        time_zone, now = ZoneInfo(self.log.time_zone_name or "UTC"), self.log.epoch + self.end_time
        return Counter(format_reason(reason, time_zone, now) for reason in self.schedule.never_started_reasons.values())


def build_comparison_rows(results: list[SimulationResult]) -> list[list[str]]:
    """Return a table row for each metric: its title, then each result's value and its ratio to the first result's."""
    rows = []
    for key, metric_format in METRIC_FORMATS.items():
        values = [result.metrics[key] for result in results]
        if key in _HIDDEN_IF_ZERO and not any(values):
            continue
        cells = ["-" if value is None else metric_format.format_value(value) for value in values]
        for index, value in enumerate(values):
            if index and metric_format.shows_ratio and value is not None and values[0]:
                cells[index] += f" ({value / values[0]:.2f})"
        rows.append([metric_format.title, *cells])
    return rows
