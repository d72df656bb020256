"""Recognizes the intentional differences from Maui that one iteration can show."""

import re
from collections import Counter
from itertools import takewhile

from schedd.model.reasons import ReasonCode


def get_action(decision):
    return decision and ("start" if decision.delay is None else "reserve")


class Difference:
    """The decisions of schedd and Maui on `job`. Each `is_` method tests for one cause of their difference."""

    def __init__(self, comparison, job):
        self.job, self.site, self.plan, self.log = job, comparison.site, comparison.plan, comparison.maui.log
        self.context, self.maui_decisions = self.plan.diagnostics.context, comparison.maui.decisions
        self.get_pending_reason = comparison.get_pending_reason
        self.jobs_ahead = comparison.ranked_jobs[: comparison.ranked_jobs.index(job)]
        self.schedd_decision, self.maui_decision = comparison.schedd_decisions.get(job), self.maui_decisions.get(job)
        self.actions = get_action(self.schedd_decision), get_action(self.maui_decision)
        self.schedd_nodes, self.maui_nodes = (
            decision.nodes if decision else {} for decision in (self.schedd_decision, self.maui_decision)
        )
        self.schedd_only_nodes = set(Counter(self.schedd_nodes) - Counter(self.maui_nodes))
        self.differing_nodes = {node for node, _ in self.schedd_nodes.items() ^ self.maui_nodes.items()}
        order = list(self.maui_decisions)
        self.maui_earlier_jobs = order[: order.index(job)] if self.maui_decision else order
        """The jobs on which Maui decided before `job`."""
        self.schedd_earlier_jobs = list(takewhile(job.__ne__, comparison.schedd_decisions))
        self.out_of_order_jobs = [other for other in self.maui_earlier_jobs if other not in self.jobs_ahead]

    def find_category(self):
        return next((kind for kind, is_cause in KINDS.items() if is_cause(self)), None)

    def is_node_packing(self):
        if not self.context.config.placement.pack_nodes:
            return False
        if self.schedd_decision and len(self.schedd_nodes) < self._count_packable_nodes(self.job):
            return True
        refused = re.findall(r"cannot create new reservation for job (\d+)", self.log)
        unschedulable = [
            job
            for job in self.jobs_ahead
            if self._get_reason_code(job) is ReasonCode.RESOURCES and self._count_packable_nodes(job)
        ]
        return self.actions == (None, "start") and self._is_strict_order and set(refused) & set(unschedulable)

    def is_unknown_qos(self):
        reason = self.get_pending_reason(self.job)
        return self._get_reason_code(self.job) is ReasonCode.QOS_DENIED and not re.search(
            rf"\b{reason.subject}\b", self.site.config
        )

    def is_class_job_limit(self):
        reason = self.get_pending_reason(self.job)
        is_too_large = self._get_reason_code(self.job) is ReasonCode.TOO_LARGE
        return is_too_large and reason.subject.startswith("one job of queue") and reason.unit == "cores"

    def is_reservealways_order(self):
        candidates = [self.job, *self.out_of_order_jobs] if self.out_of_order_jobs else []
        maui_later_jobs = self.maui_decisions.keys() - set(self.maui_earlier_jobs)
        if (self.maui_decision and maui_later_jobs.intersection(self.jobs_ahead)) or self.actions == (None, "start"):
            candidates.append(self.job)
        return any("always_book" in self._get_policy(job).flags for job in candidates)

    def is_choice_of_reserved_nodes(self):
        return (
            self.actions == ("reserve", "reserve") and abs(self.schedd_decision.delay - self.maui_decision.delay) < 60
        )

    def is_maxtime_reservation(self):
        has_time_limit = any(reservation.max_overlap for reservation in self._list_reservations_on(self.schedd_nodes))
        return (
            self.actions == ("reserve", "reserve")
            and self.schedd_decision.delay < self.maui_decision.delay
            and has_time_limit
        )

    def is_node_user_job_limit(self):
        limited = {name for name, node in self.context.config.nodes.items() if node.max_user_jobs}
        return self.schedd_decision and ("DEFAULT" in limited or limited & self.schedd_nodes.keys())

    def is_idle_limit(self):
        if self._exceeds_maui_idle_limit:
            return any(
                self._get_reason_code(job) in (ReasonCode.LIMIT, ReasonCode.UNSATISFIABLE) for job in self.jobs_ahead
            )
        reason = self.get_pending_reason(self.job)
        exceeds_schedd_limit = reason and reason.code is ReasonCode.LIMIT and reason.subject.startswith("waiting jobs")
        return exceeds_schedd_limit and any(f"job {job} violates active SOFT" in self.log for job in self.jobs_ahead)

    def is_default_qos_limit(self):
        return (
            self.schedd_decision
            and self.schedd_decision.backfilled
            and not self.maui_decision
            and "job BFWindow violates" in self.log
        )

    def is_soft_limit(self):
        exceeds_maui_limit = f"job {self.job} violates active SOFT" in self.log
        bypassing_jobs = {job for job in self.schedd_earlier_jobs if job not in self.jobs_ahead} - set(
            self.maui_earlier_jobs
        )
        return (
            self.actions == (None, "start") and self.maui_decision.backfilled and exceeds_maui_limit and bypassing_jobs
        )

    def is_single_user_reservation(self):
        if not self.maui_decision or "NODEACCESSPOLICY SINGLEUSER" not in self.site.config_lines:
            return False
        user = self._get_policy(self.job).job_credentials.user
        same_user_decisions = [
            self.maui_decisions[job]
            for job in self.maui_earlier_jobs
            if self._get_policy(job).job_credentials.user == user
        ]
        return any(
            get_action(decision) == "reserve" and decision.nodes.keys() & self.maui_nodes
            for decision in same_user_decisions
        )

    def is_nobf_job(self):
        by_rank = self.actions == (None, "start") and not self.maui_decision.backfilled
        return (
            by_rank
            and "no_backfill" in self._get_policy(self.job).flags
            and self._get_reason_code(self.job) is ReasonCode.PRIORITY
        )

    def is_job_over_limit(self):
        in_pass = self.log.partition("MQueueScheduleIJobs(")[2]
        over = set(filter(self._has_maui_tried_reservation, re.findall(r"job (\d+) violates active", in_pass)))
        if self._is_strict_order:
            return self.actions == ("start", None) and over.intersection(self.jobs_ahead)
        reserved = re.findall(r"job '(\d+)' reserved", self.log.partition(f"job '{self.job}' successfully")[0])
        return over.intersection(reserved) and self.context.config.scheduling.reservation_depth

    def is_reservation_affinity(self):
        if self.actions != ("start", "start") or not (reservations := self._list_reservations_on(self.differing_nodes)):
            return False
        end = self.plan.now + self.context.walltime[self._find_row(self.job)]
        later = any(
            reservation.intervals[0][0] >= end or reservation.intervals[0][1] <= self.plan.now
            for reservation in reservations
        )
        rules = [rule for reservation in reservations for rule in reservation.access]
        affinities = {
            rule.affinity for rule in rules if self._get_policy(self.job).credentials.get(rule.credential) == rule.name
        }
        for bound in (reservation.max_overlap.max_value for reservation in reservations if reservation.max_overlap):
            affinities |= {1} if end - self.plan.now <= bound else {0, 1}
        return affinities and (self._has_node_preference("first") or later or 0 in affinities or len(affinities) > 1)

    def is_lastavailable_order(self):
        return (
            self.actions == ("start", "start")
            and self._has_node_preference("last")
            and self.schedd_only_nodes <= self._claimed_nodes
        )

    def is_aprocs_formula(self):
        by_free_cores = self._has_node_preference("formula") and "APROCS" in self.site.config
        return (
            self.actions == ("start", "start") and by_free_cores and self.differing_nodes & self._running_cores.keys()
        )

    def is_cpuload_order(self):
        if self.actions[0] != "start" or not self._has_node_preference("least_loaded"):
            return False
        used = sum(
            (
                Counter(self.maui_decisions[job].nodes)
                for job in self.maui_earlier_jobs
                if get_action(self.maui_decisions[job]) == "start"
            ),
            self._running_cores,
        )
        free = {self.site.nodes[node]["cores"] - used[node] for node in {*self.schedd_nodes, *self.differing_nodes}}
        return len(self.schedd_nodes) > 1 if len(free) > 1 else self.actions[1] == "start"

    def is_backfill_window(self):
        if (
            self.actions[0] != "start"
            or self._is_strict_order
            or not (self.maui_decision is None or self.maui_decision.backfilled)
        ):
            return False
        walltime = self.context.walltime
        bypassing_jobs = [
            job for job in self.schedd_earlier_jobs if job in self.maui_decisions and job not in self.maui_earlier_jobs
        ]
        return (
            any(self.maui_decisions[job].backfilled for job in self.out_of_order_jobs)
            or any(walltime[self._find_row(job)] > walltime[self._find_row(self.job)] for job in bypassing_jobs)
            or self.schedd_only_nodes & self._claimed_nodes
        )

    def is_unsatisfiable_job(self):
        """Maui defers an unsatisfiable job, but until its next pass treats it as waiting for resources."""
        deferred = set(re.findall(r"cannot create new reservation for job (\d+)", self.log)) & set(self.jobs_ahead)
        impossible = {job for job in self.jobs_ahead if self._get_reason_code(job) is ReasonCode.UNSATISFIABLE}
        if self.actions[0] != "start":
            return False
        if self.maui_decision is None or self.maui_decision.backfilled:
            return any(map(self._has_maui_tried_reservation, impossible))
        return (
            deferred - impossible
            and self.schedd_decision.backfilled
            and self.context.config.scheduling.backfill == "best_fit"
        )

    def is_cross_partition_reservation(self):
        return any(
            len(self._get_partitions(dict(reservation.nodes))) > 1
            for reservation in self._list_reservations_on(self.differing_nodes | self.maui_nodes.keys())
        )

    def is_partition_pass_order(self):
        allowed = self._get_policy(self.job).constraints.partitions or self._get_partitions(self.site.nodes)
        return len(self._get_partitions(self.site.nodes)) > 1 and (len(allowed) > 1 or self.out_of_order_jobs)

    def _find_row(self, job):
        return self.plan.snapshot.find_pending_row(f"{job}.head")

    def _get_policy(self, job):
        return self.context.get_policy(self._find_row(job))

    def _get_reason_code(self, job):
        return (reason := self.get_pending_reason(job)) and reason.code

    def _count_packable_nodes(self, job):
        """Return the node count of `job` if it requests several nodes with several cores each, else 0."""
        count, cores = map(int, re.match(r"(\d+):ppn=(\d+)", self.site.jobs[int(job) - 1]["nodes"]).groups())
        return count if min(count, cores) > 1 else 0

    def _has_node_preference(self, prefer):
        return self.context.config.placement.prefer == prefer

    def _get_partitions(self, nodes):
        return {getattr(self.context.config.nodes.get(node), "partition", None) for node in nodes}

    def _list_reservations_on(self, nodes):
        return [reservation for reservation in self.plan.reservations if dict(reservation.nodes).keys() & nodes]

    def _has_maui_tried_reservation(self, job):
        return f"MJobPReserve({job}," in self.log

    @property
    def _is_strict_order(self):
        return self.context.config.scheduling.backfill == "none"

    @property
    def _exceeds_maui_idle_limit(self):
        return self.schedd_decision and f"job {self.job} violates idle" in self.log

    @property
    def _running_cores(self):
        pairs = (options["hosts"].split(":ppn=") for options in self.site.jobs if "hosts" in options)
        return Counter({node: int(cores) for node, cores in pairs})

    @property
    def _claimed_nodes(self):
        """The nodes that have a reservation, or that Maui allocated or reserved for an earlier job."""
        reserved = {node for reservation in self.plan.reservations for node, _ in reservation.nodes}
        return reserved.union(*(self.maui_decisions[job].nodes for job in self.maui_earlier_jobs))


