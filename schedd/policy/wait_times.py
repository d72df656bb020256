"""When each pending job's wait began to count, and how often backfill has bypassed the job."""

from typing import NamedTuple

import numpy as np

from schedd.model.clock import CLOCK_TOLERANCE_SECONDS
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.columnar.table import Ints, Mask
from schedd.model.snapshot import Snapshot
from schedd.model.state import WAIT_TIMES_DTYPE, PackedWaitTimes


class WaitTimes(NamedTuple):
    """Every array has one element for each row of `snapshot.pending`."""

    now: int
    serials: Ints
    eligible_times: Ints
    """When the server made each job eligible. Only start times that differ from these are stored."""
    start_times: Ints
    bypass_counts: Ints | None

    @classmethod
    def unpack_state(cls, snapshot: Snapshot, packed: PackedWaitTimes, now: int) -> WaitTimes:
        """Return the wait times at `now` of the jobs in `snapshot`, with the stored values in `packed`."""
        columns = snapshot.pending.columns
        serials, eligible_times = columns[JobColumn.SERIAL], columns[JobColumn.ELIGIBLE_TIME]
        start_times = min_times = eligible_times
        if eligible_times.max(initial=0) > now + CLOCK_TOLERANCE_SECONDS:
            # A time in the future is from a clock that has since been set back. The wait then counts from now.
            is_future = eligible_times > now + CLOCK_TOLERANCE_SECONDS
            start_times, min_times = np.where(is_future, now, eligible_times), np.where(is_future, 0, eligible_times)
        if not packed.serials:
            return cls(now, serials, eligible_times, start_times, None)
        stored_serials, times, bypass_counts = (np.frombuffer(array, WAIT_TIMES_DTYPE) for array in packed)
        indexes = np.minimum(stored_serials.searchsorted(serials), len(stored_serials) - 1)
        is_stored, times = stored_serials[indexes] == serials, times[indexes]
        times = np.where(times < 0, now + 1 + times, np.minimum(times, now))
        start_times = np.where(is_stored, np.maximum(times, min_times), start_times)
        counts = bypass_counts[indexes] * is_stored if len(bypass_counts) else None
        return cls(now, serials, eligible_times, start_times, counts)

    def restart_waits(self, mask: Mask) -> WaitTimes:
        """Return a copy in which the waits of the rows in `mask` begin now."""
        return self._replace(start_times=np.where(mask, self.now, self.start_times))

    def pack_state(self, paused_mask: Mask | None, new_bypass_counts: Ints | None) -> PackedWaitTimes:
        """Return the stored form, with `new_bypass_counts` added and the waits in `paused_mask` paused."""
        times, counts = self.start_times, self.bypass_counts
        if paused_mask is not None:
            times = np.where(paused_mask, -1 - np.maximum(self.now - times, 0), times)
        if new_bypass_counts is not None:
            counts = new_bypass_counts if counts is None else counts + new_bypass_counts
        if times is self.eligible_times and counts is None:
            return PackedWaitTimes()
        differs = times != self.eligible_times
        rows = np.flatnonzero(differs if counts is None else differs | (counts > 0))
        rows = rows[self.serials[rows].argsort(kind="stable")]
        arrays = (array for array in (self.serials, times, counts) if array is not None)
        return PackedWaitTimes(*(array[rows].astype(WAIT_TIMES_DTYPE).tobytes() for array in arrays))
