"""The eligibility checks, in order. A blocked job's pending reason comes from the first that it fails."""

from schedd.planner.placement.satisfiability import SatisfiabilityCheck
from schedd.policy.eligibility import hold_checks, limit_checks
from schedd.policy.eligibility.check import EligibilityCheck

ELIGIBILITY_CHECKS: list[EligibilityCheck] = [
    hold_checks.ServerStateCheck(),
    hold_checks.StartTimeCheck(),
    hold_checks.QueueAccessCheck(),
    hold_checks.BatchHoldCheck(),
    limit_checks.JobSizeCheck(),
    SatisfiabilityCheck(),
    hold_checks.DeferralCheck(),
    limit_checks.ArrayLimitCheck(),
    limit_checks.RunLimitCheck(),
]
