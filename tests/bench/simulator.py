"""Measures the simulator, and the planner on a small input: `python -m tests.bench.simulator [LOG...]`.

Without LOG it generates a synthetic log. All times are CPU time, which background load affects less.
"""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from schedd.config.settings import POLICIES, Config
from schedd.model.state import SchedulerState
from schedd.planner import create_plan
from schedd.simulate.cluster import SimulatedCluster
from schedd.simulate.engine import simulate_log
from schedd.simulate.log_files import read_log
from tests.support.builders import HOUR, NOW, make_job, make_node, make_running_job, make_snapshot
from tests.support.job_logs import format_swf, generate_workload

MIN_JOBS_PER_SECOND = 1000
MAX_PLAN_SECONDS = 0.0004


def time_small_plan(policy):
    """Return the seconds per plan for one nearly full node and 20 pending jobs: one is reserved, one backfilled."""
    busy = [make_running_job(number, "n1", 6, remaining_seconds=number * HOUR) for number in range(1, 11)]
    waiting = [
        make_job(100 + index, 8 + index, walltime=(index + 1) * 600, wait_seconds=3000 - index) for index in range(19)
    ]
    small_snapshot = make_snapshot(
        [make_node("n1", 64)], [*busy, *waiting, make_job(200, 2, walltime=1800, user="bob")]
    )
    config, state = Config().copy_with_policy(policy), SchedulerState()
    assert len(create_plan(small_snapshot, config, state, NOW).starts) == 1
    rounds = []
    for _ in range(15):
        start_time = time.process_time()
        for _ in range(200):
            create_plan(small_snapshot, config, state, NOW)
        rounds.append((time.process_time() - start_time) / 200)
    return statistics.median(rounds)


def measure_jobs_per_second(path, policy, cores_per_node):
    """Return the simulated jobs per CPU second for the log at `path`, including the time to read it."""
    start_time = time.process_time()
    log = read_log([path])
    machine = (
        SimulatedCluster.create_uniform(log.core_count, cores_per_node)
        if cores_per_node
        else SimulatedCluster.create_pool(log.core_count)
    )
    machine.skip_oversized_jobs(log)
    simulate_log(log, machine, Config().copy_with_policy(policy))
    return len(log.records) / (time.process_time() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--policy", action="append", choices=POLICIES)
    parser.add_argument("--cores-per-node", type=int)
    options, missed = parser.parse_args(), False
    with TemporaryDirectory() as directory:
        synthetic_log = Path(directory, "synthetic.swf")
        synthetic_log.write_text(format_swf(generate_workload(1, 10_000, cores=128), 128))
        for policy in options.policy or ("easy", "urgency"):
            seconds = time_small_plan(policy)
            missed |= seconds >= MAX_PLAN_SECONDS
            print(f"{policy:13} one node, 20 waiting jobs: {seconds * 1000:.2f} ms a plan", flush=True)
            for path in options.logs or [synthetic_log]:
                rate = measure_jobs_per_second(path, policy, options.cores_per_node)
                missed |= rate < MIN_JOBS_PER_SECOND
                print(f"{policy:13} {path.name}: {rate:,.0f} jobs a second", flush=True)
    raise SystemExit("A target was missed." if missed else 0)


if __name__ == "__main__":
    main()
