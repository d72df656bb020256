"""The daemon on a real OpenPBS: authorization, registration, commands and failures."""

import shutil

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.daemon import HOURLY_POLL_CONFIG, SandboxedDaemon
from tests.interop.openpbs import OpenPbsHost, count_cores_by_host

WHOLE_CLUSTER = ("-l", "select=3:ncpus=4,walltime=600")
FREQUENT_POLL_CONFIG = "[server]\npoll_interval = 1\n"


def assert_jobs_are_scheduled(openpbs):
    first, second = (openpbs.submit_job(*WHOLE_CLUSTER) for _ in range(2))
    openpbs.wait_until_running(first)
    openpbs.wait_for_comment(second)
    openpbs.run_command("qdel", first)
    openpbs.wait_until_running(second)


def test_root_registers_and_is_notified_of_submitted_and_finished_jobs(openpbs):
    daemon = SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG)
    daemon.wait_for_event("server_connected", dialect="openpbs", authorised_by="privileged port")
    daemon.wait_for_event("scheduler_registered")
    assert_jobs_are_scheduled(openpbs)
    assert daemon.process.stop_process() == 0
    assert not daemon.list_warnings_and_errors()


def test_the_service_user_of_pbs_conf_registers_from_a_privileged_port(start_openpbs):
    openpbs = start_openpbs(settings={"PBS_DAEMON_SERVICE_USER": "service"})
    daemon = SandboxedDaemon(
        openpbs.sandbox, config=HOURLY_POLL_CONFIG, user="service", capabilities=["net_bind_service"]
    )
    daemon.wait_for_event("scheduler_registered")
    assert_jobs_are_scheduled(openpbs)


@pytest.mark.parametrize(("capabilities", "auth_method"), [(["net_bind_service"], "privileged port"), ([], "pbs_iff")])
def test_a_manager_schedules_without_registering_and_logs_the_limitations(openpbs, capabilities, auth_method):
    if not capabilities:
        openpbs.run_qmgr("set server managers += service@head")
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLL_CONFIG, user="service", capabilities=capabilities)
    daemon.wait_for_event("server_connected", authorised_by=auth_method)
    assert_jobs_are_scheduled(openpbs)
    (warning,) = daemon.list_warnings_and_errors()
    assert warning["event"] == "scheduler_not_registered"
    assert "PBS_DAEMON_SERVICE_USER" in warning["cause"]
    assert "qrun" in warning["consequence"]


@pytest.mark.parametrize("user", ["root", "service"])
def test_munge_authenticates_where_reserved_ports_are_not_accepted(start_openpbs, user):
    if not shutil.which("munged"):
        pytest.skip("munge is not installed")
    openpbs = start_openpbs(munge=True)
    openpbs.run_qmgr("set server managers += service@head")
    openpbs.require_munge()
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLL_CONFIG, user=user)
    daemon.wait_for_event("server_connected", authorised_by="munge")
    daemon.wait_for_event("scheduler_registered" if user == "root" else "scheduler_not_registered")
    assert_jobs_are_scheduled(openpbs)


@pytest.mark.parametrize("user", ["user2", OPERATOR])
def test_missing_manager_rights_are_reported_and_no_job_is_deferred(openpbs, user):
    job = openpbs.submit_job()
    daemon = SandboxedDaemon(openpbs.sandbox, user=user)
    assert f"managers += {user}@" in daemon.wait_for_event("poll_failed")["problem"]
    openpbs.run_qmgr(f"set server managers += {user}@head")
    openpbs.wait_until_running(job)
    assert not daemon.find_events("job_deferred") + daemon.find_events("job_set_aside")


def test_the_daemon_is_inactive_until_pbs_sched_exits(openpbs):
    pbs_sched = openpbs.start_pbs_sched()
    openpbs.wait_until_finished(openpbs.submit_job(script="true"))
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLL_CONFIG)
    assert "Stop pbs_sched" in daemon.wait_for_event("poll_failed")["problem"]
    assert not daemon.find_events("iteration_done")
    pbs_sched.stop_process()
    daemon.wait_for_event("scheduler_registered")
    assert_jobs_are_scheduled(openpbs)


