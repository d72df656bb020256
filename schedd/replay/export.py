"""Exports the inputs of one plan as an anonymized policy test that expects the plan's decisions."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import tomli_w
from pydantic import ValidationError

from protocol import DIALECTS
from schedd import __version__
from schedd.config.export import dump_config
from schedd.mock.scenario import MAX_SECONDS, ScenarioError
from schedd.mock.server import DEFAULT_DIALECT
from schedd.model.codec import get_stored_defaults
from schedd.model.jobs import shorten_job_id
from schedd.model.requests import sum_by_node
from schedd.model.state import PackedWaitTimes, SchedulerState
from schedd.model.stored_names import to_stored_dict
from schedd.policy.context import PlanInputs
from schedd.recording.deltas import SERVICE_SECTIONS
from schedd.replay.anonymizer import anonymize_inputs
from schedd.replay.expectations import ExpectationChecker, iterate_subjobs
from schedd.replay.mock_tables import TomlTable, build_mock_tables, drop_empty
from schedd.replay.policy_tests import PolicyTest, build_initial_inputs
from schedd.replay.replay import PlannerError, ReplayResult, replay_plan
from schedd.replay.state import JobWaitTime, SerializedSnapshot, unpack_wait_times

_JOB_ACTIONS = ("start", "requeue", "suspend", "cancel", "resume")
_RESERVATION_ACTIONS = ("confirm", "deny")
_HEADING = f"""\
# One iteration of schedd {__version__}, with every name replaced. Job numbers, sizes and times are real.
#
#   schedd test FILE                       run the planner and compare the result with [[expect]]
#   schedd replay --from FILE --job JOB    explain a job
"""
_SNAPSHOT_COMMENT = """\
# The mock server's tables cannot express all inputs of this plan, so `schedd test` and `schedd replay` use
# [state.snapshot] instead. `schedd mock-server` uses the tables.
"""


class ExportResult(NamedTuple):
    text: str
    is_faithful: bool
    """False if the aliases lead to different decisions than the real names."""
    is_planned: bool
    """False if the planner raises an exception on these inputs."""


def export_scenario(inputs: PlanInputs, dialect: str) -> ExportResult:
    anonymized, dialect = anonymize_inputs(inputs), dialect if dialect in DIALECTS else DEFAULT_DIALECT
    replayed = _try_replay(anonymized)
    is_faithful = _summarize_without_names(_try_replay(inputs)) == _summarize_without_names(replayed)
    state = drop_empty(ledger=_export_state(anonymized.state), waits=_export_wait_times(anonymized))
    config = dump_config(anonymized.config)
    scenario = drop_empty(
        dialect=dialect,
        start=datetime.fromtimestamp(inputs.now, UTC),
        **build_mock_tables(anonymized.snapshot, inputs.now, DIALECTS[dialect].framed),
        expect=list(_build_expectations(replayed)) if replayed else [{"action": "start", "count": 0}],
        state=state,
        config={name: value for name, value in config.items() if name not in SERVICE_SECTIONS},
    )
    text = tomli_w.dumps(scenario)
    if replayed and _is_reproduced_by_tables(text, replayed):
        return ExportResult(f"{_HEADING}\n{text}", is_faithful, True)
    scenario["state"] = state | {"snapshot": _to_toml_value(SerializedSnapshot.from_snapshot(anonymized.snapshot))}
    text = f"{_HEADING}#\n{_SNAPSHOT_COMMENT}\n{tomli_w.dumps(scenario)}"
    return ExportResult(text, is_faithful, replayed is not None)


def _try_replay(inputs: PlanInputs) -> ReplayResult | None:
    """Return None if the planner fails on `inputs`, which must still be exportable for a bug report."""
    with suppress(PlannerError):
        return replay_plan(inputs)
    return None


def _summarize_without_names(replayed: ReplayResult | None) -> object:
    """Return a comparable summary of `replayed` that anonymization must not change."""
    if replayed is None:
        return None
    plan, node_indexes = replayed.plan, replayed.plan.snapshot.cluster.node_indexes
    decisions = [
        (
            decision.action,
            shorten_job_id(decision.job_id),
            decision.start_time,
            decision.cause,
            decision.rejected,
            [(node_indexes.get(node), cores) for node, cores in sum_by_node(decision.allocation).items()],
        )
        for decision in (*replayed.decisions, *replayed.pending_summary.job_reservations)
        if decision.action not in _RESERVATION_ACTIONS
    ]
    reservation_actions = [
        decision.action for decision in replayed.decisions if decision.action in _RESERVATION_ACTIONS
    ]
    reasons = [(shorten_job_id(job.id), reason.code, reason.value) for job, reason in plan.iterate_pending_jobs()]
    return decisions, reservation_actions, reasons


def _is_reproduced_by_tables(text: str, replayed: ReplayResult) -> bool:
    """Return whether the scenario `text`, which has no `[state.snapshot]`, produces the plan of `replayed`."""
    try:
        policy_test = PolicyTest.model_validate(tomllib.loads(text))
        assert policy_test.config is not None
        actual = replay_plan(build_initial_inputs(policy_test, policy_test.config, "the export"))
    except ValidationError, ScenarioError, PlannerError:
        return False
    checker = ExpectationChecker(actual.inputs, actual.plan, actual.decisions, actual.inputs.now)
    return _summarize_without_names(actual) == _summarize_without_names(replayed) and not any(
        map(checker.list_failures, policy_test.expect)
    )


def _build_expectations(replayed: ReplayResult) -> Iterator[TomlTable]:
    for decision in replayed.decisions:
        cores = sum_by_node(decision.allocation)
        yield drop_empty(job=shorten_job_id(decision.job_id), action=decision.action, cores=cores)
    counts = Counter[str](decision.action for decision in replayed.decisions)
    yield from ({"action": action, "count": counts[action]} for action in _JOB_ACTIONS)

    for reservation in replayed.plan.job_reservations:
        if reservation.job.subjobs is None:
            offset = reservation.start_time - replayed.inputs.now
            yield {
                "job": shorten_job_id(reservation.job.id),
                "booked": offset if offset <= MAX_SECONDS else True,
                "cores": sum_by_node(reservation.allocation),
            }
    decided_ids = {decision.job_id for decision in replayed.decisions}
    ids_by_code: defaultdict[str, list[str]] = defaultdict(list)
    for job, reason in replayed.plan.iterate_pending_jobs():
        if pending_job := next((subjob for subjob in iterate_subjobs(job) if subjob.id not in decided_ids), None):
            ids_by_code[reason.code.value].append(shorten_job_id(pending_job.id))
    yield from ({"job": job_ids, "why": code} for code, job_ids in ids_by_code.items())


def _export_state(state: SchedulerState) -> TomlTable:
    return drop_empty(**_to_toml_value(to_stored_dict(replace(state, wait_times=PackedWaitTimes()))))


def _export_wait_times(inputs: PlanInputs) -> TomlTable:
    """Return the wait times of `inputs`, plus the eligible times that the mock would take to be submit times."""
    eligible_times = {
        job.id: JobWaitTime(job.eligible_time)
        for job in inputs.snapshot.pending.items
        if job.eligible_time > job.submit_time
    }
    return dict(_to_toml_value(eligible_times | unpack_wait_times(inputs.snapshot, inputs.state.wait_times)))


def _to_toml_value(value: Any) -> Any:
    """Return `value` as TOML data. Named tuples become tables, without the fields that have their defaults."""
    if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
        defaults, fields = get_stored_defaults(type(value)), to_stored_dict(value)
        value = {name: field for name, field in fields.items() if name not in defaults or field != defaults[name]}
    if isinstance(value, tuple | frozenset):
        return tuple(map(_to_toml_value, sorted(value) if isinstance(value, frozenset) else value))
    if isinstance(value, Mapping):
        return {str(key): _to_toml_value(item) for key, item in value.items()}
    return str(value) if isinstance(value, str) else value
