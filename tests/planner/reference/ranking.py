"""The reference planner's holds, limits and priorities, computed for one job at a time."""

from collections import Counter

from schedd.model.cluster import Cluster
from schedd.model.jobs import JobState
from schedd.model.reasons import ReasonCode
from schedd.model.requests import CORES, sum_by_node
from schedd.model.state import JobOverride
from schedd.policy.effective import resolve_policy
from schedd.policy.fairshare import FairshareUsage
from tests.planner.reference.urgency import MAX_COUNTED_WALLTIME, ReferenceUrgency


def measure_job(job, measure, seconds):
    if measure == "nodes":
        return len(sum_by_node(job.allocation))
    cores = sum(sum_by_node(job.allocation).values()) or job.request.get_total(CORES)
    sizes = {"jobs": 1, "walltime": seconds, CORES: cores, "core_seconds": cores * seconds}
    return sizes.get(measure, job.request.get_total(measure))


class ReferenceRanking:
    def __init__(self, nodes, queues, pending_jobs, active_jobs, config, state, now, wait_times):
        """`wait_times` is the result of `get_next_wait_times` in the previous iteration."""
        self.config, self.state, self.now, self.active_jobs = config, state, now, active_jobs
        self.total_cores = sum(dict(node.capacity)[CORES] for node in nodes)
        cluster, all_credentials = (
            Cluster(nodes, queues, (), ()),
            {job.credentials for job in pending_jobs + active_jobs},
        )
        self.policies = {credentials: resolve_policy(credentials, config, cluster) for credentials in all_credentials}
        self.fairshare_usage = FairshareUsage(config.fairshare, state, now)
        self.urgency = ReferenceUrgency(self) if config.scheduling.order == "urgency" else None
        self.used = Counter()
        for job in active_jobs:
            self.add_usage(job, max(job.start_time + job.walltime - now, 0))
        self.wait_start_times = {}
        for job in pending_jobs:
            start_time, pause_time = wait_times.get(job.id, (0, None))
            start_time += 0 if pause_time is None else now - pause_time
            self.wait_start_times[job.id] = max(start_time, job.submit_time, job.eligible_time)
            is_held = self.get_hold_code(job) in (ReasonCode.HELD, ReasonCode.START_TIME)
            if is_held and config.scheduling.wait_counts != "always":
                self.wait_start_times[job.id] = now

    def add_usage(self, job, seconds):
        for rule in self.policies[job.credentials].limits:
            self.used[str(rule.scope), rule.measure] += measure_job(job, rule.measure, seconds)

    def is_within_limits(self, job, soft):
        for rule in self.policies[job.credentials].limits:
            size = measure_job(job, rule.measure, job.walltime)
            if size and self.used[str(rule.scope), rule.measure] + size > (rule.soft if soft else rule.hard):
                return False
        return True

    def _get_override(self, job):
        return self.state.job_overrides.get(job.id, JobOverride())

    def has_system_priority(self, job):
        return self._get_override(job).system_priority > 0

    def get_wait_seconds(self, job):
        return max(self.now - self.wait_start_times[job.id], 0)

    def get_hold_code(self, job):
        if job.state is JobState.HELD:
            return ReasonCode.HELD
        if job.not_before > self.now:
            return ReasonCode.START_TIME
        if reason := self.policies[job.credentials].block_reason:
            return reason.code
        return ReasonCode.BATCH_HOLD if self._get_override(job).held_by else None

    def is_too_large(self, job):
        policy = self.policies[job.credentials]
        return any(
            measure_job(job, rule.measure, job.walltime) > rule.hard for rule in policy.job_limits + policy.limits
        )

    def get_max_start_count(self, job):
        if job.subjobs is None:
            return 1
        if job.subjobs.max_running is None:
            return job.subjobs.subjob_count
        active_count = sum(other.array_id == job.id for other in self.active_jobs)
        return min(job.subjobs.subjob_count, job.subjobs.max_running - active_count)

    def _compute_fairshare_score(self, job):
        usage, target = self.fairshare_usage, self.policies[job.credentials].targets[0]
        if self.config.fairshare.measure == "off" or not usage.total:
            return 0
        if target is None:
            return usage.get_tree_score(job.credentials.user)
        return target.value - usage.get_percent(f"user:{job.credentials.user}")

    def _compute_credential_points(self, job):
        weights, (user_priority, _, _, queue_priority, _) = (
            self.config.priority,
            self.policies[job.credentials].priorities,
        )
        points = user_priority * weights.user.weight + queue_priority * weights.queue.weight
        return points + self._compute_fairshare_score(job) * weights.fairshare.weight

    def compute_factor_points(self, job):
        """Return the points that determine the factor of `job` under `urgency`."""
        return self._compute_credential_points(job) + self._get_override(job).priority_offset

    def compute_priority(self, job):
        weights, override = self.config.priority, self._get_override(job)
        if override.system_priority:
            return 1e9 + override.system_priority
        if self.urgency:
            return self.urgency.compute_priority(job)
        if self.config.scheduling.order == "submitted":
            return override.priority_offset
        walltime, wait_seconds = min(job.walltime, MAX_COUNTED_WALLTIME), self.get_wait_seconds(job)
        expansion = (wait_seconds + walltime) / max(walltime, weights.shortest_walltime)
        service = wait_seconds / 60 * weights.queue_time.weight + expansion * weights.expansion.weight
        resources = job.request.get_total(CORES) * weights.cores.weight
        return min(int(self._compute_credential_points(job) + service + resources + override.priority_offset), 1e9)

    def get_next_wait_times(self, pending_jobs, paused_ids):
        """Return, by job id, when its wait began and when it was paused (None if it is not)."""
        if self.config.scheduling.wait_counts == "always":
            return {}
        paused_ids = paused_ids | {job.id for job in pending_jobs if not self.is_within_limits(job, soft=False)}
        return {
            job.id: (self.wait_start_times[job.id], self.now if job.id in paused_ids else None) for job in pending_jobs
        }
