"""The job reservations that earlier plans stored: for a preemptor, or under `scheduling.keep_reservations`."""

from schedd.model.jobs import JobState
from schedd.model.state import PersistentJobReservation
from schedd.planner.passes.forced_runs import try_forced_run
from schedd.planner.passes.pass_state import PassState
from schedd.planner.resources.values import Candidate, Placement
from schedd.policy.context import SchedulingContext
from schedd.policy.stop_records import EXIT_TIMEOUT_SECONDS, is_stop_completed, is_stop_in_progress


def restore_job_reservations(state: PassState) -> None:
    """Reserve the stored placements, all before any is moved earlier, so that none can displace another."""
    context, resources = state.context, state.resources
    records = sorted(context.state.job_reservations.items(), key=lambda item: (item[1].start_time, item[0]))
    for job_id, record in records:
        row = context.snapshot.find_pending_row(job_id)
        is_still_needed = record.victims or context.config.scheduling.keep_reservations
        if row is None or state.queue.block_reasons.get_reason(row) or not is_still_needed:
            continue
        candidate = resources.create_candidate(row)
        claim = resources.build_claim(record.allocation, candidate.allocator)
        if claim is not None and _uses_allowed_nodes(candidate, record):
            start_time = max(record.start_time, context.now)
            placement = Placement(start_time, start_time + candidate.walltime, claim, record.allocation)
            resources.reserve_claim(claim, start_time, placement.end_time)
            state.restored_reservations.append((candidate, placement, record))


def _uses_allowed_nodes(candidate: Candidate, record: PersistentJobReservation) -> bool:
    """Return whether the request and the queue of `candidate` still allow every node of `record`."""
    indexes, chunks = candidate.allocator.node_table.cluster.node_indexes, candidate.allocator.request.chunks
    return all(
        any(chunk.node_mask is None or chunk.node_mask[indexes[task.node]] for chunk in chunks)
        for task in record.allocation
    )


def renew_job_reservations(state: PassState) -> None:
    """Start each job with a restored reservation if it fits, or else reserve its earliest placement."""
    for candidate, placement, record in state.restored_reservations:
        state.resources.release_claim(placement.claim, placement.start_time, placement.end_time)
        _renew_job_reservation(state, candidate, placement, record)


def _renew_job_reservation(
    state: PassState, candidate: Candidate, placement: Placement, record: PersistentJobReservation
) -> None:
    context, table, row = state.context, state.job_reservations, candidate.row
    force_run = context.overrides[row].force_run if row in context.overrides else None
    if (force_run and try_forced_run(state, row, force_run)) or not state.limit_usage.is_within_limits(row, soft=False):
        return
    if table.remaining_searches <= 0 and placement.start_time > context.now:
        table.add_hard_reservation(candidate, placement)
    elif not (force_run and force_run.restricts_nodes) and state.start_out_of_order(candidate):
        return
    elif record.victims:
        usable_nodes = state.resources.usable_nodes
        if (usable_nodes is None or usable_nodes[placement.claim.nodes].all()) and _is_being_vacated(context, record):
            state.preemption.reserve_for_preemptor(candidate, placement, record)
            state.exclude_job(row)
    elif (result := table.search_placement(candidate)) is not None:
        table.add_hard_reservation(candidate, result[0])


def _is_being_vacated(context: SchedulingContext, record: PersistentJobReservation) -> bool:
    """Return whether every victim in `record` is stopping or has stopped: the node list may lag behind."""

    def is_still_running(job_id: str) -> bool:
        job, stop_record = context.snapshot.jobs.get(job_id), context.state.stop_records.get(job_id)
        if job is None or job.state not in (JobState.RUNNING, JobState.EXITING):
            return False
        return stop_record is None or not (
            is_stop_completed(job, stop_record) or is_stop_in_progress(job, context.state, context.now)
        )

    return abs(context.now - record.start_time) < EXIT_TIMEOUT_SECONDS and not any(
        map(is_still_running, record.victims)
    )
