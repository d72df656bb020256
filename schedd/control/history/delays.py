"""Records each delay of a job's reserved start time, with its cause."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import tzinfo
from functools import cached_property
from typing import Any, Literal, NamedTuple

from schedd.control.history.store import JsonSection
from schedd.model.jobs import PENDING_STATES, Job, shorten_job_id
from schedd.model.plan import JobReservation, Plan
from schedd.model.reasons import ELIGIBLE_CODES
from schedd.model.snapshot import CLOSED
from schedd.model.stored_names import store_as
from schedd.model.units import UNLIMITED_WALLTIME, format_timestamp

TOLERANCE_SECONDS = 60
"""A job starts one poll after its nodes become free, which does not count as a delay."""
MAX_DELAY_COUNT = 20

type DelayType = Literal["started", "outranked", "overran", "extended", "reservation", "nodes", "blocked", ""]
type DelayCause = tuple[str, DelayType]
"""The `cause` and `delay_type` of a `StartDelay`. Both are empty if the cause is unknown."""


@store_as("at before after cause how")
class StartDelay(NamedTuple):
    detection_time: int
    old_start_time: int
    new_start_time: int
    cause: str
    """A reservation name if `delay_type` is `reservation`, a node name if it is `nodes`, otherwise a job id."""
    delay_type: DelayType


_CAUSE_TEMPLATES: dict[DelayType, str] = {
    "started": "job {job} started on its nodes",
    "outranked": "job {job} came to rank above it",
    "overran": "job {job} ran past its walltime",
    "extended": "job {job} was given more time",
    "reservation": "reservation {name} took its nodes",
    "nodes": "node {name} went out of service",
    "blocked": "it was held or over a limit for a time",
}


def format_delay(delay: StartDelay, time_zone: tzinfo) -> str:
    detection_time, old_start_time, new_start_time = (
        "an unknown time" if timestamp >= UNLIMITED_WALLTIME else format_timestamp(timestamp, time_zone, "%b %d %H:%M")
        for timestamp in delay[:3]
    )
    text = f"{detection_time}: its start moved from {old_start_time} to {new_start_time}"
    cause = _CAUSE_TEMPLATES.get(delay.delay_type, "").format(job=shorten_job_id(delay.cause), name=delay.cause)
    return f"{text}, because {cause}" if cause else text


class DelayRecord(NamedTuple):
    """A job's last known job reservation and its delays. It is stored as a JSON array, in field order."""

    start_time: int
    nodes: tuple[str, ...]
    """Empty once the job has started."""
    update_time: int
    delays: tuple[StartDelay, ...] = ()
    loss_cause: DelayCause | None = None
    """Set while the job has no job reservation. The delay is known only once it gets another or starts."""


def _decode_record(fields: Any) -> DelayRecord:
    start_time, nodes, update_time, delays, loss_cause = fields
    delays = tuple(map(StartDelay._make, delays))
    return DelayRecord(start_time, tuple(nodes), update_time, delays, loss_cause and tuple(loss_cause))


class DelayHistory(JsonSection[str, DelayRecord]):
    def __init__(self) -> None:
        super().__init__(_decode_record)

    def apply_plan(self, plan: Plan, sending: bool) -> None:
        analyzer = _DelayAnalyzer(plan, sending)
        job_reservations = {reservation.job.id: reservation for reservation in reversed(plan.job_reservations)}
        for job_id in self.values.keys() - job_reservations.keys():
            record, job = self.values[job_id], plan.snapshot.jobs.get(job_id)
            if job is None:
                self.remove_entry(job_id)
            elif not record.nodes:
                continue
            elif job.state not in PENDING_STATES:
                delays = _append_delay(record, job, job.start_time or plan.now, analyzer) if job.allocation else ()
                self.set_entry(job_id, DelayRecord(record.start_time, (), plan.now, delays))
            elif record.loss_cause is None:
                self.set_entry(job_id, record._replace(loss_cause=analyzer.find_cause(job, record)))
        for job_id, job_reservation in job_reservations.items():
            self._update_record(job_reservation, self.values.get(job_id), analyzer)

    def restore_records(self, records: Mapping[str, Any]) -> None:
        """Replace the contents with `records`, an earlier copy of `values` that may have been decoded from JSON."""
        for job_id in list(self.values):
            self.remove_entry(job_id)
        for job_id, fields in records.items():
            self.set_entry(job_id, _decode_record(fields))

    def _update_record(self, reservation: JobReservation, record: DelayRecord | None, analyzer: _DelayAnalyzer) -> None:
        start_time, delays = reservation.start_time, record.delays if record else ()
        nodes = tuple(task.node for task in reservation.allocation)
        if record and record.nodes:
            if 0 <= start_time - record.start_time <= TOLERANCE_SECONDS:
                if nodes == record.nodes and record.loss_cause is None:
                    return
                # Keeping the recorded start time lets small delays accumulate until they exceed the tolerance.
                start_time = record.start_time
            delays = _append_delay(record, reservation.job, start_time, analyzer)
        self.set_entry(reservation.job.id, DelayRecord(start_time, nodes, analyzer.plan.now, delays))


