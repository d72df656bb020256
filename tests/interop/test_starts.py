"""Starts that real servers refuse or redirect: array slot limits, pinned jobs and broken nodes."""

from itertools import pairwise
from time import mktime, strptime

import pytest

from tests.interop.daemon import SandboxedDaemon
from tests.interop.openpbs import OpenPbsHost, count_cores_by_vnode
from tests.interop.sandbox import wait_until
from tests.interop.torque import HOMES, count_slots_by_host

FREQUENT_POLLS = "[server]\npoll_interval = 1\n"
PENALTY_EVENTS = ("job_deferred", "job_held", "node_avoided")


def get_subjob_ids(array_id, count):
    return [array_id.replace("[]", f"[{index}]") for index in range(count)]


def submit_array(torque, spec, count, script="sleep 2"):
    array_id = torque.submit_job("-t", spec, "-l", "nodes=1:ppn=2", script=script)
    subjob_ids = get_subjob_ids(array_id, count)
    torque.wait_for_job(subjob_ids[0], lambda job: job["job_state"] == "Q", "to be queued")
    return array_id, subjob_ids


def wait_until_all_succeed(torque, job_ids):
    assert [torque.wait_until_finished(job_id)["exit_status"] for job_id in job_ids] == ["0"] * len(job_ids)
    wait_until_nodes_are_idle(torque)


def wait_until_nodes_are_idle(torque):
    wait_until(lambda: not any("jobs" in node for node in torque.list_nodes().values()), "all cores to be free", 20)


def get_penalties(daemon):
    return [event for event in daemon.find_events() if event["event"] in PENALTY_EVENTS]


def remove_host_address(cluster, host):
    cluster.sandbox.run_shell(f"grep -vw {host} /etc/hosts > /tmp/hosts; cat /tmp/hosts > /etc/hosts")


def test_an_array_whose_limit_was_lowered_finishes_and_frees_its_cores(torque):
    array_id, subjob_ids = submit_array(torque, "0-5", 6)
    torque.run_command("qalter", "-t", "%1", array_id)
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    wait_until_all_succeed(torque, subjob_ids)
    start_times = sorted(mktime(strptime(job["start_time"])) for job in torque.list_jobs().values())
    assert all(later - earlier >= 2 for earlier, later in pairwise(start_times))
    assert not get_penalties(daemon)


def test_deleting_an_array_after_a_refused_start_frees_its_cores(torque):
    array_id, _ = submit_array(torque, "0-5", 6, script="sleep 600")
    torque.run_command("qalter", "-t", "%1", array_id)
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    daemon.wait_for_event("start_refused")
    torque.run_command("qdel", array_id)
    wait_until_nodes_are_idle(torque)


def test_a_slot_limit_is_enforced_without_server_holds_and_can_be_raised(torque):
    torque.run_qmgr("set server moab_array_compatible = false")
    array_id, subjob_ids = submit_array(torque, "0-4%2", 5, script="sleep 600")
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    torque.wait_for_comment(subjob_ids[-1], "array")
    assert [job["job_state"] for job in torque.list_jobs().values()].count("R") == 2
    if not torque.has_trqauthd:
        assert not daemon.find_events("start_refused")
    torque.run_command("sleep", "2")  # mtime has a resolution of one second.
    torque.run_command("qalter", "-t", "%5", array_id)
    for subjob_id in subjob_ids:
        torque.wait_until_running(subjob_id)
    assert not get_penalties(daemon)


@pytest.mark.parametrize("cause", ["dead_mom", "prologue", "qrerun"])
def test_an_array_finishes_after_a_failed_start_or_logs_the_repair_command(torque, cause):
    array_id, subjob_ids = submit_array(torque, "0-2%1", 3, script="sleep 5")
    torque.run_command("pbsnodes", "-o", "n2", "n3")
    if cause == "dead_mom":
        torque.kill_mom("n1")
    elif cause == "prologue":
        torque.set_prologue("n1", "exit 2")
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    if cause == "qrerun":
        torque.wait_until_running(subjob_ids[0])
        torque.run_command("sleep", "1")  # The MOM cannot signal the job until its script has started.
        torque.run_command("qrerun", subjob_ids[0])
    else:
        daemon.wait_for_event("node_avoided", node="n1")
    torque.run_command("pbsnodes", "-c", "n2")
    if not torque.has_trqauthd:
        torque.wait_for_comment(subjob_ids[0], "qalter -t %2")
        wait_until_nodes_are_idle(torque)
        torque.sandbox.run_shell(daemon.wait_for_event("array_slots_leaked", array=array_id)["remedy"])
    wait_until_all_succeed(torque, subjob_ids)
    assert not daemon.find_events("job_deferred")