KINDS = {
    "packing": Difference.is_node_packing,
    "unknown_qos": Difference.is_unknown_qos,
    "class_limit_on_a_job": Difference.is_class_job_limit,
    "reservealways": Difference.is_reservealways_order,
    "booked_nodes": Difference.is_choice_of_reserved_nodes,
    "maxtime": Difference.is_maxtime_reservation,
    "nobf": Difference.is_nobf_job,
    "default_qos_limits": Difference.is_default_qos_limit,
    "idle_limits": Difference.is_idle_limit,
    "soft_limits": Difference.is_soft_limit,
    "single_user_bookings": Difference.is_single_user_reservation,
    "jobs_per_user_on_a_node": Difference.is_node_user_job_limit,
    "jobs_over_a_limit": Difference.is_job_over_limit,
    "affinity": Difference.is_reservation_affinity,
    "lastavailable": Difference.is_lastavailable_order,
    "aprocs": Difference.is_aprocs_formula,
    "cpuload": Difference.is_cpuload_order,
    "backfill_windows": Difference.is_backfill_window,
    "impossible_jobs": Difference.is_unsatisfiable_job,
    "reservations_across_partitions": Difference.is_cross_partition_reservation,
    "partition_passes": Difference.is_partition_pass_order,
}
"""The predicate of each kind in docs/migrating.md. They are tried in this order, the most specific first."""
