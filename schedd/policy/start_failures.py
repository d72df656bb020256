"""Restricts jobs after failed starts, so that failing jobs do not keep the nodes from the others."""

from collections import defaultdict
from collections.abc import Iterator

from schedd.model.columnar.table import Mask
from schedd.model.jobs import Job
from schedd.model.requests import CORES
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.policy.context import SchedulingContext

RETRY_DELAY_SECONDS = 30
_DEMOTION_SECONDS = 60
_DEMOTION_JOB_THRESHOLD = 3


def find_excluded_nodes(snapshot: Snapshot, state: SchedulerState, now: int) -> Iterator[tuple[int, frozenset[str]]]:
    """Yield the row of each job that a node has refused, with the nodes that it may not use at `now`.

    Those are the nodes that refused it, and those on which a job of its user has just failed. After its second
    failure, they include the nodes on which any job has just failed, unless only faulty nodes have refused it.
    """
    failed_user_by_node = {
        node: backoff.user
        for node, backoff in state.node_backoffs.items()
        if now < backoff.failure_time + RETRY_DELAY_SECONDS
    }
    faulty_nodes = {node for node, backoff in state.node_backoffs.items() if backoff.confirmed}
    for job_id, deferral in state.deferrals.items():
        if deferral.retry_times and deferral.end_time <= now and (row := snapshot.find_pending_row(job_id)) is not None:
            user = snapshot.pending.items[row].credentials.user
            nodes = [node for node, retry_time in deferral.retry_time_by_node.items() if now < retry_time]
            is_suspect = deferral.failure_count > 1 and not faulty_nodes.issuperset(deferral.refused_by)
            nodes += [node for node, name in failed_user_by_node.items() if name == user or is_suspect]
            if nodes:
                yield row, frozenset(nodes)


def list_retry_times(state: SchedulerState) -> Iterator[int]:
    """Yield every time at which a restriction from a failed start in `state` ends."""
    for backoff in state.node_backoffs.values():
        yield backoff.end_time
        yield backoff.failure_time + RETRY_DELAY_SECONDS
    for deferral in state.deferrals.values():
        yield deferral.end_time
        yield from deferral.retry_times


def find_demoted_rows(context: SchedulingContext) -> Mask | None:
    """Return the jobs that resemble several which have just failed, or None if there are none.

    A job resembles them if it has the same user and no more cores. Such jobs are considered last, because trying each
    of them first would delay every other user. The failed jobs keep their rank until one of them fails again: their
    retry shows whether a node was at fault.
    """
    snapshot, deferrals = context.snapshot, context.state.deferrals
    failed_jobs: defaultdict[str, list[Job]] = defaultdict(list)
    for job_id, deferral in deferrals.items():
        if context.now < deferral.failure_time + _DEMOTION_SECONDS and (job := snapshot.jobs.get(job_id)):
            failed_jobs[job.credentials.user].append(job)
    max_cores, exempt_rows = {}, []
    for user, jobs in failed_jobs.items():
        if len(jobs) >= _DEMOTION_JOB_THRESHOLD:
            max_cores[user] = max(job.request.get_total(CORES) for job in jobs)
            if all(deferrals[job.id].failure_count == 1 for job in jobs):
                exempt_rows += [row for job in jobs if (row := snapshot.find_pending_row(job.id)) is not None]
    if not max_cores:
        return None
    max_cores_by_policy = context.policies.build_column(lambda policy: max_cores.get(policy.job_credentials.user, -1))
    is_demoted: Mask = context.cores <= max_cores_by_policy[context.policy_ids]
    is_demoted[exempt_rows] = False
    return is_demoted
