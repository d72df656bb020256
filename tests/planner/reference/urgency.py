"""The reference planner's `urgency`. Any change to `schedd.policy.priority.urgency` must be repeated here."""

from math import inf, tanh

from schedd.model.requests import CORES, sum_by_node

MAX_COUNTED_WALLTIME = 100 * 86400 - 1


class ReferenceUrgency:
    def __init__(self, ranking):
        self.ranking, self.settings = ranking, ranking.config.urgency
        self.nodes = self.eligible_jobs = None
        """The planner sets these before it ranks any job."""

    def _count_short_jobs(self, user):
        count = 0
        for job in self.eligible_jobs:
            if job.credentials.user == user:
                count += 600 / (job.walltime + 600) * (job.subjobs.subjob_count if job.subjobs else 1)
        if counter := self.ranking.state.short_job_counters.get(user):
            count += 0.2 * (counter.job_count * 0.5 ** ((self.ranking.now - counter.update_time) / (3 * 86400)))
        return count

    def _compute_urgency(self, job):
        ranking, settings = self.ranking, self.settings
        width = job.request.get_total(CORES) * (settings.width_weight / max(ranking.total_cores, 1))
        age = ranking.get_wait_seconds(job) / settings.patience
        ratio = self._count_short_jobs(job.credentials.user) / settings.crowd if settings.crowd else 0
        factor = settings.max_factor ** tanh(ranking.compute_factor_points(job) / settings.factor_scale)
        return (age**4 + age + width + 1) / (1 + ratio * ratio * ratio) * factor

    def compute_priority(self, job):
        return min(self._compute_urgency(job) * 86400 / max(min(job.walltime, MAX_COUNTED_WALLTIME), 10), 1e9)

    def has_exceeded_protect_after(self, job):
        return self.ranking.get_wait_seconds(job) > self.settings.protect_after

    def _get_release_time(self, reserved_job, start_time, core_count):
        """Return when `core_count` cores that `reserved_job` can use will have been released after `start_time`."""
        nodes, now = self.nodes, self.ranking.now
        feasible_names = nodes.count_tasks(reserved_job, {name: nodes.capacity[name] for name in nodes.usable_names})
        releases = []
        for job in self.ranking.active_jobs:
            end_time = job.start_time + job.walltime
            end_time = end_time if end_time > now else now + max(now - end_time, 60)
            releases += [
                (end_time, cores) for name, cores in sum_by_node(job.allocation).items() if name in feasible_names
            ]
        for end_time, cores in sorted(releases):
            if end_time > start_time and (core_count := core_count - cores) <= 0:
                return end_time
        return inf

    def can_delay(self, job, reserved_job, start_time, is_oldest):
        """Return whether `job` may take nodes that are reserved for `reserved_job` from `start_time`."""
        if self.ranking.has_system_priority(reserved_job) or (
            is_oldest and self.has_exceeded_protect_after(reserved_job)
        ):
            return False
        slack = min(start_time - self.ranking.now, MAX_COUNTED_WALLTIME)
        max_delay = job.walltime - slack
        release_time = self._get_release_time(reserved_job, start_time, 4 * job.request.get_total(CORES))
        likely_delay = min(release_time - start_time, max_delay)
        cost = self._compute_urgency(reserved_job) * (max_delay / 16 + 15 / 16 * likely_delay)
        saving = self._compute_urgency(job) * (slack + 2 * min(reserved_job.walltime, MAX_COUNTED_WALLTIME))
        return job.walltime < MAX_COUNTED_WALLTIME and cost <= saving
