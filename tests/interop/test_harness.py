"""Tests of the sandbox and the clusters without schedd, which separate harness faults from schedd's."""

import shutil
from pathlib import Path

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.sandbox import Sandbox, get_sandbox_skip_reason
from tests.interop.torque import count_slots_by_host


@pytest.mark.parametrize("exec_host", ["n1/3+n1/2+n1/0+n2/0", "n1/0,2-3+n2/0"])
def test_slots_are_counted_in_both_notations(exec_host):
    assert count_slots_by_host(exec_host) == {"n1": 3, "n2": 1}


def test_qrun_runs_a_torque_job_as_its_owner(torque):
    job = torque.submit_job("-l", "nodes=2:ppn=2", script="echo $(whoami) $(hostname) > result")
    torque.run_command("qrun", "-H", "n3:ppn=2+n1:ppn=2", job, user=OPERATOR)
    assert count_slots_by_host(torque.wait_until_finished(job)["exec_host"]) == {"n3": 2, "n1": 2}
    assert (torque.sandbox.get_home("user1") / "result").read_text() == "user1 n3\n"


def test_torque_keeps_its_jobs_across_a_restart(torque):
    job = torque.submit_job()
    torque.stop_server()
    torque.start_server()
    assert torque.get_job(job)["job_state"] == "Q"


def test_torque_runs_a_job_under_its_own_scheduler(torque):
    torque.start_pbs_sched("by_queue: True all\n")
    assert torque.wait_until_finished(torque.submit_job("-l", "nodes=1", script="exit 3"))["exit_status"] == "3"


def test_maui_schedules_for_torque(start_maui, torque):
    if torque.has_trqauthd:
        pytest.skip("Maui is tested with TORQUE 2.5")
    maui = start_maui("SERVERHOST elsewhere\nRMPOLLINTERVAL 00:00:02\n", server_host="head")
    job = torque.submit_job("-l", "nodes=2:ppn=4:fast,walltime=600")
    assert count_slots_by_host(torque.wait_until_running(job)["exec_host"]) == {"n1": 4, "n2": 4}
    assert "8 of   12 Processors Active" in maui.get_command_output("showq")


def test_openpbs_spreads_a_chunk_over_vnodes_under_its_own_scheduler(openpbs):
    openpbs.start_pbs_sched()
    job = openpbs.wait_until_finished(openpbs.submit_job("-l", "select=1:ncpus=3:host=n2", script="exit 3"))
    assert (job["exec_vnode"], job["Exit_status"]) == ("(n2[0]:ncpus=2+n2[1]:ncpus=1)", "3")


def test_openpbs_takes_munge_credentials_and_survives_a_restart(start_openpbs):
    if not shutil.which("munged"):
        pytest.skip("munge is not installed")
    openpbs = start_openpbs(munge=True)
    job = openpbs.run_command("qsub", "--", "/bin/true", user="user1", environment={"PBS_AUTH_METHOD": "munge"})
    openpbs.stop_server()
    openpbs.start_server()
    assert openpbs.get_job(job.strip())["Job_Owner"] == "user1@head"


def test_a_closed_sandbox_leaves_no_process_or_file():
    if reason := get_sandbox_skip_reason():
        pytest.skip(reason)
    hosts = Path("/etc/hosts").read_text()
    with Sandbox() as sandbox:
        sandbox.add_host("n1")
        process = sandbox.spawn_process("sleep", "600", host="n1", user="user1")
        assert Path(f"/proc/{process.pid}").exists()
    assert not Path(f"/proc/{process.pid}").exists()
    assert not sandbox.directory.exists()
    assert Path("/etc/hosts").read_text() == hosts


def test_a_socket_created_for_the_test_process_listens_in_the_sandbox(sandbox):
    with sandbox.create_tcp_socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        assert sandbox.is_listening(listener.getsockname()[1])
