"""Typical qsub requests get the requested resources from a real OpenPBS.

n1 and n3 have 4 cores and 8gb each. n2 has two vnodes of 2 cores and 4gb.
"""

import re
import time
from collections import Counter

import pytest

from tests.interop.daemon import SandboxedDaemon
from tests.interop.openpbs import count_cores_by_host, count_cores_by_vnode
from tests.interop.sandbox import wait_until

WHOLE_CLUSTER = "select=3:ncpus=4"


@pytest.fixture
def daemon(openpbs):
    daemon = SandboxedDaemon(openpbs.sandbox, config='policy = "easy"')
    daemon.wait_for_event("scheduler_registered")
    yield daemon
    assert not daemon.list_warnings_and_errors()


def run_to_completion(openpbs, *options):
    """Run a job with the qsub `options`, check that PBS_NODEFILE has one host per chunk, and return the job."""
    job_id = openpbs.submit_job(*options, script='cp "$PBS_NODEFILE" "$HOME/$PBS_JOBID.nodes"')
    job = openpbs.wait_until_finished(job_id)
    assert job["Exit_status"] == "0"
    nodefile_hosts = (openpbs.sandbox.get_home("user1") / f"{job_id}.nodes").read_text().split()
    assert Counter(nodefile_hosts) == Counter(re.findall(r"\((\w+)", job["exec_vnode"]))
    return job


def parse_timestamp(text):
    return time.mktime(time.strptime(text))


def get_exec_vnode(openpbs, *options):
    return run_to_completion(openpbs, *options)["exec_vnode"]


def test_each_kind_of_chunk_gets_its_own_amounts(openpbs, daemon):
    assert count_cores_by_host(get_exec_vnode(openpbs)).total() == 1
    chunks = get_exec_vnode(openpbs, "-l", "select=1:ncpus=1:host=n3+2:ncpus=2:mem=3gb").split("+")
    assert chunks[0] == "(n3:ncpus=1)"
    assert [chunk.partition(":")[2] for chunk in chunks[1:]] == ["ncpus=2:mem=3gb)"] * 2
    spanning = get_exec_vnode(openpbs, "-l", "select=1:ncpus=3:mem=6gb:host=n2")
    assert (count_cores_by_host(spanning), spanning.count("(")) == ({"n2": 3}, 1)
    assert count_cores_by_vnode(get_exec_vnode(openpbs, "-l", "select=1:ncpus=1:vnode=n2[1]")) == {"n2[1]": 1}
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", "nodes=3:ppn=1")) == {"n1": 1, "n2": 1, "n3": 1}
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", WHOLE_CLUSTER)) == {"n1": 4, "n2": 4, "n3": 4}


