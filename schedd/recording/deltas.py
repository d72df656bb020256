"""Delta encoding of plan inputs: the first entries hold the complete inputs, and later ones only changes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, count
from operator import is_not, ne
from typing import Any, NamedTuple

from pydantic_core import to_json

from schedd.config.settings import Config
from schedd.model.codec import EncodedJson, decode_change, diff_states, encode_state_value, validate_value
from schedd.model.jobs import Job
from schedd.model.nodes import Node, NodeMetrics, Queue, Server
from schedd.model.reservations import Reservation, ReservationRequest
from schedd.model.snapshot import Snapshot
from schedd.model.state import RESERVATIONS, USAGE_WINDOWS, WAIT_TIMES, PackedWaitTimes, SchedulerState
from schedd.model.stored_names import store_as
from schedd.policy.context import PlanInputs
from schedd.recording.columns import apply_edits, decode_columns, diff_records, encode_columns
from schedd.recording.wait_deltas import apply_wait_delta, diff_wait_times

type RecordingEntry = tuple[str, Any]
"""An entry type and its JSON-serializable data."""


ROWS_PER_ENTRY = 2000
"""The batch size for large queues, which bounds the time that encoding holds the GIL and its memory use."""

SERVICE_SECTIONS = {"server", "log", "access", "http", "replay"}
"""The config sections that are not recorded: no plan depends on them, and they may contain secrets."""


@store_as("server queues reservations reservation_requests")
class SnapshotHeader(NamedTuple):
    """The parts of a snapshot that are small enough to record in full on any change."""

    server: Server = Server()
    queues: tuple[Queue, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    reservation_requests: tuple[ReservationRequest, ...] = ()

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> SnapshotHeader:
        queues = tuple(snapshot.queues.values())
        return cls(snapshot.server, queues, snapshot.reservations, snapshot.reservation_requests)

    def build_snapshot(
        self, jobs: Iterable[Job], nodes: Sequence[Node], node_metrics: Mapping[str, NodeMetrics]
    ) -> Snapshot:
        return Snapshot.create_empty().apply_updates(
            jobs=jobs,
            nodes=nodes,
            node_metrics=node_metrics,
            server=self.server,
            queues=self.queues,
            reservations=self.reservations,
            reservation_requests=self.reservation_requests,
        )


def dump_policy_settings(config: Config, **options: Any) -> dict[str, Any]:
    """Return the settings of `config` that affect a plan, with the effective time zone if it has a name."""
    settings = config.model_dump(mode="json", exclude=SERVICE_SECTIONS, **options)
    time_zone = config.time_zone.key
    return settings if time_zone in (None, "local") else settings | {"timezone": time_zone}


def diff_inputs(old: PlanInputs | None, new: PlanInputs) -> Iterator[RecordingEntry]:
    """Yield the entries that transform `old` into `new`, or all of `new` if `old` is None."""
    if old is None or old.config is not new.config:
        yield "config", dump_policy_settings(new.config)
    before, after = old.snapshot if old else Snapshot.create_empty(), new.snapshot
    if (header := SnapshotHeader.from_snapshot(after)) != SnapshotHeader.from_snapshot(before):
        yield "setting", header
    if after.nodes is not before.nodes:
        yield from _diff_nodes(before.nodes, after.nodes)
    if after.node_metrics != before.node_metrics:
        yield from _diff_node_metrics(before.node_metrics, after.node_metrics)
    if after.jobs is not before.jobs:
        yield from _diff_jobs(before, after)
    yield from _diff_state(old.state if old else SchedulerState(), new.state)


def _iterate_batches[Row](rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    return (rows[start : start + ROWS_PER_ENTRY] for start in range(0, len(rows), ROWS_PER_ENTRY))


def _diff_nodes(old: Sequence[Node], new: Sequence[Node]) -> Iterator[RecordingEntry]:
    if len(old) != len(new):
        yield "nodes_gone", None
        yield from (("nodes", encode_columns(batch)) for batch in _iterate_batches(new))
        return
    for indexes in _iterate_batches(list(compress(count(), map(is_not, old, new, strict=True)))):
        yield (
            "node_edits",
            [indexes, diff_records([old[index] for index in indexes], [new[index] for index in indexes])],
        )


def _diff_node_metrics(old: Mapping[str, NodeMetrics], new: Mapping[str, NodeMetrics]) -> Iterator[RecordingEntry]:
    if removed_names := old.keys() - new.keys():
        yield "readings_gone", list(removed_names)
    if names := list(compress(new, map(ne, new.values(), map(old.get, new), strict=True))):
        yield "readings", [names, encode_columns([new[name] for name in names])]


def _diff_jobs(before: Snapshot, after: Snapshot) -> Iterator[RecordingEntry]:
    old, new, (base_version, changed_ids) = before.jobs, after.jobs, after.jobs_delta
    job_ids = list(changed_ids if base_version is before.jobs_version else {**old, **new})
    removed_ids: list[str] = []
    added: list[Job] = []
    edited: list[tuple[str, Job, Job]] = []
    for job_id, old_job, job in zip(job_ids, map(old.get, job_ids), map(new.get, job_ids), strict=True):
        if job is old_job:
            continue
        if job is None:
            removed_ids.append(job_id)
        elif old_job is None:
            added.append(job)
        else:
            edited.append((job_id, old_job, job))
    if removed_ids:
        yield "jobs_gone", removed_ids
    yield from (("jobs", encode_columns(jobs)) for jobs in _iterate_batches(added))
    for batch in _iterate_batches(edited):
        edited_ids, old_jobs, new_jobs = zip(*batch, strict=True)
        yield "job_edits", [edited_ids, diff_records(old_jobs, new_jobs)]


def _diff_state(old: SchedulerState, new: SchedulerState) -> Iterator[RecordingEntry]:
    if old.wait_times != new.wait_times:
        yield "waits", EncodedJson(to_json(diff_wait_times(old.wait_times, new.wait_times)).decode())
    # The order of overlapping reservations affects the plan, and `diff_states` does not preserve it.
    if list(old.reservations) != list(new.reservations):
        yield "ledger", [(RESERVATIONS.stored_name, name, None) for name in old.reservations]
        old = replace(old, reservations={})
    changes = []
    for field, key, value in diff_states(old, new):
        if field is USAGE_WINDOWS:
            yield "ledger", EncodedJson(f'[["{field.stored_name}",{key},{encode_state_value(value)}]]')
        elif field is not WAIT_TIMES:
            changes.append((field.stored_name, key, value))
    yield from (("ledger", batch) for batch in _iterate_batches(changes))


class DeltaDecoder:
    """Rebuilds plan inputs from the entries that `diff_inputs` yields."""

    def __init__(self) -> None:
        self._config = Config()
        self._header = SnapshotHeader()
        self._nodes: list[Node] = []
        self._node_metrics: dict[str, NodeMetrics] = {}
        self._jobs: dict[str, Job] = {}
        self._state = SchedulerState()
        self._wait_times = PackedWaitTimes()

    def apply_entry(self, entry_type: str, data: Any) -> None:
        match entry_type:
            case "config":
                self._config = Config.model_validate(data)
            case "setting":
                self._header = validate_value(SnapshotHeader, data)
            case "nodes_gone":
                self._nodes = []
            case "nodes":
                self._nodes += decode_columns(Node, data, len(data["name"]))
            case "node_edits":
                _edit_records(self._nodes, *data)
            case "readings":
                names, columns = data
                self._node_metrics.update(zip(names, decode_columns(NodeMetrics, columns, len(names)), strict=True))
            case "readings_gone":
                for name in data:
                    del self._node_metrics[name]
            case "jobs":
                self._jobs.update((job.id, job) for job in decode_columns(Job, data, len(data["id"])))
            case "job_edits":
                _edit_records(self._jobs, *data)
            case "jobs_gone":
                for job_id in data:
                    del self._jobs[job_id]
            case "ledger":
                self._state = self._state.apply_changes(decode_change(*change) for change in data)
            case "waits":
                self._wait_times = apply_wait_delta(self._wait_times, data)
            case _:
                raise ValueError(f"unknown entry type {entry_type!r:.40}")

    def build_inputs(self, now: int) -> PlanInputs:
        snapshot = self._header.build_snapshot(self._jobs.values(), self._nodes, dict(self._node_metrics))
        return PlanInputs(snapshot, self._config, replace(self._state, wait_times=self._wait_times), now)


def _edit_records(rows: Any, keys: list[Any], edits: Mapping[str, Any]) -> None:
    for key, row in zip(keys, apply_edits([rows[key] for key in keys], edits), strict=True):
        rows[key] = row
