"""Only one scheduler sends to a real server. Host n1 runs the second daemon."""

import signal
import sys
import time

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.daemon import HOURLY_POLL_CONFIG, SandboxedDaemon
from tests.interop.sandbox import wait_until
from tests.interop.torque import TorqueCluster

FREQUENT_POLLS = "[server]\npoll_interval = 1\nwakeup_port = 0\n"
STANDBY_MESSAGE = "another scheduler is active"
REGISTERED_MESSAGE = "another scheduler is registered"
SHIPPED_UNIT = {"user": "service", "capabilities": ["net_bind_service"]}
WAKEUP_FLOOD = """
import socket, time
while True:
    with socket.create_connection(("head", 15004)) as connection:
        connection.sendall(bytes(4))
    time.sleep(0.005)
"""


@pytest.fixture(params=["torque", "openpbs"])
def cluster(request):
    cluster = request.getfixturevalue(request.param)
    if request.param == "torque":
        cluster.run_qmgr("set server acl_hosts += n1")
    return cluster


def start_remote_daemon(cluster, *arguments):
    return SandboxedDaemon(
        cluster.sandbox, "--server", "head", *arguments, config=FREQUENT_POLLS, host="n1", **SHIPPED_UNIT
    )


def wait_for_failure(daemon, message):
    return daemon.wait_for_matching_event(lambda event: message in event.get("problem", ""), f"the message {message!r}")


def assert_starts_job(cluster, daemon, timeout=60):
    daemon.wait_for_event("job_started", job=cluster.submit_job(), timeout=timeout)


def test_a_second_daemon_stands_by_across_a_server_restart_and_takes_over_after_a_clean_stop(cluster):
    first = SandboxedDaemon(cluster.sandbox, config=HOURLY_POLL_CONFIG)
    assert_starts_job(cluster, first)
    second = start_remote_daemon(cluster)
    second.wait_for_event("daemon_started")
    start_time = time.monotonic()
    assert "head" in wait_for_failure(second, STANDBY_MESSAGE)["problem"]
    assert time.monotonic() - start_time < 5
    cluster.stop_server()
    cluster.start_server()
    cluster.wait_for_nodes(2)
    time.sleep(65)  # Longer than the takeover timeout.
    assert_starts_job(cluster, first)
    assert not second.find_events("iteration_done")
    assert first.process.stop_process() == 0
    assert_starts_job(cluster, second, timeout=10)


def test_commands_report_standby_on_a_new_daemon_and_on_a_former_lease_holder(cluster):
    first = SandboxedDaemon(cluster.sandbox, config=HOURLY_POLL_CONFIG)
    assert_starts_job(cluster, first)
    second = start_remote_daemon(cluster)
    wait_for_failure(second, STANDBY_MESSAGE)
    assert STANDBY_MESSAGE in second.run_command("showq").stderr
    first.process.send_signal(signal.SIGSTOP)
    resource = "tid" if isinstance(cluster, TorqueCluster) else "exec_vnode"
    cluster.run_qmgr(f"unset server resources_available.{resource}")
    wait_until(lambda: "schedd:active:n1" in cluster.run_qmgr("print server"), "the second daemon's lease")
    first.process.send_signal(signal.SIGCONT)
    wait_for_failure(first, STANDBY_MESSAGE)
    assert STANDBY_MESSAGE in first.run_command("showq").stderr


def test_exactly_one_of_two_simultaneous_daemons_sends(cluster):
    jobs = cluster.submit_jobs([()] * 6)
    cluster.server.send_signal(signal.SIGSTOP)
    daemons = SandboxedDaemon(cluster.sandbox, config=FREQUENT_POLLS), start_remote_daemon(cluster)
    for daemon in daemons:
        daemon.wait_for_event("daemon_started")
    cluster.server.send_signal(signal.SIGCONT)
    for job in jobs:
        cluster.wait_until_running(job)
    standby, holder = sorted(daemons, key=lambda daemon: len(daemon.find_events("job_started")))
    wait_for_failure(standby, STANDBY_MESSAGE)
    assert len(holder.find_events("job_started")) == len(jobs)
    assert not standby.find_events("iteration_done")


def test_a_suspended_holder_is_replaced_and_stands_by_when_it_resumes(cluster):
    first = start_remote_daemon(cluster)
    assert_starts_job(cluster, first)
    first.process.send_signal(signal.SIGSTOP)
    second = SandboxedDaemon(cluster.sandbox)
    assert_starts_job(cluster, second, timeout=100)
    job = cluster.submit_job("-h")
    first.process.send_signal(signal.SIGCONT)
    wait_for_failure(first, STANDBY_MESSAGE)
    cluster.run_command("qrls", job)
    second.wait_for_event("job_started", job=job)
    assert len(first.find_events("job_started")) == 1


