"""State transitions of started jobs: suspension, requeue, preemption, deletion and exit."""

from collections.abc import Callable, Mapping

from protocol import Failure, Trigger
from schedd.mock import admission
from schedd.mock.cluster import MockCluster
from schedd.mock.records import ACTIVE_STATES, MockJob, MockNode, MockViolation
from schedd.mock.values import MockRequestError, is_true, parse_duration, try_parse_amount

KILL_SECONDS = 1
KILLED_BY_SIGTERM = 271
_NODE_FAILED = -20
_OBITUARY_RETRY_SECONDS = 10


def set_job_timer(cluster: MockCluster, job: MockJob, seconds: float, action: Callable[[], object]) -> None:
    """Call `action` after `seconds`, and cancel the earlier timer of `job`."""
    job.timer_generation += 1
    generation = job.timer_generation
    cluster.timers.call_later(seconds, lambda: job.timer_generation == generation and action())


def schedule_end(cluster: MockCluster, job: MockJob) -> None:
    """Set the timer at which `job` exits after its run time, or is killed at its walltime."""
    runtime, walltime, exit_status = job.runtime, job.walltime, job.planned_exit_status
    if walltime is not None and not job.overruns:
        if runtime is not None and runtime > walltime:
            exit_status = -29 if cluster.is_openpbs else -11
        runtime = walltime if runtime is None else min(runtime, walltime)
    job.timer_generation += 1
    if runtime is not None:
        remaining_seconds = (runtime - job.get_elapsed_seconds(cluster.timers.get_time())) / cluster.timers.speed
        set_job_timer(cluster, job, remaining_seconds, lambda: _exit_job(cluster, job, exit_status))


def _exit_job(cluster: MockCluster, job: MockJob, exit_status: int) -> None:
    """End `job` once its first node can report the exit. It keeps all its nodes during its epilogue."""
    if job.allocations[0].node.behaviour == "dead":
        set_job_timer(cluster, job, _OBITUARY_RETRY_SECONDS, lambda: _exit_job(cluster, job, exit_status))
    elif job.epilogue:
        cluster.set_state(job, "E", 51)
        set_job_timer(cluster, job, job.epilogue / cluster.timers.speed, lambda: finish_job(cluster, job, exit_status))
    else:
        finish_job(cluster, job, exit_status)


def requeue_node_jobs(cluster: MockCluster, node: MockNode) -> None:
    """Apply OpenPBS's `node_fail_requeue` to the jobs whose first node is `node`. TORQUE has no equivalent."""
    for job in [job for job in node.jobs if job.state == "R" and job.allocations[0].node is node]:
        if job.attributes.get("Rerunable") == "False":
            finish_job(cluster, job, _NODE_FAILED)
        else:
            requeue_job(cluster, job)


def checkpoint_job(cluster: MockCluster, job: MockJob) -> None:
    """Checkpoint the running `job` and requeue it. It can restart only on the same nodes."""
    if job.state != "R":
        raise MockRequestError(Failure.WRONG_STATE)
    job.checkpoint_allocations = job.allocations
    requeue_job(cluster, job)


def requeue_job(cluster: MockCluster, job: MockJob, *, is_reported: bool = True) -> None:
    """Requeue `job`. TORQUE 6.1 frees its array slot if the node reports the requeue (`is_reported`); 2.5 does not."""
    cluster.release_resources(job)
    job.timer_generation += 1
    job.allocations, job.suspend_time = (), None
    if job.array and cluster.is_torque_6 and is_reported:
        job.array.running_count -= 1
    if cluster.is_openpbs and not job.checkpoint_allocations:
        for key in ("exec_host", "exec_vnode", "comment"):
            job.attributes.pop(key, None)
    cluster.set_state(job, "T", 0)
    cluster.update_pending_state(job)


def rerun_job(cluster: MockCluster, job: MockJob, *, force: bool = False) -> None:
    if job.state not in "RS":
        raise MockRequestError(Failure.WRONG_STATE)
    if job.attributes.get("Rerunable") == "False" and not force:
        raise MockRequestError(Failure.NOT_RERUNNABLE)
    job.checkpoint_allocations = ()
    if cluster.is_openpbs:
        requeue_job(cluster, job)
    else:
        set_job_timer(cluster, job, KILL_SECONDS, lambda: requeue_job(cluster, job))


def suspend_job(cluster: MockCluster, job: MockJob, *, by_scheduler: bool = False) -> None:
    if job.state != "R":
        raise MockRequestError(Failure.WRONG_STATE)
    cluster.release_resources(job)
    job.timer_generation += 1
    job.suspend_time = cluster.timers.get_time()
    cluster.set_state(job, "S", (45 if by_scheduler else 43) if cluster.is_openpbs else 42)
    if cluster.is_openpbs:
        cluster.notify_scheduler(Trigger.JOB_ENDED)


