"""schedd on workloads that stress one feature each: `python -m tests.bench.wide [CASE...]`."""

import argparse
import sys
from dataclasses import replace

import trio

from schedd.daemon.state_store import open_state_store
from schedd.model.reservations import Reservation
from schedd.model.state import Deferral, FairshareCharge, JobOverride, SchedulerState
from tests.bench.meter import ProcessUsage
from tests.bench.session import get_median, open_session, start_schedd
from tests.bench.table import MarkdownTable, format_megabytes, format_milliseconds
from tests.bench.workload import CORES, USERS, BenchmarkWorkload, end_one_percent
from tests.interop.daemon import SandboxedDaemon
from tests.interop.sandbox import Sandbox, get_sandbox_skip_reason

LARGE = BenchmarkWorkload(2000, 20_000, hard=True, seed=2)
EARLIER = -9000

RESERVATIONS = "".join(
    f"SRCFG[r{number}] HOSTLIST=^n{4 * number + 1}$,^n{4 * number + 2}$ USERLIST={USERS[number % len(USERS)]}"
    f" PERIOD=DAY DAYS=ALL STARTTIME={number % 20}:00:00 ENDTIME={number % 20 + 3}:00:00\n"
    for number in range(500)
)
PREEMPTION = """
PREEMPTPOLICY REQUEUE
QOSWEIGHT 1
CREDWEIGHT 1
QOSCFG[urgent] PRIORITY=100000 QFLAGS=PREEMPTOR
QOSCFG[usual] QFLAGS=PREEMPTEE
SYSCFG[base] QLIST=urgent:usual QDEF=usual
"""


def submit_array(mock, rng):
    mock.submit(array="0-99999", nodes="1:ppn=1", walltime=3600, at=EARLIER)


def submit_widest(mock, rng):
    mock.submit_jobs(2, nodes=f"4000:ppn={CORES}", walltime=3600, at=EARLIER)


def end_two_thousand(mock, rng):
    running = mock.list_jobs("R")
    for job in rng.sample(running, min(2000, len(running))):
        mock.finish_job(job)


def submit_urgent(mock, rng):
    end_one_percent(mock, rng)
    mock.submit_jobs(10, user="urgent", nodes=f"4:ppn={CORES}", walltime=3600, resources={"qos": "urgent"})


CASES = {
    "defaults": ("No configuration: `urgency`", replace(LARGE, configured=False)),
    "openpbs": ("The OpenPBS dialect", replace(LARGE, dialect="openpbs")),
    "array": ("An array of 100,000 subjobs", BenchmarkWorkload(2000, 100, prepare=submit_array)),
    "openpbs-array": ("The same on OpenPBS", BenchmarkWorkload(2000, 100, dialect="openpbs", prepare=submit_array)),
    "widest": ("4,000-node jobs, on 5,000 nodes", BenchmarkWorkload(5000, 20_000, prepare=submit_widest)),
    "endings": ("2,000 jobs end at once", replace(LARGE, step=end_two_thousand)),
    "conservative": ("Conservative backfill", replace(LARGE, extra_policy="RESERVATIONDEPTH 1000000\n")),
    "reservations": ("500 standing reservations", replace(LARGE, extra_policy=RESERVATIONS)),
    "preemption": ("Ten preemptors an iteration", replace(LARGE, extra_policy=PREEMPTION, step=submit_urgent)),
}


def build_large_state():
    """Return a state with 60 windows of 10,000 users, 500 reservations, and 20,000 overridden and deferred jobs."""
    window = {f"user:u{number}": FairshareCharge(1e6, 1e6) for number in range(10_000)}
    nodes = tuple((f"n{number}", ()) for number in range(50))
    return SchedulerState(
        usage=dict.fromkeys(range(0, 60 * 86400, 86400), window),
        reservations={f"r{index}": Reservation(f"r{index}", ((0, 1 << 36),), nodes) for index in range(500)},
        job_overrides={f"{number}.head": JobOverride(priority_offset=5) for number in range(20_000)},
        deferrals={f"{number}.head": Deferral(1 << 36, "refused") for number in range(20_000)},
    )


def measure_startup(state):
    """Return the table cells for the CPU time and peak memory of a daemon that starts with `state`."""
    with Sandbox() as sandbox:
        with open_state_store(sandbox.get_home("root") / "state") as store:
            store.save_state(state, "head")
        daemon = SandboxedDaemon(sandbox)
        daemon.wait_for_event("daemon_started")
        usage = ProcessUsage(daemon.process.pid)
        return format_milliseconds(usage.get_cpu_seconds()), None, None, format_megabytes(usage.get_peak_memory())


async def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(CASES)}, start-up")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    cases = parser.parse_args().cases or [*CASES, "start-up"]
    if reason := get_sandbox_skip_reason():
        sys.exit(reason)
    table = MarkdownTable("Case", "First iteration, CPU", "Starts", "Later iterations, CPU", "Peak memory")
    for case in cases:
        if case == "start-up":
            table.print_row("Start-up with a new state database", *measure_startup(SchedulerState()))
            table.print_row("Start-up with a large state database", *measure_startup(build_large_state()))
            continue
        title, workload = CASES[case]
        async with open_session(start_schedd, workload) as run:
            fill, steady = run.fill, get_median(await run.measure_steady_iterations(7), "cpu")
            memory = run.meter.usage.get_peak_memory()
        table.print_row(
            title,
            format_milliseconds(fill.cpu),
            f"{fill.start_count:,}",
            format_milliseconds(steady),
            format_megabytes(memory),
        )


if __name__ == "__main__":
    trio.run(main)
