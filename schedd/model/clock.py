"""Gaps (discontinuities) of the wall clock between iterations, and their reversal by a later clock step.

After a restart, a clock that was set ahead is indistinguishable from downtime. Every gap therefore counts as
elapsed time, and state that accumulates over time keeps a checkpoint until the gap is reverted or expires.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

CLOCK_TOLERANCE_SECONDS = 300
"""A smaller difference is attributed to a slow iteration or to clock skew between hosts."""
MAX_GAP_COUNT = 8


class ClockGap(NamedTuple):
    """The timestamps of two consecutive iterations."""

    start_time: int
    end_time: int

    @property
    def seconds(self) -> int:
        """Negative if the clock was set back."""
        return self.end_time - self.start_time


def is_gap(last_time: int, now: int, poll_interval: int) -> bool:
    return not -CLOCK_TOLERANCE_SECONDS <= now - last_time <= poll_interval + CLOCK_TOLERANCE_SECONDS


def _iterate_corrected_times(gaps: Sequence[ClockGap], last_time: int) -> Iterator[tuple[ClockGap, int]]:
    """Yield `gaps`, newest first, each with `last_time` corrected for that gap and all later ones."""
    for gap in reversed(gaps):
        last_time -= gap.seconds
        yield gap, last_time


def find_expired_gaps(gaps: Sequence[ClockGap], last_time: int) -> list[ClockGap]:
    """Return the `gaps` that ended more than their own length before `last_time`, or exceed MAX_GAP_COUNT."""
    return [
        gap
        for index, (gap, corrected_time) in enumerate(_iterate_corrected_times(gaps, last_time))
        if index >= MAX_GAP_COUNT or corrected_time - gap.start_time > abs(gap.seconds)
    ]


def find_reverted_gaps(gaps: Sequence[ClockGap], last_time: int, now: int) -> list[ClockGap]:
    """Return the latest `gaps`, newest first, whose removal brings `last_time` closest to `now`."""
    times = [last_time, *(corrected_time for _, corrected_time in _iterate_corrected_times(gaps, last_time))]
    reverted_count = min(range(len(times)), key=lambda index: abs(now - times[index]))
    return [*reversed(gaps)][:reverted_count]


def remove_gaps(timestamp: int, gaps: Iterable[ClockGap], last_time: int) -> int:
    """Return `timestamp` corrected for those of `gaps` (newest first) that preceded it.

    `last_time` is the latest iteration's timestamp. The server's clock may or may not have had the same gaps.
    """
    for gap in gaps:
        margin = max(gap.seconds // 2, CLOCK_TOLERANCE_SECONDS)
        if gap.end_time - margin <= timestamp <= last_time + margin:
            timestamp = max(timestamp - gap.seconds, gap.start_time)
        last_time -= gap.seconds
    return timestamp
