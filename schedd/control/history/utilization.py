"""Time series of busy cores, idle cores by cause and job counts, at three resolutions."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from schedd.analysis import count_idle_cores
from schedd.control.history.store import JsonSection
from schedd.control.history.waits import count_jobs_by_reason
from schedd.control.scheduler_api import IterationResult
from schedd.model.clock import ClockGap
from schedd.model.reasons import ELIGIBLE_CODES
from schedd.model.requests import CORES
from schedd.model.stored_names import store_as

RETENTION_SECONDS_BY_STEP = {5: 3600, 300: 86400, 3600: 7 * 86400}
"""A step is the length of a bucket in seconds."""

_IDLE_KEY_PREFIX = "idle "
_SERIES_NAMES = ("cores", "busy", "running", "eligible", "blocked")
"""The stored names of the scalar fields of `Utilization`, in order."""


class Utilization(NamedTuple):
    """`cores`, `busy` and `idle` (by cause) count cores. The other fields count jobs."""

    cores: int
    busy: int
    running: int
    eligible: int
    blocked: int
    idle: Mapping[str, int]


def measure_utilization(result: IterationResult) -> Utilization:
    plan, snapshot = result.plan, result.plan.snapshot
    job_counts = count_jobs_by_reason(plan)
    eligible_count = sum(job_counts[reason_code] for reason_code in ELIGIBLE_CODES)
    blocked_count = sum(job_counts.values()) - eligible_count
    running_count = len(snapshot.active) + (len(plan.starts) if result.sending else 0)
    core_count = snapshot.cluster.totals[CORES]
    idle_cores = {cause.value: count for cause, count in count_idle_cores(plan, result.sending).items()}
    busy_count = core_count - sum(idle_cores.values())
    return Utilization(core_count, busy_count, running_count, eligible_count, blocked_count, idle_cores)


@store_as("at step seconds cores busy running eligible blocked idle")
class UtilizationSample(NamedTuple):
    """The mean `Utilization` over a bucket of `step` seconds, of which `seconds` were observed."""

    start_time: int
    step: int
    seconds: int
    cores: float
    busy: float
    running: float
    eligible: float
    blocked: float
    idle: Mapping[str, float]


class UtilizationSeries:
    def __init__(self) -> None:
        self.buckets: dict[int, JsonSection[int, Counter[str]]] = {
            step: JsonSection(Counter) for step in RETENTION_SECONDS_BY_STEP
        }
        """By step and start time: the integral of each series over the bucket."""

    def add_interval(self, utilization: Utilization, start_time: int, end_time: int) -> None:
        amounts = dict(zip(_SERIES_NAMES, utilization[:-1], strict=True))
        amounts |= {_IDLE_KEY_PREFIX + cause: cores for cause, cores in utilization.idle.items() if cores}
        amounts["seconds"] = 1
        for step, buckets in self.buckets.items():
            first_time = max(start_time, end_time - RETENTION_SECONDS_BY_STEP[step] - step)
            for bucket_time in range(first_time - first_time % step, end_time, step):
                seconds = min(bucket_time + step, end_time) - max(bucket_time, start_time)
                sums = buckets.values.get(bucket_time) or Counter()
                sums.update({name: amount * seconds for name, amount in amounts.items()})
                buckets.set_entry(bucket_time, sums)

    def prune_buckets(self) -> None:
        """Remove the least recently written buckets. Pruning by age would let a wrong clock erase all of them."""
        for step, buckets in self.buckets.items():
            surplus_count = len(buckets.values) - (RETENTION_SECONDS_BY_STEP[step] // step + 2)
            for start_time in list(islice(buckets.values, max(surplus_count, 0))):
                buckets.remove_entry(start_time)

    def revert_gap(self, gap: ClockGap) -> None:
        """Move the buckets recorded after `gap` to their corrected times."""
        for step, buckets in self.buckets.items():
            for start_time in [time for time in buckets.values if time > max(gap.end_time - step, gap.start_time)]:
                sums = buckets.values[start_time]
                buckets.remove_entry(start_time)
                corrected_time = max(start_time - gap.seconds, gap.start_time) // step * step
                sums.update(buckets.values.get(corrected_time, {}))
                buckets.set_entry(corrected_time, sums)

    def list_samples(self, start_time: int, end_time: int, now: int) -> list[UtilizationSample]:
        """Return the samples from `start_time` to `end_time`, at the smallest step that is retained for that long."""
        steps = (step for step, retention in RETENTION_SECONDS_BY_STEP.items() if now - retention <= start_time)
        step = next(steps, max(RETENTION_SECONDS_BY_STEP))
        buckets = self.buckets[step].values
        times = sorted(time for time in buckets if start_time - step < time < min(end_time, now))
        return [_build_sample(time, step, buckets[time]) for time in times]


def _build_sample(start_time: int, step: int, sums: Counter[str]) -> UtilizationSample:
    seconds = sums["seconds"]
    cores, busy, running, eligible, blocked = (sums[name] / seconds for name in _SERIES_NAMES)
    idle_keys = (key for key in sums if key.startswith(_IDLE_KEY_PREFIX))
    idle = {key.removeprefix(_IDLE_KEY_PREFIX): sums[key] / seconds for key in idle_keys}
    return UtilizationSample(start_time, step, seconds, cores, busy, running, eligible, blocked, idle)