def _append_delay(record: DelayRecord, job: Job, start_time: int, analyzer: _DelayAnalyzer) -> tuple[StartDelay, ...]:
    """Return `record.delays`, with the delay to `start_time` if that exceeds the tolerance."""
    delays, cause = record.delays, record.loss_cause
    if start_time - record.start_time <= TOLERANCE_SECONDS:
        return delays
    if not (cause and cause[1]):
        cause = analyzer.find_cause(job, record, start_time)
    # An overrunning job causes a small delay in every iteration, so consecutive delays with one cause are merged.
    if delays and (delays[-1].cause, delays[-1].delay_type, delays[-1].new_start_time) == (*cause, record.start_time):
        return (*delays[:-1], delays[-1]._replace(new_start_time=start_time))
    return (*delays, StartDelay(analyzer.plan.now, record.start_time, start_time, *cause))[-MAX_DELAY_COUNT:]


class _DelayAnalyzer:
    """Finds what occupies the formerly reserved nodes of a job in `plan`. Its indexes are built on first use."""

    def __init__(self, plan: Plan, sending: bool) -> None:
        self.plan = plan
        self._sending = sending

    def find_cause(self, job: Job, record: DelayRecord, new_start_time: int | None = None) -> DelayCause:
        return next(self._iterate_causes(job, record, new_start_time), ("", ""))

    def _iterate_causes(self, job: Job, record: DelayRecord, new_start_time: int | None) -> Iterator[DelayCause]:
        """Yield the possible causes of the delay of `job`, most specific first."""
        if (reason := self.plan.get_pending_reason(job.id)) and reason.code not in ELIGIBLE_CODES:
            yield "", "blocked"
        snapshot, now = self.plan.snapshot, self.plan.now
        node_indexes = snapshot.cluster.node_indexes
        for name in record.nodes:
            if name not in node_indexes or snapshot.node_columns.availability[node_indexes[name]] == CLOSED:
                yield name, "nodes"

        starting_jobs = (other for name in record.nodes for other in self._starting_jobs_by_node.get(name, ()))
        rows = (row for name in record.nodes for row in snapshot.get_allocation_rows(node_indexes[name]))
        jobs = [other._replace(start_time=now) for other in starting_jobs] + [
            snapshot.allocations.items[row] for row in rows
        ]
        jobs = sorted((other for other in jobs if other.id != job.id), key=_get_end_time, reverse=True)
        overlapping_jobs = [other for other in jobs if _get_end_time(other) > record.start_time]
        min_start_time = min(record.update_time + 1, now)
        yield from ((other.id, "started") for other in overlapping_jobs if other.start_time >= min_start_time)
        yield from ((other.id, "overran") for other in jobs if _get_end_time(other) <= now)

        end_time = record.start_time + job.walltime
        for reservation in self.plan.reservations:
            overlaps = any(start < end_time and record.start_time < end for start, end in reservation.intervals)
            if overlaps and not dict(reservation.nodes).keys().isdisjoint(record.nodes):
                yield reservation.name, "reservation"
        for name in record.nodes:
            for other, start_time, *_ in self._job_reservations_by_node.get(name, ()):
                if other.id == job.id:
                    break
                if start_time < end_time and record.start_time < start_time + other.walltime:
                    yield other.id, "outranked"
        yield from ((other.id, "extended") for other in overlapping_jobs if _get_end_time(other) == new_start_time)

    @cached_property
    def _starting_jobs_by_node(self) -> dict[str, list[Job]]:
        jobs_by_node = defaultdict(list)
        for start in self.plan.starts if self._sending else ():
            for task in start.allocation:
                jobs_by_node[task.node].append(start.job)
        return jobs_by_node

    @cached_property
    def _job_reservations_by_node(self) -> dict[str, list[JobReservation]]:
        reservations_by_node = defaultdict(list)
        for reservation in self.plan.job_reservations:
            for task in reservation.allocation:
                reservations_by_node[task.node].append(reservation)
        return reservations_by_node


def _get_end_time(job: Job) -> int:
    return job.start_time + job.walltime
