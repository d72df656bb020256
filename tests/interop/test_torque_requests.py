"""Typical qsub requests get the requested resources from a real TORQUE."""

import re
from collections import Counter

import pytest

from tests.interop.daemon import SandboxedDaemon
from tests.interop.sandbox import wait_until
from tests.interop.torque import count_slots_by_host

RECORD_NODEFILE = 'cp "$PBS_NODEFILE" "$PBS_JOBID.nodes"'
WHOLE_CLUSTER = "nodes=3:ppn=4"


@pytest.fixture
def daemon(torque):
    return SandboxedDaemon(torque.sandbox)


def run_to_completion(torque, *options):
    """Run a job with the qsub `options`, check PBS_NODEFILE, and return the job and its core slots by host."""
    job_id = torque.submit_job(*options, script=RECORD_NODEFILE)
    job = torque.wait_until_finished(job_id)
    assert job["exit_status"] == "0"
    slots = count_slots_by_host(job["exec_host"])
    assert Counter((torque.sandbox.get_home("user1") / f"{job_id}.nodes").read_text().split()) == slots
    return job, slots


def submit_blocking_job(torque, *options):
    """Submit a job that runs until `finish_blocking_job` is called for it."""
    return torque.submit_job(*options, script='until [ -e "$PBS_JOBID.finish" ]; do sleep 0.2; done')


def finish_blocking_job(torque, job_id):
    (torque.sandbox.get_home("user1") / f"{job_id}.finish").touch()
    torque.wait_until_finished(job_id)


def assert_not_started(torque, job_id, state):
    """Assert that `job_id` is still in `state` after a later job has run, which proves that it was considered."""
    run_to_completion(torque, "-l", "walltime=10")
    job = torque.get_job(job_id)
    assert job["job_state"] == state
    assert "start_time" not in job


def test_a_job_without_a_request_gets_one_core(torque, daemon):
    _, slots = run_to_completion(torque)
    assert slots.total() == 1
    assert daemon.wait_for_event("job_started")["job"] == next(iter(torque.list_jobs()))
    daemon.wait_for_event("iteration_done")
    assert not daemon.find_events("job_deferred")


def test_each_node_of_a_request_is_a_different_host(torque, daemon):
    _, slots = run_to_completion(torque, "-l", "nodes=3:ppn=2,walltime=60")
    assert slots == {"n1": 2, "n2": 2, "n3": 2}


def test_a_property_selects_the_nodes(torque, daemon):
    _, slots = run_to_completion(torque, "-l", "nodes=2:ppn=3:fast")
    assert slots == {"n1": 3, "n2": 3}


def test_each_part_gets_its_own_cores_and_the_first_runs_the_script(torque, daemon):
    job, slots = run_to_completion(torque, "-l", "nodes=n3:ppn=1+2:ppn=3:fast")
    assert slots == {"n3": 1, "n1": 3, "n2": 3}
    assert job["exec_host"].startswith("n3/")


def test_procs_spread_over_nodes(torque, daemon):
    _, slots = run_to_completion(torque, "-l", "procs=10")
    assert slots.total() == 10
    assert max(slots.values()) <= 4


def test_ncpus_stay_on_one_node(torque, daemon):
    _, slots = run_to_completion(torque, "-l", "ncpus=3")
    assert list(slots.values()) == [3]


def test_gpus_are_allocated_exclusively(torque, daemon):
    mode = ":shared" if torque.has_trqauthd else ""  # 2.5 knows modes only if built for NVIDIA.
    first = submit_blocking_job(torque, "-l", f"nodes=1:ppn=1:gpus=2{mode}")
    assert sorted(torque.wait_until_running(first)["exec_gpus"].split("+")) == ["n3-gpu/0", "n3-gpu/1"]
    second = torque.submit_job("-l", "nodes=1:ppn=1:gpus=1")
    assert_not_started(torque, second, "Q")
    finish_blocking_job(torque, first)
    assert torque.wait_until_running(second)["exec_gpus"] in ("n3-gpu/0", "n3-gpu/1")


def test_extensions_apply_in_both_syntaxes(torque, daemon):
    assert run_to_completion(torque, "-W", "x=HOSTLIST:n2")[1] == {"n2": 1}
    assert run_to_completion(torque, "-l", "hostlist=n3")[1] == {"n3": 1}
    torque.wait_until_running(torque.submit_job("-l", "nodes=n1,naccesspolicy=singlejob"))
    assert_not_started(torque, torque.submit_job("-l", "nodes=n1"), "Q")


