"""Updates the history after each iteration, and serves it from memory."""

import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from schedd.control.history.delays import DelayHistory, StartDelay
from schedd.control.history.gaps import GapTracker
from schedd.control.history.store import HistorySection, HistoryStore, JsonSection
from schedd.control.history.totals import JobTotals, TotalsHistory, find_finished_jobs, map_timestamps
from schedd.control.history.utilization import Utilization, UtilizationSample, UtilizationSeries, measure_utilization
from schedd.control.history.waits import WaitHistory
from schedd.control.report import IterationReport
from schedd.control.scheduler_api import IterationResult
from schedd.model.clock import CLOCK_TOLERANCE_SECONDS, is_gap
from schedd.model.columnar.job_columns import InternTables, JobColumn, build_job_row
from schedd.model.jobs import Job
from schedd.model.reasons import ReasonCode
from schedd.model.reservations import CredentialType

SAVE_INTERVAL_SECONDS = 60
# The stored keys of the timestamps section.
_START_TIME_KEY, _END_TIME_KEY, _BACKWARD_STEP_KEY = "since", "until", "step back"


class _RecordedIteration(NamedTuple):
    result: IterationResult
    report: IterationReport
    utilization: Utilization


class History:
    """One thread may record, and any may read. If `path` is None, the history is kept only in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._wait_history, self._delay_history = WaitHistory(), DelayHistory()
        self._utilization, self._totals = UtilizationSeries(), TotalsHistory()
        self._timestamps: JsonSection[str, int] = JsonSection(int)
        self._gap_tracker = GapTracker(self._wait_history, self._delay_history, self._utilization, self._totals)
        sections_by_stored_name: dict[str, HistorySection] = {
            "instants": self._timestamps,
            "waits": self._wait_history,
            "slips": self._delay_history,
            **{f"use {step}": buckets for step, buckets in self._utilization.buckets.items()},
            **{f"totals {credential_type}": section for credential_type, section in self._totals.sections.items()},
            "gaps": self._gap_tracker.checkpoints,
            "totals without gaps": self._totals.without_gaps,
        }
        self._store = HistoryStore(path, sections_by_stored_name)
        self._previous: _RecordedIteration | None = None
        self._save_time = 0

    def record_iteration(self, result: IterationResult, report: IterationReport) -> None:
        plan, utilization = result.plan, measure_utilization(result)
        with self._lock:
            last_time = self._follow_clock(result)
            self._wait_history.apply_plan(plan)
            self._delay_history.apply_plan(plan, result.sending)
            if jobs := self._record_interval(result, last_time):
                self._totals.add_without_gaps(jobs, plan.snapshot, result.config, self._gap_tracker.gaps, plan.now)
                self._totals.add_jobs(jobs, plan.snapshot, result.config)
            if not 0 < self.start_time <= plan.now and not self._gap_tracker.gaps:
                self._timestamps.set_entry(_START_TIME_KEY, plan.now)
            self._timestamps.set_entry(_END_TIME_KEY, plan.now)
            self._previous = _RecordedIteration(result, report, utilization)
            if is_save_due := abs(plan.now - self._save_time) >= SAVE_INTERVAL_SECONDS:
                self._utilization.prune_buckets()
        if is_save_due:
            self._save_time = plan.now
            self._store.save_changes()

    def _follow_clock(self, result: IterationResult) -> int:
        """Return the time of the iteration before `result`, on the present clock."""
        recorded_time = self._timestamps.values.get(_END_TIME_KEY, result.plan.now)
        last_time = self._gap_tracker.follow_clock(recorded_time, result.plan.now, result.config.server.poll_interval)
        if last_time < recorded_time:
            self._timestamps.set_entry(_BACKWARD_STEP_KEY, recorded_time - last_time)
        return last_time

    def _correct_timestamps(self, jobs: Iterable[Job], now: int) -> list[Job]:
        """Return `jobs` with any timestamp after `now` moved by the clock's last backward step."""
        step_seconds = self._timestamps.values.get(_BACKWARD_STEP_KEY, 0)

        def correct_timestamp(timestamp: int) -> int:
            return timestamp - step_seconds if timestamp > now + CLOCK_TOLERANCE_SECONDS else timestamp

        return [map_timestamps(job, correct_timestamp) for job in jobs] if step_seconds else list(jobs)

    def _record_interval(self, result: IterationResult, last_time: int) -> list[Job]:
        """Add the interval since `last_time` to the utilization, and return the jobs that finished in it."""
        now, snapshot, previous = result.plan.now, result.plan.snapshot, self._previous
        if previous is None:
            jobs = self._correct_timestamps(snapshot.finished.items, now)
            return [job for job in jobs if job.start_time and job.end_time > last_time]
        is_observed = not is_gap(last_time, now, result.config.server.poll_interval)
        if is_observed and last_time < now:
            self._utilization.add_interval(previous.utilization, last_time, now)
        end_time = now if is_observed else last_time
        finished_jobs = find_finished_jobs(previous.result.plan, previous.report.accepted_starts, snapshot, end_time)
        return self._correct_timestamps(finished_jobs, now)

    def close(self) -> None:
        self._store.save_changes()
        self._store.close()

    @property
    def start_time(self) -> int:
        """The time from which the totals are counted; 0 before the first iteration."""
        return self._timestamps.values.get(_START_TIME_KEY, 0)

    def get_wait_seconds(self, job: Job, now: float) -> dict[ReasonCode, int]:
        """Return the wait of a pending or active `job` by reason code, longest first."""
        _, _, values = build_job_row(job, InternTables())
        with self._lock:
            return self._wait_history.get_wait_seconds(values[JobColumn.SERIAL], int(now))

    def list_delays(self, job: Job) -> list[StartDelay]:
        with self._lock:
            record = self._delay_history.values.get(job.id)
        return list(record.delays) if record else []

    def list_samples(self, start_time: float, end_time: float) -> list[UtilizationSample]:
        with self._lock:
            last_time = self._timestamps.values.get(_END_TIME_KEY, 0)
            return self._utilization.list_samples(int(start_time), int(end_time), last_time)

    def get_mean_idle_cores(self, start_time: float, end_time: float) -> tuple[int, dict[str, float]]:
        """Return the seconds observed between `start_time` and `end_time`, and the mean idle cores by cause."""
        samples = self.list_samples(start_time, end_time)
        observed_seconds = sum(sample.seconds for sample in samples)
        core_seconds: Counter[str] = Counter()
        for sample in samples:
            core_seconds.update({cause: cores * sample.seconds for cause, cores in sample.idle.items()})
        return observed_seconds, {cause: total / observed_seconds for cause, total in core_seconds.items()}

    def get_totals(self, credential_type: CredentialType | Literal["all"]) -> dict[str, JobTotals]:
        with self._lock:
            return dict(self._totals.sections[credential_type].values)
