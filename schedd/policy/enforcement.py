"""Stops jobs that overrun their walltime or use more resources than they requested."""

from collections.abc import Iterator

import numpy as np

from schedd.config.preemption import OveruseSettings
from schedd.config.settings import Config
from schedd.model.clock import CLOCK_TOLERANCE_SECONDS
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.jobs import Job, JobState
from schedd.model.plan import StopAction
from schedd.model.requests import CORES, MEMORY, SWAP, sum_by_node
from schedd.model.snapshot import Snapshot
from schedd.model.state import VIOLATIONS, SchedulerState, StateChange
from schedd.policy.effective import EffectivePolicy
from schedd.policy.policy_table import PolicyTable, get_policy_table
from schedd.policy.stop_records import can_request_stop

_MAX_CPU_RATIO = 1.05
_MIN_CPU_SAMPLE_SECONDS = 60
"""CPU time and walltime are sampled at different times, so their ratio is unreliable at first."""
_MAX_CLOCK_SKEW_SECONDS = 60


def can_requeue(job: Job) -> bool:
    return not job.interactive and job.rerunnable


def _get_allowed_overrun(policy: EffectivePolicy, config: Config) -> int | None:
    return config.enforcement.overrun if policy.queue.overrun is None else policy.queue.overrun


def _find_overdue_rows(snapshot: Snapshot, config: Config, now: int) -> list[int]:
    """Return the rows of `snapshot.active` whose walltime ended before `now`, or whose start is after it."""
    if config.enforcement.overrun is None and all(queue.overrun is None for queue in config.queues.values()):
        return []
    start_times, walltimes = snapshot.active.columns[JobColumn.START_TIME], snapshot.active.columns[JobColumn.WALLTIME]
    has_exceeded_protect_after = (start_times + walltimes < now) | (start_times > now + CLOCK_TOLERANCE_SECONDS)
    rows: list[int] = np.flatnonzero(has_exceeded_protect_after).tolist()
    return rows


def list_overrun_job_ids(snapshot: Snapshot, config: Config, now: int) -> list[str]:
    """Return the jobs that may be past their allowed overrun, whose `resources_used` the next poll must fetch."""
    policies, active = get_policy_table(snapshot, config).entries, snapshot.active
    return [
        job.id
        for row in _find_overdue_rows(snapshot, config, now)
        if (job := active.items[row]).state is JobState.RUNNING
        and (overrun := _get_allowed_overrun(policies[active.columns.item(JobColumn.CREDENTIALS, row)], config))
        is not None
        and (job.start_time + job.walltime + overrun < now or job.start_time > now + CLOCK_TOLERANCE_SECONDS)
    ]


def _find_violations(
    job: Job, policy: EffectivePolicy, config: Config, state: SchedulerState, now: int
) -> Iterator[tuple[str, OveruseSettings]]:
    """Yield each resource of which `job` uses too much, with the configured response."""
    used, settings = job.resources_used, config.enforcement
    if used is None or job.state is not JobState.RUNNING or job.error_message:
        return
    if (start_time := state.corrected_start_times.get(job.id)) is not None:
        # The clock was set while the job ran, and the MOM's measurement may include the step.
        run_seconds = min(used.walltime, now - start_time)
    elif job.start_time and used.walltime > now - job.start_time + _MAX_CLOCK_SKEW_SECONDS:
        return  # The measurement is from an earlier run.
    else:
        run_seconds = used.walltime
    if (overrun := _get_allowed_overrun(policy, config)) is not None and run_seconds > job.walltime + overrun:
        yield (
            "walltime",
            OveruseSettings(action="cancel" if settings.overrun_action == "cancel" else config.preemption.by),
        )
    if settings.cores and used.walltime >= _MIN_CPU_SAMPLE_SECONDS:
        cores = max(sum(sum_by_node(job.allocation).values()), job.request.get_total(CORES))
        if used.cpu_time > used.walltime * cores * _MAX_CPU_RATIO:
            yield CORES, settings.cores
    for resource, amount, response in ((MEMORY, used.memory, settings.memory), (SWAP, used.swap, settings.swap)):
        # A request is divided among the tasks and rounded down, so each task is allowed a further KiB.
        if (
            response
            and (requested := job.request.get_total(resource))
            and amount > requested + 1024 * job.request.task_count
        ):
            yield resource, response


def enforce_limits(
    snapshot: Snapshot, policies: PolicyTable, state: SchedulerState, now: int
) -> tuple[list[StopAction], list[StateChange]]:
    """Return stops for the violations that `state` has recorded for long enough, and the changes to those records."""
    config, active = policies.config, snapshot.active
    stops: list[StopAction] = []
    changes, current_keys = [], set()
    for row in range(len(active)) if config.needs_all_job_usage else _find_overdue_rows(snapshot, config, now):
        job, policy = active.items[row], policies.entries[active.columns.item(JobColumn.CREDENTIALS, row)]
        for resource, response in _find_violations(job, policy, config, state, now):
            current_keys.add(key := f"{job.id} {resource}")
            if key not in state.violations:
                changes.append(VIOLATIONS.set_entry(key, now))
            elif (
                now - state.violations[key] >= max(response.after, 1)
                and can_request_stop(job, state, now)
                and (response.action != "requeue" or can_requeue(job))
                and not (stops and stops[-1].job is job)
            ):
                stops.append(
                    StopAction(job, response.action, "walltime" if resource == "walltime" else "resources", resource)
                )
    changes += [VIOLATIONS.delete_entry(key) for key in state.violations if key not in current_keys]
    return stops, changes
