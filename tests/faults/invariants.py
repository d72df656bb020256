"""Safety invariants, checked against the mock's own records rather than the daemon's snapshots.

The server cannot be locked between a poll and a request. A request is therefore exempt from a check only if an admin
changed one of its inputs after the start of the poll on which it was based.
"""

from collections import Counter
from dataclasses import dataclass

import trio

from protocol import requests
from schedd.model.state import TOTAL
from schedd.policy.start_failures import list_retry_times

ALL_JOBS = "all jobs"
_STOP_REQUESTS = (requests.DeleteJob, requests.DeleteJobList, requests.RerunJob, requests.PreemptJobs)


class InvariantViolationError(AssertionError):
    pass


@dataclass(eq=False)
class JobRun:
    """One run of a job. Times are on trio's clock, which clock steps do not affect."""

    cores: int
    start_time: float
    end_time: float | None = None
    last_listed_time: float | None = None
    end_detected_time: float | None = None
    """The time of the next iteration if the server purged the job when it ended, otherwise `end_time`."""
    was_suspended: bool = False
    has_preemptor: bool = False
    """Whether a job that may preempt was queued during this run."""


def count_cores(job):
    return sum(job.placement.values())


class InvariantChecker:
    def __init__(self, harness, site):
        self.harness, self.site, self.server = harness, site, harness.server
        self.violations = []
        self.faults_cleared = self._nodes_listed_after_faults = self._is_idle_with_queued_jobs = False
        self.batch_holds = set()
        self.reservations = {}
        """The admin reservations that the daemon has acknowledged."""
        self.forced_job_ids = set()
        """Jobs that `qrun` has asked schedd to start, overriding limits and batch holds."""
        self.clock_steps = []
        self.delay_faults = []
        self._changed_ids, self._previously_changed_ids = set(), set()
        self._closed_nodes = set()
        self._runs, self._listed_runs = {}, []
        self._first_iteration_time = self._listing_time = None
        self._starting_job = None
        self.server.watch(self._check_request)
        harness.observers.append(self._check_iteration)
        self._track_runs()

    def check_invariant(self, condition, message, *details):
        if not condition:
            self.violations.append(f"{message}: {' '.join(map(str, details))} at {trio.current_time():.0f} s")

    def record_admin_change(self, job_id):
        """Record that an admin has changed `job_id`, which may be `ALL_JOBS`."""
        self._changed_ids.add(job_id)

    def _track_runs(self):
        cluster = self.server.cluster
        set_state = cluster.set_state

        def track_state(job, state, *arguments):
            previous_state, run = job.state, self._runs.get((job, job.start_count))
            set_state(job, state, *arguments)
            if state == "R" and run is None:
                self._runs[job, job.start_count] = JobRun(count_cores(job), trio.current_time())
                if job is self._starting_job:
                    self._check_start(job)
            elif run and state == "S":
                run.was_suspended = True
            elif run and previous_state in "RSE" and state not in "RSE":
                run.end_time = trio.current_time()

        cluster.set_state = track_state

    def _check_request(self, request):
        self._check_mock_violations()
        self._starting_job = None
        if isinstance(request, requests.StatusNode):
            self._changed_ids, self._previously_changed_ids = set(), self._changed_ids
            self._closed_nodes = {name for name in self.site.nodes if self.server.get_node(name).flags}
            # A delayed list may show a node as down that has come back since.
            self._nodes_listed_after_faults = self.faults_cleared
        elif isinstance(request, requests.StatusJob | requests.SelectStatus):
            if not getattr(request, "name", ""):
                self._listed_runs = [run for run in self._runs.values() if run.end_time is None]
                self._listing_time = trio.current_time()
                queued = self.server.list_jobs("Q")
                # TORQUE 2.5 refuses the subjobs of an array whose failed starts have used up its slots.
                startable = [
                    job
                    for job in queued
                    if self.server.cluster.is_torque_6
                    or not (job.array and 0 < (job.array.slot_limit or 0) <= job.array.running_count)
                ]
                # A `qrun` over an array's slot limit leaves cores allocated, so that cluster is not idle.
                is_idle = not self._listed_runs and not any(job.leaked_allocations for job in queued)
                self._is_idle_with_queued_jobs = self._nodes_listed_after_faults and startable and is_idle
                for run in self._listed_runs:
                    run.has_preemptor |= any(job.queue == "urgent" for job in queued)
        elif isinstance(request, requests.RunJob):
            job = self._starting_job = self.server.get_job(request.job)
            self.check_invariant(job.state not in "RSE" or self._is_changed_since_poll(job), "started twice", job.id)
            self.check_invariant(
                job.state not in "HW" or self._is_changed_since_poll(job), "started while held", job.id
            )
            is_held = job.id in self.batch_holds - self.forced_job_ids
            self.check_invariant(not is_held or self._is_changed_since_poll(job), "started under sethold", job.id)
        elif isinstance(request, _STOP_REQUESTS) or getattr(request, "signal", "resume") != "resume":
            for job_id in getattr(request, "jobs", None) or [request.job]:
                self._check_stop(self.server.get_job(job_id), request)

    def _is_changed_since_poll(self, job):
        return not self._changed_ids.isdisjoint({ALL_JOBS, job.id, job.array and job.array.parent.id})

    def _check_mock_violations(self):
        """Check the violations that the mock recorded, except starts on a node that went down after the poll."""
        violations = self.server.cluster.violations
        while violations:
            kind, job_id, detail, *_ = violations.popleft()
            if kind == "unavailable_node":
                continue
            job = self.server.cluster.jobs.get(job_id) or self.server.cluster.purged_jobs.get(job_id)
            # A reservation's nodes can be in use by a job that an admin started or that overran its walltime.
            self.check_invariant(job is None or self._is_changed_since_poll(job), kind, job_id, detail)

    def _check_start(self, job):
        self._starting_job = None
        self.check_invariant(self._closed_nodes.isdisjoint(job.placement), "started on a closed node", job.id)
        if self._is_changed_since_poll(job):
            return
        site, running = self.site, self.server.list_jobs("R")
        user_jobs = [other for other in running if other.user == job.user]
        limits = [
            ("a user's jobs", len(user_jobs), site.max_user_jobs),
            ("a user's cores", sum(map(count_cores, user_jobs)), site.max_user_cores),
            (
                "a queue's jobs",
                sum(other.queue == "batch" for other in running),
                job.queue == "batch" and site.max_queue_jobs,
            ),
            ("an array's slots", job.array and job.array.running_count, job.array and job.array.slot_limit),
        ]
        for name, used, limit in limits:
            self.check_invariant(
                not limit or used <= limit or job.id in self.forced_job_ids, f"over the limit on {name}", job.id
            )

        allocations = [allocation for other in self.server.list_jobs("RSE") for allocation in other.allocations]
        for node, amounts in job.allocations:
            memory = sum(allocation.amounts.get("mem", 0) for allocation in allocations if allocation.node is node)
            self.check_invariant(
                not amounts.get("mem") or memory <= node.capacity["mem"], "memory overcommitted", job.id
            )

        start_time = self.harness.daemon.last_result.plan.now
        end_time = start_time + (job.walltime or 10**9)
        for reservation in filter(None, [site.standing_reservation, *self.reservations.values()]):
            [(reservation_start, reservation_end)], [(node, _)] = reservation.intervals, reservation.nodes
            overlaps = (
                job.user != "carol"
                and node in job.placement
                and start_time < reservation_end
                and reservation_start < end_time
            )
            self.check_invariant(not overlaps, "started into a reservation", job.id, reservation.name)
        for reservation in self.server.cluster.reservations.values():
            reservation_start = reservation.start_times[0]
            nodes = {allocation.node.name for allocation in reservation.allocations}
            overlaps = (
                nodes & job.placement.keys()
                and start_time < reservation_start + reservation.duration
                and reservation_start < end_time
            )
            self.check_invariant(not overlaps, "started into the server's reservation", job.id, reservation.id)

    def _check_stop(self, job, request):
        site = self.site
        # Stops are sent in the background, so the next poll may have begun.
        if job.state not in "RS" or {ALL_JOBS, job.id} & (self._changed_ids | self._previously_changed_ids):
            return
        if isinstance(request, requests.DeleteJob | requests.DeleteJobList):
            is_allowed = None not in (site.overrun_seconds, job.walltime)
            is_allowed = (
                is_allowed and job.get_elapsed_seconds(self.server.get_time()) > job.walltime + site.overrun_seconds
            )
            self.check_invariant(is_allowed, "cancelled without cause", job.id)
            return
        has_preemptor = self._runs[job, job.start_count].has_preemptor
        self.check_invariant(
            site.preemption_method and has_preemptor and job.queue == "batch", "preempted without cause", job.id
        )
        if not isinstance(request, requests.PreemptJobs):
            is_requeue = isinstance(request, requests.RerunJob)
            self.check_invariant(is_requeue == (site.preemption_method == "requeue"), "wrong preemption method", job.id)
            self.check_invariant(
                not is_requeue or job.attributes["Rerunable"] == "True", "requeued without cause", job.id
            )

    def _check_iteration(self, result, report):
        if self._first_iteration_time is None:
            self._first_iteration_time = trio.current_time()
        for run in self._listed_runs:
            run.last_listed_time = self._listing_time
        for (job, _), run in self._runs.items():
            is_detected = (
                run.end_time is not None and run.end_time <= self._listing_time and run not in self._listed_runs
            )
            if is_detected and run.end_detected_time is None:
                is_purged = self.server.dialect.framed or job.id not in self.server.cluster.jobs
                run.end_detected_time = trio.current_time() if is_purged else run.end_time
        state, now = result.state, result.plan.now
        possible_blockers = [
            state.unconfirmed_starts,
            state.job_overrides,
            state.job_reservations,
            result.plan.reservations,
            result.plan.actions,
        ]
        if (
            self._is_idle_with_queued_jobs
            and not any(possible_blockers)
            and max(list_retry_times(state), default=now) <= now
        ):
            self.check_invariant(False, "jobs wait on an idle cluster")

    def check_usage(self, state):
        """Check that `state` charges each run at least until it was last listed, and at most until its end was seen."""
        min_usage, max_usage, charged = Counter(), Counter(), Counter()
        # A delayed reply lists jobs that have since ended, and a forward clock step can be charged as run time.
        tolerance_seconds = sum(fault.hit_count * fault.spec.seconds for fault in self.delay_faults)
        tolerance_seconds += sum(step for step in self.clock_steps if step > 0)
        for (job, _), run in self._runs.items():
            for key in (TOTAL, f"user:{job.user}"):
                max_usage[key] += run.cores * (run.end_detected_time - run.start_time + tolerance_seconds + 2)
                if run.last_listed_time is not None and not run.was_suspended and min(self.clock_steps, default=0) >= 0:
                    min_usage[key] += run.cores * (
                        run.last_listed_time - max(run.start_time, self._first_iteration_time) - 2
                    )
        for window in state.usage.values():
            charged.update({key: usage.raw for key, usage in window.items()})
        for key in max_usage.keys() | {key for key in charged if key.startswith("user:")}:
            self.check_invariant(
                charged[key] <= max_usage[key], "usage overcharged", key, charged[key], ">", max_usage[key]
            )
            self.check_invariant(charged[key] >= min_usage[key], "usage lost", key, charged[key], "<", min_usage[key])

    def raise_violations(self):
        self._check_mock_violations()
        if self.violations:
            raise InvariantViolationError("\n".join(self.violations))
