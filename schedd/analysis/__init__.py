"""Explanations and estimates, from a plan's `PlanDiagnostics` or from planning again with changed inputs.

The results are typed values, which `schedd.formatting` turns into text. No query changes a plan, and each
has a budget of work.
"""

from schedd.analysis.backfill_windows import BackfillWindow, find_backfill_windows
from schedd.analysis.explanation import Explanation, explain_job
from schedd.analysis.idle_cores import IdleCause, count_idle_cores
from schedd.analysis.start_estimate import StartEstimate, estimate_start, iterate_future_plans
from schedd.analysis.what_if import plan_with_job

__all__ = [
    "BackfillWindow",
    "Explanation",
    "IdleCause",
    "StartEstimate",
    "count_idle_cores",
    "estimate_start",
    "explain_job",
    "find_backfill_windows",
    "iterate_future_plans",
    "plan_with_job",
]
