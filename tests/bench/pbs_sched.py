"""Compares schedd with OpenPBS's pbs_sched on one real server: `python -m tests.bench.pbs_sched`."""

import os
import random
import sys
from statistics import median

import trio

from tests.bench.meter import ProcessUsage
from tests.bench.table import MarkdownTable, format_megabytes, format_milliseconds, format_ratio
from tests.bench.workload import generate_job
from tests.interop.daemon import SandboxedDaemon
from tests.interop.openpbs import OpenPbsCluster, OpenPbsHost
from tests.interop.sandbox import Sandbox

HOSTS = tuple(OpenPbsHost(f"n{number}", 16, "64gb", vnodes=100) for number in range(1, 6))
JOB_COUNT = 4000
ITERATION_COUNT = 9
EASY = '[scheduling]\norder = "submitted"\nreservation_depth = 1\n[server]\npoll_interval = 3600\n'


def generate_qsub_options(rng):
    job = generate_job(rng, hard=False)
    count, cores = job["nodes"].removesuffix(":fast").split(":ppn=")
    select = f"select={count}:ncpus={cores}:mem={2000 * int(cores)}mb"
    return ["-l", select, "-l", "place=vscatter", "-l", f"walltime={job['walltime']}"]


async def measure_steady_cpu(cluster, process, count_cycles, rng):
    """Return the median CPU seconds per cycle of `process`, its peak memory, and the number of running jobs.

    Jobs end while scheduling is off, so that they trigger a single cycle.
    """
    usage, server = ProcessUsage(process.pid), ProcessUsage(cluster.server.pid)

    async def measure_cycle():
        before, cycle_count = usage.get_cpu_seconds(), count_cycles()
        cluster.run_qmgr("set server scheduling = true")
        while count_cycles() == cycle_count:
            await trio.sleep(0.2)
        # The server's CPU time is rounded, because the server is never completely idle.
        await usage.wait_until_idle(lambda: round(server.get_cpu_seconds(), 1))
        cost = (usage.get_cpu_seconds() - before) / (count_cycles() - cycle_count)
        cluster.run_qmgr("set server scheduling = false")
        return cost

    await measure_cycle()
    assert not any("down" in node["state"] for node in cluster.list_nodes().values()), "the MOM has died"
    costs = []
    for _ in range(ITERATION_COUNT):
        running = cluster.run_command("qselect", "-s", "R").split()
        cluster.run_command("qdel", "-W", "force", *rng.sample(running, len(running) // 100))
        await trio.sleep(4)
        costs.append(await measure_cycle())
    return median(costs), usage.get_peak_memory(), len(running)


async def main():
    if reason := OpenPbsCluster.get_skip_reason():
        sys.exit(reason)
    prefix, rng = os.environ["OPENPBS_PREFIX"], random.Random(1)
    with Sandbox(shared_directories=[prefix]) as sandbox:
        cluster = OpenPbsCluster(sandbox, prefix, HOSTS)
        cluster.run_qmgr(
            "set server scheduling = false",
            "set server backfill_depth = 1",
            "set server job_history_enable = 0",
        )
        cluster.submit_jobs([generate_qsub_options(rng) for _ in range(JOB_COUNT)])

        stock = cluster.run_command("cat", cluster.home / "sched_priv/sched_config")
        strict = [line for line in stock.splitlines() if not line.startswith("strict_ordering")]
        pbs_sched = cluster.start_pbs_sched("\n".join([*strict, "strict_ordering: true ALL", ""]))

        def count_pbs_sched_cycles():
            return sandbox.run_shell(f"cat {cluster.home}/sched_logs/* || true").count("Leaving Scheduling Cycle")

        pbs_sched_result = await measure_steady_cpu(cluster, pbs_sched, count_pbs_sched_cycles, rng)
        pbs_sched.stop_process()

        daemon = SandboxedDaemon(sandbox, config=EASY)
        daemon.wait_for_event("iteration_done")
        schedd_result = await measure_steady_cpu(
            cluster, daemon.process, lambda: len(daemon.find_events("iteration_done")), rng
        )

    table = MarkdownTable("Measure", "schedd", "pbs_sched", "Ratio")
    table.print_row("jobs running", schedd_result[2], pbs_sched_result[2], None)
    table.print_row(
        "steady, CPU",
        format_milliseconds(schedd_result[0]),
        format_milliseconds(pbs_sched_result[0]),
        format_ratio(pbs_sched_result[0], schedd_result[0]),
    )
    table.print_row(
        "peak memory",
        format_megabytes(schedd_result[1]),
        format_megabytes(pbs_sched_result[1]),
        format_ratio(pbs_sched_result[1], schedd_result[1]),
    )


if __name__ == "__main__":
    trio.run(main)
