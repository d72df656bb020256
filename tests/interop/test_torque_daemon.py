"""The daemon on a real TORQUE: authorization, wake-ups and failures."""

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.daemon import HOURLY_POLL_CONFIG, MODULE, SCRIPT, SandboxedDaemon
from tests.interop.torque import count_slots_by_host


@pytest.mark.parametrize(
    "identity",
    [
        pytest.param({"user": "root", "program": SCRIPT}, id="root"),
        pytest.param({"user": "root", "program": MODULE}, id="root with python -m"),
        pytest.param({"user": "service", "capabilities": ["net_bind_service"]}, id="privileged port"),
        pytest.param({"user": OPERATOR}, id="operator through pbs_iff or trqauthd"),
    ],
)
def test_each_auth_method_starts_jobs_and_writes_comments(torque, identity):
    first, second = (torque.submit_job("-l", "nodes=3:ppn=4,walltime=600") for _ in range(2))
    daemon = SandboxedDaemon(torque.sandbox, **identity)
    daemon.wait_for_event("job_started", job=first)
    torque.wait_until_running(first)
    torque.wait_for_job(second, lambda job: "comment" in job, "to get a comment")
    assert daemon.process.stop_process() == 0


def test_missing_operator_rights_are_reported_and_no_job_is_deferred(torque):
    job = torque.submit_job(user="user2")
    daemon = SandboxedDaemon(torque.sandbox, user="user2")
    daemon.wait_for_matching_event(lambda event: "managers" in str(event), "advice on rights")
    assert torque.get_job(job)["job_state"] == "Q"
    torque.run_qmgr("set server operators += user2@head")
    torque.wait_until_running(torque.submit_job())
    torque.wait_until_running(job)
    assert not daemon.find_events("job_deferred")


def test_missing_rights_are_reported_when_other_users_jobs_are_hidden(torque):
    torque.submit_job(user="user1")
    daemon = SandboxedDaemon(torque.sandbox, user="user2")
    daemon.wait_for_matching_event(lambda event: "managers" in str(event), "advice on rights")
    assert not daemon.find_events("job_started")


def test_an_operators_credential_is_renewed_when_it_expires(torque):
    torque.run_qmgr("set server credential_lifetime = 2", f"set server managers += {OPERATOR}@head")
    daemon = SandboxedDaemon(torque.sandbox, config=HOURLY_POLL_CONFIG, user=OPERATOR)
    first, second = (torque.submit_job("-l", "nodes=3:ppn=4", script="sleep 5") for _ in range(2))
    assert [torque.wait_until_finished(job)["exit_status"] for job in (first, second)] == ["0", "0"]
    assert not daemon.list_warnings_and_errors()


def test_an_unauthenticated_connection_is_reported_with_a_hint(torque):
    job = torque.submit_job()
    if torque.has_trqauthd:
        torque.trqauthd.stop_process()
    else:
        torque.run_command("mount", "--bind", "/dev/null", torque.prefix / "sbin/pbs_iff")
    daemon = SandboxedDaemon(torque.sandbox, user=OPERATOR)
    daemon.wait_for_matching_event(lambda event: "CAP_NET_BIND_SERVICE" in str(event), "advice on rights")
    assert daemon.process.is_running
    assert job not in daemon.process.read_output()


def test_submitted_and_finished_jobs_wake_the_daemon(torque):
    daemon = SandboxedDaemon(torque.sandbox, config=HOURLY_POLL_CONFIG)
    torque.wait_until_finished(torque.submit_job(script="true"))
    first = torque.submit_job("-l", "nodes=3:ppn=4")
    daemon.wait_for_event("job_started", job=first)
    second = torque.submit_job("-l", "nodes=3:ppn=4")
    torque.wait_for_job(second, lambda job: "comment" in job, "to get a comment")
    torque.run_command("qdel", first)
    torque.wait_until_running(second)


def test_once_starts_what_fits_and_exits(torque):
    first, second = (torque.submit_job("-l", "nodes=3:ppn=4,walltime=600") for _ in range(2))
    assert SandboxedDaemon(torque.sandbox, "--once", "--server", "head:15001").process.wait_for_exit() == 0
    torque.wait_until_running(first)
    assert torque.get_job(second)["job_state"] == "Q"


@pytest.mark.parametrize("dead", ["n1", "n2"])
def test_a_job_starts_on_another_node_when_a_mom_is_down(torque, dead):
    torque.kill_mom(dead)
    job = torque.submit_job("-l", "nodes=1:ppn=4:fast,walltime=600")
    daemon = SandboxedDaemon(torque.sandbox, config=HOURLY_POLL_CONFIG)
    assert set(count_slots_by_host(torque.wait_until_running(job)["exec_host"])) == {"n1", "n2"} - {dead}
    assert not daemon.find_events("job_deferred")


def test_a_node_whose_prologue_fails_slowly_is_avoided(torque):
    torque.set_prologue("n1", "sleep 8; exit 2")
    torque.run_command("pbsnodes", "-o", "n2", "n3")
    job = torque.submit_job()
    daemon = SandboxedDaemon(torque.sandbox, config="[server]\npoll_interval = 1")
    daemon.wait_for_event("node_avoided", node="n1")
    torque.run_command("pbsnodes", "-c", "n2")
    assert count_slots_by_host(torque.wait_until_running(job)["exec_host"]) == {"n2": 1}


def test_the_daemon_connects_to_a_server_with_a_host_acl(torque):
    torque.run_qmgr("set server acl_hosts = head", "set server acl_host_enable = true")
    SandboxedDaemon(torque.sandbox)
    torque.wait_until_running(torque.submit_job())


def test_nodes_may_be_added_and_all_removed(torque):
    daemon = SandboxedDaemon(torque.sandbox, config="[server]\npoll_interval = 1")
    torque.run_qmgr(*(f"delete node {name}" for name in torque.moms))
    job = torque.submit_job()
    daemon.wait_for_event("iteration_done", nodes=0, waiting=1)
    torque.run_qmgr("create node n2 np = 4")
    torque.kill_mom("n2")
    torque.start_mom("n2")
    torque.wait_until_running(job, timeout=180)
    assert not daemon.list_warnings_and_errors()


def test_the_daemon_survives_a_server_restart_and_starts_no_job_twice(torque):
    daemon = SandboxedDaemon(torque.sandbox)
    before = torque.submit_job("-l", "nodes=2:ppn=4,walltime=600")
    busy = count_slots_by_host(torque.wait_until_running(before)["exec_host"])
    torque.stop_server()
    torque.start_server()
    after = torque.submit_job("-l", "nodes=1:ppn=4,walltime=600")
    assert not busy & count_slots_by_host(torque.wait_until_running(after, timeout=120)["exec_host"])
    assert torque.get_job(before)["start_count"] == "1"
    assert not daemon.find_events("job_deferred")


def test_the_daemon_waits_for_a_server_that_is_not_up_yet(torque):
    job = torque.submit_job()
    torque.stop_server()
    daemon = SandboxedDaemon(torque.sandbox)
    daemon.wait_for_matching_event(
        lambda event: event["level"] in ("warning", "error"), "a warning that the server is unreachable"
    )
    torque.start_server()
    torque.wait_until_running(job, timeout=120)