def test_once_a_dry_run_qrun_and_a_restart_after_kill_9_do_not_wait(cluster):
    for options in ({}, SHIPPED_UNIT, {}):
        job = cluster.submit_job()
        assert SandboxedDaemon(cluster.sandbox, "--once", **options).process.wait_for_exit() == 0
        cluster.wait_until_running(job)
    cluster.stop_server()
    cluster.start_server()
    assert "schedd:active" not in cluster.run_qmgr("print server")
    wait_until(lambda: cluster.list_nodes()["n3"]["state"] == "free", "n3 to be free", timeout=120)
    forced_job = cluster.submit_job()
    first = SandboxedDaemon(cluster.sandbox, config=FREQUENT_POLLS + "[users.user1]\nlimits = { jobs = 1 }\n")
    first.wait_for_event("iteration_done")
    cluster.run_command("qrun", "-H", "n3", forced_job)
    cluster.wait_until_running(forced_job)
    settings = cluster.run_qmgr("print server")
    assert start_remote_daemon(cluster, "--once", "--dry-run").process.wait_for_exit() == 0
    assert cluster.run_qmgr("print server") == settings
    assert not first.find_events("poll_failed")
    first.process.stop_process(signal.SIGKILL)
    second = SandboxedDaemon(cluster.sandbox, config=FREQUENT_POLLS)
    assert_starts_job(cluster, second)
    assert not second.find_events("poll_failed")


def test_an_operator_holds_the_lease_on_torque_and_keeps_other_text(torque):
    torque.run_qmgr("set server resources_available.tid = ticket-4711", "set server acl_hosts += n1")
    first = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS, user=OPERATOR)
    assert_starts_job(torque, first)
    second = start_remote_daemon(torque)
    wait_for_failure(second, STANDBY_MESSAGE)
    wait_until(lambda: "standby" not in torque.run_qmgr("print server"), "the holder to answer the challenge")
    assert_starts_job(torque, first)
    assert (second.process.stop_process(), first.process.stop_process()) == (0, 0)
    assert "resources_available.tid = ticket-4711\n" in torque.run_qmgr("print server")


def test_an_openpbs_operator_does_not_take_the_lease(openpbs):
    SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLLS, user=OPERATOR).wait_for_event("poll_failed")
    assert "schedd:" not in openpbs.run_qmgr("print server")


@pytest.mark.parametrize("capabilities", [["net_bind_service"], []], ids=["privileged port", "pbs_iff"])
def test_an_unregistered_daemon_sends_only_while_pbs_sched_is_not_registered(openpbs, capabilities):
    def start_daemon():
        return SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLLS, user="service", capabilities=capabilities)

    openpbs.run_qmgr("set server managers += service@head")
    assert "state = idle" in openpbs.run_qmgr("list sched")
    first = start_daemon()
    assert_starts_job(openpbs, first)
    pbs_sched = openpbs.start_pbs_sched()
    wait_for_failure(first, REGISTERED_MESSAGE)
    first.process.stop_process()
    for _ in range(5):
        assert start_daemon_once(openpbs, capabilities).process.wait_for_exit() == 1
    second = start_daemon()
    wait_for_failure(second, REGISTERED_MESSAGE)
    openpbs.wait_until_running(openpbs.submit_job())
    assert not second.find_events("iteration_done")
    pbs_sched.stop_process()
    assert_starts_job(openpbs, second)


def start_daemon_once(openpbs, capabilities):
    return SandboxedDaemon(openpbs.sandbox, "--once", user="service", capabilities=capabilities)


def test_a_users_wakeups_are_rate_limited_and_the_servers_are_not(torque):
    daemon = SandboxedDaemon(torque.sandbox, "--log-level", "debug", config=HOURLY_POLL_CONFIG)
    daemon.wait_for_event("iteration_done")
    torque.sandbox.spawn_process(sys.executable, "-c", WAKEUP_FLOOD, user="user2")
    time.sleep(10)
    assert 10 < len(daemon.find_events("iteration_done")) <= 30
    latencies = []
    for _ in range(8):
        job = torque.submit_job()
        start_time = time.monotonic()
        daemon.wait_for_event("job_started", job=job)
        latencies.append(time.monotonic() - start_time)
        time.sleep(1.3)
    assert sorted(latencies)[len(latencies) // 2] < 0.3