def resume_job(cluster: MockCluster, job: MockJob, *, records_violations: bool) -> None:
    if job.state != "S" or job.suspend_time is None:
        raise MockRequestError(Failure.WRONG_STATE)
    now = cluster.timers.get_time()
    job.suspended_seconds += now - job.suspend_time
    job.suspend_time = None
    # A suspended job keeps its memory, so the resume is not what oversubscribes that.
    oversubscriptions = [message for message in cluster.allocate_resources(job) if not message.endswith(" mem")]
    if records_violations:
        cluster.violations.extend(
            MockViolation("oversubscribed", job.id, message, now) for message in oversubscriptions
        )
    cluster.set_state(job, "R", 42)
    schedule_end(cluster, job)


def preempt_job(cluster: MockCluster, job_id: str) -> str:
    """Preempt `job_id` by the first applicable method in `preempt_order`. Return the result letter, or 000."""
    job = cluster.jobs.get(job_id)
    if job is None or job.end_time is not None:
        return "D"
    for method in cluster.scheduler_settings.get("preempt_order", "SCR") if job.state == "R" else "":
        if method == "S":
            suspend_job(cluster, job, by_scheduler=True)
            return "S"
        if method == "R" and job.attributes.get("Rerunable") != "False":
            requeue_job(cluster, job)
            return "Q"
        if method == "D":
            finish_job(cluster, job, KILLED_BY_SIGTERM)
            return "D"
    return "000"


def alter_job(cluster: MockCluster, job: MockJob, changes: Mapping[str, str]) -> None:
    admission.alter_job_attributes(cluster, job, changes)
    if job.state == "R" and job.substate == 42 and "Resource_List.walltime" in changes:
        schedule_end(cluster, job)


def delete_job(cluster: MockCluster, job: MockJob) -> None:
    if job.end_time is not None:
        raise MockRequestError(Failure.WRONG_STATE, "invalid state for job - COMPLETE")
    for target in reversed(job.subjobs or [job]):
        if target.state in ACTIVE_STATES:
            _kill_job(cluster, target)
        elif target.end_time is None:
            finish_job(cluster, target, None)


def purge_job(cluster: MockCluster, job: MockJob) -> None:
    """Apply TORQUE's `qdel -p` to `job`, which unlike a deletion also frees leaked allocations."""
    cluster.release_leaked_allocations(job)
    for target in job.subjobs or [job]:
        if target.end_time is None:
            finish_job(cluster, target, None)
        cluster.remove_job(target)


def _kill_job(cluster: MockCluster, job: MockJob) -> None:
    set_job_timer(cluster, job, KILL_SECONDS, lambda: finish_job(cluster, job, KILLED_BY_SIGTERM))


def finish_job(cluster: MockCluster, job: MockJob, exit_status: int | None) -> None:
    now = cluster.timers.get_time()
    if job.array and job.state in ACTIVE_STATES:
        job.array.running_count -= 1
    cluster.release_resources(job)
    job.timer_generation += 1
    job.suspended_seconds += now - (job.suspend_time or now)
    job.end_time, job.exit_status = now, exit_status
    if cluster.is_openpbs:
        cluster.set_state(job, "F" if job.index is None else "X", 92)
    else:
        cluster.set_state(job, "C", 59)
    admission.update_dependent_jobs(cluster, job)
    if job.array and job.index is not None:
        _handle_subjob_end(cluster, job)
    if not cluster.is_openpbs or job.index is None:
        _schedule_removal(cluster, [job, *job.subjobs] if cluster.is_openpbs else [job])
    if exit_status is not None:
        cluster.notify_scheduler(Trigger.JOB_ENDED)


def _handle_subjob_end(cluster: MockCluster, subjob: MockJob) -> None:
    array = subjob.array
    assert array is not None
    array.unfinished_count -= 1
    if not array.unfinished_count:
        finish_job(cluster, array.parent, None)
    while "l" not in subjob.holds and array.next_release_index < len(array.subjobs):
        successor = array.subjobs[array.next_release_index]
        array.next_release_index += 1
        if successor.end_time is None:
            successor.holds = successor.holds.replace("l", "")
            cluster.update_pending_state(successor)
            break


def _schedule_removal(cluster: MockCluster, jobs: list[MockJob]) -> None:
    def remove_jobs() -> None:
        for job in jobs:
            cluster.remove_job(job)

    settings = cluster.settings
    if not cluster.is_openpbs:
        retention_seconds = try_parse_amount(settings.get("keep_completed", "")) or 0
    elif is_true(settings.get("job_history_enable", "")):
        retention_seconds = parse_duration(settings.get("job_history_duration", "336:00:00"))
    else:
        retention_seconds = 0
    if retention_seconds:
        cluster.timers.call_later_scaled(retention_seconds, remove_jobs)
    else:
        remove_jobs()
