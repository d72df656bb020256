"""Changes that would start a job. A cheap test proposes each one, and planning again verifies it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from schedd.analysis.request_variants import (
    MAX_WALLTIME,
    MIN_WALLTIME,
    find_largest_variant,
    get_walltime_parameter,
    list_size_parameters,
    remove_node_constraints,
    round_walltime,
)
from schedd.analysis.start_estimate import estimate_start, find_started_allocation
from schedd.analysis.what_if import get_next_inputs, get_pending_row, get_plan_cost, plan_with_changes
from schedd.model.jobs import Job, JobState
from schedd.model.plan import Plan
from schedd.model.reasons import PERMANENT_CODES, DetailedReason, ReasonCode
from schedd.model.snapshot import Snapshot
from schedd.model.state import DEFERRALS, JOB_OVERRIDES, JobOverride, StateChange
from schedd.planner.diagnostics import get_diagnostics
from schedd.planner.filters.base import ResourceView
from schedd.policy.job_sizes import JobSizeColumns

BUDGET = 900
"""In the units of `get_plan_cost`."""
_MIN_PLAN_COUNT = 3
_REACTION_SECONDS = 60
"""A suggested walltime still fits its gap if the user applies it this much later."""
_UNFIXABLE_CODES = {ReasonCode.UNSUPPORTED, ReasonCode.ROUTING, ReasonCode.QUEUE_STOPPED, ReasonCode.PREEMPTING}
_LIFTABLE_CODES = {
    *(ReasonCode.HELD, ReasonCode.DEPENDENCY, ReasonCode.DEPENDENCY_NEVER_SATISFIED, ReasonCode.START_TIME),
    *(ReasonCode.BATCH_HOLD, ReasonCode.DEFERRED, ReasonCode.QOS_DENIED),
}


class Suggestion(NamedTuple):
    job: Job
    """With the suggested request."""
    changes: tuple[StateChange, ...]
    """What `releasehold` or `setqos` would do."""
    qos: str
    """Empty unless it must change."""
    lifted_codes: tuple[ReasonCode, ...]
    outcome: Literal["now", "sooner", "eligible"]
    """`eligible`: the job does not start at once, but is no longer blocked."""
    start_time: int | None = None
    """The estimated start, if the outcome is `sooner`."""


def round_walltime_to_gap(gap_seconds: int) -> int:
    """Return a round walltime that still fits `gap_seconds` once the user has had time to apply it."""
    return max(round_walltime(gap_seconds - _REACTION_SECONDS), 0)


def find_suggestions(
    plan: Plan, resources: ResourceView, row: int, details: Sequence[DetailedReason], start_time: int | None
) -> list[Suggestion]:
    """Return changes to the job at `row`, which has the reasons `details` and the estimate `start_time`."""
    codes = {detail.reason.code for detail in details}
    if not codes or codes & _UNFIXABLE_CODES:
        return []
    search = _SuggestionSearch(plan, resources, row, details)
    suggestions = list(search.iterate_suggestions(is_permanent=bool(codes & PERMANENT_CODES)))
    times = [
        detail.interval[0] for detail in details if detail.reason.code is ReasonCode.RESERVATION and detail.interval
    ]
    deadline = min((time for time in times if time > plan.now), default=None)
    if (
        start_time
        and deadline
        and all(entry.job.walltime >= resources.context.jobs[row].walltime for entry in suggestions)
    ):
        suggestions += filter(None, [search.shorten_to_deadline(deadline, start_time)])
    return suggestions


class _SuggestionSearch:
    def __init__(self, plan: Plan, resources: ResourceView, row: int, details: Sequence[DetailedReason]) -> None:
        self._diagnostics, self._resources, self._row = get_diagnostics(plan), resources, row
        self._inputs, self._policy, self._budget = get_next_inputs(plan), resources.context.get_policy(row), BUDGET
        reasons = [detail.reason for detail in details]
        self._may_delay_reservation = self._inputs.config.scheduling.order == "urgency" and any(
            reason.code is ReasonCode.PRIORITY for reason in reasons
        )
        # A reason with no subject and no value is the server's own: file staging, or an array's slot limit.
        liftable = (
            reason.code for reason in reasons if reason.code in _LIFTABLE_CODES and (reason.subject or reason.value)
        )
        self._lifted_codes = codes = tuple(dict.fromkeys(liftable))

        job = self._inputs.snapshot.jobs[resources.context.jobs[row].id]
        if set(codes) - {ReasonCode.BATCH_HOLD, ReasonCode.QOS_DENIED}:
            job = job._replace(state=JobState.QUEUED, holds="", dependency="", not_before=0)
        self._job = job
        """Every variant starts from this job and `_changes`, which lift the holds."""
        self._changes = [DEFERRALS.delete_entry(job.id)] if ReasonCode.DEFERRED in codes else []
        stored_override = self._inputs.state.job_overrides.get(job.id, JobOverride())
        qos = self._policy.credentials["qos"] if ReasonCode.QOS_DENIED in codes else stored_override.qos
        self._override = stored_override._replace(held_by="", qos=qos)
        if self._override != stored_override:
            self._changes.append(JOB_OVERRIDES.set_entry(job.id, self._override))

    def iterate_suggestions(self, is_permanent: bool) -> Iterator[Suggestion]:
        """Yield verified suggestions, the smallest change first. `is_permanent`: the job can never start as it is."""
        released = self._verify_variant(self._job) if self._lifted_codes else None
        if released is not None:
            yield released
            if released.outcome == "now":
                return
        minimal: list[Suggestion] = []
        if is_permanent and released is None:
            longest = find_largest_variant(get_walltime_parameter(self._job), self._is_satisfiable)
            variants = [*filter(None, [longest]), *self._iterate_smaller_variants(self._job, self._is_satisfiable)]
            minimal += filter(None, map(self._verify_variant, variants))
        yield from minimal
        if all(suggestion.outcome != "now" for suggestion in minimal):
            yield from self._find_immediate_starts()
        for qos in sorted(self._policy.allowed_qos - {self._policy.credentials["qos"]}):
            suggestion = self._verify_variant(
                self._job, JOB_OVERRIDES.set_entry(self._job.id, self._override._replace(qos=qos))
            )
            if suggestion and suggestion.outcome == "now":
                yield suggestion

    def shorten_to_deadline(self, deadline: int, start_time: int) -> Suggestion | None:
        """Suggest a walltime that ends before a reservation at `deadline`, if that beats `start_time`."""
        shortest = self._resources.create_candidate(self._row, self._job._replace(walltime=MIN_WALLTIME))
        result = self._resources.find_earliest_placement(shortest)
        walltime = round_walltime_to_gap(deadline - result[0].start_time) if result else 0
        if self._lifted_codes or not MIN_WALLTIME <= walltime < self._job.walltime:
            return None
        job = self._job._replace(walltime=walltime)
        new_start_time, kind, *_ = estimate_start(plan_with_changes(self._inputs, job), job.id, BUDGET // 4)
        if new_start_time is None or new_start_time >= min(start_time, deadline) or kind in ("rough", "now"):
            return None
        return Suggestion(job, (), "", (), "sooner", new_start_time)

    def _find_immediate_starts(self) -> list[Suggestion]:
        job = self._job
        shorter, smaller = self._shorten_walltime(job), list(self._iterate_smaller_variants(job, self._can_start_now))
        if shorter is None and not smaller:
            brief = self._iterate_smaller_variants(job._replace(walltime=MIN_WALLTIME), self._can_start_now)
            smaller = [
                *filter(None, (self._shorten_walltime(variant._replace(walltime=job.walltime)) for variant in brief))
            ]
        results = map(self._verify_variant, ([shorter] if shorter else []) + smaller)
        suggestions = [result for result in results if result and result.outcome == "now"]
        if suggestions and suggestions[0].job == shorter and self._may_delay_reservation:
            suggestions[0] = self._extend_walltime(suggestions[0])
        return suggestions

    def _shorten_walltime(self, job: Job) -> Job | None:
        if (longest := find_largest_variant(get_walltime_parameter(job), self._can_start_now)) is None:
            return None
        walltime = longest.walltime
        if not self._can_fit(job._replace(walltime=walltime + _REACTION_SECONDS)):
            walltime = round_walltime_to_gap(walltime)
        return job._replace(walltime=walltime) if walltime >= MIN_WALLTIME else None

    def _extend_walltime(self, suggestion: Suggestion) -> Suggestion:
        """Bisect for a longer walltime: only the planner knows how long a soft reservation may be delayed."""
        failing_walltime = min(self._job.walltime, MAX_WALLTIME)
        for _ in range(6):
            walltime = round_walltime(int((suggestion.job.walltime * failing_walltime) ** 0.5))
            if walltime <= suggestion.job.walltime:
                break
            padded = self._resources.create_candidate(
                self._row, suggestion.job._replace(walltime=walltime + _REACTION_SECONDS)
            )
            can_fit = padded.can_fit(self._resources.apply_node_filters(padded, self._resources.idle))
            if (
                can_fit
                and (result := self._verify_variant(suggestion.job._replace(walltime=walltime)))
                and result.outcome == "now"
            ):
                suggestion = result
            else:
                failing_walltime = walltime
        return suggestion

    def _iterate_smaller_variants(self, job: Job, predicate: Callable[[Job], bool]) -> Iterator[Job]:
        """Yield variants of `job` that satisfy `predicate`, each with one size reduced or no node constraints."""
        yield from filter(None, (find_largest_variant(parameter, predicate) for parameter in list_size_parameters(job)))
        if (unconstrained := remove_node_constraints(job)) != job and predicate(unconstrained) and not predicate(job):
            yield unconstrained

    def _verify_variant(self, job: Job, *extra_changes: StateChange) -> Suggestion | None:
        """Plan with `job` and `extra_changes`. Return None if it is still blocked, or the budget is spent."""
        if self._budget <= 0:
            return None
        changes = (*self._changes, *extra_changes)
        plan = plan_with_changes(self._inputs, job, changes)
        self._budget -= min(get_plan_cost(plan), BUDGET // _MIN_PLAN_COUNT)
        qos = plan.snapshot.jobs[job.id].credentials.qos
        suggestion = Suggestion(job, changes, "" if qos == job.credentials.qos else qos, self._lifted_codes, "now")
        if find_started_allocation(plan, job.id) is not None:
            return suggestion
        reason = get_diagnostics(plan).queue.block_reasons.get_reason(get_pending_row(plan, job.id))
        return suggestion._replace(outcome="eligible") if reason is None or reason.code is ReasonCode.LIMIT else None

    def _can_fit(self, job: Job) -> bool:
        candidate = self._resources.create_candidate(self._row, job)
        return candidate.can_fit(self._diagnostics.get_available_resources(candidate))

    def _can_start_now(self, job: Job) -> bool:
        return self._can_fit(job) and self._is_within_limits(job, with_active_jobs=True)

    def _is_satisfiable(self, job: Job) -> bool:
        allocator = self._resources.create_candidate(self._row, job).allocator
        return allocator.can_fit(self._resources.node_table.capacity, None) and self._is_within_limits(
            job, with_active_jobs=False
        )

    def _is_within_limits(self, job: Job, with_active_jobs: bool) -> bool:
        context, policy = self._diagnostics.context, self._policy
        bounds = [(rule, rule.hard) for rule in policy.size_limits]
        if with_active_jobs:
            bounds += [(rule, max(context.limit_usage.get_remaining(rule, soft=False), 0)) for rule in policy.limits]
        if not bounds:
            return True
        snapshot = Snapshot.create_empty(context.snapshot.cluster).apply_updates(
            jobs=[job._replace(state=JobState.QUEUED)]
        )
        sizes = JobSizeColumns(snapshot, snapshot.pending, np.array([policy.get_walltime(job)]))
        return all(sizes[rule.measure].item(0) <= max_size for rule, max_size in bounds)