def test_a_torque_job_with_staged_files_restarts_on_its_previous_hosts(torque):
    if torque.has_trqauthd:
        pytest.skip("this release does not keep a job on the hosts of its staged files")
    torque.sandbox.write_file("/tmp/input", "data")
    job_id = torque.submit_job("-l", "nodes=2:ppn=2", "-W", "stagein=/tmp/staged@head:/tmp/input")
    jobs_directory = HOMES / "n3/mom_priv/jobs"
    torque.run_command("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", jobs_directory)
    torque.run_command("qrun", "-H", "n3:ppn=2+n2:ppn=2", job_id)
    torque.wait_for_job(job_id, lambda job: job["job_state"] == "Q" and "start_count" in job, "to be requeued")
    torque.run_command("umount", jobs_directory)
    check_restart_on_previous_hosts(torque, job_id, {"n3": 2, "n2": 2})


def test_a_checkpointed_torque_job_restarts_on_its_previous_host(torque):
    scripts = {
        "checkpoint_run_exe": 'exec "$@"',
        "checkpoint_script": 'touch "$5/$6"; kill -9 "-$1"',
        "restart_script": "exec sleep 600",
    }
    for name, text in scripts.items():
        torque.sandbox.write_file(f"/tmp/{name}", f"#!/bin/sh\n{text}\n")
        torque.sandbox.run_shell(f"chmod 755 /tmp/{name}; echo '${name} /tmp/{name}' >> {HOMES}/n3/mom_priv/config")
    torque.kill_mom("n3")
    torque.start_mom("n3")
    job_id = torque.submit_job("-l", "nodes=1:ppn=2", "-c", "enabled")
    qrun = ("qrun", "-H", "n3:ppn=2", job_id)
    wait_until(lambda: torque.sandbox.run_command(*qrun, check=False).returncode == 0, "n3 to accept the job")
    torque.wait_for_job(job_id, lambda job: "session_id" in job, "to have a session")
    torque.run_command("qhold", job_id)
    torque.wait_for_job(job_id, lambda job: job["job_state"] == "H", "to be checkpointed")
    torque.run_command("qrls", job_id)
    check_restart_on_previous_hosts(torque, job_id, {"n3": 2})


def check_restart_on_previous_hosts(torque, job_id, expected_slots):
    blocking_id = torque.submit_job("-l", "nodes=1:ppn=4")
    torque.run_command("qrun", "-H", "n3:ppn=4", blocking_id)
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    torque.wait_for_comment(job_id)
    assert not daemon.find_events("job_started")
    torque.run_command("qdel", blocking_id)
    assert daemon.wait_for_event("job_started", job=job_id)["tasks"] == expected_slots
    assert count_slots_by_host(torque.wait_until_running(job_id)["exec_host"]) == expected_slots
    assert not get_penalties(daemon)


def test_a_checkpointed_openpbs_job_waits_for_its_previous_vnode(start_openpbs):
    openpbs = start_openpbs(hosts=(OpenPbsHost("n1"), OpenPbsHost("n2")))
    openpbs.sandbox.write_file("/tmp/checkpoint", '#!/bin/sh\ntouch "$2/image"; kill -9 "-$1"\n')
    openpbs.sandbox.write_file("/tmp/restart", "#!/bin/sh\nexec sleep 600\n")
    openpbs.sandbox.run_shell(f"""
        cd {HOMES}/n1/mom_priv
        install -m 755 /tmp/checkpoint /tmp/restart .
        echo '$action checkpoint_abort 30 !checkpoint %sid %path' >> config
        echo '$action restart 30 !restart' >> config
        echo '$restart_transmogrify true' >> config
        kill -HUP $(cat mom.lock)
    """)
    job_id, blocking_id = (openpbs.submit_job("-l", "select=1:ncpus=4") for _ in range(2))
    openpbs.run_command("qrun", "-H", "(n1:ncpus=4)", job_id)
    openpbs.wait_until_running(job_id)
    openpbs.run_command("qhold", job_id)
    openpbs.wait_for_job(job_id, lambda job: job["job_state"] == "H", "to be checkpointed")
    openpbs.run_command("qrun", "-H", "(n1:ncpus=4)", blocking_id)
    openpbs.run_command("qrls", job_id)
    daemon = SandboxedDaemon(openpbs.sandbox, config=FREQUENT_POLLS)
    daemon.wait_for_event("iteration_done")
    assert not daemon.find_events("job_started")
    openpbs.run_command("qdel", blocking_id)
    assert daemon.wait_for_event("job_started", job=job_id)["tasks"] == {"n1": 4}
    job = openpbs.wait_for_job(job_id, lambda job: job["job_state"] == "R", "to restart")
    assert count_cores_by_vnode(job["exec_vnode"]) == {"n1": 4}
    assert openpbs.list_nodes()["n1"]["resources_assigned.ncpus"] == "4"


