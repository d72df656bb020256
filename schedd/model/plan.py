"""The planner's output: actions, job reservations, pending reasons and state changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from schedd.model.columnar.table import Floats, Ints
from schedd.model.jobs import Job
from schedd.model.reasons import PendingReason
from schedd.model.requests import Allocation
from schedd.model.reservations import Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import StateChange


class StartAction(NamedTuple):
    job: Job
    """For an array that is listed as one job, the subjob, whose id is not in the snapshot yet."""
    allocation: Allocation
    backfilled: bool = False
    subjob_index: int | None = None
    """Set only for a subjob of an array that is listed as one job."""

    @property
    def listed_id(self) -> str:
        """The id under which the snapshot has the job."""
        return self.job.id if self.subjob_index is None else self.job.array_id


class StopAction(NamedTuple):
    job: Job
    method: Literal["requeue", "suspend", "cancel"]
    cause: Literal["preempted", "walltime", "resources", "now_or_never"]
    subject: str = ""
    """The id of the preempting job, or the resource whose limit the job exceeds."""


class ResumeAction(NamedTuple):
    job: Job


class ReservationDecision(NamedTuple):
    """The decision on a reservation request: one allocation per interval, or none to deny it."""

    reservation: str
    allocations: tuple[Allocation, ...]


type Action = StartAction | StopAction | ResumeAction | ReservationDecision


class JobReservation(NamedTuple):
    """Nodes reserved for a pending job from `start_time`."""

    job: Job
    start_time: int
    """UNLIMITED_WALLTIME or later if it depends on jobs without a walltime."""
    allocation: Allocation
    persistent: bool = False
    """No later job can displace the reservation, so `start_time` is guaranteed rather than estimated."""


class PendingReasonTable(NamedTuple):
    reasons: Sequence[PendingReason | None]
    """The distinct reasons. The first is None, for a job that starts."""
    reason_ids: Ints
    """For each row of `snapshot.pending`, an index into `reasons`."""


class PlanDetails(Protocol):
    """The results for the jobs that remain pending. They are computed lazily, as a simulation never needs them."""

    def get_job_reservations(self) -> Sequence[JobReservation]: ...

    def get_pending_reasons(self) -> PendingReasonTable: ...


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    now: int
    snapshot: Snapshot
    """The effective snapshot: unconfirmed starts appear as starting jobs, and QoS overrides are applied."""
    actions: Sequence[Action]
    reservations: Sequence[Reservation]
    """Admin, standing and server reservations, with their intervals up to the planning horizon."""
    changes: Sequence[StateChange]
    """Applied whether or not the actions succeed. The daemon records starts and stops separately."""
    order: Ints
    """Every row of `snapshot.pending`, highest rank first."""
    priority: Floats
    """By row."""
    wait_start_times: Ints
    """By row, the timestamp from which the job's wait time counts."""
    diagnostics: PlanDetails

    @property
    def job_reservations(self) -> Sequence[JobReservation]:
        return self.diagnostics.get_job_reservations()

    @property
    def pending_reasons(self) -> PendingReasonTable:
        return self.diagnostics.get_pending_reasons()

    @property
    def starts(self) -> list[StartAction]:
        return [action for action in self.actions if isinstance(action, StartAction)]

    def get_pending_reason(self, job_id: str) -> PendingReason | None:
        row = self.snapshot.find_pending_row(job_id)
        return None if row is None else self.pending_reasons.reasons[self.pending_reasons.reason_ids[row]]

    def iterate_pending_jobs(self) -> Iterator[tuple[Job, PendingReason]]:
        """Yield each job that remains pending and its reason, highest rank first."""
        reasons, reason_ids = self.pending_reasons
        jobs = self.snapshot.pending.items
        for row, reason_id in zip(self.order.tolist(), reason_ids[self.order].tolist(), strict=True):
            if (reason := reasons[reason_id]) is not None:
                yield jobs[row], reason
