"""Formats a job's resource request, and the suggested changes to it."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from schedd.analysis.suggestions import Suggestion
from schedd.formatting.reasons import format_datetime, format_quantity
from schedd.model.jobs import Job, shorten_job_id
from schedd.model.reasons import ReasonCode
from schedd.model.requests import MEMORY, Arrangement, Chunk, ResourceRequest, Sharing, get_amount
from schedd.model.units import UNLIMITED_WALLTIME, format_duration, format_size
from schedd.policy.effective import EffectivePolicy
from schedd.text import format_count

_ARRANGEMENT_TEXTS = {
    Arrangement.FREE: "on any number of nodes",
    Arrangement.PACK: "all on one host",
    Arrangement.SCATTER: "each on a host of its own",
    Arrangement.VSCATTER: "each on a node of its own",
}
_SHARING_TEXTS = {
    Sharing.SAME_USER: "It shares nodes only with its owner's other jobs.",
    Sharing.WHOLE_NODE: "It takes whole nodes.",
    Sharing.WHOLE_HOST: "It takes whole hosts.",
}
_UNBLOCK_CONDITIONS = {
    ReasonCode.HELD: "its hold is released (qrls {id})",
    ReasonCode.DEPENDENCY: "its dependency is met",
    ReasonCode.DEPENDENCY_NEVER_SATISFIED: "it is submitted again without the dependency",
    ReasonCode.START_TIME: "its start time has come or is changed (qalter -a)",
    ReasonCode.BATCH_HOLD: "an operator lifts the batch hold (releasehold {id})",
    ReasonCode.DEFERRED: "an operator ends the deferral (releasehold {id})",
}
_MAX_CHUNK_COUNT = 8
_MAX_LIST_LENGTH = 8


def format_list(items: list[str]) -> str:
    """Join `items` as in "a, b and c". The end of a long list is replaced by its count."""
    if len(items) > _MAX_LIST_LENGTH:
        items = [*items[: _MAX_LIST_LENGTH - 1], f"{len(items) - _MAX_LIST_LENGTH + 1} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _format_chunk(chunk: Chunk) -> str:
    amounts = format_list([format_quantity(amount, name) for name, amount in chunk.amounts]) or "nothing"
    text = f"{format_count(chunk.count, 'task')} of {amounts}"
    if chunk.features:
        text += f", on nodes with {format_list(sorted(chunk.features))}"
    return text + (f", on {chunk.host}" if chunk.host else "")


def format_request(job: Job, policy: EffectivePolicy, pack_nodes: bool) -> Iterator[str]:
    """Yield sentences that describe the request of `job`, and the constraints that `policy` adds."""
    request, constraints, arrangement = job.request, policy.constraints, job.request.arrangement
    if arrangement is Arrangement.NODES:
        arrangement = Arrangement.FREE if pack_nodes and request.is_packable else Arrangement.SCATTER
    chunks = "; ".join(map(_format_chunk, request.chunks[:_MAX_CHUNK_COUNT]))
    if len(request.chunks) > _MAX_CHUNK_COUNT:
        chunks += "; ..."
    yield chunks + (f", {_ARRANGEMENT_TEXTS[arrangement]}." if request.task_count > 1 else ".")
    if job.walltime < UNLIMITED_WALLTIME:
        yield f"Walltime {format_duration(job.walltime)}."
    elif policy.default_walltime:
        yield f"No walltime, so it is planned as {format_duration(policy.default_walltime)}."
    else:
        yield "No walltime, so it is planned as unlimited and fits no gap before a reservation."
    if job.subjobs:
        yield f"An array with {format_count(job.subjobs.subjob_count, 'member')} yet to start; all this is of the next."
    if request.sharing in _SHARING_TEXTS:
        yield _SHARING_TEXTS[request.sharing]
    elif constraints.exclusive or constraints.same_user:
        yield _SHARING_TEXTS[Sharing.WHOLE_NODE if constraints.exclusive else Sharing.SAME_USER]
    yield from _format_constraints(request, policy)


def _format_constraints(request: ResourceRequest, policy: EffectivePolicy) -> Iterator[str]:
    constraints, queue = policy.constraints, policy.job_credentials.queue
    for prefix, names in (
        ("Only on", request.hosts),
        ("Not on", request.excluded_hosts),
        ("Only in partition", request.partitions or constraints.partitions),
        ("All its nodes share one of", request.node_sets),
        ("All its nodes have the same", request.group_by and [request.group_by]),
        (f"Queue {queue} keeps it to nodes with", constraints.features),
        *((f"Queue {queue} keeps it to", hosts) for hosts in constraints.host_lists),
    ):
        if names:
            yield f"{prefix} {format_list(sorted(names))}."
    if reservation_name := request.reservation or policy.reservation:
        yield f"Only inside reservation {reservation_name}."
    elif "" in (request.reservation, policy.reservation):
        yield "Only inside a reservation."
    if request.job_wide:
        yield f"Besides, {format_list([format_quantity(amount, name) for name, amount in request.job_wide])}."


def format_suggestion(job: Job, suggestion: Suggestion, time_zone: ZoneInfo) -> str:
    job_id = shorten_job_id(job.id)
    changes = list(_format_request_changes(job.request, suggestion.job.request))
    if suggestion.job.walltime != job.walltime:
        walltime = format_duration(suggestion.job.walltime)
        # If other changes are needed too, this command alone would not start the job.
        command = "" if changes else f" (qalter -l walltime={walltime} {job_id})"
        changes.append(f"with walltime {walltime} or less{command}")
    if suggestion.qos:
        changes.append(f"with QoS {suggestion.qos} (setqos {suggestion.qos} {job_id})")
    clauses = [format_list(changes)] if changes else []
    if templates := [_UNBLOCK_CONDITIONS[code] for code in suggestion.lifted_codes if code in _UNBLOCK_CONDITIONS]:
        clauses.append(f"once {format_list(templates).format(id=job_id)}")
    effect = "starts now" if suggestion.outcome == "now" else "waits its turn"
    if suggestion.start_time is not None:
        effect = f"should start by {format_datetime(suggestion.start_time, time_zone)}"
    return f"It {effect} {', '.join(clauses)}."


def _format_request_changes(old: ResourceRequest, new: ResourceRequest) -> Iterator[str]:
    if new.task_count != old.task_count:
        noun = "node" if old.arrangement is Arrangement.NODES else "task"
        memory = f" and {format_size(new.get_total(MEMORY))} of memory in all" if new.get_total(MEMORY) else ""
        yield f"with {format_count(new.task_count, noun)} instead of {old.task_count}{memory}"
        return
    for name in sorted({name for chunk in old.chunks for name, _ in chunk.amounts}):
        if new.get_total(name) != old.get_total(name):
            max_amount = max(get_amount(chunk.amounts, name) for chunk in new.chunks)
            total = f" a task ({format_quantity(new.get_total(name), name)} in all)" if new.task_count > 1 else ""
            yield f"with at most {format_quantity(max_amount, name)}{total}"
    if removed_names := _collect_hosts_and_features(old) - _collect_hosts_and_features(new):
        yield f"without asking for {format_list(sorted(removed_names))}"


def _collect_hosts_and_features(request: ResourceRequest) -> set[str]:
    return {*request.hosts, *(name for chunk in request.chunks for name in (*chunk.features, chunk.host) if name)}
