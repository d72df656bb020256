"""TORQUE requests that restrict where or when a job runs, and those that the parser splits into chunks."""

import pytest

from schedd.model.reasons import PendingReason, ReasonCode

MAUI_PLACEMENT = {"multi_part": False, "pack_nodes": True}
LICENCES = {"DEFAULT": {"resources": {"abaqus": 1}}}


@pytest.mark.parametrize(
    "options", [{"resources": {"excludenodes": "n1:n3"}}, {"attributes": {"x": "excludenodes:n1:n3"}}]
)
async def test_excluded_nodes_stay_idle(torque_harness, options):
    torque_harness.server.add_nodes(3)
    jobs = torque_harness.server.submit_jobs(2, nodes="1:ppn=4", walltime=600, **options)
    await torque_harness.start_daemon(policy="easy")
    assert [job.placement for job in jobs] == [{"n2": 4}, {}]


@pytest.mark.parametrize(
    ("options", "expected_subject"),
    [
        ({"resources": {"depend": "7"}}, "the resource depend is not supported"),
        ({"attributes": {"x": "RACK:4"}}, "the key 'rack' in -W x= is not supported"),
    ],
)
async def test_job_with_an_unsupported_constraint_waits_with_that_reason(torque25_harness, options, expected_subject):
    torque25_harness.server.add_nodes(1)
    job, other_job = torque25_harness.server.submit(**options), torque25_harness.server.submit()
    await torque25_harness.start_daemon(policy="easy")
    assert (job.state, other_job.state) == ("Q", "R")
    assert torque25_harness.get_pending_reason(job) == PendingReason(ReasonCode.UNSUPPORTED, expected_subject)


async def test_running_job_with_an_unsupported_key_keeps_its_node_access_policy(torque25_harness):
    torque25_harness.server.add_nodes(1)
    torque25_harness.server.submit(hosts="n1", walltime=600, attributes={"x": "RACK:4;NACCESSPOLICY:SINGLEJOB"})
    job = torque25_harness.server.submit(walltime=600)
    await torque25_harness.start_daemon(policy="easy")
    assert job.state == "Q"


async def test_exactnode_overrides_pack_nodes(torque25_harness):
    torque25_harness.server.add_nodes(2)
    job = torque25_harness.server.submit(nodes=2, attributes={"x": "NMATCHPOLICY:EXACTNODE"})
    await torque25_harness.start_daemon(policy="easy", placement=MAUI_PLACEMENT)
    assert job.placement == {"n1": 1, "n2": 1}


@pytest.mark.parametrize(
    ("resources", "expected_cores"),
    [
        ({"procs": "2", "gpus": "1"}, [2]),
        ({"procs": "3", "software": "abaqus"}, [3]),
        ({"procs": "3", "tpn": "2"}, [1, 2]),
        ({"nodes": "1:ppn=3", "tpn": "2"}, [1, 2]),
        ({"nodes": "2:ppn=2", "software": "abaqus", "mem": "1gb"}, [2, 2]),
        ({"nodes": "4:ppn=2", "software": "abaqus"}, [4, 4]),
        ({"nodes": "1:ppn=2", "procs": "1", "gpus": "1"}, [3]),
        ({"nodes": "n1:ppn=2+n2"}, [1, 2]),
        ({"ncpus": "3", "gpus": "1", "hostlist": "n1+n2"}, [3]),
    ],
)
async def test_request_written_as_one_part_starts_without_multi_part(torque_harness, resources, expected_cores):
    torque_harness.server.add_nodes(2, gpus=1, memory="4gb")
    job = torque_harness.server.submit(resources=resources, walltime=600)
    await torque_harness.start_daemon(policy="easy", placement=MAUI_PLACEMENT, nodes=LICENCES)
    assert sorted(job.placement.values()) == expected_cores


@pytest.mark.parametrize("resources", [{}, {"software": "abaqus"}])
async def test_request_with_different_parts_needs_multi_part(torque25_harness, resources):
    torque25_harness.server.add_nodes(3)
    job = torque25_harness.server.submit(nodes="1:ppn=4+2:ppn=2", resources=resources, walltime=600)
    await torque25_harness.start_daemon(policy="easy", placement=MAUI_PLACEMENT, nodes=LICENCES)
    assert "several unlike parts" in torque25_harness.get_pending_reason(job).subject
