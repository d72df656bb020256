"""The classification of failed requests, and the client's state after them."""

import pytest
import trio

from protocol import ObjectKind, StatusObject, assignments, replies, requests
from schedd.model.jobs import Job, JobCredentials
from schedd.model.plan import StartAction, StopAction
from schedd.model.requests import TaskAllocation, make_amounts
from schedd.pbs.values import ONE_CORE
from schedd.resource_manager import FailureSource, PollError
from tests.support.scripted_server import DISCONNECT, NO_REPLY, open_scripted_server

JOB = Job("1.head", JobCredentials("ann"), ONE_CORE)
START = StartAction(JOB, (TaskAllocation("n1", make_amounts(cores=1)), TaskAllocation("n2", make_amounts(cores=1))))
SUBJOB_START = START._replace(job=JOB._replace(id="1[0].head", array_id="1[].head"))


@pytest.mark.parametrize(
    ("dialect", "code", "source", "node"),
    [
        ("torque-2.1", 15041, FailureSource.NODE, "n1"),
        ("torque-2.1", 15062, FailureSource.REQUEST, None),
        ("torque-2.1", 15082, FailureSource.NODE, "n1"),
        ("torque-2.5.0", 15042, FailureSource.NODE, "n1"),
        ("torque-2.5", 15001, FailureSource.STALE_VIEW, None),
        ("torque-2.5", 15004, FailureSource.JOB, None),
        ("torque-2.5", 15007, FailureSource.CREDENTIALS, None),
        ("torque-2.5", 15043, FailureSource.NODE, "n1"),
        ("torque-2.5", 15046, FailureSource.STALE_VIEW, None),
        ("torque-2.5", 15062, FailureSource.SERVER, None),
        ("torque-2.5", 15064, FailureSource.REQUEST, None),
        ("torque-2.5", 15086, FailureSource.JOB, None),
        ("torque-6.1", 15086, FailureSource.STALE_VIEW, None),
        ("torque-6.1", 15091, FailureSource.SERVER, None),
        ("torque-6.1", 15108, FailureSource.NODE, "n2"),
        ("torque-6.1", 15126, FailureSource.STALE_VIEW, None),
        ("torque-6.1", 15134, FailureSource.SERVER, None),
        ("openpbs", 15041, FailureSource.NODE, "n1"),
        ("openpbs", 15062, FailureSource.STALE_VIEW, None),
        ("openpbs", 15089, FailureSource.REQUEST, None),
        ("openpbs", 15136, FailureSource.JOB, None),
        ("openpbs", 15161, FailureSource.SERVER, None),
    ],
)
async def test_start_failure_is_classified_by_error_codes_of_release(dialect, code, source, node):
    async with open_scripted_server(dialect) as server:
        server.queue_error(requests.AsyncRunJob, code)
        failure = await server.client.perform_action(START)
        assert (failure.source, failure.code, failure.node) == (source, code, node)
        assert server.client.dialect_name == dialect


async def test_failure_is_attributed_to_host_named_in_reply(torque):
    torque.queue_error(requests.AsyncRunJob, 15043, "rejected REJHOST=n2 MSG=no\nway \udcff")
    failure = await torque.client.perform_action(START)
    assert (failure.node, failure.message) == ("n2", "rejected REJHOST=n2 MSG=no way ? (15043)")


@pytest.mark.parametrize("reply", [DISCONNECT, NO_REPLY, replies.SelectReply(())], ids=str)
async def test_start_without_valid_reply_is_not_retried(server, reply):
    server.script[requests.AsyncRunJob].append(reply)
    assert (await server.client.perform_action(START)).source is FailureSource.NO_ANSWER
    assert len(server.list_requests(requests.AsyncRunJob)) == 1
    assert await server.client.hold_job("1.head") is None


async def test_queued_requests_fail_together_after_one_timeout(torque):
    torque.script[requests.AsyncRunJob] = [NO_REPLY] * 40
    start_time = trio.current_time()
    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(torque.client.perform_action, START)
    assert trio.current_time() - start_time == torque.client.timeout


async def test_expired_credential_is_renewed_transparently(server):
    server.queue_error(requests.AsyncRunJob, 15020 if server.dialect.framed else 15022)
    assert await server.client.perform_action(START) is None


@pytest.mark.parametrize(
    "reply",
    [
        NO_REPLY,
        replies.EmptyReply(),
        replies.TextReply("Unknown Job Id", code=15001),
        replies.StatusReply([StatusObject.of(ObjectKind.QUEUE, "batch", {})]),
    ],
    ids=str,
)
async def test_failed_poll_leaves_snapshot_unchanged(server, reply):
    server.add_job("1.head")
    previous_snapshot = await server.client.poll_status()
    server.jobs = {}
    server.add_job("2.head")
    server.script[requests.StatusNode].append(reply)
    with pytest.raises(PollError):
        await server.client.poll_status()
    assert server.client.snapshot is previous_snapshot
    assert list((await server.client.poll_status()).jobs) == ["2.head"]


