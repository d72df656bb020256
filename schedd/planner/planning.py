"""The stages of one plan, in order."""

from collections.abc import Iterator
from dataclasses import replace

from schedd.config.settings import Config
from schedd.model.jobs import JobState
from schedd.model.plan import Plan, StopAction
from schedd.model.reasons import ELIGIBLE_CODES, PERMANENT_CODES
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    JOB_OVERRIDES,
    JOB_RESERVATIONS,
    RESERVATIONS,
    WAIT_TIMES,
    PersistentJobReservation,
    SchedulerState,
    StateChange,
)
from schedd.planner.diagnostics import PlanDiagnostics
from schedd.planner.eligibility import ELIGIBILITY_CHECKS
from schedd.planner.passes.pass_state import PassState
from schedd.planner.passes.scheduling_pass import run_scheduling_pass
from schedd.planner.unconfirmed import apply_unconfirmed_starts
from schedd.policy.context import build_context
from schedd.policy.eligibility.check import run_checks
from schedd.policy.enforcement import enforce_limits
from schedd.policy.fairshare import charge_usage
from schedd.policy.policy_table import get_policy_table
from schedd.policy.ranked_queue import rank_jobs
from schedd.policy.reservations import list_reservations
from schedd.policy.stop_records import can_request_stop, update_stop_records


def create_plan(snapshot: Snapshot, config: Config, state: SchedulerState, now: int) -> Plan:
    """Decide what to start and stop at time `now`, given the server's `snapshot`, `config` and `state`."""
    # Charges are applied before ranking, so that priorities include the usage accrued during an outage.
    charges = _compute_charges(snapshot, config, state, now)
    state = state.apply_changes(charges)
    if state.unconfirmed_starts or state.job_overrides:
        snapshot = apply_unconfirmed_starts(snapshot, state)
    reservations = list_reservations(snapshot, config, state, now)

    context = build_context(snapshot, config, state, now)
    queue = rank_jobs(context, run_checks(ELIGIBILITY_CHECKS, context))
    pass_state = PassState(queue, reservations)
    run_scheduling_pass(pass_state)
    diagnostics = PlanDiagnostics(pass_state)

    actions = pass_state.actions
    stops, changes = enforce_limits(snapshot, context.policies, state, now)
    preempted_ids = {action.job.id for action in actions if isinstance(action, StopAction)} if stops else ()
    actions += [stop for stop in stops if stop.job.id not in preempted_ids]
    actions += _cancel_immediate_jobs(diagnostics)
    changes += charges
    changes += _update_job_reservations(diagnostics)
    changes += _delete_expired_entries(snapshot, state, now)
    wait_times = queue.pack_wait_times(pass_state.limit_usage, pass_state.backfilled_rows)
    if wait_times != state.wait_times:
        changes.append(WAIT_TIMES.set_value(wait_times))
    wait_start_times = queue.context.wait_times.start_times
    return Plan(
        now, snapshot, actions, reservations, changes, queue.order, queue.priorities, wait_start_times, diagnostics
    )


def _compute_charges(snapshot: Snapshot, config: Config, state: SchedulerState, now: int) -> list[StateChange]:
    """Return the fairshare charges for the time since the last plan."""
    if config.fairshare.measure == "off":
        return []
    if state.job_overrides:
        # QoS overrides apply. An unconfirmed start may never have happened, so it is not charged.
        snapshot = apply_unconfirmed_starts(snapshot, replace(state, unconfirmed_starts={}))
    return list(charge_usage(snapshot, get_policy_table(snapshot, config), state, now))


def _cancel_immediate_jobs(diagnostics: PlanDiagnostics) -> Iterator[StopAction]:
    """Cancel the immediate jobs that did not start, unless a hold or a start time is the cause."""
    context = diagnostics.context
    for row in context.special_rows:
        job = context.jobs[row]
        if job.immediate and not job.error_message and can_request_stop(job, context.state, context.now):
            reasons, reason_ids = diagnostics.get_pending_reasons()
            reason, is_preempting = reasons[reason_ids[row]], row in diagnostics.preemption_reservations
            if reason is not None and reason.code in ELIGIBLE_CODES | PERMANENT_CODES and not is_preempting:
                yield StopAction(job, "cancel", "now_or_never")


def _update_job_reservations(diagnostics: PlanDiagnostics) -> Iterator[StateChange]:
    """Yield the changes that make the stored job reservations equal to this plan's persistent ones."""
    context = diagnostics.context
    stored = context.state.job_reservations
    current = {context.jobs[row].id: record for row, record in diagnostics.preemption_reservations.items()}
    if context.config.scheduling.keep_reservations:
        for job, start_time, allocation, persistent in diagnostics.get_job_reservations():
            if persistent:
                current[job.id] = PersistentJobReservation(start_time, allocation)
    yield from (JOB_RESERVATIONS.delete_entry(job_id) for job_id in stored if job_id not in current)
    for job_id, record in current.items():
        if stored.get(job_id) != record:
            yield JOB_RESERVATIONS.set_entry(job_id, record)


def _delete_expired_entries(snapshot: Snapshot, state: SchedulerState, now: int) -> Iterator[StateChange]:
    """Yield deletions of the entries in `state` whose job or reservation has ended."""
    for job_id in state.job_overrides:
        if (job := snapshot.jobs.get(job_id)) is None or job.state is JobState.DONE:
            yield JOB_OVERRIDES.delete_entry(job_id)
    for name, reservation in state.reservations.items():
        if all(end_time <= now for _, end_time in reservation.intervals):
            yield RESERVATIONS.delete_entry(name)
    if state.stop_records:
        yield from update_stop_records(snapshot, state)
