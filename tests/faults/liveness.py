"""Histories in which jobs and nodes keep failing, with a liveness invariant that holds throughout.

While a valid job is queued and a healthy node runs no valid job, some valid job must start within a poll.
"""

from random import Random

import trio

from tests.support.daemon_harness import open_harness

DURATION_SECONDS = 400
POLL_SECONDS = 30
DETECTION_SECONDS = 3
"""A refused start shows only in the status that is polled this long after it."""


async def check_liveness(seed, state_directory, trace):
    random = Random(seed)
    async with open_harness(random.choice(["torque-2.5", "torque-6.1", "openpbs"]), state_directory) as harness:
        server = harness.server
        nodes = [node.name for node in server.add_nodes(random.randint(4, 12))]
        faulty_nodes = set(random.sample(nodes, random.randint(0, 1)))
        for node in faulty_nodes:
            server.set_node(node, behaviour="refuse")
        valid_jobs = []

        def submit_jobs(count, user, refused):
            runtime = random.choice([20, 100, 1000])
            return server.submit_jobs(count, nodes="1:ppn=4", walltime=runtime, user=user, refused=refused)

        await harness.start_daemon(policy=random.choice(["easy", "urgency", "conservative", "fcfs"]))
        stalled_seconds = started_count = 0
        for _ in range(DURATION_SECONDS):
            if random.random() < 0.01:
                submit_jobs(random.choice([1, 2, 10, 40]), random.choice(["alice", "bob"]), refused=True)
            if random.random() < 0.03:
                valid_jobs += submit_jobs(random.randint(1, 3), "carol", refused=False)
            await trio.sleep(1)
            running_jobs = [job for job in valid_jobs if (job.state, job.substate) == ("R", 42)]
            used_nodes = faulty_nodes.union(*(job.placement for job in running_jobs))
            previous_count = started_count
            started_count = len(running_jobs) + sum(job.end_time is not None for job in valid_jobs)
            is_stalled = started_count == previous_count < len(valid_jobs) and len(used_nodes) < len(nodes)
            stalled_seconds = (stalled_seconds + 1) * is_stalled
            if stalled_seconds > POLL_SECONDS + 2 * DETECTION_SECONDS:
                trace += harness.log_events
                raise AssertionError(f"no valid job started for {stalled_seconds} s beside a healthy node")
        assert not [job.id for job in valid_jobs if harness.find_log_events("job_deferred", job=job.id)]