async def test_no_nodes_error_is_read_as_empty_node_list(server):
    server.nodes["n1"] = {"state": "free"}
    assert len((await server.client.poll_status()).nodes) == 1
    server.queue_error(requests.StatusNode, 15064 if server.dialect.framed else 15066)
    assert not (await server.client.poll_status()).nodes


@pytest.mark.parametrize(("dialect", "code"), [("torque-2.5", 15001), ("torque-6.1", 15086), ("openpbs", 15139)])
async def test_poll_succeeds_if_job_ends_before_usage_query(dialect, code):
    async with open_scripted_server(dialect) as server:
        server.add_job("1.head", "R")
        listing = [] if server.dialect.framed else [replies.StatusReply(())]
        server.script[requests.StatusJob] = [*listing, replies.EmptyReply(code=code)]
        await server.client.poll_status(usage_job_ids=["1.head"])
        assert server.received_requests[-1].name == "1.head"


@pytest.mark.parametrize("dialect", ["torque-2.5", "openpbs"])
async def test_revoked_rights_fail_poll_with_advice_and_keep_snapshot(dialect):
    async with open_scripted_server(dialect, has_user_rights_only=True) as server:
        server.add_job("1.head")
        await server.client.poll_status()
        server.jobs = {}
        server.queue_error(requests.SelectJobs, 15007)
        with pytest.raises(PollError, match=r"set server managers \+="):
            await server.client.poll_status()
        assert list(server.client.snapshot.jobs) == ["1.head"]


async def test_comment_is_sanitized_and_only_openpbs_gets_start_estimate(server):
    await server.client.set_comment("1.head", "é\x1b[2J\n" + "x" * 300, 500)
    estimate = {"estimated.start_time": "500"} if server.dialect.framed else {}
    assert server.received_requests[-1].attributes == assignments({"comment": "??[2J?" + "x" * 244, **estimate})


async def test_openpbs_subjob_is_not_modified(openpbs):
    for job_id in ("1[2].head", "1[].head"):
        assert await openpbs.client.set_comment(job_id, "why") is None
    assert [request.job for request in openpbs.list_requests(requests.ModifyJob)] == ["1[].head"]


async def test_poll_fails_while_another_scheduler_is_registered(openpbs):
    openpbs.queue_error(requests.RegisterScheduler, 15230)
    async with trio.open_nursery() as nursery:
        await nursery.start(openpbs.client.wakeups.serve_wakeups)
        with pytest.raises(PollError, match="Stop pbs_sched"):
            await openpbs.client.poll_status()
        assert (await openpbs.client.poll_status()).server.name == "head"
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("order", "method", "request_type"),
    [
        ("SCR", "suspend", requests.PreemptJobs),
        ("SCR", "requeue", requests.RerunJob),
        ("R", "requeue", requests.PreemptJobs),
        ("RD", "requeue", requests.RerunJob),
        ("SR 50 R", "suspend", requests.SignalJob),
    ],
)
async def test_server_preemption_is_used_only_if_preempt_order_matches_method(openpbs, order, method, request_type):
    openpbs.scheduler["preempt_order"] = order
    openpbs.script[requests.PreemptJobs].append(replies.PreemptReply((("1.head", "S"),)))
    async with trio.open_nursery() as nursery:
        await nursery.start(openpbs.client.wakeups.serve_wakeups)
        await openpbs.client.poll_status()
        assert await openpbs.client.perform_action(StopAction(JOB, method, "preempted")) is None
        nursery.cancel_scope.cancel()
    assert type(openpbs.received_requests[-1]) is request_type


async def test_deletion_failure_is_read_from_body_of_successful_reply(openpbs):
    openpbs.script[requests.DeleteJobList].append(replies.DeleteReply((("1.head", 15001),)))
    assert (await openpbs.client.cancel_job("1.head")).source is FailureSource.STALE_VIEW


async def test_unprivileged_openpbs_manager_does_not_suspend_jobs(openpbs):
    await openpbs.client.poll_status()
    assert "requeueing" in (await openpbs.client.perform_action(StopAction(JOB, "suspend", "preempted"))).message
    assert not openpbs.list_requests(requests.SignalJob)


async def test_subjob_start_that_waits_for_a_connection_is_not_reported_as_sent(torque):
    await torque.client.poll_status()
    torque.script[requests.HoldJob] = [NO_REPLY] * torque.client.connection_count
    async with trio.open_nursery() as nursery:
        for _ in range(torque.client.connection_count):
            nursery.start_soon(torque.client.hold_job, "2.head")
        await trio.sleep(1)
        failure = await torque.client.perform_action(SUBJOB_START)
    assert not torque.list_requests(requests.RunJob)
    assert failure and failure.source is FailureSource.SERVER


async def test_subjob_start_counts_as_sent_after_five_seconds_without_reply(torque):
    torque.script[requests.RunJob].append(NO_REPLY)
    start_time = trio.current_time()
    assert await torque.client.perform_action(SUBJOB_START) is None
    assert (trio.current_time() - start_time, len(torque.list_requests(requests.RunJob))) == (5, 1)
