"""Keep each pending job's reason in its `comment` attribute, which qstat shows.

Updates are computed from the comments that the server reports, so a restart rewrites nothing. A comment that a person
wrote (a manual comment) is never replaced.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from schedd.daemon.comment_author import format_comment, is_generated, is_manual
from schedd.daemon.sender import SendResult, is_server_failure
from schedd.formatting.reasons import format_deferral, format_reason
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.jobs import PENDING_STATES, JobState
from schedd.model.plan import Plan, StartAction
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.snapshot import Snapshot
from schedd.model.state import Deferral
from schedd.model.units import UNLIMITED_WALLTIME

MAX_COMMENTS_PER_ITERATION = 100
MAX_WRITE_ATTEMPTS = 3
_MAX_FOLLOW_UP_COUNT = MAX_COMMENTS_PER_ITERATION // 2
_UNKNOWN_ESTIMATE = -1
_TEXT_CACHE_SECONDS = 900
"""Cached text can depend on the local date, and midnight in every time zone is a multiple of 15 minutes."""
_RESTORABLE_STATES = PENDING_STATES | {JobState.RUNNING}


class CommentUpdate(NamedTuple):
    """Arguments of `ResourceManager.set_comment`."""

    job_id: str
    text: str | None
    estimated_start_time: int | None = None
    serial: int | None = None
    """The job's `JobColumn.SERIAL`, if the next snapshot is to verify the write."""


