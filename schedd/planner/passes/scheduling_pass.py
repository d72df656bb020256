"""The planner's pass over the ranked queue."""

from schedd.planner.passes.attempt import Started, Unschedulable, try_start
from schedd.planner.passes.forced_runs import start_forced_runs
from schedd.planner.passes.pass_state import PassState
from schedd.planner.passes.persistent_reservations import renew_job_reservations, restore_job_reservations
from schedd.planner.passes.phases import create_phases
from schedd.planner.passes.reservation_requests import decide_reservation_requests
from schedd.planner.passes.resumption import resume_suspended_jobs

PRE_PASS_STEPS = [
    restore_job_reservations,
    decide_reservation_requests,
    start_forced_runs,
    renew_job_reservations,
    resume_suspended_jobs,
]
"""These take resources, in this order, before the queue is traversed."""


def run_scheduling_pass(state: PassState) -> None:
    """Add to `state.actions` every start, resumption, preemption and reservation decision of one plan."""
    for step in PRE_PASS_STEPS:
        step(state)
    for phase in create_phases(state):
        for candidate in phase.iterate_candidates():
            match try_start(candidate, state, phase.reservation_stop_index):
                case Started() as start:
                    phase.handle_start(candidate, start)
                case Unschedulable() as failure:
                    # Its job reservation is made lazily: in a later `try_start`, or after the pass.
                    phase.candidates.prune_equivalent(failure)
                    phase.handle_failure(candidate, failure)
