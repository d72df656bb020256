"""Keeps the history correct across gaps in the wall clock."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from schedd.control.history.delays import DelayHistory
from schedd.control.history.store import JsonSection
from schedd.control.history.totals import TotalsHistory
from schedd.control.history.utilization import UtilizationSeries
from schedd.control.history.waits import WaitHistory
from schedd.model.clock import ClockGap, find_expired_gaps, find_reverted_gaps, is_gap


class _Checkpoint(NamedTuple):
    start_time: int
    serials_by_reason: Mapping[str, Sequence[int]]
    delay_records: Mapping[str, Any]


class GapTracker:
    def __init__(
        self, waits: WaitHistory, delays: DelayHistory, series: UtilizationSeries, totals: TotalsHistory
    ) -> None:
        self.checkpoints: JsonSection[int, _Checkpoint] = JsonSection(_Checkpoint._make)
        """By the end time of each gap that can still be reverted, oldest first."""
        self._wait_history, self._delay_history, self._utilization, self._totals = waits, delays, series, totals

    @property
    def gaps(self) -> list[ClockGap]:
        return [ClockGap(entry.start_time, end_time) for end_time, entry in self.checkpoints.values.items()]

    def follow_clock(self, last_time: int, now: int, poll_interval: int) -> int:
        """Handle any gap between `last_time` and `now`, and return `last_time` on the present clock."""
        for gap in find_expired_gaps(self.gaps, last_time):
            self._totals.close_gap(gap, revert=False)
            self.checkpoints.remove_entry(gap.end_time)
        if is_gap(last_time, now, poll_interval):
            for gap in find_reverted_gaps(self.gaps, last_time, now):
                self._revert_gap(gap)
                last_time -= gap.seconds
        if not is_gap(last_time, now, poll_interval):
            return last_time
        checkpoint = _Checkpoint(
            last_time, self._wait_history.get_serials_by_reason(), dict(self._delay_history.values)
        )
        self.checkpoints.set_entry(now, checkpoint)
        if now < last_time:
            self._wait_history.shift_times(now - last_time)
        return min(last_time, now)

    def _revert_gap(self, gap: ClockGap) -> None:
        checkpoint = self.checkpoints.values[gap.end_time]
        self.checkpoints.remove_entry(gap.end_time)
        if gap.seconds < 0:
            self._wait_history.shift_times(-gap.seconds)
        else:
            self._wait_history.revert_gap(gap, checkpoint.serials_by_reason)
            self._utilization.revert_gap(gap)
        self._delay_history.restore_records(checkpoint.delay_records)
        self._totals.close_gap(gap, revert=True)