class CommentUpdater:
    def __init__(self) -> None:
        self.abandoned_job_ids: list[str] = []
        """The jobs that reached `MAX_WRITE_ATTEMPTS` in the last call of `select_updates`."""
        self._text_cache: dict[PendingReason | None, str] = {}
        self._text_cache_key: tuple[ZoneInfo, int] | None = None
        self._unverified_updates: list[CommentUpdate] = []
        self._failure_counts: Counter[int] = Counter()
        self._abandoned_serials = np.zeros(0, np.int64)
        self._estimates: dict[str, int] = {}
        self._manual_hashes = np.zeros(0, np.int64)
        """Hashes of the pending jobs' manual comments, so that each is classified only once."""
        self._follow_ups: deque[tuple[str, str]] = deque(maxlen=100 * MAX_COMMENTS_PER_ITERATION)
        """(job id, comment before a start or hold). TORQUE leaves the pending reason on a running job, which must be
        cleared; OpenPBS overwrites a manual comment, which must be restored."""
        self._new_follow_ups: list[tuple[str, str]] = []
        """Follow-ups for this iteration's requests, whose effect only the next snapshot shows."""

    def record_starts(self, starts: Iterable[StartAction]) -> None:
        # OpenPBS allows changing the comment of an array, but not that of a subjob.
        comments = {
            job.id if is_generated(job.comment) else job.array_id or job.id: job.comment
            for job in (start.job for start in starts)
            if job.comment
        }
        self._new_follow_ups += comments.items()

    def record_results(self, updates: Iterable[CommentUpdate], results: Iterable[SendResult]) -> None:
        """Record the `results` of sending the `updates` that `select_updates` returned."""
        self._unverified_updates = []
        for update, failure in zip(updates, results, strict=True):
            should_retry = is_server_failure(failure)
            if not should_retry:
                self._unverified_updates.append(update)
            if update.text is None:
                if should_retry:
                    self._estimates[update.job_id] = _UNKNOWN_ESTIMATE
            elif not is_generated(update.text) and (should_retry or failure is None):
                # Another start may overwrite the restored text, so keep it until a snapshot shows it.
                self._follow_ups.append((update.job_id, update.text))

    def select_deferral_updates(
        self, plan: Plan, time_zone: ZoneInfo, deferrals: Mapping[str, Deferral]
    ) -> list[CommentUpdate]:
        """Return the updates that report new `deferrals`, for the jobs without a manual comment."""
        previous_texts = dict(self._follow_ups)
        updates = []
        for job_id, deferral in deferrals.items():
            job = plan.snapshot.jobs.get(job_id)
            texts = (job.comment if job else "", previous_texts.get(job_id, ""))
            if (manual_text := next((text for text in texts if not is_generated(text)), None)) is None:
                updates.append(CommentUpdate(job_id, format_comment(format_deferral(deferral, time_zone, plan.now))))
            elif deferral.held:
                self._new_follow_ups.append((job_id, manual_text))
        return updates

    def select_updates(
        self, plan: Plan, time_zone: ZoneInfo, deferrals: Mapping[str, Deferral], skipped_job_ids: Collection[str]
    ) -> list[CommentUpdate]:
        """Return the follow-ups, then updates for outdated comments in priority order, omitting `skipped_job_ids`."""
        snapshot = plan.snapshot
        serials, comment_hashes = (
            snapshot.pending.columns[JobColumn.SERIAL],
            snapshot.pending.columns[JobColumn.COMMENT],
        )
        self._verify_previous_writes(snapshot)
        updates = self._select_follow_ups(snapshot)

        reasons, reason_ids = plan.pending_reasons
        texts = self._format_reasons(reasons, time_zone, plan.now)
        expected_hashes = np.fromiter(map(hash, texts), np.int64, len(texts))[reason_ids]
        hold_texts = {}
        for job_id, deferral in deferrals.items():
            if deferral.held and (row := snapshot.find_pending_row(job_id)) is not None:
                hold_texts[row] = format_comment(format_deferral(deferral, time_zone, plan.now))
                expected_hashes[row] = hash(hold_texts[row])

        outdated_mask = (expected_hashes != comment_hashes) & (reason_ids != 0)
        for job_id in (*skipped_job_ids, *(update.job_id for update in updates)):
            if (row := snapshot.find_pending_row(job_id)) is not None:
                outdated_mask[row] = False
        abandoned_mask, self._abandoned_serials = _intersect_cache(serials, self._abandoned_serials)
        outdated_mask &= ~abandoned_mask
        manual_mask, self._manual_hashes = _intersect_cache(comment_hashes, self._manual_hashes)

        new_manual_hashes = []
        for row in plan.order[(outdated_mask & ~manual_mask)[plan.order]]:
            if len(updates) >= MAX_COMMENTS_PER_ITERATION:
                break
            job, reason_id = snapshot.pending.items[row], reason_ids[row]
            if is_manual(job.comment, text := hold_texts.get(row, texts[reason_id])):
                manual_mask[row] = True
                new_manual_hashes.append(hash(job.comment))
            else:
                estimate = self._update_estimate(job.id, reasons[reason_id])
                updates.append(CommentUpdate(job.id, text, estimate, int(serials[row])))
        if new_manual_hashes:
            self._manual_hashes = np.append(self._manual_hashes, new_manual_hashes)
        estimates = self._iterate_estimates(plan, manual_mask & outdated_mask)
        return [*updates, *islice(estimates, MAX_COMMENTS_PER_ITERATION - len(updates))]

    def _iterate_estimates(self, plan: Plan, manual_mask: Mask) -> Iterator[CommentUpdate]:
        """Yield updates of only the estimated start time for the jobs in `manual_mask`, where it has changed."""
        if not manual_mask.any():
            return
        reasons, reason_ids = plan.pending_reasons
        reserved_job_ids = [job_reservation.job.id for job_reservation in plan.job_reservations]
        for job_id in dict.fromkeys([*reserved_job_ids, *self._estimates]):
            if (row := plan.snapshot.find_pending_row(job_id)) is not None and manual_mask[row]:
                previous_estimate = self._estimates.get(job_id)
                if (estimate := self._update_estimate(job_id, reasons[reason_ids[row]])) != previous_estimate:
                    yield CommentUpdate(job_id, None, estimate)

    def _format_reasons(self, reasons: Iterable[PendingReason | None], time_zone: ZoneInfo, now: int) -> list[str]:
        cache_key = time_zone, now // _TEXT_CACHE_SECONDS
        cache = self._text_cache if cache_key == self._text_cache_key else {}
        texts = [
            cache.get(reason) or format_comment(format_reason(reason, time_zone, now)) if reason else ""
            for reason in reasons
        ]
        self._text_cache, self._text_cache_key = dict(zip(reasons, texts, strict=True)), cache_key
        return texts

    def _verify_previous_writes(self, snapshot: Snapshot) -> None:
        """Count each comment that `snapshot` does not show as a failure, whether it was refused, lost or altered."""
        failure_counts: Counter[int] = Counter()
        self.abandoned_job_ids = []
        for job_id, text, _, serial in self._unverified_updates:
            job = snapshot.jobs.get(job_id)
            if job is not None and serial is not None and job.comment != text:
                failure_counts[serial] = self._failure_counts[serial] + 1
                if failure_counts[serial] >= MAX_WRITE_ATTEMPTS:
                    self.abandoned_job_ids.append(job_id)
                    self._abandoned_serials = np.append(self._abandoned_serials, serial)
        self._failure_counts, self._unverified_updates = failure_counts, []
        self._estimates = {job_id: time for job_id, time in self._estimates.items() if job_id in snapshot.jobs}

    def _update_estimate(self, job_id: str, reason: PendingReason | None) -> int | None:
        """Return the estimated start time to send: the job reservation's, 0 to clear an old one, or None."""
        if reason is not None and reason.code is ReasonCode.JOB_RESERVATION and reason.value < UNLIMITED_WALLTIME:
            self._estimates[job_id] = int(reason.value)
            return self._estimates[job_id]
        return None if self._estimates.pop(job_id, None) is None else 0

    def _select_follow_ups(self, snapshot: Snapshot) -> list[CommentUpdate]:
        """Return updates that clear the reasons of running jobs and restore overwritten manual comments."""
        updates: list[CommentUpdate] = []
        for _ in range(len(self._follow_ups)):
            job_id, text = self._follow_ups.popleft()
            job = snapshot.jobs.get(job_id)
            if job is None:
                continue
            if job.state is JobState.STARTING or len(updates) >= _MAX_FOLLOW_UP_COUNT:
                self._follow_ups.append((job_id, text))
            elif is_generated(text):
                if job.state is JobState.RUNNING and job.comment == text:
                    updates.append(CommentUpdate(job_id, ""))
            elif is_generated(job.comment) and job.state in _RESTORABLE_STATES:
                updates.append(CommentUpdate(job_id, text))
        self._follow_ups += self._new_follow_ups
        self._new_follow_ups = []
        return updates


def _intersect_cache(values: Ints, cached_values: Ints) -> tuple[Mask, Ints]:
    """Return the mask of `values` that are in `cached_values`, and the cached values that are still in use."""
    mask = np.isin(values, cached_values) if len(cached_values) else np.zeros(len(values), np.bool_)
    return mask, np.unique(values[mask])
