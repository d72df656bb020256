"""A slow, simple planner that defines what the real one must decide.

It tries every job, and makes each job reservation at once. It supports only requests of one chunk, and only
reservations of whole nodes.
"""

from collections import Counter
from dataclasses import dataclass

from schedd.model.jobs import ACTIVE_STATES, PENDING_STATES, Job
from schedd.model.reasons import ReasonCode
from schedd.model.units import UNLIMITED_WALLTIME
from tests.planner.reference.nodes import ReferenceNodes, ReferencePlacement, get_min_amounts
from tests.planner.reference.ranking import ReferenceRanking, measure_job


@dataclass(eq=False)
class ReferenceSoftReservation:
    """A job reservation under `urgency`, which a start may delay."""

    job: Job
    placement: ReferencePlacement | None = None
    slack: dict | None = None


def get_submit_order_key(job):
    return job.submit_time, int(job.id.partition("[")[0])


def requires_reservation(job):
    return job.request.reservation is not None


class ReferencePlanner:
    """The constructor plans. The results are `order`, `starts`, `job_reservations`, `reasons` and `wait_times`."""

    def __init__(self, nodes, queues, jobs, config, state, now, wait_times):
        self.settings, self.state, self.now = config.scheduling, state, now
        self.pending = sorted((job for job in jobs if job.state in PENDING_STATES), key=get_submit_order_key)
        active = [job for job in jobs if job.state in ACTIVE_STATES]
        self.nodes = ReferenceNodes(nodes, active, config, state, now)
        self.ranking = ranking = ReferenceRanking(nodes, queues, self.pending, active, config, state, now, wait_times)
        self.urgency = ranking.urgency
        self.block_codes = {job.id: code for job in self.pending if (code := self._get_block_code(job))}
        if self.urgency:
            self.urgency.nodes = self.nodes
            self.urgency.eligible_jobs = [job for job in self.pending if job.id not in self.block_codes]
        self.order = sorted(self.pending, key=lambda job: -ranking.compute_priority(job))
        self.queue = [job for job in self.order if job.id not in self.block_codes and not self._needs_down_nodes(job)]

        self.starts = []
        """The job id, the allocation, and whether the job was backfilled."""
        self.start_counts, self.reserved_placements = Counter(), {}
        self.soft_reservations, self.oldest = [], None
        self.is_backfilling = False
        while self._run_rank_order_phase():
            pass
        if self.settings.backfill == "best_fit" and self.is_backfilling:
            self._backfill_jobs(self.queue, soft=True)
        if self.settings.backfill != "none":
            self._backfill_jobs([job for job in self.queue if not ranking.is_within_limits(job, soft=True)], soft=False)

        self.reserved_placements |= {entry.job.id: entry.placement for entry in self._list_soft_reservations(None)}
        self.job_reservations = {
            job_id: (min(placement.start_time, UNLIMITED_WALLTIME), placement.allocation)
            for job_id, placement in self.reserved_placements.items()
        }
        self.reasons = {job.id: code for job in self.pending if (code := self._get_reason_code(job))}
        paused_ids = {job_id for job_id, code in self.block_codes.items() if code is not ReasonCode.DEFERRED}
        self.wait_times = ranking.get_next_wait_times(self.pending, paused_ids)

    def _get_block_code(self, job):
        if code := self.ranking.get_hold_code(job):
            return code
        if self.ranking.is_too_large(job):
            return ReasonCode.TOO_LARGE
        if not self.nodes.can_fit(job, self.nodes.capacity):
            return ReasonCode.UNSATISFIABLE
        if job.id in self.state.deferrals and self.state.deferrals[job.id].end_time > self.now:
            return ReasonCode.DEFERRED
        if self.ranking.get_max_start_count(job) <= 0 or not self.ranking.is_within_limits(job, soft=False):
            return ReasonCode.LIMIT
        return None

    def _needs_down_nodes(self, job):
        return not self.nodes.can_fit(job, {name: self.nodes.capacity[name] for name in self.nodes.usable_names})

    def _get_flags(self, job):
        return self.ranking.policies[job.credentials].flags

    def _is_fully_started(self, job):
        return self.start_counts[job.id] >= self.ranking.get_max_start_count(job)

    def _is_startable(self, job, soft=True):
        return not self._is_fully_started(job) and self.ranking.is_within_limits(job, soft)

    def _can_backfill(self, job):
        backfilled_count = sum(is_backfilled for _, _, is_backfilled in self.starts)
        return "no_backfill" not in self._get_flags(job) and not 0 < self.settings.backfill_depth <= backfilled_count

    def _run_rank_order_phase(self):
        """Return whether the phase must restart, as it does whenever the oldest job starts."""
        settings = self.settings
        self.is_backfilling, self.soft_reservations = False, []
        depths = {False: settings.reservation_depth, True: settings.reservation_depth}  # By `requires_reservation`.
        is_depth_exhausted = False
        for job in self.queue:
            while self._is_startable(job):
                uses_rank_order = settings.backfill == "first_fit" or not is_depth_exhausted
                if (not self.is_backfilling or (uses_rank_order and self._can_backfill(job))) and self._try_start(job):
                    if self._update_oldest(job):
                        return True
                    continue
                never_fits = settings.backfill == "none" and self.nodes.find_earliest_placement(job)[0] is None
                if not requires_reservation(job) and not never_fits:
                    self.is_backfilling = True
                    if settings.backfill == "none":
                        return False
                if depths[requires_reservation(job)] > 0 or "always_book" in self._get_flags(job):
                    depths[requires_reservation(job)] -= self._try_reserve(job)
                elif not requires_reservation(job) and "no_booking" not in self._get_flags(job):
                    is_depth_exhausted = True
                break
        return False

    def _backfill_jobs(self, jobs, soft):
        if self.settings.backfill == "best_fit":
            measure = "walltime" if self.settings.best_fit_measure == "seconds" else self.settings.best_fit_measure
            jobs = sorted(jobs, key=lambda job: -measure_job(job, measure, job.walltime))
        self.is_backfilling = True
        for job in jobs:
            while (
                job.id not in self.reserved_placements
                and self._is_startable(job, soft)
                and self._can_backfill(job)
                and self._try_start(job)
            ):
                self._update_oldest(job)

    def _try_start(self, job):
        if not (placement := self._find_placement(job)):
            return False
        self.nodes.start_job(placement)
        self.ranking.add_usage(job, job.walltime)
        subjob_indexes = job.subjobs and list(job.subjobs.iterate_indexes())
        started_job = job.create_subjob(subjob_indexes[self.start_counts[job.id]]) if job.subjobs else job
        self.start_counts[job.id] += 1
        self.starts.append((started_job.id, placement.allocation, self.is_backfilling))
        self.soft_reservations = [entry for entry in self.soft_reservations if entry.job is not job]
        for reservation in {*self.soft_reservations, self.oldest}:
            if reservation and reservation.placement and reservation.placement.start_time < placement.end_time:
                for name in reservation.slack.keys() & placement.amounts.keys():
                    reservation.slack[name].subtract(placement.amounts[name])
                    if any(reservation.slack[name][resource] < 0 for resource in placement.amounts[name]):
                        reservation.placement = None
        return True

    def _find_placement(self, job):
        """Place `job` around all soft reservations if possible, or else around those that it may not delay."""
        now, end_time = self.now, self.now + job.walltime
        reservations = [entry for entry in self._list_soft_reservations(job) if entry.job is not job]
        binding_reservations = [
            entry
            for entry in reservations
            if not self.urgency.can_delay(job, entry.job, entry.placement.start_time, entry is self.oldest)
        ]
        for respected_reservations in (reservations, binding_reservations):
            free = self.nodes.get_free(now, end_time)
            for reservation in respected_reservations:
                if reservation.placement.start_time < end_time:
                    free |= {name: get_min_amounts([free[name], slack]) for name, slack in reservation.slack.items()}
            if placement := self.nodes.place_job(job, now, free, self.nodes.get_free(now, now + 1)):
                return placement
        return None

    def _can_reserve(self, job):
        return self.settings.backfill != "none" and "no_booking" not in self._get_flags(job)

    def _try_reserve(self, job):
        if not self._can_reserve(job):
            return False
        if self.urgency:
            reservation = self.oldest if self.oldest and self.oldest.job is job else ReferenceSoftReservation(job)
            self.soft_reservations += [reservation] if self._ensure_placement(reservation) else []
            return reservation.placement is not None
        placement, _ = self.nodes.find_earliest_placement(job)
        if placement:
            self.nodes.add_claim(placement)
            self.reserved_placements[job.id] = placement
        return placement is not None

    def _ensure_placement(self, reservation):
        if reservation.placement is None:
            reservation.placement, free = self.nodes.find_earliest_placement(reservation.job)
            if reservation.placement:
                reservation.slack = {name: free[name] for name in reservation.placement.amounts}
                for name, amounts in reservation.placement.amounts.items():
                    reservation.slack[name].subtract(amounts)
        return reservation.placement is not None

    def _update_oldest(self, started_job):
        """Drop the oldest job's reservation if it is no longer needed. Return whether `started_job` is that job."""
        oldest_job = self.oldest and self.oldest.job
        if oldest_job and (oldest_job is started_job or not self._is_startable(oldest_job)):
            self.oldest = None
        return oldest_job is started_job

    def _find_oldest(self):
        if self.oldest and self._ensure_placement(self.oldest):
            return self.oldest
        for job in sorted(self.pending, key=lambda job: -self.ranking.get_wait_seconds(job)):
            if (
                job in self.queue
                and self._can_reserve(job)
                and self._is_startable(job)
                and not requires_reservation(job)
                and "no_backfill" not in self._get_flags(job)
            ):
                existing = (entry for entry in self.soft_reservations if entry.job is job)
                if self._ensure_placement(reservation := next(existing, ReferenceSoftReservation(job))):
                    return reservation
        return None

    def _list_soft_reservations(self, job):
        """Return the soft reservations that `job` must consider, or all if `job` is None."""
        if not self.urgency:
            return []
        reservations = [entry for entry in self.soft_reservations if self._ensure_placement(entry)]
        if (job and self.ranking.has_system_priority(job)) or not self.settings.reservation_depth:
            return reservations
        self.oldest = self._find_oldest()
        if self.oldest and self.oldest.job is job and self.urgency.has_exceeded_protect_after(job):
            return [entry for entry in reservations if self.ranking.has_system_priority(entry.job)]
        if self.oldest and self.oldest.job is job:
            return [entry for entry in reservations if entry.placement.start_time > self.now]
        return reservations if self.oldest in (None, *reservations) else [*reservations, self.oldest]

    def _get_reason_code(self, job):
        nodes, now = self.nodes, self.now
        if job.id in self.block_codes:
            return self.block_codes[job.id]
        if self._is_fully_started(job):
            return ReasonCode.LIMIT if job.subjobs and job.subjobs.subjob_count > self.start_counts[job.id] else None
        if not self.ranking.is_within_limits(job, soft=self.settings.backfill == "none"):
            return ReasonCode.LIMIT
        if self._needs_down_nodes(job):
            return ReasonCode.NODES_DOWN
        if requires_reservation(job) and all(nodes.is_closed_now(job, name) for name in nodes.capacity):
            return ReasonCode.RESERVATION
        if nodes.can_fit(job, nodes.idle) and not nodes.can_fit(job, nodes.select_open_nodes(job, nodes.idle, now)):
            return ReasonCode.RESERVATION
        if job.id in self.reserved_placements and self.reserved_placements[job.id].start_time > now:
            return ReasonCode.JOB_RESERVATION
        return ReasonCode.PRIORITY if nodes.can_fit(job, nodes.idle) else ReasonCode.RESOURCES
