"""TORQUE nodes whose status has a message from the health check."""

import pytest

from schedd.model.reasons import ReasonCode

SIZES = "physmem=1000000kb,availmem=900000kb,totmem=1000000kb"


def set_message(harness, node_name, message, key_order="2.5"):
    entries = [SIZES, "loadave=0.10", *([f"message={message}"] if message else []), "gres=", "netload=7"]
    status = ",".join(entries[::-1] if key_order == "2.5" else entries)
    harness.server.set_node(node_name, attributes={"status": status})


async def test_unhealthy_nodes_get_no_jobs_until_they_recover(torque_harness):
    harness = torque_harness
    harness.server.add_nodes(3)
    await harness.start_daemon(policy="easy")
    for name in ("n1", "n3"):
        harness.server.set_node(name, behaviour="unhealthy")
    jobs = harness.server.submit_jobs(3, nodes="1:ppn=4", walltime=3600)
    await harness.advance_time(120)
    assert [job.placement for job in jobs] == [{"n2": 4}, {}, {}]
    assert [
        (event["node"], event["state"], event["note"]) for event in harness.find_log_events("node_unavailable")
    ] == [(name, "down", "its health check reports ERROR: health check failed") for name in ("n1", "n3")]
    harness.server.set_node("n3", behaviour="ok")
    await harness.advance_time(120)
    assert [job.placement for job in jobs] == [{"n2": 4}, {"n3": 4}, {}]


@pytest.mark.parametrize("key_order", ["2.5", "6.1"])
async def test_every_change_of_the_message_alone_is_detected(torque25_harness, key_order):
    harness = torque25_harness
    harness.server.add_nodes(2)
    set_message(harness, "n1", "", key_order)
    await harness.start_daemon(policy="easy")
    for message, is_error in (
        ("ERROR: /tmp at 9", True),
        ("ERROR: /tmp at 95%,inodes=0", True),
        ("EVENT:rebooted", False),
        ("error in lower case", True),
        ("", False),
        ("ERROR", True),
    ):
        set_message(harness, "n1", message, key_order)
        await harness.run_iteration()
        expected_error = f"its health check reports {message}" if is_error else ""
        assert [node.error_message for node in harness.daemon.last_result.plan.snapshot.nodes] == [expected_error, ""]


async def test_job_that_needs_an_unhealthy_node_waits_for_it(torque25_harness):
    torque25_harness.server.add_nodes(2)
    set_message(torque25_harness, "n1", "ERROR: disk full")
    job = torque25_harness.server.submit(nodes=2, walltime=600)
    await torque25_harness.start_daemon(policy="easy")
    assert (job.state, torque25_harness.get_pending_reason(job).code) == ("Q", ReasonCode.NODES_DOWN)


async def test_message_from_one_jobs_failed_prologue_does_not_disable_the_node(torque25_harness):
    torque25_harness.server.add_nodes(1)
    set_message(torque25_harness, "n1", "ERROR: prolog/epilog failed,file: prologue.parallel,exit: 2")
    job = torque25_harness.server.submit(walltime=600)
    await torque25_harness.start_daemon(policy="easy")
    assert job.placement == {"n1": 1}
