"""`ResourceRequest.excluded_hosts` in placement, job reservations, satisfiability and validation."""

from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import Arrangement, ResourceRequest, TaskAllocation, make_amounts, sum_by_node
from schedd.model.state import PersistentJobReservation, SchedulerState
from schedd.planner.validation.allocation_validator import AllocationValidator
from tests.support.builders import (
    HOUR,
    NOW,
    get_started_jobs,
    make_chunk,
    make_config,
    make_job,
    make_node,
    make_nodes,
    make_running_job,
    make_snapshot,
    plan_jobs,
)


def create_job(excluded_hosts, node_count=1, cores=4):
    chunks = (make_chunk(node_count, cores),)
    return make_job(1, request=ResourceRequest(chunks, Arrangement.NODES, excluded_hosts=frozenset(excluded_hosts)))


def get_reason(plan):
    ((_, reason),) = plan.iterate_pending_jobs()
    return reason


def test_job_starts_only_on_nodes_that_are_not_excluded():
    plan = plan_jobs(make_nodes(4), [create_job({"n1", "n3.example.org", "unknown"}, node_count=2)])
    assert get_started_jobs(plan) == {"1": {"n2": 4, "n4": 4}}


def test_excluded_host_covers_its_vnodes_and_excluded_vnode_only_itself():
    vnodes = [make_node(f"{host}[{index}]", host=host) for host in "ab" for index in (0, 1)]
    assert get_started_jobs(plan_jobs(vnodes, [create_job({"a", "b[0]"})])) == {"1": {"b[1]": 4}}


def test_job_that_fits_only_on_excluded_hosts_is_unsatisfiable():
    plan = plan_jobs(make_nodes(3), [create_job({"n1", "n3"}, node_count=2)])
    assert get_reason(plan) == PendingReason(
        ReasonCode.UNSATISFIABLE, "it does not fit without the excluded hosts n1, n3"
    )


def test_reason_omits_excluded_hosts_if_the_job_fits_on_no_node():
    assert get_reason(plan_jobs(make_nodes(2), [create_job({"n1"}, cores=8)])).subject.startswith("it needs 8 cores")


def test_stored_job_reservation_on_an_excluded_host_is_replaced():
    state = SchedulerState(
        job_reservations={"1": PersistentJobReservation(NOW + HOUR, (TaskAllocation("n1", make_amounts(cores=4)),))}
    )
    jobs = [create_job({"n1"}), make_running_job(8, "n1"), make_running_job(9, "n2", remaining_seconds=2 * HOUR)]
    plan = plan_jobs(make_nodes(2), jobs, state, scheduling={"keep_reservations": True, "search_budget": 1})
    assert sum_by_node(state.apply_changes(plan.changes).job_reservations["1"].allocation) == {"n2": 4}


def test_validator_rejects_an_allocation_on_an_excluded_host():
    request = create_job({"n1"}).request
    validator = AllocationValidator(make_snapshot(make_nodes(2), []).cluster, make_config())
    assert list(validator.find_errors(request, (TaskAllocation("n2", make_amounts(cores=4)),))) == []
    assert list(validator.find_errors(request, (TaskAllocation("n1", make_amounts(cores=4)),))) == [
        "the allocation uses the excluded host n1"
    ]
