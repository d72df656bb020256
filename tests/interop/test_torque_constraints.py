"""Health checks, excluded nodes and multi-part requests on a real TORQUE."""

import pytest

from tests.interop.daemon import SandboxedDaemon
from tests.interop.sandbox import wait_until
from tests.interop.torque import HOMES, count_slots_by_host

FAST_POLLING = "[server]\npoll_interval = 2\n"
HEALTH_ERROR = "ERROR: /scratch is full,inodes=0"


def install_health_check(torque, host):
    """Restart the MOM with a `$node_check_script` that prints the file `health` in its home."""
    home = HOMES / host
    set_health_output(torque, host, "")
    torque.sandbox.write_file(home / "check", f"#!/bin/sh\ncat {home}/health\n")
    torque.run_command("chmod", "755", home / "check")
    config = torque.run_command("cat", home / "mom_priv/config")
    config += f"$node_check_script {home}/check\n$node_check_interval 1\n"
    torque.sandbox.write_file(home / "mom_priv/config", config)
    torque.kill_mom(host)
    torque.start_mom(host)


def set_health_output(torque, host, text):
    torque.sandbox.write_file(HOMES / host / "health", text)


def wait_for_hosts(torque, job_id):
    return set(count_slots_by_host(torque.wait_until_running(job_id)["exec_host"]))


@pytest.mark.parametrize("down_on_error", [False, True])
def test_node_gets_no_jobs_while_its_health_check_fails(torque, down_on_error):
    torque.run_qmgr(f"set server down_on_error = {down_on_error}")
    for host in ("n1", "n3"):
        install_health_check(torque, host)
    daemon = SandboxedDaemon(torque.sandbox, config=FAST_POLLING)
    daemon.wait_for_event("server_connected")
    for host in ("n1", "n3"):
        set_health_output(torque, host, HEALTH_ERROR + "\n")
    for host in ("n1", "n3"):
        daemon.wait_for_event("node_unavailable", node=host, note=f"its health check reports {HEALTH_ERROR}")
    assert torque.list_nodes()["n1"]["state"] == ("down" if down_on_error else "free")
    assert HEALTH_ERROR in daemon.get_command_output("checknode", "n1")
    first, second = (torque.submit_job("-l", "nodes=1:ppn=4,walltime=600", user=user) for user in ("user1", "user2"))
    assert wait_for_hosts(torque, first) == {"n2"}
    torque.wait_for_comment(second)
    set_health_output(torque, "n3", "")
    assert wait_for_hosts(torque, second) == {"n3"}
    assert "ERROR" not in daemon.get_command_output("checknode", "n3")


def test_one_jobs_failed_parallel_prologue_does_not_disable_the_sister_node(torque):
    torque.run_qmgr("set server down_on_error = False")
    path = HOMES / "n2/mom_priv/prologue.parallel"
    torque.sandbox.write_file(path, '#!/bin/sh\n[ "$2" != user1 ] || exit 2\n')
    torque.run_command("chmod", "500", path)
    failing_job = torque.submit_job("-l", "nodes=n1+n2")
    torque.run_command("qrun", failing_job, check=False)
    wait_until(
        lambda: "message=ERROR: prolog/epilog failed" in torque.list_nodes()["n2"]["status"], "the MOM's message"
    )
    torque.run_command("qdel", failing_job, check=False)
    job = torque.submit_job("-l", "nodes=n2", user="user2")
    SandboxedDaemon(torque.sandbox, config=FAST_POLLING)
    assert wait_for_hosts(torque, job) == {"n2"}


def test_excluded_nodes_are_honoured_and_unsupported_constraints_block_the_job(torque):
    expected_hosts = {
        torque.submit_job("-W", "x=excludenodes:n1:n2", user="user2"): {"n3"},
        torque.submit_job("-l", "nodes=2", "-W", "x=EXCLUDENODES:n1"): {"n2", "n3"},
        torque.submit_job("-W", "x=EXCLUDENODES:n[2-3]"): {"n1"},
    }
    # `-l excludenodes` needs an entry in `extra_resc`, which TORQUE 6.1 refuses to set.
    if not torque.has_trqauthd:
        torque.run_qmgr("set server extra_resc += excludenodes")
        wait_until(lambda: "excludenodes" in torque.run_qmgr("print server"), "extra_resc to be set")
        expected_hosts[torque.submit_job("-l", "excludenodes=n1:n3")] = {"n2"}
    expected_comments = {
        torque.submit_job("-l", "nodes=3", "-W", "x=excludenodes:n2"): "without the excluded hosts n2",
        torque.submit_job("-l", "deadline=1:00:00"): "deadline is not supported",
        torque.submit_job("-W", "x=RACK:4"): "'rack' in -W x= is not supported",
    }
    SandboxedDaemon(torque.sandbox)
    assert {job: wait_for_hosts(torque, job) for job in expected_hosts} == expected_hosts
    for job, text in expected_comments.items():
        torque.wait_for_comment(job, text)


def test_request_that_the_parser_splits_is_not_multi_part(torque):
    requests = ["procs=3,tpn=2", "nodes=2,software=abaqus"]
    if torque.has_trqauthd:  # TORQUE 2.5 has no `gpus` resource.
        requests.append("procs=2,gpus=1")
    jobs = [torque.submit_job("-l", request) for request in requests]
    multi_part_job = torque.submit_job("-l", "nodes=1:ppn=2+1:ppn=1")
    config = "[placement]\nmulti_part = false\n[nodes.DEFAULT]\nresources = {abaqus = 1}\n"
    SandboxedDaemon(torque.sandbox, config=config)
    for job in jobs:
        torque.wait_until_running(job)
    torque.wait_for_comment(multi_part_job, "several unlike parts")
