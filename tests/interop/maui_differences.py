"""Compares schedd's decisions on a site with Maui's."""

from dataclasses import dataclass, replace
from functools import cached_property

from schedd.model.jobs import shorten_job_id
from schedd.model.plan import Plan
from schedd.model.reasons import ELIGIBLE_CODES
from tests.interop.maui_cases import MauiSite
from tests.interop.maui_kinds import Difference, get_action
from tests.interop.maui_runs import MauiOutcome, run_schedd

UNEXPLAINED = "unexplained"


@dataclass
class Comparison:
    site: MauiSite
    maui: MauiOutcome
    plan: Plan
    schedd_decisions: dict

    @cached_property
    def ranked_jobs(self):
        jobs = self.plan.snapshot.pending.items
        return [shorten_job_id(jobs[row].id) for row in self.plan.order.tolist()]

    def get_pending_reason(self, job):
        return self.plan.get_pending_reason(f"{job}.head")

    def find_priority_mismatches(self):
        """Return (Maui's, schedd's) priority for each eligible job where they differ by more than rounding."""
        pairs = zip(self.plan.snapshot.pending.items, self.plan.priority.tolist(), strict=True)
        return {
            job: (self.maui.priorities[job], priority)
            for job, priority in ((shorten_job_id(pending_job.id), priority) for pending_job, priority in pairs)
            if (self.get_pending_reason(job) is None or self.get_pending_reason(job).code in ELIGIBLE_CODES)
            and abs(self.maui.priorities[job] - priority) > 1
        }

    @property
    def has_same_starts(self):
        return _select_starts(self.schedd_decisions) == _select_starts(self.maui.decisions)

    def find_first_difference(self):
        """Return the first job with different decisions, in rank order and then in backfill order, or None."""
        decisions = (*self.schedd_decisions.items(), *self.maui.decisions.items())
        by_rank = {job for job, decision in decisions if not decision.backfilled}
        if self.plan.diagnostics.context.config.scheduling.backfill == "first_fit":
            by_rank = set(self.ranked_jobs)
        for job in (*(job for job in self.ranked_jobs if job in by_rank), *self.schedd_decisions, *self.ranked_jobs):
            schedd_decision, maui_decision = self.schedd_decisions.get(job), self.maui.decisions.get(job)
            if get_action(schedd_decision) != get_action(maui_decision) or (
                schedd_decision and schedd_decision.nodes != maui_decision.nodes
            ):
                return job
        return None


def _select_starts(decisions):
    return {job: decision.nodes for job, decision in decisions.items() if decision.delay is None}


def compare_site(site, maui, directory):
    """Run schedd on `site` at the time in `maui.clock_range` that best reproduces Maui's priorities."""
    comparisons = []
    for now in reversed(maui.clock_range):
        comparisons.append(Comparison(site, maui, *run_schedd(site, directory, now)))
        if not comparisons[-1].find_priority_mismatches():
            break
    return min(comparisons, key=lambda comparison: len(comparison.find_priority_mismatches()))


def _replan_with_pinned_job(comparison, job, directory):
    """Repeat `comparison` with `job` restricted to Maui's nodes, so that the later decisions can be compared."""
    jobs, index = list(comparison.site.jobs), int(job) - 1
    hosts = f"HOSTLIST:{','.join(comparison.maui.decisions[job].nodes)}"
    extension = ";".join(filter(None, (jobs[index].get("attributes", {}).get("x"), hosts)))
    jobs[index] = jobs[index] | {"attributes": {"x": extension}}
    site = replace(comparison.site, jobs=jobs)
    return Comparison(site, comparison.maui, *run_schedd(site, directory, comparison.plan.now))


def classify_differences(comparison, directory):
    """Return the category of each differing job, and the last comparison.

    The comparison continues after a different choice of nodes. Any other difference ends it.
    """
    categories = {}
    while not comparison.has_same_starts and (job := comparison.find_first_difference()) not in categories:
        difference = Difference(comparison, job)
        categories[job] = difference.find_category() or UNEXPLAINED
        if categories[job] in (UNEXPLAINED, "packing", "maxtime") or difference.actions[0] != difference.actions[1]:
            break
        comparison = _replan_with_pinned_job(comparison, job, directory)
    return categories, comparison
