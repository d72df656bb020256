"""The jobs that an admin has told schedd to start now, with `runjob` or `qrun`."""

from schedd.model.reasons import ReasonCode
from schedd.model.state import ForceRunOptions
from schedd.planner.passes.pass_state import PassState


def list_overridden_codes(options: ForceRunOptions) -> set[ReasonCode]:
    """Return the pending reasons that do not stop a forced run with `options`."""
    codes = {ReasonCode.BATCH_HOLD, ReasonCode.DEFERRED, ReasonCode.NEGATIVE_PRIORITY}
    if options.ignore_limits:
        codes |= {ReasonCode.LIMIT, ReasonCode.TOO_LARGE}
    if options.ignore_reservations:
        codes |= {ReasonCode.RESERVATION, ReasonCode.AWAITS_RESERVATION}
    return codes


def start_forced_runs(state: PassState) -> None:
    """Try each forced run. One of a job with a stored reservation is tried when that is renewed."""
    restored_rows = {candidate.row for candidate, _, _ in state.restored_reservations}
    for row, job_override in sorted(state.context.overrides.items()):
        options = job_override.force_run
        if options and row not in restored_rows and not try_forced_run(state, row, options) and options.restricts_nodes:
            # The pass could start it on other nodes, and the admin's request would appear to be met.
            state.exclude_job(row)


def try_forced_run(state: PassState, row: int, options: ForceRunOptions) -> bool:
    """Start the job at `row` if `options` allow and it fits. Return whether it started."""
    resources, table = state.resources, state.resources.node_table
    reason = state.queue.block_reasons.get_reason(row)
    if reason is not None and reason.code not in list_overridden_codes(options):
        return False
    if not options.ignore_limits and not state.limit_usage.is_within_limits(row, soft=False):
        return False
    candidate = resources.create_candidate(row)
    available = resources.idle if options.ignore_reservations else resources.get_available_resources(candidate)
    if options.hosts:
        available = available.restrict_nodes(table.get_host_mask(options.hosts))
    if options.partition:
        available = available.restrict_nodes(table.partitions.get(options.partition, ~table.all_nodes))
    return state.start_out_of_order(candidate, available)
