"""Compares the current plan and the estimated start times under two configs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from schedd.config.settings import Config
from schedd.formatting.reasons import format_reason
from schedd.model.jobs import Job, shorten_job_id
from schedd.model.reasons import ELIGIBLE_CODES, PendingReason
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.context import PlanInputs
from schedd.policy.enforcement import list_overrun_job_ids
from schedd.replay.forecast import StartForecast, forecast_starts
from schedd.replay.replay import ReplayResult, build_decision_row, replay_plan

type Json = dict[str, Any]


class _ConfigResult(NamedTuple):
    replayed: ReplayResult
    forecast: StartForecast
    reasons: dict[str, PendingReason]
    ranks: dict[str, int]
    """The 1-based ranks among the jobs that remain pending under both configs."""


def preview_config(inputs: PlanInputs, config: Config, effort: float = 1) -> Json:
    """Return the JSON report of what `config` would change for `inputs`. `effort` scales the forecast's budget."""
    # A forced run applies to one iteration only.
    overrides = {job_id: override._replace(force_run=None) for job_id, override in inputs.state.job_overrides.items()}
    inputs = inputs._replace(state=replace(inputs.state, job_overrides=overrides))
    results = replay_plan(inputs), replay_plan(inputs._replace(config=config))
    reason_maps = [{job.id: reason for job, reason in result.plan.iterate_pending_jobs()} for result in results]
    common_ids = reason_maps[0].keys() & reason_maps[1].keys()
    old, new = (
        _ConfigResult(
            result,
            forecast_starts(result.plan, effort),
            reasons,
            {job_id: rank for rank, job_id in enumerate(filter(common_ids.__contains__, reasons), 1)},
        )
        for result, reasons in zip(results, reason_maps, strict=True)
    )
    jobs, time_zone = new.replayed.plan.snapshot.jobs, config.time_zone

    def describe_blocked_job(job_id: str, reason: PendingReason) -> Json:
        text = format_reason(reason, time_zone, inputs.now)
        return _identify_job(jobs[job_id]) | {"why": reason.code, "reason": text}

    added_rows = _list_exclusive_decisions(new.replayed, old.replayed)
    old_blocked, new_blocked = _get_block_reasons(old), _get_block_reasons(new)
    return {
        "now": inputs.now,
        "running": len(inputs.snapshot.active),
        "waiting": len(inputs.snapshot.pending),
        "starts": [row for row in added_rows if row["action"] == "start"],
        "other_actions": [row for row in added_rows if row["action"] != "start"],
        "dropped_actions": _list_exclusive_decisions(old.replayed, new.replayed),
        "overdue": [_identify_job(jobs[job_id]) for job_id in _list_new_overrun_job_ids(inputs, config)],
        "blocked": [describe_blocked_job(*item) for item in new_blocked.items() if item[0] not in old_blocked],
        "unblocked": [describe_blocked_job(*item) for item in old_blocked.items() if item[0] not in new_blocked],
        "moved": [row for _, row in sorted(_iterate_moved_starts(old, new), key=lambda moved: -moved[0])],
        "reranked": sorted(
            (
                _identify_job(jobs[job_id]) | {"before": old.ranks[job_id], "after": rank}
                for job_id, rank in new.ranks.items()
                if rank != old.ranks[job_id]
            ),
            key=lambda row: -abs(row["after"] - row["before"]),
        ),
        # The number of eligible jobs for which neither forecast has a start time.
        "beyond_forecast": sum(
            job_id not in old.forecast.start_times and job_id not in new.forecast.start_times
            for job_id in common_ids
            if job_id not in old_blocked and job_id not in new_blocked
        ),
        "forecast_until": {"before": old.forecast.end_time, "after": new.forecast.end_time},
        "notes": list(_iterate_notes(inputs.config, config)),
    }


def _identify_job(job: Job) -> Json:
    return {"job": shorten_job_id(job.id), "user": job.credentials.user}


def _list_exclusive_decisions(result: ReplayResult, other: ReplayResult) -> list[Json]:
    """Return the JSON rows of the decisions of `result` for which `other` has no equal action on the same job."""
    other_keys = {(decision.action, decision.job_id) for decision in other.decisions}
    return [
        build_decision_row(decision, result.plan)
        for decision in result.decisions
        if (decision.action, decision.job_id) not in other_keys
    ]


def _list_new_overrun_job_ids(inputs: PlanInputs, config: Config) -> list[str]:
    """Return the jobs that overrun only under `config`. A plan stops them only after a poll of their usage."""
    overrun_ids = set(list_overrun_job_ids(inputs.snapshot, inputs.config, inputs.now))
    return [job_id for job_id in list_overrun_job_ids(inputs.snapshot, config, inputs.now) if job_id not in overrun_ids]


def _get_block_reasons(result: _ConfigResult) -> dict[str, PendingReason]:
    return {job_id: reason for job_id, reason in result.reasons.items() if reason.code not in ELIGIBLE_CODES}


def _iterate_moved_starts(old: _ConfigResult, new: _ConfigResult) -> Iterator[tuple[int, Json]]:
    """Yield the least seconds by which it moves, and a JSON row, for each start that differs in `old` and `new`.

    A start beyond the end of one forecast counts as moved if the other forecast has it before that end.
    """
    plan = new.replayed.plan
    for job in plan.snapshot.pending.items:
        before, after = old.forecast.start_times.get(job.id), new.forecast.start_times.get(job.id)
        if before == after:
            continue
        old_bound = (old.forecast.end_time or UNLIMITED_WALLTIME) if before is None else before
        new_bound = (new.forecast.end_time or UNLIMITED_WALLTIME) if after is None else after
        change = new_bound - old_bound
        if (after is None and change <= 0) or (before is None and change >= 0):
            continue
        exact_change = None if None in (before, after) else change
        yield abs(change), _identify_job(job) | {"before": before, "after": after, "change": exact_change}


def _iterate_notes(old: Config, new: Config) -> Iterator[str]:
    if new.server.read_only:
        yield "The new config is read-only: schedd would plan this and send nothing."
    if new.needs_node_metrics and not old.needs_node_metrics:
        yield "The new config uses node load or measured memory, which the current one does not fetch."
    if new.enforcement != old.enforcement and new.needs_all_job_usage:
        yield (
            "The new config stops jobs that exceed their requested resources. Detecting that takes two polls, "
            "so such jobs are not listed here."
        )
    if new.fairshare.measure != "off" and old.fairshare.measure == "off":
        yield "Fairshare has been off, so no usage has been charged, and at first everyone is equal."
