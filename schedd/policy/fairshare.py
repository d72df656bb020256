"""Fairshare: charges the usage of running jobs, and scores it against targets and shares.

`SchedulerState.usage` has one window for each period of `fairshare.window` seconds, keyed by its start time. A window
maps usage keys, such as "user:alice", "queue:batch" and TOTAL, to a `FairshareCharge`.

Charging covers the time since the last plan. Each job is a run interval with a rate, such as its core count. For each
window, the overlaps of those intervals with it are summed by policy id. `ChargeTable` lists the (policy, usage key)
pairs, so a second sum gives the amount for each key. Python then loops only over the keys that were charged.

Scoring multiplies each window by `decay ** age` and sums them. A credential with a target scores the target minus its
percentage of the total. A user without one is scored by the share tree: each node on the path from the root to the
user adds its percentage of its siblings' shares minus its percentage of their usage, and each level counts half as
much as the one above. A positive score raises priority.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat

import numpy as np

from schedd.config.priority import FairshareSettings
from schedd.model.columnar.job_columns import JobColumn, get_arrival_key
from schedd.model.columnar.table import Floats, Ints, Table
from schedd.model.jobs import Job
from schedd.model.reservations import CREDENTIAL_TYPES
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    CHARGED_UNTIL,
    TOTAL,
    USAGE_WINDOWS,
    FairshareCharge,
    SchedulerState,
    StateChange,
    UsageWindow,
)
from schedd.policy.job_sizes import JobSizeColumns
from schedd.policy.policy_table import ChargeTable, PolicyTable

_NO_CHARGE = FairshareCharge()
_UNLISTED_NODE = " unlisted"
"""The parent of the users that the share tree does not list. No configured name begins with a space."""
_NEW_USER = ""
"""Stands for every unlisted user who has no usage."""
_DEPTH_DISCOUNT = 0.5


def list_window_starts(settings: FairshareSettings, now: int) -> range:
    """Return the start times of the windows that count at `now`, newest first."""
    current_start = now - now % settings.window
    return range(current_start, current_start - settings.depth * settings.window, -settings.window)


def charge_usage(snapshot: Snapshot, policies: PolicyTable, state: SchedulerState, now: int) -> Iterator[StateChange]:
    """Yield the changes that charge the jobs of `snapshot` from `state.charged_until` to `now`."""
    settings = policies.config.fairshare
    # After a backward step within the clock's tolerance, nothing is charged until the clock has caught up.
    if settings.measure == "off" or now <= state.charged_until:
        return
    oldest_start = list_window_starts(settings, now)[-1]
    # A new state is charged from now, because imported history already covers the running jobs.
    start_time = max(state.charged_until or now, oldest_start)
    yield CHARGED_UNTIL.set_value(now)
    yield from (USAGE_WINDOWS.delete_entry(start) for start in state.usage if start < oldest_start)
    end_times = np.minimum(snapshot.finished.columns[JobColumn.END_TIME], now)
    active = _build_run_intervals(snapshot, snapshot.active, settings, state, now)
    finished = _build_run_intervals(snapshot, snapshot.finished, settings, state, end_times)
    yield from _charge_intervals(np.concatenate((active, finished), axis=1), policies, state, start_time, now)


def charge_vanished_jobs(
    snapshot: Snapshot, jobs: Table[Job], policies: PolicyTable, state: SchedulerState, now: int
) -> Iterator[StateChange]:
    """Yield the last charges of `jobs`, which the server deleted as they ended. Short jobs would otherwise be free.

    The end of a job wakes the scheduler, so it is taken to be `now`. After an outage, one poll interval is charged.
    """
    config, start_time = policies.config, state.charged_until
    if len(jobs) and start_time:
        end_time = min(now, start_time + config.server.poll_interval + config.server.gather_time)
        intervals = _build_run_intervals(snapshot, jobs, config.fairshare, state, end_time)
        yield from _charge_intervals(intervals, policies, state, start_time, now)


def _charge_intervals(
    intervals: Floats, policies: PolicyTable, state: SchedulerState, start_time: int, now: int
) -> Iterator[StateChange]:
    """Yield each window of `state` with the part of the run `intervals` after `start_time` added."""
    settings = policies.config.fairshare
    policy_ids, rates, start_times, end_times = intervals
    for window_start in list_window_starts(settings, now):
        if (window_end := window_start + settings.window) <= start_time:
            break
        seconds = np.minimum(end_times, window_end) - np.maximum(start_times, max(start_time, window_start))
        usage = np.bincount(policy_ids.astype(np.int64), rates * np.maximum(seconds, 0), len(policies.entries))
        if usage.any():
            window = _add_usage(state.usage.get(window_start, {}), usage, policies.charges)
            yield USAGE_WINDOWS.set_entry(window_start, window)


def _add_usage(window: UsageWindow, usage_by_policy: Floats | Ints, table: ChargeTable) -> UsageWindow:
    amounts = usage_by_policy[table.policy_ids]
    raw_sums, charged_sums = np.bincount(table.key_ids, amounts), np.bincount(table.key_ids, amounts * table.factors)
    key_ids, result = raw_sums.nonzero()[0], dict(window)
    for key_id, raw, charged in zip(
        key_ids.tolist(), raw_sums[key_ids].tolist(), charged_sums[key_ids].tolist(), strict=True
    ):
        previous = window.get(key := table.usage_keys[key_id], _NO_CHARGE)
        result[key] = FairshareCharge(previous.raw + raw, previous.charged + charged)
    return result


def _build_run_intervals(
    snapshot: Snapshot, jobs: Table[Job], settings: FairshareSettings, state: SchedulerState, end_times: Ints | int
) -> Floats:
    """Return four rows: the policy id, the usage per second, the start time and the end time of each of `jobs`."""
    columns = jobs.columns
    if settings.measure == "cpu_time":
        usages = (job.resources_used for job in jobs.items)
        rates = np.array([used.cpu_time / max(used.walltime, 1) if used else 0.0 for used in usages])
    else:
        rates = JobSizeColumns(snapshot, jobs, columns[JobColumn.WALLTIME])[settings.measure]
    rates = rates * ((columns[JobColumn.START_TIME] > 0) & (columns[JobColumn.SPECIAL] != JobColumn.SUSPENDED))
    start_times = _get_start_times(snapshot, jobs, state)
    return np.array([columns[JobColumn.CREDENTIALS], rates, start_times, np.broadcast_to(end_times, len(jobs))])


def _get_start_times(snapshot: Snapshot, jobs: Table[Job], state: SchedulerState) -> Ints:
    """Return the start time of each of `jobs`, corrected for any steps of the clock since."""
    start_times: Ints = jobs.columns[JobColumn.START_TIME]
    if state.corrected_start_times:
        start_times = start_times.copy()
        for job in filter(None, map(snapshot.jobs.get, state.corrected_start_times)):
            if (row := jobs.find_row(get_arrival_key(job))) < len(jobs) and jobs.items[row].id == job.id:
                start_times[row] = state.corrected_start_times[job.id]
    return start_times


class FairshareUsage:
    """The decayed usage in `state` at time `now`."""

    def __init__(self, settings: FairshareSettings, state: SchedulerState, now: int) -> None:
        self._settings, self._state, self._now = settings, state, now

    @cached_property
    def decayed(self) -> dict[str, float]:
        """The charged core-seconds by usage key."""
        settings = self._settings
        totals: defaultdict[str, float] = defaultdict(float)
        for start_time, window in sorted(self._state.usage.items()):
            # Division also gives an age to windows that were stored under another window length.
            age = max(self._now // settings.window - start_time // settings.window, 0)
            if age < settings.depth:
                weight = settings.decay**age
                for key, charge in window.items():
                    totals[key] += charge.charged * weight
        return dict(totals)

    @property
    def total(self) -> float:
        return self.get_usage(TOTAL)

    def get_usage(self, key: str) -> float:
        return self.decayed.get(key, 0.0)

    def get_percent(self, key: str) -> float:
        return 100 * self.get_usage(key) / self.total if self.total else 0.0

    def compute_scores(self, policies: PolicyTable) -> Floats | None:
        """Return the scores by credential type and policy id; None if fairshare is off or nothing has been charged."""
        if self._settings.measure == "off" or not self.total:
            return None
        scores, targets = np.zeros((len(CREDENTIAL_TYPES), len(policies.entries))), policies.targets
        percents = 100 * np.fromiter(map(self.decayed.get, targets.usage_keys, repeat(0.0)), np.float64) / self.total
        scores[targets.score_indexes] = self._compute_deficits(targets.percents, percents).clip(*targets.score_bounds)
        if self._settings.tree or self._settings.unlisted_shares:
            scores[0] += [  # Users are the first credential type.
                0.0 if policy.targets[0] else self.get_tree_score(policy.job_credentials.user)
                for policy in policies.entries
            ]
        return scores

    def _compute_deficits(self, targets: Floats, percents: Floats) -> Floats:
        """Return how far `percents` are below `targets`. A relative deficit is -1 where the target is 0."""
        if self._settings.relative:
            return 1 - np.divide(percents, targets, out=np.full(len(targets), 2.0), where=targets != 0)
        return targets - percents

    def get_tree_score(self, user: str) -> float:
        return self._tree_scores.get(user, self._tree_scores[_NEW_USER])

    @cached_property
    def _tree_scores(self) -> dict[str, float]:
        settings = self._settings
        user_usage = {
            key.removeprefix("user:"): usage for key, usage in self.decayed.items() if key.startswith("user:")
        }
        child_shares: defaultdict[str | None, dict[str, int]] = defaultdict(dict)  # By parent; None is the root.
        for name, node in settings.tree.items():
            child_shares[node.parent][name] = node.shares
        if settings.unlisted_shares:
            child_shares[None][_UNLISTED_NODE] = settings.unlisted_shares
            child_shares[_UNLISTED_NODE] = {user: 1 for user in user_usage if user not in settings.tree} | {
                _NEW_USER: 0
            }

        top_down_names = list(child_shares[None])
        for name in top_down_names:
            top_down_names += child_shares.get(name, ())
        usage: dict[str, float] = {}
        for name in reversed(top_down_names):
            usage[name] = user_usage.get(name, 0.0) + sum(usage[child] for child in child_shares.get(name, ()))

        scores: dict[str | None, tuple[float, float]] = {None: (0.0, 1.0)}  # Each with the weight of its children.
        for parent in (None, *top_down_names):
            if not (shares := child_shares.get(parent)):
                continue
            total_shares, total_usage = sum(shares.values()) or 1, sum(usage[name] for name in shares)
            deficits = np.zeros(len(shares))
            if total_usage:
                # A new user has the same target as each known unlisted user, without reducing theirs.
                targets = [100 * (1 if name == _NEW_USER else share) / total_shares for name, share in shares.items()]
                percents = [100 * usage[name] / total_usage for name in shares]
                deficits = self._compute_deficits(np.array(targets), np.array(percents))
            parent_score, weight = scores[parent]
            for name, deficit in zip(shares, deficits.tolist(), strict=True):
                scores[name] = parent_score + weight * deficit, weight * (_DEPTH_DISCOUNT if len(shares) > 1 else 1)
        return {_NEW_USER: 0.0} | {name: score for name, (score, _) in scores.items() if name is not None}
