"""The reference planner's nodes: a list of claims for each node, which every query sums again."""

from collections import Counter
from typing import NamedTuple

from schedd.model.nodes import NodeState
from schedd.model.requests import CORES, GPUS, Arrangement, Sharing, TaskAllocation
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.reservations import get_admission

JOB_SLOTS_PER_NODE = 1000
"""A job takes one job slot of a node, or all of them if it is exclusive."""


class ReferencePlacement(NamedTuple):
    start_time: int
    end_time: int
    allocation: tuple
    amounts: dict
    """By node name."""


def count_job_slots(job):
    return JOB_SLOTS_PER_NODE if job.request.sharing is Sharing.WHOLE_NODE else 1


def sum_amounts_by_node(job, allocation):
    amounts_by_node = {}
    for task in allocation:
        totals = amounts_by_node.setdefault(task.node, Counter(job_slots=count_job_slots(job)))
        for resource, amount in task.amounts:
            totals[resource] += amount * task.count
    return amounts_by_node


def get_min_amounts(counters):
    counters = list(counters)
    return Counter({name: min(counter[name] for counter in counters) for name in set().union(*counters)})


class ReferenceNodes:
    def __init__(self, nodes, active_jobs, config, state, now):
        self.nodes, self.config, self.now = nodes, config, now
        self.reservations = list(state.reservations.values())
        self.capacity = {node.name: Counter(dict(node.capacity), job_slots=JOB_SLOTS_PER_NODE) for node in nodes}
        self.usable_names = [
            node.name
            for node in nodes
            if node.state in (NodeState.UP, NodeState.BUSY)
            and not (node.name in state.node_backoffs and state.node_backoffs[node.name].end_time > now)
        ]
        self.claims = {node.name: [] for node in nodes}
        for job in active_jobs:
            end_time = job.start_time + job.walltime
            if end_time <= now:
                end_time = now + max(now - end_time, 60)
            self.add_claim(ReferencePlacement(now, end_time, job.allocation, sum_amounts_by_node(job, job.allocation)))
        for node in nodes:
            allocated = sum((amounts for _, _, amounts in self.claims[node.name]), Counter())
            untracked = Counter(dict(node.used), job_slots=int(bool(node.used))) - allocated
            if node.state is NodeState.BUSY and allocated[CORES] < self.capacity[node.name][CORES]:
                untracked["job_slots"] = JOB_SLOTS_PER_NODE
            self.claims[node.name].append((now, now + 600, untracked))
        self.idle = self.get_free(now, now + 1)
        """What no job uses, including what is reserved."""

    def start_job(self, placement):
        self.add_claim(placement)
        for name, amounts in placement.amounts.items():
            self.idle[name].subtract(amounts)

    def add_claim(self, placement):
        for name, amounts in placement.amounts.items():
            if name in self.claims:
                self.claims[name].append((placement.start_time, placement.end_time, amounts))

    def _get_free_at(self, name, time):
        free = self.capacity[name].copy()
        for start, end, amounts in self.claims[name]:
            if start <= time < end:
                free.subtract(amounts)
        return free

    def get_free(self, start_time, end_time):
        """Return what each usable node has free throughout `start_time` to `end_time`."""
        free = {}
        for name in self.usable_names:
            times = [start_time, *(start for start, _, _ in self.claims[name] if start_time < start < end_time)]
            free[name] = get_min_amounts(self._get_free_at(name, time) for time in times)
        return free

    def _iterate_admissions(self, job, name):
        """Yield each reservation on node `name`, its admission of `job`, and whether that covers the whole walltime."""
        credentials = {"user": job.credentials.user, "group": job.credentials.group, "queue": job.credentials.queue}
        for reservation in self.reservations:
            if name in dict(reservation.nodes):
                admission = get_admission(
                    reservation, credentials, job.request.reservation, job.request.get_total(CORES)
                )
                is_fully_admitted = admission is not None and (
                    admission.max_overlap_seconds is None or job.walltime <= admission.max_overlap_seconds
                )
                yield reservation, admission, is_fully_admitted

    def is_open(self, job, name, start_time, end_time):
        """Return whether the reservations let `job` run on node `name` from `start_time` to `end_time`."""
        is_in_required = job.request.reservation is None
        for reservation, admission, is_fully_admitted in self._iterate_admissions(job, name):
            for start, end in reservation.intervals:
                if is_fully_admitted:
                    is_in_required |= (
                        reservation.name == job.request.reservation and start <= start_time and end_time <= end
                    )
                elif min(end_time, end) - max(start_time, start) > (admission.max_overlap_seconds if admission else 0):
                    return False
        return is_in_required

    def is_closed_now(self, job, name):
        """Return whether node `name` is already closed to `job`, and not only from some time before its end."""
        return not self.is_open(job, name, self.now, self.now + 1) or any(
            start + admission.max_overlap_seconds <= self.now < end - admission.max_overlap_seconds
            for reservation, admission, is_fully_admitted in self._iterate_admissions(job, name)
            if admission and not is_fully_admitted
            for start, end in reservation.intervals
        )

    def select_open_nodes(self, job, free, start_time):
        end_time = start_time + job.walltime
        return {name: amounts for name, amounts in free.items() if self.is_open(job, name, start_time, end_time)}

    def count_tasks(self, job, free):
        """Return how many tasks of `job` fit on each node of `free` that fits any."""
        request, (chunk,) = job.request, job.request.chunks
        is_scattered = request.arrangement is Arrangement.SCATTER or (
            request.arrangement is Arrangement.NODES and not self.config.placement.pack_nodes
        )
        task_counts = {}
        for node in self.nodes:
            amounts = free.get(node.name)
            if amounts is None or not chunk.features <= node.features or chunk.host not in (None, node.name):
                continue
            if amounts["job_slots"] < count_job_slots(job):
                continue
            count = min(
                1 if is_scattered else chunk.count, *(amounts[name] // amount for name, amount in chunk.amounts)
            )
            if count >= (chunk.count if request.arrangement is Arrangement.PACK else 1):
                task_counts[node.name] = count
        return task_counts

    def can_fit(self, job, free):
        return sum(self.count_tasks(job, free).values()) >= job.request.task_count

    def _get_affinity(self, job, name, start_time):
        affinity, end_time = 0, start_time + job.walltime
        for reservation, admission, is_fully_admitted in self._iterate_admissions(job, name):
            if is_fully_admitted and any(start < end_time and start_time < end for start, end in reservation.intervals):
                affinity = admission.affinity or affinity
        return affinity

    def place_job(self, job, start_time, free, ranking_free):
        """Place `job` in the amounts `free`, with the nodes ranked by the amounts `ranking_free`."""
        (chunk,), preference = job.request.chunks, self.config.placement.prefer
        task_counts, remaining_count = self.count_tasks(job, self.select_open_nodes(job, free, start_time)), chunk.count
        if sum(task_counts.values()) < chunk.count:
            return None
        if job.request.arrangement is Arrangement.NODES and dict(chunk.amounts)[CORES] > 1:
            task_counts = dict.fromkeys(task_counts, 1) if len(task_counts) >= chunk.count else task_counts
        names = list(reversed(task_counts) if preference == "last" else task_counts)
        if preference == "tightest":
            names.sort(key=lambda name: ranking_free[name][CORES])
        names.sort(key=lambda name: (-self._get_affinity(job, name, start_time), ranking_free[name][GPUS]))
        tasks = []
        for name in names:
            if count := min(task_counts[name], remaining_count):
                tasks.append(TaskAllocation(name, chunk.amounts, count))
                remaining_count -= count
        return ReferencePlacement(start_time, start_time + job.walltime, tuple(tasks), sum_amounts_by_node(job, tasks))

    def find_earliest_placement(self, job):
        """Return the earliest placement of `job` and what is free throughout it, or two Nones."""
        times = {self.now} | {end for claims in self.claims.values() for _, end, _ in claims}
        for reservation in self.reservations:
            max_overlap = reservation.max_overlap.max_value if reservation.max_overlap else 0
            for start, end in reservation.intervals:
                times |= {start, end, end - max_overlap}
        for start_time in sorted(times):
            # No job is reserved after a job with no walltime that itself waits for such a job.
            if self.now <= start_time < 2 * UNLIMITED_WALLTIME:
                free = self.get_free(start_time, start_time + job.walltime)
                if placement := self.place_job(job, start_time, free, free):
                    return placement, free
        return None, None
