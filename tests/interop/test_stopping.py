"""Preempting, holding and cancelling real jobs, on TORQUE and on OpenPBS."""

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.daemon import SandboxedDaemon
from tests.interop.sandbox import wait_until

HEARTBEAT_SCRIPT = 'while sleep 0.2; do echo >> "$HOME/heartbeats"; done'


@pytest.fixture(params=["torque", "openpbs"])
def cluster(request):
    cluster = request.getfixturevalue(request.param)
    cluster.run_qmgr(
        "create queue urgent queue_type = execution",
        *(f"set queue urgent {setting}" for setting in ("enabled = true", "started = true", "priority = 200")),
    )
    return cluster


def format_preemption_config(by):
    return f'[server]\npoll_interval = 2\n[preemption]\nby = "{by}"\nqueue_priority = 150\n'


def fill_cluster(cluster, *options):
    """Submit a job that uses the whole cluster, wait until its script runs, and return its id."""
    job = cluster.submit_job("-l", "nodes=3:ppn=4,walltime=600", *options, script=HEARTBEAT_SCRIPT)
    wait_until((cluster.sandbox.get_home("user1") / "heartbeats").exists, "the script to run")
    return job


def submit_urgent(cluster):
    return cluster.submit_job("-q", "urgent", "-l", "nodes=1:ppn=2,walltime=600", user="user2")


def count_heartbeats(cluster):
    return (cluster.sandbox.get_home("user1") / "heartbeats").stat().st_size


def assert_preempts(cluster, daemon, state):
    victim = fill_cluster(cluster)
    urgent = submit_urgent(cluster)
    cluster.wait_until_running(urgent, timeout=120)
    assert cluster.get_job(victim)["job_state"] == state
    heartbeat_count = count_heartbeats(cluster)
    cluster.wait_until_finished(cluster.submit_job("-q", "urgent", "-l", "walltime=10", script="sleep 1"))
    assert count_heartbeats(cluster) == heartbeat_count
    cluster.run_command("qdel", urgent)
    start_count = cluster.wait_until_running(victim, timeout=120)[cluster.START_COUNT_ATTRIBUTE]
    assert start_count == ("1" if state == "S" else "2")
    wait_until(lambda: count_heartbeats(cluster) > heartbeat_count, "the script to continue")
    assert [event["job"] for event in daemon.find_events("job_stopped")] == [victim]


@pytest.mark.parametrize(("by", "state"), [("requeue", "Q"), ("suspend", "S")])
def test_a_preempted_job_continues_after_the_preemptor_ends(cluster, by, state):
    daemon = SandboxedDaemon(cluster.sandbox, config=format_preemption_config(by))
    assert_preempts(cluster, daemon, state)
    assert not daemon.list_warnings_and_errors()


@pytest.mark.parametrize(("by", "state"), [("requeue", "Q"), ("suspend", "S")])
def test_a_privileged_port_is_enough_to_preempt(cluster, by, state):
    daemon = SandboxedDaemon(
        cluster.sandbox, config=format_preemption_config(by), user="service", capabilities=["net_bind_service"]
    )
    assert_preempts(cluster, daemon, state)


def test_a_manager_preempts_by_requeueing(cluster):
    cluster.run_qmgr(f"set server managers += {OPERATOR}@head")
    assert_preempts(
        cluster, SandboxedDaemon(cluster.sandbox, config=format_preemption_config("requeue"), user=OPERATOR), "Q"
    )


def test_a_job_that_is_not_rerunnable_is_not_requeued(cluster):
    daemon = SandboxedDaemon(cluster.sandbox, config=format_preemption_config("requeue"))
    victim = fill_cluster(cluster, "-r", "n")
    cluster.wait_for_comment(submit_urgent(cluster))
    assert cluster.get_job(victim)["job_state"] == "R"
    assert not daemon.list_warnings_and_errors() + daemon.find_events("job_stopped")


def test_a_job_that_an_admin_suspended_stays_suspended_until_resumed(cluster):
    daemon = SandboxedDaemon(cluster.sandbox, config=format_preemption_config("suspend"))
    job = fill_cluster(cluster)
    cluster.run_command("qsig", "-s", "suspend", job)
    cluster.wait_until_finished(cluster.submit_job("-l", "walltime=10", script="sleep 3"))
    assert cluster.get_job(job)["job_state"] == "S"
    cluster.run_command("qsig", "-s", "resume", job)
    cluster.wait_until_running(job)
    assert not daemon.list_warnings_and_errors()


def test_canceljob_deletes_pending_and_running_jobs(cluster):
    daemon = SandboxedDaemon(cluster.sandbox, config=format_preemption_config("requeue"))
    running, pending = fill_cluster(cluster), cluster.submit_job()
    cluster.wait_for_comment(pending)
    for job in (pending, running):
        daemon.get_command_output("canceljob", job)
        cluster.wait_until_finished(job)
    assert not daemon.list_warnings_and_errors()


def test_a_job_that_no_node_accepts_is_deferred_then_held_and_can_be_released(cluster):
    config = "[server]\npoll_interval = 1\n[deferral]\ncount = 1\nlongest = 1\n"
    daemon = SandboxedDaemon(cluster.sandbox, config=config)
    cluster.reject_user_jobs("user2")
    job = cluster.submit_job(user="user2")
    daemon.wait_for_event("job_held", job=job, timeout=300)
    assert cluster.wait_for_comment(job, "Held after")
    assert cluster.get_job(job)["Hold_Types"] == "o"
    cluster.wait_until_running(cluster.submit_job())
    daemon.get_command_output("releasehold", job)
    assert cluster.get_job(job)["Hold_Types"] == "n"
