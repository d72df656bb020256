"""Each kind of invalid action that the plan validator must reject."""

from dataclasses import replace

import pytest

from schedd.model.jobs import JobState, PendingSubjobs, ResourcesUsed
from schedd.model.nodes import NodeState, Queue
from schedd.model.plan import ReservationDecision, ResumeAction, StartAction, StopAction
from schedd.model.requests import Arrangement, ResourceRequest, Sharing, TaskAllocation, make_amounts
from schedd.model.reservations import AccessLimit, AccessRule, Reservation, ReservationRequest
from schedd.model.state import PersistentJobReservation, SchedulerState, StopRecord
from schedd.planner import create_plan
from schedd.planner.validation.plan_validator import validate_plan
from tests.support.builders import (
    GB,
    HOUR,
    NOW,
    make_chunk,
    make_config,
    make_job,
    make_node,
    make_running_job,
    make_snapshot,
)

NODES = [
    make_node("n1", features=["big", "rack=1"], memory=8 * GB, gpus=1),
    make_node("n2", features=["small", "rack=2"], memory=8 * GB),
    make_node("v1", host="v"),
    make_node("v2", host="v"),
    make_node("down", state=NodeState.DOWN),
    make_node("offline", state=NodeState.OFFLINE),
    make_node("invalid", error_message="np is not a number"),
    make_node("busy", used=make_amounts(cores=4)),
]
ONE_CORE = make_amounts(cores=1)
SUSPENDED_JOB = make_running_job(1, "n1", state=JobState.SUSPENDED, preempted=True)
PREEMPTEE_SETTINGS = {"users": {"alice": {"flags": ["preemptee"]}}}


def get_errors(jobs, actions, state=None, snapshot_options=None, **settings):
    state, config = state or SchedulerState(), make_config(**settings)
    plan = create_plan(make_snapshot(NODES, jobs, **(snapshot_options or {})), config, state, NOW)
    accepted, failures = validate_plan(replace(plan, actions=actions), config, state)
    assert len(accepted) + len(failures) == len(actions)
    return "; ".join(failure.error_message for failure in failures)


def make_start(job, *names, count=1):
    return StartAction(job, tuple(TaskAllocation(name, job.request.chunks[0].amounts, count) for name in names))


def make_job_with_request(*chunks, **fields):
    return make_job(1, request=ResourceRequest(chunks or (make_chunk(2),), **fields))


@pytest.mark.parametrize(
    ("job", "expected_error"),
    [
        (make_job(1), ""),
        (make_running_job(1, "n2"), "job 1 is not queued"),
        (make_job(1, state=JobState.DONE), "job 1 is not queued"),
        (make_job(1, state=JobState.HELD, holds="u"), "job 1 is not queued"),
        (make_job(2), "job 1 is not queued"),
        (make_job(1, holds="o"), "job 1 is held, unsupported or before its start time"),
        (make_job(1, error_message="invalid request"), "job 1 is held, unsupported or before its start time"),
        (make_job(1, not_before=NOW + 1), "job 1 is held, unsupported or before its start time"),
        (make_job(1, queue="stopped"), "queue stopped does not run jobs"),
        (make_job(1, queue="route"), "queue route does not run jobs"),
    ],
)
def test_only_a_job_that_the_server_would_run_may_start(job, expected_error):
    queues = [Queue("stopped", started=False), Queue("route", routing=True)]
    assert get_errors([job], [make_start(make_job(1), "n1")], snapshot_options={"queues": queues}) == expected_error


def test_a_job_starts_once():
    assert "already has an action" in get_errors(
        [make_job(1)], [make_start(make_job(1), "n1"), make_start(make_job(1), "n2")]
    )


@pytest.mark.parametrize(("index", "is_rejected"), [(2, False), (1, True), (None, True)])
def test_only_a_pending_subjob_may_start(index, is_rejected):
    array = make_job("1[]", subjobs=PendingSubjobs(((0, 4, 2),)))
    start = make_start(array if index is None else array.create_subjob(index), "n1")._replace(subjob_index=index)
    assert get_errors([array], [start]) == f"job 1[] has no pending subjob with index {index}" * is_rejected


