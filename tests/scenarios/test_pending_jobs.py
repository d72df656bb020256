"""Holds, dependencies, routing, and pending jobs that must not block others."""

from protocol import requests
from schedd.model.reasons import ReasonCode
from tests.support.daemon_harness import EPOCH


async def test_a_released_array_starts_in_the_next_cycle(harness):
    harness.server.add_nodes(1)
    array = harness.server.submit(array="0-3", ncpus=1, walltime=600, hold="u")
    await harness.start_daemon(policy="easy")
    assert {reason.code for _, reason in harness.daemon.last_result.plan.iterate_pending_jobs()} == {ReasonCode.HELD}
    harness.server.qrls(array)
    await harness.advance_time()
    assert [subjob.state for subjob in array.subjobs] == ["R"] * 4


async def test_a_job_that_a_limit_blocks_is_not_reported_as_held(harness):
    harness.server.add_nodes(1)
    harness.server.set_queue("batch", max_running=1)
    _, blocked = harness.server.submit_jobs(2, ncpus=1, walltime=600)
    await harness.start_daemon(policy="easy")
    assert harness.get_pending_reason(blocked).code is ReasonCode.LIMIT
    assert "held" not in blocked.comment.lower()


async def test_a_dependency_that_is_never_satisfied_is_reported_and_gets_no_job_reservation(torque_harness):
    harness = torque_harness
    harness.server.add_nodes(1)
    array = harness.server.submit(array="0-1", ncpus=1, walltime=600, runtime=60)
    cleanup = harness.server.submit(depend=f"afternotokarray:{array.id}", walltime=600)
    await harness.start_daemon(policy="easy")
    assert harness.get_pending_reason(cleanup).code is ReasonCode.DEPENDENCY
    await harness.advance_time(120)
    assert (cleanup.state, harness.get_pending_reason(cleanup).code) == ("H", ReasonCode.DEPENDENCY_NEVER_SATISFIED)
    assert not harness.daemon.last_result.plan.job_reservations
    assert not harness.find_requests(cleanup, requests.RunJob)


async def test_on_openpbs_a_dependency_that_is_never_satisfied_gets_no_job_reservation(openpbs_harness):
    harness = openpbs_harness
    harness.server.add_nodes(1)
    harness.server.set_server(job_history_enable=True)
    array = harness.server.submit(array="0-1", ncpus=1, walltime=600, runtime=60)
    cleanup = harness.server.submit(depend=f"afternotok:{array.id}", walltime=600)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(120)
    assert harness.get_pending_reason(cleanup).code is ReasonCode.DEPENDENCY
    assert not harness.daemon.last_result.plan.job_reservations
    assert not harness.find_requests(cleanup, requests.RunJob)


async def test_time_spent_on_a_dependency_adds_no_priority(harness):
    harness.server.add_nodes(1)
    first = harness.server.submit(nodes="1:ppn=4", walltime=600)
    dependent = harness.server.submit(nodes="1:ppn=4", walltime=600, depend=f"afterany:{first.id}")
    await harness.start_daemon(policy="easy")
    await harness.advance_time(300)
    assert harness.get_pending_reason(dependent).code is ReasonCode.DEPENDENCY
    younger = harness.server.submit(nodes="1:ppn=4", walltime=600)
    await harness.advance_time(310)
    assert (younger.state, dependent.state) == ("R", "Q")


async def test_jobs_in_a_routing_queue_are_left_to_the_server(harness):
    harness.server.add_nodes(1, cores=8)
    harness.server.set_queue("batch", max_user_queuable=2)
    harness.server.set_queue("route", queue_type="Route", route_destinations="batch")
    harness.server.set_server(keep_completed=0)
    jobs = harness.server.submit_jobs(5, queue="route", ncpus=1, walltime=100)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(15)
    assert {request.job for request in harness.server.list_requests(requests.RunJob)} == {job.id for job in jobs[:2]}
    assert {harness.get_pending_reason(job).code for job in jobs[2:]} == {ReasonCode.ROUTING}

    harness.server.qdel(jobs[2])
    await harness.advance_time(130)
    assert [job.state for job in jobs[3:]] == ["R", "R"]
    assert {event["log_level"] for event in harness.log_events} == {"info"}


async def test_an_unsatisfiable_job_gets_no_job_reservation_and_blocks_no_other_job(harness):
    server = harness.server
    server.add_nodes(2)
    server.submit(nodes="1:ppn=4", walltime="1h", hosts="(n1:ncpus=4)" if server.dialect.framed else "n1:ppn=4")
    unsatisfiable = server.submit(nodes="3", walltime="1h", at="-2d")
    wide = server.submit(nodes="2:ppn=4", walltime="1h", at="-3h")
    long = server.submit(nodes="1:ppn=4", walltime="2h", at="-2h")
    short = server.submit(nodes="1:ppn=4", walltime="30m", at="-1h")
    await harness.start_daemon(policy="easy", server={"poll_interval": 3600})
    assert harness.get_pending_reason(unsatisfiable).code is ReasonCode.UNSATISFIABLE
    assert [
        (reservation.job.id, reservation.start_time) for reservation in harness.daemon.last_result.plan.job_reservations
    ] == [(wide.id, EPOCH + 3600)]
    assert (short.state, long.state) == ("R", "Q")
    await harness.advance_time(3601)
    assert (wide.state, long.state) == ("R", "Q")
