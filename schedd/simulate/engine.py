"""The event loop of the simulator. It replaces the server and the daemon, and the planner makes every decision."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from schedd.config.settings import Config
from schedd.model.jobs import Job, JobCredentials, JobState, ResourcesUsed
from schedd.model.nodes import Queue
from schedd.model.plan import Plan, ResumeAction, StartAction, StopAction
from schedd.model.reasons import PendingReason
from schedd.model.snapshot import Snapshot
from schedd.model.state import STOP_RECORDS, SchedulerState
from schedd.model.units import FOREVER
from schedd.planner import create_plan
from schedd.policy.effective import resolve_policy
from schedd.policy.policy_table import PolicyTable
from schedd.policy.priority.short_jobs import count_short_job_starts
from schedd.policy.stop_records import create_stop_record
from schedd.simulate.cluster import SimulatedCluster
from schedd.simulate.records import JobLog

NO_TIME = -1
_PROGRESS_INTERVAL_JOBS = 200


@dataclass(slots=True)
class SimulatedSchedule:
    """The outcome of a simulation. Lists are indexed like `JobLog.records`, and times are in the log's time base."""

    start_times: list[int]
    """The start of each job's last run, or NO_TIME if it never started."""
    end_times: list[int]
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    """The start time, end time and core count of each uninterrupted run."""
    never_started_reasons: dict[int, PendingReason] = field(default_factory=dict)
    """The final pending reason of each job that never started, by record index."""
    unknown_qos_counts: Counter[str] = field(default_factory=Counter)
    """By each QoS that the configuration does not name, the number of jobs that got their default QoS."""
    preemption_count: int = 0
    plan_count: int = 0
    state: SchedulerState = field(default_factory=SchedulerState)


def simulate_log(
    log: JobLog,
    cluster: SimulatedCluster,
    config: Config,
    report_progress: Callable[[int], None] = lambda job_count: None,
    plan_always: bool = False,
) -> SimulatedSchedule:
    """Schedule the jobs of `log` on `cluster` under `config`.

    `report_progress` receives the number of submitted jobs. `plan_always` disables the skipping of plans that cannot
    start a job, which does not change the result.
    """
    if config.timezone is None and log.time_zone_name is not None:
        config = config.model_copy(update={"timezone": log.time_zone_name})
    return _Simulation(log, cluster, config, plan_always).run_events(report_progress)


