"""A manual comment, which a person wrote, is never replaced."""

from zoneinfo import ZoneInfo

import pytest

from protocol import requests
from schedd.daemon.comment_author import format_comment, is_generated
from schedd.formatting.reasons import format_reason
from schedd.model.reasons import PendingReason, ReasonCode
from tests.support.daemon_harness import EPOCH

TEXT = "Do not release: see ticket 4711"


def submit_jobs(harness, pending_count):
    harness.server.add_nodes(1)
    return harness.server.submit_jobs(1 + pending_count, nodes="1:ppn=4", walltime=3600)


def set_comment(harness, job, text=TEXT):
    harness.server.qalter(job, attributes={"comment": text})


async def test_a_manual_comment_survives_new_reasons_restarts_and_the_job_start(harness):
    running, early, late, edited = submit_jobs(harness, 3)
    harness.server.qhold(early)
    set_comment(harness, early)
    await harness.start_daemon(policy="easy")
    set_comment(harness, late)
    set_comment(harness, edited, edited_text := f"{edited.comment} (ask Bob)")
    await harness.advance_time(60)
    await harness.kill_daemon()
    await harness.start_daemon()
    harness.server.finish_job(running)
    await harness.advance_time(120)
    assert late.state == "R"
    assert (early.comment, late.comment, edited.comment) == (TEXT, TEXT, edited_text)
    set_comment(harness, early, "")
    await harness.run_iteration()
    assert early.comment.startswith("held by")


async def test_manual_comments_do_not_count_towards_the_limit_per_iteration(torque25_harness):
    _, *annotated, last = submit_jobs(torque25_harness, 121)
    for index, job in enumerate(annotated):
        set_comment(torque25_harness, job, f"ticket {index}")
    await torque25_harness.start_daemon(policy="easy")
    assert [request.job for request in torque25_harness.server.list_requests(requests.ModifyJob)] == [last.id]


async def test_a_manual_comment_survives_failed_starts_and_the_resulting_hold(harness):
    harness.server.add_nodes(4)
    job = harness.server.submit(walltime=600, refused=True)
    set_comment(harness, job)
    await harness.start_daemon(deferral={"count": 2, "longest": 60})
    await harness.advance_time(3600)
    assert (job.state, job.comment) == ("H", TEXT)


async def test_a_job_with_a_manual_comment_gets_an_estimated_start_time(openpbs_harness):
    harness = openpbs_harness
    _, job = submit_jobs(harness, 1)
    set_comment(harness, job)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(120)
    assert (job.comment, job.attributes["estimated.start_time"]) == (TEXT, str(EPOCH + 3600))
    assert len(harness.find_requests(job, requests.ModifyJob)) == 1
    harness.server.qhold(job)
    set_comment(harness, job)
    await harness.run_iteration()
    assert (job.comment, job.attributes.get("estimated.start_time", "0")) == (TEXT, "0")


async def test_write_comments_false_modifies_no_job(harness):
    harness.server.add_nodes(4)
    harness.server.submit(walltime=600, refused=True)
    harness.server.submit(nodes="99", walltime=600)
    await harness.start_daemon(server={"write_comments": False})
    await harness.advance_time(600)
    assert harness.find_log_events("job_deferred")
    assert not harness.server.list_requests(requests.ModifyJob)


@pytest.mark.parametrize("reason_code", ReasonCode)
@pytest.mark.parametrize("subject", ["", "uo", "several words, é\n" * 30], ids=["empty", "word", "long"])
@pytest.mark.parametrize("value", [0, EPOCH + 7200])
def test_every_comment_of_schedd_is_recognised_until_it_is_edited(reason_code, subject, value):
    comment = format_comment(format_reason(PendingReason(reason_code, subject, value, "cores"), ZoneInfo("UTC"), EPOCH))
    assert len(comment) <= 250
    assert is_generated(comment)
    assert not is_generated(f"{comment} see ticket 4711")
    assert not is_generated(f"Bob: {comment}")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("Job held by root on Fri Jan  8 12:00:00 2027", True),
        ("Job run at Fri Jan 08 at 12:00 on (n1:ncpus=1)+(n2:ncpus=1)", True),
        ("Job started on Fri Jan 08 at 12:00", True),
        ("Can Never Run: Insufficient amount of resource: ncpus (R: 99 A: 4 T: 4)", True),
        ("deferred until Fri 2027-01-15 08:00:30: n1 refused it", True),
        ("nodes are booked for it from Fri 2027-01-15 08:00:30", True),
        ("the free nodes are booked for jobs ahead of it", True),
        ("can never start: min_walltime is not supported; ask for a walltime", True),
        ("can never start: it asks for more mem than can be counted", True),
        ("waiting for room in reservation R1", True),
        ("other jobs are being preempted to make room for it", True),
        ("the free nodes are closed to it from Fri 2027-01-15 08:00:30 by reservation", True),
        ("Job held by root on request of the user", False),
        ("held by an operator until Monday", False),
        ("can never start: ask Bob", False),
    ],
)
def test_generated_comments_are_distinguished_from_similar_manual_ones(comment, expected):
    assert is_generated(comment) is expected