@pytest.mark.parametrize(
    ("job", "names", "expected_error"),
    [
        (make_job_with_request(), "n1 n1", ""),
        (make_job_with_request(), "", "wrong task count"),
        (make_job_with_request(), "n1", "wrong task count"),
        (make_job_with_request(), "n1 n1 n2", "wrong task count"),
        (make_job_with_request(), "n1 n9", "node n9 does not exist"),
        (make_job_with_request(make_chunk(2, features=["big"])), "n1 n2", "n2 lacks the requested property big"),
        (make_job_with_request(make_chunk(host="n1")), "n2", "n2 is not the requested host n1"),
        (make_job_with_request(hosts=frozenset(["n1", "v"])), "n1 n2", "n2 is not among the requested hosts"),
        (make_job_with_request(group_by="rack"), "n1 n2", "no common value of rack"),
        (make_job_with_request(node_sets=("big", "small")), "n1 n2", "not within one of the node sets big, small"),
        (make_job_with_request(arrangement=Arrangement.NODES), "n1 n1", "scattered tasks share n1"),
        (make_job_with_request(arrangement=Arrangement.SCATTER), "v1 v2", "scattered tasks share v"),
        (make_job_with_request(arrangement=Arrangement.VSCATTER), "v1 v1", "scattered tasks share v1"),
        (make_job_with_request(arrangement=Arrangement.VSCATTER), "v1 v2", ""),
        (make_job_with_request(arrangement=Arrangement.PACK), "n1 n2", "a packed job spans hosts"),
        (make_job_with_request(arrangement=Arrangement.PACK), "v1 v2", ""),
        (make_job(1), "down", "down is down"),
        (make_job(1), "offline", "offline is offline"),
        (make_job(1), "invalid", "invalid is down"),
        (make_job(1), "busy", "cores=1 exceeds the 0 free on busy"),
        (make_job(1, cores=5), "n1", "cores=5 exceeds the 4 free on n1"),
        (make_job(1, memory=9 * GB), "n1", f"memory={9 * GB} exceeds the {8 * GB} free on n1"),
        (make_job(1, gpus=1), "n2", "gpus=1 exceeds the 0 free on n2"),
    ],
)
def test_nodes_must_match_the_request(job, names, expected_error):
    errors = get_errors([job], [make_start(job, *names.split())])
    assert expected_error in errors if expected_error else not errors


@pytest.mark.parametrize(
    ("tasks", "expected_error"),
    [
        ([TaskAllocation("v1", ONE_CORE), TaskAllocation("v2", ONE_CORE, continues_task=True)], ""),
        ([TaskAllocation("n1", ONE_CORE)], "a task on n1 does not have the requested amounts"),
        ([TaskAllocation("n1", make_amounts(cores=2), 0)], "a task on n1 does not have the requested amounts"),
        (
            [TaskAllocation("v1", ONE_CORE), TaskAllocation("v2", ONE_CORE, 3, True)],
            "a task on v1 does not have the requested amounts",
        ),
        (
            [TaskAllocation("n1", ONE_CORE), TaskAllocation("n2", ONE_CORE, continues_task=True)],
            "a task on n1 spans hosts",
        ),
    ],
)
def test_task_gets_its_requested_amounts_on_one_host(tasks, expected_error):
    assert get_errors([make_job(1, cores=2)], [StartAction(make_job(1, cores=2), tuple(tasks))]) == expected_error


def test_running_jobs_and_accepted_starts_use_capacity_but_rejected_starts_do_not():
    jobs = [make_job(1), make_job(2, cores=2), make_job(3), make_running_job(9, "n1", cores=2)]
    assert get_errors(jobs, [make_start(job, "n1") for job in jobs[:3]]) == "cores=2 exceeds the 1 free on n1"


def test_a_job_that_is_being_stopped_still_holds_its_nodes():
    actions = [StopAction(make_running_job(9, "n1"), "requeue", "preempted"), make_start(make_job(1), "n1")]
    assert (
        get_errors([make_job(1), make_running_job(9, "n1")], actions, **PREEMPTEE_SETTINGS)
        == "cores=1 exceeds the 0 free on n1"
    )


@pytest.mark.parametrize("exclusive_first", [False, True])
@pytest.mark.parametrize(("sharing", "shared_node"), [(Sharing.WHOLE_NODE, "v1"), (Sharing.WHOLE_HOST, "v2")])
def test_exclusive_job_shares_no_node(sharing, shared_node, exclusive_first):
    jobs = [make_job(2), make_job_with_request(make_chunk(), sharing=sharing)]
    actions = [make_start(jobs[0], shared_node), make_start(jobs[1], "v1")][:: -1 if exclusive_first else 1]
    assert get_errors(jobs, actions) == f"{shared_node} would be shared with an exclusive job"