def test_qrun_overrides_a_limit_or_reports_the_pending_reason(openpbs):
    openpbs.run_qmgr('set server max_run = "[u:PBS_GENERIC=1]"')
    daemon = SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG)
    openpbs.wait_until_running(openpbs.submit_job())
    limited, array = openpbs.submit_job(), openpbs.submit_job("-J", "1-5")
    wide = openpbs.submit_job(*WHOLE_CLUSTER, user="user2")
    openpbs.wait_for_comment(wide)
    for job in (limited, array.replace("[]", "[4]")):
        openpbs.run_command("qrun", job, user=OPERATOR)
        openpbs.wait_until_running(job)
    refused = openpbs.sandbox.run_command("qrun", wide, user=OPERATOR, check=False)
    assert refused.returncode
    assert "cores" in refused.stderr or "reserved" in refused.stderr
    assert len(daemon.find_events("job_started")) == 3


def test_with_scheduling_off_only_qrun_starts_a_job(openpbs):
    openpbs.run_qmgr("set server scheduling = false")
    idle, forced = openpbs.submit_job(), openpbs.submit_job()
    SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG).wait_for_event("sending_stopped")
    openpbs.run_command("qrun", forced)
    openpbs.wait_until_running(forced)
    assert openpbs.get_job(idle)["job_state"] == "Q"
    openpbs.run_qmgr("set server scheduling = true")
    openpbs.wait_until_running(idle)


def test_a_multi_part_job_listing_is_read_completely(start_openpbs):
    openpbs = start_openpbs(hosts=[OpenPbsHost("n1", cores=600)], simulate_jobs=True)
    openpbs.submit_job("-J", "1-520", "-l", "walltime=3600")
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLL_CONFIG)
    daemon.wait_for_event("iteration_done", running=520, started=0)
    openpbs.wait_for_comment(openpbs.submit_job("-l", "ncpus=81"))
    assert len(daemon.find_events("job_started")) == 520
    assert not daemon.list_warnings_and_errors()


def test_once_starts_what_fits_and_exits(openpbs):
    first, second = (openpbs.submit_job(*WHOLE_CLUSTER) for _ in range(2))
    assert SandboxedDaemon(openpbs.sandbox, "--once", "--server", "head").process.wait_for_exit() == 0
    openpbs.wait_until_running(first)
    assert openpbs.get_job(second)["job_state"] == "Q"


def test_the_daemon_registers_again_after_a_server_restart(openpbs):
    daemon = SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG)
    before = openpbs.submit_job("-l", "select=2:ncpus=4,walltime=600")
    busy = count_cores_by_host(openpbs.wait_until_running(before)["exec_vnode"])
    openpbs.stop_server()
    openpbs.start_server()
    openpbs.wait_for_nodes(2)
    after = openpbs.submit_job("-l", "ncpus=4,walltime=600")
    assert not busy & count_cores_by_host(openpbs.wait_until_running(after, timeout=120)["exec_vnode"])
    assert openpbs.get_job(before)["run_count"] == "1"
    assert len(daemon.find_events("scheduler_registered")) == 2
    assert not daemon.find_events("job_deferred")


def test_a_job_starts_elsewhere_after_a_node_rejects_it(openpbs):
    hook = "import pbs\nif pbs.get_local_nodename() == 'n1':\n    pbs.event().reject('not here')\n"
    openpbs.add_hook("execjob_begin", hook)
    openpbs.run_command("pbsnodes", "-o", "n2", "n3")
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLL_CONFIG)
    job = openpbs.submit_job()
    daemon.wait_for_event("node_avoided", node="n1")
    openpbs.run_command("pbsnodes", "-r", "n3")
    assert count_cores_by_host(openpbs.wait_until_running(job)["exec_vnode"]) == {"n3": 1}


def test_comments_are_written_despite_a_modifyjob_hook_that_rejects(openpbs):
    openpbs.add_hook("modifyjob", "import pbs\npbs.event().reject('no qalter here')\n")
    daemon = SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG)
    assert_jobs_are_scheduled(openpbs)
    assert openpbs.sandbox.run_command("qalter", "-N", "other", openpbs.submit_job("-h"), check=False).returncode
    assert not daemon.list_warnings_and_errors()


def test_a_job_that_a_hook_rejects_is_deferred_and_blocks_no_other_job(openpbs):
    hook = "import pbs\nif pbs.event().job.id == '0.head':\n    pbs.event().reject('no budget')\n"
    openpbs.add_hook("runjob", hook)
    rejected, accepted = (openpbs.submit_job(*WHOLE_CLUSTER) for _ in range(2))
    daemon = SandboxedDaemon(openpbs.sandbox, config=HOURLY_POLL_CONFIG)
    openpbs.wait_until_running(accepted)
    daemon.wait_for_event("job_deferred", job=rejected)
    openpbs.wait_for_comment(rejected, "no budget")
