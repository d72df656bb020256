"""Job counts and bursts of job ends that exceed the limits of other schedulers."""

import pytest

from protocol import DIALECTS, ReplyDecoder, replies
from schedd.model.reasons import ReasonCode
from tests.support.daemon_harness import TORQUE_DIALECTS


def format_hosts(harness, node):
    return f"({node.name}:ncpus=1)" if harness.server.dialect.framed else node.name


async def test_scheduling_works_with_6000_running_jobs(harness):
    for node in harness.server.add_nodes(100, cores=60):
        harness.server.submit_jobs(60, walltime=3600, hosts=format_hosts(harness, node))
    first, second = harness.server.submit_jobs(2, ncpus=1, walltime=600)
    await harness.start_daemon(policy="easy")
    assert harness.find_log_events("iteration_done")[0]["running"] == 6000
    harness.server.finish_job(3000)
    await harness.advance_time(2)
    assert (first.state, second.state) == ("R", "Q")


async def test_a_job_behind_twenty_thousand_blocked_ones_starts_and_all_have_a_reason(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(1, cores=2)
    harness.server.set_queue("batch", max_user_run=1)
    harness.server.submit(user="u1", walltime=3600, hosts="n1")
    harness.server.submit_jobs(20_000, user="u1", walltime=3600)
    await harness.start_daemon(policy="easy")
    new_job = harness.server.submit(user="u2", walltime=3600)
    await harness.advance_time()
    assert new_job.state == "R"
    assert [reason.code for _, reason in harness.daemon.last_result.plan.iterate_pending_jobs()] == [
        ReasonCode.LIMIT
    ] * 20_000


async def test_a_burst_of_job_ends_causes_one_or_two_iterations(harness):
    running = []
    for node in harness.server.add_nodes(20, cores=25):
        running += harness.server.submit_jobs(25, walltime=3600, hosts=format_hosts(harness, node))
    wide = harness.server.submit(nodes="20:ppn=25", walltime=600)
    await harness.start_daemon(policy="easy")
    previous_iteration = harness.daemon.last_result.iteration
    for job in running:
        harness.server.finish_job(job)
    await harness.advance_time(2)
    assert wide.state == "R"
    assert harness.daemon.last_result.iteration - previous_iteration in (1, 2)


@pytest.mark.parametrize("dialect", TORQUE_DIALECTS)
def test_an_empty_reply_and_a_following_resource_reply_both_decode(dialect):
    decoder, decoded = ReplyDecoder(DIALECTS[dialect]), []
    for data in (b"+0+0+1", b"+0+0+9+1+1+0+0+0"):
        decoder.feed(b"+2+%d" % DIALECTS[dialect].header_version + data)
        decoded.append(decoder.next_reply())
    assert [isinstance(reply, replies.EmptyReply) for reply in decoded] == [True, False]
    assert [reply.code for reply in decoded] == [0, 0]
