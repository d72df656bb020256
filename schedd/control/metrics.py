"""Prometheus metrics. No label has user, job or node names as values, so the number of series is bounded."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric

from schedd import __version__
from schedd.control.history.utilization import measure_utilization
from schedd.control.history.waits import count_jobs_by_reason
from schedd.control.report import IterationReport
from schedd.control.scheduler_api import IterationResult, Scheduler
from schedd.model.nodes import NodeState
from schedd.resource_manager import FailureSource

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """Counters accumulate the iteration reports. Gauges are computed from the last result at each scrape."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # Otherwise each counter would have a second series, with its creation time.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        self._iterations = Histogram(
            "schedd_iteration_seconds", "Time taken by an iteration.", buckets=_DURATION_BUCKETS, registry=registry
        )
        self._phases = self._create_counter("phase_seconds", "Time spent in each phase of an iteration.", "phase")
        self._starts = self._create_counter("job_starts", "Starts that the server accepted.", "backfilled")
        self._failures = self._create_counter(
            "refusals", "Requests that failed, by the source of the failure.", "party"
        )
        self._events = self._create_counter("events", "Events by their name in the log.", "event")
        # A series that appears only with its first increase hides that increase from rate().
        for source in FailureSource:
            self._failures.labels(source)
        for backfilled in ("false", "true"):
            self._starts.labels(backfilled)

    def _create_counter(self, name: str, help_text: str, label: str) -> Counter:
        return Counter(f"schedd_{name}", help_text, [label], registry=self._registry)

    def record_iteration(self, result: IterationResult, report: IterationReport) -> None:
        phases = dict(report.phase_seconds)
        self._iterations.observe(phases.pop("total"))
        starts = collections.Counter("true" if start.backfilled else "false" for start in report.accepted_starts)
        increments: dict[Counter, Mapping[str, float]] = {
            self._phases: phases,
            self._starts: starts,
            self._failures: report.failure_counts,
            self._events: report.event_counts,
        }
        for counter, amounts in increments.items():
            for label, amount in amounts.items():
                counter.labels(label).inc(max(amount, 0))

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges. This implements prometheus_client's Collector protocol."""
        scheduler, result = self._scheduler, self._scheduler.last_result
        yield _create_labeled_gauge("build_info", "The version of schedd.", "version", {__version__: 1})
        is_healthy = result is not None and not scheduler.error_message
        yield _create_gauge("working", "1 if the last iteration was completed.", is_healthy)
        if result is None:
            return
        plan, utilization = result.plan, measure_utilization(result)
        yield _create_gauge(
            "view_age_seconds", "Age of the last complete status.", max(scheduler.get_time() - plan.now, 0)
        )
        yield _create_gauge("sending", "0 while plans are made but not executed.", result.sending)
        yield _create_labeled_gauge("jobs_waiting", "Pending jobs.", "reason", count_jobs_by_reason(plan))
        yield _create_gauge("jobs_running", "Jobs with allocated nodes.", utilization.running)
        yield _create_gauge("jobs_booked", "Pending jobs with a job reservation.", len(plan.job_reservations))
        yield _create_gauge("cores", "Cores of all nodes, in any state.", utilization.cores)
        yield _create_gauge("cores_busy", "Allocated cores.", utilization.busy)
        yield _create_labeled_gauge("cores_idle", "Unallocated cores.", "cause", utilization.idle)
        states = collections.Counter(
            NodeState.DOWN if node.error_message else node.state for node in plan.snapshot.nodes
        )
        yield _create_labeled_gauge("nodes", "Nodes.", "state", {state: states[state] for state in NodeState})
        backoff_count = sum(backoff.end_time > plan.now for backoff in result.state.node_backoffs.values())
        yield _create_gauge("nodes_avoided", "Nodes that get no job because starts failed on them.", backoff_count)


def _create_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"schedd_{name}", help_text, value)


def _create_labeled_gauge(name: str, help_text: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"schedd_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