@pytest.mark.parametrize(
    ("fields", "is_rejected"),
    [
        ({}, True),
        ({"intervals": ((NOW + HOUR, NOW + 2 * HOUR),)}, False),
        ({"access": (AccessRule("user", "alice"),)}, False),
        ({"access": (AccessRule("user", "bob"),)}, True),
        ({"max_overlap": AccessLimit(60)}, False),
        ({"max_overlap": AccessLimit(59)}, True),
        ({"nodes": (("n1", make_amounts(cores=2)),)}, False),
        ({"nodes": (("n1", make_amounts(cores=3)),)}, True),
    ],
)
def test_job_may_not_overlap_a_reservation_that_does_not_admit_it(fields, is_rejected):
    reservation = Reservation("r", ((NOW + HOUR - 60, NOW + 2 * HOUR),), (("n1", ()),))._replace(**fields)
    errors = get_errors(
        [make_job(1, cores=2)],
        [make_start(make_job(1, cores=2), "n1")],
        SchedulerState(reservations={"r": reservation}),
    )
    assert errors == "the job would overlap reservation r on n1" * is_rejected


@pytest.mark.parametrize(("name", "is_rejected"), [("n1", False), ("n2", True)])
def test_job_must_be_in_its_requested_reservation(name, is_rejected):
    reservation = Reservation("r", ((NOW, NOW + HOUR),), (("n1", ()),), (AccessRule("user", "alice"),))
    job = make_job_with_request(make_chunk(), reservation="r")
    errors = get_errors([job], [make_start(job, name)], SchedulerState(reservations={"r": reservation}))
    assert errors == "n2 is not in the requested reservation r" * is_rejected


@pytest.mark.parametrize(("walltime", "is_rejected"), [(HOUR, False), (HOUR + 1, True)])
def test_job_may_not_delay_a_persistent_job_reservation(walltime, is_rejected):
    reserved_job = make_job(2, request=ResourceRequest((make_chunk(cores=4, host="n1"),)), wait_seconds=HOUR)
    backfill_job = make_job(1, walltime=walltime, request=ResourceRequest((make_chunk(features=["big"]),)))
    state = SchedulerState(
        job_reservations={"2": PersistentJobReservation(NOW + HOUR, make_start(reserved_job, "n1").allocation)}
    )
    jobs, scheduling = [reserved_job, backfill_job, make_running_job(9, "n1", cores=2)], {"keep_reservations": True}
    errors = get_errors(jobs, [make_start(backfill_job, "n1")], state, scheduling=scheduling)
    assert errors == "the job would delay the job reservation of 2 on n1" * is_rejected


@pytest.mark.parametrize(("reservation_seconds", "is_rejected"), [(HOUR, False), (HOUR + 1, True)])
@pytest.mark.parametrize("job_ids", [(1, 3), (3, 1)])
def test_job_in_a_server_reservation_delays_a_job_reservation_only_until_it_ends(
    job_ids, reservation_seconds, is_rejected
):
    intervals, access = ((NOW, NOW + reservation_seconds),), (AccessRule("queue", "R1"),)
    reservation = Reservation("R1", intervals, (("n1", ONE_CORE),), access, confines=True, origin="server")
    # The job reservation leaves one core, which job 3 uses, so job 1 must have ended by then.
    reserved_job = make_job(2, request=ResourceRequest((make_chunk(cores=3, host="n1"),)), wait_seconds=HOUR)
    jobs = {1: make_job(1, walltime=9 * HOUR, queue="R1"), 3: make_job(3, walltime=9 * HOUR)}
    stored = PersistentJobReservation(NOW + HOUR, make_start(reserved_job, "n1").allocation)
    errors = get_errors(
        [reserved_job, *jobs.values(), make_running_job(9, "n1", cores=2)],
        [make_start(jobs[job_id], "n1") for job_id in job_ids],
        SchedulerState(job_reservations={"2": stored}),
        {"reservations": (reservation,)},
        scheduling={"keep_reservations": True},
    )
    assert errors == "the job would delay the job reservation of 2 on n1" * is_rejected


