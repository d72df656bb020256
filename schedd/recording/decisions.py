"""The recorded output of a plan: its decisions, and a summary of the jobs that remain pending."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import is_not
from typing import Literal, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from schedd.model.codec import encode_json
from schedd.model.plan import Action, Plan, ReservationDecision, ResumeAction, StartAction
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import Allocation
from schedd.planner.validation.plan_validator import ValidationFailure

_REASON_CODES = ("", *ReasonCode)


DecisionType = Literal["start", "requeue", "suspend", "cancel", "resume", "confirm", "deny", "book"]


class Decision(NamedTuple):
    action: DecisionType
    job_id: str
    """For `confirm` and `deny`, the reservation id."""
    allocation: Allocation = ()
    start_time: int = 0
    """For `book`, the start of the job reservation."""
    cause: str = ""
    subject: str = ""
    rejected: bool = False
    """The plan validator rejected the action."""


class PendingSummary(NamedTuple):
    """A summary of the jobs that remain pending, which are too many to record in every iteration."""

    job_reservations: tuple[Decision, ...]
    reason_counts: dict[str, int]
    """Job counts by reason code."""
    reason_checksum: int
    order_checksum: int


def list_decisions(plan: Plan, rejections: Iterable[ValidationFailure] = ()) -> tuple[Decision, ...]:
    rejected_ids = {id(failure.action) for failure in rejections}
    return tuple(_convert_action(action)._replace(rejected=id(action) in rejected_ids) for action in plan.actions)


def _convert_action(action: Action) -> Decision:
    if isinstance(action, StartAction):
        return Decision("start", action.job.id, action.allocation, cause="backfill" if action.backfilled else "")
    if isinstance(action, ResumeAction):
        return Decision("resume", action.job.id)
    if isinstance(action, ReservationDecision):
        tasks = tuple(task for allocation in action.allocations for task in allocation)
        return Decision("confirm" if action.allocations else "deny", action.reservation, tasks)
    return Decision(action.method, action.job.id, cause=action.cause, subject=action.subject)


class PendingSummarizer:
    """Summarizes successive plans. There can be one reason per job, so unchanged reasons keep their fingerprints."""

    def __init__(self) -> None:
        self._reasons: list[PendingReason | None] = []
        self._fingerprints = np.zeros((2, 0), "<u4")

    def summarize_plan(self, plan: Plan) -> PendingSummary:
        reasons, reason_ids = plan.pending_reasons
        code_indexes, checksums = self._update_fingerprints(reasons)
        job_counts = np.bincount(code_indexes[reason_ids]).tolist()
        return PendingSummary(
            tuple(
                Decision("book", reservation.job.id, reservation.allocation, reservation.start_time)
                for reservation in plan.job_reservations
            ),
            {code: job_count for code, job_count in zip(_REASON_CODES, job_counts, strict=False) if code and job_count},
            crc32(checksums[reason_ids].data),
            crc32(plan.order.astype("<u4", order="C").data),
        )

    def _update_fingerprints(self, reasons: Sequence[PendingReason | None]) -> NDArray[np.uint32]:
        common_count = min(len(reasons), len(self._reasons))
        changed_indexes = [
            *compress(count(), map(is_not, reasons, self._reasons, strict=False)),
            *range(common_count, len(reasons)),
        ]
        fingerprints = np.zeros((2, len(reasons)), "<u4")
        fingerprints[:, :common_count] = self._fingerprints[:, :common_count]
        if changed_indexes:
            fingerprints.T[changed_indexes] = [_get_fingerprint(reasons[index]) for index in changed_indexes]
        self._reasons, self._fingerprints = list(reasons), fingerprints
        return fingerprints


@lru_cache(maxsize=4096)
def _get_fingerprint(reason: PendingReason | None) -> tuple[int, int]:
    """Return the index of the code of `reason` in `_REASON_CODES`, and the checksum of `reason`."""
    return _REASON_CODES.index(reason.code) if reason else 0, crc32(encode_json(reason).encode())