def test_each_place_arrangement_is_applied(openpbs, daemon):
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=10:ncpus=1,place=free")).total() == 10
    assert list(count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=4:ncpus=1,place=pack")).values()) == [4]
    assert (
        list(count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=3:ncpus=1,place=scatter")).values()) == [1] * 3
    )
    spread = count_cores_by_vnode(get_exec_vnode(openpbs, "-l", "select=4:ncpus=1,place=vscatter"))
    assert spread == {"n1": 1, "n2[0]": 1, "n2[1]": 1, "n3": 1}
    for impossible in ("select=4:ncpus=1,place=scatter", "select=5:ncpus=1,place=pack"):
        openpbs.wait_for_comment(openpbs.submit_job("-l", impossible), "never")


@pytest.mark.parametrize(("sharing", "expected_neighbour_start"), [("excl", True), ("exclhost", False)])
def test_an_exclusive_job_does_not_share_its_vnode_or_host(openpbs, daemon, sharing, expected_neighbour_start):
    owner = openpbs.submit_job("-l", f"select=1:ncpus=1:vnode=n2[0],place={sharing}")
    openpbs.wait_until_running(owner)
    same, neighbour = (openpbs.submit_job("-l", f"select=1:ncpus=1:vnode=n2[{index}]") for index in (0, 1))
    run_to_completion(openpbs, "-l", "select=1:ncpus=1:host=n1,walltime=10")
    assert openpbs.get_job(same)["job_state"] == "Q"
    assert openpbs.get_job(neighbour)["job_state"] == ("R" if expected_neighbour_start else "Q")
    openpbs.run_command("qdel", owner)
    openpbs.wait_until_running(same)
    openpbs.wait_until_running(neighbour)


def test_custom_resources_are_matched_grouped_and_counted(openpbs, daemon):
    openpbs.run_qmgr(
        "create resource rack type = string, flag = h",
        "create resource fast type = boolean, flag = h",
        "create resource ngpus type = long, flag = nh",
        "create resource scratch type = size, flag = nh",
        "create resource licences type = long, flag = q",
        "set server resources_available.licences = 3",
        "set node n1 resources_available.rack = a, resources_available.fast = true",
        "set node n3 resources_available.rack = a, resources_available.ngpus = 2",
        "set node n3 resources_available.scratch = 10gb",
        *(f"set node n2[{index}] resources_available.rack = b" for index in (0, 1)),
    )
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=1:ncpus=1:fast=true")) == {"n1": 1}
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=1:ncpus=1:rack=b")) == {"n2": 1}
    grouped = get_exec_vnode(openpbs, "-l", "select=2:ncpus=1,place=scatter:group=rack")
    assert count_cores_by_host(grouped) == {"n1": 1, "n3": 1}
    for request in ("select=1:ncpus=1:ngpus=2", "select=1:ncpus=1:scratch=6gb", "licences=2"):
        first, second = (openpbs.submit_job("-l", request) for _ in range(2))
        openpbs.wait_until_running(first)
        openpbs.wait_for_comment(second)
        openpbs.run_command("qdel", first)
        openpbs.wait_until_running(second)
        openpbs.run_command("qdel", second)


def test_an_array_runs_every_subjob_within_max_run_subjobs(openpbs, daemon):
    array = openpbs.submit_job("-J", "1-9:2%2", script="echo +1 >> running; sleep 2; echo -1 >> running")
    openpbs.wait_until_finished(array, timeout=120)
    subjobs = {name: job["Exit_status"] for name, job in openpbs.list_jobs().items() if name != array}
    assert subjobs == {array.replace("[]", f"[{index}]"): "0" for index in (1, 3, 5, 7, 9)}
    count_changes = [int(step) for step in (openpbs.sandbox.get_home("user1") / "running").read_text().split()]
    assert len(count_changes) == 10
    assert max(sum(count_changes[:end]) for end in range(10)) == 2


def test_a_requeued_subjob_runs_again(openpbs, daemon):
    subjob = openpbs.submit_job("-J", "0-1").replace("[]", "[1]")
    openpbs.wait_until_running(subjob)
    daemon.wait_for_event("iteration_done", running=2, started=0)
    openpbs.run_command("qrerun", subjob)
    openpbs.wait_for_job(subjob, lambda job: job.get("run_count") == "2", "to run again")
    openpbs.wait_until_running(subjob)


def test_holds_dependencies_and_stopped_queues_are_obeyed(openpbs, daemon):
    openpbs.run_qmgr("create queue closed queue_type = execution, enabled = true, started = false")
    parent = openpbs.submit_job("-h", script="true")
    child, in_stopped_queue = openpbs.submit_job("-W", f"depend=afterok:{parent}"), openpbs.submit_job("-q", "closed")
    run_to_completion(openpbs)
    assert [openpbs.get_job(job)["job_state"] for job in (parent, child, in_stopped_queue)] == ["H", "H", "Q"]
    openpbs.run_command("qrls", parent, user="user1")
    openpbs.wait_until_running(child)


def test_nodes_assigned_to_a_queue_run_only_its_jobs(openpbs, daemon):
    openpbs.run_qmgr(
        "create queue own queue_type = execution, enabled = true, started = true", "set node n3 queue = own"
    )
    assert count_cores_by_host(get_exec_vnode(openpbs, "-q", "own")) == {"n3": 1}
    assert count_cores_by_host(get_exec_vnode(openpbs, "-l", "select=2:ncpus=4")) == {"n1": 4, "n2": 4}
    openpbs.wait_for_comment(openpbs.submit_job("-l", WHOLE_CLUSTER), "never")


@pytest.mark.parametrize(
    "limit",
    ['server max_run = "[u:PBS_GENERIC=1]"', 'queue batch max_run_res.ncpus = "[u:user1=1]"'],
)
def test_a_run_limit_is_enforced_although_the_server_ignores_it(openpbs, daemon, limit):
    openpbs.run_qmgr(f"set {limit}")
    first, second = openpbs.submit_job(), openpbs.submit_job()
    openpbs.wait_until_running(first)
    openpbs.wait_until_running(openpbs.submit_job(user="user2"))
    openpbs.wait_for_comment(second, "limit")
    openpbs.run_command("qdel", first)
    openpbs.wait_until_running(second)


def test_a_reserved_job_has_a_comment_and_an_estimate_and_only_short_jobs_backfill(openpbs, daemon):
    running = openpbs.submit_job("-l", "select=2:ncpus=4,walltime=1:00:00")
    openpbs.wait_until_running(running)
    wide = openpbs.submit_job("-l", f"{WHOLE_CLUSTER},walltime=1:00:00")
    openpbs.wait_for_comment(wide)

    def get_estimate_hours():
        estimate, start_time = openpbs.get_job(wide).get("estimated.start_time"), openpbs.get_job(running)["stime"]
        return estimate and round((parse_timestamp(estimate) - parse_timestamp(start_time)) / 3600, 1)

    assert wait_until(get_estimate_hours, "an estimate") == 1
    long = openpbs.submit_job("-l", "walltime=2:00:00")
    run_to_completion(openpbs, "-l", "walltime=60")
    assert openpbs.get_job(long)["job_state"] == "Q"
    openpbs.run_command("qalter", "-l", "walltime=0:30:00", running)
    wait_until(lambda: get_estimate_hours() == 0.5, "a new estimate")
    openpbs.run_command("qdel", running)
    assert openpbs.wait_until_running(wide)["comment"].startswith("Job run at")