@pytest.mark.parametrize(
    ("jobs", "expected_error"),
    [
        ([SUSPENDED_JOB], ""),
        ([], "job 1 is not suspended"),
        ([make_running_job(1, "n1")], "job 1 is not suspended"),
        ([SUSPENDED_JOB._replace(preempted=False)], "job 1 was not suspended by the scheduler"),
        ([SUSPENDED_JOB, make_running_job(2, "n1", cores=1)], "cores=4 exceeds the 3 free on n1"),
        ([SUSPENDED_JOB._replace(allocation=(TaskAllocation("down", ONE_CORE),))], "down is down, offline or deleted"),
        ([SUSPENDED_JOB._replace(allocation=(TaskAllocation("n9", ONE_CORE),))], "n9 is down, offline or deleted"),
    ],
)
def test_only_a_preempted_job_resumes_and_only_on_free_cores(jobs, expected_error):
    assert get_errors(jobs, [ResumeAction(SUSPENDED_JOB)]) == expected_error


def test_resumed_job_uses_its_cores_again():
    state = SchedulerState(stop_records={"1": StopRecord("suspend", NOW, 0)})
    actions = [ResumeAction(SUSPENDED_JOB), make_start(make_job(2), "n1")]
    assert get_errors([SUSPENDED_JOB, make_job(2)], actions, state) == "cores=1 exceeds the 0 free on n1"


@pytest.mark.parametrize(
    ("job", "method", "cause", "expected_error"),
    [
        (make_running_job(1, "n1"), "requeue", "preempted", ""),
        (make_job(1), "requeue", "preempted", "not in a state that allows a stop"),
        (SUSPENDED_JOB, "suspend", "preempted", "not in a state that allows a stop"),
        (make_running_job(1, "n1", rerunnable=False), "requeue", "preempted", "cannot be requeued"),
        (make_running_job(1, "n1", interactive=True), "requeue", "preempted", "cannot be requeued"),
        (make_running_job(1, "n1"), "cancel", "preempted", "no policy allows"),
        (make_running_job(1, "n1", user="bob"), "requeue", "preempted", "no policy allows"),
        (make_running_job(1, "n2", user="bob"), "requeue", "preempted", ""),
        (make_job(1, immediate=True), "cancel", "now_or_never", ""),
        (make_job(1), "cancel", "now_or_never", "not an immediate job"),
        (make_running_job(1, "n1", immediate=True), "cancel", "now_or_never", "not in a state that allows a stop"),
        (make_running_job(1, "n1", resources_used=ResourcesUsed(3 * HOUR)), "cancel", "walltime", ""),
        (make_running_job(1, "n1", resources_used=ResourcesUsed(HOUR)), "cancel", "walltime", "within its walltime"),
        (make_running_job(1, "n1"), "cancel", "walltime", "not over its walltime limit in two polls"),
        (
            make_running_job(1, "n1", resources_used=ResourcesUsed(HOUR)),
            "cancel",
            "resources",
            "not over its resources limit in two polls",
        ),
    ],
)
def test_stop_needs_a_valid_cause(job, method, cause, expected_error):
    reservation = Reservation("r", ((NOW, NOW + HOUR),), (("n2", ()),), owner=AccessRule("user", "cy"))
    state = SchedulerState(reservations={"r": reservation}, violations={"1 walltime": NOW - 60})
    errors = get_errors([job], [StopAction(job, method, cause, cause)], state, **PREEMPTEE_SETTINGS)
    assert expected_error in errors if expected_error else not errors


@pytest.mark.parametrize(
    ("name", "allocations", "expected_error"),
    [
        ("R1", [[("n1", 2), ("n2", 3)]], ""),
        ("R1", [], ""),
        ("R2", [], "the decision on reservation R2 matches no request of the server"),
        ("R1", [[("n1", 2), ("n2", 3)]] * 2, "the decision on reservation R1 matches no request of the server"),
        ("R1", [[("n1", 4)]], "wrong task count: 4 for a chunk of 5"),
        ("R1", [[("n1", 5)]], "cores=5 exceeds the capacity 4 of n1"),
        ("R1", [[("n9", 5)]], "node n9 does not exist"),
    ],
)
def test_reservation_is_confirmed_only_as_requested(name, allocations, expected_error):
    snapshot_options = {
        "reservation_requests": (ReservationRequest("R1", ResourceRequest((make_chunk(5),)), ((NOW, NOW + HOUR),)),)
    }
    decision = ReservationDecision(
        name,
        tuple(tuple(TaskAllocation(node, ONE_CORE, count) for node, count in allocation) for allocation in allocations),
    )
    assert get_errors([], [decision], snapshot_options=snapshot_options) == expected_error