class _Simulation:
    """The state of one simulation. A job's id is its record index, and times are Unix times."""

    def __init__(self, log: JobLog, cluster: SimulatedCluster, config: Config, plan_always: bool) -> None:
        self._records, self._epoch, self._cluster, self._config = log.records, log.epoch, cluster, config
        all_credentials = {record.credentials for record in log.records}
        queues = map(Queue, sorted({credentials.queue for credentials in all_credentials}))
        self._snapshot = Snapshot.create_empty().apply_updates(nodes=cluster.nodes, queues=queues)
        qos_names = _collect_qos_names(config)
        self._effective_credentials: dict[JobCredentials, JobCredentials] = {
            credentials: credentials if credentials.qos in qos_names else credentials._replace(qos="")
            for credentials in all_credentials
        }
        policies = [resolve_policy(key, config, self._snapshot.cluster) for key in self._effective_credentials.values()]
        self._plan_always = plan_always
        self._can_skip_plans = _can_skip_plans(PolicyTable(policies, config))
        self._charges_fairshare = config.fairshare.measure != "off"

        self._schedule = SimulatedSchedule([NO_TIME] * len(log.records), [NO_TIME] * len(log.records))
        self._job_updates: dict[str, Job | None] = {}
        """The jobs that changed since the last plan, by id. None removes the job from the snapshot."""
        self._running_jobs: dict[int, tuple[Job, int]] = {}
        """Each running job and the start time of its current run, by record index."""
        self._end_heap: list[tuple[int, int]] = []
        """The end time and record index of each running job."""
        self._suspended_seconds: dict[int, int] = {}
        """The remaining runtime of each suspended job, by record index."""
        self._pending_size_counts: Counter[int] = Counter()
        """The number of pending jobs, by core count."""
        self._idle_core_count = cluster.core_count
        self._last_plan: Plan | None = None

    def run_events(self, report_progress: Callable[[int], None]) -> SimulatedSchedule:
        end_heap, submitted_count = self._end_heap, 0
        submit_times = [*(self._epoch + record.submit_time for record in self._records), FOREVER]
        now = last_event_time = submit_times[0]
        while now < FOREVER:
            while end_heap and end_heap[0][0] == now:
                self._finish_job(heappop(end_heap)[1], now)
                last_event_time = now
            while submit_times[submitted_count] == now:
                self._submit_job(submitted_count, now)
                submitted_count, last_event_time = submitted_count + 1, now
                if not submitted_count % _PROGRESS_INTERVAL_JOBS:
                    report_progress(submitted_count)
            has_stopped_jobs = self._needs_plan() and self._run_iteration(now)
            next_time = min(submit_times[submitted_count], end_heap[0][0] if end_heap else FOREVER)
            if self._pending_size_counts or self._suspended_seconds:
                wakeup_time = now + 1 if has_stopped_jobs else min(self._iterate_wakeup_times(now), default=FOREVER)
                # Wake-ups recur forever, so after the last job event they stop at the horizon.
                if next_time < FOREVER or wakeup_time <= last_event_time + self._config.scheduling.horizon:
                    next_time = min(next_time, wakeup_time)
            if next_time == FOREVER:
                self._finalize_schedule(now)
            now = next_time
        report_progress(submitted_count)
        return self._schedule

    def _needs_plan(self) -> bool:
        if self._plan_always or self._suspended_seconds or not self._can_skip_plans:
            return True
        return bool(self._pending_size_counts) and min(self._pending_size_counts) <= self._idle_core_count

    def _iterate_wakeup_times(self, now: int) -> Iterator[int]:
        """Yield the next times after `now` at which a job may become startable without a job event."""
        if self._charges_fairshare:
            window = self._config.fairshare.window
            yield now - now % window + window
        if self._config.reservations and self._last_plan is not None:
            for reservation in self._last_plan.reservations:
                yield next((time for interval in reservation.intervals for time in interval if time > now), FOREVER)

    def _submit_job(self, record_index: int, now: int) -> None:
        record = self._records[record_index]
        credentials = self._effective_credentials[record.credentials]
        if credentials.qos != record.credentials.qos:
            self._schedule.unknown_qos_counts[record.credentials.qos] += 1
        request = self._cluster.build_request(record)
        job = Job(str(record_index), credentials, request, JobState.QUEUED, record.walltime, now)
        if self._config.fairshare.measure == "cpu_time":
            job = job._replace(resources_used=ResourcesUsed(1, record.core_count))
        self._job_updates[job.id] = job
        self._pending_size_counts[record.core_count] += 1

    def _run_iteration(self, now: int) -> bool:
        """Create a plan at `now` and apply it. Return whether it stopped a job, which calls for another plan."""
        job_updates, schedule = self._job_updates, self._schedule
        jobs = [job for job in job_updates.values() if job is not None]
        self._snapshot = self._snapshot.apply_updates(jobs=jobs, removed_ids=job_updates)
        # A completed job stays in the snapshot for one plan, which charges its fairshare usage.
        self._job_updates = {job.id: None for job in jobs if job.state is JobState.DONE}
        plan = self._last_plan = create_plan(self._snapshot, self._config, schedule.state, now)
        schedule.plan_count += 1
        stop_changes = []
        for action in plan.actions:
            if isinstance(action, StartAction):
                self._start_job(action, now)
            elif isinstance(action, ResumeAction):
                remaining_seconds = self._suspended_seconds.pop(int(action.job.id))
                self._begin_run(action.job._replace(state=JobState.RUNNING), remaining_seconds, now)
            elif isinstance(action, StopAction):
                self._stop_job(action, now)
                stop_record = create_stop_record(action, schedule.state, now)
                stop_changes.append(STOP_RECORDS.set_entry(action.job.id, stop_record))
        started_jobs = [start.job for start in plan.starts]
        counter_changes = count_short_job_starts(started_jobs, self._snapshot, self._config, schedule.state, now)
        schedule.state = schedule.state.apply_changes([*plan.changes, *stop_changes, *counter_changes])
        return bool(stop_changes)

    def _start_job(self, start: StartAction, now: int) -> None:
        job, record_index = start.job, int(start.job.id)
        record = self._records[record_index]
        self._pending_size_counts[record.core_count] -= 1
        if not self._pending_size_counts[record.core_count]:
            del self._pending_size_counts[record.core_count]
        self._schedule.start_times[record_index] = now - self._epoch
        job = job._replace(
            state=JobState.RUNNING, allocation=start.allocation, start_time=now, start_count=job.start_count + 1
        )
        self._begin_run(job, record.runtime, now)

    def _begin_run(self, job: Job, runtime: int, now: int) -> None:
        record_index = int(job.id)
        self._job_updates[job.id] = job
        self._running_jobs[record_index] = job, now
        self._idle_core_count -= self._records[record_index].core_count
        heappush(self._end_heap, (now + runtime, record_index))

    def _end_run(self, record_index: int, now: int) -> Job:
        job, run_start_time = self._running_jobs.pop(record_index)
        core_count = self._records[record_index].core_count
        self._idle_core_count += core_count
        self._schedule.runs.append((run_start_time - self._epoch, now - self._epoch, core_count))
        return job

    def _finish_job(self, record_index: int, now: int) -> None:
        job = self._end_run(record_index, now)
        self._schedule.end_times[record_index] = now - self._epoch
        self._job_updates[job.id] = job._replace(state=JobState.DONE, end_time=now) if self._charges_fairshare else None

    def _stop_job(self, stop: StopAction, now: int) -> None:
        record_index, schedule = int(stop.job.id), self._schedule
        schedule.preemption_count += 1
        end_time = next(time for time, index in self._end_heap if index == record_index)
        self._end_heap.remove((end_time, record_index))
        heapify(self._end_heap)
        if stop.method == "cancel":
            self._finish_job(record_index, now)
        elif stop.method == "suspend":
            self._job_updates[stop.job.id] = self._end_run(record_index, now)._replace(state=JobState.SUSPENDED)
            self._suspended_seconds[record_index] = end_time - now
        else:
            job = self._end_run(record_index, now)
            self._job_updates[job.id] = job._replace(state=JobState.QUEUED, allocation=(), start_time=0)
            self._pending_size_counts[self._records[record_index].core_count] += 1
            schedule.start_times[record_index] = NO_TIME

    def _finalize_schedule(self, now: int) -> None:
        """Run a final plan, which charges the last jobs and gives the reasons of those still pending."""
        self._run_iteration(now)
        assert self._last_plan is not None
        self._schedule.never_started_reasons = {
            int(job.id): reason for job, reason in self._last_plan.iterate_pending_jobs()
        }


def _collect_qos_names(config: Config) -> set[str | None]:
    """Return every QoS that `config` defines or grants."""
    names: set[str | None] = set(config.qos)
    for table in (config.users, config.groups, config.accounts, config.queues, {"": config.system}):
        for settings in table.values():
            names.update(settings.qos or (), [settings.default_qos])
    return names


def _can_skip_plans(policies: PolicyTable) -> bool:
    """Return whether a plan that cannot start a job also changes no persistent state, such as wait times."""
    config = policies.config
    return not (
        policies.measures
        or policies.has_idle_limits
        or "preemptor" in policies.flags
        or config.reservations
        or config.scheduling.keep_reservations
        or config.priority.negative == "block"
    )
