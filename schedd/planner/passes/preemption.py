"""Choosing the fewest and cheapest active jobs to stop so that a preemptor can start."""

import numpy as np

from schedd.model.cluster import JOB_SLOTS_INDEX
from schedd.model.columnar.job_columns import JobColumn
from schedd.model.plan import StopAction
from schedd.model.state import PersistentJobReservation
from schedd.planner.filters.base import DepartingJob
from schedd.planner.passes.victims import VictimSelector
from schedd.planner.placement.equivalence import get_equivalence_classes
from schedd.planner.resources.resource_state import ResourceState
from schedd.planner.resources.values import AvailableResources, Candidate, Placement
from schedd.policy.eligibility.limit_usage import LimitUsage


class PreemptionPlanner:
    def __init__(self, resources: ResourceState, limit_usage: LimitUsage) -> None:
        self._resources, self._limit_usage, self._context = resources, limit_usage, resources.context
        self.victim_selector = VictimSelector(self._context, resources.reservation_index)
        self.preemptor_mask = self.victim_selector.find_preemptors()
        """The rows that may preempt and are not yet known to fail; None if none may."""
        self.reservations: dict[int, PersistentJobReservation] = {}
        """By row, the preemptors for which nodes are being cleared."""
        self._departing: dict[str, DepartingJob] = {}
        self._stopped_ids: set[str] = set()
        self._victims_by_class: dict[int, list[DepartingJob]] = {}
        self._remaining_searches = self._context.config.scheduling.search_budget
        if self._context.state.stop_records:
            self._record_departures(self.victim_selector.list_departing_jobs())

    def preempt_jobs(self, candidate: Candidate) -> list[StopAction]:
        """Return the stops that let `candidate` start, or none if it would not fit even then.

        If nodes are being cleared for it, perhaps by earlier stops, it is in `reservations` afterwards.
        """
        class_id = self.victim_selector.preemptor_classes.item(candidate.policy_id)
        if class_id not in self._victims_by_class:
            self._victims_by_class[class_id] = self.victim_selector.list_victims(candidate.policy_id)
        victims = [victim for victim in self._victims_by_class[class_id] if self._is_useful_victim(candidate, victim)]
        has_victims = bool(victims or self._departing)
        self._remaining_searches -= 1
        result = self._select_victims(candidate, victims) if has_victims else None
        if result is None or self._remaining_searches <= 0:
            self._prune_preemptors(candidate, of_any_size=not has_victims)
        if result is None:
            return []
        placement, victims = result
        unresponsive = [victim for victim in victims if victim.ignored_stop_request]
        if 0 < len(unresponsive) < len(victims):
            # If these ignore the request again, the others would lose their work for nothing.
            victims = unresponsive
        else:
            self._record_departures(victims)
            if awaited := _select_on_nodes(placement, list(self._departing.values())):
                victim_ids = tuple(victim.job.id for victim in awaited)
                record = PersistentJobReservation(self._context.now, placement.allocation, victim_ids)
                self.reserve_for_preemptor(candidate, placement, record)
        self._stopped_ids.update(victim.job.id for victim in victims)
        return [
            StopAction(victim.job, self._context.config.preemption.by, "preempted", candidate.job.id)
            for victim in victims
        ]

    def reserve_for_preemptor(
        self, candidate: Candidate, placement: Placement, record: PersistentJobReservation
    ) -> None:
        """Keep `placement` for `candidate`, and count it against limits so that no other job uses them up."""
        self._resources.record_preemption(candidate, placement)
        self._limit_usage.add_job(candidate.row)
        self.reservations[candidate.row] = record

    def _record_departures(self, jobs: list[DepartingJob]) -> None:
        for entry in jobs:
            # Its resources stay busy now, until the server reports otherwise, but not until its walltime ends.
            self._resources.release_claim(entry.claim, self._context.now + 1, entry.end_time)
            self._departing[entry.job.id] = entry

    def _prune_preemptors(self, candidate: Candidate, of_any_size: bool) -> None:
        """Remove the preemptors that must fail as `candidate` did, or all once the search budget is spent."""
        assert self.preemptor_mask is not None
        context, row = self._context, candidate.row
        equal_columns = [self.victim_selector.preemptor_classes[context.policy_ids], self._resources.equivalence_keys]
        size_columns = []
        if not of_any_size:
            equal_columns.append(get_equivalence_classes(context))
            size_columns = [context.columns[JobColumn.TASK_MEMORY], context.walltime]
        masks = [
            *(column == column[row] for column in equal_columns),
            *(column >= column[row] for column in size_columns),
        ]
        self.preemptor_mask &= ~np.logical_and.reduce(masks) & (self._remaining_searches > 0)

    def _is_useful_victim(self, candidate: Candidate, victim: DepartingJob) -> bool:
        """Return whether stopping `victim` frees resources for `candidate` rather than for a partial reservation."""
        if victim.job.id in self._stopped_ids or victim.job.id in self._departing:
            return False
        if candidate.access is None or not candidate.access.denied_partial:
            return True
        access = self._resources.get_access(
            victim.job, self._context.policies.entries[victim.policy_id], victim.job.walltime
        )
        reserved_nodes = self._resources.reservation_index.reserved_nodes
        return all(
            index in access.denied_partial
            or reserved_nodes[index].partial.keys().isdisjoint(victim.claim.nodes.tolist())
            for index in candidate.access.denied_partial
        )

    def _get_resources_without(self, candidate: Candidate, victims: list[DepartingJob]) -> AvailableResources:
        return self._resources.get_resources_after_preemption(candidate, victims, list(self._departing.values()))

    def _select_victims(
        self, candidate: Candidate, victims: list[DepartingJob]
    ) -> tuple[Placement, list[DepartingJob]] | None:
        """Return a placement for `candidate` and those of `victims` that must stop for it."""
        resources, allocator = self._resources, candidate.allocator
        available = self._get_resources_without(candidate, [])
        if (placement := resources.place_now(candidate, available)) is not None:
            return placement, []
        if not victims:
            return None
        # A node costs as much as its most expensive victim, and nothing if a task already fits on it.
        costs, nodes = np.zeros(resources.node_table.node_count, np.int64), [victim.claim.nodes for victim in victims]
        np.maximum.at(costs, np.concatenate(nodes), np.repeat(np.arange(len(nodes)) + 1, list(map(len, nodes))))
        costs *= (
            allocator.count_tasks(
                *allocator.restrict_resources(available.free, available.mask), allocator.request.chunks[0]
            )
            == 0
        )
        placement = resources.place_now(
            candidate,
            self._get_resources_without(candidate, victims),
            lambda nodes, *_: nodes[costs[nodes].argsort(kind="stable")],
        )
        if placement is None:
            return None
        victims = _select_on_nodes(placement, victims)
        required = _select_required(candidate, placement, victims, available)
        if len(required) < len(victims):
            # That selection compares amounts and ignores when they change, so it is verified.
            node_mask = resources.node_table.build_mask(placement.claim.nodes.tolist())
            if not candidate.can_fit(self._get_resources_without(candidate, required).restrict_nodes(node_mask)):
                return placement, victims
        return placement, required


def _select_on_nodes(placement: Placement, victims: list[DepartingJob]) -> list[DepartingJob]:
    nodes = set(placement.claim.nodes.tolist())
    return [victim for victim in victims if not nodes.isdisjoint(victim.claim.nodes.tolist())]


def _select_required(
    candidate: Candidate, placement: Placement, victims: list[DepartingJob], available: AvailableResources
) -> list[DepartingJob]:
    """Return the `victims` that `placement` needs besides `available`. The most expensive are spared first."""
    nodes, slots = placement.claim.nodes, candidate.allocator.request.slot_requirement.required
    demand = np.zeros_like(available.free)
    demand[:, nodes] = placement.claim.amounts
    demand[JOB_SLOTS_INDEX, nodes] = np.maximum(demand[JOB_SLOTS_INDEX, nodes], slots[nodes])
    slack = available.free - demand
    for victim in victims:
        slack[:, victim.claim.nodes] += victim.claim.amounts
    required = []
    for victim in reversed(victims):
        victim_nodes, amounts = victim.claim
        if ((slack[:, victim_nodes] < amounts) & (demand[:, victim_nodes] > 0) & (amounts > 0)).any():
            required.append(victim)
        else:
            slack[:, victim_nodes] -= amounts
    return required
