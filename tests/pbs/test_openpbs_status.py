"""Conversion of OpenPBS's job, vnode, limit and reservation status to a snapshot."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from protocol import requests
from schedd.model.jobs import JobState, PendingSubjobs
from schedd.model.nodes import Node, NodeState, RunLimit
from schedd.model.plan import ReservationDecision, StartAction
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, Sharing, TaskAllocation, make_amounts

GB, HOUR = 1 << 30, 3600
START_TIME = 2_000_000_000  # Wednesday, 18 May 2033


def make_chunk(count, *features, host=None, **amount_by_name):
    return Chunk(count, make_amounts(**amount_by_name), frozenset(features), host)


def make_vnode(state="free", **available):
    return {"state": state} | {f"resources_available.{name}": value for name, value in available.items()}


async def poll_job_with_select(openpbs, select, **resources):
    openpbs.add_job("1.head", resources=resources, schedselect=select)
    return await openpbs.poll_job("1.head")


def add_reservation(openpbs, name, state, start=START_TIME, **attributes):
    times = {"reserve_start": str(start), "reserve_end": str(start + HOUR)}
    openpbs.reservations[name] = {"reserve_state": state, "schedselect": "1:ncpus=2", **times, **attributes}


@pytest.mark.parametrize(
    ("select", "chunks"),
    [
        ("2:ncpus=4:mem=2GB+1:ncpus=1", [make_chunk(2, cores=4, memory=2 * GB), make_chunk(1, cores=1)]),
        ("ncpus=2:mpiprocs=2:ngpus=1", [make_chunk(1, cores=2, gpus=1)]),
        ("1:ncpus=0:mem=1gw", [make_chunk(1, memory=8 * GB)]),
        ("1:ncpus=1:host=N1", [make_chunk(1, host="n1", cores=1)]),
        ('1:ncpus=1:rack="a+b:c":fast=y', [make_chunk(1, "rack=a+b:c", "fast=True", cores=1)]),
    ],
)
async def test_select_is_parsed_into_chunks(openpbs, select, chunks):
    openpbs.nodes["n1"] = make_vnode(ncpus="4")
    assert (await poll_job_with_select(openpbs, select)).request == ResourceRequest(tuple(chunks))


@pytest.mark.parametrize(
    ("resources", "fields"),
    [
        ({"place": "free"}, {}),
        ({"place": "pack:shared"}, {"arrangement": Arrangement.PACK}),
        ({"place": "excl:scatter"}, {"arrangement": Arrangement.SCATTER, "sharing": Sharing.WHOLE_NODE}),
        ({"place": "vscatter:group=rack"}, {"arrangement": Arrangement.VSCATTER, "group_by": "rack"}),
        ({"place": "exclhost"}, {"sharing": Sharing.WHOLE_HOST}),
        ({"licences": "2", "ncpus": "1", "nodect": "1", "mpiprocs": "1"}, {"job_wide": make_amounts(licences=2)}),
    ],
)
async def test_place_and_job_wide_resources_are_parsed(openpbs, resources, fields):
    job = await poll_job_with_select(openpbs, "1:ncpus=1", **resources)
    assert job.request == ResourceRequest((make_chunk(1, cores=1),), **fields)


@pytest.mark.parametrize(
    ("select", "resources", "cause"),
    [
        ("", {}, "schedselect is empty"),
        ("0:ncpus=1", {}, "the number of chunks"),
        ("1:ncpus=0", {}, "requests no resources"),
        ("16000000:ncpus=0:mem=1b", {}, "chunks with no cores"),
        ("1:ncpus=-1", {}, "ncpus"),
        ("1:ncpus=nan", {}, "ncpus"),
        ("1:widgets=1", {}, "does not define the resource widgets"),
        ("1:ncpus=1:aoe=rocky", {}, "provisioning"),
        ("1:ncpus=1", {"place": "anywhere"}, "in place is not supported"),
        ("1:ncpus=1", {"min_walltime": "01:00:00"}, "min_walltime is not supported"),
    ],
)
async def test_invalid_or_unsupported_request_sets_error_message(openpbs, select, resources, cause):
    assert cause in (await poll_job_with_select(openpbs, select, **resources)).error_message


async def test_exec_vnode_round_trips_with_parentheses_around_each_chunk(openpbs):
    text = "(n2[0]:ncpus=2:mem=4gb+n2[1]:ncpus=0:mem=2gb)+(n1:ncpus=2:ngpus=1)"
    openpbs.add_job("1.head", "R", schedselect="2:ncpus=2", exec_vnode=text)
    job = await openpbs.poll_job("1.head")
    assert job.allocation == (
        TaskAllocation("n2[0]", make_amounts(cores=2, memory=4 * GB)),
        TaskAllocation("n2[1]", make_amounts(memory=2 * GB), continues_task=True),
        TaskAllocation("n1", make_amounts(cores=2, gpus=1)),
    )
    await openpbs.client.perform_action(
        StartAction(job, (*job.allocation, TaskAllocation("n3", make_amounts(cores=1), 2)))
    )
    assert openpbs.received_requests[-1] == requests.AsyncRunJob("1.head", f"{text}+(n3:ncpus=1)+(n3:ncpus=1)")


@pytest.mark.parametrize(("substate", "preempted"), [("43", False), ("45", True)])
async def test_suspended_job_is_preempted_only_in_substate_45(openpbs, substate, preempted):
    openpbs.add_job("1.head", "S", substate=substate, schedselect="1:ncpus=1", exec_vnode="n1:ncpus=1")
    job = await openpbs.poll_job("1.head")
    assert (job.state, job.preempted, len(job.allocation)) == (JobState.SUSPENDED, preempted, 1)


async def test_array_is_one_job_until_no_subjob_is_pending(openpbs):
    select = {"schedselect": "1:ncpus=1"}
    openpbs.add_job("1[].head", "B", array_indices_remaining="1,3-9:3", max_run_subjobs="2", **select)
    openpbs.add_job("1[0].head", "R", exec_vnode="(n1:ncpus=1)", **select)
    openpbs.add_job("1[1].head", "Q", **select)
    jobs = (await openpbs.client.poll_status()).jobs
    assert {job.id: job.array_id for job in jobs.values()} == {"1[].head": "", "1[0].head": "1[].head"}
    assert jobs["1[].head"].subjobs == PendingSubjobs(((1, 2, 1), (3, 10, 3)), 2)
    openpbs.jobs["1[].head"]["array_indices_remaining"] = "-"
    assert list((await openpbs.client.poll_status()).jobs) == ["1[0].head"]


async def test_vnode_attributes_are_parsed(openpbs):
    available = {"host": "n2", "vnode": "n2[0]", "ncpus": "4", "mem": "1gb", "ngpus": "@n2"}
    openpbs.nodes["n2[0]"] = make_vnode("job-busy", **available, rack="a", apps="x,y", fast="True") | {
        "resources_assigned.ncpus": "4",
        "queue": "own",
        "sharing": "force_exclhost",
        "Priority": "3",
    }
    assert await openpbs.poll_node("n2[0]") == Node(
        "n2[0]",
        make_amounts(cores=4, memory=GB),
        frozenset({"rack=a", "apps=x", "apps=y", "fast", "fast=True"}),
        host="n2",
        queue="own",
        sharing=Sharing.WHOLE_HOST,
        priority=3,
        used=make_amounts(cores=4),
    )


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("resv-exclusive", NodeState.UP),
        ("job-exclusive", NodeState.BUSY),
        ("job-busy,offline", NodeState.OFFLINE),
        ("maintenance", NodeState.OFFLINE),
        ("Stale", NodeState.DOWN),
        ("state-unknown,down", NodeState.DOWN),
        ("melting", NodeState.DOWN),
    ],
)
async def test_vnode_state_is_parsed(openpbs, text, state):
    openpbs.nodes["n1"] = make_vnode(text, ncpus="1")
    assert (await openpbs.poll_node("n1")).state is state


async def test_unset_boolean_is_false_and_non_consumable_number_is_minimum(openpbs):
    openpbs.nodes.update(
        n1=make_vnode(ncpus="1", generation="3"), n2=make_vnode(ncpus="1", generation="1", fast="True")
    )
    requested = (await poll_job_with_select(openpbs, "1:ncpus=1:fast=false:generation=2")).request.chunks[0].features
    assert [requested & node.features for node in openpbs.client.snapshot.nodes] == [requested, set()]


async def test_other_schedulers_partition_is_ignored(openpbs):
    openpbs.nodes.update(n1=make_vnode(ncpus="1"), n2=make_vnode(ncpus="1") | {"partition": "other"})
    openpbs.queues["far"] = {"started": "True", "partition": "other"}
    openpbs.add_job("1.head", queue="far", schedselect="1:ncpus=1")
    snapshot = await openpbs.client.poll_status()
    assert ([node.name for node in snapshot.nodes], list(snapshot.queues)) == (["n1"], ["batch"])
    assert not snapshot.jobs


async def test_run_limits_are_parsed(openpbs):
    openpbs.server |= {
        "max_run": '[o:PBS_ALL=20],[u:PBS_GENERIC=2], [g:"the staff"=0]',
        "max_run_res.mem": "[p:apollo=1gb]",
        "max_run_res.nodect": "[u:ann=3]",
        "max_user_res.ncpus": "8",
        "resources_available.licences": "5",
    }
    assert (await openpbs.client.poll_status()).server.limits == (
        RunLimit("jobs", 20, "all", "", "running"),
        RunLimit("jobs", 2, "user", "", "running"),
        RunLimit("jobs", 0, "group", "the staff", "running"),
        RunLimit("memory", GB, "project", "apollo", "running"),
        RunLimit("nodect", 3, "user", "ann", "running"),
        RunLimit("cores", 8, "user", "", "running"),
        RunLimit("licences", 5, "all", "", "unsuspended", reserved_amount=0),
    )


async def test_running_reservation_is_subtracted_from_node_usage(openpbs):
    openpbs.nodes["n1"] = make_vnode(ncpus="4") | {"resources_assigned.ncpus": "3"}
    add_reservation(openpbs, "R1.head", "5", resv_nodes="(n1:ncpus=1)+(n1:ncpus=1)")
    snapshot = await openpbs.client.poll_status()
    (reservation,) = snapshot.reservations
    assert reservation.has_begun
    assert (reservation.nodes, reservation.access[0].name) == ((("n1", make_amounts(cores=2)),), "R1")
    assert (snapshot.nodes[0].used, snapshot.reservation_requests) == (make_amounts(cores=1), ())


async def test_standing_reservation_uses_its_time_zone_and_reply_covers_each_occurrence(openpbs):
    before_summer_time = int(datetime(2033, 3, 26, 9, tzinfo=ZoneInfo("Europe/Berlin")).timestamp())
    rule = {"reserve_rrule": "FREQ=DAILY;COUNT=3", "reserve_timezone": "Europe/Berlin", "reserve_count": "3"}
    add_reservation(openpbs, "S1.head", "1", before_summer_time, **rule)
    (request,) = (await openpbs.client.poll_status()).reservation_requests
    assert [(start - before_summer_time) // HOUR for start, _ in request.intervals] == [0, 23, 47]
    allocations = tuple((TaskAllocation(node, make_amounts(cores=2)),) for node in ("n1", "n2", "n1"))
    await openpbs.client.perform_action(ReservationDecision("S1.head", allocations))
    assert openpbs.received_requests[-1].hosts == "3#(n1:ncpus=2){0,2}(n2:ncpus=2){1}"
    await openpbs.client.perform_action(ReservationDecision("S1.head", ()))
    assert openpbs.received_requests[-1].extension == requests.CONFIRM_FAIL


@pytest.mark.parametrize(
    ("rule", "days"),
    [("FREQ=WEEKLY;BYDAY=WE,FR;UNTIL=20330601", [0, 2, 7]), ("freq=monthly;bymonthday=18,-1;", [0, 13, 31])],
)
async def test_recurrence_rule_can_select_days(openpbs, rule, days):
    add_reservation(openpbs, "S1.head", "1", reserve_rrule=rule, reserve_count="3")
    (request,) = (await openpbs.client.poll_status()).reservation_requests
    assert [(start - START_TIME) / (24 * HOUR) for start, _ in request.intervals] == days


async def test_each_remaining_occurrence_reserves_its_own_nodes(openpbs):
    rule = {"reserve_rrule": "FREQ=DAILY;COUNT=3", "reserve_count": "3", "reserve_index": "2"}
    allocations = {"resv_nodes": "(n1:ncpus=2)", "reserve_execvnodes": "3#(n1:ncpus=2){0-1}(n2:ncpus=2){2}"}
    add_reservation(openpbs, "S1.head", "2", **rule, **allocations)
    intervals_by_node = {
        reservation.nodes[0][0]: reservation.intervals
        for reservation in (await openpbs.client.poll_status()).reservations
    }
    assert intervals_by_node == {
        "n1": ((START_TIME, START_TIME + HOUR),),
        "n2": ((START_TIME + 24 * HOUR, START_TIME + 25 * HOUR),),
    }


@pytest.mark.parametrize(
    "invalid_attributes",
    [
        {"reserve_rrule": "FREQ=SOMETIMES", "reserve_count": "2"},
        {"reserve_rrule": "FREQ=DAILY", "reserve_count": "2", "reserve_timezone": "Nowhere/Town"},
        {"reserve_rrule": "FREQ=DAILY", "reserve_count": "5000"},
        {"reserve_rrule": "FREQ=SECONDLY;BYHOUR=9;BYSETPOS=2", "reserve_count": "2"},
        {"reserve_rrule": "FREQ=DAILY;INTERVAL=0;BYDAY=SU", "reserve_count": "2"},
        {"reserve_rrule": "FREQ=MINUTELY;BYMONTHDAY=32", "reserve_count": "2"},
        {"schedselect": "1:widgets=1"},
    ],
)
async def test_invalid_reservation_request_has_error_message(openpbs, invalid_attributes):
    add_reservation(openpbs, "S1.head", "1", **invalid_attributes)
    assert (await openpbs.client.poll_status()).reservation_requests[0].error_message
