"""Jobs that fail on every node must not stop the cluster, and faulty nodes must still be excluded."""

import pytest

from protocol import requests

POLL_SECONDS = 30
WHOLE_NODE = {"nodes": "1:ppn=4", "walltime": 3600}
all_policies = pytest.mark.parametrize("policy", ["easy", "urgency", "fcfs"])


def is_running(job):
    return (job.state, job.substate) == ("R", 42)


def track_max_excluded_count(harness):
    counts = [0]

    def count_excluded_nodes(result, report):
        backoffs = result.state.node_backoffs.values()
        counts[0] = max(counts[0], sum(backoff.end_time > result.plan.now for backoff in backoffs))

    harness.observers.append(count_excluded_nodes)
    return counts


@all_policies
async def test_failing_jobs_of_two_users_are_held_and_leave_every_node_open(both_families_harness, policy):
    harness = both_families_harness
    harness.server.add_nodes(8)
    failing = [harness.server.submit(**WHOLE_NODE, user=user, refused=True) for user in ("alice", "bob")]
    await harness.start_daemon(policy=policy, deferral={"count": 3})
    await harness.advance_time(100)
    valid = harness.server.submit(nodes="8:ppn=4", walltime=60, user="carol")
    await harness.advance_time(POLL_SECONDS)
    assert is_running(valid)
    await harness.advance_time(1000)
    assert [job.holds for job in failing] == ["o", "o"]


@all_policies
@pytest.mark.parametrize(("node_count", "job_count", "user_count"), [(8, 100, 1), (8, 100, 2), (100, 40, 40)])
async def test_a_valid_job_behind_many_failing_jobs_starts_within_a_poll(
    both_families_harness, policy, node_count, job_count, user_count
):
    harness = both_families_harness
    harness.server.add_nodes(node_count)
    for index in range(job_count):
        harness.server.submit(**WHOLE_NODE, user=f"user{index % user_count}", refused=True)
    valid = harness.server.submit(**WHOLE_NODE, user="carol")
    max_excluded_count = track_max_excluded_count(harness)
    await harness.start_daemon(policy=policy)
    await harness.advance_time(POLL_SECONDS)
    assert is_running(valid)
    later = harness.server.submit(**WHOLE_NODE, user="dave")
    await harness.advance_time(POLL_SECONDS)
    assert is_running(later)
    assert 0 < max_excluded_count[0] <= node_count // 4


async def test_more_than_a_quarter_of_the_nodes_are_excluded_if_their_faults_are_confirmed(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(8)
    faulty_nodes = {"n1", "n2", "n3", "n4"}
    for node in faulty_nodes:
        harness.server.set_node(node, behaviour="refuse")
    jobs = harness.server.submit_jobs(40, **WHOLE_NODE, runtime=100)
    await harness.start_daemon(policy="easy", deferral={"count": 0})
    await harness.advance_time(600)
    backoffs = harness.daemon.state.node_backoffs
    assert {node for node in backoffs if backoffs[node].confirmed} == faulty_nodes
    assert not harness.find_log_events("job_held")
    await harness.advance_time(600)
    assert {job.exit_status for job in jobs} == {0}


async def test_a_job_whose_only_idle_node_is_faulty_starts_on_the_next_free_node(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(4)
    harness.server.set_node("n4", behaviour="refuse")
    harness.server.submit(nodes="n1:ppn=4+n2:ppn=4+n3:ppn=4", walltime=900)
    job = harness.server.submit(**WHOLE_NODE)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(905)
    assert is_running(job)
    assert not harness.find_log_events("job_deferred")


async def test_a_node_is_excluded_after_it_aborts_one_job(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(2)
    harness.server.set_server(
        **{"job_history_enable": True} if harness.server.dialect.framed else {"keep_completed": 300}
    )
    harness.server.set_node("n1", behaviour="abort")
    jobs = harness.server.submit_jobs(6, **WHOLE_NODE, runtime=60)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(400)
    assert sorted(job.exit_status for job in jobs) == [-2, 0, 0, 0, 0, 0]
    [event] = harness.find_log_events("node_avoided")
    assert event["node"] == "n1"
    assert "exit status -2" in event["why"]

    harness.server.set_node("n1", state="offline", behaviour="ok")
    await harness.run_iteration()
    harness.server.set_node("n1", state="free")
    wide = harness.server.submit(nodes="2:ppn=4", walltime=60)
    await harness.advance_time(1)
    assert is_running(wide)


async def test_a_failing_job_script_excludes_no_node(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(2)
    harness.server.set_server(
        **{"job_history_enable": True} if harness.server.dialect.framed else {"keep_completed": 300}
    )
    jobs = harness.server.submit_jobs(6, **WHOLE_NODE, runtime=0, exit_status=1)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(10)
    assert {job.exit_status for job in jobs} == {1}
    assert not harness.daemon.state.node_backoffs


async def test_after_a_crash_only_the_starts_in_flight_remain_unconfirmed(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(100)
    jobs = harness.server.submit_jobs(100, **WHOLE_NODE)
    harness.server.inject_fault("delay", "run", seconds=1, duration=5)
    await harness.start_daemon(policy="easy", server={"connections": 4})
    await harness.advance_time(2.5)
    await harness.kill_daemon()
    await harness.advance_time(3)
    assert 0 < sum(map(is_running, jobs)) < 20
    await harness.start_daemon()
    await harness.advance_time(5)
    assert sum(map(is_running, jobs)) >= 96
    assert {len(harness.find_requests(job, requests.RunJob)) for job in jobs} == {1}


async def test_a_start_that_was_in_flight_at_a_crash_is_not_sent_again_before_the_timeout(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(2)
    in_flight, unsent = harness.server.submit_jobs(2, **WHOLE_NODE)
    harness.server.inject_fault("silence", "run", times=1, carried_out=False)
    await harness.start_daemon(policy="easy", server={"connections": 1})
    await harness.kill_daemon()
    await harness.start_daemon()
    await harness.advance_time(50)
    assert (in_flight.state, unsent.state) == ("Q", "R")
    await harness.advance_time(50)
    assert in_flight.state == "R"


async def test_starts_are_not_sent_from_an_expired_snapshot(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(2)
    await harness.start_daemon(policy="easy")
    async with harness.daemon._state_manager.planning_lock:  # Suspends the iteration between its poll and its plan.
        held, other = harness.server.submit_jobs(2, **WHOLE_NODE)
        await harness.advance_time(15)
        harness.server.qhold(held)
    await harness.advance_time(1)
    assert (held.state, other.state) == ("H", "R")
    assert not harness.find_requests(held, requests.RunJob)


async def test_a_server_whose_polls_are_always_slow_still_gets_starts(both_families_harness):
    harness = both_families_harness
    harness.server.add_nodes(1)
    job = harness.server.submit(**WHOLE_NODE)
    harness.server.inject_fault("delay", "status_node", seconds=25)
    await harness.start_daemon(policy="easy")
    await harness.advance_time(55)
    assert job.state == "R"
