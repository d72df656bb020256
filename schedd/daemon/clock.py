"""Correct the scheduler state for gaps in the wall clock. No I/O.

A gap is either downtime or a step of the clock. The time-dependent state is checkpointed at each gap, and restored if
a later step in the opposite direction shows that the clock was wrong.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from schedd.config.settings import Config
from schedd.model.clock import (
    CLOCK_TOLERANCE_SECONDS,
    ClockGap,
    find_expired_gaps,
    find_reverted_gaps,
    is_gap,
    remove_gaps,
)
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.jobs import PENDING_STATES
from schedd.model.reservations import Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    CORRECTED_START_TIMES,
    RESERVATIONS,
    FairshareCharge,
    PackedWaitTimes,
    SchedulerState,
    ShortJobCounter,
    UsageWindow,
)
from schedd.model.stored_names import store_as
from schedd.model.units import FOREVER
from schedd.policy.priority.short_jobs import revert_short_job_counts
from schedd.policy.reservations import strip_id_numbers

MAX_EXPIRED_RESERVATION_COUNT = 100
"""Not enforced while a gap can still be reverted."""


class UsageState(NamedTuple):
    windows: Mapping[int, UsageWindow]
    charged_until: int


class ClockCheckpoint(NamedTuple):
    """The time-dependent fields of the scheduler state at the start of `gap`."""

    gap: ClockGap
    usage: UsageState
    short_job_counters: Mapping[str, ShortJobCounter]
    wait_times: PackedWaitTimes
    corrected_start_times: Mapping[str, int]
    usage_after_gap: UsageState | None = None
    """Set once the gap has been charged. Later charges are for real time, and survive a revert."""


@store_as("last_time checkpoints expired_reservations")
class ClockState(NamedTuple):
    last_time: int = 0
    """The wall-clock time of the last iteration, or 0 if unknown."""
    checkpoints: tuple[ClockCheckpoint, ...] = ()
    expired_reservations: tuple[Reservation, ...] = ()
    """Admin reservations that apply again if the clock is set back to before their end."""

    def has_same_entries(self, other: ClockState) -> bool:
        """Return whether `other` differs at most in `last_time`, which alone does not require a write."""
        return self.checkpoints is other.checkpoints and self.expired_reservations is other.expired_reservations


class ClockUpdate:
    """Advances `state` and `clock_state` to `now`. The results are the attributes of the same names."""

    def __init__(
        self,
        state: SchedulerState,
        clock_state: ClockState,
        snapshot: Snapshot,
        config: Config,
        now: int,
        elapsed_seconds: float | None,
    ) -> None:
        """`elapsed_seconds` is the monotonic time since `clock_state.last_time`, or None after a restart."""
        self.state = state
        self.reverted_seconds = self.step_seconds = 0
        """The total length of the reverted gaps, and the size of any further step of the clock."""
        self._snapshot, self._config, self._now = snapshot, config, now
        self._last_time = clock_state.last_time or state.charged_until or now
        self._checkpoints = clock_state.checkpoints
        self._update_checkpoints()
        if self._has_gap():
            self._revert_gaps()
        if self._has_gap():
            self._add_gap(elapsed_seconds)
        self._prune_start_times()
        expired = clock_state.expired_reservations
        if now < clock_state.last_time:
            expired = self._restore_reservations(expired)
        expired = self._expire_reservations(expired)
        self.clock_state = ClockState(now, self._checkpoints, expired)

    def _has_gap(self) -> bool:
        return is_gap(self._last_time, self._now, self._config.server.poll_interval)

    def _get_gaps(self) -> list[ClockGap]:
        return [checkpoint.gap for checkpoint in self._checkpoints]

    def _get_usage(self) -> UsageState:
        return UsageState(self.state.usage, self.state.charged_until)

    def _update_checkpoints(self) -> None:
        if not self._checkpoints:
            return
        *older, newest = self._checkpoints
        if newest.usage_after_gap is None and self.state.charged_until >= newest.gap.end_time:
            self._checkpoints = (*older, newest._replace(usage_after_gap=self._get_usage()))
        if expired := find_expired_gaps(self._get_gaps(), self._last_time):
            self._checkpoints = tuple(entry for entry in self._checkpoints if entry.gap not in expired)

    def _revert_gaps(self) -> None:
        gaps = find_reverted_gaps(self._get_gaps(), self._last_time, self._now)
        if not gaps:
            return
        for checkpoint in reversed(self._checkpoints[-len(gaps) :]):
            usage = _revert_usage(self._get_usage(), checkpoint, self._config.fairshare.window)
            self.state = replace(
                self.state,
                usage=usage.windows,
                charged_until=usage.charged_until,
                short_job_counters=revert_short_job_counts(
                    checkpoint.short_job_counters, self.state.short_job_counters, checkpoint.gap
                ),
                wait_times=checkpoint.wait_times,
                corrected_start_times=checkpoint.corrected_start_times,
            )
        corrected = {
            job.id: start_time
            for job in self._snapshot.active.items
            if (start_time := remove_gaps(job.start_time, gaps, self._last_time)) != job.start_time
        }
        self._set_start_times({**corrected, **self.state.corrected_start_times})
        self.reverted_seconds = sum(gap.seconds for gap in gaps)
        self._checkpoints = self._checkpoints[: -len(gaps)]
        self._last_time -= self.reverted_seconds

    def _add_gap(self, elapsed_seconds: float | None) -> None:
        state, gap = self.state, ClockGap(self._last_time, self._now)
        self._checkpoints += (
            ClockCheckpoint(
                gap, self._get_usage(), state.short_job_counters, state.wait_times, state.corrected_start_times
            ),
        )
        if gap.seconds < 0:
            self._apply_step(gap.seconds)
        elif elapsed_seconds is not None and gap.seconds - elapsed_seconds > CLOCK_TOLERANCE_SECONDS:
            self._apply_step(gap.seconds - round(elapsed_seconds))

    def _apply_step(self, seconds: int) -> None:
        """Account for a step of the clock by `seconds`, which must not count as run time."""
        state, window_seconds = self.state, self._config.fairshare.window
        self.step_seconds = seconds
        # Usage windows and counters with future timestamps would not decay.
        window_offset = max(-seconds, 0) // window_seconds * window_seconds
        self.state = replace(
            state,
            usage={start_time - window_offset: window for start_time, window in state.usage.items()},
            charged_until=state.charged_until and state.charged_until + seconds,
            short_job_counters={
                user: counter._replace(update_time=min(counter.update_time, self._now))
                for user, counter in state.short_job_counters.items()
            },
        )
        self._set_start_times(
            {
                job.id: min(state.corrected_start_times.get(job.id, job.start_time), self._last_time) + seconds
                for job in self._snapshot.active.items
                if job.start_time
            }
        )

    def _set_start_times(self, start_times: Mapping[str, int]) -> None:
        """Store `start_times`, and exempt finished jobs with an end time in the future from a second charge."""
        finished = self._snapshot.finished
        rows = (finished.columns[JobColumn.END_TIME] > self._now).nonzero()[0].tolist()
        exempt = {finished.items[row].id: FOREVER for row in rows}
        self.state = replace(self.state, corrected_start_times={**start_times, **exempt})

    def _prune_start_times(self) -> None:
        jobs = self._snapshot.jobs
        self.state = self.state.apply_changes(
            CORRECTED_START_TIMES.delete_entry(job_id)
            for job_id in self.state.corrected_start_times
            if (job := jobs.get(job_id)) is None or job.state in PENDING_STATES
        )

    def _restore_reservations(self, expired: tuple[Reservation, ...]) -> tuple[Reservation, ...]:
        """Move those of `expired` that have not ended back into the state, and return the others."""
        for reservation in expired:
            if not _has_ended(reservation, self._now):
                name = next(name for name in _iterate_names(reservation) if name not in self.state.reservations)
                change = RESERVATIONS.set_entry(name, reservation._replace(name=name))
                self.state = self.state.apply_changes([change])
        return tuple(reservation for reservation in expired if _has_ended(reservation, self._now))

    def _expire_reservations(self, expired: tuple[Reservation, ...]) -> tuple[Reservation, ...]:
        """Remove the reservations that have ended from the state, and return `expired` extended by them."""
        ended = {name: entry for name, entry in self.state.reservations.items() if _has_ended(entry, self._now)}
        if not ended:
            return expired
        self.state = self.state.apply_changes(RESERVATIONS.delete_entry(name) for name in ended)
        return (*(expired if self._checkpoints else expired[-MAX_EXPIRED_RESERVATION_COUNT:]), *ended.values())


def _has_ended(reservation: Reservation, now: int) -> bool:
    return all(end_time <= now for _, end_time in reservation.intervals)


def _iterate_names(reservation: Reservation) -> Iterator[str]:
    """Yield the name of `reservation`, then alternatives in case `setres` has reused it."""
    yield reservation.name
    yield from (f"{strip_id_numbers(reservation.name)}.{index}" for index in count())


def _revert_usage(current: UsageState, checkpoint: ClockCheckpoint, window_seconds: int) -> UsageState:
    """Return the usage of `checkpoint`, plus what `current` has been charged since the end of its gap."""
    baseline, gap = checkpoint.usage_after_gap, checkpoint.gap
    if baseline is None:
        return checkpoint.usage
    windows = {start_time: dict(window) for start_time, window in checkpoint.usage.windows.items()}
    for start_time, window in current.windows.items():
        baseline_window = baseline.windows.get(start_time, {})
        corrected_time = max(start_time - gap.seconds, gap.start_time)
        for key, usage in window.items():
            if usage != (excluded := baseline_window.get(key, FairshareCharge())):
                target = windows.setdefault(corrected_time - corrected_time % window_seconds, {})
                raw, charged = target.get(key, FairshareCharge())
                target[key] = FairshareCharge(
                    raw + usage.raw - excluded.raw, charged + usage.charged - excluded.charged
                )
    charged_seconds = current.charged_until - baseline.charged_until
    return UsageState(windows, (checkpoint.usage.charged_until or gap.start_time) + charged_seconds)
