"""Persistent scheduler state that the server does not store.

It changes only through `SchedulerState.apply_changes`, so that the state database can apply the same changes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from schedd.model.requests import Allocation
from schedd.model.reservations import Reservation
from schedd.model.stored_names import get_attribute_names, store_as


@store_as("raw charged")
class FairshareCharge(NamedTuple):
    """Fairshare usage in core-seconds, before and after charge factors."""

    raw: float = 0.0
    charged: float = 0.0


type UsageWindow = Mapping[str, FairshareCharge]
"""Usage by key: `user:alice`, `group:chem`, `account:...`, `queue:...`, `qos:...` or `TOTAL`."""

TOTAL = "total"


@store_as("ignore_limits ignore_reservations hosts partition")
class ForceRunOptions(NamedTuple):
    """The options of `runjob`, which runs a job ahead of all others."""

    ignore_limits: bool = False
    ignore_reservations: bool = False
    hosts: frozenset[str] = frozenset()
    partition: str = ""

    @property
    def restricts_nodes(self) -> bool:
        return bool(self.hosts or self.partition)


@store_as("system_priority priority_offset qos held_by rush")
class JobOverride(NamedTuple):
    """The settings that admins have applied to one job."""

    system_priority: int = 0
    """From 1 to 1000, or 0 if unset. The job outranks all jobs with a lower value."""
    priority_offset: int = 0
    qos: str = ""
    held_by: str = ""
    """The user who placed a batch hold. The server does not store batch holds."""
    force_run: ForceRunOptions | None = None


@store_as("allocation at start_count array index acknowledged batch_position")
class UnconfirmedStart(NamedTuple):
    """A run request that was sent and that server status has not confirmed. Its resources count as allocated."""

    allocation: Allocation
    send_time: int
    start_count: int
    """The job's start count before this start."""
    array_id: str = ""
    subjob_index: int = 0
    """If `array_id` is set, the index of the subjob in an array that the server lists as one job."""
    acknowledged: bool = False
    batch_position: int = 0
    """The 1-based position in the batch being sent; 0 once that batch has ended."""


@store_as("until why count refused_by held retry_times failure_time failure_count")
class Deferral(NamedTuple):
    """A job's record of failed starts. The job is blocked until `end_time` and keeps its rank."""

    end_time: int
    message: str
    deferral_count: int = 0
    refused_by: tuple[str, ...] = ()
    held: bool = False
    """schedd placed the server's `o` hold on it."""
    retry_times: tuple[int, ...] = ()
    """For each node of `refused_by`, the time before which the job does not use it."""
    failure_time: int = 0
    """The time of the last refusal by a node."""
    failure_count: int = 0
    """The number of refusals by nodes."""

    @property
    def retry_time_by_node(self) -> dict[str, int]:
        return dict(zip(self.refused_by, self.retry_times, strict=False))


@store_as("until why failures job user failure_time confirmed")
class NodeBackoff(NamedTuple):
    """A node's record of failed starts. No job is placed on it before `end_time`."""

    end_time: int
    message: str
    backoff_count: int = 1
    job_id: str = ""
    user: str = ""
    """The last job that it refused, and that job's user."""
    failure_time: int = 0
    confirmed: bool = False
    """A job that it refused has run on another node."""


@store_as("start allocation victims")
class PersistentJobReservation(NamedTuple):
    """A job reservation that is stored between iterations."""

    start_time: int
    allocation: Allocation
    victims: tuple[str, ...] = ()
    """The jobs that are being preempted for it."""


@store_as("how at start_count preempted tries obeyed")
class StopRecord(NamedTuple):
    """A stop request sent to the server, recorded to prevent duplicates and to retry it."""

    method: Literal["requeue", "suspend", "cancel"]
    request_time: int
    start_count: int
    preempted: bool = True
    """True for preemption. A job that was suspended for exceeding a limit is never resumed."""
    attempt_count: int = 1
    completed: bool = False
    """Server status has shown the job stopped, so if it is running, it has since been restarted or resumed."""


@store_as("jobs at")
class ShortJobCounter(NamedTuple):
    """The number of short jobs that one user had started by `update_time`, decayed by their age."""

    job_count: float
    update_time: int


WAIT_TIMES_DTYPE = "<i8"


