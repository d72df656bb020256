"""OpenPBS's run limits, through the daemon and the mock."""

import pytest

from schedd.model.reasons import ReasonCode
from tests.interop.openpbs_limit_cases import CASES, RESOURCES, parse_job


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_the_jobs_that_pbs_sched_starts_are_started(openpbs_harness, case):
    server = openpbs_harness.server
    server.add_nodes(3, cores=4)
    for name, (resource_type, flags) in RESOURCES.items():
        server.define_resource(name, type=resource_type, flags=flags)
    server.set_server(case.server)
    server.set_queue("batch", case.queue)
    jobs, expected_states = [], []
    for state, user, project, resources in map(parse_job, case.jobs):
        options = {"hosts": "n1"} if state == "S" else {}
        attributes = {"project": project} if project else {}
        jobs.append(server.submit(user=user, group=user, resources=resources, attributes=attributes, **options))
        if state == "S":
            server.suspend_job(jobs[-1])
        expected_states.append(state)
    await openpbs_harness.start_daemon(policy="easy")
    assert [job.state for job in jobs] == expected_states
    await openpbs_harness.advance_time(300)
    assert [job.state for job in jobs] == expected_states


async def test_a_new_limit_counts_the_jobs_that_are_already_running(openpbs_harness):
    server = openpbs_harness.server
    server.add_nodes(1)
    server.define_resource("tokens", type="long", flags="")
    first_job = server.submit(resources={"tokens": 2})
    await openpbs_harness.start_daemon()
    server.set_server({"max_run_res.tokens": "[u:PBS_GENERIC=3],[u:bob=9]"})
    second_job = server.submit(resources={"tokens": 2})
    await openpbs_harness.advance_time(60)
    assert (first_job.state, second_job.state) == ("R", "Q")
    server.finish_job(first_job)
    await openpbs_harness.advance_time(60)
    assert second_job.state == "R"


@pytest.mark.parametrize(
    ("resource", "limit", "amount", "expected_text"),
    [
        ("walltime", "01:30:00", "01:00:00", "limit of 1:30:00 of requested walltime for user alice"),
        ("cput", "01:30:00", "01:00:00", "limit of 1:30:00 of cput for user alice"),
        ("ratio", "0.75", "0.5", "limit of 0.75 ratio for user alice"),
    ],
)
async def test_the_comment_gives_the_limit_in_its_unit(openpbs_harness, resource, limit, amount, expected_text):
    server = openpbs_harness.server
    server.add_nodes(1)
    server.define_resource("ratio", type="float", flags="")
    server.set_server({f"max_run_res.{resource}": f"[u:PBS_GENERIC={limit}]"})
    _, blocked_job = server.submit_jobs(2, resources={resource: amount})
    await openpbs_harness.start_daemon()
    await openpbs_harness.advance_time(120)
    assert expected_text in blocked_job.attributes["comment"]


async def test_an_active_reservation_counts_against_a_server_resource(openpbs_harness):
    server = openpbs_harness.server
    server.add_nodes(2, cores=4)
    server.define_resource("licences", type="long", flags="q")
    server.set_server({"resources_available.licences": 4})
    reservation = server.submit_reservation(start=10, duration=3600, select="1:ncpus=2", hosts="(n1:ncpus=2)")
    reservation.attributes["Resource_List.licences"] = "3"
    await openpbs_harness.start_daemon(policy="easy")
    await openpbs_harness.advance_time(60)
    jobs = [server.submit(resources={"licences": count}, walltime=7200) for count in (2, 1)]
    jobs.append(server.submit(queue=reservation.queue, resources={"licences": 3}, walltime=7200))
    await openpbs_harness.advance_time(60)
    assert [job.state for job in jobs] == ["Q", "R", "R"]
    assert openpbs_harness.get_pending_reason(jobs[0]).code is ReasonCode.LIMIT
    server.delete_reservation(reservation.id)
    await openpbs_harness.advance_time(60)
    assert jobs[0].state == "R"