def test_memory_is_counted_against_what_the_node_reports(torque, daemon):
    kilobytes = int(re.search(r"physmem=(\d+)", torque.list_nodes()["n1"]["status"])[1])
    first, second = (submit_blocking_job(torque, "-l", f"nodes=n1,mem={kilobytes * 2 // 3}kb") for _ in range(2))
    torque.wait_until_running(first)
    assert_not_started(torque, second, "Q")
    finish_blocking_job(torque, first)
    torque.wait_until_running(second)


def test_an_unsupported_resource_blocks_the_job_with_a_comment(torque, daemon):
    torque.wait_for_comment(torque.submit_job("-l", "select=2:ncpus=4"), "select is not supported")


def test_a_job_whose_files_are_staged_in_runs(torque, daemon):
    home = torque.sandbox.get_home("user1")
    (home / "input").write_text("data")
    job = torque.submit_job("-W", f"stagein={home}/copy@head:{home}/input", script="cp copy output")
    assert torque.wait_until_finished(job)["exit_status"] == "0"
    assert (home / "output").read_text() == "data"
    assert not daemon.list_warnings_and_errors()


def test_an_array_runs_every_subjob_within_its_slot_limit(torque, daemon):
    torque.submit_job("-t", "0-4%2", script="echo +1 >> running; sleep 1; echo -1 >> running")
    for index in range(5):
        assert torque.wait_until_finished(f"0[{index}].head")["exit_status"] == "0"
    count_changes = [int(step) for step in (torque.sandbox.get_home("user1") / "running").read_text().split()]
    assert len(count_changes) == 10
    assert max(sum(count_changes[:end]) for end in range(10)) <= 2
    assert not daemon.find_events("job_deferred")


def test_a_held_job_waits_for_its_release(torque, daemon):
    job = torque.submit_job("-h")
    assert_not_started(torque, job, "H")
    torque.run_command("qrls", job, user="user1")
    torque.wait_until_running(job)


def test_a_dependent_job_waits_for_its_parent(torque, daemon):
    parent = submit_blocking_job(torque)
    child = torque.submit_job("-W", f"depend=afterok:{parent}")
    torque.wait_until_running(parent)
    assert_not_started(torque, child, "H")
    finish_blocking_job(torque, parent)
    torque.wait_until_running(child)


def test_an_offline_node_gets_no_job(torque, daemon):
    torque.run_command("pbsnodes", "-o", "n1")
    job = torque.submit_job("-l", "nodes=1:fast")
    assert count_slots_by_host(torque.wait_until_running(job)["exec_host"]) == {"n2": 1}


def test_a_queues_run_limit_is_enforced_although_the_server_ignores_it(torque, daemon):
    torque.run_qmgr("set queue batch max_user_run = 1")
    first, second = submit_blocking_job(torque), torque.submit_job()
    torque.wait_until_running(first)
    torque.wait_until_running(torque.submit_job(user="user2"))
    assert torque.get_job(second)["job_state"] == "Q"
    finish_blocking_job(torque, first)
    torque.wait_until_running(second)


def test_a_pending_job_has_its_reason_in_its_comment(torque, daemon):
    torque.wait_until_running(torque.submit_job("-l", "nodes=n3:gpus=2,walltime=600"))
    job = torque.submit_job("-l", "nodes=1:gpus=1,walltime=600")
    assert torque.wait_for_comment(job)
    assert torque.get_job(job)["job_state"] == "Q"
    assert not daemon.find_events("job_deferred")


def test_a_short_job_is_backfilled_and_a_long_one_is_not(torque):
    SandboxedDaemon(torque.sandbox, config='policy = "easy"')
    running = submit_blocking_job(torque, "-l", "nodes=2:ppn=4,walltime=1:00:00")
    torque.wait_until_running(running)
    wide = submit_blocking_job(torque, "-l", f"{WHOLE_CLUSTER},walltime=1:00:00")
    torque.wait_for_comment(wide)
    long = torque.submit_job("-l", "nodes=1,walltime=2:00:00")
    assert_not_started(torque, long, "Q")
    finish_blocking_job(torque, running)
    torque.wait_until_running(wide)
    assert torque.get_job(long)["job_state"] == "Q"
    finish_blocking_job(torque, wide)
    torque.wait_until_running(long)


def test_a_burst_of_jobs_fills_the_cluster_exactly(torque, daemon):
    torque.submit_jobs([["-l", "nodes=1:ppn=2,walltime=600"]] * 10)

    def list_running_jobs():
        return [job for job in torque.list_jobs().values() if job["substate"] == "42"]

    wait_until(lambda: len(list_running_jobs()) >= 6, "six jobs to run")
    slots = sum((count_slots_by_host(job["exec_host"]) for job in list_running_jobs()), Counter())
    assert slots == {"n1": 4, "n2": 4, "n3": 4}
    assert not daemon.find_events("job_deferred")