@store_as("serials since bypassed")
class PackedWaitTimes(NamedTuple):
    """Wait times of the pending jobs whose wait does not start at their `eligible_time`.

    Three parallel WAIT_TIMES_DTYPE arrays sorted by serial, because thousands of entries change in one iteration.
    """

    serials: bytes = b""
    start_times: bytes = b""
    """The start of the wait; or, while the job accrues no wait time, -1 minus the seconds accrued."""
    bypass_counts: bytes = b""


class StateChange(NamedTuple):
    """One edit of the state. Create it with the methods of `ScalarField` or `MappingField`."""

    field: StateField[Any]
    key: str | int | None
    """The key in a mapping field, or None for a scalar field."""
    value: Any
    """None deletes the entry."""


@store_as(
    "usage reservations marks starts deferrals avoided promises evictions violations tallies waits "
    "charged_until paused start_times"
)
@dataclass(frozen=True, slots=True)
class SchedulerState:
    usage: Mapping[int, UsageWindow] = field(default_factory=dict)
    """By window start time."""
    reservations: Mapping[str, Reservation] = field(default_factory=dict)
    job_overrides: Mapping[str, JobOverride] = field(default_factory=dict)
    unconfirmed_starts: Mapping[str, UnconfirmedStart] = field(default_factory=dict)
    deferrals: Mapping[str, Deferral] = field(default_factory=dict)
    node_backoffs: Mapping[str, NodeBackoff] = field(default_factory=dict)
    job_reservations: Mapping[str, PersistentJobReservation] = field(default_factory=dict)
    stop_records: Mapping[str, StopRecord] = field(default_factory=dict)
    violations: Mapping[str, int] = field(default_factory=dict)
    """When each ongoing limit violation was first observed, by job id and limit."""
    short_job_counters: Mapping[str, ShortJobCounter] = field(default_factory=dict)
    """By user."""
    wait_times: PackedWaitTimes = field(default_factory=PackedWaitTimes)
    charged_until: int = 0
    paused: bool = False
    corrected_start_times: Mapping[str, int] = field(default_factory=dict)
    """By job id, the start time corrected for clock steps since the server recorded it."""

    def apply_changes(self, changes: Iterable[StateChange]) -> SchedulerState:
        fields: dict[str, Any] = {}
        for state_field, key, value in changes:
            name = state_field.attribute_name
            if key is None:
                fields[name] = value
                continue
            if name not in fields:
                fields[name] = dict(getattr(self, name))
            if value is None:
                fields[name].pop(key, None)
            else:
                fields[name][key] = value
        return replace(self, **fields) if fields else self


class StateField[Value]:
    """A typed reference to the field of the scheduler state that is stored as `stored_name`."""

    def __init__(self, stored_name: str) -> None:
        self.stored_name = stored_name
        self.attribute_name = get_attribute_names(SchedulerState)[stored_name]
        STATE_FIELDS[stored_name] = self

    def __repr__(self) -> str:
        return f"<state field {self.stored_name}>"

    def get_value(self, state: SchedulerState) -> Value:
        value: Value = getattr(state, self.attribute_name)
        return value


class ScalarField[Value](StateField[Value]):
    def set_value(self, value: Value) -> StateChange:
        return StateChange(self, None, value)


class MappingField[Key: (str, int), Value](StateField[Mapping[Key, Value]]):
    def set_entry(self, key: Key, value: Value) -> StateChange:
        return StateChange(self, key, value)

    def delete_entry(self, key: Key) -> StateChange:
        return StateChange(self, key, None)


STATE_FIELDS: dict[str, StateField[Any]] = {}
"""All of the fields below, by stored name."""

USAGE_WINDOWS = MappingField[int, UsageWindow]("usage")
RESERVATIONS = MappingField[str, Reservation]("reservations")
JOB_OVERRIDES = MappingField[str, JobOverride]("marks")
UNCONFIRMED_STARTS = MappingField[str, UnconfirmedStart]("starts")
DEFERRALS = MappingField[str, Deferral]("deferrals")
NODE_BACKOFFS = MappingField[str, NodeBackoff]("avoided")
JOB_RESERVATIONS = MappingField[str, PersistentJobReservation]("promises")
STOP_RECORDS = MappingField[str, StopRecord]("evictions")
VIOLATIONS = MappingField[str, int]("violations")
SHORT_JOB_COUNTERS = MappingField[str, ShortJobCounter]("tallies")
WAIT_TIMES = ScalarField[PackedWaitTimes]("waits")
CHARGED_UNTIL = ScalarField[int]("charged_until")
PAUSED = ScalarField[bool]("paused")
CORRECTED_START_TIMES = MappingField[str, int]("start_times")