def check_unresolvable_node_is_avoided(cluster, *qsub_options):
    cluster.run_command("pbsnodes", "-o", "n3")
    remove_host_address(cluster, "n1")
    job_ids = [cluster.submit_job(*qsub_options, user=user) for user in ("user1", "user2")]
    daemon = SandboxedDaemon(cluster.sandbox, config=FREQUENT_POLLS)
    wait_until(lambda: daemon.find_events("job_started"), "the first start")
    cluster.run_command("pbsnodes", "-c" if cluster.FINISHED_STATES == "C" else "-r", "n3")
    for job_id in job_ids:
        cluster.wait_until_running(job_id)
    assert not daemon.find_events("requests_failing")
    assert not daemon.find_events("job_deferred")
    return daemon


def test_an_unresolvable_torque_node_is_not_reported_as_missing_rights(torque):
    daemon = check_unresolvable_node_is_avoided(torque, "-l", "nodes=1:ppn=4")
    # Later releases cache the address, and the start succeeds.
    assert torque.has_trqauthd or daemon.find_events("node_avoided")[0]["node"] == "n1"


def test_an_unresolvable_openpbs_node_is_not_reported_as_missing_rights(start_openpbs):
    openpbs = start_openpbs(hosts=(OpenPbsHost("n1"), OpenPbsHost("n2"), OpenPbsHost("n3")))
    daemon = check_unresolvable_node_is_avoided(openpbs, "-l", "select=1:ncpus=4")
    assert daemon.find_events("node_avoided")[0]["node"] == "n1"


def check_aborting_node_is_avoided(cluster, exit_status_key, *qsub_options):
    cluster.sandbox.write_file(HOMES / "n1/mom_priv/prologue", "#!/bin/sh\nexit 1\n")
    cluster.run_command("chmod", "500", HOMES / "n1/mom_priv/prologue")
    job_ids = [cluster.submit_job(*qsub_options, script="sleep 1; exit 3") for _ in range(5)]
    daemon = SandboxedDaemon(cluster.sandbox, config=FREQUENT_POLLS)
    exit_statuses = [cluster.wait_until_finished(job_id)[exit_status_key] for job_id in job_ids]
    assert sorted(exit_statuses) == ["-2", "3", "3", "3", "3"]
    assert [event["node"] for event in daemon.find_events("node_avoided")] == ["n1"]


def test_a_torque_node_whose_prologue_aborts_jobs_is_avoided(torque):
    check_aborting_node_is_avoided(torque, "exit_status", "-l", "nodes=1:ppn=4")


def test_an_openpbs_node_whose_prologue_aborts_jobs_is_avoided(start_openpbs):
    openpbs = start_openpbs(hosts=(OpenPbsHost("n1"), OpenPbsHost("n2")))
    check_aborting_node_is_avoided(openpbs, "Exit_status", "-l", "select=1:ncpus=4")


def test_a_torque_job_that_aborts_its_own_launch_causes_no_node_backoff(torque):
    torque.sandbox.run_shell("""
        mkdir /tmp/removed
        printf '#!/bin/sh\\nexit 1\\n' > /tmp/prologue
        chown user1 /tmp/prologue
        chmod 500 /tmp/prologue
    """)
    job_ids = [torque.submit_job("-d", "/tmp/removed"), torque.submit_job("-l", "prologue=/tmp/prologue")]
    torque.run_command("rmdir", "/tmp/removed")
    daemon = SandboxedDaemon(torque.sandbox, config=FREQUENT_POLLS)
    assert [torque.wait_until_finished(job_id)["exit_status"] for job_id in job_ids] == ["-2", "-2"]
    torque.wait_until_finished(torque.submit_job(script="sleep 2"))
    assert not get_penalties(daemon)
