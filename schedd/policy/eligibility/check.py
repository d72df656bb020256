"""The extension point for rules that block jobs. `schedd.planner.eligibility` lists the checks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from schedd.model.columnar.table import Ints
from schedd.model.reasons import DetailedReason
from schedd.policy.context import SchedulingContext
from schedd.policy.eligibility.reason_builder import PendingReasonBuilder


class WaitEffect(IntEnum):
    """How being blocked affects a job's wait time, subject to the setting `scheduling.wait_counts`."""

    NONE = 0
    """The wait continues to count."""
    LIMITED = 1
    """Other jobs use up a limit."""
    PAUSED = 2
    """The job could not run even on an idle cluster."""
    RESTARTED = 3
    """The server holds the job, and restarts its wait on release."""


class EligibilityCheck(ABC):
    """A subclass implements `block_jobs`, which serves both the planner and `checkjob`."""

    wait_effect = WaitEffect.PAUSED

    @abstractmethod
    def block_jobs(self, context: SchedulingContext, reasons: PendingReasonBuilder) -> None:
        """Assign a reason in `reasons` to every job of `context` that fails this check."""

    def explain_job(self, context: SchedulingContext, row: int) -> Iterable[DetailedReason]:
        """Return each way in which the job at `row` fails this check. Override it to add amounts."""
        reasons = BlockReasons(len(context.jobs))
        self.block_jobs(context, reasons)
        reason = reasons.get_reason(row)
        return [] if reason is None else [DetailedReason(reason)]


class BlockReasons(PendingReasonBuilder):
    """The reasons of the blocked jobs, with each reason's effect on the wait time."""

    def __init__(self, row_count: int) -> None:
        super().__init__([None], np.zeros(row_count, np.int64))
        self._wait_effects = [WaitEffect.NONE]

    def record_wait_effect(self, wait_effect: WaitEffect) -> None:
        """Give `wait_effect` to the reasons that were added since the last call."""
        self._wait_effects += [wait_effect] * (len(self.reasons) - len(self._wait_effects))

    def get_wait_effects(self) -> Ints:
        """Return the `WaitEffect` of each row."""
        return np.fromiter(self._wait_effects, np.int64)[self.reason_ids]


def run_checks(checks: Iterable[EligibilityCheck], context: SchedulingContext) -> BlockReasons:
    """Return, for each job of `context`, the reason from the first of `checks` that it fails."""
    reasons = BlockReasons(len(context.jobs))
    for check in checks:
        check.block_jobs(context, reasons)
        reasons.record_wait_effect(check.wait_effect)
    return reasons
